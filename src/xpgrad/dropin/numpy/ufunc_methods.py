"""`reduce`, `accumulate`, `reduceat`, `outer` and `at`, given a ufunc and its implementation."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Axes
from xpgrad.core.dtypes import DType, DTypeLike, is_inexact
from xpgrad.core.shapes import as_axis
from xpgrad.dropin.numpy import reductions
from xpgrad.dropin.numpy.operands import (
    array_of,
    concrete,
    for_plain_array,
    into_out,
    mask_of,
    operand,
)
from xpgrad.dropin.numpy.ufuncs import call
from xpgrad.tensors import indexing
from xpgrad.tensors.functions import elementwise
from xpgrad.tensors.functions.creation import asarray, full, result_type
from xpgrad.tensors.functions.manipulation import broadcast_to, concat, moveaxis, stack
from xpgrad.tensors.tensor import Tensor

Function = Callable[..., Any]

REDUCTIONS: dict[np.ufunc, Function] = {
    np.add: reductions.sum,
    np.multiply: reductions.prod,
    np.maximum: reductions.max,
    np.minimum: reductions.min,
    np.fmax: reductions.nanmax,
    np.fmin: reductions.nanmin,
}


def _is_associative(ufunc: np.ufunc) -> bool:
    """Whether the ufunc is associative, so that many pairs can be combined at once."""
    return ufunc in REDUCTIONS or ufunc.identity is not None


def _result_dtype(ufunc: np.ufunc, x: Tensor, axis: Axes, dtype: DTypeLike) -> DType:
    """Run NumPy on one element, to learn the dtype and to validate the axes."""
    trial = np.ones((1,) * x.ndim, x.dtype)
    return np.asarray(ufunc.reduce(trial, axis, dtype)).dtype


def reduce(
    ufunc: np.ufunc, function: Function, /, array: ArrayLike, axis: Axes = 0,
    dtype: DTypeLike = None, out: Any = None, keepdims: bool = False, initial: ArrayLike = None,
    where: ArrayLike = True,
) -> Any:  # fmt: skip
    x = array_of(array)
    x = x.astype(_result_dtype(ufunc, x, axis, dtype), copy=False)
    if ufunc in REDUCTIONS:
        result = REDUCTIONS[ufunc](x, axis, keepdims=keepdims, initial=initial, where=where)
        return into_out(result.astype(x.dtype, copy=False), out, "unsafe")
    axes = reductions.axes_of(x, axis)
    rest = tuple(length for i, length in enumerate(x.shape) if i not in axes)

    def as_rows(whole: Tensor) -> Tensor:
        rows = moveaxis(whole, axes, range(len(axes)))
        return rows.reshape(math.prod(x.shape[i] for i in axes), *rest)

    neutral = None if ufunc.identity is None else np.asarray(ufunc.identity).astype(x.dtype).item()
    initial = neutral if initial is None else initial
    rows, masks = as_rows(x), as_rows(broadcast_to(mask_of(where), x.shape))
    if initial is not None:
        rows = concat([full((1, *rest), initial, x.dtype), rows])
    elif where is not True or not len(rows):
        raise ValueError(f"{ufunc.__name__} has no identity, so this reduction needs initial=.")
    if _is_associative(ufunc):
        if where is not True:
            rows = concat([rows[:1], elementwise.where(masks, rows[1:], neutral)])
        while (half := len(rows) // 2) > 0:
            rows = concat([function(rows[:half], rows[half : 2 * half]), rows[2 * half :]])
        result = rows[0]
    else:
        result = rows[0]
        for i in range(1, len(rows)):
            step = function(result, rows[i])
            result = step if where is True else elementwise.where(masks[i - 1], step, result)
    return into_out(reductions.kept(result, x, axes) if keepdims else result, out, "unsafe")


def _scan(function: Function, x: Tensor) -> Tensor:
    """A parallel prefix scan: scan the sums of pairs, then fill in the elements between them."""
    result = x.copy()
    if len(x) > 1:
        result[1::2] = odd = _scan(function, function(x[:-1:2], x[1::2]))
        result[2::2] = function(odd[: (len(x) - 1) // 2], x[2::2])
    return result


def accumulate(
    ufunc: np.ufunc, function: Function, /, array: ArrayLike, axis: int = 0,
    dtype: DTypeLike = None, out: Any = None,
) -> Any:  # fmt: skip
    x = array_of(array)
    axis = as_axis(axis or 0, x.ndim)
    x = moveaxis(x.astype(_result_dtype(ufunc, x, axis, dtype), copy=False), axis, 0)
    if ufunc in (np.add, np.multiply):
        x = x.cumsum(0, dtype=x.dtype) if ufunc is np.add else x.cumprod(0, dtype=x.dtype)
    elif _is_associative(ufunc):
        x = _scan(function, x)
    elif len(x):
        x = stack(list(itertools.accumulate(x, function)))
    return into_out(moveaxis(x, 0, axis), out, "unsafe")


def _ranks(groups: np.ndarray) -> np.ndarray:
    """For each of the sorted labels, the number of equal labels before it: 0, 1, 2, 0, 1, ..."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def _reduce_groups(function: Function, x: Tensor, groups: np.ndarray) -> Tensor:
    """Reduce each run of equal labels to one row, by repeatedly combining neighbouring pairs."""
    while (is_second := _ranks(groups) % 2 == 1).any():
        seconds = np.flatnonzero(is_second)
        x = x.copy()
        x[seconds - 1] = function(x[seconds - 1], x[seconds])
        x, groups = x[~is_second], groups[~is_second]
    return x


