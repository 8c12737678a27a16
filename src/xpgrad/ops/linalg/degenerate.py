"""Derivatives of factorizations whose vectors are not unique, as at repeated eigenvalues.

A complex vector's phase is arbitrary. So is the basis for a repeated value, and for the columns
that only complete a basis. The rules hold these choices fixed. Reverse mode raises if the loss
depends on one. Forward mode gives a NaN tangent to each vector that would jump along its direction.
"""

import math
from collections.abc import Callable
from functools import reduce

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import dtype_of
from xpgrad.core.errors import GradientError
from xpgrad.core.op import Parents
from xpgrad.core.sticky_errors import explain_nan
from xpgrad.ops.checks import UncertainCotangent, anywhere, noise_like, refuse_where
from xpgrad.ops.creation import count_up, full_like
from xpgrad.ops.elementary import absolute, conjugate, square
from xpgrad.ops.indexing import matrix_transpose
from xpgrad.ops.linalg.base import (
    Factorization,
    adjoint,
    as_column,
    as_row,
    columns,
    epsilon,
    exceeds,
    on_diagonal,
    peak,
    skew,
)
from xpgrad.ops.linear import broadcast_to, concat, matmul
from xpgrad.ops.pointwise import (
    add,
    cast,
    divide,
    equal,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    multiply,
    negative,
    not_equal,
    stop_gradient,
    subtract,
    where,
)
from xpgrad.ops.reductions import any_of
from xpgrad.ops.singular import SingularOp, flagged, may_contain

# Powers of the machine epsilon. Relative to their scale, values within CLOSE count as equal, a
# derivative below NOISE counts as zero, and a loss may depend on a choice by up to SLIGHT.
CLOSE, NOISE, SLIGHT = 3 / 4, 1 / 2, 1 / 3

Curvature = Callable[[Value], Value]  # from a shift of the values to that of the cotangents
ARBITRARY = (
    "The result depends on a choice that {name} makes freely, and so has no derivative: {choice}. "
    "Use what is the same for every choice, such as v @ v.conj().T or abs(v)."
)
REPEATED = (
    "{name} met {values}, to within rounding, and this derivative cannot be found through its "
    "vectors there. If the result is a smooth function of the matrix, compute it without them, as "
    "solve, pinv, cholesky and scipy.linalg's expm, sqrtm, logm and polar do. Otherwise move the "
    "matrix off this point, or use float64 if it is float32."
)


class Divisor:
    """A divisor that counts as zero where it is tiny relative to `scale`.

    `into(x)` is x / value, and 0 where the divisor is zero. For L'Hôpital's rule, pass its
    derivative as `rate`: `into(x)` is then x / rate where the divisor is zero, and 0 elsewhere.
    """

    def __init__(self, value: Value, scale: Value, rate: Value = None) -> None:
        self.is_zero = less_equal(absolute(value), multiply(scale, epsilon(value) ** CLOSE))
        if rate is not None:
            self.is_zero, value = logical_or(logical_not(self.is_zero), equal(rate, 0)), rate
        self.value = where(self.is_zero, 1, value)

    def into(self, x: Value) -> Value:
        """x / value, and 0 where that is zero."""
        return where(self.is_zero, 0, divide(x, self.value))

    def loses(self, x: Value, scale: Value, power: float = NOISE) -> Value:
        """Where the divisor is zero but `x` is not, so that `into` drops a real term."""
        return logical_and(self.is_zero, exceeds(x, scale, epsilon(x) ** power))


class Gaps(Divisor):
    """values[j] - values[i] at [i, j]: the divisor for rotating vector j towards vector i."""

    def __init__(self, values: Value, name: str, noun: str, shift: Value = None) -> None:
        rate = None if shift is None else subtract(as_row(shift), as_column(shift))
        super().__init__(subtract(as_row(values), as_column(values)), peak(as_row(values)), rate)
        self.ties = logical_and(self.is_zero, logical_not(on_diagonal(self.is_zero)))
        self.repeated = REPEATED.format(name=name, values=noun)
        choice = f"the phase of a complex vector, or the basis for {noun}"
        self.arbitrary = ARBITRARY.format(name=name, choice=choice)

    def jumps(self, change: Value, scale: Value) -> Value:
        """A mask of the vectors that would jump, given the matrix's tangent in their basis."""
        mixed = logical_and(self.ties, self.loses(change, scale))
        return in_column(logical_or(mixed, matrix_transpose(mixed)))

    def check(self, turn: Value, scale: Value) -> None:
        """Raise if the loss changes when the vectors rotate in a way that is arbitrary."""
        refuse_where(self.loses(turn, scale, SLIGHT), self.arbitrary)


