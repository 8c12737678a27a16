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
MAX_ENTRIES = 1 << 22  # of a table, which is cached
PAD_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Table(NamedTuple):
    """The sums along one axis, laid out as `resample.c` describes."""

    outputs: int
    places: ndarray
    firsts: ndarray
    weights: ndarray


NO_TABLE = Table(1, ABSENT, ABSENT, ABSENT)
Pair = list[Table | None]  # an axis's table and its transpose. None stands for one too large.


def _table(targets: ndarray, sources: ndarray, weights: ndarray, outputs: int) -> Table | None:
    """The table for out[targets] += weights * x[sources]."""
    order = np.argsort(targets, kind="stable")
    targets = targets[order]
    ranks = np.arange(len(targets)) - np.searchsorted(targets, targets)
    lanes = library().lane_count()
    shape = int(ranks.max(initial=0)) + 1, outputs + -outputs % lanes
    if shape[0] > MAX_TERMS or math.prod(shape) > MAX_ENTRIES or sources.max(initial=0) >= 2**31:
        return None
    places, factors = np.full(shape, -1, np.int32), np.zeros(shape, FLOAT32)
    places[ranks, targets], factors[ranks, targets] = sources[order], weights[order]
    vectors = places.reshape(shape[0], -1, lanes)
    last = vectors.max(-1, keepdims=True, initial=0)
    np.copyto(vectors, last, where=vectors < 0)  # unused lanes must not widen a vector's spread
    first = vectors.min(-1, keepdims=True)
    factors.flags.writeable = False  # so that a compiled program takes it for a constant
    return Table(outputs, places, np.where(last - first < 2 * lanes, first, -1), factors)


def _pair(places: ndarray, weights: ndarray, length: int) -> Pair:
    """Backward has a table of its own, so that threads only gather and need no locks."""
    outputs, terms = np.nonzero(weights)
    inputs, factors = places[outputs, terms], weights[outputs, terms]
    return [_table(outputs, inputs, factors, len(places)), _table(inputs, outputs, factors, length)]


def _resampled(x: ndarray, tables: dict[int, Any]) -> ndarray:
    """Apply a table along each of some axes. The result has x's memory order."""
    if not all(tables.values()):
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


@lru_cache(maxsize=32)
def _given_pair(places: bytes, weights: bytes, outputs: int, length: int) -> Pair:
    indices = np.frombuffer(places, np.int64).reshape(outputs, -1)
    if not 0 <= indices.min() <= indices.max() < length:
        return [None, None]
    return _pair(indices, np.frombuffer(weights, FLOAT32).reshape(outputs, -1), length)


def _resample_tables(shape: Shape, *tables: ndarray, axes: Shape) -> dict[int, Pair]:
    if not accepts(*tables[1::2]) or any(places.dtype != np.int64 for places in tables[::2]):
        return {}
    return {
        axis: _given_pair(places.tobytes(), weights.tobytes(), len(places), shape[axis])
        for axis, places, weights in zip(axes, tables[::2], tables[1::2], strict=True)
    }


@lru_cache(maxsize=32)
def _mean_pair(length: int, count: int, size: int, step: int, border: Shape, gap: int) -> Pair:
    places = np.arange(count)[:, None] * step + np.arange(size) * gap - border[0]
    return _pair(places, ((places >= 0) & (places < length)) / size, length)


def _mean_tables(shape: Shape, *, window: Window) -> dict[int, Pair]:
    return dict(enumerate(map(_mean_pair, shape[2:], window.positions(shape[2:]), *window), 2))


@lru_cache(maxsize=32)
def _border_pair(length: int, width: Shape, mode: str) -> Pair:
    places = np.pad(np.arange(length), width, PAD_MODES[mode])[:, None]
    return _pair(places, np.ones(places.shape), length)


def _border_tables(shape: Shape, *, widths: Sequence[Shape], mode: str) -> dict[int, Pair]:
    axes = enumerate(widths, len(shape) - len(widths))
    return {axis: _border_pair(shape[axis], width, mode) for axis, width in axes if any(width)}


Tables = Callable[..., dict[int, Pair]]  # from the input's shape and the op's other arguments


def forward(tables: Tables, x: ndarray, *args: Any, **params: Any) -> ndarray:
    if not accepts(x) or not (pairs := tables(x.shape, *args, **params)):
        return NotImplemented
    return _resampled(x, {axis: pair[0] for axis, pair in pairs.items()})


def backward(
    tables: Tables, g: ndarray, x: ndarray, *args: Any, needs: Needs, **params: Any
) -> Grads:
    if any(needs[1:]) or not accepts(g):
        return NotImplemented
    dx = _resampled(g, {axis: pair[1] for axis, pair in tables(x.shape, *args, **params).items()})
    return dx if dx is NotImplemented else [dx, *[None] * len(args)]


TABLES: dict[Any, Tables] = {
    conv_pool.resample: _resample_tables,
    conv_pool.average_pool: _mean_tables,
    conv_pool.pad_from_edges: _border_tables,
}
KERNELS: Kernels = {
    **{op: partial(forward, tables) for op, tables in TABLES.items()},
    **{op.backward: partial(backward, tables) for op, tables in TABLES.items()},
}
