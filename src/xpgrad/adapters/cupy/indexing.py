"""Embeddings, gather and scatter. None waits for the GPU: bad indices go to the error slot."""

import math

import numpy as np

from xpgrad.adapters.cupy import error_slot
from xpgrad.adapters.cupy.launch import (
    FLOATS,
    PACK_BYTES,
    THREADS,
    Kernel,
    RawKernel,
    blocks_for,
    power_of_two,
)
from xpgrad.adapters.cupy.operands import dense, empty
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array, Shape, Value, is_number
from xpgrad.core.dtypes import bool_, float32, int64, is_half, uint8, uint16, uint32, uint64
from xpgrad.ops import indexing, scatter, searching, sparse

CELLS = 4  # per thread. A cell is the 1 to 16 bytes that one load moves.
WORDS = {1: (uint8, 1), 2: (uint16, 1), 4: (uint32, 1), 8: (uint32, 2), 16: (uint32, 4)}  # by bytes

CHECK_RANGE = Kernel("indexing.cu", "check_range")
LOCATE = Kernel("indexing.cu", "locate")
GATHER = Kernel("indexing.cu", "gather", list(WORDS.values()))
CLAIM = Kernel("indexing.cu", "claim")
SCATTER = Kernel("indexing.cu", "scatter", list(WORDS.values()))
FIRST_OCCURRENCES = Kernel("indexing.cu", "first_occurrences")
SCATTER_ADD = Kernel("indexing.cu", "scatter_add", (*FLOATS, uint32, uint64))


def check_range(x: Array, *, size: int, what: str, ignored: int | None = None) -> Array:
    if x.dtype != int64 or not size:
        return NotImplemented
    out = empty(x)
    if x.size:
        message = f"{what} {{index}} is out of range: it must be from 0 to {{last}}."
        report = error_slot.slot(x), error_slot.message_number(message)
        args = (out, dense(x), x.size, size, ignored or 0, *report)
        CHECK_RANGE[()]((blocks_for(x.size),), (THREADS,), args)
    return out


def _rows(indices: tuple[Array, ...], sizes: Shape) -> Array:
    """The flat row number for each index tuple, or None if the kernels cannot take them."""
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


def _over_cells(kernel: RawKernel, rows: Array, width: int, *args: Value) -> None:
    group_threads = max(power_of_two(width / CELLS, THREADS), power_of_two(width, 32))
    per_block, across = THREADS // group_threads, min(-(-width // (CELLS * group_threads)), 1024)
    grid = blocks_for(rows.size, per_block), across
    kernel(grid, (group_threads, per_block), (*args, rows, rows.size, width))


def _copy_rows(
    kernel: Kernel, rows: Array, row_bytes: int, to: Array, source: Array, *args: Value
) -> None:
    cell = math.gcd(PACK_BYTES, row_bytes, to.data.ptr, source.data.ptr)
    _over_cells(kernel[WORDS[cell]], rows, row_bytes // cell, to, source, *args)


def _claims(rows: Array, sizes: Shape) -> Array:
    """For each row of the table, the 1-based number of the last update to it, or 0."""
    claims = empty(rows, (math.prod(sizes),), uint64)
    claims.fill(0)
    CLAIM[()]((blocks_for(rows.size),), (THREADS,), (claims, rows, rows.size))
    return claims


def gather(x: Array, *indices: Array) -> Array:
    if (rows := _rows(indices, x.shape[: len(indices)])) is None:
        return NotImplemented
    out = empty(x, (*rows.shape, *x.shape[len(indices) :]))
    if out.size:
        _copy_rows(GATHER, rows, out.nbytes // rows.size, out, dense(x))
    return out


def scatter_rows(x: Array, update: Value, *indices: Array, add: bool) -> Array:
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


def _added(x: Array, update: Array, rows: Array) -> Array:
    table = x.astype(float32) if is_half(x.dtype) else x  # in bfloat16, 256 + 1 is 256
    if x.dtype not in FLOATS:  # add signed integers as unsigned, and complex numbers as pairs
        part = np.finfo(x.dtype).dtype if x.dtype.kind == "c" else np.dtype(f"u{x.itemsize}")
        table, update = x.reshape(-1).view(part), update.reshape(-1).view(part)
    _over_cells(SCATTER_ADD[update.dtype], rows, update.size // rows.size, table, update)
    if is_half(x.dtype):
        x[...] = table
    return x


def assign(x: Array, update: Value, *, key: tuple[object, ...], add: bool) -> Array:
    """`x[key] = update` in place. Nothing is launched if `update` already is that view of `x`."""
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


def _place(x: Array) -> tuple[object, ...]:
    return x.data.ptr, x.shape, x.strides, x.dtype


def last_writes(*indices: Array, sizes: Shape) -> Array:
    import cupy

    if (rows := _rows(indices, sizes)) is None:
        return NotImplemented
    if not rows.size:
        return empty(rows, dtype=bool_)
    numbers = cupy.arange(1, rows.size + 1, dtype=uint64).reshape(rows.shape)
    return _claims(rows, sizes)[rows] == numbers


def first_occurrences(x: Array) -> Array:
    if x.dtype != int64:
        return NotImplemented
    out, slots = empty(x), empty(x, (4 * x.size,), uint64)
    slots.fill(0)
    args = (out, dense(x), slots, x.size, slots.size)
    for _ in range(2 if x.size else 0):
        FIRST_OCCURRENCES[()]((blocks_for(x.size),), (THREADS,), args)
    return out


KERNELS: Kernels = {
    sparse.first_occurrences: first_occurrences,
    searching.check_range: check_range,
    scatter.assign: assign,
    scatter.gather: gather,
    scatter.scatter: scatter_rows,
    indexing.last_writes: last_writes,
}
