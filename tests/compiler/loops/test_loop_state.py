"""Native loops beside the rest of a program: later writes, threads, attributes and long lists."""

import gc
import threading
from typing import NamedTuple

import numpy as np
import pytest
from support.loop_programs import native_iterations, op_by_op

import xpgrad as xg
from xpgrad.compiler.loops import runtime, variant

X = np.array([0.3, 0.7, 0.2])
DATA = np.sin(np.arange(24.0))


def check(function):
    value, gradient = xg.value_and_grad(function)(X)
    np.testing.assert_allclose(value, function(X.copy()))
    np.testing.assert_allclose(gradient, op_by_op(xg.grad(function), X))


@pytest.mark.parametrize("megabytes", ["1024", "0"])
def test_writes_during_and_after_a_loop_leave_its_inputs_to_backward(monkeypatch, megabytes):
    def f(x):
        rates, u = DATA * x[1], np.ones(24) * x[0]
        rates[3] = u[3] = 2.0  # now nothing shares the arrays, so further writes are in place
        for _ in range(4):
            u[:] = np.sin(u * rates)
        rates[1:] = 3.0
        return u @ rates

    monkeypatch.setenv("XPGRAD_LOOP_MEMORY_MB", megabytes)
    check(f)
    assert native_iterations() >= 2


class Spring(NamedTuple):
    damping: float

    @property
    def is_damped(self):
        return self.damping > 0


class Gain(NamedTuple):
    factor: float

    def __mul__(self, signal):
        return -self.factor * signal


SPRING, GAIN = Spring(0.0), Gain(2.0)
check.jacobian = None


@pytest.mark.parametrize(
    "is_on",
    [
        lambda y: SPRING.is_damped,
        lambda y: (GAIN * DATA)[1] > 0,
        lambda y: y.imag,
        lambda y: check.jacobian is not None,
        lambda y: 2**53 + 1 > 2.0**53,
    ],
)
def test_a_condition_has_pythons_value(is_on):
    def f(x):
        total = x[0]
        for y in DATA[:4]:
            total = total * x[1] if is_on(y) else total + x[2]
        return total

    check(f)


def spy_on_runs(monkeypatch, action):
    def run(*args, **kwargs):
        result = runtime.NativeRun(*args, **kwargs)
        action()
        return result

    monkeypatch.setattr(variant, "NativeRun", run)


def test_what_another_thread_writes_during_a_native_run_stays(monkeypatch):
    counts = np.zeros(2)

    def f(x):
        total = x[0]
        for _ in range(5):
            total *= x[1]
            counts[0] += 1
        return total

    spy_on_runs(monkeypatch, lambda: counts[1:].fill(7))
    xg.grad(f)(X)
    assert counts.tolist() == [5, 7]


@pytest.mark.parametrize("counts", [{0: 0}, np.zeros(1)])
def test_a_counter_that_another_thread_raises_loses_nothing(monkeypatch, counts):
    counts, others = counts.copy(), []

    def f(x):
        total = x[0]
        for _ in range(5):
            total *= x[1]
            counts[0] += 1
        return total

    def count():
        counts[0] += 100
        others.append(100)

    monkeypatch.setattr(threading, "active_count", lambda: 2)
    spy_on_runs(monkeypatch, count)
    xg.grad(f)(X)
    assert others and counts[0] == 5 + sum(others)


def test_a_short_loop_stops_reading_a_long_list_at_each_entry(monkeypatch):
    def f(x):
        history = [x[0]] * 500
        for t in range(100):
            total = len(str(t))
            for lag in range(1, 6):
                total = total + x[1] * history[-lag] / 9
            history.append(total)
        return history[-1]

    runs = []
    spy_on_runs(monkeypatch, lambda: runs.append(1))
    check(f)
    assert 0 < len(runs) < 20


def test_a_long_loop_that_overflows_late_is_not_tried_at_each_step(monkeypatch):
    def f(x):
        u = np.ones(50_000) * x[0]
        for t in range(100):
            u = u * (1e300 if t > 97 else 1.0) + x[1]
        return u[0]

    runs = []
    spy_on_runs(monkeypatch, lambda: runs.append(1))
    with pytest.warns(RuntimeWarning, match="overflow"):
        assert xg.value_and_grad(f)(X)[0] == np.inf
    assert 0 < len(runs) < 15


@pytest.mark.parametrize(
    "compute", [lambda a: np.floor(a), lambda a: np.int32(3) * a, lambda a: np.arctan2(-a, -1)]
)
def test_a_variable_that_is_an_int_at_times_computes_as_one(compute):
    def f(x):
        a, total = 0.5, x[0]
        for t in range(4):
            a = 0 if t % 2 else 0.5
            result, total = compute(a), total * x[1]
        results.append(result)
        return total

    results = []
    xg.grad(f)(X)
    assert repr(results) == repr([compute(0)])
    assert native_iterations()


def test_what_comes_from_a_plain_initial_state_stays_plain():
    def f(x):
        u, counts = DATA, []
        for t in range(4):
            u = np.sin(u * x[0])
            rate, rates = DATA[1] * t, DATA**2
            counts.append(rate)
        draws = [np.random.default_rng(0).poisson(mean) for mean in (rate, rates, counts)]
        return u.sum() * sum(np.sum(draw) for draw in draws)

    check(f)
    assert native_iterations() == 4
    np.testing.assert_allclose(xg.hessian(f)(X), op_by_op(xg.hessian(f), X))


def test_a_short_loop_leaves_the_spare_tape_of_a_long_one(monkeypatch):
    def program(x, steps):
        y = np.linspace(0, 1, 2000) * x[0]
        for _ in range(steps):
            y = np.sin(y * y + x[1])
        return y.sum()

    def short(x):
        y = x[0]
        for _ in range(5):
            y = np.sin(y * y)
        sizes.extend(size for _, size in runtime._spare_tapes)
        return y

    monkeypatch.setattr(runtime, "_spare_tapes", [])
    x, sizes = np.array([0.3, 0.7]), []
    gc.collect()
    xg.grad(program)(x, 600)
    longest = max(size for _, size in runtime._spare_tapes)
    xg.grad(short)(x)
    assert longest > runtime.SMALL_TAPE and longest in sizes


def test_a_tape_is_freed_without_the_garbage_collector():
    def program(x):
        for _ in range(5):
            x = np.sin(x * x)
        return x.sum()

    gc.collect()
    gc.disable()
    try:
        before = len(runtime._tapes)
        xg.grad(program)(np.array([0.3, 0.7]))
        assert native_iterations() == 5 and len(runtime._tapes) == before
    finally:
        gc.enable()
