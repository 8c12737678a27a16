"""Resizing signals, images and volumes."""

import math
from typing import Any

from xpgrad.core.boxes import ArrayLike, Shape
from xpgrad.core.errors import ShapeError
from xpgrad.nn.functional import resize_tables as tables
from xpgrad.nn.functional.operands import as_float, narrowed, widened
from xpgrad.nn.functional.window_arguments import per_axis
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap

__all__ = ["interpolate"]

SMOOTH = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}  # the spatial axes of each
NEAREST = {"nearest": 0.0, "nearest-exact": 0.5}  # where each mode samples within a pixel


def interpolate(
    input: ArrayLike,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the axes after batch and channels, one by one, to a size or by a factor.

    With `align_corners` the centres of the corner pixels stay in place, and otherwise the edges.

    >>> interpolate([[[0.0, 4.0]]], scale_factor=2, mode="linear")
    Tensor([[[0., 1., 3., 4.]]])
    """
    given = as_tensor(input)
    _check_mode(given.shape, mode, align_corners, antialias)
    counts, steps = _new_sides(given.shape[2:], size, scale_factor, recompute_scale_factor)
    copies_labels = mode in NEAREST and given.dtype.kind in "biu"
    x, half = widened(as_float(given))
    chosen = {}
    for axis in reversed(range(2, x.ndim)):
        length, count, step = x.shape[axis], counts[axis - 2], steps[axis - 2]
        if align_corners:
            step = (length - 1) / (count - 1) if count > 1 else 0.0
        if count == length and (step == 1 or antialias or mode.endswith("linear")):  # as PyTorch
            continue
        if mode in NEAREST:
            table = tables.nearest(length, count, step, NEAREST[mode])
        elif mode == "area":
            table = tables.cells(length, count)
        elif antialias:
            table = tables.antialiased(length, count, step, mode == "bicubic")
        else:
            offset = 0.0 if align_corners else 0.5
            table = tables.interpolation(length, count, step, offset, mode == "bicubic")
        if copies_labels:
            given = given.take(asarray(table[0][:, 0], device=given.device), axis)
        else:
            chosen[axis] = table
    return +given if copies_labels else +narrowed(wrap(tables.resampled(x, chosen)), half)


def _check_mode(shape: Shape, mode: str, align_corners: bool | None, antialias: bool) -> None:
    if mode not in (modes := [*NEAREST, *SMOOTH, "area"]):
        raise ValueError(f"The mode of interpolate must be one of {modes}, not {mode!r}.")
    if align_corners is not None and mode not in SMOOTH:
        raise ValueError(f"align_corners goes with the modes {[*SMOOTH]}, not with {mode!r}.")
    if antialias and SMOOTH.get(mode) != 2:
        raise ValueError(f'antialias goes with "bilinear" and "bicubic", not with {mode!r}.')
    dims = len(shape) - 2
    if dims < 1 or dims != SMOOTH.get(mode, dims) or 0 in shape[2:]:
        raise ShapeError(
            f"interpolate with mode={mode!r} needs batch, channels and "
            f"{SMOOTH.get(mode, 'one or more')} sides that are not empty, but got shape {shape}."
        )


def _new_sides(
    sides: Shape, size: Any, scale_factor: Any, recompute: bool | None
) -> tuple[Shape, list[float]]:
    """The new lengths, and for each the distance in old pixels between two new ones."""
    if (size is None) == (scale_factor is None) or (recompute and size is not None):
        raise ValueError("interpolate needs either size or scale_factor, which it may recompute.")
    if size is None:
        is_listed = isinstance(scale_factor, tuple | list)
        factors = [float(f) for f in (scale_factor if is_listed else [scale_factor] * len(sides))]
        if len(factors) != len(sides) or not all(0 < f < math.inf for f in factors):
            raise ValueError(f"scale_factor={scale_factor} is not positive for each of {sides}.")
        size = [math.floor(n * f) for n, f in zip(sides, factors, strict=True)]
    counts = per_axis(size, len(sides), "The new size")
    if scale_factor is None or recompute:
        return counts, [old / new for old, new in zip(sides, counts, strict=True)]
    return counts, [1 / f for f in factors]