class SpectralOp(SingularOp, Factorization):
    """A factorization into values and vectors: `eigh`, `eig` or `svd`.

    At a repeated value, the rule for a loss such as v f(w) v^H meets 0 / 0, and takes it as 0.
    `lost_term` gives the limit.
    """

    values_at, noun = 0, "repeated eigenvalues"  # the values' position among the factors

    def pull_vectors(self, g: list[Value], a: Value, factors: list[Value], shift: Value) -> Value:
        """`pull_factors` for the vectors alone, with each `Divisor` at its rate along `shift`."""
        raise NotImplementedError

    def gaps(self, values: Value, shift: Value = None) -> Gaps:
        return Gaps(values, self.name, self.noun, shift)

    def ties(self, saved: list[Value]) -> Value:
        """A row that marks the values at which a rule divides by zero."""
        return in_column(self.gaps(stop_gradient(saved[1 + self.values_at])).ties)

    def may_be_singular(self, values: list[Value], traced: Parents) -> bool:
        return may_contain(self.ties(values), True)

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return flagged(values)

    def lost_term(
        self, saved: list[Value], live: list[Value], curvature: Curvature | None
    ) -> Value:
        """What the matrix's cotangent lacks, or None. `live` is nonzero for what the loss uses.

        If two ways to pull the values apart give one limit, that is the term. Otherwise the loss is
        not smooth here, which is harmless only if no input can mix the vectors of equal values.
        """
        a, factors, at = saved[0], saved[1:], self.values_at
        if live[at] is None or not anywhere(
            logical_and(self.ties(saved), not_equal(as_row(live[at]), 0))
        ):
            return None

        def pulled(g: list[Value], shift: Value) -> Value:
            g = [None if x is None or i == at else conjugate(x) for i, x in enumerate(g)]
            is_used = any(x is not None for x in g)
            return (
                conjugate(self.pull_vectors(g, a, factors, shift)) if is_used else full_like(a, 0)
            )

        steps = add(count_up(length=factors[at].shape[-1], device=device_of(a)), 1)
        shifts = [
            broadcast_to(cast(x, dtype_of(factors[at])), factors[at].shape)
            for x in (steps, square(steps))
        ]
        noise = [
            x if x is None else where(equal(x, 0), 0, noise_like(x, i)) for i, x in enumerate(live)
        ]
        if not anywhere(not_equal(sample := pulled(noise, shifts[0]), 0)):
            return None
        if curvature is not None and None not in (changes := list(map(curvature, shifts))):
            term, check = map(pulled, changes, shifts)
            scale = reduce(
                add, [peak(x) for x in changes[0] if x is not None and x.ndim == a.ndim], peak(term)
            )
            gap = subtract(absolute(subtract(term, check)), multiply(scale, epsilon(a) ** SLIGHT))
            if not anywhere(logical_not(less_equal(gap, 0))):
                return term
        return uncertain(full_like(a, 0), sample, self.gaps(factors[at]).repeated)


def in_column(mask: Value) -> Value:
    return any_of(mask, axes=(mask.ndim - 2,))


def missing_where(mask: Value, tangent: Value, reason: str) -> Value:
    """Make a nonexistent tangent NaN. If that reaches the result, `jvp` raises with `reason`."""
    if not anywhere(mask):
        return tangent
    explain_nan(GradientError(reason))
    return where(mask, math.nan, tangent)


def uncertain(ga: Value, sample: Value, reason: str) -> UncertainCotangent:
    return UncertainCotangent(ga, sample, noise_like(ga), epsilon(ga) ** NOISE, reason)


def with_complement(tangent: Value, basis: Value) -> Value:
    """Extend the tangent of a basis's first columns to the rest, which stay orthogonal to them."""
    k = tangent.shape[-1]
    if k == basis.shape[-1]:
        return tangent
    rest = matmul(columns(basis, 0, k), matmul(adjoint(tangent), columns(basis, k)))
    return concat([tangent, negative(rest)], -1)


def pull_complement(g: Value, basis: Value, k: int, name: str | None) -> Value:
    """The adjoint of `with_complement`. Given the op's name, it checks that the loss allows it."""
    if k == basis.shape[-1]:
        return g
    rest, g_rest = columns(basis, k), columns(g, k)
    if name and anywhere(not_equal(g_rest, 0)):  # otherwise skip a large matrix product
        choice = f"the vectors after the first {k}, which only complete the basis"
        turns = exceeds(skew(matmul(adjoint(rest), g_rest)), peak(g), epsilon(g) ** SLIGHT)
        refuse_where(turns, ARBITRARY.format(name=name, choice=choice))
    return subtract(columns(g, 0, k), matmul(rest, matmul(adjoint(g_rest), columns(basis, 0, k))))
