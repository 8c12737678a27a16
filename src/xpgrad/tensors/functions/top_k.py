"""The k largest or smallest elements along an axis, found without sorting the whole axis."""

import math
import operator
from typing import NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike
from xpgrad.tensors.functions.creation import arange
from xpgrad.tensors.functions.elementwise import isnan, where
from xpgrad.tensors.functions.manipulation import broadcast_to, concat, moveaxis
from xpgrad.tensors.functions.selection import argsort, sort, take_along_axis
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = ["topk"]

NARROWEST_GROUP = 8  # with narrower groups, one sort of the whole axis is as quick


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def topk(x: ArrayLike, /, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The k largest (or smallest) elements along an axis, in order, and their positions.

    Of equal elements the first comes first. NaN counts as the largest, as in PyTorch.

    >>> topk([1.0, 5.0, 3.0, 5.0], 3)
    TopK(values=Tensor([5., 5., 3.]), indices=Tensor([1, 3, 2]))
    """
    x, k = as_tensor(x), operator.index(k)
    rows = moveaxis(x, axis, -1).detach()
    if x.dtype.kind == "c":
        raise TypeError(f"topk needs numbers that have an order, not {x.dtype}.")
    if not 0 <= k <= rows.shape[-1]:
        raise ValueError(f"k must be from 0 to the axis's length {rows.shape[-1]}, not {k}.")
    width = math.isqrt(rows.shape[-1] // k) if k and x.size else 0
    if width < NARROWEST_GROUP:
        places = _first_in_order(rows, k, largest)
    else:
        places = _candidates(rows, k, width, largest)
        places = take_along_axis(places, _first_in_order(take_along_axis(rows, places), k, largest))
    places = moveaxis(places, -1, axis).copy()
    return TopK(take_along_axis(x, places, axis), places)


def _first_in_order(rows: Tensor, k: int, largest: bool) -> Tensor:
    return argsort(rows, descending=largest)[..., :k]


def _candidates(rows: Tensor, k: int, width: int, largest: bool) -> Tensor:
    """Ascending positions that include those of the top k: about sqrt(k * length) for each row.

    A row is cut into groups of `width`. Outside the k groups with the best elements, an element
    has k others ahead of it. So only those groups remain, and the short group at the end.
    """
    *outer, length = rows.shape
    end = length - length % width
    groups = rows[..., :end].reshape(*outer, end // width, width)
    if largest:
        best = groups.max(-1)
    elif dtypes.is_floating(rows.dtype):  # `min` would return a NaN, which ranks last here
        is_nan = isnan(groups)
        best = where(is_nan.all(-1), math.nan, where(is_nan, math.inf, groups).min(-1))
    else:
        best = groups.min(-1)
    starts = sort(_first_in_order(best, k, largest)) * width
    places = (starts[..., None] + arange(width, device=rows.device)).reshape(*outer, k * width)
    rest = broadcast_to(arange(end, length, device=rows.device), (*outer, length - end))
    return concat([places, rest], axis=-1)
