"""Gather, scatter and assignment on raw arrays. `ops.indexing` has their derivative rules.

The standard has no assignment through integer arrays, so scattering is done by sorting.
"""

import math
from typing import Any

from array_api_compat import is_writeable_array

from xpgrad.core.boxes import Array, Namespace, Shape, is_number
from xpgrad.core.dtypes import dtype_of, is_half
from xpgrad.ops.creation import NonDifferentiable


@NonDifferentiable
def duplicate(xp: Namespace, x: Array) -> Array:
    """A copy that shares no memory with `x`."""
    return xp.asarray(x, copy=True)


@NonDifferentiable
def assign(xp: Namespace, x: Array, update: Array, *, key: tuple[Any, ...], add: bool) -> Array:
    """`x[key] = update` or `x[key] += update`, in place where the library allows it."""
    if add:
        update = x[key] + update
    if is_writeable_array(x):
        x[key] = update
        return x
    positions = xp.reshape(xp.arange(math.prod(x.shape), device=x.device), x.shape)[key]
    return xp.reshape(scatter(xp.reshape(x, (-1,)), update, positions, add=False), x.shape)


@NonDifferentiable
def gather(xp: Namespace, x: Array, *indices: Array) -> Array:
    """`x[indices]`, for integer arrays that index the leading axes."""
    rows, positions = _as_rows(xp, x, indices)
    taken = xp.take(rows, xp.reshape(positions, (-1,)), axis=0)
    return xp.reshape(taken, (*positions.shape, *x.shape[len(indices) :]))


@NonDifferentiable
def scatter(xp: Namespace, x: Array, update: Array, *indices: Array, add: bool) -> Array:
    """`x[indices] = update`, where the last of repeated writes wins, or add every update.

    A kernel may overwrite `x`.
    """
    rows, positions = _as_rows(xp, x, indices)
    count = math.prod(positions.shape)
    if count == 0:
        return x
    if is_number(update):
        update = xp.asarray(update, dtype=x.dtype, device=x.device)
    update = xp.broadcast_to(update, (*positions.shape, *x.shape[len(indices) :]))
    positions = xp.reshape(positions, (-1,))
    order = xp.argsort(positions, stable=True)
    positions = xp.take(positions, order)
    update = xp.take(xp.reshape(update, (count, rows.shape[1])), order, axis=0)
    if add:  # in half precision, 256 + 1 may be 256
        wide = xp.astype(update, xp.float32) if is_half(dtype_of(x)) else update
        update = xp.astype(_running_totals(xp, wide, positions), x.dtype, copy=False)
    targets = xp.arange(rows.shape[0], dtype=positions.dtype, device=x.device)
    last = xp.clip(xp.searchsorted(positions, targets, side="right") - 1, 0, None)
    update = xp.take(update, last, axis=0)
    is_hit = (xp.take(positions, last) == targets)[:, None]
    return xp.reshape(xp.where(is_hit, rows + update if add else update, rows), x.shape)


def flat_positions(xp: Namespace, indices: tuple[Array, ...], sizes: Shape) -> Array:
    """Flat C-order positions of integer indices into an array of shape `sizes`. Checks bounds."""
    positions: Array = 0
    for index, size in zip(xp.broadcast_arrays(*indices), sizes, strict=True):
        outside = (index < -size) | (index >= size)
        if xp.any(outside):
            raise IndexError(f"index {int(index[outside][0])} is out of bounds for size {size}")
        positions = positions * size + xp.where(index < 0, index + size, index)
    return positions


def _as_rows(xp: Namespace, x: Array, indices: tuple[Array, ...]) -> tuple[Array, Array]:
    """`x` as a matrix with one row per indexable position, and the rows that `indices` select."""
    sizes, row = x.shape[: len(indices)], x.shape[len(indices) :]
    positions = flat_positions(xp, indices, sizes)
    return xp.reshape(x, (math.prod(sizes), math.prod(row))), positions


def _running_totals(xp: Namespace, rows: Array, groups: Array) -> Array:
    """Segmented cumulative sum: it restarts at each group, so no NaN leaks between groups."""
    step = 1
    while step < rows.shape[0]:
        same_group = (groups[step:] == groups[:-step])[:, None]
        if not xp.any(same_group):
            break
        tail = xp.where(same_group, rows[step:, :] + rows[:-step, :], rows[step:, :])
        rows = xp.concat([rows[:step, :], tail])
        step *= 2
    return rows
