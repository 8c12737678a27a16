"""Seeded random programs with loops, and a comparison of native loops with op-by-op runs."""

import linecache
import os
import random
from unittest import mock

import numpy as np

import xpgrad as xg

HOT_LOOPS = []  # the headers of the loops that have been hot in the running test

TEMPLATE = """
import math
import numpy as np

DATA = np.sin(np.arange({n}.0))
PLACES = np.arange({n}) * 7 % 5

class Box:
    def __init__(self, level):
        self.level, self.history = level, []

    def step(self, x, rate=0.3):
        if x > 0.9:
            return rate
        self.level += rate * (x - self.level)
        return self.level

def first_above(values, limit):
    for k, value in enumerate(values):
        if value > limit:
            return k * value
    return limit

def program(theta, report):
    a, b, c, k = theta[0], 0.5, 0, 1
    u, v, w = np.linspace(0, 1, {n}), np.cos(theta[1] * DATA), np.zeros({n})
    m = np.outer(theta[:3], DATA[1:4]) + 2 * np.eye(3)
    first, tail = u, w[1:]
    box, table = Box(theta[2]), {{"gain": theta[3], "count": 0}}
    numbers, arrays, log, t = [0.25, theta[1]], [], [], 0
    scale = lambda x: math.tanh(x * table["gain"])
{loop}
    state = [a, b, c, k, t, u, v, w, m, first, tail, box.level, *table.values()]
    state += [*box.history, *numbers, *arrays]
    report += [log, [[x is y for y in state[5:11]] for x in state[5:11] + arrays]]
    report += [[isinstance(x, kind) for x in state] for kind in (int, float, np.generic)]
    u += 0.125
    w[-1] = a
    return sum(np.sum(np.cos(x + i)) for i, x in enumerate(state))
"""
HEADERS = [
    "for t in range(7):", "for t in range(9, 0, -2):", "for t, b in enumerate(DATA[:8]):",
    "for t, b in zip(range(6), v):", "for t in PLACES[:6]:", "for t in [3, 1, 4, 1, 5, 2]:",
    "while t < 7:\n        t += 1", "while True:\n        t += 1\n        if t > 6: break",
]  # fmt: skip


