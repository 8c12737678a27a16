"""Batch norm, group norm and sums over leading axes, with the channels first or last in memory."""

import itertools
import math
from functools import lru_cache
from typing import Any, NamedTuple

from xpgrad.adapters.cupy.launch import (
    FLOATS,
    PACK_BYTES,
    PACKED,
    THREADS,
    Kernel,
    accepts,
    accepts_with_weights,
    empty,
    power_of_two,
    processors,
    record,
    wide,
    widened,
)
from xpgrad.adapters.cupy.layouts import Order, arranged, empty_in, image_order, is_in, order_of
from xpgrad.core.adapters import Kernels
from xpgrad.core.dtypes import DType, float64
from xpgrad.ops import linear, norms

MAX_COLUMNS = 1 << 30  # which are counted in 32 bits
BLOCKS_PER_PROCESSOR, PACKS_PER_THREAD = 12, 8
LARGE_SUM, MANY_TERMS = 1 << 14, 64  # below these, CuPy's single launch is quicker

MOMENT_PARTS = Kernel("channels.cu", "moment_parts", PACKED)
FINISH_MOMENTS = Kernel("channels.cu", "finish_moments", FLOATS)
NORMALIZE = Kernel("channels.cu", "normalize", PACKED)
SLOPE_PARTS = Kernel("channels.cu", "slope_parts", PACKED)
ADD_PARTS = Kernel("channels.cu", "add_parts", FLOATS)
NORMALIZE_BACKWARD = Kernel("channels.cu", "normalize_backward", PACKED)


class Shape(NamedTuple):
    """As in channels.cu."""

    batch: int
    outer: int
    channels: int
    inner: int
    group_size: int = 1

    @property
    def groups(self) -> int:
        return self.batch * self.channels // self.group_size


