"""Resizing, average pooling and padding in C, as weighted sums that tables describe."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import dense
from xpgrad.adapters.numpy.layouts import Grads, memory_order
from xpgrad.adapters.numpy.native import ABSENT, FLOAT32, accepts, call, library
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Shape
from xpgrad.ops import conv_pool
from xpgrad.ops.composite import Needs
from xpgrad.ops.conv_pool import Window

MAX_TERMS = 1 << 12  # the longest sum that is accurate in plain float32
MAX_ENTRIES = 1 << 24  # of a table, which is cached
LONGEST_PADDED = 1 << 11  # a longer axis is padded by concatenation, as its table is slow to make
PAD_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Table(NamedTuple):
    """The sums along one axis, laid out as `resample.c` describes."""

    outputs: int
    places: ndarray
    firsts: ndarray
    weights: ndarray


NO_TABLE = Table(1, ABSENT, ABSENT, ABSENT)
Tables = dict[int, Table | None]  # by axis. None means that the C kernel does not suit.


def _table(places: ndarray, weights: ndarray, length: int, transposed: bool) -> Table | None:
    """The table for `ops.resample` on an axis of this length, or else for its transpose.

    With a table of its own for backward, threads only gather and need no locks.
    """
    rows, terms = np.nonzero(weights)
    targets, sources, outputs = rows, places[rows, terms], len(places)
    if transposed:
        targets, sources, outputs = sources, targets, length
    order = np.argsort(targets, kind="stable")
    targets = targets[order]
    ranks = np.arange(len(targets)) - np.searchsorted(targets, targets)
    lanes = library().lane_count()
    shape = int(ranks.max(initial=0)) + 1, outputs + -outputs % lanes
    if shape[0] > MAX_TERMS or math.prod(shape) > MAX_ENTRIES or length >= 2**31:
        return None
    columns, factors = np.full(shape, -1, np.int32), np.zeros(shape, FLOAT32)
    columns[ranks, targets], factors[ranks, targets] = sources[order], weights[rows, terms][order]
    vectors = columns.reshape(shape[0], -1, lanes)
    last = vectors.max(-1, keepdims=True, initial=0)
    np.copyto(vectors, last, where=vectors < 0)  # unused lanes must not widen a vector's spread
    first = vectors.min(-1, keepdims=True)
    factors.flags.writeable = False  # so that a compiled program takes it for a constant
    return Table(outputs, columns, np.where(last - first < 2 * lanes, first, -1), factors)


def _resampled(x: ndarray, tables: dict[int, Any]) -> ndarray:
    """Apply a table along each of some axes. The result has x's memory order."""
    if not tables or not all(tables.values()):
        return NotImplemented
    order, back = memory_order(x)
    x, waiting = dense(x.transpose(order)), {back[axis]: table for axis, table in tables.items()}
    while waiting:  # one pass takes two axes if they are neighbours in memory
        start = max(waiting) - (max(waiting) - 1 in waiting)
        both = [waiting.pop(axis) for axis in (start, start + 1) if axis in waiting]
        before, after = x.shape[:start], x.shape[start + len(both) :]
        out, sides = empty((*before, *(t.outputs for t in both), *after)), [*x.shape[start:][:2]]
        if len(both) == 1:
            is_last = math.prod(after) == 1
            both = [NO_TABLE, *both] if is_last else [*both, NO_TABLE]
            sides = [1, sides[0]] if is_last else [sides[0], 1]
        images = out.reshape(math.prod(before), both[0].outputs, both[1].outputs, -1)
        call("resample", images, x.reshape(images.shape[0], *sides, -1), *both[0][1:], *both[1][1:])
        x = out
    return x.transpose(back)


@lru_cache(maxsize=64)
def _given_table(places: bytes, weights: bytes, terms: int, length: int, transposed: bool) -> Any:
    indices = np.frombuffer(places, np.int64).reshape(-1, terms)
    if not 0 <= indices.min() <= indices.max() < length:
        return None
    return _table(indices, np.frombuffer(weights, FLOAT32).reshape(-1, terms), length, transposed)


def _given_tables(shape: Shape, transposed: bool, *tables: ndarray, axes: Shape) -> Tables:
    if not accepts(*tables[1::2]) or any(places.dtype != np.int64 for places in tables[::2]):
        return {}
    return {
        axis: _given_table(at.tobytes(), weights.tobytes(), at.shape[1], shape[axis], transposed)
        for axis, at, weights in zip(axes, tables[::2], tables[1::2], strict=True)
    }


@lru_cache(maxsize=32)
def _mean_tables(sides: Shape, transposed: bool, window: Window) -> Tables:
    tables, axes = {}, zip(sides, window.positions(sides), *window, strict=True)
    for axis, (length, count, size, step, (before, _), gap) in enumerate(axes, 2):
        places = np.arange(count)[:, None] * step + np.arange(size) * gap - before
        tables[axis] = _table(
            places, ((places >= 0) & (places < length)) / size, length, transposed
        )
    return tables


@lru_cache(maxsize=32)
def _border_tables(shape: Shape, transposed: bool, widths: Sequence[Shape], mode: str) -> Tables:
    tables = {}
    for axis, width in enumerate(widths, len(shape) - len(widths)):
        if any(width):
            if shape[axis] > LONGEST_PADDED:
                return {}
            places = np.pad(np.arange(shape[axis]), width, PAD_MODES[mode])[:, None]
            tables[axis] = _table(places, np.ones(places.shape), shape[axis], transposed)
    return tables


def forward(tables: Callable[..., Tables], x: ndarray, *args: Any, **params: Any) -> ndarray:
    return _resampled(x, tables(x.shape, False, *args, **params)) if accepts(x) else NotImplemented


def backward(
    tables: Callable[..., Tables], g: ndarray, x: ndarray, *args: Any, needs: Needs, **params: Any
) -> Grads:
    if any(needs[1:]) or not accepts(g):
        return NotImplemented
    dx = _resampled(g, tables(x.shape, True, *args, **params))
    return dx if dx is NotImplemented else [dx, *[None] * len(args)]


TABLES: dict[Any, Callable[..., Tables]] = {
    conv_pool.resample: _given_tables,
    conv_pool.average_pool: lambda shape, back, window: _mean_tables(shape[2:], back, window),
    conv_pool.pad_from_edges: _border_tables,
}
KERNELS: Kernels = {
    **{op: partial(forward, tables) for op, tables in TABLES.items()},
    **{op.backward: partial(backward, tables) for op, tables in TABLES.items()},
}
