"""argmax, argsort, searchsorted, nonzero and range checks: integer results, with no derivative."""

from typing import Any

from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.dtypes import dtype_of, int64, uint64
from xpgrad.core.errors import ShapeError
from xpgrad.core.op import Op
from xpgrad.ops.creation import NonDifferentiable
from xpgrad.ops.elementary import minimum
from xpgrad.ops.indexing import moveaxis, narrow, reshape
from xpgrad.ops.linear import as_number, batch_all, stack
from xpgrad.ops.pointwise import cast


class RowWise(NonDifferentiable):
    """An op along the last axis, so the batch axis is just one more leading axis."""

    def batch(self, values: list[Value], batched: object, /, **params: Any) -> Value:
        return self(*values, **params)


class SortedSearch(NonDifferentiable):
    def batch(self, values: list[Value], batched: list[bool], /, **params: Any) -> Value:
        if not batched[0]:
            return self(*values, **params)
        tables, needles = batch_all(values, batched)
        if tables.shape[0] == 0:
            return cast(needles, int64)
        found = [self(_row(tables, i), _row(needles, i), **params) for i in range(tables.shape[0])]
        return stack(found, 0)


class DataShaped(NonDifferentiable):
    def batch(self, values: list[Value], batched: object, /, **params: Any) -> Value:
        raise ShapeError(
            "vmap cannot select by a mask that differs between examples, because the results "
            "would differ in shape. Use xg.where(mask, x, 0) instead."
        )


def _row(x: Value, position: int) -> Value:
    return reshape(narrow(x, 0, slice(position, position + 1)), x.shape[1:])


@RowWise
def argmax(xp: Namespace, x: Array) -> Array:
    return xp.argmax(as_number(xp, x), axis=-1, keepdims=True)


@RowWise
def argmin(xp: Namespace, x: Array) -> Array:
    return xp.argmin(as_number(xp, x), axis=-1, keepdims=True)


@RowWise
def argsort(xp: Namespace, x: Array) -> Array:
    return xp.argsort(as_number(xp, x), axis=-1, stable=True)


@SortedSearch
def searchsorted(xp: Namespace, table: Array, needles: Array, *, side: str) -> Array:
    return xp.searchsorted(as_number(xp, table), as_number(xp, needles), side=side)


@DataShaped
def true_positions(xp: Namespace, mask: Array) -> Array:
    """The indices of the true elements, with a row for each axis."""
    return xp.stack(xp.nonzero(mask))


@RowWise
def check_range(
    xp: Namespace, x: Array, *, size: int, what: str, ignored: int | None = None
) -> Array:
    """Return `x`, after checking that every element is `ignored` or lies in [0, size)."""
    outside = (x < 0) | (x >= size)
    if ignored is not None:
        outside = outside & (x != ignored)
    if xp.any(outside):
        value = int(xp.reshape(x, (-1,))[xp.reshape(outside, (-1,))][0])
        raise IndexError(f"{what} {value} is out of range: it must be from 0 to {size - 1}.")
    return x


def as_positions(x: Value) -> Value:
    """Convert indices to int64. A huge uint64 is clamped, so that it cannot wrap around to -1."""
    return cast(minimum(x, 2**63 - 1) if dtype_of(x) == uint64 else x, int64)


def nonzero(mask: Value) -> list[Value]:
    positions = true_positions(mask)
    return [_row(positions, axis) for axis in range(mask.ndim)]


def along_axis(op: Op, x: Value, axis: int) -> Value:
    """Apply an op that works along the last axis along `axis` instead."""
    return moveaxis(op(moveaxis(x, axis, -1)), -1, axis)
