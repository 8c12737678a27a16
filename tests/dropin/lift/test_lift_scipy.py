"""SciPy's own Python code under `xg.lift`, and its compiled root finders."""

import math

import numpy as np
import pytest
from scipy import integrate, linalg, optimize, spatial, special, stats

import xpgrad as xg

START = np.array([0.7, 0.4, 1.3])
TIMES = np.linspace(0, 2, 7)


def decay(t, y, x):
    change = np.zeros(1)
    change[0] = -x[0] * y[0]
    return change


@pytest.mark.parametrize("method", ["RK45", "DOP853", "BDF"])
def test_solve_ivp_gives_the_sensitivities_of_the_exact_solution(method):
    def final(x):
        options = {"args": (x,), "rtol": 1e-7, "atol": 1e-9}
        return integrate.solve_ivp(decay, (0, x[2]), [x[1]], method, **options).y[0, -1]

    rate, first, time = START
    exact = math.exp(-rate * time) * np.array([-time * first, 1, -rate * first])
    np.testing.assert_allclose(xg.grad(xg.lift(final))(START), exact, rtol=1e-4)


def test_the_time_of_an_event():
    def half_life(x):
        options = {"args": (x,), "events": lambda t, y, x: y[0] - 0.5, "rtol": 1e-8, "atol": 1e-9}
        return integrate.solve_ivp(decay, (0, 2), [1.0], **options).t_events[0][0]

    exact = [-math.log(2) / START[0] ** 2, 0, 0]
    np.testing.assert_allclose(xg.grad(xg.lift(half_life))(START), exact, rtol=1e-5)


PROGRAMS = {
    "stats": lambda x: stats.gamma.logpdf(TIMES[1:], x[0], scale=x[2]).sum() + stats.norm.cdf(x[1]),
    "special": lambda x: special.logsumexp(x) * special.softmax(x)[0],
    "simpson": lambda x: integrate.simpson(np.exp(x[0] * TIMES), x=x[1] * TIMES),
    "euclidean": lambda x: spatial.distance.euclidean(x, TIMES[:3]),
    "brentq": lambda x: optimize.brentq(lambda t: t - x[0] * math.sin(t) - x[2], 0, 3 + x[1]),
    "root_scalar": lambda x: optimize.root_scalar(lambda t: t**3 - x[0], bracket=[0, 2]).root,
    "fsolve": lambda x: optimize.fsolve(
        lambda v, p: [v[0] ** 3 - p[0], v[1] * v[0] - p[2]], x[:2], args=x, xtol=1e-13
    ).prod(),
    "root": lambda x: optimize.root(
        lambda v: (v**3 - x, np.diag(3 * v**2)), x, jac=True, tol=1e-13
    ).x[1],
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_against_finite_differences(name):
    program = PROGRAMS[name]
    value, gradient = xg.value_and_grad(xg.lift(program))(START)
    slopes = [(program(START + e) - program(START - e)) / 2e-5 for e in 1e-5 * np.eye(3)]
    assert value == pytest.approx(program(START), rel=1e-12)
    np.testing.assert_allclose(gradient, slopes, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize(
    "program",
    [
        lambda x: spatial.ConvexHull(np.outer([1, -1, 2], x[:2]) + np.eye(3, 2)).volume,
    ],
)
def test_other_compiled_routines_are_refused(program):
    with pytest.raises(xg.GradientError, match=r"test_lift_scipy\.py, line .*custom_vjp"):
        xg.grad(xg.lift(program))(START)


def solved_in_place(x):
    b = x * x
    linalg.solve_banded((1, 1), np.outer([1, 5, 2], x), b, overwrite_b=True)
    return b[0]


def factored_in_place(x, order):
    a = np.array(np.outer(x, x) + np.eye(3), order=order)
    linalg.lu_factor(a, True)
    return a[1].sum()


@pytest.mark.parametrize(
    "program",
    [solved_in_place, lambda x: factored_in_place(x, "F"), lambda x: factored_in_place(x, "C")],
)
def test_an_argument_is_overwritten_where_scipy_does_it(program):
    value, gradient = xg.value_and_grad(program)(START)
    slopes = [(program(START + e) - program(START - e)) / 2e-5 for e in 1e-5 * np.eye(3)]
    np.testing.assert_allclose([value, *gradient], [program(START), *slopes], 1e-6, 1e-8)


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_scipys_intermediate_values_raise_only_if_they_are_used(mode):
    def program(x, is_used):
        a = np.asfortranarray(np.outer(x, x) + np.eye(3))
        total = linalg.svdvals(a, overwrite_a=True).sum()
        return total + a[0, 0] if is_used else total

    np.testing.assert_allclose(xg.jacobian(program, mode=mode)(START, False), 2 * START)
    with pytest.raises(xg.GradientError, match="overwrite_"):
        xg.jacobian(program, mode=mode)(START, True)
