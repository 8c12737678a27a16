"""`custom_root` around hand-written solvers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import xpgrad as xg


def bisect(f, x):
    for k in range(45):
        x = x - xg.sign(f(x)) / 2**k
    return x


def newton(f, x):
    while abs(f(x)) > 1e-12:
        x = x - f(x) / xg.grad(f)(x)
    return x


@pytest.mark.parametrize("solve", [bisect, newton])
@pytest.mark.parametrize("tangent_solve", [None, lambda g, y: y / g(1.0)])
def test_a_cube_root_started_at_its_answer(solve, tangent_solve):
    def root(a):
        return xg.custom_root(lambda x: x**3 - a, 2.0, solve, tangent_solve)

    assert_allclose(xg.value_and_grad(root)(8.0), (2, 1 / 12))
    assert_allclose(xg.jvp(root, (8.0,), (1.0,))[1], 1 / 12)
    assert_allclose(xg.hessian(root)(8.0), -1 / 144)


def test_vmap():
    root = lambda a: xg.custom_root(lambda x: x**3 - a, 1.5, bisect)  # noqa: E731
    a = np.array([1.0, 8.0, 27.0])
    assert_allclose(xg.vmap(xg.grad(root))(a), a ** (-2 / 3) / 3)


def test_a_tree_of_unknowns_and_aux():
    def solved(a):
        equations = lambda x: {"u": x["u"] * x["v"] - a, "v": x["v"] - 2 * x["u"]}  # noqa: E731
        solve = lambda f, _: ({"u": (a / 2) ** 0.5, "v": (2 * a) ** 0.5}, "done")  # noqa: E731
        root, aux = xg.custom_root(equations, {"u": 1.0, "v": 1.0}, solve, has_aux=True)
        assert aux == "done"
        return root["v"]

    assert_allclose(xg.grad(solved)(2.0), 0.5)


def test_a_tangent_solve_that_stops_on_a_tolerance():
    def richardson(g, y):
        x = 0 * y
        while abs(g(x) - y).max() > 1e-12:
            x = x + (y - g(x)) / 4
        return x

    root = lambda a: xg.custom_root(lambda x: x * x - a, 2.0, newton, richardson)  # noqa: E731
    assert_allclose(xg.grad(root)(3.0), 0.5 / 3**0.5)


@pytest.mark.parametrize(
    ("f", "answer", "message"),
    [(lambda x, a: x * x - a, 5.0, "not converge"), (lambda x, a: (x - a) ** 2, 1.0, "singular")],
)
def test_an_answer_that_is_no_simple_root_raises(f, answer, message):
    with pytest.raises(xg.GradientError, match=message):
        xg.grad(lambda a: xg.custom_root(lambda x: f(x, a), 0.0, lambda f, x: answer))(1.0)