class Writer:
    def __init__(self, seed, exits):
        self.random, self.exits = random.Random(seed), exits
        self.n = self.random.choice([9, 12, 40, 300])

    def pick(self, *options, depth=0):
        """One of the options, with a random expression for each of S, V, I and C."""
        makers = {"S": self.scalar, "V": self.vector, "I": self.index, "C": self.condition}
        parts = self.random.choice(options).split("$")
        return parts[0] + "".join(makers[part[0]](depth + 1) + part[1:] for part in parts[1:])

    def index(self, depth):
        return self.pick("t % 9", "k % 7", "-1", "2", "(t * 3 - 20) // 4", "PLACES[t % 9]")

    def scalar(self, depth):
        leaves = "a", "b", "c", "theta[$I % 4]", "u[$I]", "v[$I]", "tail[1]", "box.level", "0.37"
        if depth > 2:
            return self.pick(*leaves, "numbers[-1]", "t", "m[1, t % 3]", depth=depth)
        return self.pick(
            *leaves, "($S + $S)", "($S * $S)", "($S - 2)", "($S / (2 + $S ** 2))", "math.sin($S)",
            "np.tanh($S)", "min($S, $S)", "max(0, $S)", "abs($S)", "($S if $C else $S)",
            "scale($S)", "box.step($S)", "first_above(v, $S)", "np.mean($V)", "($V @ $V) / 99",
            "np.max($V)", "(u[:t] @ v[:t])", "np.linalg.det(m) / 9", "math.sqrt(1 + $S ** 2)",
            "sum(x * a for x in (b, c))", "np.sum(v[DATA > 0.3]) / 50", "float($S)", "($S % 0.73)",
            "np.linalg.solve(m, u[:3])[1]", depth=depth,
        )  # fmt: skip

    def vector(self, depth):
        leaves = "u", "v", "w", "DATA", "first", "v[::-1]"
        if depth > 2:
            return self.pick(*leaves)
        return self.pick(
            *leaves, "($V + $V)", "($V * $S)", "($V * $V)", "np.sin($V)", "np.roll($V, t)",
            "np.where($V > 0.21, $V, $S)", "np.maximum($V, 0.11)", "$V[PLACES]", "$V.copy()",
            "np.clip($V, -0.4, 0.6)", "($V[:, None] * u[:3]).sum(axis=1)",
            "np.concatenate([$V[2:], $V[:2]])", "(np.outer($V, v[:4]) @ u[:4])", depth=depth,
        )  # fmt: skip

    def condition(self, depth):
        return self.pick(
            "$S > 0.313", "t % 3 == 1", "k < 4", "(0.1 < $S < 0.8)", "(t > 2 and $S < 0.47)",
            "(not k % 2 or $S > 0.6)", depth=depth + 1,
        )  # fmt: skip

    def statement(self, depth):
        kind = self.random.random()
        if depth < 3 and kind < 0.2:
            return [self.pick("if $C:"), *self.block(depth, 2), "else:", *self.block(depth, 1)]
        if depth < 2 and kind < 0.3:
            return [self.pick("for k in range(t % 4):", "for k in (1, 2):"), *self.block(depth, 2)]
        if self.exits and kind < 0.42:
            return [self.pick("if $C: log.append(str(t))")]
        return [self.pick(
            "a = math.sin($S)", "b = np.cos($S)", "c += scale($S)", "k = (k * 3 + t) % 11",
            "a, b = b, a", "u[$I] = math.sin($S)", "w[$I] += scale($S)", "u = np.sin($V)",
            "v = np.cos($V)", "w[:] = np.sin($V)", "u[1:] += 0.1 * np.sin($V)[:-1]", "u, v = v, u",
            "u, w = w, u", "v = u", "tail *= 0.9", "w[1:-1] = 0.3 * (w[2:] + w[:-2]) + a",
            "v[:t] -= 0.1 * v[:t][::-1]", "w[DATA < 0] = math.sin($S)", "w[PLACES] = np.sin($V)",
            "m = 2 * np.eye(3) + 0.3 * np.sin(m @ m.T)", "m[t % 3] += 0.05 * np.sin(u[:3])",
            "table['gain'] = math.cos($S)", "table['count'] += 1", "box.history.append($S)",
            "numbers.append(math.sin($S))", "numbers[0] = math.sin($S)", "arrays.append($V * a)",
            "u = u * 0.9; arrays.append(u)", "tail = v[1:]", "if $C: continue",
            "if t > 3 and $C: break", "np.add.at(w, PLACES, np.sin($V) / 70)",
        )]  # fmt: skip

    def block(self, depth, most):
        count = self.random.randint((most + 1) // 2, most)
        return ["    " + line for _ in range(count) for line in self.statement(depth + 1)]


def random_program(seed, exits=False):
    writer = Writer(seed, exits)
    lines = [writer.random.choice(HEADERS), *writer.block(0, 6)]
    text = TEMPLATE.format(n=writer.n, loop="\n".join("    " + line for line in lines))
    name, namespace = f"<loop program {seed} {exits}>", {"__name__": "random_program"}
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), namespace)
    return namespace["program"], text


def op_by_op(function, *args):
    with mock.patch.dict(os.environ, XPGRAD_NATIVE_LOOPS="0"):
        return function(*args)


def native_iterations():
    return sum(header.native_iterations for header in HOT_LOOPS)


def reasons():
    return [reason for header in HOT_LOOPS for _, reason in header.reasons]


def check(function, x=(0.3, 0.7, 0.2), iterations=None, rtol=1e-9):
    x, before = np.array(x), native_iterations()
    value, gradient = xg.value_and_grad(function)(x)
    assert iterations is None or native_iterations() - before == iterations, reasons()
    np.testing.assert_allclose(value, function(x.copy()), rtol=rtol)
    np.testing.assert_allclose(gradient, op_by_op(xg.grad(function), x), rtol=rtol, atol=rtol / 100)


def compare_random_program(seed, exits):
    program, text = random_program(seed, exits)
    theta, reports = np.random.default_rng(seed).uniform(0.1, 0.9, 4), ([], [], [])
    plain = program(theta.copy(), reports[0])
    _, expected = op_by_op(xg.value_and_grad(lambda x: program(x, reports[1])), theta)
    value, gradient = xg.value_and_grad(lambda x: program(x, reports[2]))(theta)
    np.testing.assert_allclose(value, plain, rtol=1e-9, err_msg=text)
    np.testing.assert_allclose(gradient, expected, rtol=1e-7, atol=1e-9, err_msg=text)
    assert reports[2] in reports[:2], text
    if seed % 4 == 0:
        _, tangent = xg.jvp(lambda x: program(x, []), (theta,), (theta,))
        np.testing.assert_allclose(tangent, expected @ theta, rtol=1e-7, atol=1e-9, err_msg=text)
