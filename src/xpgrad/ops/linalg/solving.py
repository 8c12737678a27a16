"""Linear systems, inverses and pseudo-inverses."""

import math
from typing import Any

from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.op import Op, Parents
from xpgrad.ops.composite import Composite
from xpgrad.ops.elementary import conjugate, square
from xpgrad.ops.indexing import align_batch, matrix_transpose, moveaxis, reshape
from xpgrad.ops.linalg.base import (
    MatrixOp,
    adjoint,
    as_column,
    as_row,
    identity_like,
    inner,
    peak,
    product,
    real,
    triangle,
)
from xpgrad.ops.linalg.eigh_svd import svd
from xpgrad.ops.linear import batch_all, matmul
from xpgrad.ops.pointwise import (
    add,
    divide,
    greater,
    logical_and,
    multiply,
    negative,
    not_equal,
    subtract,
    where,
)

LARGEST_BLOCK = 64  # a larger triangular system is halved, so that it costs n^2 for each column


class Solve(Op):
    """x in a @ x = b. If `lower` is not None, `a` is triangular and its other half is not read."""

    def portable(self, xp: Namespace, /, a: Array, b: Array, *, lower: bool | None) -> Array:
        if a.shape[:-2] != b.shape[:-2]:  # some libraries would take such a `b` for vectors
            stack = xp.broadcast_arrays(a[..., :0, :0], b[..., :0, :0])[0].shape[:-2]
            a, b = (xp.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))
        if lower is None:
            return xp.linalg.solve(a, b)
        if lower:
            flipped = _back_substitute(xp, xp.flip(a, axis=(-2, -1)), xp.flip(b, axis=-2))
            return xp.flip(flipped, axis=-2)
        return _back_substitute(xp, a, b)

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return [values[0], None, parents[0] and values[2]]

    def vjp(
        self, g: Value, saved: list[Value], parents: Parents, /, *, lower: bool | None
    ) -> list[Value]:
        a, _, x = saved
        gb = solve(matrix_transpose(a), g, None if lower is None else not lower)
        return [parents[0] and _read(matmul(negative(gb), matrix_transpose(x)), lower), gb]

    def jvp(self, tangents: list[Value], values: list[Value], /, *, lower: bool | None) -> Value:
        (da, db), (a, _, x) = tangents, values
        if da is not None:
            db = subtract(0 if db is None else db, matmul(_read(da, lower), x))
        return solve(a, db, lower)

    def batch(self, values: list[Value], batched: list[bool], /, *, lower: bool | None) -> Value:
        a, b = align_batch(values, batched)
        return solve(a, b, lower)


def _read(a: Value, lower: bool | None) -> Value:
    return a if lower is None else triangle(a, lower)


def _back_substitute(xp: Namespace, a: Array, b: Array) -> Array:
    """Solve an upper triangular system. The standard has only LU, which here never pivots."""
    if a.shape[-1] <= LARGEST_BLOCK:
        return xp.linalg.solve(xp.triu(a), b)
    half = a.shape[-1] // 2
    late = _back_substitute(xp, a[..., half:, half:], b[..., half:, :])
    rest = b[..., :half, :] - a[..., :half, half:] @ late
    return xp.concat([_back_substitute(xp, a[..., :half, :half], rest), late], axis=-2)


def solve(a: Value, b: Value, lower: bool | None = None) -> Value:
    """Solve a @ x = b, for matrices of one dtype whose stacks broadcast."""
    if a.ndim > 2 or b.ndim == 2:
        return solution(a, b, lower=lower)
    b = moveaxis(b, -2, 0)  # one factorization serves the whole stack
    x = solution(a, reshape(b, (b.shape[0], math.prod(b.shape[1:]))), lower=lower)
    return moveaxis(reshape(x, b.shape), 0, -2)


def solve_right(b: Value, a: Value, lower: bool) -> Value:
    """b @ inv(a), for triangular `a`."""
    return matrix_transpose(solve(matrix_transpose(a), matrix_transpose(b), not lower))


