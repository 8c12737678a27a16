"""The eigenvectors of a Hermitian matrix, and the singular value decomposition.

In each rule, p is the matrix's tangent in the basis of its vectors. The diagonal of p changes the
values. The other elements, divided by the gaps between values, rotate the vectors.
"""

from xpgrad.core.adapters import owner_of
from xpgrad.core.boxes import Array, Box, Namespace, Value
from xpgrad.core.dtypes import dtype_of
from xpgrad.ops.checks import anywhere, refuse_where
from xpgrad.ops.creation import NonDifferentiable, full_like
from xpgrad.ops.linalg.base import (
    Factorization,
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
    in_column,
    missing_where,
    noise_like,
    pull_complement,
    stands_out,
    uncertain,
    with_complement,
)
from xpgrad.ops.linear import concat, matmul
from xpgrad.ops.pointwise import (
    add,
    equal,
    logical_and,
    logical_not,
    logical_or,
    multiply,
    subtract,
    where,
)


class HermitianEigen(Factorization):
    """a = v diag(w) v^H, for a matrix that is Hermitian, as its tangents are.

    The signs of LAPACK's vectors depend on which triangle it reads. The standard's `eigh` has no
    such option, so an adapter may list a routine for the upper triangle.
    """

    def compute(self, xp: Namespace, a: Array, /, *, lower: bool) -> Array:
        routine = None if lower else owner_of(a).kernels.get("eigh.upper")
        return (routine or xp.linalg.eigh)(a)

    def push_factors(self, da: Value, a: Value, factors: list[Value], /) -> list[Value]:
        w, v = factors
        p, gaps = product(adjoint(v), da, v), Gaps(w, "eigh", "repeated eigenvalues")
        dv = missing_where(gaps.jumps(p, peak(da)), matmul(v, gaps.into(p)), gaps.repeated)
        return [real(diagonal(p)), dv]

    def pull_factors(self, g: list[Value], a: Value, factors: list[Value], whole: bool) -> Value:
        (gw, gv), (w, v) = g, factors
        if gv is None:
            return matmul(multiply(v, as_row(gw)), adjoint(v))
        turn, gaps = skew(matmul(adjoint(v), gv)), Gaps(w, "eigh", "repeated eigenvalues")
        gaps.check(turn, peak(gv))
        if gw is None:
            return product(v, gaps.into(turn), adjoint(v))
        ga = product(v, where(on_diagonal(v), as_row(gw), gaps.into(turn)), adjoint(v))
        if not anywhere(gaps.ties) or not anywhere(unknown := gaps.unknown(gw, gv, whole)):
            return ga
        return uncertain(
            ga, product(v, where(unknown, noise_like(v), 0), adjoint(v)), gaps.repeated
        )


class SingularValues(Factorization):
    """a = u diag(s) v^H.

    The Hermitian part of p rotates u and v together, divided by s[j] - s[i], and the skew part
    rotates them apart, divided by s[j] + s[i]. The part outside u's span tilts u, divided by s.
    """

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

    def pull_factors(self, g: list[Value], a: Value, factors: list[Value], whole: bool) -> Value:
        if a.shape[-2] >= a.shape[-1]:
            ga, sample, reason = _pull_tall(g, factors, whole)
        else:
            ga, sample, reason = _pull_tall(_transposed(g), _transposed(factors), whole)
            ga, sample = adjoint(ga), None if sample is None else adjoint(sample)
        return ga if sample is None else uncertain(ga, sample, reason)


def _transposed(factors: list[Value]) -> list[Value]:
    """The factors of the adjoint, or their derivatives."""
    u, s, vh = factors
    return [None if vh is None else adjoint(vh), s, None if u is None else adjoint(u)]


def _divisors(s: Value) -> tuple[Gaps, Divisor, Divisor]:
    scale = peak(as_row(s))
    gaps = Gaps(s, "svd", "repeated or zero singular values")
    return gaps, Divisor(add(as_row(s), as_column(s)), scale), Divisor(as_row(s), scale)


def _outside(x: Value, u: Value) -> Value:
    """The part of `x` that is orthogonal to the columns of `u`."""
    if u.shape[-2] == u.shape[-1]:
        return full_like(x, 0)
    return subtract(x, matmul(u, matmul(adjoint(u), x)))


def _pull_tall(g: list[Value], factors: list[Value], whole: bool) -> tuple[Value, Value, str]:
    """The cotangent, and a sample of what is unknown in it, if anything is, with the reason."""
    (gu, gs, gvh), (basis, s, vh) = g, factors
    u = columns(basis, 0, s.shape[-1])
    if gu is None and gvh is None:
        return matmul(multiply(u, as_row(gs)), vh), None, ""
    gv = full_like(vh, 0) if gvh is None else adjoint(gvh)
    scale = peak(gv) if gu is None else add(peak(gv), peak(gu))
    gu = full_like(u, 0) if gu is None else pull_complement(gu, basis, s.shape[-1], "svd")
    gaps, sums, sizes = _divisors(s)
    left, right, outside = skew(matmul(adjoint(u), gu)), skew(matmul(vh, gv)), _outside(gu, u)
    gaps.check(add(left, right), scale)
    refuse_where(sums.loses(subtract(left, right), scale, SLIGHT), gaps.arbitrary)
    refuse_where(sizes.loses(outside, scale, SLIGHT), gaps.arbitrary)
    p = add(gaps.into(add(left, right)), sums.into(subtract(left, right)))
    if gs is not None:
        p = add(p, where(on_diagonal(p), as_row(gs), 0))
    ga = matmul(add(matmul(u, p), sizes.into(outside)), vh)
    if gs is None or not anywhere(logical_or(gaps.ties, sizes.is_zero)):
        return ga, None, ""
    vectors, noise = concat([gu, gv], -2), noise_like(p)
    unknown = gaps.unknown(gs, vectors, whole)
    sample = matmul(u, where(unknown, subtract(noise, skew(noise)), 0))
    if all(cotangent is not None for cotangent in g):  # as in u f(s) v^H, where f(0) = 0
        read = logical_or(stands_out(vectors), stands_out(as_row(gs)))
        lost = logical_and(sizes.is_zero, logical_or(read, whole))
        apart = logical_and(sums.is_zero, lost)
        if dtype_of(p).kind != "c":
            apart = logical_and(apart, logical_not(on_diagonal(p)))
        tilt = where(lost, _outside(noise_like(u), u), 0)
        sample = add(sample, add(matmul(u, where(apart, skew(noise), 0)), tilt))
    if not anywhere(logical_not(equal(sample, 0))):
        return ga, None, ""
    return ga, matmul(sample, vh), gaps.repeated


@NonDifferentiable
def values_alone(xp: Namespace, a: Array, *, routine: str) -> Array:
    """The faster routine that computes no vectors. It has no derivative, which would need them."""
    return getattr(xp.linalg, routine)(a)


eigh, svd = HermitianEigen("eigh"), SingularValues("svd")


def eigvalsh(a: Value) -> Value:
    return (
        eigh.factors(a, lower=True)[0]
        if isinstance(a, Box)
        else values_alone(a, routine="eigvalsh")
    )


def svdvals(a: Value) -> Value:
    if isinstance(a, Box):
        return svd.factors(a, full_matrices=False)[1]
    return values_alone(a, routine="svdvals")
