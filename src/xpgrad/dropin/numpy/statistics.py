"""Weighted averages, covariances and histograms."""

import math
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Axes
from xpgrad.core.dtypes import DTypeLike, ignore_fp_errors
from xpgrad.core.errors import ShapeError
from xpgrad.dropin.numpy.creation import linspace
from xpgrad.dropin.numpy.joining import concatenate
from xpgrad.dropin.numpy.operands import array_of, concrete, inexact, is_known_true, on_device_of
from xpgrad.dropin.numpy.quantiles import spread_weights
from xpgrad.dropin.numpy.reductions import axes_of
from xpgrad.dropin.numpy.registry import implements
from xpgrad.dropin.numpy.selection import diagonal
from xpgrad.dropin.numpy.shapes import atleast_2d
from xpgrad.tensors import indexing
from xpgrad.tensors.functions.creation import full, result_type, zeros
from xpgrad.tensors.functions.elementwise import sqrt
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.functions.selection import searchsorted
from xpgrad.tensors.functions.statistics import diff
from xpgrad.tensors.tensor import Tensor


@implements(np.average)
def average(
    a: ArrayLike, axis: Axes = None, weights: ArrayLike = None, returned: bool = False, *,
    keepdims: bool = False,
) -> Any:  # fmt: skip
    x = array_of(a)
    axes = axes_of(x, axis)
    if weights is None:
        mean = x.mean(axes, keepdims=keepdims)
        total = +full(mean.shape, math.prod(x.shape[i] for i in axes), mean.dtype)
    else:
        weights = spread_weights(weights, x, axis)
        weights = weights.astype(result_type(inexact(x), weights))
        total = weights.sum(axes, keepdims=keepdims)
        if is_known_true((total == 0).any()):
            raise ZeroDivisionError("The weights sum to zero, and cannot be normalized.")
        mean = (x * weights).sum(axes, keepdims=keepdims) / total
    return (mean, total) if returned else mean


