"""Pooling in one to three dimensions. Results keep the channels first or last, as they came."""

import math
from functools import lru_cache

import numpy as np

from xpgrad.adapters.cupy.launch import PACK_BYTES, PACKED, THREADS, Kernel, blocks_for
from xpgrad.adapters.cupy.layouts import arranged, empty_in, image_order
from xpgrad.adapters.cupy.operands import Needs, accepts
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array, Shape, Value
from xpgrad.core.dtypes import DType, uint16
from xpgrad.ops import conv_pool
from xpgrad.ops.conv_pool import Window

MAX_TAPS, MAX_IMAGE = 0xFFFF, 1 << 30  # taps are indexed in 16 bits, and an image in 32

MAX_POOL = Kernel("pooling.cu", "max_pool", PACKED)
AVERAGE_POOL = Kernel("pooling.cu", "average_pool", PACKED)
POOL_BACKWARD = Kernel("pooling.cu", "pool_backward", PACKED)


@lru_cache(1024)
def _geometry(shape: Shape, window: Window) -> np.ndarray | None:
    """The struct `Geometry` of pooling.cu, or None if a size exceeds the kernels' limits."""
    positions, before = window.positions(shape[2:]), [pad[0] for pad in window.padding]
    padded = [n + sum(pad) for n, pad in zip(shape[2:], window.padding, strict=True)]
    if (
        len(positions) > 3
        or min(positions) < 1
        or math.prod(window.size) > MAX_TAPS
        or max(shape[1] * math.prod(padded), *window.stride, *window.dilation) > MAX_IMAGE
    ):
        return None
    axes = zip(
        shape[2:], positions, window.size, window.stride, before, window.dilation, strict=True
    )
    rows = [(1, 1, 1, 1, 0, 1)] * (3 - len(positions)) + list(axes)
    return np.array([(rows,)], [("axes", np.int32, (3, 6))])


def _accepts(x: Array, window: Window, g: Array = None) -> bool:
    return accepts(x, g) and _geometry(x.shape, window) is not None


def _pooled(x: Array, window: Window, dtype: DType | None = None) -> Array:
    return empty_in(image_order(x), x, (*x.shape[:2], *window.positions(x.shape[2:])), dtype)


def _run(kernel: Kernel, x: Array, window: Window, count: int, *args: Value) -> None:
    inner = 1 if image_order(x) is None else x.shape[1]
    n = 1 if inner * x.itemsize % PACK_BYTES else PACK_BYTES // x.itemsize
    arguments = (*args, count, inner, _geometry(x.shape, window))
    kernel[x.dtype, n]((blocks_for(count // n),), (THREADS,), arguments)


def _spread(g: Array, x: Array, window: Window, taps: Array, share: float) -> list[Array]:
    """The input's gradient. `taps` has the position of each window's maximum, or is None."""
    order = image_order(x)
    out = empty_in(order, x)
    _run(POOL_BACKWARD, x, window, out.size, out, arranged(order, g), taps, share)
    return [out]


def max_pool(x: Array, *, window: Window) -> Array:
    if not _accepts(x, window):
        return NotImplemented
    out = _pooled(x, window)
    _run(MAX_POOL, x, window, out.size, out, None, arranged(image_order(x), x))
    return out


def max_pool_backward(g: Array, x: Array, *, window: Window, needs: Needs) -> list[Array]:
    if not _accepts(x, window, g):
        return NotImplemented
    taps = _pooled(x, window, uint16)
    _run(MAX_POOL, x, window, taps.size, None, taps, arranged(image_order(x), x))
    return _spread(g, x, window, taps, 1.0)


def average_pool(x: Array, *, window: Window) -> Array:
    if not _accepts(x, window):
        return NotImplemented
    out, share = _pooled(x, window), 1 / math.prod(window.size)
    _run(AVERAGE_POOL, x, window, out.size, out, arranged(image_order(x), x), share)
    return out


def average_pool_backward(g: Array, x: Array, *, window: Window, needs: Needs) -> list[Array]:
    if not _accepts(x, window, g):
        return NotImplemented
    return _spread(g, x, window, None, 1 / math.prod(window.size))


KERNELS: Kernels = {
    conv_pool.max_pool: max_pool,
    conv_pool.max_pool.backward: max_pool_backward,
    conv_pool.average_pool: average_pool,
    conv_pool.average_pool.backward: average_pool_backward,
}
