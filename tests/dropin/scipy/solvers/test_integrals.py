"""`quad` and its relatives, against closed forms."""

import math

import numpy as np
import pytest
from scipy import integrate, special
from scipy.integrate import quad, quad_vec
from support.solver_checks import check

import xpgrad as xg

each = pytest.mark.parametrize

# An integrand of t and p, the bounds, and the exact integral.
CASES = {
    "both bounds": (
        lambda t, p: math.exp(p[0] * t),
        lambda p: (p[0] + p[1], p[1] ** 2),
        lambda p: (np.exp(p[0] * p[1] ** 2) - np.exp(p[0] * p.sum())) / p[0],
    ),
    "an infinite range": (
        lambda t, p: np.exp(-p[0] * t),
        lambda p: (p[1], np.inf),
        lambda p: np.exp(-p.prod()) / p[0],
    ),
    "an empty range": (
        lambda t, p: np.cos(t) * p[1],
        lambda p: (0.7, p[0]),
        lambda p: (np.sin(p[0]) - np.sin(0.7)) * p[1],
    ),
    "a ripple of no height": (
        lambda t, p: 1 + (p[0] - 0.7) * np.cos(60 * t),
        lambda p: (0, 1),
        lambda p: 1 + (p[0] - 0.7) * np.sin(60) / 60,
    ),
    "a jump that moves": (
        lambda t, p: t * p[1] if t * t < p[0] else 1.0,
        lambda p: (0, 1),
        lambda p: p[0] * p[1] / 2 + 1 - np.sqrt(p[0]),
    ),
    "a kink that moves": (
        lambda t, p: np.maximum(t - p[0], 0) * p[1],
        lambda p: (0, 1),
        lambda p: (1 - p[0]) ** 2 / 2 * p[1],
    ),
    "stairs": (lambda t, p: np.floor(t / p[0]), lambda p: (0, 2), lambda p: 4 - 3 * p[0]),
}
SINGULAR = {
    "at a fixed end": (
        lambda t, p: t ** (p[0] - 1) * (1 - t) * p[1],
        lambda p: (0, 1),
        lambda p: special.beta(p[0], 2) * p[1],
    ),
    "at a moving end": (
        lambda t, p: 1 / math.sqrt(math.cos(t) - math.cos(p[0])),
        lambda p: (0, p[0]),
        lambda p: 2**0.5 * special.ellipk(np.sin(p[0] / 2) ** 2),
    ),
    "inside": (
        lambda t, p: np.log(abs(t - p[0])),
        lambda p: (0, 1),
        lambda p: special.xlogy(p[0], p[0]) + special.xlogy(1 - p[0], 1 - p[0]) - 1,
    ),
}


@each(("solver", "name"), [(quad, x) for x in CASES | SINGULAR] + [(quad_vec, x) for x in CASES])
def test_against_the_exact_integral(solver, name):
    f, bounds, exact = (CASES | SINGULAR)[name]
    tolerance = 1e-8 if solver is quad else 1e-3
    check(lambda p: solver(f, *bounds(p), args=(p,), epsrel=tolerance)[0], [0.7, 0.4], exact)


def test_a_vector_of_integrals():
    check(
        lambda p: quad_vec(lambda t: np.exp(-p * t), 0, 1)[0], [0.7, 2], lambda p: -np.expm1(-p) / p
    )


def test_a_compiled_integrand_by_its_bound():
    area = lambda b: quad(lambda t: special.struve(0, t), 0, b)[0]  # noqa: E731
    assert xg.grad(area)(2.0) == pytest.approx(special.struve(0, 2.0))


def test_weights_and_complex_values():
    def integrals(p):
        fourier = quad(lambda t: 1 / (p[0] ** 2 + t * t), 0, np.inf, weight="cos", wvar=1)[0]
        by_frequency = quad(lambda t: 1.0, 0, 1, weight="sin", wvar=p[1])[0]
        wave = quad(lambda t: np.exp(1j * p[1] * t), 0, 1, complex_func=True)[0]
        return np.array([fourier, by_frequency, wave.imag])

    exact = lambda p: [np.pi / 2 / p[0] * np.exp(-p[0]), *[(1 - np.cos(p[1])) / p[1]] * 2]  # noqa: E731
    check(integrals, [0.7, 2.0], exact)


def test_a_double_integral():
    def volume(p):
        return integrate.dblquad(
            lambda y, x: x * y ** (1 + 0 * p[0]), 1, p[0], 1, lambda x: p[1] * x
        )[0]

    check(
        volume,
        [2.0, 1.5],
        lambda p: p[1] ** 2 * (p[0] ** 4 - 1) / 8 - (p[0] ** 2 - 1) / 4,
        second=False,
    )


def test_reverse_mode_twice():
    area = xg.lift(lambda p: quad(lambda t: np.exp(p[0] * p[1] * t), 0, p[1])[0])
    exact = xg.hessian(lambda p: xg.expm1(p[0] * p[1] ** 2) / p.prod())([0.7, 0.4])
    np.testing.assert_allclose(xg.jacobian(xg.grad(area))([0.7, 0.4]), exact, rtol=1e-7)


def test_the_tape_has_a_first_derivative_and_refuses_a_second():
    a = xg.tensor(2.0, requires_grad=True)
    xg.lift(lambda: quad(lambda t: a * a * t, 0, 1)[0])().backward(create_graph=True)
    assert a.grad.item() == pytest.approx(2)
    with pytest.raises(xg.GradientError, match=r"xg\.hessian"):
        a.grad.backward()


@pytest.mark.filterwarnings("ignore")
@each(
    "program",
    [
        lambda a: quad(lambda t: np.sqrt(t * t + a - 0.5), 0, 1)[0],
        lambda a: quad(lambda t: float(t < a) + float(t < 1 - a), 0, 1)[0],
        lambda a: integrate.dblquad(lambda y, x: float(x < a), 0, 1.3, 0, 1, epsabs=1e-2)[0],
    ],
)
def test_an_integral_without_a_derivative_here_raises(program):
    with pytest.raises(xg.GradientError, match="no derivative"):
        xg.grad(program)(0.5)


@each(
    "program",
    [
        lambda a: integrate.tanhsinh(lambda t: t**a, 0, 1).integral,
        lambda a: integrate.RK45(lambda t, y: a * y, 0, [1.0], 1).y[0],
        lambda a: integrate.solve_bvp(lambda t, y: a * y, lambda u, v: u - 1, [0, 1], [[1, 1]]).y[
            0, 1
        ],
    ],
)
def test_an_iteration_without_a_rule_raises(program):
    with pytest.raises(xg.GradientError, match="meet a tolerance"):
        xg.grad(program)(0.5)
    assert xg.grad(lambda x: x * program(0.5))(1.0) == pytest.approx(program(0.5))


def test_a_jump_between_the_bins_of_a_histogram_is_not_missed():
    def area(p):
        return integrate.quad(lambda t: 1.0 * np.histogram([t / p], [1, 9])[0][0], 0, 1)[0]

    with pytest.raises(xg.GradientError, match="jumps"):
        xg.grad(area)(0.7)
