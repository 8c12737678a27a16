"""Kernels in C that make one pass over arrays: optimizer steps, indexing and random numbers."""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy import elementwise, numpy_kernels
from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import copy_into, dense
from xpgrad.adapters.numpy.layouts import memory_order
from xpgrad.adapters.numpy.native import ABSENT, FLOAT32, accepts, are_dense, call
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Shape, Value
from xpgrad.ops import linear, optimizer_steps, scatter, searching, sparse, threefry

MANY_UPDATES = 1024
MANY_NEEDLES = 4096


def _update(name: str, arrays: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
    """`arrays` has the parameter, its gradient, and then the state, of which some may be None."""
    if not are_dense(FLOAT32, arrays):
        if not accepts(*arrays) or any(
            x is not None and x.shape != arrays[0].shape for x in arrays
        ):
            return NotImplemented
        arrays = tuple([x if x is None else dense(x) for x in arrays])
    out = empty(arrays[0].shape)
    call(name, out, *[ABSENT if x is None else x for x in arrays], *settings)
    return out, *arrays[2:]


def sgd_update(*args: Any, nesterov: bool) -> Any:
    return _update("sgd_update", args[:3], (*args[3:], nesterov))


def _plain_update(name: str, arrays: int) -> Callable[..., Any]:
    return lambda *args: _update(name, args[:arrays], args[arrays:])


def _row_update(name: str, states: int) -> Callable[..., Any]:
    def update(table: ndarray, values: ndarray, rows: ndarray, *rest: Any, **flags: bool) -> Any:
        written = table, *rest[:states]
        if not accepts(values, *written) or not all(
            x is None or x.flags.c_contiguous for x in written
        ):
            return NotImplemented
        state = [ABSENT if x is None else x for x in written[1:]]
        rows = rows if rows.flags.c_contiguous else rows.copy()
        call(name, table, dense(values), rows, *state, *rest[states:], *flags.values())
        return written

    return update


def first_occurrences(x: ndarray) -> ndarray:
    if not (accepts() and x.size and x.dtype == np.int64 and x.flags.c_contiguous):
        return NotImplemented
    out = empty(x.shape, x.dtype)
    call("first_occurrences", out, x, empty((4 * x.size,), x.dtype))
    return out


def scatter_rows(x: ndarray, update: Value, *indices: ndarray, add: bool) -> ndarray:
    index = indices[0]
    if (
        add
        and len(indices) == 1
        and np.size(update) >= MANY_UPDATES
        and accepts(x, update)
        and update.shape == index.shape + x.shape[1:]
        and x.flags.c_contiguous
        and -len(x) <= index.min() <= index.max() < len(x)
    ):
        table = x.reshape(len(x), math.prod(x.shape[1:]))
        call("scatter_add", table, dense(update), np.ascontiguousarray(index, np.int64))
        return x
    return numpy_kernels.scatter_in_place(x, update, *indices, add=add)


def searchsorted(table: ndarray, needles: ndarray, *, side: str) -> ndarray:
    is_many = needles.size >= max(MANY_NEEDLES, table.size // 8) and side in ("left", "right")
    if not (is_many and table.ndim == 1 and needles.dtype.char in "fd" and accepts()):
        return NotImplemented
    out = empty(needles.shape, np.dtype(np.int64))
    table, needles = (np.require(x, float, ["C", "A"]) for x in (table, needles))
    call("searchsorted", out, table, needles, side == "right")
    return out


def concat(*arrays: ndarray, axis: int, lengths: Shape) -> ndarray:
    """Large parts are copied on all threads, to memory that is laid out like the largest one."""
    largest = max(arrays, key=np.size)
    if sum(map(np.size, arrays)) < elementwise.LARGE * len(arrays) or not accepts(*arrays):
        return NotImplemented
    shape = (*largest.shape[:axis], sum(lengths), *largest.shape[axis + 1 :])
    order, back = memory_order(largest)
    out = empty(tuple(shape[i] for i in order)).transpose(back)
    parts = np.split(out, list(accumulate(lengths[:-1])), axis)
    for part, x in zip(parts, arrays, strict=True):
        copy_into(part, x)
    return out


def random_bits(seed: int, offset: int, *, blocks: int, device: object) -> ndarray:
    if not accepts():
        return NotImplemented
    words = empty((2 * blocks,), np.dtype(np.uint32))
    call("random_bits", words, seed, offset)
    return words


def random_normal(loc: ndarray, scale: ndarray, *, seed: int, offset: int, shape: Shape) -> ndarray:
    if np.ndim(loc) or np.ndim(scale) or not accepts(np.asarray(loc), np.asarray(scale)):
        return NotImplemented
    out, angles = empty(shape), empty(shape)
    call("box_muller_arguments", out, angles, seed, offset)
    call("box_muller_product", np.log1p(out, out), np.cos(angles, angles), float(loc), float(scale))
    return out


KERNELS: Kernels = {
    optimizer_steps.sgd_update: sgd_update,
    optimizer_steps.adam_update: _plain_update("adam_update", 5),
    optimizer_steps.adamax_update: _plain_update("adamax_update", 4),
    optimizer_steps.rmsprop_update: _plain_update("rmsprop_update", 5),
    optimizer_steps.adagrad_update: _plain_update("adagrad_update", 3),
    optimizer_steps.adadelta_update: _plain_update("adadelta_update", 4),
    sparse.sparse_sgd_update: _row_update("sparse_sgd_update", 1),
    sparse.sparse_adam_update: _row_update("sparse_adam_update", 3),
    sparse.sparse_adagrad_update: _row_update("sparse_adagrad_update", 1),
    sparse.first_occurrences: first_occurrences,
    scatter.scatter: scatter_rows,
    linear.concatenation: concat,
    searching.searchsorted: searchsorted,
    threefry.random_normal: random_normal,
    threefry.random_bits: random_bits,
}
