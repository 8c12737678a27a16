"""The factorizations with a triangular factor: Cholesky and QR."""

from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.op import Parents
from xpgrad.ops.checks import refuse_where
from xpgrad.ops.creation import full_like
from xpgrad.ops.elementary import absolute
from xpgrad.ops.indexing import narrow
from xpgrad.ops.linalg.base import (
    Factorization,
    MatrixOp,
    adjoint,
    as_row,
    columns,
    diagonal,
    epsilon,
    identity_like,
    lower_half,
    peak,
    triangle,
)
from xpgrad.ops.linalg.degenerate import CLOSE, missing_where, pull_complement, with_complement
from xpgrad.ops.linalg.solving import solve, solve_right
from xpgrad.ops.linear import matmul, pad
from xpgrad.ops.pointwise import add, greater, less_equal, logical_and, multiply, subtract, where
from xpgrad.ops.reductions import any_of

DEPENDENT = (
    "qr has no derivative at this matrix, because its leading columns are linearly dependent. "
    "Drop those columns, or use lstsq, pinv or svd, which allow for a lower rank."
)


class Cholesky(MatrixOp):
    """The lower factor of a Hermitian matrix. The rules assume Hermitian tangents too."""

    def portable(self, xp: Namespace, /, a: Array) -> Array:
        return xp.linalg.cholesky(a)

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return [None, values[1]]

    def push(self, da: Value, a: Value, low: Value, /) -> Value:
        whitened = solve_right(solve(low, da, lower=True), adjoint(low), lower=False)
        return matmul(low, lower_half(whitened))

    def pull(self, g: Value, a: Value, low: Value, /) -> Value:
        half = lower_half(matmul(adjoint(low), triangle(g, lower=True)))
        return solve_right(solve(adjoint(low), half, lower=False), low, lower=True)


class QR(Factorization):
    """a = q r. The rules follow from: q^H dq is skew, and dr is triangular with a real diagonal."""

    def push_factors(self, da: Value, a: Value, factors: list[Value], /) -> list[Value]:
        k = min(a.shape[-2:])
        q, r = columns(factors[0], 0, k), narrow(factors[1], -2, slice(k))
        leading, dependent = _leading_square(r)
        moved = solve_right(columns(da, 0, k), leading, lower=False)
        inside = matmul(adjoint(q), moved)
        turn = subtract(lower_half(inside), adjoint(lower_half(inside)))
        dq = add(moved, matmul(q, subtract(turn, inside)))
        dr = triangle(subtract(matmul(adjoint(q), da), matmul(turn, r)), lower=False)
        dq, dr = (
            with_complement(dq, factors[0]),
            pad(dr, [(0, factors[1].shape[-2] - k), (0, 0)], 0),
        )
        return [missing_where(dependent, change, DEPENDENT) for change in (dq, dr)]

    def pull_factors(self, g: list[Value], a: Value, factors: list[Value], /) -> Value:
        k = min(a.shape[-2:])
        gq, gr = (full_like(x, 0) if gx is None else gx for gx, x in zip(g, factors, strict=True))
        q, r = columns(factors[0], 0, k), narrow(factors[1], -2, slice(k))
        leading, dependent = _leading_square(r)
        refuse_where(logical_and(dependent, greater(add(peak(gq), peak(gr)), 0)), DEPENDENT)
        gq = pull_complement(gq, factors[0], k, "qr")
        gr = triangle(narrow(gr, -2, slice(k)), lower=False)
        inside = matmul(adjoint(q), gq)
        turn = subtract(inside, matmul(gr, adjoint(r)))
        moved = add(gq, matmul(q, subtract(lower_half(subtract(turn, adjoint(turn))), inside)))
        ga = solve_right(moved, adjoint(leading), lower=True)
        return add(matmul(q, gr), pad(ga, [(0, a.shape[-1] - k)], 0))


def _leading_square(r: Value) -> tuple[Value, Value]:
    """The leading square of r, or the identity if that is singular; and whether it is singular."""
    square = columns(r, 0, r.shape[-2])
    floor = multiply(peak(square, (-2,)), epsilon(r) ** CLOSE)
    dependent = any_of(less_equal(absolute(as_row(diagonal(square))), floor), axes=(r.ndim - 1,))
    return where(dependent, identity_like(square), square), dependent


cholesky, qr = Cholesky("cholesky"), QR("qr")
