"""Gradients of unchanged NumPy simulations, beside NumPy's forward run and ports to JAX.

python benchmarks/simulations.py    # JAX's column needs `pip install jax`
"""

import importlib.util
import math
import time
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import xpgrad as xg

RAIN = np.random.default_rng(0).gamma(0.4, 5.0, 40_000)
SIGNAL = np.sin(np.arange(3000.0) / 9)


def reservoir(theta: np.ndarray) -> float:
    """A store of water that spills when it is full: numbers, `math` and a branch."""
    level, cost = 10.0, 0.0
    for rain in RAIN:
        flow = theta[0] * level ** theta[1]
        if level > 30:
            flow += theta[2] * (level - 30)
        level += rain - flow
        cost += math.log1p(flow)
    return cost


def reservoir_jax(jax: Any, theta: Any) -> Any:
    def step(level: Any, rain: Any) -> Any:
        flow = theta[0] * level ** theta[1] + theta[2] * jax.numpy.maximum(level - 30, 0)
        return level + rain - flow, jax.numpy.log1p(flow)

    return jax.lax.scan(step, 10.0, RAIN)[1].sum()


def network(theta: np.ndarray) -> float:
    """A recurrent network of 8 units that predicts a signal: small arrays."""
    weights, state, cost = theta.reshape(8, 8), np.zeros(8), 0.0
    for t in range(len(SIGNAL) - 1):
        state = np.tanh(weights @ state + SIGNAL[t])
        cost += (state.mean() - SIGNAL[t + 1]) ** 2
    return cost


def network_jax(jax: Any, theta: Any) -> Any:
    def step(state: Any, pair: Any) -> Any:
        state = jax.numpy.tanh(theta.reshape(8, 8) @ state + pair[0])
        return state, (state.mean() - pair[1]) ** 2

    return jax.lax.scan(step, np.zeros(8), (SIGNAL[:-1], SIGNAL[1:]))[1].sum()


def _reacted(u: Any, rate: Any) -> Any:
    inner = u[1:-1, 1:-1]
    around = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
    return inner + 0.2 * (around - 4 * inner) + rate * inner * (1 - inner)


def front(theta: np.ndarray) -> float:
    """A population that spreads over a grid: a stencil, written in place."""
    u = np.full((96, 96), 0.01)
    for _ in range(600):
        u[1:-1, 1:-1] = _reacted(u, theta[0])
        u[0] = theta[1]
    return u.sum()


def front_jax(jax: Any, theta: Any) -> Any:
    def step(_: int, u: Any) -> Any:
        return u.at[1:-1, 1:-1].set(_reacted(u, theta[0])).at[0].set(theta[1])

    return jax.lax.fori_loop(0, 600, step, jax.numpy.full((96, 96), 0.01, float)).sum()


def smoothing(theta: np.ndarray) -> float:
    """Gauss-Seidel sweeps: nested loops over single elements."""
    u = np.zeros((40, 40))
    for _ in range(20):
        for i in range(1, 39):
            for j in range(1, 39):
                around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
                u[i, j] += theta[0] * ((around + theta[1]) / 4 - u[i, j])
    return np.sum(u**2)


def smoothing_jax(jax: Any, theta: Any) -> Any:
    def step(k: Any, u: Any) -> Any:
        i, j = 1 + k // 38 % 38, 1 + k % 38
        around = u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]
        return u.at[i, j].add(theta[0] * ((around + theta[1]) / 4 - u[i, j]))

    return (jax.lax.fori_loop(0, 20 * 38 * 38, step, jax.numpy.zeros((40, 40))) ** 2).sum()


CASES = [
    (reservoir, reservoir_jax, np.array([0.05, 1.1, 0.5])),
    (network, network_jax, np.random.default_rng(1).normal(0, 0.2, 64)),
    (front, front_jax, np.array([0.01, 1.0])),
    (smoothing, smoothing_jax, np.array([1.2, 0.1])),
]


def measure(function: Callable[[Any], Any], theta: np.ndarray) -> tuple[Any, float, float]:
    """The result, the seconds of the first call, and those of the quickest later one."""
    start = time.perf_counter()
    result = np.asarray(function(theta))
    first = time.perf_counter() - start
    return result, first, min(timeit.repeat(lambda: np.asarray(function(theta)), number=1))


def main() -> None:
    jax: Any = importlib.util.find_spec("jax") and importlib.import_module("jax")
    if jax:
        jax.config.update("jax_enable_x64", True)
    print(f"{'':12}{'NumPy forward':>15}{'xg.grad (first call)':>26}{'JAX port (first call)':>26}")
    for program, port, theta in CASES:
        plain = measure(program, theta)[2]
        ours, first, later = measure(xg.grad(program), theta)
        line = f"{program.__name__:12}{1e3 * plain:12.1f} ms{1e3 * later:15.1f} ms ({first:.1f} s)"
        if jax:
            theirs, first, later = measure(jax.jit(jax.grad(partial(port, jax))), theta)
            np.testing.assert_allclose(ours, theirs, rtol=1e-6)
            line += f"{1e3 * later:15.1f} ms ({first:.1f} s)"
        print(line)


if __name__ == "__main__":
    main()
