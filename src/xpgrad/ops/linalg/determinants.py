"""det and slogdet. A determinant is a polynomial, so it is smooth even at a singular matrix."""

import cmath
import math

from xpgrad.core import dtypes
from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.dtypes import dtype_of
from xpgrad.ops import reductions
from xpgrad.ops.checks import anywhere, refuse_where
from xpgrad.ops.elementary import absolute, conjugate, or_one
from xpgrad.ops.indexing import matrix_transpose, reshape
from xpgrad.ops.linalg.base import (
    Factorization,
    MatrixOp,
    adjoint,
    as_row,
    epsilon,
    identity_like,
    inner,
    on_diagonal,
    peak,
    product,
    real,
)
from xpgrad.ops.linalg.degenerate import missing_where
from xpgrad.ops.linalg.eigh_svd import svd
from xpgrad.ops.linalg.solving import inv
from xpgrad.ops.linear import matmul, total
from xpgrad.ops.pointwise import (
    add,
    cast,
    divide,
    equal,
    greater,
    isfinite,
    less,
    logical_and,
    multiply,
    not_equal,
    stop_gradient,
    subtract,
    where,
)

SINGULAR = "slogdet has no derivative at a singular matrix, where it is -inf. That of det exists."


def _as_matrix(x: Value) -> Value:
    return reshape(x, (*x.shape, 1, 1))


class Determinant(MatrixOp):
    def portable(self, xp: Namespace, /, a: Array) -> Array:
        return xp.linalg.det(a)

    def push(self, da: Value, a: Value, out: Value, /) -> Value:
        return reshape(inner(cofactors(a), da), out.shape)

    def pull(self, g: Value, a: Value, out: Value, /) -> Value:
        return multiply(_as_matrix(g), conjugate(cofactors(a)))


class Cofactors(MatrixOp):
    """The derivative of the determinant: det(a) * inv(a).T, where there is an inverse."""

    def portable(self, xp: Namespace, /, a: Array) -> Array:
        size, identity = _as_matrix(det(a)), identity_like(a)
        singular = less(absolute(size), float(xp.finfo(a.dtype).smallest_normal))
        regular = multiply(size, inv(where(singular, identity, a)))
        if not anywhere(singular):
            return matrix_transpose(regular)
        u, s, vh = xp.linalg.svd(where(singular, a, identity))
        others = xp.prod(where(on_diagonal(a), 1, as_row(s)), axis=-1, dtype=s.dtype)
        adjugate = matmul(multiply(adjoint(vh), as_row(others)), adjoint(u))
        phase = _as_matrix(multiply(det(u), det(vh)))
        return matrix_transpose(where(singular, multiply(phase, adjugate), regular))

    def push(self, da: Value, a: Value, out: Value, /) -> Value:
        """Equilibrate first: badly scaled rows and columns would look like a singular matrix."""
        rows = or_one(peak(a, (-1,)))
        cols = or_one(peak(divide(a, rows), (-2,)))
        sizes = multiply(rows, cols)
        volume = reductions.product(multiply(matrix_transpose(rows), cols), axes=(a.ndim - 1,))
        change = _second_derivative_anywhere(divide(a, sizes), divide(da, sizes))
        return multiply(change, divide(volume, sizes))

    def pull(self, g: Value, a: Value, out: Value, /) -> Value:
        return conjugate(self.push(conjugate(g), a, out))  # a Hessian is symmetric


def _second_derivative_anywhere(a: Value, da: Value) -> Value:
    """The formula cancels badly near a singular matrix. But it is a polynomial, so it equals its
    mean over a circle of invertible matrices around that one."""
    shift, degree = _away_from_singular(a)
    if degree == 0:
        return _second_derivative(a, da)
    mean: Value = 0
    for k in range(degree + 1):
        point = add(a, multiply(shift, cmath.exp(2j * math.pi * k / (degree + 1))))
        mean = add(mean, divide(_second_derivative(point, da), degree + 1))
    return cast(mean, dtype_of(a))


def _second_derivative(a: Value, da: Value) -> Value:
    x = matrix_transpose(inv(a))
    change = subtract(multiply(inner(x, da), x), product(x, matrix_transpose(da), x))
    return multiply(_as_matrix(det(a)), change)


def _away_from_singular(a: Value) -> tuple[Value, int]:
    """A constant matrix that enlarges the small singular values, and its largest rank."""
    a = stop_gradient(where(isfinite(a), a, 0))
    u, s, vh = svd(a, full_matrices=False)
    s = as_row(s)
    floor = where(equal(peak(s), 0), 1, multiply(peak(s), epsilon(a) ** 0.25))
    small = less(s, floor)
    counts, rank = total(cast(small, dtypes.int64), axes=(s.ndim - 1,)), 0
    while anywhere(greater(counts, rank)):
        rank += 1
    return matmul(multiply(u, where(small, multiply(floor, 2), 0)), vh), rank


class LogDeterminant(Factorization):
    """The sign, and the logarithm of the magnitude. d log(det a) = trace(inv(a) @ da)."""

    def push_factors(self, da: Value, a: Value, factors: list[Value], /) -> list[Value]:
        sign = factors[0]
        change = reshape(inner(matrix_transpose(_inverse_if_any(a, sign)), da), sign.shape)
        turn = multiply(sign, subtract(change, real(change)))
        return [turn, missing_where(equal(sign, 0), real(change), SINGULAR)]

    def pull_factors(self, g: list[Value], a: Value, factors: list[Value], /) -> Value:
        (g_sign, g_log), sign = g, factors[0]
        weight = 0 if g_log is None else g_log
        if g_sign is not None:
            turn = multiply(conjugate(sign), g_sign)
            weight = add(weight, subtract(turn, real(turn)))
        refuse_where(logical_and(equal(sign, 0), not_equal(weight, 0)), SINGULAR)
        return multiply(_as_matrix(weight), adjoint(_inverse_if_any(a, sign)))


def _inverse_if_any(a: Value, sign: Value) -> Value:
    return inv(where(_as_matrix(equal(sign, 0)), identity_like(a), a))


det, cofactors, slogdet = Determinant("det"), Cofactors("cofactors"), LogDeterminant("slogdet")