@lru_cache(1024)
def _plan(shape: Shape, itemsize: int, processors: int) -> tuple[int, Any, Any]:
    """The pack size, the grid and the block."""
    run = shape.inner if shape.inner > 1 else shape.channels
    n = 1 if run * itemsize % PACK_BYTES else PACK_BYTES // itemsize
    width = power_of_two(run / n, 32)
    if shape.inner > 1:
        width = max(width, power_of_two(run / n * min(shape.outer / PACKS_PER_THREAD, 1), THREADS))
    height = max(power_of_two(shape.outer, THREADS // width), 32 // width)
    along = -(-run // (n * width))
    across = shape.batch * (shape.channels if shape.inner > 1 else along)
    # Split the sums only until the card is full: each block has its coefficients to fetch.
    packs = -(-shape.outer // height) * (along if shape.inner > 1 else 1)
    splits = max(1, min(BLOCKS_PER_PROCESSOR * processors // across, packs // PACKS_PER_THREAD))
    down = min(splits, -(-shape.outer // height))
    return n, (across, down, splits // down), (width, height)


def _walk(kernel: Kernel, shape: Shape, x: Any, *args: Any) -> None:
    n, grid, block = _plan(shape, x.itemsize, processors(x))
    kernel[x.dtype, n](grid, block, (*args, record(shape)))


def _parts(kernel: Kernel, shape: Shape, x: Any, *args: Any) -> Any:
    _, grid, _ = _plan(shape, x.itemsize, processors(x))
    parts = empty(x, (grid[1] * grid[2], shape.batch * shape.channels, 2), float64)
    _walk(kernel, shape, x, parts, x, *args)
    return parts


def _finish(kernel: Any, shape: Shape, parts: Any, dtype: DType, *args: Any) -> Any:
    out = empty(parts, (2, shape.groups), dtype)
    count = parts.size // (2 * shape.batch * shape.channels)
    height = power_of_two(count * shape.group_size / 4, 128)
    width = THREADS // height
    kernel((-(-shape.groups // width),), (width, height), (out, parts, count, *args, record(shape)))
    return out


def column_totals(parts: Any, columns: int, dtype: DType) -> Any:
    """Two rows: for each column, the total of its parts' first sums, and of their second."""
    return _finish(ADD_PARTS[dtype], Shape(1, 1, columns, 1), parts, dtype, None, 1.0)


def _moments(shape: Shape, x: Any) -> Any:
    return _finish(FINISH_MOMENTS[x.dtype], shape, _parts(MOMENT_PARTS, shape, x), wide(x.dtype), x)


def _image(x: Any, groups: int | None = None) -> tuple[Order, Shape, Any]:
    """How the kernels see `x`: with `groups`, each image has statistics of its own."""
    order, (images, channels), pixels = image_order(x), x.shape[:2], math.prod(x.shape[2:])
    outer, inner = (1, pixels) if order is None else (pixels, 1)
    if groups is None:
        return order, Shape(1, images * outer, channels, inner), arranged(order, x)
    return order, Shape(images, outer, channels, inner, channels // groups), arranged(order, x)


def _normalized(
    order: Order, shape: Shape, x: Any, moments: Any, weight: Any, bias: Any, eps: float
) -> Any:
    out = empty_in(order, x)
    _walk(NORMALIZE, shape, x, out, x, *widened(x, moments, weight, bias), float(eps))
    return out


def _slopes(
    image: tuple[Order, Shape, Any], g: Any, moments: Any, weight: Any, eps: float, varies: bool
) -> list[Any]:
    """The cotangents of x, the weight and the bias. If it `varies`, the moments are x's own."""
    (order, shape, x), means, dtype = image, None, wide(g.dtype)
    g, (moments, factors) = arranged(order, g), widened(x, moments, weight)
    parts = _parts(SLOPE_PARTS, shape, g, x, moments, float(eps))
    if varies:
        means = _finish(ADD_PARTS[dtype], shape, parts, dtype, factors, shape.groups / x.size)
    out = empty_in(order, x)
    _walk(NORMALIZE_BACKWARD, shape, x, out, g, x, moments, means, factors, float(eps))
    totals = column_totals(parts, shape.channels, dtype if weight is None else weight.dtype)
    return [out, totals[1], totals[0]]


def _accepts(x: Any, *vectors: Any) -> bool:
    return accepts_with_weights(x, *vectors) and x.shape[1] <= MAX_COLUMNS


def channel_moments(x: Any) -> Any:
    return _moments(*_image(x)[1:]) if _accepts(x) else NotImplemented


def batch_norm(
    x: Any, moments: Any, weight: Any, bias: Any, *, eps: float, from_batch: bool
) -> Any:
    if not _accepts(x, moments, weight, bias):
        return NotImplemented
    return _normalized(*_image(x), moments, weight, bias, eps)


def batch_norm_backward(
    g: Any,
    x: Any,
    moments: Any,
    weight: Any,
    bias: Any,
    *,
    eps: float,
    from_batch: bool,
    needs: Any,
) -> Any:
    if needs[1] or not accepts(x, g):
        return NotImplemented
    dx, d_weight, d_bias = _slopes(_image(x), g, moments, weight, eps, from_batch)
    return [dx, None, d_weight, d_bias]


def group_norm(x: Any, weight: Any, bias: Any, *, groups: int, eps: float) -> Any:
    if not _accepts(x, weight, bias) or x.shape[0] * x.shape[1] > MAX_COLUMNS:
        return NotImplemented
    order, shape, x = _image(x, groups)
    return _normalized(order, shape, x, _moments(shape, x), weight, bias, eps)


def group_norm_backward(
    g: Any, x: Any, weight: Any, bias: Any, *, groups: int, eps: float, needs: Any
) -> Any:
    if not accepts(x, g):
        return NotImplemented
    image = _image(x, groups)
    return _slopes(image, g, _moments(*image[1:]), weight, eps, True)


def total(x: Any, *, axes: tuple[int, ...]) -> Any:
    """Sums across memory, such as a bias's gradient. CuPy is quick only along it."""
    if x.size < LARGE_SUM or not accepts(x) or not is_in(order := order_of(x), x):
        return NotImplemented
    in_memory = [axis for axis in order or range(x.ndim) if x.shape[axis] > 1]
    runs = [
        (is_summed, math.prod(x.shape[axis] for axis in run))
        for is_summed, run in itertools.groupby(in_memory, axes.__contains__)
    ]
    lengths = [1] * runs[0][0] + [length for _, length in runs]  # kept, summed, kept, summed
    if len(lengths) not in (3, 4):
        return NotImplemented
    shape = Shape(*[*lengths, 1][:4])
    if shape.outer * shape.inner < MANY_TERMS or shape.groups > MAX_COLUMNS:
        return NotImplemented
    sums = column_totals(_parts(SLOPE_PARTS, shape, x, None, None, 1.0), shape.groups, x.dtype)[0]
    order = order or tuple(range(x.ndim))
    sums = sums.reshape([1 if axis in axes else x.shape[axis] for axis in order])
    return sums.transpose([order.index(axis) for axis in range(x.ndim)])


KERNELS: Kernels = {
    linear.total: total,
    norms.channel_moments: channel_moments,
    norms.batch_norm: batch_norm,
    norms.batch_norm.backward: batch_norm_backward,
    norms.group_norm: group_norm,
    norms.group_norm.backward: group_norm_backward,
}
