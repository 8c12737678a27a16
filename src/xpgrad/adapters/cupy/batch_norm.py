"""Batch norm, group norm and sums over leading axes, with the channels first or last in memory."""

import itertools
import math
from functools import lru_cache
from typing import NamedTuple

from xpgrad.adapters.cupy.launch import (
    FLOATS,
    PACK_BYTES,
    PACKED,
    THREADS,
    Kernel,
    RawKernel,
    power_of_two,
    processors,
    record,
)
from xpgrad.adapters.cupy.layouts import Order, arranged, empty_in, image_order, is_in, order_of
from xpgrad.adapters.cupy.operands import Needs, accepts, accepts_with_weights, empty, wide, widened
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array, Shape, Value
from xpgrad.core.dtypes import DType, float64
from xpgrad.ops import linear, norms

MAX_COLUMNS = 1 << 30  # the kernels index columns with 32 bits
BLOCKS_PER_PROCESSOR, PACKS_PER_THREAD = 12, 8
LARGE_SUM, MANY_TERMS = 1 << 14, 64  # below these, CuPy's single launch is quicker

MOMENT_PARTS = Kernel("batch_norm.cu", "moment_parts", PACKED)
FINISH_MOMENTS = Kernel("batch_norm.cu", "finish_moments", FLOATS)
NORMALIZE = Kernel("batch_norm.cu", "normalize", PACKED)
GRADIENT_PARTS = Kernel("batch_norm.cu", "gradient_parts", PACKED)
ADD_PARTS = Kernel("batch_norm.cu", "add_parts", FLOATS)
NORMALIZE_BACKWARD = Kernel("batch_norm.cu", "normalize_backward", PACKED)


class ChannelShape(NamedTuple):
    """How the kernels view an array. The table in batch_norm.cu has examples."""

    batch: int
    outer: int
    channels: int
    inner: int
    group_size: int = 1

    @property
    def groups(self) -> int:
        return self.batch * self.channels // self.group_size


