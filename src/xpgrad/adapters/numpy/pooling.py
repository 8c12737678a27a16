"""Max pooling in C. The kernel takes one or two axes, so three are done in stages."""

import math

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import dense
from xpgrad.adapters.numpy.layouts import Grads, channels_first, channels_last
from xpgrad.adapters.numpy.native import ABSENT, accepts, call
from xpgrad.core.adapters import Kernels
from xpgrad.ops import conv_pool
from xpgrad.ops.composite import Needs
from xpgrad.ops.conv_pool import Window

MAX_TAPS = 1 << 24  # C holds the index of a window's maximum in a float32


def _along(window: Window, axes: slice) -> tuple[Window, ndarray]:
    """The window restricted to one or two axes, and the same as a two-axis table for C."""
    part = Window(*(field[axes] for field in window))  # type: ignore[arg-type]
    rows = part.size, part.stride, [pad[0] for pad in part.padding], part.dilation
    fillers = (1, 1, 0, 1)
    return part, np.array(
        [[*row, one][:2] for row, one in zip(rows, fillers, strict=True)], np.int64
    )


def _pool_planes(images: ndarray, window: Window, axes: slice, g: ndarray | None = None) -> ndarray:
    """Max-pool some axes of dense channels-last images. Given g, return the images' gradient."""
    part, geometry = _along(window, axes)
    start, stop = axes.start + 1, axes.stop + 1
    before, sides, after = images.shape[:start], images.shape[start:stop], images.shape[stop:]
    positions = part.positions(sides)

    def planes(x: ndarray, sides: tuple[int, ...]) -> ndarray:
        return x.reshape(math.prod(before), *(*sides, 1)[:2], math.prod(after))

    if g is None:
        out = empty((*before, *positions, *after))
        call("max_pool", planes(out, positions), planes(images, sides), geometry)
    else:
        out = empty(images.shape)
        operands = planes(out, sides), planes(g, positions), planes(images, sides)
        call("max_pool_backward", *operands, geometry)
    return out


def _stages(window: Window) -> list[slice]:
    """The axes to pool in each stage. Later axes go first, so that the first tied maximum wins."""
    return [slice(1, 3), slice(0, 1)] if len(window.size) == 3 else [slice(0, len(window.size))]


def _is_one_row(x: ndarray, window: Window) -> bool:
    """Whether the window is a whole channel that lies in one piece in memory."""
    is_whole = window.size == window.extent() == x.shape[2:] and not any(map(any, window.padding))
    return is_whole and x.flags.c_contiguous


def max_pool(x: ndarray, *, window: Window) -> ndarray:
    if not accepts(x) or math.prod(window.size) > MAX_TAPS:
        return NotImplemented
    if _is_one_row(x, window):
        call("max_of_planes", out := empty((*x.shape[:2], *[1] * len(window.size))), ABSENT, x)
        return out
    out = dense(channels_last(x))
    for axes in _stages(window):
        out = _pool_planes(out, window, axes)
    return channels_first(out)


def max_pool_backward(g: ndarray, x: ndarray, *, window: Window, needs: Needs) -> Grads:
    if not accepts(g):
        return NotImplemented
    if _is_one_row(x, window):
        call("max_of_planes", dx := empty(x.shape), dense(g), x)
        return [dx]
    images, g, stages = dense(channels_last(x)), dense(channels_last(g)), _stages(window)
    if len(stages) > 1:
        g = _pool_planes(_pool_planes(images, window, stages[0]), window, stages[1], g)
    return [channels_first(_pool_planes(images, window, stages[0], g))]


KERNELS: Kernels = {
    conv_pool.max_pool: max_pool,
    conv_pool.max_pool.backward: max_pool_backward,
}
