"""Ops that are linear in their argument, and the matrix product, which is linear in each."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import Array, Namespace, Shape, Value, shape_of
from xpgrad.core.dtypes import dtype_of, native_dtype
from xpgrad.core.errors import ShapeError
from xpgrad.core.op import Op, Parents
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import align_batch, matrix_transpose, narrow, pad_batch, reshape
from xpgrad.ops.pointwise import add, as_arrays, cast, multiply


class LinearOp(Op):
    """A linear op: the jvp is the op itself, and the vjp is its transpose. Nothing is saved."""

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return []

    def jvp(self, tangents: list[Value], values: list[Value], /, **params: Any) -> Value:
        pairs = zip(tangents, values, strict=False)
        return self(*(full_like(x, 0) if t is None else t for t, x in pairs), **params)

    def batch(self, values: list[Value], batched: Any, /, *args: Any, **params: Any) -> Value:
        return self(*values, **params)  # right for an op along the last axis


class BroadcastOp(LinearOp):
    def portable(self, xp: Namespace, /, x: Array, *, shape: Shape) -> Array:
        return xp.broadcast_to(x, shape)

    def vjp(self, g: Value, saved: object, parents: object, /, *, shape: Shape) -> list[Value]:
        return [g]

    def batch(self, values: list[Value], batched: object, /, *, shape: Shape) -> Value:
        return self(pad_batch(values[0], len(shape) + 1), shape=(values[0].shape[0], *shape))


class Sum(LinearOp):
    """Sum over some axes, which stay with length 1."""

    def portable(self, xp: Namespace, /, x: Array, *, axes: tuple[int, ...]) -> Array:
        return _summed(xp, xp.sum, x, axis=axes, keepdims=True)

    def vjp(self, g: Value, saved: object, parents: Parents, /, *, axes: Shape) -> list[Value]:
        return [broadcast_to(g, parents[0].shape)]

    def batch(self, values: list[Value], batched: object, /, *, axes: tuple[int, ...]) -> Value:
        return self(values[0], axes=tuple(axis + 1 for axis in axes))


class CumulativeSum(LinearOp):
    """Running totals along the last axis."""

    def portable(self, xp: Namespace, /, x: Array) -> Array:
        return _summed(xp, xp.cumulative_sum, x, axis=-1)

    def vjp(self, g: Value, saved: object, parents: object, /) -> list[Value]:
        return [reverse(self(reverse(g)))]


class Concat(LinearOp):
    def portable(self, xp: Namespace, /, *arrays: Array, axis: int, lengths: Shape) -> Array:
        return xp.concat(arrays, axis=axis)

    def vjp(
        self, g: Value, saved: object, parents: Parents, /, *, axis: int, lengths: Shape
    ) -> list[Value]:
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [
            None if parent is None else narrow(g, axis, slice(*span))
            for parent, span in zip(parents, bounds, strict=True)
        ]

    def batch(
        self, values: list[Value], batched: list[bool], /, *, axis: int, lengths: Shape
    ) -> Value:
        return self(*batch_all(values, batched), axis=axis + 1, lengths=lengths)


class MatrixProduct(Op):
    """The product of two matrices, or stacks of them.

    Dtypes are promoted inside the kernel, so the tape saves the operands and not converted copies.
    """

    def portable(self, xp: Namespace, /, a: Array, b: Array) -> Array:
        if dtype_of(a) != dtype_of(b):
            return self(*as_arrays(xp, (a, b), [dtypes.promote(a, b)] * 2))
        if dtype_of(a) == dtypes.bool_:
            return xp.matmul(as_number(xp, a), as_number(xp, b)) != 0
        if dtypes.is_half(dtype_of(a)):  # BLAS has no half precision
            return xp.astype(self(xp.astype(a, xp.float32), xp.astype(b, xp.float32)), a.dtype)
        return as_arrays(xp, [xp.matmul(a, b)], [dtype_of(a)])[0]

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return [parents[1] and values[0], parents[0] and values[1]]

    def vjp(self, g: Value, saved: list[Value], parents: Parents, /) -> list[Value]:
        a, b = saved
        return [
            parents[0] and outer_or_matmul(g, matrix_transpose(b)),
            parents[1] and outer_or_matmul(matrix_transpose(a), g),
        ]

    def jvp(self, tangents: list[Value], values: list[Value], /) -> Value:
        (da, db), (a, b, _) = tangents, values
        if da is None or db is None:
            return self(a if da is None else da, b if db is None else db)
        return add(self(da, b), self(a, db))

    def batch(self, values: list[Value], batched: list[bool], /) -> Value:
        return matmul(*align_batch(values, batched))


def outer_or_matmul(a: Value, b: Value) -> Value:
    """A column times a row sums nothing. As a pointwise op it is quicker, and can be fused."""
    *rows, length = a.shape
    return multiply(a, b) if rows and type(length) is int and length == 1 else matmul(a, b)


broadcast, total, cumulative_sum = BroadcastOp("broadcast"), Sum("sum"), CumulativeSum("cumsum")
concatenation, matrix_product = Concat("concat"), MatrixProduct("matmul")


def as_number(xp: Namespace, x: Array) -> Array:
    """Convert a raw boolean array to integers, since the standard has no boolean arithmetic."""
    return xp.astype(x, native_dtype(xp, dtypes.int64)) if dtype_of(x) == dtypes.bool_ else x


def _summed(xp: Namespace, function: Callable[..., Array], x: Array, **options: Any) -> Array:
    """Half precision is summed in float32: in bfloat16, 256 + 1 is 256."""
    if dtypes.is_half(dtype_of(x)):
        return xp.astype(function(xp.astype(x, xp.float32), **options), x.dtype)
    return function(as_number(xp, x), **options)


def broadcast_to(x: Value, shape: Shape) -> Value:
    is_same = x.ndim == len(shape) and x.shape == shape  # `==` alone would guard symbols
    return x if is_same else broadcast(x, shape=shape)


def unbroadcast(x: Value, shape: Shape) -> Value:
    """Sum `x` down to a shape from which it was broadcast."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    axes = tuple([axis for axis, size in enumerate(x.shape) if size != padded[axis]])
    return reshape(total(x, axes=axes) if axes else x, shape)