@lru_cache(1024)
def _plan(shape: ChannelShape, itemsize: int, processors: int) -> tuple[int, Shape, Shape]:
    """The pack size, the grid and the block."""
    run = shape.inner if shape.inner > 1 else shape.channels
    n = 1 if run * itemsize % PACK_BYTES else PACK_BYTES // itemsize
    width = power_of_two(run / n, 32)
    if shape.inner > 1:
        width = max(width, power_of_two(run / n * min(shape.outer / PACKS_PER_THREAD, 1), THREADS))
    height = max(power_of_two(shape.outer, THREADS // width), 32 // width)
    along = -(-run // (n * width))
    across = shape.batch * (shape.channels if shape.inner > 1 else along)
    # Split the sums only until the GPU is full, since every block must reload the coefficients.
    packs = -(-shape.outer // height) * (along if shape.inner > 1 else 1)
    splits = max(1, min(BLOCKS_PER_PROCESSOR * processors // across, packs // PACKS_PER_THREAD))
    down = min(splits, -(-shape.outer // height))
    return n, (across, down, splits // down), (width, height)


def _launch(kernel: Kernel, shape: ChannelShape, x: Array, *args: Value) -> None:
    n, grid, block = _plan(shape, x.itemsize, processors(x))
    kernel[x.dtype, n](grid, block, (*args, record(shape)))


def _parts(kernel: Kernel, shape: ChannelShape, x: Array, *args: Value) -> Array:
    _, grid, _ = _plan(shape, x.itemsize, processors(x))
    parts = empty(x, (grid[1] * grid[2], shape.batch * shape.channels, 2), float64)
    _launch(kernel, shape, x, parts, x, *args)
    return parts


def _finish(
    kernel: RawKernel, shape: ChannelShape, parts: Array, dtype: DType, *args: Value
) -> Array:
    out = empty(parts, (2, shape.groups), dtype)
    count = parts.size // (2 * shape.batch * shape.channels)
    height = power_of_two(count * shape.group_size / 4, 128)
    width = THREADS // height
    kernel((-(-shape.groups // width),), (width, height), (out, parts, count, *args, record(shape)))
    return out


def column_totals(parts: Array, columns: int, dtype: DType) -> Array:
    """Add up the pairs of partial sums that the blocks left. The result has shape (2, columns)."""
    return _finish(ADD_PARTS[dtype], ChannelShape(1, 1, columns, 1), parts, dtype, None, 1.0)


def _moments(shape: ChannelShape, x: Array) -> Array:
    return _finish(FINISH_MOMENTS[x.dtype], shape, _parts(MOMENT_PARTS, shape, x), wide(x.dtype), x)


def _image(x: Array, groups: int | None = None) -> tuple[Order, ChannelShape, Array]:
    """The order, the kernels' view and the dense data of `x`. `groups` selects group norm."""
    order, (images, channels), pixels = image_order(x), x.shape[:2], math.prod(x.shape[2:])
    outer, inner = (1, pixels) if order is None else (pixels, 1)
    if groups is None:
        return order, ChannelShape(1, images * outer, channels, inner), arranged(order, x)
    return (
        order,
        ChannelShape(images, outer, channels, inner, channels // groups),
        arranged(order, x),
    )


def _normalized(
    order: Order, shape: ChannelShape, x: Array, moments: Array, weight: Array, bias: Array,
    eps: float,
) -> Array:  # fmt: skip
    out = empty_in(order, x)
    _launch(NORMALIZE, shape, x, out, x, *widened(x, moments, weight, bias), float(eps))
    return out


def _gradients(
    image: tuple[Order, ChannelShape, Array], g: Array, moments: Array, weight: Array, eps: float,
    varies: bool,
) -> list[Array]:  # fmt: skip
    """The cotangents of x, the weight and the bias. `varies` says that the moments depend on x."""
    (order, shape, x), means, dtype = image, None, wide(g.dtype)
    g, (moments, factors) = arranged(order, g), widened(x, moments, weight)
    parts = _parts(GRADIENT_PARTS, shape, g, x, moments, float(eps))
    if varies:
        means = _finish(ADD_PARTS[dtype], shape, parts, dtype, factors, shape.groups / x.size)
    out = empty_in(order, x)
    _launch(NORMALIZE_BACKWARD, shape, x, out, g, x, moments, means, factors, float(eps))
    totals = column_totals(parts, shape.channels, dtype if weight is None else weight.dtype)
    return [out, totals[1], totals[0]]


def _accepts(x: Array, *vectors: Array) -> bool:
    return accepts_with_weights(x, *vectors) and x.shape[1] <= MAX_COLUMNS


def channel_moments(x: Array) -> Array:
    return _moments(*_image(x)[1:]) if _accepts(x) else NotImplemented


def batch_norm(
    x: Array, moments: Array, weight: Array, bias: Array, *, eps: float, from_batch: bool
) -> Array:
    if not _accepts(x, moments, weight, bias):
        return NotImplemented
    return _normalized(*_image(x), moments, weight, bias, eps)


def batch_norm_backward(
    g: Array, x: Array, moments: Array, weight: Array, bias: Array,
    *, eps: float, from_batch: bool, needs: Needs,
) -> list[Array]:  # fmt: skip
    if needs[1] or not accepts(x, g):
        return NotImplemented
    dx, d_weight, d_bias = _gradients(_image(x), g, moments, weight, eps, from_batch)
    return [dx, None, d_weight, d_bias]


def group_norm(x: Array, weight: Array, bias: Array, *, groups: int, eps: float) -> Array:
    if not _accepts(x, weight, bias) or x.shape[0] * x.shape[1] > MAX_COLUMNS:
        return NotImplemented
    order, shape, x = _image(x, groups)
    return _normalized(order, shape, x, _moments(shape, x), weight, bias, eps)


def group_norm_backward(
    g: Array, x: Array, weight: Array, bias: Array, *, groups: int, eps: float, needs: Needs
) -> list[Array]:
    if not accepts(x, g):
        return NotImplemented
    image = _image(x, groups)
    return _gradients(image, g, _moments(*image[1:]), weight, eps, True)


def total(x: Array, *, axes: tuple[int, ...]) -> Array:
    """Sums over leading axes, such as a bias's gradient. CuPy is fast only on contiguous axes."""
    if x.size < LARGE_SUM or not accepts(x) or not is_in(order := order_of(x), x):
        return NotImplemented
    in_memory = [axis for axis in order or range(x.ndim) if x.shape[axis] > 1]
    runs = [
        (is_summed, math.prod(x.shape[axis] for axis in run))
        for is_summed, run in itertools.groupby(in_memory, axes.__contains__)
    ]
    lengths = [1] * runs[0][0] + [length for _, length in runs]  # alternately kept and summed
    if len(lengths) not in (3, 4):
        return NotImplemented
    shape = ChannelShape(*[*lengths, 1][:4])
    if shape.outer * shape.inner < MANY_TERMS or shape.groups > MAX_COLUMNS:
        return NotImplemented
    parts = _parts(GRADIENT_PARTS, shape, x, None, None, 1.0)
    sums = column_totals(parts, shape.groups, x.dtype)[0]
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
