"""Sampling images at computed coordinates, as spatial transformers and optical flow do."""

import itertools
import math
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import new_shape
from xpgrad.nn.functional.activations import hardtanh
from xpgrad.nn.functional.operands import as_float, cast_like, narrowed, widened
from xpgrad.nn.functional.resize_tables import cubic
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions.creation import arange, ones
from xpgrad.tensors.functions.manipulation import broadcast_to, moveaxis, stack
from xpgrad.tensors.tensor import Tensor, wrap

__all__ = ["affine_grid", "grid_sample"]


def affine_grid(theta: ArrayLike, size: Any, align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` applies the maps theta @ (x, y, 1), or (x, y, z, 1)."""
    maps, shape = wrap(as_float(theta)), new_shape(size)
    sides = shape[2:]
    if len(sides) not in (2, 3) or maps.shape != (shape[0], len(sides), len(sides) + 1):
        raise ShapeError(f"theta of shape {maps.shape} does not fit images of size {shape}.")
    lines = []
    for later, n in enumerate(reversed(sides)):
        line = (2 * arange(n, device=maps.device) + 1 - n).astype(maps.dtype)
        line = line / max(n - 1 if align_corners else n, 1)
        lines.append(broadcast_to(line.reshape(n, *[1] * later), sides))
    points = stack([*lines, ones(sides, maps.dtype, device=maps.device)], -1)
    out = points.reshape(math.prod(sides), len(sides) + 1) @ maps.mT
    return out.reshape(shape[0], *sides, len(sides))


def _into_bounds(coords: Tensor, length: int, padding_mode: str, align_corners: bool) -> Tensor:
    if padding_mode == "reflection":
        low, span = (0, max(length - 1, 1)) if align_corners else (-0.5, length)
        coords = low + span - abs(abs(coords - low) % (2 * span) - span)
    return coords if padding_mode == "zeros" else hardtanh(coords, 0, length - 1)


def _taps(
    coords: Tensor, length: int, mode: str, padding_mode: str, align_corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one axis: the pixels that these coordinates read, each with its weight."""
    coords = ((coords + 1) * (length - 1 if align_corners else length) - (not align_corners)) / 2
    if mode != "bicubic":
        coords = _into_bounds(coords, length, padding_mode, align_corners)
    first = fn.floor(coords)
    rest = coords - first
    if mode == "nearest":
        taps = [(fn.round(coords), 1 + 0 * rest)]
    elif mode == "bilinear":
        taps = [(first, 1 - rest), (first + 1, rest)]
    else:
        pixels = (
            _into_bounds(first + k, length, padding_mode, align_corners) for k in range(-1, 3)
        )
        taps = [(pixel, cubic(abs(rest - k), -0.75, fn)) for k, pixel in enumerate(pixels, -1)]
    masked = [((pixel >= 0) & (pixel < length), pixel, weight) for pixel, weight in taps]
    return [(fn.where(kept, pixel, 0).astype(dtypes.int64), w * kept) for kept, pixel, w in masked]


def grid_sample(
    input: ArrayLike,
    grid: ArrayLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Read images or volumes at the points (x, y) or (x, y, z) of a grid, which span -1 to 1."""
    if mode not in ("bilinear", "nearest", "bicubic"):
        raise ValueError(f'mode must be "bilinear", "nearest" or "bicubic", not {mode!r}.')
    if padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f'Pad by "zeros", "border" or "reflection", not {padding_mode!r}.')
    value, half = widened(as_float(input))
    x, points, dims = wrap(value), wrap(cast_like(grid, value)), value.ndim - 2
    fits = points.ndim == x.ndim > 3 and (len(points), points.shape[-1]) == (len(x), dims)
    if not fits or 0 in x.shape[2:]:
        raise ShapeError(
            f"grid_sample needs input of (batch, channels, *sides) and a grid of (batch, *new "
            f"sides, number of sides), but got {x.shape} and {points.shape}."
        )
    axes = [
        _taps(points[..., dims - 1 - axis], length, mode, padding_mode, bool(align_corners))
        for axis, length in enumerate(x.shape[2:])
    ]
    pixels, images = moveaxis(x, 1, -1), arange(len(x), device=x.device).reshape(-1, *[1] * dims)
    out: Any = 0
    for corner in itertools.product(*axes):
        coords, weights = zip(*corner, strict=True)
        weight = math.prod(weights[1:], start=weights[0])[..., None]
        values = pixels[(images, *coords)]
        out = out + fn.where((weight == 0) & ~fn.isfinite(values), 0, values) * weight
    return narrowed(moveaxis(out, -1, 1), half)
