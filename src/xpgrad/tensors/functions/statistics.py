"""Sums, extremes and other reductions."""

import builtins
import math
from collections.abc import Callable
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Axes, Value
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.core.op import Op
from xpgrad.core.shapes import as_axes, as_axis
from xpgrad.ops import elementary, linear, reductions
from xpgrad.ops.indexing import reshape
from xpgrad.ops.pointwise import add, cast, divide, note_comparison, subtract
from xpgrad.ops.searching import along_axis
from xpgrad.tensors.functions.manipulation import along, broadcast_to, concat
from xpgrad.tensors.memory_order import axis_order, lay_out, like_ufunc
from xpgrad.tensors.tensor import Tensor, apply, as_tensor, convert, wrap

__all__ = [
    "all", "any", "count_nonzero", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum",
    "diff", "logsumexp", "max", "mean", "min", "prod", "std", "sum", "var",
]  # fmt: skip


def _reduce(
    function: Callable[..., Value], x: ArrayLike, axis: Axes, keepdims: bool, dtype: Any = None
) -> Tensor:
    value = convert(x)
    axes = as_axes(axis, value.ndim)
    if dtype is None:
        out = function(value, axes=axes)
    else:
        dtype = dtypes.as_dtype(dtype)
        out = cast(function(cast(value, dtype), axes=axes), dtype)
    if not keepdims:
        out = reshape(out, tuple([n for i, n in enumerate(value.shape) if i not in axes]))
    if getattr(x, "_strides", None) is None or out.ndim < 2:
        return wrap(out)
    kept = [i for i in range(value.ndim) if keepdims or i not in axes]
    return lay_out(wrap(out), [kept.index(i) for i in axis_order(x) if i in kept])


