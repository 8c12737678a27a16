"""Kernels in C that make one pass over dense arrays: optimizer steps, scatter-add, random bits."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.adapters.numpy import routines
from xpgrad.adapters.numpy.buffers import empty
from xpgrad.adapters.numpy.elementwise import dense
from xpgrad.adapters.numpy.native import ABSENT, accepts, call
from xpgrad.core.op import Op
from xpgrad.ops import bits, scatter, updates

MANY_UPDATES = 1024


def _update(name: str, parameter: Any, gradient: Any, state: list[Any], settings: Any) -> Any:
    if not accepts(parameter, gradient, *state):
        return NotImplemented
    arrays = [ABSENT if x is None else dense(x) for x in (parameter, gradient, *state)]
    if any(x is not ABSENT and x.shape != parameter.shape for x in arrays):
        return NotImplemented
    out = empty(parameter.shape)
    call(name, out, *arrays, *settings)
    return out, *[None if x is ABSENT else x for x in arrays[2:]]


def sgd_update(
    parameter: Any, gradient: Any, velocity: Any, *settings: float, nesterov: bool
) -> Any:
    return _update("sgd_update", parameter, gradient, [velocity], (*settings, nesterov))


def adam_update(
    parameter: Any, gradient: Any, mean: Any, square: Any, peak: Any, *settings: float
) -> Any:
    return _update("adam_update", parameter, gradient, [mean, square, peak], settings)


def scatter_rows(x: Any, update: Any, *indices: Any, add: bool) -> Any:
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
    return routines.scatter_in_place(x, update, *indices, add=add)


def random_bits(seed: int, offset: int, *, blocks: int, device: Any) -> Any:
    if not accepts():
        return NotImplemented
    words = empty((2 * blocks,), np.dtype(np.uint32))
    call("random_bits", words, seed, offset)
    return words


KERNELS: dict[Op | str, Callable[..., Any]] = {
    updates.sgd_update: sgd_update,
    updates.adam_update: adam_update,
    scatter.scatter: scatter_rows,
    bits.random_bits: random_bits,
}
