"""Pooling and resizing in C. The kernels take one or two axes, so more are done in stages."""

import math
from functools import lru_cache

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import dense
from xpgrad.adapters.numpy.layouts import Grads, channels_first, channels_last, memory_order
from xpgrad.adapters.numpy.native import FLOAT32, accepts, call
from xpgrad.core.adapters import Kernels
from xpgrad.ops import conv_pool
from xpgrad.ops.composite import Needs
from xpgrad.ops.conv_pool import Window

MAX_TAPS = 1 << 24  # C holds the index of a window's maximum in a float32
MAX_TERMS = 1 << 12  # the longest sum that is accurate in plain float32

Table = tuple[ndarray, ndarray]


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


def max_pool(x: ndarray, *, window: Window) -> ndarray:
    if not accepts(x) or math.prod(window.size) > MAX_TAPS:
        return NotImplemented
    out = dense(channels_last(x))
    for axes in _stages(window):
        out = _pool_planes(out, window, axes)
    return channels_first(out)


def max_pool_backward(g: ndarray, x: ndarray, *, window: Window, needs: Needs) -> Grads:
    if not accepts(g):
        return NotImplemented
    images, g, stages = dense(channels_last(x)), dense(channels_last(g)), _stages(window)
    if len(stages) > 1:
        g = _pool_planes(_pool_planes(images, window, stages[0]), window, stages[1], g)
    return [channels_first(_pool_planes(images, window, stages[0], g))]


def _resampled(x: ndarray, axis: int, table: Table) -> ndarray:
    """Apply a table of (indices, weights) along one axis. The result has x's memory order."""
    order, back = memory_order(x)
    x, axis = dense(x.transpose(order)), back[axis]
    out = empty((*x.shape[:axis], len(table[0]), *x.shape[axis + 1 :]))
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    call("resample", out.reshape(outer, -1, inner), x.reshape(outer, -1, inner), *table)
    return out.transpose(back)


def _transposed(places: ndarray, weights: ndarray, length: int) -> Table:
    """The table for backward: per input, the outputs that read it. So threads only gather."""
    readers, terms = np.nonzero(weights)
    order = np.argsort(places[readers, terms], kind="stable")
    readers, terms = readers[order], terms[order]
    read = places[readers, terms]
    ranks = np.arange(len(read)) - np.searchsorted(read, read)
    shape = length, int(ranks.max(initial=0)) + 1
    table = np.zeros(shape, np.int64), np.zeros(shape, FLOAT32)
    table[0][read, ranks], table[1][read, ranks] = readers, weights[readers, terms]
    table[1].flags.writeable = False
    return table


def resample(x: ndarray, places: ndarray, weights: ndarray, *, axis: int) -> ndarray:
    if not accepts(x, weights) or places.shape[1] > MAX_TERMS:
        return NotImplemented
    if not 0 <= places.min() <= places.max() < x.shape[axis]:
        return NotImplemented
    return _resampled(x, axis, (np.ascontiguousarray(places, np.int64), dense(weights)))


def resample_backward(
    g: ndarray, x: ndarray, places: ndarray, weights: ndarray, *, axis: int, needs: Needs
) -> Grads:
    if needs[2] or not accepts(g):
        return NotImplemented
    table = _transposed(places, weights, x.shape[axis])
    if table[0].shape[1] > MAX_TERMS:
        return NotImplemented
    return [_resampled(g, axis, table), None, None]


@lru_cache(maxsize=32)
def _mean_tables(window: Window, image: tuple[int, ...]) -> list[tuple[Table, Table]]:
    """For each axis, the table of the windows' means and its transpose."""
    tables = []
    for length, count, (size, step, (before, _), gap) in zip(
        image, window.positions(image), zip(*window, strict=True), strict=True
    ):
        places = np.arange(count, dtype=np.int64)[:, None] * step + np.arange(size) * gap - before
        weights = np.asarray(((places >= 0) & (places < length)) / size, FLOAT32)
        places = places.clip(0, length - 1)
        tables.append(((places, weights), _transposed(places, weights, length)))
        weights.flags.writeable = False
    return tables


def average_pool(x: ndarray, *, window: Window) -> ndarray:
    if not accepts(x) or max(window.size) > MAX_TERMS:
        return NotImplemented
    for axis, (table, _) in enumerate(_mean_tables(window, x.shape[2:]), 2):
        x = _resampled(x, axis, table)
    return x


def average_pool_backward(g: ndarray, x: ndarray, *, window: Window, needs: Needs) -> Grads:
    if not accepts(g):
        return NotImplemented
    for axis, (_, table) in reversed(list(enumerate(_mean_tables(window, x.shape[2:]), 2))):
        g = _resampled(g, axis, table)
    return [g]


KERNELS: Kernels = {
    conv_pool.max_pool: max_pool,
    conv_pool.max_pool.backward: max_pool_backward,
    conv_pool.average_pool: average_pool,
    conv_pool.average_pool.backward: average_pool_backward,
    conv_pool.resample: resample,
    conv_pool.resample.backward: resample_backward,
}
