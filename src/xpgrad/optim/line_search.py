"""A line search for the strong Wolfe conditions (Nocedal and Wright, Numerical Optimization, 3.5).

Its safeguards have PyTorch's constants, so that both libraries try the same points.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

DECREASE, CURVATURE = 1e-4, 0.9
MARGIN = 0.1  # the fraction of the bracket, at each end, in which trials are avoided
MAX_TRIALS = 25  # the limit for a search with `must_move`, which may exceed its budget


class Trial(NamedTuple):
    """A point on the line: how far along it lies, and the loss and its derivatives there."""

    length: float
    loss: float
    slope: float
    gradient: Any


def _cubic_minimum(a: Trial, b: Trial, least: float, most: float) -> float:
    """Where the cubic through both points and slopes is lowest, or else the bounds' middle."""
    span = b.length - a.length
    bend = a.slope + b.slope - 3 * (b.loss - a.loss) / span
    discriminant = bend * bend - a.slope * b.slope
    if 0 <= discriminant < math.inf:
        root = math.copysign(math.sqrt(discriminant), span)
        if divisor := b.slope - a.slope + 2 * root:
            return min(max(b.length - span * (b.slope + root - bend) / divisor, least), most)
    return (least + most) / 2


def strong_wolfe(
    probe: Callable[[float], Trial],
    start: Trial,
    length: float,
    *,
    budget: int,
    must_move: bool,
    resolution: float,
) -> Trial:
    """A point that is clearly lower and flatter than the start, or the best within the budget.

    The search tries `length`, and then at most `budget` more. A loss of NaN counts as too high.
    """

    def is_lower(point: Trial, rival: Trial | None) -> bool:
        enough = point.loss <= start.loss + DECREASE * point.length * start.slope
        return enough and math.isfinite(point.slope) and (rival is None or point.loss < rival.loss)

    def is_flat(point: Trial) -> bool:
        return abs(point.slope) <= -CURVATURE * start.slope

    # Bracketing: lengthen the step until a minimum lies between two points.
    before, point, trials = start, probe(length), 0
    while trials < budget and is_lower(point, before if trials > 1 else None):
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        nearest = point.length + 0.01 * (point.length - before.length)
        before, point = point, probe(_cubic_minimum(before, point, nearest, 10 * point.length))
        trials += 1

    # Zoom: narrow the bracket. `low` is the end with the lower loss.
    is_best = point.loss < before.loss and math.isfinite(point.slope)
    (low, high), crowded = (point, before) if is_best else (before, point), False
    while trials < (max(budget, MAX_TRIALS) if must_move and low is start else budget):
        left, right = sorted((low.length, high.length))
        if right - left < resolution or not left < (left + right) / 2 < right:
            break
        length, margin = _cubic_minimum(low, high, left, right), MARGIN * (right - left)
        inner = min(max(length, left + margin), right - margin)
        # A trial on an end of the bracket, or a second one near an end, would barely narrow it.
        if inner != length and (crowded or length in (left, right)):
            length = inner
        point, crowded, trials = probe(length), inner != length, trials + 1
        if not is_lower(point, low):
            is_best = point.loss < low.loss and math.isfinite(point.slope)
            low, high = (point, low) if is_best else (low, point)
        elif is_flat(point):
            return point
        else:
            low, high = point, low if point.slope * (high.length - low.length) >= 0 else high
    return low
