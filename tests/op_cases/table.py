"""The table itself, and the makers of rows and of their arguments."""

import math
from dataclasses import dataclass

import numpy as np

import xpgrad as xg

inf, nan = math.inf, math.nan
EDGES = np.array([0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-200, 1e200, -1e200, inf, -inf, nan])


@dataclass
class Case:
    name: str
    function: object
    reference: object
    makers: tuple
    no_derivative: str = ""  # each of these three gives the reason for a skip
    no_vmap: str = ""
    no_float32: str = ""

    def arrays(self, seed=0):
        rng = np.random.default_rng(seed)
        return [np.asarray(make(rng)) for make in self.makers]


CASES: list[Case] = []


def row(name, function, reference, *makers, **skips):
    CASES.append(Case(name, function, reference, makers, **skips))


def same(name, function, *makers, **skips):
    """A row whose function takes the namespace, so that NumPy itself is the reference."""
    row(name, lambda *a: function(xg, *a), lambda *a: function(np, *a), *makers, **skips)


def named(name, suffix, *makers, **skips):
    row(f"{name}{suffix}", getattr(xg, name), getattr(np, name), *makers, **skips)


def edge(name, function, reference, *arrays):
    """A row of fixed, awkward values."""
    reason = "fixed edge values: the kinks have tests of their own"
    makers = [lambda rng, array=array: array for array in arrays]
    skips = {"no_derivative": reason, "no_vmap": reason}
    row(f"{name}-edges", function, reference, *makers, **skips)


def real(*shape, low=-2.0, high=2.0):
    return lambda rng: rng.uniform(low, high, shape)


def positive(*shape):
    return real(*shape, low=0.5)


def complex_(*shape):
    return lambda rng: rng.uniform(0.2, 0.9, shape) * np.exp(1j * rng.uniform(-3, 3, shape))


def integers(*shape, low=-3, high=3, dtype=np.int64):
    return lambda rng: rng.integers(low, high, shape, dtype)


def flags(*shape):
    return lambda rng: rng.random(shape) < 0.5


def with_zeros(*shape):
    return lambda rng: rng.uniform(-2, 2, shape) * (rng.random(shape) < 0.6)