class Inverse(MatrixOp):
    def portable(self, xp: Namespace, /, a: Array) -> Array:
        return xp.linalg.inv(a)

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return [None, values[1]]

    def push(self, da: Value, a: Value, x: Value, /) -> Value:
        return negative(product(x, da, x))

    def pull(self, g: Value, a: Value, x: Value, /) -> Value:
        return self.push(g, a, adjoint(x))


class PseudoInverse(Op):
    """pinv of a tall or square matrix, dropping singular values up to `rtol` times the largest.

    The rules are Golub and Pereyra's, for a constant rank. They treat the dropped values as zero,
    unless `truncates` says that those may be more than rounding error.
    """

    def portable(self, xp: Namespace, /, a: Array, rtol: Array, *, truncates: bool) -> Array:
        u, s, vh = xp.linalg.svd(a, full_matrices=False)
        kept = _is_kept(s, rtol)
        scaled = multiply(u, as_row(where(kept, divide(1, where(kept, s, 1)), 0)))
        return matmul(adjoint(vh), adjoint(scaled))

    def jvp(self, tangents: list[Value], values: list[Value], /, *, truncates: bool) -> Value:
        a, rtol, x = values
        da = _through_truncation(tangents[0], a, rtol) if truncates else tangents[0]
        moved, (null, is_onto) = matmul(x, da), _null_space(a, x)
        outside = adjoint(where(is_onto, 0, subtract(da, matmul(a, moved))))
        inside = subtract(matmul(null, adjoint(moved)), moved)
        return add(matmul(inside, x), product(x, adjoint(x), outside))

    def vjp(
        self, g: Value, saved: list[Value], parents: object, /, *, truncates: bool
    ) -> list[Value]:
        (a, rtol, x), g = saved, conjugate(g)
        moved, (null, is_onto) = matmul(g, adjoint(x)), _null_space(a, x)
        outside = where(is_onto, 0, subtract(adjoint(g), matmul(a, adjoint(moved))))
        outside = matmul(outside, matmul(x, adjoint(x)))
        inside = subtract(matmul(adjoint(moved), null), moved)
        ga = add(matmul(adjoint(x), inside), outside)
        return [conjugate(_through_truncation(ga, a, rtol) if truncates else ga)]

    def batch(self, values: list[Value], batched: list[bool], /, **params: Any) -> Value:
        return self(*batch_all(values, batched), **params)


def _null_space(a: Value, x: Value) -> tuple[Value, Value]:
    """The projector on the null space of `a`, and whether `a` is invertible. `x` is pinv(a).

    At full rank the projector is only rounding error, which the rules would magnify.
    """
    kept = matmul(x, a)
    is_full = greater(real(inner(identity_like(kept), kept)), a.shape[-1] - 0.5)
    null = where(is_full, 0, subtract(identity_like(kept), kept))
    return null, logical_and(is_full, a.shape[-2] == a.shape[-1])


@Composite
def refined(a: Value, inverse: Value, b: Value) -> Value:
    """inverse @ b, with one step of iterative refinement against an explicit inverse's rounding."""
    x = matmul(inverse, b)
    return add(x, matmul(inverse, subtract(b, matmul(a, x))))


def _is_kept(s: Value, rtol: Value) -> Value:
    return greater(s, multiply(as_column(rtol), peak(s, (-1,))))


def _through_truncation(change: Value, a: Value, rtol: Value) -> Value:
    """Add the rotation of kept singular vectors towards dropped ones. The map is self-adjoint."""
    u, s, vh = svd(a, full_matrices=False)
    kept = _is_kept(s, rtol)
    mixed = not_equal(as_row(kept), as_column(kept))
    large = where(mixed, where(as_row(kept), as_row(s), as_column(s)), 1)
    ratio = divide(where(mixed, where(as_row(kept), as_column(s), as_row(s)), 0), large)
    p = product(adjoint(u), change, adjoint(vh))
    turn = multiply(divide(ratio, subtract(1, square(ratio))), add(multiply(ratio, p), adjoint(p)))
    return add(change, product(u, turn, vh))


solution, inv, pseudo_inverse = Solve("solve"), Inverse("inv"), PseudoInverse("pinv")
