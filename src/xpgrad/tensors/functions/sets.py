"""Distinct elements and membership, by sorting. Each NaN is distinct, as the standard asks."""

from typing import NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike
from xpgrad.tensors.functions.creation import full, ones, zeros
from xpgrad.tensors.functions.manipulation import as_tensors, concat
from xpgrad.tensors.functions.selection import argsort, nonzero, searchsorted, sort
from xpgrad.tensors.functions.statistics import diff
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = ["isin", "unique_all", "unique_counts", "unique_inverse", "unique_values"]


class UniqueAllResult(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCountsResult(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverseResult(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: ArrayLike, /) -> UniqueAllResult:
    """The sorted distinct elements, their first indices, the inverse indices, and the counts.

    The gradient of a value goes to its first occurrence.
    """
    x = as_tensor(x)
    line = x.reshape(-1)
    order = argsort(line)
    ordered = line.detach()[order]
    starts_run = ones(x.size, dtypes.bool_, device=x.device)
    starts_run[1:] = ordered[1:] != ordered[:-1]
    (starts,) = nonzero(starts_run)
    inverse = zeros(x.shape, dtypes.int64, device=x.device)
    inverse.reshape(-1)[order] = starts_run.cumsum() - 1
    first = order[starts]
    return UniqueAllResult(line[first], first, inverse, diff(starts, append=x.size))


def unique_counts(x: ArrayLike, /) -> UniqueCountsResult:
    """The distinct elements in order, and how often each occurs."""
    found = unique_all(x)
    return UniqueCountsResult(found.values, found.counts)


def unique_inverse(x: ArrayLike, /) -> UniqueInverseResult:
    """The distinct elements in order, and the indices into them that give `x` back."""
    found = unique_all(x)
    return UniqueInverseResult(found.values, found.inverse_indices)


def unique_values(x: ArrayLike, /) -> Tensor:
    """The distinct elements, in order.

    >>> unique_values([[3, 1], [3, 2]])
    Tensor([1, 2, 3])
    """
    return unique_all(x).values


def isin(x1: ArrayLike, x2: ArrayLike, /, *, invert: bool = False) -> Tensor:
    """For each element of `x1`, whether `x2` has it."""
    needles, table = (x.detach() for x in as_tensors((x1, x2)))
    if not table.size:
        return full(needles.shape, bool(invert), device=needles.device)
    if "c" in (needles.dtype.kind, table.dtype.kind):  # searchsorted takes no complex numbers
        ranks = unique_inverse(concat((needles, table), axis=None)).inverse_indices
        needles, table = ranks[: needles.size].reshape(needles.shape), ranks[needles.size :]
    table = sort(table, axis=None)
    # Promotion would round int64 beside uint64. An integer that this cast wraps is absent anyway.
    both_integers = needles.dtype.kind in "iu" and table.dtype.kind in "iu"
    places = searchsorted(table, needles.astype(table.dtype) if both_integers else needles)
    nearest = table[places.clip(max=table.size - 1)]
    return nearest != needles if invert else nearest == needles