def sum(
    x: ArrayLike, /, axis: Axes = None, *, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The sum over some axes, or over all."""
    return _reduce(linear.total, x, axis, keepdims, dtype)


def prod(
    x: ArrayLike, /, axis: Axes = None, *, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The product over some axes, or over all."""
    return _reduce(reductions.product, x, axis, keepdims, dtype)


def mean(
    x: ArrayLike, /, axis: Axes = None, *, dtype: DTypeLike = None, keepdims: bool = False
) -> Tensor:
    """The mean over some axes, or over all."""
    return _reduce(reductions.mean, x, axis, keepdims, dtype)


def _extreme(op: Op, x: ArrayLike, axis: Axes, keepdims: bool) -> Tensor:
    def checked(value: Value, axes: tuple[int, ...]) -> Value:
        if 0 in (value.shape[i] for i in axes):
            raise ShapeError(f"An empty axis of shape {tuple(value.shape)} has no {op.name}.")
        return op(value, axes=axes)

    return _reduce(checked, x, axis, keepdims)


def max(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The largest element. Ties share the gradient evenly."""
    return _extreme(reductions.largest, x, axis, keepdims)


def min(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element. Ties share the gradient evenly."""
    return _extreme(reductions.smallest, x, axis, keepdims)


def any(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is true."""
    note_comparison(convert(x))
    return _reduce(reductions.any_of, x, axis, keepdims)


def all(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    note_comparison(convert(x))
    return _reduce(reductions.all_of, x, axis, keepdims)


def count_nonzero(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """How many elements are true."""
    return sum(as_tensor(x).astype(dtypes.bool_), axis, keepdims=keepdims)


def var(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False,
    ddof: float = 0,
) -> Tensor:  # fmt: skip
    """sum(|x - mean|^2) / (n - correction). `ddof` is NumPy's name for `correction`."""
    if correction and ddof:
        raise ValueError("Give correction or ddof, not both.")

    def variance(value: Value, axes: tuple[int, ...]) -> Value:
        deviation = subtract(value, reductions.mean(value, axes))
        if dtypes.dtype_of(value).kind == "c":
            parts = wrap(deviation).real._share(), elementary.imag(deviation)
            squares = add(*map(elementary.square, parts))
        else:
            squares = elementary.square(deviation)
        count = math.prod(value.shape[i] for i in axes)
        freedom = builtins.max(count - float(correction or ddof), 0)
        spread = reductions.mean(squares, axes)
        return spread if freedom == count else divide(spread, freedom / count)

    return _reduce(variance, x, axis, keepdims)


def std(
    x: ArrayLike, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False,
    ddof: float = 0,
) -> Tensor:  # fmt: skip
    """The square root of `var`."""
    variance = var(x, axis, correction=correction, keepdims=keepdims, ddof=ddof)
    return apply(elementary.sqrt, variance)


def logsumexp(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow.

    >>> logsumexp([1000.0, -math.inf])
    Tensor(1000.)
    """
    x = as_tensor(x)
    dtype = None if dtypes.is_inexact(x.dtype) else dtypes.float64
    return _reduce(reductions.logsumexp, x, axis, keepdims, dtype)


def _accumulate(
    op: Op, x: ArrayLike, axis: int | None, dtype: DTypeLike, initial: int | None
) -> Tensor:
    value = convert(x)
    if axis is None or value.ndim == 0:
        value = reshape(value, (math.prod(value.shape),))
    axis = as_axis(axis or 0, value.ndim)
    if dtype is None:
        out = along_axis(op, value, axis)
    else:
        dtype = dtypes.as_dtype(dtype)
        out = cast(along_axis(op, cast(value, dtype), axis), dtype)
    if initial is not None:
        out = linear.pad(out, [(1, 0)] + [(0, 0)] * (out.ndim - axis - 1), initial)
    return like_ufunc(wrap(out), x) if out.ndim > 1 else wrap(out)


def _needs_axis(x: ArrayLike, axis: int | None) -> Tensor:
    x = as_tensor(x)
    if axis is None and x.ndim > 1:
        raise ShapeError(f"Say along which axis of shape {x.shape} to accumulate.")
    return x


def cumulative_sum(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike = None,
    include_initial: bool = False,
) -> Tensor:  # fmt: skip
    """Running totals along an axis."""
    initial = 0 if include_initial else None
    return _accumulate(linear.cumulative_sum, _needs_axis(x, axis), axis, dtype, initial)


def cumulative_prod(
    x: ArrayLike, /, *, axis: int | None = None, dtype: DTypeLike = None,
    include_initial: bool = False,
) -> Tensor:  # fmt: skip
    """Running products along an axis."""
    initial = 1 if include_initial else None
    return _accumulate(reductions.cumulative_prod, _needs_axis(x, axis), axis, dtype, initial)


def cumsum(x: ArrayLike, /, axis: int | None = None, *, dtype: DTypeLike = None) -> Tensor:
    """Running totals along an axis, or over all elements."""
    return _accumulate(linear.cumulative_sum, x, axis, dtype, None)


def cumprod(x: ArrayLike, /, axis: int | None = None, *, dtype: DTypeLike = None) -> Tensor:
    """Running products along an axis, or over all elements."""
    return _accumulate(reductions.cumulative_prod, x, axis, dtype, None)


def diff(
    x: ArrayLike, /, n: int = 1, axis: int = -1, prepend: ArrayLike = None, append: ArrayLike = None
) -> Tensor:
    """The n-th differences between neighbours, after joining `prepend` and `append` to the ends."""
    x = as_tensor(x)
    if n < 0:
        raise ValueError(f"The order of a difference cannot be negative, but is {n}.")
    if n and (prepend is not None or append is not None):
        edge = list(x.shape)
        edge[as_axis(axis, x.ndim)] = 1
        parts = (as_tensor(part, x.device) for part in (prepend, x, append) if part is not None)
        x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(n):
        later, earlier = along(x, axis, slice(1, None)), along(x, axis, slice(-1))
        x = later != earlier if x.dtype == dtypes.bool_ else later - earlier
    return x
