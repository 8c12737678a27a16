"""Derivatives of factorizations whose vectors are not unique, as at repeated eigenvalues.

A complex vector's phase is arbitrary. So is the basis for a repeated value, and for the columns
that only complete a basis. The rules hold these choices fixed. Reverse mode raises if the loss
depends on one. Forward mode gives a NaN tangent to each vector that would jump along its direction.
"""

import math

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import dtype_of, float64
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import explain_nan
from xpgrad.ops.checks import UncertainCotangent, anywhere, refuse_where
from xpgrad.ops.creation import count_up
from xpgrad.ops.elementary import absolute, sin, square
from xpgrad.ops.indexing import matrix_transpose, reshape
from xpgrad.ops.linalg.base import (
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
from xpgrad.ops.linear import concat, matmul
from xpgrad.ops.pointwise import (
    add,
    cast,
    divide,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    multiply,
    negative,
    not_equal,
    subtract,
    where,
)
from xpgrad.ops.reductions import all_of, any_of

# Powers of the machine epsilon. Relative to their scale, values within CLOSE count as equal, a
# derivative below NOISE counts as zero, and a loss may depend on a choice by up to SLIGHT.
CLOSE, NOISE, SLIGHT = 3 / 4, 1 / 2, 1 / 3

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
    """A divisor that counts as zero where it is tiny relative to `scale`."""

    def __init__(self, value: Value, scale: Value) -> None:
        self.is_zero = less_equal(absolute(value), multiply(scale, epsilon(value) ** CLOSE))
        self.value = where(self.is_zero, 1, value)

    def into(self, x: Value) -> Value:
        """x / value, and 0 where that is zero."""
        return where(self.is_zero, 0, divide(x, self.value))

    def loses(self, x: Value, scale: Value, power: float = NOISE) -> Value:
        """Where the divisor is zero but `x` is not, so that `into` drops a real term."""
        return logical_and(self.is_zero, exceeds(x, scale, epsilon(x) ** power))


class Gaps(Divisor):
    """values[j] - values[i] at [i, j]: the divisor for rotating vector j towards vector i."""

    def __init__(self, values: Value, name: str, noun: str) -> None:
        super().__init__(subtract(as_row(values), as_column(values)), peak(as_row(values)))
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

    def unknown(self, g_values: Value, g_vectors: Value, whole: bool) -> Value:
        """The ties at which a loss of both values and vectors, such as v f(w) v^H, gives 0 / 0.

        That is wherever it reads the pair. As f(w) = 0 would hide that, vectors that were used
        `whole` all count as read.
        """
        if whole:
            return self.ties
        uneven = subtract(as_row(g_values), as_column(g_values))
        read = logical_or(stands_out(g_vectors), matrix_transpose(stands_out(g_vectors)))
        read = logical_or(read, exceeds(uneven, peak(as_row(g_values)), epsilon(uneven) ** NOISE))
        all_equal = all_of(self.is_zero, axes=(read.ndim - 2, read.ndim - 1))
        return logical_and(self.ties, logical_or(read, all_equal))


def in_column(mask: Value) -> Value:
    return any_of(mask, axes=(mask.ndim - 2,))


def stands_out(x: Value) -> Value:
    """A row that tells which columns hold more than rounding error."""
    return exceeds(peak(x, (-2,)), peak(x), epsilon(x) ** NOISE)


def missing_where(mask: Value, tangent: Value, reason: str) -> Value:
    """Make a nonexistent tangent NaN. If that reaches the result, `jvp` raises with `reason`."""
    if not anywhere(mask):
        return tangent
    explain_nan(GradientError(reason))
    return where(mask, math.nan, tangent)


def noise_like(x: Value) -> Value:
    """Pseudo-random numbers of x's shape and dtype, which do not advance the user's generator."""
    places = cast(count_up(length=math.prod(x.shape), device=device_of(x)), float64)
    real, imaginary = (reshape(sin(square(add(places, start))), x.shape) for start in (1.3, 2.9))
    return cast(add(real, multiply(imaginary, 1j)), dtype_of(x))


def uncertain(ga: Value, sample: Value, reason: str) -> UncertainCotangent:
    return UncertainCotangent(ga, sample, noise_like(ga), epsilon(ga) ** NOISE, reason)


def with_complement(tangent: Value, basis: Value) -> Value:
    """Extend the tangent of a basis's first columns to the rest, which stay orthogonal to them."""
    k = tangent.shape[-1]
    if k == basis.shape[-1]:
        return tangent
    rest = matmul(columns(basis, 0, k), matmul(adjoint(tangent), columns(basis, k)))
    return concat([tangent, negative(rest)], -1)


def pull_complement(g: Value, basis: Value, k: int, name: str) -> Value:
    """The adjoint of `with_complement`."""
    if k == basis.shape[-1]:
        return g
    rest, g_rest = columns(basis, k), columns(g, k)
    if anywhere(not_equal(g_rest, 0)):  # otherwise skip a large matrix product
        choice = f"the vectors after the first {k}, which only complete the basis"
        turns = exceeds(skew(matmul(adjoint(rest), g_rest)), peak(g), epsilon(g) ** SLIGHT)
        refuse_where(turns, ARBITRARY.format(name=name, choice=choice))
    return subtract(columns(g, 0, k), matmul(rest, matmul(adjoint(g_rest), columns(basis, 0, k))))
