"""Symbols compute what numbers do, and their guards hold only where the same code would run."""

import math
import operator
import random

import numpy as np
import pytest

from xpgrad.core.symbols import Scope, hint
from xpgrad.ops.view_steps import selected

OPERATORS = (
    operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv,
    min, max, lambda a, b: a if a else b, lambda a, b: (a == b) + a, lambda a, b: round(a) - abs(b),
    lambda a, b: math.sin(a) * b, lambda a, b: len(f"{a}") + b, lambda a, b: np.cos(a) + b,
    lambda a, b: {2: b}.get(a, -b), lambda a, b: a * b // b, lambda a, b: (a >= b) * 2 + (a < 2),
)  # fmt: skip


def formula(seed, *numbers):
    rng, values = random.Random(seed), [*numbers, 2, -3]
    for _ in range(5):
        values.append(rng.choice(OPERATORS)(rng.choice(values), rng.choice(values)))
    return values


@np.errstate(all="ignore")
def test_where_the_guards_hold_the_results_are_pythons():
    rng, held = random.Random(0), 0
    for seed in range(300):
        draws = [(rng.randint(2, 5), rng.randint(-3, 3), rng.randint(-2, 2) / 2) for _ in range(12)]
        scope, (n, i, x) = Scope(), draws[0]
        try:
            results = formula(seed, scope.input(n, least=2), scope.input(i), scope.input(x))
        except ZeroDivisionError:
            continue
        assert repr(list(map(hint, results))) == repr(formula(seed, n, i, x))
        evaluate = scope.function(results)
        for numbers in draws[1:]:
            try:
                found = evaluate(*numbers)
            except ZeroDivisionError:
                continue
            if found is not None:
                held += 1
                assert repr(found) == repr(formula(seed, *numbers))
    assert held > 500


@pytest.mark.parametrize("step", [None, 2, -1, -3])
def test_a_symbolic_slice_selects_what_a_range_does(step):
    cases = [(n, a, b) for n in (0, 1, 4) for a in range(-5, 6, 2) for b in range(-6, 6, 2)]
    for case in cases:
        scope = Scope()
        n, a, b = map(scope.input, case)
        evaluate = scope.function(selected(slice(a, b, step), n))
        assert evaluate(*case) is not None
        for n, a, b in cases:
            if found := evaluate(n, a, b):
                start, count, stride = found
                assert range(start, start + count * stride, stride) == range(n)[a:b:step]


def test_lengths_that_are_equal_by_algebra_need_no_guard():
    scope = Scope()
    a, b = scope.input(3, least=2), scope.input(5, least=2)
    assert (a + 1) * b * 4 // (a + 1) == 4 * b and a * b > 1 and a + b - a == b
    assert not scope.guards and not scope.definitions
