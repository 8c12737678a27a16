"""A function's derivatives at t = 0, by a polynomial through its values at t = h, 2h, ..."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

NODES = np.arange(1, 7)
STEPS = (4e-2, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6)
# Errors of the extrapolated value, relative to the function's change over the nodes.
GOAL, ACCEPTED, JUMP = 1e-9, 1e-5, 1e-2

# The polynomial through 0 and the nodes has these first two derivatives at 0:
# _DERIVATIVES @ (values - f(0)).
_DERIVATIVES = np.linalg.inv(NODES[:, None] ** NODES * 1.0)[:2] * [[1], [2]]


def weights_at_zero(nodes: np.ndarray) -> list[float]:
    """The polynomial through values at these nodes is `weights @ values` at 0 (Lagrange)."""
    return [math.prod(j / (j - k) for j in nodes.tolist() if j != k) for k in nodes.tolist()]


def best_nodes(sides: list["OneSidedLimit"]) -> np.ndarray:
    """Nodes on both sides of 0 if both can be used, as interpolating amplifies rounding less."""
    step = min((side.step for side in sides), key=abs)
    return step * (NODES if len(sides) == 1 else np.array([-6, -4, -2, 2, 4, 6]))


class OneSidedLimit(NamedTuple):
    """What one side of 0 says of each element of a function. NaN means that it says nothing."""

    step: float
    derivatives: np.ndarray  # the first and the second, in two rows
    uncertainty: np.ndarray  # of each of these
    relative_error: np.ndarray

    @property
    def is_accurate(self) -> np.ndarray:
        return self.relative_error <= ACCEPTED


def one_sided_limit(
    function: Callable[[float], np.ndarray], at_zero: np.ndarray, sign: int
) -> OneSidedLimit:
    """Shrink the step until the extrapolation reproduces `at_zero`, or rounding makes it worse."""
    best = _extrapolate(function, at_zero, sign * STEPS[0])
    for step in STEPS[1:]:
        if np.all((best.relative_error <= GOAL) | ~np.isfinite(at_zero)):
            break
        limit = _extrapolate(function, at_zero, sign * step)
        # A function that turns constant near 0 has only entered the tolerance of its shortcut.
        is_flattened = (limit.derivatives[0] == 0) & (
            abs(best.derivatives[0]) > best.uncertainty[0]
        )
        if is_flattened.any() or (best.is_accurate.all() and _score(limit) >= _score(best)):
            break
        best = min(best, limit, key=_score)
    return best


def _score(limit: OneSidedLimit) -> float:
    return np.log(np.fmin(limit.relative_error, 1) + GOAL).sum()


def _extrapolate(
    function: Callable[[float], np.ndarray], at_zero: np.ndarray, step: float
) -> OneSidedLimit:
    changes = np.stack([function(k * step) - at_zero for k in NODES.tolist()])
    error = abs(weights_at_zero(NODES) @ changes)
    rounding = 100 * np.finfo(float).eps * abs(at_zero)
    # An element that hardly changes is measured against the typical element.
    sizes = abs(changes).max(axis=0)
    finite = sizes[np.isfinite(sizes)]
    # The exception is a tail of a density, which is tiny but moves steadily, unlike rounding noise.
    is_steady = abs(np.sign(np.diff(changes.real, axis=0)).sum(0)) == len(NODES) - 1
    is_tail = is_steady & (abs(changes[0]) < 100 * abs(at_zero))
    typical = np.where(is_tail, 0, np.median(finite) if finite.size else 0)
    sizes = sizes + typical + rounding / GOAL + 1e-300
    relative_error = np.where(error < JUMP * sizes, error / sizes, np.nan)
    powers = np.array([[step], [step**2]])
    uncertainty = np.array([[10], [100]]) * (relative_error + 10 * GOAL) * sizes / abs(powers)
    return OneSidedLimit(step, _DERIVATIVES @ changes / powers, uncertainty, relative_error)
