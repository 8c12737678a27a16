"""Native loops against plain NumPy and op-by-op gradients."""

import importlib.util
import math
import signal
import subprocess
import sys
import traceback
import warnings
from collections import namedtuple

import numpy as np
import pytest
from support.loop_programs import HOT_LOOPS, check, native_iterations, op_by_op, reasons

import xpgrad as xg
from xpgrad.compiler.loops import runtime
from xpgrad.dropin.lift import loop_headers

X = np.array([0.3, 0.7, 0.2])
Rates = namedtuple("Rates", "birth death")


def pendulum(x, steps=20):
    angle, speed = x[0], x[1]
    for _ in range(steps):
        speed -= 0.1 * math.sin(angle) * x[2]
        angle += 0.1 * speed
        if angle > 0.5:
            speed = -0.9 * abs(speed)
    return angle * speed


def test_every_function_of_one_or_two_numbers_in_both_modes():
    def f(x):
        total = 0.0
        for t in range(3):
            a, b = x[0] + 0.1 * t, x[1]
            total += np.exp(a) + np.expm1(a) + np.log(a) + np.log1p(a) + np.log2(a) + np.log10(a)
            total += math.tan(a) + math.asin(a) + math.acos(b) + math.atan(a) + math.sinh(a)
            total += np.cosh(a) + np.arcsinh(a) + np.arccosh(1 + a) + np.arctanh(a) + a**b + 2**a
            total += math.atan2(a, b) + math.hypot(a, b) + math.copysign(a, -b) + 5 * a % b
            total += a * (-7 * a // b + math.floor(9 * a) + round(2.5 + t) + int(-9 * a) + -t // 2)
            total += np.minimum(a, b) * np.sign(-a) * (t - 2) ** 3 * (t % -2) + (a > b)
        return total

    check(f, iterations=3)
    np.testing.assert_allclose(xg.jvp(f, (X,), (X,))[1], xg.grad(f)(X) @ X)


def test_numpy_functions():
    def f(x):
        m, total = np.outer(x, x[::-1]) + np.eye(3)[::-1], 0.0
        for t in range(3):
            v = np.cross(x, np.linalg.inv(m)[t]) + np.cumsum(x) * np.linalg.norm(m, axis=0)
            m = m + 0.1 * np.diag(v) / np.trace(m) - 0.01 * m.max(axis=1, keepdims=True)
            counts = np.bincount(np.array([0, 2, t]), weights=v, minlength=4)
            total += np.bincount(np.array([1, t, 1]))[1] * x[0]
            total += np.diff(counts) @ np.flip(v) + v[np.argmax(v)] * np.linalg.det(m)
            total += np.stack([v, x]).reshape(-1)[4] + np.full(2, v[0]).sum() * np.any(v > 0)
            wide = np.hstack([np.triu(m, 1), np.tril(m[:, :2], t - 1)])
            total += v @ wide @ np.hstack((x, v[1:])) + wide.ravel()[4]
            np.fill_diagonal(m, m.std() + np.var(m, axis=0).prod() + np.logaddexp(v[0], v[1]))
        return total

    check(f, iterations=3)


def test_a_factorization_with_triangular_slices():
    def f(a):
        for i in range(len(a)):
            for j in range(i):
                a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
            a[i, i:] -= a[i, :i] @ a[:i, i:]
        return np.sum(a**2)

    check(f, np.random.default_rng(0).random((20, 20)) + 9 * np.eye(20), iterations=20)


def test_float32_stays_float32():
    def f(x):
        u = np.linspace(0, 1, 40, dtype=np.float32)
        for t in range(5):
            u = u + 0.1 * x[0] * np.roll(u, 1) * t
        return u.sum() * (u.dtype == np.float32)

    check(f, X.astype(np.float32), iterations=5, rtol=1e-5)


def test_objects_with_slots_properties_and_closures():
    class Herd:
        __slots__ = ("rates", "size")

        @property
        def growth(self):
            return self.rates.birth - self.rates.death * self.size

    def f(x):
        herds, calls = [Herd(), Herd()], 0

        def advance(herd, *, dt=0.1):
            nonlocal calls
            calls += 1
            herd.size += dt * herd.growth

        for k, herd in enumerate(herds):
            herd.size, herd.rates = 1.0 + k, Rates(x[k], x[2])
        for _ in range(9):
            for herd in [herds[0], herds[1], herds[0]]:
                advance(herd)
        return herds[0].size * herds[1].size * calls

    check(f, iterations=9)


def test_appended_items_are_read_alone_or_together():
    def f(x):
        y, path, sizes, pairs = x, [x], [1], []
        for t in range(12):
            y = np.sin(y) + x
            path.append(y)
            sizes.append(y[0])
            pairs.append((t, y * 2))
        y *= path[-1] is y and pairs[3][0] == 3 and type(pairs[3][0]) is int
        y *= 3
        first = np.array(path)[:, 1] @ np.array(sizes) + np.mean(sizes[::-1]) + pairs[5][1][2]
        path[4][1] = sizes[6]
        return first + np.sum(np.stack(path) ** 2)

    check(f, iterations=12)


def test_each_step_reads_the_last_item_of_a_list():
    def f(x):
        path, times = [x], [0]
        for _ in range(9):
            a, b, c = path[-1]
            path.append(path[-1] + 0.1 * np.stack([b - a, a * c, times[-1] - c]))
            times.append(times[-1] + 0.1 * b)
        return np.stack(path).sum() * times[-1]

    check(f, iterations=9)


def test_a_view_of_an_appended_array_stays_a_view():
    def f(x):
        path, head = [], x
        for t in range(3):
            y = np.sin(x + t)
            path.append(y)
            head = y[:2]
        head *= x[0]
        return np.sum(np.array(path) ** 2)

    check(f, iterations=3)


def test_while_loops_end_where_pythons_do():
    def f(x):
        y, n = x[0], 0
        while y < 5 and n < 99:
            y, n = y * 1.3 + x[1], n + 1
        else:
            y = y * x[2]
        while not y < 0.1 or n < 9:
            n += 1
            if n % 2:
                continue
            y = y * x[1]
        if y > 0:
            while True:
                y = y + x[0]
                if y > 2:
                    break
        else:
            y = -y
        return y * n

    check(f)
    assert native_iterations() > 15


def test_higher_derivatives_and_vmap():
    def compare(function, x=X):
        np.testing.assert_allclose(function(x), op_by_op(function, x), rtol=1e-9, atol=1e-12)

    compare(xg.hessian(pendulum))
    compare(xg.grad(lambda x: xg.grad(pendulum)(x) @ x))
    compare(xg.jacobian(lambda x: x * pendulum(x)))
    compare(xg.grad(lambda g: xg.vjp(pendulum, X)[1](g[0] ** 2)[0] @ g))
    assert native_iterations() >= 80

    def smooth(x):
        y = x
        for _ in range(4):
            y = np.sin(y * x)
        return y.sum()

    compare(xg.vmap(xg.grad(smooth)), np.stack([X, 2 * X]))


def test_the_norm_of_a_zero_vector_stays_native():
    def f(x):
        points = np.outer(x, x[:2]) * (1 + np.linalg.norm(x - x))
        for _ in range(4):
            gaps = points[:, None] - points
            points = points + 0.1 * np.cos(np.sqrt(np.sum(gaps**2, axis=2))) @ points
        return points.sum()

    check(f, iterations=4)


def test_singular_points_keep_their_limits():
    def inside(x):
        total = 0.0
        for t in range(3):
            total += np.cos(np.sqrt(x[t]))
        return total

    def before(x):
        roots, total = np.sqrt(x), 0.0
        for t in range(3):
            total += np.cos(roots[t])
        return total

    for f in inside, before:
        check(f, np.array([0.5, 0.0, 0.3]))
        assert xg.grad(f)(np.array([0.5, 0.0, 0.3]))[1] == pytest.approx(-0.5)


@pytest.mark.parametrize(
    ("kind", "error"), [(0, IndexError), (1, ZeroDivisionError), (2, ValueError), (3, ValueError)]
)
def test_errors_are_pythons_own_and_come_after_the_earlier_iterations(kind, error):
    done = []

    def f(x):
        total, u = x[0], np.zeros(40)
        for t in range(100):
            done.append(t)
            if kind < 2:
                total += 1 / (40 - t) if kind else u[t]
            else:
                total += math.sqrt(39.5 - t) if kind == 2 else u[: t + 1] @ np.ones(t + 1)
        return total

    with pytest.raises(error) as caught:
        xg.grad(f)(X)
    assert done == list(range(41)) and native_iterations() == 40
    assert any("total +=" in x.line for x in traceback.extract_tb(caught.tb))


def test_warnings_output_and_large_integers_are_left_to_python(capsys):
    def f(x):
        total, big = x[0], 1
        for t in range(6):
            if t % 3 == 0:
                print(t)
            total += np.minimum(np.float64(1) / (t - 4), 5.0) * x[1]
            big *= 10**5
        return total * (big == 10**30)

    with pytest.warns(RuntimeWarning, match="divide by zero") as caught:
        gradient = xg.grad(f)(X)
    assert len(caught) == 1 and capsys.readouterr().out == "0\n3\n"
    np.testing.assert_allclose(gradient, [1, 6 - 25 / 12, 0])
    assert native_iterations() == 2 and "it calls print" in reasons()


def test_a_change_outside_the_loop_is_seen():
    options = {"rule": math.sin, "data": np.arange(20.0)}

    def f(x):
        total, data = x[0], options["data"]
        for t in range(len(data)):
            total += options["rule"](x[1] * data[t])
        data += 1  # after forward, and before backward
        return total

    for rule, slope in (math.sin, np.cos), (math.tanh, lambda z: np.cosh(z) ** -2):
        for length in 20, 30:
            options.update(rule=rule, data=(data := np.arange(float(length))).copy())
            np.testing.assert_allclose(xg.grad(f)(X)[1], data @ slope(X[1] * data))
    assert [len(header.native.variants) for header in HOT_LOOPS] == [2]


def test_a_file_that_has_changed_since_its_import_is_not_believed(tmp_path):
    text = "def f(x):\n    y = x[0]\n    for _ in range(3):\n        y = y * 2\n    return y\n"
    (path := tmp_path / "model.py").write_text(text)
    spec = importlib.util.spec_from_file_location("model", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(text.replace("* 2", "* 3"))
    assert xg.grad(module.f)(X)[0] == 8 and "has changed" in reasons()[0]


def test_a_program_given_on_the_command_line_runs_natively():
    program = (
        "import xpgrad as xg\ndef f(x):\n    for _ in range(20000):\n        x = x * 1.0\n"
        "    return x\ng = xg.compile(xg.grad(f))\nprint(g(1.0), g.explain())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, "unused"], text=True)
    assert printed.startswith("1.0") and "has run 19," in printed


def test_a_short_loop_builds_nothing_and_a_long_one_runs_natively(monkeypatch):
    monkeypatch.setattr(loop_headers, "HOT_OPS", 10_000)

    def newton(x, steps):
        root = x[0]
        for t in range(10**9):
            root -= (root * root - x[1]) / (2 * root)
            if t == steps:
                break
        return root

    xg.grad(newton)(X, 30)
    assert not HOT_LOOPS
    assert xg.grad(newton)(X, 100_000)[1] == pytest.approx(0.5 / math.sqrt(X[1]))
    assert (before := native_iterations()) > 99_000
    xg.jvp(lambda x: newton(x, 30), (X,), (X,))  # forward mode needs other C
    assert native_iterations() == before
    xg.jvp(lambda x: newton(x, 100_000), (X,), (X,))
    assert native_iterations() > before + 99_000


def test_an_inner_loop_takes_over_where_one_iteration_exceeds_the_budget(monkeypatch):
    def f(x):
        total = 0.0
        for _ in range(2):
            total += pendulum(x, 300_000)
        return total + x[0]

    monkeypatch.setenv("XPGRAD_LOOP_MEMORY_MB", "4")
    np.testing.assert_allclose(xg.grad(f)(X) @ X, xg.jvp(f, (X,), (X,))[1])
    assert "one iteration needs more tape than the budget" in reasons()


def test_tapes_stay_within_the_budget(monkeypatch):
    def f(x):
        gradient = pendulum(x, 50_000)
        held.append(sum(run.state.used for run in runtime._tapes))
        return gradient

    held = []
    expected = xg.grad(f)(X)
    monkeypatch.setenv("XPGRAD_LOOP_MEMORY_MB", "0.25")
    np.testing.assert_allclose(xg.grad(f)(X), expected, rtol=1e-9)
    assert held[1] <= 2**18 < held[0] / 4


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="Windows has no timer signal.")
def test_ctrl_c_stops_a_native_loop():
    def f(x, steps):
        y = x[0]
        for _ in range(2):
            for k in range(steps):
                if math.sin(k) > 2:
                    y = y * y
        return y

    def interrupt(*_):
        raise KeyboardInterrupt

    xg.jvp(lambda x: f(x, 3), (X,), (X,))  # so that the C is built before the timer starts
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            xg.jvp(lambda x: f(x, 10**15), (X,), (X,))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert xg.jvp(lambda x: f(x, 3), (X,), (X,))[1] == X[0]


def test_compile_replays_a_native_loop_with_new_data():
    def f(x, data):
        levels, level, history = np.empty(len(data)), x[0], []
        for t in range(len(data)):
            level = level * x[1] + data[t] if data[t] > 0 else np.sin(level * x[2])
            levels[t] = level
            history.append(level)
        return levels @ np.array(history)

    compiled = xg.compile(xg.value_and_grad(f))
    for k, data in enumerate(np.random.default_rng(0).normal(size=(7, 30))):
        before, expected = native_iterations(), op_by_op(xg.value_and_grad(f), X + k / 99, data)
        np.testing.assert_allclose(np.hstack(compiled(X + k / 99, data)), np.hstack(expected))
    assert native_iterations() == before and compiled.explain().variants == 1


@pytest.mark.parametrize("which", range(4))
def test_compile_notices_other_plain_numbers_among_traced_results(which):
    def f(x, data):
        level, total, numbers, records = x[0], 0.0, [], []
        for t in range(len(data)):
            level, total = level * x[1] + data[t], total + data[t] * (which == 0)
            numbers.append(level)
            numbers.append(data[t] * (which == 1))
            records.append((level, data[t] * (which == 2), data[:2] * (which == 3)))
        return level * (total + numbers[1] + records[0][1] + records[0][2][1])

    compiled = xg.compile(xg.grad(f))
    for data in [X] * 4 + [2 * X]:
        np.testing.assert_allclose(compiled(X, data), op_by_op(xg.grad(f), X, data))
    assert compiled.explain().variants == 1


def test_triangles_and_hstack_of_numbers():
    def f(x):
        a, v = np.outer(x[:2], x), x
        for t in range(3):
            a = np.tril(a + v, t - 1) + 2 * np.triu(a * x[0]) + np.triu(a, k=1)
            v = np.hstack([a[1, 0], a[0, 1:] * v[:1]]) + np.hstack((1, [t, x[1]]))
        return np.sum(a * v)

    check(f, iterations=3)


def test_compile_notices_another_number_of_steps():
    def f(x):
        y, steps = x[0], 0
        while y < 50:
            y, steps = y * (1 + x[1]), steps + 1
        return y * steps

    compiled = xg.compile(xg.grad(f))
    for x in [X] * 4 + [2 * X, X, 3 * X]:
        np.testing.assert_allclose(compiled(x), op_by_op(xg.grad(f), x))
    assert compiled.explain().variants == 1 and "long loop" in compiled.explain().eager_reason


def test_compile_keeps_a_native_loop_without_a_warning_and_explains_it():
    compiled = xg.compile(xg.grad(pendulum))
    with warnings.catch_warnings(action="error"):
        for k in range(4):
            np.testing.assert_allclose(compiled(X + k), op_by_op(xg.grad(pendulum), X + k))
    assert "iterations natively" in compiled.explain()
