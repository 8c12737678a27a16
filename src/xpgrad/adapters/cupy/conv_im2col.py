"""Convolution on cuBLAS and our own kernels, for dense arrays with their channels last.

Images have the shape (batch, *space, channels), and filters (outputs, *taps, inputs of a group).
A tap is a position in the filter. im2col copies each window's pixels into a row of a matrix of
patches. That matrix is large, so it is made for a few images at a time.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from xpgrad.adapters.cupy.launch import (
    FLAGS,
    PACKED,
    THREADS,
    Kernel,
    RawKernel,
    blocks_for,
    power_of_two,
    processors,
)
from xpgrad.adapters.cupy.operands import dense, empty, pack_size, wide
from xpgrad.adapters.cupy.products import affine_into, multiply_into
from xpgrad.core.boxes import Array, Shape
from xpgrad.ops.conv_pool import Window
from xpgrad.ops.linear import total

PATCH_BYTES = 64 << 20
MAX_TAPS = 65535  # in a depthwise filter: each tap is a block along y, and CUDA allows no more
POINTS = ("image", "positions", "size", "stride", "padding", "dilation")
GEOMETRY = np.dtype([*((name, "i4", 3) for name in POINTS), ("channels", "i4"), ("groups", "i4")])

UNFOLD = Kernel("conv_im2col.cu", "unfold", PACKED)
FOLD = Kernel("conv_im2col.cu", "fold", PACKED)
DEPTHWISE = Kernel("conv_im2col.cu", "depthwise", PACKED, FLAGS)
FILTER_GRADIENT = Kernel("conv_im2col.cu", "depthwise_filter_gradient", PACKED)


@lru_cache(1024)
def _geometry(shape: Shape, window: Window, groups: int) -> np.ndarray:
    """The kernels' `Geometry` for images of this shape, with axes added to make three."""
    space, missing = shape[1:-1], 5 - len(shape)
    sizes = [space, window.positions(space), window.size, window.stride]
    padding = (0,) * missing + tuple(before for before, _ in window.padding)
    *points, dilation = [(1,) * missing + tuple(size) for size in (*sizes, window.dilation)]
    return np.array([(*points, padding, dilation, shape[-1], groups)], GEOMETRY)


def _block(columns: int, n: int) -> tuple[int, int]:
    across = power_of_two(columns / n, 32)
    return across, THREADS // across


def _launch(kernel: RawKernel, n: int, geometry: np.ndarray, out: Array, *operands: Array) -> None:
    """Run a kernel that has a row of threads for each point of `out`."""
    rows, block = out.size // out.shape[-1], _block(out.shape[-1], n)
    kernel((blocks_for(rows, block[1]),), block, (out, *operands, rows, geometry))


def _pieces(positions: Array, filters: Array, groups: int) -> Iterator[slice]:
    """Slices of the batch whose patches fit in `PATCH_BYTES`, each with at least one image."""
    per_image = math.prod(positions.shape[1:-1]) * groups * filters.size // len(filters)
    step = max(1, PATCH_BYTES // (per_image * wide(filters.dtype).itemsize))
    return (slice(start, start + step) for start in range(0, len(positions), step))


def _by_group(x: Array, groups: int) -> Array:
    """View an array of shape (..., channels) as one matrix for each group."""
    if groups == 1:
        return x.reshape(-1, x.shape[-1])
    return x.reshape(-1, groups, x.shape[-1] // groups).transpose(1, 0, 2)


def _matrices(filters: Array, groups: int) -> Array:
    """View the filters as one matrix of shape (outputs, taps * inputs) for each group."""
    return filters.reshape(*[groups] * (groups > 1), len(filters) // groups, -1)


def _is_depthwise(images: Array, filters: Array, groups: int) -> bool:
    return 1 < groups == images.shape[-1] == len(filters) and filters.size <= groups * MAX_TAPS


def _depthwise(
    transposed: bool, geometry: np.ndarray, out: Array, x: Array, filters: Array, bias: Array
) -> None:
    by_tap = dense(filters.reshape(len(filters), -1).T)
    n = pack_size(len(filters), out, x, by_tap, bias)
    _launch(DEPTHWISE[x.dtype, n, transposed], n, geometry, out, x, by_tap, bias)


def _unfolded(x: Array, window: Window, groups: int) -> Array:
    taps = math.prod(window.size)
    if taps == max(window.stride) == 1 and not any(map(any, window.padding)):
        return _by_group(x, groups)
    patches = empty(x, (len(x), *window.positions(x.shape[1:-1]), taps * x.shape[-1]))
    n = pack_size(x.shape[-1] // groups, x)
    _launch(UNFOLD[x.dtype, n], n, _geometry(x.shape, window, groups), patches, x)
    return _by_group(patches, groups)


def convolve(
    out: Array, x: Array, filters: Array, bias: Array, window: Window, groups: int
) -> None:
    if _is_depthwise(x, filters, groups):
        _depthwise(False, _geometry(x.shape, window, groups), out, x, filters, bias)
        return
    if bias is not None and groups > 1:
        bias = _by_group(bias, groups)
    matrices = _matrices(filters, groups).mT
    for run in _pieces(out, filters, groups):
        affine_into(_by_group(out[run], groups), _unfolded(x[run], window, groups), matrices, bias)


def input_gradient(
    out: Array, g: Array, filters: Array, bias: Array, window: Window, groups: int
) -> None:
    """The gradient of the images. With a bias added, this also is the transposed convolution."""
    geometry = _geometry(out.shape, window, groups)
    if _is_depthwise(out, filters, groups):
        _depthwise(True, geometry, out, g, filters, bias)
        return
    matrices, columns = _matrices(filters, groups), math.prod(window.size) * out.shape[-1]
    for run in _pieces(g, filters, groups):
        patches = empty(g, (*g[run].shape[:-1], columns), wide(g.dtype))
        multiply_into(_by_group(patches, groups), _by_group(g[run], groups), matrices)
        n = pack_size(filters.shape[-1], out[run], bias)
        _launch(FOLD[g.dtype, n], n, geometry, out[run], patches, bias)
        del patches  # before the next run allocates its own


def weight_gradient(out: Array, x: Array, g: Array, window: Window, groups: int) -> None:
    if _is_depthwise(x, out, groups):
        n, rows, taps = pack_size(groups, x, g), g.size // groups, math.prod(window.size)
        block = _block(groups, n)
        parts = min(blocks_for(rows, block[1]), -(-8 * processors(x) // taps))
        sums = empty(x, (parts, taps, groups), wide(x.dtype))
        geometry = _geometry(x.shape, window, groups)
        FILTER_GRADIENT[x.dtype, n]((parts, taps), block, (sums, g, x, rows, geometry))
        out.reshape(groups, taps)[...] = total(sums, axes=(0,))[0].T
        return
    sums = out if out.dtype == wide(out.dtype) else empty(out, dtype=wide(out.dtype))
    for run in _pieces(g, out, groups):
        left, matrices = _by_group(g[run], groups).mT, _matrices(sums, groups)
        multiply_into(matrices, left, _unfolded(x[run], window, groups), add=run.start > 0)
    if sums is not out:
        out[...] = sums
