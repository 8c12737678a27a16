"""ODEs whose right-hand side runs natively, against closed forms."""

import numpy as np
import pytest

import xpgrad as xg

integrate = pytest.importorskip("scipy.integrate")
TIMES = np.linspace(0, 3, 7)


@pytest.fixture(autouse=True)
def native_integrations(monkeypatch):
    from xpgrad.dropin.scipy.solvers import native_odes, odes

    def noting(*args):
        outcomes.append(original(*args))
        return outcomes[-1]

    outcomes, original = [], odes.Trajectory._integrate_natively
    native_odes._history.cache_clear()
    monkeypatch.setattr(native_odes, "HOT_OPS", 0)
    monkeypatch.setattr(odes.Trajectory, "_integrate_natively", noting)
    return outcomes


def spring(t, y, p):
    return [y[1], -(p[0] ** 2) * y[0] + (p[2] if t > 1 else 0.0)]


def exact(p):
    push = p[2] / p[0] ** 2 * (1 - np.cos(p[0] * np.maximum(TIMES - 1, 0)))
    return np.sum(np.sin(p[1] * np.cos(p[0] * TIMES) + push))


def by_solve_ivp(p):
    options = {"t_eval": TIMES, "args": (p,), "rtol": 1e-9, "atol": 1e-9}
    return np.sum(np.sin(integrate.solve_ivp(spring, (0, 3), [p[1], 0], **options).y[0]))


def by_odeint(p):
    return np.sum(np.sin(integrate.odeint(spring, [p[1], 0], TIMES, (p,), tfirst=True)[:, 0]))


@pytest.mark.parametrize("p", [[2.0, 0.5, 0.3], [9.0, 0.0, 0.0]], ids=["moving", "at rest"])
@pytest.mark.parametrize("solve", [by_solve_ivp, by_odeint])
def test_a_spring_with_a_switch_at_a_fixed_time(solve, p, native_integrations):
    value, gradient = xg.value_and_grad(solve)(p := np.array(p))
    np.testing.assert_allclose(value, solve(p), rtol=1e-7)
    np.testing.assert_allclose(gradient, xg.grad(exact)(p), rtol=1e-5, atol=1e-6)
    assert native_integrations == [True]


@pytest.mark.filterwarnings("ignore:xg.compile runs")
def test_the_first_solves_are_native_also_under_compile(native_integrations, monkeypatch):
    monkeypatch.setattr("xpgrad.dropin.scipy.solvers.native_odes.HOT_OPS", 1000)
    p = np.array([2.0, 0.5, 0.3])
    compiled = xg.compile(xg.grad(by_odeint))
    gradients = [compiled(p), compiled(p)]
    np.testing.assert_allclose(gradients, [xg.grad(exact)(p)] * 2, rtol=1e-5, atol=1e-6)
    assert native_integrations == [True, True]


def test_a_jump_at_a_traced_time_still_raises(native_integrations):
    def f(p):
        return integrate.solve_ivp(lambda t, y: -y * (t > p), (0, 2), [1.0]).y[0, -1]

    with pytest.raises(xg.GradientError, match="jumps"):
        xg.grad(f)(1.0)
    assert native_integrations == [False]


def test_a_function_with_side_effects_is_left_to_python(native_integrations):
    def slope(t, y, p):
        seen.append(t)
        return -p * y

    def f(p):
        found = integrate.solve_ivp(slope, (0, 1), [1.0], args=(p,), rtol=1e-7)
        assert len(seen) > found.nfev
        return found.y[0, -1]

    seen = []
    assert xg.grad(f)(1.0) == pytest.approx(-np.exp(-1), rel=1e-5)
    assert native_integrations == [False]
