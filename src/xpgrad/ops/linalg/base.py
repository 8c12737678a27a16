"""The base classes of the matrix ops, and the matrix notation in which their rules are written."""

import functools
import math
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.dtypes import DType, dtype_of
from xpgrad.core.op import Op
from xpgrad.ops.creation import count_up
from xpgrad.ops.elementary import absolute, conjugate
from xpgrad.ops.indexing import matrix_transpose, narrow, reshape
from xpgrad.ops.linear import matmul, total
from xpgrad.ops.pointwise import (
    add,
    cast,
    equal,
    greater,
    greater_equal,
    less_equal,
    multiply,
    stop_gradient,
    subtract,
    where,
)
from xpgrad.ops.reductions import largest


class MatrixOp(Op):
    """A function of one matrix, or of each in a stack.

    `push` is the forward rule. `pull` is its adjoint, with conjugate transposes as in textbooks.
    """

    def push(self, da: Value, a: Value, out: Value, /, *args: Any, **params: Any) -> Value:
        raise NotImplementedError

    def pull(self, g: Value, a: Value, out: Value, /, *args: Any, **params: Any) -> Value:
        raise NotImplementedError

    def jvp(self, tangents: list[Value], values: list[Value], /, **params: Any) -> Value:
        return self.push(tangents[0], *values, **params)

    def vjp(self, g: Value, saved: list[Value], parents: object, /, **params: Any) -> list[Value]:
        return [conjugate(self.pull(conjugate(g), *saved, **params))]

    def batch(self, values: list[Value], batched: object, /, **params: Any) -> Value:
        return self(values[0], **params)


class Factorization(MatrixOp):
    """The standard's function of this name, such as `qr`, whose results are the factors."""

    def push_factors(self, da: Value, a: Value, factors: list[Value], /) -> list[Value]:
        raise NotImplementedError

    def pull_factors(self, g: list[Value], a: Value, factors: list[Value], /) -> Value:
        """The cotangent of `a`. In `g`, a factor that the loss does not use has None."""
        raise NotImplementedError

    def portable(self, xp: Namespace, a: Array, /, *args: Any, **params: Any) -> tuple[Array, ...]:
        return tuple(getattr(xp.linalg, self.name)(a, **params))

    def jvp(self, tangents: list[Value], values: list[Value], /, **params: Any) -> Value:
        return tuple(self.push_factors(tangents[0], values[0], values[1:]))

    def vjp(self, g: Value, saved: list[Value], parents: object, /, **params: Any) -> list[Value]:
        cotangents = [None if x is None else conjugate(x) for x in g]
        return [conjugate(self.pull_factors(cotangents, saved[0], saved[1:]))]


def real_dtype(x: Value) -> DType:
    return dtype_of(x).type(0).real.dtype


def real(x: Value) -> Value:
    return cast(x, real_dtype(x))


def epsilon(x: Value) -> float:
    """The spacing of numbers near 1, in the precision of `x`."""
    return 2.0**-23 if real_dtype(x) == dtypes.float32 else 2.0**-52


def adjoint(x: Value) -> Value:
    return conjugate(matrix_transpose(x))


def product(*matrices: Value) -> Value:
    """Multiplied from left to right."""
    return functools.reduce(matmul, matrices)


def as_row(x: Value) -> Value:
    return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))


def as_column(x: Value) -> Value:
    return reshape(x, (*x.shape, 1))


def columns(x: Value, start: int, stop: int | None = None) -> Value:
    return narrow(x, -1, slice(start, stop))


def height(x: Value) -> Value:
    """column - row for each element: how far it lies above the diagonal."""
    rows, places = (count_up(length=n, device=device_of(x)) for n in x.shape[-2:])
    return subtract(places, as_column(rows))


def on_diagonal(x: Value) -> Value:
    return equal(height(x), 0)


def identity_like(x: Value) -> Value:
    return cast(on_diagonal(x), dtype_of(x))


def diagonal(x: Value) -> Value:
    m, n = x.shape[-2:]
    return narrow(reshape(x, (*x.shape[:-2], m * n)), -1, slice(0, min(m, n) * (n + 1), n + 1))


def triangle(x: Value, lower: bool) -> Value:
    return where((less_equal if lower else greater_equal)(height(x), 0), x, 0)


def lower_half(x: Value) -> Value:
    """The lower triangle with half of the diagonal: for Hermitian x, x = half + half^H."""
    lower = triangle(x, lower=True)
    return where(on_diagonal(x), multiply(lower, 0.5), lower)


def hermitian_from(x: Value, lower: bool) -> Value:
    """The Hermitian matrix that LAPACK sees: one triangle, and the real part of the diagonal."""
    half = lower_half(x if lower else adjoint(x))
    return add(half, adjoint(half))


def skew(x: Value) -> Value:
    return multiply(subtract(x, adjoint(x)), 0.5)


def inner(x: Value, y: Value, axes: tuple[int, ...] = (-2, -1)) -> Value:
    """sum(x * y) over `axes`, which are kept with length 1."""
    terms = multiply(x, y)
    return total(terms, axes=tuple(axis % terms.ndim for axis in axes))


def peak(x: Value, axes: tuple[int, ...] = (-2, -1)) -> Value:
    """max |x| over `axes`, which are kept, with no derivative. It is 0 for an empty array."""
    sizes, axes = absolute(stop_gradient(x)), tuple(axis % x.ndim for axis in axes)
    return (largest if math.prod(x.shape) else total)(sizes, axes=axes)


def exceeds(x: Value, scale: Value, share: float) -> Value:
    return greater(absolute(stop_gradient(x)), multiply(scale, share))
