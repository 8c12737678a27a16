"""Medians and quantiles, which interpolate between two neighbours in the sorted data."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Axes
from xpgrad.core.dtypes import ignore_fp_errors, is_inexact
from xpgrad.core.errors import ShapeError
from xpgrad.dropin.numpy.operands import (
    array_of,
    concrete,
    constant,
    inexact,
    into_out,
    on_device_of,
)
from xpgrad.dropin.numpy.reductions import axes_of, kept
from xpgrad.dropin.numpy.registry import implements
from xpgrad.tensors.functions.creation import full, result_type
from xpgrad.tensors.functions.elementwise import floor, isnan, minimum, where
from xpgrad.tensors.functions.manipulation import broadcast_to, moveaxis
from xpgrad.tensors.functions.selection import argsort, take_along_axis
from xpgrad.tensors.tensor import Tensor


def _as_rows(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Move the reduced axes of `x` to the end, and merge them into one."""
    moved = moveaxis(x, axes, range(-len(axes), 0))
    rest = moved.shape[: x.ndim - len(axes)]
    return moved.reshape(*rest, math.prod(x.shape[axis] for axis in axes))


def _places(q: ArrayLike, counts: Tensor, method: str) -> Tensor:
    """The fractional index of each quantile among `counts` sorted values, on a new last axis."""
    if method == "linear":
        return (counts - 1) * array_of(q).astype(np.float64).reshape(-1)
    # NumPy's quantile of the data 0, 1, 2, ... equals the index that this method picks.
    levels = np.ravel(constant(q, f'np.quantile with method="{method}"'))
    sizes, which = np.unique(concrete(counts[..., 0], "np.nanquantile"), return_inverse=True)
    places = [np.quantile(np.arange(n, dtype=float), levels, method=method) for n in sizes]  # type: ignore[call-overload]
    return on_device_of(np.reshape(places, (len(sizes), len(levels)))[which], counts)


def _weighted_places(q: ArrayLike, weights: Tensor, order: Tensor, missing: Tensor) -> Tensor:
    ordered = concrete(take_along_axis(where(missing, 0, weights), order), "np.quantile")
    ranks = np.broadcast_to(np.arange(ordered.shape[-1], dtype=float), ordered.shape)
    levels = np.ravel(concrete(q, "np.quantile"))
    found = np.quantile(ranks, levels, -1, method="inverted_cdf", weights=ordered)
    return on_device_of(np.moveaxis(found, 0, -1), order)


def _quantiles(
    x: Tensor, q: ArrayLike, axes: tuple[int, ...], method: str, weights: ArrayLike, skips_nan: bool
) -> Tensor:
    rows = _as_rows(x, axes)
    shape = (*np.shape(q), *rows.shape[:-1])
    if not rows.shape[-1]:
        return full(shape, math.nan, inexact(x).dtype)
    order, missing = argsort(rows), isnan(rows)  # NaN sorts last
    counts = (~missing).sum(-1, keepdims=True)
    is_nan = counts == 0 if skips_nan else counts < rows.shape[-1]
    counts = (
        counts.clip(1) if skips_nan else on_device_of([rows.shape[-1]], x).reshape((1,) * rows.ndim)
    )
    if weights is None:
        places = _places(q, counts, method)
    else:
        places = _weighted_places(q, _as_rows(weights, axes), order, missing & skips_nan)
    below = floor(places).astype(np.int64)
    if isinstance(q, Tensor) and method == "linear":  # at q = 1, differentiate from the left
        below = minimum(below, counts - 2).clip(0)
    low, high = (
        take_along_axis(rows, take_along_axis(order, rank))
        for rank in (below, minimum(below + 1, counts - 1))
    )
    if method not in ("lower", "higher", "nearest", "inverted_cdf", "closest_observation"):
        low, high = inexact(low), inexact(high)
        share = (places - below).astype(result_type(low, q))
        with ignore_fp_errors():  # inf - inf gives NaN, which is replaced by an end point
            between = where(
                share < 0.5, low + (high - low) * share, high - (high - low) * (1 - share)
            )
        low = where(isnan(between), low * (1 - share) + where(share == 0, 0, high) * share, between)
    result = where(is_nan, math.nan, low) if is_inexact(x.dtype) else low
    return moveaxis(result, -1, 0).reshape(shape)


def spread_weights(weights: ArrayLike, x: Tensor, axis: Axes) -> Tensor:
    """Broadcast weights to the shape of `x`. They may be given only for the axes in `axis`."""
    weights = array_of(weights)
    if weights.shape == x.shape:
        return weights
    axes = axes_of(x, axis)
    if weights.shape != tuple(x.shape[i] for i in axes):
        raise ShapeError(f"Weights of shape {weights.shape} do not fit axis {axis} of {x.shape}.")
    padded = weights.reshape(weights.shape + (1,) * (x.ndim - len(axes)))
    return broadcast_to(moveaxis(padded, range(len(axes)), axes), x.shape)


def _quantile(whole: int, skips_nan: bool) -> Callable[..., Any]:
    def quantile(
        a: ArrayLike, q: ArrayLike, axis: Axes = None, out: Any = None,
        overwrite_input: bool = False, method: str = "linear", keepdims: bool = False, *,
        weights: ArrayLike = None,
    ) -> Any:  # fmt: skip
        x = array_of(a)
        if x.dtype.kind == "c":
            raise TypeError("Quantiles need real numbers.")
        if weights is not None and method != "inverted_cdf":
            raise ValueError(f'Only method="inverted_cdf" takes weights, not {method!r}.')
        q = q if type(q) in (int, float) or isinstance(q, np.ndarray) else array_of(q)
        if whole == 1 and method == "linear" and result_type(q).kind in "biu":
            method = "lower"  # gives the same values here, and keeps an integer dtype as NumPy does
        q = q / whole
        levels = np.asarray(concrete(q, "np.quantile"))
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must lie between 0 and {whole}.")
        weights = None if weights is None else spread_weights(weights, x, axis)
        axes = axes_of(x, axis)
        result = _quantiles(x, q, axes, method, weights, skips_nan)
        return into_out(kept(result, x, axes) if keepdims else result, out)

    return quantile


implements(np.quantile)(_quantile(1, False))
implements(np.percentile)(_quantile(100, False))
implements(np.nanquantile)(_quantile(1, True))
implements(np.nanpercentile)(_quantile(100, True))


def _median(skips_nan: bool) -> Callable[..., Any]:
    def median(
        a: ArrayLike, axis: Axes = None, out: Any = None, overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Any:  # fmt: skip
        x = array_of(a)
        axes = axes_of(x, axis)
        if skips_nan or not x.size:
            result = _quantiles(x, 0.5, axes, "linear", None, skips_nan)
        else:
            rows = _as_rows(x, axes)
            middle = argsort(rows)[..., (rows.shape[-1] - 1) // 2 : rows.shape[-1] // 2 + 1]
            result = where(isnan(rows).any(-1), math.nan, take_along_axis(rows, middle).mean(-1))
        return into_out(kept(result, x, axes) if keepdims else result, out, "unsafe")

    return median


median = implements(np.median)(_median(False))
implements(np.nanmedian)(_median(True))