def reduceat(
    ufunc: np.ufunc, function: Function, /, array: ArrayLike, indices: ArrayLike, axis: int = 0,
    dtype: DTypeLike = None, out: Any = None,
) -> Any:  # fmt: skip
    x = array_of(array)
    axis = as_axis(axis, x.ndim)
    x = moveaxis(x.astype(_result_dtype(ufunc, x, axis, dtype), copy=False), axis, 0)
    indices = concrete(indices, "reduceat")
    lengths = np.add.reduceat(np.broadcast_to(1, len(x)), indices)
    starts = np.asarray(indices, np.int64)
    if _is_associative(ufunc):
        segments = np.repeat(np.arange(len(starts)), lengths)
        sources = np.arange(len(segments)) + (starts - (lengths.cumsum() - lengths))[segments]
        result = _reduce_groups(function, x[sources], segments)
    else:
        parts = [
            reduce(ufunc, function, x[i : i + n], 0, x.dtype) if n > 1 else x[i]
            for i, n in zip(starts, lengths, strict=True)
        ]
        result = stack(parts) if parts else x[:0]
    return into_out(moveaxis(result, 0, axis), out, "unsafe")


def outer(
    ufunc: np.ufunc, function: Function, a: ArrayLike, b: ArrayLike, /, **options: Any
) -> Any:
    if ufunc.nin != 2 or ufunc.signature is not None:
        raise ValueError(f"outer needs an elementwise ufunc of two arrays, not {ufunc.__name__}.")
    a, b = array_of(a), array_of(b)
    return call(ufunc, function, a.reshape(a.shape + (1,) * b.ndim), b, **options)


def at(
    ufunc: np.ufunc, function: Function, a: ArrayLike, indices: ArrayLike, /, *others: Any
) -> None:
    """Update `a[indices]` in place, once for each time that an index occurs."""
    if len(others) != ufunc.nin - 1:
        raise ValueError(f"{ufunc.__name__}.at takes {ufunc.nin - 1} operands after the indices.")
    if not isinstance(a, Tensor):
        ufunc.at(a, *for_plain_array(a, (indices, *others)))
        return
    others = tuple(map(operand, others))
    if ufunc in (np.add, np.subtract) and is_inexact(a.dtype):
        update = others[0] if ufunc is np.add else elementwise.negative(others[0] * 1.0)
        indexing.set_item(a, indices, update, add=True)
        return
    is_exact = ufunc in REDUCTIONS or is_inexact(a.dtype)  # no step is rounded to an integer
    joins_updates = _is_associative(ufunc) and is_exact and result_type(a, *others) == a.dtype
    places = np.arange(a.size).reshape(a.shape)[concrete(indices, f"{ufunc.__name__}.at")]
    order = np.argsort(places, axis=None, kind="stable")
    lines = [broadcast_to(x, places.shape).reshape(-1)[order] for x in others]
    places = places.ravel()[order]
    if joins_updates:
        lines, places = (
            [_reduce_groups(function, lines[0].astype(a.dtype), places)],
            np.unique(places),
        )
    ranks = _ranks(places)  # round k applies the k-th update of every index at once
    for chosen in np.split(np.argsort(ranks, kind="stable"), np.bincount(ranks).cumsum())[:-1]:
        key = np.unravel_index(places[chosen], a.shape) if a.ndim else None
        a[key] = asarray(function(a[key], *(line[chosen] for line in lines)), a.dtype)


METHODS: dict[str, Function] = {
    "__call__": call,
    "accumulate": accumulate,
    "at": at,
    "outer": outer,
    "reduce": reduce,
    "reduceat": reduceat,
}
