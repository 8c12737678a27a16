"""What the matrix ops share: two base classes, and the notation of their rules."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Shape, Value
from xpgrad.core.dtypes import DType, dtype_of
from xpgrad.core.op import Op
from xpgrad.ops.checks import UncertainCotangent, anywhere
from xpgrad.ops.creation import count_up, full_like
from xpgrad.ops.elementary import absolute, conjugate
from xpgrad.ops.indexing import Cell, matrix_transpose, narrow, reshape
from xpgrad.ops.linear import concat, matmul, total
from xpgrad.ops.pointwise import (
    add,
    cast,
    equal,
    greater,
    greater_equal,
    less_equal,
    multiply,
    not_equal,
    stop_gradient,
    subtract,
    where,
)
from xpgrad.ops.reductions import largest

WHOLE = 2.0**20  # more than the marks of other uses add up to


class MatrixOp(Op):
    """A function of one matrix, or of each in a stack.

    `push` takes a tangent forward. `pull` is its adjoint, with conjugate transposes, as in print.
    """

    def push(self, da: Value, a: Value, out: Value, /, *args: Any, **params: Any) -> Value:
        raise NotImplementedError

    def pull(self, g: Value, a: Value, out: Value, /, *args: Any, **params: Any) -> Value:
        raise NotImplementedError

    def jvp(self, tangents: list[Value], values: list[Value], /, **params: Any) -> Value:
        return self.push(tangents[0], *values, **params)

    def vjp(self, g: Value, saved: list[Value], parents: Any, /, **params: Any) -> list[Value]:
        pulled = self.pull(conjugate(g), *saved, **params)
        if isinstance(pulled, UncertainCotangent):
            value, sample = conjugate(pulled.value), conjugate(pulled.sample)
            return [pulled._replace(value=value, sample=sample)]
        return [conjugate(pulled)]

    def batch(self, values: list[Value], batched: Any, /, **params: Any) -> Value:
        return self(values[0], **params)


class Factorization(MatrixOp):
    """The standard's function of this name, with its results packed along one last axis.

    A mark for each result follows them. Its cotangent tells the rule whether that result was
    used at all, and whether whole, which a cotangent of zero would not. In the rules, factors
    and their derivatives are lists, and an unused factor's cotangent is None.
    """

    def shapes(self, m: int, n: int, /, *args: Any, **params: Any) -> list[Shape]:
        raise NotImplementedError

    def push_factors(self, da: Value, a: Value, factors: list[Value], /) -> list[Value]:
        raise NotImplementedError

    def pull_factors(self, g: list[Value], a: Value, factors: list[Value], whole: bool) -> Value:
        raise NotImplementedError

    def factors(
        self, a: Value, finish: Callable[[Value], Value] | None = None, **params: Any
    ) -> list[Value]:
        """Run the op, and unpack its results, which have one dtype.

        `finish` is applied to the last, and does not count as a use of it.
        """
        *others, (last, mark) = self._unpack(self(a, **params), a, params)
        parts = [*others, (last if finish is None else finish(last), mark)]
        return [use(part, mark, whole=WHOLE) for part, mark in parts]

    def portable(self, xp: Any, a: Any, /, *args: Any, **params: Any) -> Any:
        return pack(list(getattr(xp.linalg, self.name)(a, **params)), a.shape[:-2])

    def push(self, da: Value, a: Value, out: Value, /, **params: Any) -> Value:
        return pack(self.push_factors(da, a, self._used(out, a, params)), a.shape[:-2])

    def pull(self, g: Value, a: Value, out: Value, /, **params: Any) -> Value:
        parts = self._unpack(g, a, params)
        cotangents = [part if anywhere(not_equal(mark, 0)) else None for part, mark in parts]
        if all(part is None for part in cotangents):
            return full_like(a, 0)
        whole = any(
            part.ndim == a.ndim and anywhere(greater_equal(real(mark), WHOLE))
            for part, mark in parts
        )
        return self.pull_factors(cotangents, a, self._used(out, a, params), whole)

    def _used(self, packed: Value, a: Value, params: dict[str, Any]) -> list[Value]:
        return [use(part, mark, whole=1) for part, mark in self._unpack(packed, a, params)]

    def _unpack(self, packed: Value, a: Value, params: dict[str, Any]) -> list[tuple[Value, Value]]:
        shapes = self.shapes(*a.shape[-2:], **params)
        edges = list(itertools.accumulate(map(math.prod, shapes), initial=0))
        return [
            (
                reshape(narrow(packed, -1, slice(*edges[i : i + 2])), (*a.shape[:-2], *shape)),
                narrow(packed, -1, slice(edges[-1] + i, edges[-1] + i + 1)),
            )
            for i, shape in enumerate(shapes)
        ]


def pack(parts: list[Value], stack: Shape) -> Value:
    rows = [reshape(x, (*stack, math.prod(x.shape[len(stack) :]))) for x in parts]
    return concat([*rows, full_like(rows[0], 0, (*stack, len(parts)))], -1)


class MarkFactorUse(Op):
    """A factor itself. The cotangent of its mark is 1 if only parts were read, else `whole`."""

    takes_cell = True

    def portable(self, xp: Any, /, factor: Any, mark: Any, *, whole: float) -> Any:
        return factor

    def save(self, values: list[Value], parents: Sequence[Any]) -> list[Value]:
        return []

    def vjp(self, g: Value, saved: Any, parents: Any, /, *, whole: float) -> list[Value]:
        g, mark = (g.value, 1) if isinstance(g, Cell) else (g, whole)
        return [g, full_like(g, mark, parents[1].shape)]

    def jvp(self, tangents: list[Value], values: Any, /, *, whole: float) -> Value:
        return tangents[0]

    def batch(self, values: list[Value], batched: Any, /, *, whole: float) -> Value:
        return self(*values, whole=whole)


use = MarkFactorUse("use_factor")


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
    """How far each place of a matrix lies above the diagonal."""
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
    """sum(x * y) over axes that stay."""
    terms = multiply(x, y)
    return total(terms, axes=tuple(axis % terms.ndim for axis in axes))


def peak(x: Value, axes: tuple[int, ...] = (-2, -1)) -> Value:
    """The largest magnitude along axes that stay, as a constant. It is 0 if there is none."""
    sizes, axes = absolute(stop_gradient(x)), tuple(axis % x.ndim for axis in axes)
    return (largest if math.prod(x.shape) else total)(sizes, axes=axes)


def exceeds(x: Value, scale: Value, share: float) -> Value:
    return greater(absolute(stop_gradient(x)), multiply(scale, share))
