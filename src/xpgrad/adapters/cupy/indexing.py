"""Embeddings, gather and scatter. None waits for the card: bad indices go to the error slot."""

import math
from typing import Any

import numpy as np

from xpgrad.adapters.cupy import error_slot
from xpgrad.adapters.cupy.launch import (
    FLOATS,
    PACK_BYTES,
    THREADS,
    Kernel,
    blocks_for,
    dense,
    empty,
    power_of_two,
)
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Shape, is_number
from xpgrad.core.dtypes import bool_, float32, int64, is_half, uint8, uint16, uint32, uint64
from xpgrad.ops import indexing, scatter, searching

CELLS = 4  # that a thread moves at once
WORDS = {1: (uint8, 1), 2: (uint16, 1), 4: (uint32, 1), 8: (uint32, 2), 16: (uint32, 4)}  # by size

CHECK_RANGE = Kernel("indexing.cu", "check_range")
LOCATE = Kernel("indexing.cu", "locate")
GATHER = Kernel("indexing.cu", "gather", list(WORDS.values()))
CLAIM = Kernel("indexing.cu", "claim")
SCATTER = Kernel("indexing.cu", "scatter", list(WORDS.values()))
SCATTER_ADD = Kernel("indexing.cu", "scatter_add", (*FLOATS, uint32, uint64))


def check_range(x: Any, *, size: int, what: str, ignored: int | None = None) -> Any:
    if x.dtype != int64 or not size:
        return NotImplemented
    out = empty(x)
    if x.size:
        message = f"{what} {{index}} is out of range: it must be from 0 to {{last}}."
        report = error_slot.slot(x), error_slot.message_number(message)
        args = (out, dense(x), x.size, size, ignored or 0, *report)
        CHECK_RANGE[()]((blocks_for(x.size),), (THREADS,), args)
    return out


def _rows(indices: tuple[Any, ...], sizes: Shape) -> Any:
    """The numbers of the rows that the indices name, or None if no kernel takes them."""
    import cupy

    if len(indices) > 1:
        indices = cupy.broadcast_arrays(*indices)
    if (indices[0].size and 0 in sizes) or any(index.dtype != int64 for index in indices):
        return None
    rows, before = empty(indices[0]), None
    if not rows.size:
        return rows
    message = error_slot.message_number("index {index} is out of bounds for size {size}.")
    for index, size in zip(indices, sizes, strict=True):
        args = (rows, before, dense(index), rows.size, size, error_slot.slot(rows), message)
        LOCATE[()]((blocks_for(rows.size),), (THREADS,), args)
        before = rows
    return rows


def _over_cells(kernel: Any, rows: Any, width: int, *args: Any) -> None:
    team = max(power_of_two(width / CELLS, THREADS), power_of_two(width, 32))
    grid = blocks_for(rows.size, THREADS // team), min(-(-width // (CELLS * team)), 1024)
    kernel(grid, (team, THREADS // team), (*args, rows, rows.size, width))


def _copy_rows(kernel: Kernel, rows: Any, row_bytes: int, to: Any, source: Any, *args: Any) -> None:
    cell = math.gcd(PACK_BYTES, row_bytes, to.data.ptr, source.data.ptr)
    _over_cells(kernel[WORDS[cell]], rows, row_bytes // cell, to, source, *args)


def _claims(rows: Any, sizes: Shape) -> Any:
    claims = empty(rows, (math.prod(sizes),), uint64)
    claims.fill(0)
    CLAIM[()]((blocks_for(rows.size),), (THREADS,), (claims, rows, rows.size))
    return claims


def gather(x: Any, *indices: Any) -> Any:
    if (rows := _rows(indices, x.shape[: len(indices)])) is None:
        return NotImplemented
    out = empty(x, (*rows.shape, *x.shape[len(indices) :]))
    if out.size:
        _copy_rows(GATHER, rows, out.nbytes // rows.size, out, dense(x))
    return out


def scatter_rows(x: Any, update: Any, *indices: Any, add: bool) -> Any:
    sizes = x.shape[: len(indices)]
    is_narrow = x.itemsize < 4 and x.dtype not in FLOATS  # CUDA has no atomic sum for these
    if (add and is_narrow) or (rows := _rows(indices, sizes)) is None:
        return NotImplemented
    if not (x.size and rows.size):
        return x
    shape = (*rows.shape, *x.shape[len(indices) :])
    if is_number(update) or update.shape != shape or update.dtype != x.dtype:
        given, update = update, empty(x, shape)
        update[...] = given
    x = dense(x)
    update = update.copy() if update.data.mem is x.data.mem else dense(update)
    if add:
        return _added(x, update, rows)
    _copy_rows(SCATTER, rows, update.nbytes // rows.size, x, update, _claims(rows, sizes))
    return x


def _added(x: Any, update: Any, rows: Any) -> Any:
    table = x.astype(float32) if is_half(x.dtype) else x  # in bfloat16, 256 + 1 is 256
    if x.dtype not in FLOATS:  # signed numbers add as unsigned ones do, and complex ones as pairs
        part = np.finfo(x.dtype).dtype if x.dtype.kind == "c" else np.dtype(f"u{x.itemsize}")
        table, update = x.reshape(-1).view(part), update.reshape(-1).view(part)
    _over_cells(SCATTER_ADD[update.dtype], rows, update.size // rows.size, table, update)
    if is_half(x.dtype):
        x[...] = table
    return x


def assign(x: Any, update: Any, *, key: tuple[Any, ...], add: bool) -> Any:
    """In place, and with no launch for a view that is put back where it came from."""
    part = x[key]
    if add and getattr(update, "dtype", None) != x.dtype:
        return NotImplemented
    if add:
        part += update
    elif is_number(update) or update.data.mem is not x.data.mem:
        part[...] = update
    elif _place(update) != _place(part):
        part[...] = update.copy()  # CuPy would use memcpy, whose operands must not overlap
    return x


def _place(x: Any) -> tuple[Any, ...]:
    return x.data.ptr, x.shape, x.strides, x.dtype


def last_writes(*indices: Any, sizes: Shape) -> Any:
    import cupy

    if (rows := _rows(indices, sizes)) is None:
        return NotImplemented
    if not rows.size:
        return empty(rows, dtype=bool_)
    numbers = cupy.arange(1, rows.size + 1, dtype=uint64).reshape(rows.shape)
    return _claims(rows, sizes)[rows] == numbers


KERNELS: Kernels = {
    searching.check_range: check_range,
    scatter.assign: assign,
    scatter.gather: gather,
    scatter.scatter: scatter_rows,
    indexing.last_writes: last_writes,
}
