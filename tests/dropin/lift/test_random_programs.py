"""Seeded random programs with hidden state, sets and aliasing: plain, lifted and compiled agree."""

import bisect
import math

import numpy as np
import pytest

import xpgrad as xg

STATEMENTS = [
    "a[{i}] = x[{j}] * b[{i}]",
    "b = a[::-1]",
    "a, b = b, a",
    "b = np.sin(b) + x",
    "a += x * 0.5",
    "a[1:] = b[:-1] * x[{i}]",
    "a[...] = {i}",
    "state['buffer'][{i}] = total * x[{j}]",
    "a = state['buffer']",
    "state['calls'] += 1; total += state['calls'] * x[{i}]",
    "total += len(set(np.floor(a))) * x[{j}]",
    "total += x[{i}] * (np.floor(x[{j}]) in {{0, 2}})",
    "total += cache.setdefault(x[{i}], math.cos(x[{i}]))",
    "total += bisect.bisect(sorted(a), 0.777) * b[{j}]",
    "for v in a: total = math.tanh(total + v)",
    "total = total * (2 if type(b) is np.ndarray and not hasattr(b[0], '__len__') else 3)",
]
X = np.array([0.6, 1.3, 2.45])


def random_program(seed):
    """A new copy of the program, with a state of its own."""
    rng = np.random.default_rng(seed)
    lines = [s.format(i=rng.integers(3), j=rng.integers(3)) for s in rng.choice(STATEMENTS, 8)]
    lines = ["a, b, total, cache = np.zeros(3), np.ones(3), 0.1, {}", *lines]
    state = {"buffer": np.full(3, 0.3), "calls": 0}
    scope = {"np": np, "math": math, "bisect": bisect, "state": state}
    exec("\n    ".join(["def f(x):", *lines, "return total + a @ b + x[0]"]), scope)
    return scope["f"], state


@pytest.mark.filterwarnings("ignore:xg.compile runs")
@pytest.mark.parametrize("seed", range(40))
def test_values_state_and_gradients_agree(seed):
    (plain, state), (f, f_state), (g, g_state) = (random_program(seed) for _ in range(3))
    lifted, compiled = xg.value_and_grad(f), xg.compile(g)
    for step in range(5):
        x = X + 0.37 * step
        expected, (value, gradient) = plain(x), lifted(x)
        np.testing.assert_allclose([value, compiled(x)], expected, 1e-10)
        for other in f_state, g_state:
            np.testing.assert_allclose(other["buffer"], state["buffer"], 1e-10)
            assert other["calls"] == state["calls"]
        if not step:
            ends = [[random_program(seed)[0](X + e) for e in (h, -h)] for h in 1e-6 * np.eye(3)]
            np.testing.assert_allclose(
                gradient, np.subtract(*np.transpose(ends)) / 2e-6, 1e-5, 1e-6
            )
