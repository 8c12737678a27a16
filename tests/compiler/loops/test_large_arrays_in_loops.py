"""Array statements that are long enough for vector code and for threads."""

import numpy as np
import pytest
from support.loop_programs import native_iterations, op_by_op, reasons

import xpgrad as xg

rng = np.random.default_rng(0)


def stencils(u):
    u, cost = u.copy(), 0.0
    for _ in range(3):
        u[1:-1, 1:-1] = 0.3 * (u[2:, 1:-1] + u[:-2, 2:] * u[1:-1, :-2]) + np.tanh(u[1:-1, 1:-1])
        u *= np.exp(-(u[:, :1] ** 2)) * np.hypot(u[-1:], 2.0) ** 0.3  # both axes are broadcast
        flat = u.ravel()
        cost += np.sum(flat[3:] * flat[:-3]) + np.sum(np.roll(u, (2, -1), (0, 1)) * u[::-1])
    return cost


def products(a):
    h, cost = a[0], 0.0
    for k in range(19):
        h = np.sin(a @ h @ a / 500)
        cost += np.sum((a[:, k] @ a[:, k:]) ** 2) + np.sum(a[k:] @ h)
    return cost


def short_rows(x):
    cost = np.float32(0)
    for _ in range(3):
        x = 0.9 * x + 0.1
        x = np.where(x > 0, x, x * x) / np.sqrt(1 + np.sum(x * x, axis=1, keepdims=True))
        cost += np.sum(x.mean(axis=0) ** 3) + np.sum(x[x[:, 0] > 0.3])
    return cost


@pytest.mark.parametrize(
    ("program", "shape", "dtype"),
    [(stencils, (150, 301), float), (products, (290, 270), float), (short_rows, (30_000, 3), "f")],
)
def test_any_number_of_threads_gives_the_same_right_gradient(program, shape, dtype):
    x, f = rng.uniform(-1, 1, shape).astype(dtype), xg.value_and_grad(program)
    before, results = xg.get_num_threads(), []
    try:
        for count in 1, 3:
            xg.set_num_threads(count)
            results.append(f(x))
    finally:
        xg.set_num_threads(before)
    assert native_iterations() >= 6, reasons()
    for alone, shared, expected in zip(*results, op_by_op(f, x), strict=True):
        np.testing.assert_array_equal(alone, shared)
        tolerance = 1e4 * np.finfo(dtype).eps * np.abs(expected).max()
        np.testing.assert_allclose(alone, expected, rtol=0, atol=tolerance)


def test_a_zero_cotangent_times_an_infinite_vector_is_zero():
    def program(a, x):
        cost = 0.0
        for _ in range(3):
            cost += (a @ x)[1]
        return cost

    x, expected = np.r_[np.inf, np.ones(19)], np.zeros((20, 20))
    expected[1] = 3 * x
    np.testing.assert_array_equal(xg.grad(program)(np.ones((20, 20)), x), expected)
    assert native_iterations() == 3


def test_an_overflow_on_any_thread_gives_numpys_warning():
    def program(x):
        for _ in range(2):
            x = np.tanh(x * 1e10)
        return x.sum()

    xg.grad(program)(np.ones(200_000))
    assert native_iterations() == 2
    with pytest.warns(RuntimeWarning, match="overflow"):
        xg.grad(program)(np.r_[np.ones(200_000), 1e300])