@implements(np.cov)
def cov(
    m: ArrayLike, y: ArrayLike = None, rowvar: bool = True, bias: bool = False,
    ddof: int | None = None, fweights: ArrayLike = None, aweights: ArrayLike = None, *,
    dtype: DTypeLike = None,
) -> Tensor:  # fmt: skip
    first, *more = given = [array_of(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        raise ShapeError(f"np.cov takes vectors and matrices, not {[x.shape for x in given]}.")
    dtype = result_type(*given, np.float64) if dtype is None else dtype
    rows = [atleast_2d(first if rowvar else first.T)]
    rows += [x if rowvar or len(x) == 1 else x.T for x in map(atleast_2d, more)]
    x = concatenate(rows).astype(dtype)
    ddof = int(not bias) if ddof is None else ddof
    weights: Any = None
    for factor in (array_of(w).astype(np.float64) for w in (fweights, aweights) if w is not None):
        if factor.shape != x.shape[1:] or is_known_true((factor < 0).any()):
            raise ValueError(f"np.cov needs {x.shape[1]} weights, none of them negative.")
        weights = factor if weights is None else weights * factor
    mean, count = average(x, 1, weights, returned=True, keepdims=True)
    x = (x - mean).astype(dtype)
    if weights is None:
        freedom: Any = max(x.shape[1] - ddof, 0)
    else:
        count = weights.sum()
        lost = 1 if aweights is None else (weights * array_of(aweights)).sum() / count
        freedom = (count - ddof * lost).clip(0)
    with ignore_fp_errors():
        return ((x @ (x if weights is None else x * weights).T.conj()) / freedom).squeeze()


@implements(np.corrcoef)
def corrcoef(
    x: ArrayLike, y: ArrayLike = None, rowvar: bool = True, *, dtype: DTypeLike = None
) -> Tensor:
    covariance = cov(x, y, rowvar, dtype=dtype)
    if not covariance.ndim:
        return covariance / covariance
    deviations = sqrt(diagonal(covariance).real)
    result = covariance / deviations[:, None] / deviations
    if result.dtype.kind == "c":
        return result.real.clip(-1, 1) + 1j * result.imag.clip(-1, 1)
    return result.clip(-1, 1)


def _add_up(bins: ArrayLike, weights: Tensor, length: int) -> Tensor:
    totals = zeros(length, weights.dtype)
    indexing.set_item(totals, bins, weights, add=True)
    return totals


@implements(np.bincount)
def bincount(x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0) -> Tensor:
    bins = array_of(x)
    counts = on_device_of(np.bincount(concrete(x, "np.bincount"), minlength=minlength), bins)
    if weights is None:
        return counts
    weights = array_of(weights)
    if weights.shape != bins.shape or weights.dtype.kind == "c":
        raise ValueError(f"np.bincount needs {bins.size} real weights, not shape {weights.shape}.")
    return _add_up(bins.astype(np.int64), weights.astype(np.float64), len(counts))


def _edges(found: np.ndarray, x: Tensor, bins: ArrayLike, limits: Any) -> Tensor:
    """NumPy's bin edges, made differentiable in the tensors from which they were computed."""
    edges = on_device_of(found, x)
    if not isinstance(bins, str) and np.ndim(bins):
        return array_of(bins).astype(edges.dtype, copy=False)
    if limits is None and not x.size:
        return edges
    low, high = (x.min(), x.max()) if limits is None else limits
    moving = linspace(low, high, len(found))
    return edges + (moving - moving.detach()).astype(edges.dtype)


def _histogram(
    columns: list[Tensor], edges: list[Tensor], weights: Tensor, density: bool | None
) -> Tensor:
    """Count into bins. An extra bin at both ends of each axis collects the outliers."""
    places = []
    for values, bounds in zip(columns, edges, strict=True):
        found = searchsorted(bounds, values, side="right"), values == bounds[-1]
        place, is_on_last_edge = concrete(found, "A histogram")
        places.append(place - is_on_last_edge)
    shape = [len(bounds) + 1 for bounds in edges]
    totals = _add_up(np.ravel_multi_index(places, shape), weights, math.prod(shape))
    totals = +totals.reshape(shape)[(slice(1, -1),) * len(shape)]
    if density:
        totals = totals / totals.sum()
        for axis, bounds in enumerate(edges):
            totals = totals / diff(bounds).astype(float).reshape(-1, *[1] * (len(shape) - axis - 1))
    return totals


@implements(np.histogram_bin_edges)
def histogram_bin_edges(
    a: ArrayLike, bins: ArrayLike = 10, range: Any = None, weights: ArrayLike = None
) -> Tensor:
    x = array_of(a)
    found = np.histogram_bin_edges(*concrete((x, bins, range, weights), "A histogram"))
    return _edges(found, x, bins, range)


@implements(np.histogram)
def histogram(
    a: ArrayLike, bins: ArrayLike = 10, range: Any = None, density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    x = array_of(a)
    edges = histogram_bin_edges(x, bins, range, weights)
    weights = full(x.size, 1) if weights is None else array_of(weights).reshape(-1)
    return _histogram([x.reshape(-1)], [edges], weights, density), edges


@implements(np.histogramdd)
def histogramdd(
    sample: ArrayLike, bins: ArrayLike = 10, range: Any = None, density: bool | None = None,
    weights: ArrayLike = None,
) -> tuple[Tensor, list[Tensor]]:  # fmt: skip
    is_table = getattr(sample, "ndim", None) == 2
    columns = list(array_of(sample).T if is_table else atleast_2d(sample))
    found = np.histogramdd(*concrete((stack(columns, 1), bins, range), "A histogram"))[1]
    each = bins if np.iterable(bins) else [bins] * len(columns)
    limits = [None] * len(columns) if range is None else range
    edges = list(map(_edges, found, columns, each, limits))
    weights = full(len(columns[0]), 1.0) if weights is None else array_of(weights).astype(float)
    return _histogram(columns, edges, weights, density), edges


@implements(np.histogram2d)
def histogram2d(
    x: ArrayLike, y: ArrayLike, bins: ArrayLike = 10, range: Any = None,
    density: bool | None = None, weights: ArrayLike = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    if hasattr(bins, "__len__") and len(bins) > 2:  # the same edges for x and y
        bins = [bins, bins]
    totals, edges = histogramdd([x, y], bins, range, density, weights)
    return totals, *edges
