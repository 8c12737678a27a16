"""The methods of ufuncs. Each takes the ufunc, and the function that stands in for it."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.dtypes import DType, is_inexact
from xpgrad.core.shapes import as_axis
from xpgrad.dropin import reductions
from xpgrad.dropin.operands import (
    array_of,
    concrete,
    deliver,
    for_plain_array,
    mask_of,
    operand,
)
from xpgrad.dropin.ufuncs import call
from xpgrad.tensors import elementwise, indexing
from xpgrad.tensors.creation import asarray, full, zeros
from xpgrad.tensors.manipulation import broadcast_to, concat, moveaxis, stack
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
    """Whether elements can be combined in any grouping, and so many at a time."""
    return ufunc in REDUCTIONS or ufunc.identity is not None


def _result_dtype(ufunc: np.ufunc, x: Tensor, axis: Any, dtype: Any) -> DType:
    """A trial on one element, which also raises NumPy's errors for the axes and the dtype."""
    trial = np.ones((1,) * x.ndim, x.dtype)
    return np.asarray(ufunc.reduce(trial, axis, dtype)).dtype


def reduce(
    ufunc: np.ufunc,
    function: Function,
    /,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Any:
    x = array_of(array)
    x = x.astype(_result_dtype(ufunc, x, axis, dtype), copy=False)
    if ufunc in REDUCTIONS:
        result = REDUCTIONS[ufunc](x, axis, keepdims=keepdims, initial=initial, where=where)
        return deliver(result.astype(x.dtype, copy=False), out, "unsafe")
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
    return deliver(reductions.kept(result, x, axes) if keepdims else result, out, "unsafe")


def accumulate(
    ufunc: np.ufunc,
    function: Function,
    /,
    array: Any,
    axis: int = 0,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    x = array_of(array)
    axis = as_axis(axis or 0, x.ndim)
    x = moveaxis(x.astype(_result_dtype(ufunc, x, axis, dtype), copy=False), axis, 0)
    if ufunc in (np.add, np.multiply):
        x = x.cumsum(0, dtype=x.dtype) if ufunc is np.add else x.cumprod(0, dtype=x.dtype)
    elif _is_associative(ufunc):
        reach = 1  # each pass doubles the number of elements that a result has seen
        while reach < len(x):
            x, reach = concat([x[:reach], function(x[:-reach], x[reach:])]), 2 * reach
    elif len(x):
        x = stack(list(itertools.accumulate(x, function)))
    return deliver(moveaxis(x, 0, axis), out, "unsafe")


def reduceat(
    ufunc: np.ufunc,
    function: Function,
    /,
    array: Any,
    indices: Any,
    axis: int = 0,
    dtype: Any = None,
    out: Any = None,
) -> Any:
    x = array_of(array)
    axis = as_axis(axis, x.ndim)
    x = moveaxis(x.astype(_result_dtype(ufunc, x, axis, dtype), copy=False), axis, 0)
    indices = concrete(indices, "reduceat")
    lengths = np.add.reduceat(np.broadcast_to(1, len(x)), indices)
    starts = np.asarray(indices, np.int64)
    if ufunc is np.add and is_inexact(x.dtype):
        segments = np.repeat(np.arange(len(starts)), lengths)
        sources = np.arange(len(segments)) + (starts - (lengths.cumsum() - lengths))[segments]
        result = zeros((len(starts), *x.shape[1:]), x.dtype)
        indexing.set_item(result, segments, x[sources], add=True)
    else:
        parts = [
            reduce(ufunc, function, x[i : i + n], 0, x.dtype) if n > 1 else x[i]
            for i, n in zip(starts, lengths, strict=True)
        ]
        result = stack(parts) if parts else x[:0]
    return deliver(moveaxis(result, 0, axis), out, "unsafe")


def outer(ufunc: np.ufunc, function: Function, a: Any, b: Any, /, **options: Any) -> Any:
    if ufunc.nin != 2 or ufunc.signature is not None:
        raise ValueError(f"outer needs an elementwise ufunc of two arrays, not {ufunc.__name__}.")
    a, b = array_of(a), array_of(b)
    return call(ufunc, function, a.reshape(a.shape + (1,) * b.ndim), b, **options)


def at(ufunc: np.ufunc, function: Function, a: Any, indices: Any, /, *others: Any) -> None:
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
    places = np.arange(a.size).reshape(a.shape)[concrete(indices, f"{ufunc.__name__}.at")]
    lines = [broadcast_to(x, places.shape).flatten() for x in others]
    # Round k applies, to all places at once, the k-th update that names each.
    order = np.argsort(places, axis=None, kind="stable")
    ordered = places.ravel()[order]
    rounds = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    by_round = order[np.argsort(rounds, kind="stable")]
    for chosen in np.split(by_round, np.bincount(rounds).cumsum())[:-1]:
        key = np.unravel_index(places.ravel()[chosen], a.shape) if a.ndim else None
        a[key] = asarray(function(a[key], *(line[chosen] for line in lines)), a.dtype)


METHODS: dict[str, Function] = {
    "__call__": call,
    "accumulate": accumulate,
    "at": at,
    "outer": outer,
    "reduce": reduce,
    "reduceat": reduceat,
}
