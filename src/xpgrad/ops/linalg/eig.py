"""The eigenvalues and eigenvectors of a general matrix. `eigh_svd.py` explains the notation."""

import math

from xpgrad.core import dtypes
from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Array, Box, Namespace, Value
from xpgrad.ops.checks import refuse_where
from xpgrad.ops.creation import count_up
from xpgrad.ops.elementary import absolute, conj, imag
from xpgrad.ops.indexing import matrix_transpose, reshape
from xpgrad.ops.linalg.base import (
    adjoint,
    as_column,
    as_row,
    diagonal,
    epsilon,
    identity_like,
    inner,
    on_diagonal,
    peak,
    product,
    real,
)
from xpgrad.ops.linalg.degenerate import CLOSE, SLIGHT, SpectralOp, in_column, missing_where
from xpgrad.ops.linalg.determinants import slogdet
from xpgrad.ops.linalg.eigh_svd import values_alone
from xpgrad.ops.linalg.solving import inv
from xpgrad.ops.linear import matmul
from xpgrad.ops.pointwise import (
    add,
    cast,
    divide,
    equal,
    greater,
    isfinite,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    multiply,
    not_equal,
    subtract,
    where,
)
from xpgrad.ops.searching import along_axis, argmax

ROUNDING = 100  # how many epsilons the elements of a matrix may be off by
DEFECTIVE = (
    "eig has no derivative at this matrix: an eigenvalue is repeated and lacks eigenvectors, to "
    "within rounding, as in a Jordan block or at a multiple root. Move the matrix off this point."
)


class Eigen(SpectralOp):
    """a = v diag(w) inv(v). As in LAPACK, each vector has length 1 and a real largest element."""

    def portable(self, xp: Namespace, a: Array, /) -> tuple[Array, ...]:
        return tuple(map(_as_complex, xp.linalg.eig(a)))

    def push_factors(self, da: Value, a: Value, factors: list[Value], /) -> list[Value]:
        w, v = factors
        (left, defective), gaps = _left_vectors(a, w, v), self.gaps(w)
        p = product(left, da, v)
        dv = matmul(v, gaps.into(p))
        stretch, spin = real(inner(conj(v), dv, (-2,))), inner(_pivots(v), imag(dv), (-2,))
        dv = subtract(dv, multiply(v, add(stretch, multiply(spin, 1j))))
        dv = missing_where(gaps.jumps(p, peak(da)), dv, gaps.repeated)
        p, dv = (missing_where(defective, change, DEFECTIVE) for change in (p, dv))
        return [diagonal(p), dv]

    def pull_factors(self, g: list[Value], a: Value, factors: list[Value], /) -> Value:
        (gw, gv), (w, v) = g, factors
        left, defective = _left_vectors(a, w, v)
        for cotangent in (None if gw is None else as_row(gw), gv):
            if cotangent is not None:
                refuse_where(logical_and(defective, not_equal(cotangent, 0)), DEFECTIVE)
        if gv is None:
            return matmul(multiply(adjoint(left), as_row(gw)), adjoint(v))
        turn, gaps = _turn(v, gv), self.gaps(conj(w))
        gaps.check(turn, peak(gv))
        p = gaps.into(turn) if gw is None else where(on_diagonal(v), as_row(gw), gaps.into(turn))
        return product(adjoint(left), p, adjoint(v))

    def pull_vectors(self, g: list[Value], a: Value, factors: list[Value], shift: Value) -> Value:
        w, v = factors
        p = self.gaps(conj(w), shift).into(_turn(v, g[1]))
        return product(adjoint(_left_vectors(a, w, v)[0]), p, adjoint(v))


def _turn(v: Value, gv: Value) -> Value:
    """The cotangent of the vectors in their own basis, less the part that would rescale them."""
    along = inner(conj(v), gv, (-2,))
    scaling = add(multiply(v, real(along)), multiply(_pivots(v), multiply(imag(along), 1j)))
    return matmul(adjoint(v), subtract(gv, scaling))


def _as_complex(x: Value) -> Value:
    """Always complex: NumPy returns real results if it can, so its dtype depends on the data."""
    return cast(x, dtypes.promote(x, 1j))


def _left_vectors(a: Value, w: Value, v: Value) -> tuple[Value, Value]:
    """inv(v), and a mask of the defective eigenvalues, for which inv(v) is meaningless.

    An eigenvalue counts as defective if it is ill-conditioned and rounding could merge it with
    another. Ill conditioning alone may only be bad scaling, as in a companion matrix.
    """
    singular = equal(reshape(slogdet(v)[0], (*v.shape[:-2], 1, 1)), 0)
    left = inv(where(singular, identity_like(v), v))
    sensitivity = matrix_transpose(peak(left, (-1,)))
    reach = inner(matrix_transpose(absolute(left)), matmul(absolute(a), absolute(v)), (-2,))
    gaps = where(on_diagonal(v), math.inf, absolute(subtract(as_row(w), as_column(w))))
    unresolved = in_column(less_equal(gaps, multiply(reach, ROUNDING * epsilon(v))))
    defective = logical_and(unresolved, greater(sensitivity, epsilon(v) ** -SLIGHT))
    severe = logical_and(unresolved, greater(sensitivity, epsilon(v) ** -CLOSE))
    severe = logical_or(severe, logical_not(isfinite(sensitivity)))
    # Then all of inv(v) is unreliable.
    spoilt = logical_or(singular, in_column(matrix_transpose(severe)))
    return where(spoilt, 0, left), logical_or(spoilt, defective)


def _pivots(v: Value) -> Value:
    """1 / v at the element of each column that stays real, and 0 elsewhere."""
    if not v.shape[-1]:
        return real(v)
    rows = as_column(count_up(length=v.shape[-1], device=device_of(v)))
    chosen = equal(rows, along_axis(argmax, subtract(absolute(real(v)), absolute(imag(v))), -2))
    return where(chosen, divide(1, where(chosen, real(v), 1)), 0)


eig = Eigen("eig")


def eigvals(a: Value) -> Value:
    if isinstance(a, Box):
        return eig(a)[0]
    return _as_complex(values_alone(a, routine="eigvals"))