def batch_all(values: list[Value], batched: list[bool]) -> list[Value]:
    """Give a batch axis to the values that lack one."""
    size = values[batched.index(True)].shape[0]
    pairs = zip(values, batched, strict=True)
    return [x if flag else broadcast_to(x, (size, *x.shape)) for x, flag in pairs]


def reverse(x: Value) -> Value:
    return narrow(x, -1, slice(None, None, -1))


def concat(arrays: Sequence[Value], axis: int) -> Value:
    shapes = [tuple(x.shape) for x in arrays]
    axis %= len(shapes[0])
    others = [(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes]
    if others.count(others[0]) < len(others):
        distinct = list(dict.fromkeys(shapes))
        raise ShapeError(f"concat needs shapes that differ only in axis {axis}, not {distinct}.")
    dtype = dtypes.promote(*arrays)
    lengths = tuple(shape[axis] for shape in shapes)
    return concatenation(*(cast(x, dtype) for x in arrays), axis=axis, lengths=lengths)


def stack(arrays: Sequence[Value], axis: int) -> Value:
    shapes = [tuple(x.shape) for x in arrays]
    if shapes.count(shapes[0]) < len(shapes):
        raise ShapeError(f"stack needs arrays of one shape, not {list(dict.fromkeys(shapes))}.")
    axis %= len(shapes[0]) + 1
    shape = (*shapes[0][:axis], 1, *shapes[0][axis:])
    return concat([reshape(x, shape) for x in arrays], axis)


def pad(x: Value, widths: Sequence[tuple[int, int]], fill: float) -> Value:
    """Add borders of a constant before and after each of the last axes."""
    for axis, width in enumerate(widths, x.ndim - len(widths)):
        if any(width):
            shapes = ((*x.shape[:axis], length, *x.shape[axis + 1 :]) for length in width)
            before, after = (full_like(x, fill, shape) for shape in shapes)
            x = concat([before, x, after], axis)
    return x


def matmul(a: Value, b: Value) -> Value:
    """NumPy's `a @ b`: vectors count as matrices, and stacks broadcast."""
    left, right = shape_of(a), shape_of(b)
    if not left or not right or left[-1] != right[-2 if len(right) > 1 else 0]:
        raise ShapeError(
            f"matmul cannot multiply shapes {left} and {right}: "
            "the first needs as many columns as the second has rows."
        )
    if len(left) == len(right) == 2:
        return matrix_product(a, b)
    return reshaped_matmul(a, b)


def reshaped_matmul(a: Value, b: Value) -> Value:
    """`a @ b` with a vector or a stack. `xg.viz` records it as one op, without the reshapes."""
    left, right = a.shape, b.shape
    if len(right) == 1:
        return reshape(matmul(a, reshape(b, (*right, 1))), left[:-1])
    if len(right) == 2:  # one 2-D product, so the gradient of `b` needs no sum over the stack
        rows = reshape(a, (math.prod(left[:-1]), left[-1]))
        return reshape(matrix_product(rows, b), (*left[:-1], right[1]))
    if len(left) == 1:
        return reshape(matrix_product(reshape(a, (1, *left)), b), (*right[:-2], right[-1]))
    try:
        broadcast_shapes(left[:-2], right[:-2])
    except ShapeError:
        raise ShapeError(f"matmul cannot broadcast the stacks of {left} and {right}.") from None
    return matrix_product(a, b)
