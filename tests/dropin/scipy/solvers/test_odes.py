"""`solve_ivp` and `odeint`, against closed forms."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special
from scipy.integrate import odeint, solve_ivp
from support.solver_checks import check

import xpgrad as xg

each = pytest.mark.parametrize
TIGHT = {"rtol": 1e-7, "atol": 1e-9}


def decay(t, y, p):
    change = np.zeros(1)
    change[0] = -p[0] * y[0] ** 2
    return change


def decayed(p, t):
    return 1 / (1 / p[1] + p[0] * t)


@each("method", ["RK23", "DOP853", "Radau", "LSODA"])
def test_by_a_rate_the_first_state_and_both_ends(method):
    def final(p):
        return solve_ivp(decay, p[2:], [p[1]], method, args=(p,), **TIGHT).y[0, -1]

    check(final, [0.7, 1.2, 0.1, 0.6], lambda p: decayed(p, p[3] - p[2]))


def test_from_rest():
    def position(p):
        return solve_ivp(lambda t, y: [y[1], p[0] - y[0]], (0, 8), [0, 0], **TIGHT).y[0, -1]

    check(position, [0.0], lambda p: p[0] * (1 - math.cos(8)))


def test_a_stiff_system():
    def path(p):
        follow = lambda t, y: -1e5 * (y - math.sin(p[0] * t)) + p[0] * math.cos(p[0] * t)  # noqa: E731
        return solve_ivp(follow, (0, 2), [0.0], "BDF", [0.7, 2], rtol=1e-6, atol=1e-8).y[0]

    check(path, [1.5], lambda p: np.sin(p[0] * np.array([0.7, 2])))


def test_traced_output_times_and_dense_output_backwards():
    def states(p):
        found = solve_ivp(decay, (0, -0.4), [p[1]], "RK45", [-0.1, -p[2]], True, args=(p,), **TIGHT)
        return np.r_[found.y[0], found.t[1], found.sol(-p[2] / 2), found.sol([-0.05, -0.4])[0]]

    def exact(p):
        y = decayed(p, -np.array([0.1, p[2], p[2] / 2, 0.05, 0.4]))
        return np.insert(y, 2, -p[2])

    check(states, [0.7, 1.2, 0.3], exact)


def test_odeint():
    def states(p):
        return odeint(lambda y, t: decay(t, y, p), p[1], np.linspace(0, p[2], 3))[:, 0]

    check(states, [0.7, 1.2, 0.9], lambda p: decayed(p, np.linspace(0, p[2], 3)))


def test_a_bouncing_ball():
    def bounce(p):
        def ground(t, y):
            return y[0]

        ground.terminal, fall = True, lambda t, y: [y[1], -p[0]]
        down = solve_ivp(fall, (0, 9), [p[1], 0], events=ground, **TIGHT)
        start = [0, -0.5 * down.y_events[0][0, 1]]
        up = solve_ivp(fall, (down.t[-1], 0.7), start, **TIGHT)
        return np.array([down.t_events[0][0], down.y[1, -1], up.y[0, -1]])

    def exact(p):
        t = np.sqrt(2 * p[1] / p[0])
        return [t, -p[0] * t, p[0] * t / 2 * (0.7 - t) - p[0] * (0.7 - t) ** 2 / 2]

    check(bounce, [9.8, 1.5], exact)


def level(inflow, p):
    return solve_ivp(lambda t, y: inflow(t, y) - p[0] * y, (0, 2), [0.0], **TIGHT).y[0, -1]


def test_a_dose_that_stops_at_a_fixed_time():
    exact = lambda p: (math.exp(-p[0]) - math.exp(-2 * p[0])) / p[0]  # noqa: E731
    check(lambda p: level(lambda t, y: float(t < 1), p), [1.0], exact, rtol=1e-4, second=False)


def test_compiled_code_of_the_time_alone():
    forced = lambda p: level(lambda t, y: special.struve(0, t), p)  # noqa: E731
    exact = lambda p: integrate.quad(lambda t: special.struve(0, t) * np.exp(p[0] * (t - 2)), 0, 2)  # noqa: E731
    check(forced, [0.5], lambda p: exact(p)[0])


def test_a_kink_has_a_first_derivative_and_no_second():
    def ramp(p):
        return solve_ivp(lambda t, y: [max(t - p[0], 0)], (0, 2), [0.0], rtol=1e-5).y[0, -1]

    check(ramp, [0.7], lambda p: (2 - p[0]) ** 2 / 2, rtol=1e-3, second=False)
    with pytest.raises(xg.GradientError, match="events"):
        xg.hessian(ramp)([0.7])


@each(
    "inflow",
    [
        lambda t, y, a: 1.0 if t < a else 0.0,
        lambda t, y, a: 1 + 1e-3 * np.heaviside(a - t, 0),
        lambda t, y, a: np.where(y > 0.3, 0.5, 1.0),
        lambda t, y, a: [1, 0, 2][int(t / a)],
        lambda t, y, a: math.floor(t / a),
        lambda t, y, a: 1.0 * (np.maximum(a - t, 0) != 0),
        lambda t, y, a: (t - a) % 1,
        lambda t, y, a: np.digitize(t, [a, 5]),
    ],
)
def test_a_jump_at_a_traced_place_raises(inflow):
    def final(a):
        return solve_ivp(lambda t, y: inflow(t, y, a) - a * y, (0, 2), [0.0]).y[0, -1]

    with pytest.raises(xg.GradientError, match="events"):
        xg.grad(final)(0.8)


def test_a_closure_that_changes_after_each_solve():
    def total(p):
        y = [1.0]
        for rate in p:
            y = solve_ivp(lambda t, y: -rate * y, (0, 1), y, **TIGHT).y[:, -1]  # noqa: B023
        return y[0]

    check(total, [0.3, 0.5], lambda p: np.exp(-p.sum()))


def test_reverse_mode_takes_no_more_calls_for_more_parameters():
    def calls_for(count):
        times = []

        def slope(t, y, p):
            times.append(t)
            return -p.mean() * y if t >= 0 else y

        final = lambda p: solve_ivp(slope, (0, 1), [1.0], args=(p,)).y[0, -1]  # noqa: E731
        assert_allclose(xg.grad(final)(np.ones(count)), -math.exp(-1) / count, rtol=1e-3)
        return len(times)

    assert calls_for(3000) <= 1.5 * calls_for(1)


def test_inside_checkpoint_and_vmap():
    final = lambda p: solve_ivp(decay, (0, 1), p[1:], args=(p,), **TIGHT).y[0, -1]  # noqa: E731
    check(xg.checkpoint(final), [0.7, 1.2], lambda p: decayed(p, 1), second=False)
    with pytest.raises(xg.GradientError, match="use a loop"):
        xg.vmap(xg.grad(final))(np.ones((3, 2)))


def test_backward_on_the_tape():
    p = xg.tensor([0.7, 1.2], requires_grad=True)
    xg.lift(lambda: solve_ivp(decay, (0, 1), p[1:], args=(p,), **TIGHT).y[0, -1])().backward()
    assert_allclose(p.grad, np.array([-1, 1 / 1.2**2]) * decayed([0.7, 1.2], 1) ** 2, rtol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_failed_solve_raises():
    with pytest.raises(xg.GradientError, match="solver failed"):
        xg.grad(lambda a: solve_ivp(lambda t, y: a * y**2, (0, 2), [1.0]).y[0, -1])(1.0)
