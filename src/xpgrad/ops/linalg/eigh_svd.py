"""The eigenvectors of a Hermitian matrix, and the singular value decomposition.

In each rule, p is the matrix's tangent in the basis of its vectors. The diagonal of p changes the
values. The other elements, divided by the gaps between values, rotate the vectors.
"""

from xpgrad.core.adapters import owner_of
from xpgrad.core.boxes import Array, Box, Namespace, Value
from xpgrad.ops.checks import refuse_where
from xpgrad.ops.creation import NonDifferentiable, full_like
from xpgrad.ops.linalg.base import (
    adjoint,
    as_column,
    as_row,
    columns,
    diagonal,
    on_diagonal,
    peak,
    product,
    real,
    skew,
)
from xpgrad.ops.linalg.degenerate import (
    SLIGHT,
    Divisor,
    Gaps,
    SpectralOp,
    in_column,
    missing_where,
    pull_complement,
    with_complement,
)
from xpgrad.ops.linear import matmul
from xpgrad.ops.pointwise import add, logical_or, multiply, stop_gradient, subtract, where


class HermitianEigen(SpectralOp):
    """a = v diag(w) v^H, for a matrix that is Hermitian, as its tangents are.

    The signs of LAPACK's vectors depend on which triangle it reads. The standard's `eigh` has no
    such option, so an adapter may list a routine for the upper triangle.
    """

    def portable(self, xp: Namespace, a: Array, /, *, lower: bool) -> tuple[Array, ...]:
        routine = None if lower else owner_of(a).kernels.get("eigh.upper")
        return tuple((routine or xp.linalg.eigh)(a))

    def push_factors(self, da: Value, a: Value, factors: list[Value], /) -> list[Value]:
        w, v = factors
        p, gaps = product(adjoint(v), da, v), self.gaps(w)
        dv = missing_where(gaps.jumps(p, peak(da)), matmul(v, gaps.into(p)), gaps.repeated)
        return [real(diagonal(p)), dv]

    def pull_factors(self, g: list[Value], a: Value, factors: list[Value], /) -> Value:
        (gw, gv), (w, v) = g, factors
        if gv is None:
            return matmul(multiply(v, as_row(gw)), adjoint(v))
        turn, gaps = skew(matmul(adjoint(v), gv)), self.gaps(w)
        gaps.check(turn, peak(gv))
        p = gaps.into(turn) if gw is None else where(on_diagonal(v), as_row(gw), gaps.into(turn))
        return product(v, p, adjoint(v))

    def pull_vectors(self, g: list[Value], a: Value, factors: list[Value], shift: Value) -> Value:
        w, v = factors
        return product(v, self.gaps(w, shift).into(skew(matmul(adjoint(v), g[1]))), adjoint(v))


class SingularValues(SpectralOp):
    """a = u diag(s) v^H.

    The Hermitian part of p rotates u and v together, divided by s[j] - s[i], and the skew part
    rotates them apart, divided by s[j] + s[i]. The part outside u's span tilts u, divided by s.
    """

    values_at, noun = 1, "repeated or zero singular values"

    def ties(self, saved: list[Value]) -> Value:
        gaps, _, sizes = _divisors(stop_gradient(saved[2]))
        return logical_or(in_column(gaps.ties), sizes.is_zero)

    def push_factors(self, da: Value, a: Value, factors: list[Value], /) -> list[Value]:
        if a.shape[-2] < a.shape[-1]:
            return _transposed(self.push_factors(adjoint(da), adjoint(a), _transposed(factors)))
        u, s, v = columns(factors[0], 0, a.shape[-1]), factors[1], adjoint(factors[2])
        (gaps, sums, sizes), scale = _divisors(s), peak(da)
        p = product(adjoint(u), da, v)
        together, apart = gaps.into(subtract(p, skew(p))), sums.into(skew(p))
        outside = _outside(matmul(da, v), u)
        du = add(matmul(u, add(together, apart)), sizes.into(outside))
        dv = matmul(v, subtract(together, apart))
        jumps = gaps.jumps(subtract(p, skew(p)), scale)
        flips = logical_or(in_column(sums.loses(skew(p), scale)), jumps)
        du = missing_where(
            logical_or(flips, in_column(sizes.loses(outside, scale))), du, gaps.repeated
        )
        dv = missing_where(jumps, dv, gaps.repeated)
        return [with_complement(du, factors[0]), real(diagonal(p)), adjoint(dv)]

    def pull_factors(self, g: list[Value], a: Value, factors: list[Value], /) -> Value:
        return self.pull_vectors(g, a, factors, None)

    def pull_vectors(self, g: list[Value], a: Value, factors: list[Value], shift: Value) -> Value:
        if a.shape[-2] >= a.shape[-1]:
            return _pull_tall(g, factors, shift)
        return adjoint(_pull_tall(_transposed(g), _transposed(factors), shift))


