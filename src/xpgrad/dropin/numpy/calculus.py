"""Differences, integrals and interpolation of sampled functions."""

import math
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Axes
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_axes, as_axis
from xpgrad.dropin.numpy.joining import concatenate
from xpgrad.dropin.numpy.operands import array_of, check_cast, inexact, is_known_true, operand
from xpgrad.dropin.numpy.registry import implements
from xpgrad.tensors.functions import statistics
from xpgrad.tensors.functions.creation import result_type
from xpgrad.tensors.functions.elementwise import isfinite, isnan, where
from xpgrad.tensors.functions.manipulation import along, concat, moveaxis
from xpgrad.tensors.functions.selection import argsort, searchsorted
from xpgrad.tensors.tensor import Tensor


@implements(np.diff)
def diff(
    a: ArrayLike, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Tensor:
    return statistics.diff(array_of(a), n, axis, prepend, append)


@implements(np.ediff1d)
def ediff1d(ary: ArrayLike, to_end: ArrayLike = None, to_begin: ArrayLike = None) -> Tensor:
    steps = diff(array_of(ary).reshape(-1))
    parts = [array_of(part) for part in (to_begin, steps, to_end) if part is not None]
    return concatenate(parts, None, dtype=steps.dtype)


def _derivative(f: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """The derivative along the first axis, from a parabola through every three neighbours."""
    if len(f) <= edge_order:
        raise ShapeError(f"A gradient of order {edge_order} needs more than {len(f)} samples.")
    if not np.ndim(spacing):
        secants = diff(f, axis=0) / spacing
        inside = (f[2:] - f[:-2]) / (2.0 * spacing)
    elif spacing.shape == f.shape[:1]:
        steps = diff(inexact(spacing)).reshape(-1, *[1] * (f.ndim - 1))
        secants = diff(f, axis=0) / steps
        inside = (steps[1:] * secants[:-1] + steps[:-1] * secants[1:]) / (steps[:-1] + steps[1:])
    else:
        raise ShapeError(f"Coordinates of shape {spacing.shape} do not fit {len(f)} samples.")
    first, last = secants[:1], secants[-1:]
    if edge_order == 2:  # a parabola's secant slope is the mean of its end derivatives
        first, last = 2 * first - inside[:1], 2 * last - inside[-1:]
    return concat([first, inside, last]).astype(f.dtype)


@implements(np.gradient)
def gradient(f: Any, *varargs: Any, axis: Axes = None, edge_order: int = 1) -> Any:
    f, spacings = inexact(f), [operand(x) for x in varargs or (1.0,)]
    axes = as_axes(axis, f.ndim)
    if len(spacings) == 1 and not np.ndim(spacings[0]):
        spacings *= len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"np.gradient got {len(spacings)} spacings for {len(axes)} axes.")
    if edge_order not in (1, 2):
        raise ValueError(f"edge_order must be 1 or 2, not {edge_order}.")
    results = tuple(
        +moveaxis(_derivative(moveaxis(f, one, 0), spacing, edge_order), 0, one)
        for one, spacing in zip(axes, spacings, strict=True)
    )
    return results[0] if len(results) == 1 else results


@implements(np.trapezoid)
def trapezoid(y: ArrayLike, x: ArrayLike = None, dx: ArrayLike = 1.0, axis: int = -1) -> Tensor:
    y, widths = array_of(y), operand(dx)
    if x is not None:
        x = array_of(x)
        after = y.ndim - 1 - as_axis(axis, y.ndim)
        widths = diff(x).reshape(-1, *[1] * after) if x.ndim == 1 else diff(x, axis=axis)
    heights = along(y, axis, slice(1, None)) + along(y, axis, slice(-1))
    return (widths * heights / 2.0).sum(axis)


@implements(np.unwrap)
def unwrap(
    p: ArrayLike, discont: ArrayLike = None, axis: int = -1, *, period: ArrayLike = math.tau
) -> Tensor:
    p, period = array_of(p), operand(period)
    steps = diff(p, axis=axis)
    dtype = result_type(steps, period)
    half, odd = divmod(period, 2) if dtype.kind in "iu" else (period / 2, 0)
    wrapped = (steps + half) % period - half
    wrapped = where((wrapped == -half) & (steps > 0) & (odd == 0), half, wrapped)
    is_small = abs(steps) < (period / 2 if discont is None else discont)
    result = p.astype(dtype)
    later = along(result, axis, slice(1, None))
    later += where(is_small, 0, wrapped - steps).cumsum(axis)
    return result


@implements(np.interp)
def interp(
    x: ArrayLike, xp: ArrayLike, fp: ArrayLike, left: Any = None, right: Any = None,
    period: ArrayLike = None,
) -> Tensor:  # fmt: skip
    """At a knot, the derivative is taken from the right; at the last knot, from the left."""
    x, knots, heights = array_of(x), array_of(xp), array_of(fp)
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size:
        raise ShapeError(
            f"np.interp needs xp and fp of one length, not {knots.shape} and {heights.shape}."
        )
    check_cast(result_type(x, knots), np.float64, "same_kind")
    x, knots = x.astype(np.float64), knots.astype(np.float64)
    heights = heights.astype(result_type(heights, np.float64))
    if period is not None:
        if is_known_true(array_of(period) == 0):
            raise ValueError("The period cannot be zero.")
        period, left, right = abs(period), None, None
        x, order = x % period, argsort(knots % period)
        knots, heights = (knots % period)[order], heights[order]
        knots = concat([knots[-1:] - period, knots, knots[:1] + period])
        heights = concat([heights[-1:], heights, heights[:1]])
    if len(knots) == 1:
        knots, heights = concat([knots, knots]), concat([heights, heights])
    with ignore_fp_errors():
        result = _on_segments(x, knots, heights)
    if left is not None or not is_known_true((x >= knots[0]).all()):
        result = where(x < knots[0], heights[0] if left is None else operand(left), result)
    if right is not None or not is_known_true((x <= knots[-1]).all()):
        result = where(x > knots[-1], heights[-1] if right is None else operand(right), result)
    return result


def _slopes(start: Tensor, stop: Tensor, low: Tensor, high: Tensor) -> Tensor:
    return (high - low) / where(stop == start, 1, stop - start)


def _on_segments(x: Tensor, knots: Tensor, heights: Tensor) -> Tensor:
    """For each x, the line through the knots on either side, or else through the nearest two."""
    segment = searchsorted(knots[1:-1], x, "right")
    start, low = knots[segment], heights[segment]
    if x.size > len(knots):  # a slope for each segment is then less work than one for each x
        slope = _slopes(knots[:-1], knots[1:], heights[:-1], heights[1:])[segment]
    else:
        slope = _slopes(start, knots[segment + 1], low, heights[segment + 1])
    result = slope * (x - start) + low
    if not is_known_true(isfinite(result).all()):
        # Infinite values give NaN above. NumPy uses the value at a knot or on a flat segment.
        stop, high = knots[segment + 1], heights[segment + 1]
        fallback = where(x == start, low, where(x == stop, high, low + high))
        result = where(isnan(result) & ~isnan(x + start + stop), fallback, result)
    if is_known_true(knots[-2] != knots[-1]):
        return result
    return where((x == knots[-1]) & (x == knots[-2]), heights[-1], result)