def _transposed(factors: list[Value]) -> list[Value]:
    """The factors of the adjoint, or their derivatives."""
    u, s, vh = factors
    return [None if vh is None else adjoint(vh), s, None if u is None else adjoint(u)]


def _divisors(s: Value, shift: Value = None) -> tuple[Gaps, Divisor, Divisor]:
    """s[j] - s[i], s[j] + s[i] and s[j]."""
    scale, rate = peak(as_row(s)), None if shift is None else as_row(shift)
    sum_rate = None if shift is None else add(rate, as_column(shift))
    sums = Divisor(add(as_row(s), as_column(s)), scale, sum_rate)
    return svd.gaps(s, shift), sums, Divisor(as_row(s), scale, rate)


def _outside(x: Value, u: Value) -> Value:
    """The part of `x` that is orthogonal to the columns of `u`."""
    if u.shape[-2] == u.shape[-1]:
        return full_like(x, 0)
    return subtract(x, matmul(u, matmul(adjoint(u), x)))


def _pull_tall(g: list[Value], factors: list[Value], shift: Value) -> Value:
    """The cotangent of a tall or square matrix. See `pull_vectors` for `shift`."""
    (gu, gs, gvh), (basis, s, vh) = g, factors
    u, name = columns(basis, 0, s.shape[-1]), "svd" if shift is None else None
    if gu is None and gvh is None:
        return matmul(multiply(u, as_row(gs)), vh)
    gv = full_like(vh, 0) if gvh is None else adjoint(gvh)
    scale = peak(gv) if gu is None else add(peak(gv), peak(gu))
    gu = full_like(u, 0) if gu is None else pull_complement(gu, basis, s.shape[-1], name)
    gaps, sums, sizes = _divisors(s, shift)
    left, right, outside = skew(matmul(adjoint(u), gu)), skew(matmul(vh, gv)), _outside(gu, u)
    if shift is None:
        gaps.check(add(left, right), scale)
        refuse_where(sums.loses(subtract(left, right), scale, SLIGHT), gaps.arbitrary)
        refuse_where(sizes.loses(outside, scale, SLIGHT), gaps.arbitrary)
    p = add(gaps.into(add(left, right)), sums.into(subtract(left, right)))
    if gs is not None:
        p = add(p, where(on_diagonal(p), as_row(gs), 0))
    return matmul(add(matmul(u, p), sizes.into(outside)), vh)


@NonDifferentiable
def values_alone(xp: Namespace, a: Array, *, routine: str) -> Array:
    """The faster routine that computes no vectors. It has no derivative, which would need them."""
    return getattr(xp.linalg, routine)(a)


eigh, svd = HermitianEigen("eigh"), SingularValues("svd")


def eigvalsh(a: Value) -> Value:
    return eigh(a, lower=True)[0] if isinstance(a, Box) else values_alone(a, routine="eigvalsh")


def svdvals(a: Value) -> Value:
    if isinstance(a, Box):
        return svd(a, full_matrices=False)[1]
    return values_alone(a, routine="svdvals")
