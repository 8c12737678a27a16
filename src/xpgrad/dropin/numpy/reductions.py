"""Sums, extremes, means and variances, with `where=`, `initial=` and the np.nan* variants."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Axes
from xpgrad.core.dtypes import DTypeLike, ignore_fp_errors, is_half, is_inexact
from xpgrad.core.shapes import as_axes, as_shape
from xpgrad.dropin.numpy.operands import array_of, inexact, into_out, mask_of
from xpgrad.dropin.numpy.registry import implements
from xpgrad.tensors.functions import elementwise, selection, statistics
from xpgrad.tensors.functions.creation import asarray, full
from xpgrad.tensors.functions.elementwise import isnan
from xpgrad.tensors.functions.manipulation import broadcast_to
from xpgrad.tensors.tensor import Tensor

Function = Callable[..., Any]


def axes_of(x: Tensor, axis: Axes) -> tuple[int, ...]:
    """Normalize `axis` to a tuple. Like NumPy, this accepts axis 0 or -1 for a scalar."""
    if not x.ndim and axis is not None and as_shape(axis) in ((0,), (-1,)):
        return ()
    return as_axes(axis, x.ndim)


def kept(result: Tensor, x: Tensor, axes: tuple[int, ...]) -> Tensor:
    """Restore the reduced axes of `x` with length 1, as `keepdims` does. Leading axes are kept."""
    front = result.shape[: result.ndim - (x.ndim - len(axes))]
    return result.reshape((*front, *(1 if i in axes else n for i, n in enumerate(x.shape))))


def _filled(x: Tensor, where: ArrayLike, fill: Any) -> Tensor:
    if where is True:
        return x
    return elementwise.where(broadcast_to(mask_of(where), x.shape), x, fill)


def _present(x: Tensor, where: ArrayLike) -> Any:
    """The mask of elements to reduce: those that `where` selects and that are not NaN."""
    if not is_inexact(x.dtype):
        return where
    return ~isnan(x) if where is True else ~isnan(x) & mask_of(where)


def _count(x: Tensor, axes: tuple[int, ...], where: ArrayLike, keepdims: bool) -> Tensor:
    return statistics.sum(broadcast_to(mask_of(where), x.shape), axes, keepdims=keepdims)


def _total(of: Function, combine: Function, neutral: bool, skips_nan: bool) -> Function:
    def total(
        a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, out: Any = None,
        keepdims: bool = False, initial: ArrayLike = None, where: ArrayLike = True,
    ) -> Any:  # fmt: skip
        x = array_of(a)
        x = _filled(x, _present(x, where) if skips_nan else where, neutral)
        result = of(x, axes_of(x, axis), dtype=dtype, keepdims=keepdims)
        if initial is not None:
            result = combine(result, asarray(initial, result.dtype))
        return into_out(result, out, "unsafe")

    return total


sum = implements(np.sum)(_total(statistics.sum, elementwise.add, False, False))
prod = implements(np.prod)(_total(statistics.prod, elementwise.multiply, True, False))
implements(np.nansum)(_total(statistics.sum, elementwise.add, False, True))
implements(np.nanprod)(_total(statistics.prod, elementwise.multiply, True, True))


def _extreme(of: Function, combine: Function, worst: float, skips_nan: bool) -> Function:
    def extreme(
        a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False,
        initial: ArrayLike = None, where: ArrayLike = True,
    ) -> Any:  # fmt: skip
        x = array_of(a)
        axes = axes_of(x, axis)
        present: Any = _present(x, True) if skips_nan else True
        x = _filled(x, present, worst)
        if initial is None:
            if where is not True:
                raise ValueError("An extreme has no identity, so where= needs initial= too.")
            result = of(x, axes, keepdims=keepdims)
            if present is not True:
                result = _filled(result, present.any(axes, keepdims=keepdims), math.nan)
        elif x.size:
            initial = asarray(initial, x.dtype)
            result = combine(of(_filled(x, where, initial), axes, keepdims=keepdims), initial)
        else:
            result = full(x.any(axes, keepdims=keepdims).shape, initial, x.dtype)
        return into_out(result, out, "unsafe")

    return extreme


max = implements(np.max, np.amax)(_extreme(statistics.max, elementwise.maximum, -math.inf, False))
min = implements(np.min, np.amin)(_extreme(statistics.min, elementwise.minimum, math.inf, False))
nanmax = implements(np.nanmax)(_extreme(statistics.max, elementwise.maximum, -math.inf, True))
nanmin = implements(np.nanmin)(_extreme(statistics.min, elementwise.minimum, math.inf, True))


def minmax(
    a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False,
    initial: ArrayLike = None, where: ArrayLike = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    low, high = initial if isinstance(initial, tuple) else (initial, initial)
    out = (None, None) if out is None else out
    return min(a, axis, out[0], keepdims, low, where), max(a, axis, out[1], keepdims, high, where)


if hasattr(np, "minmax"):  # from NumPy 2.6
    implements(np.minmax)(minmax)


@implements(np.ptp)
def ptp(a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False) -> Any:
    x = array_of(a)
    return into_out(max(x, axis, keepdims=keepdims) - min(x, axis, keepdims=keepdims), out)


def _truth(of: Function, neutral: bool) -> Function:
    def truth(
        a: ArrayLike, axis: Axes = None, out: Any = None, keepdims: bool = False, *,
        where: ArrayLike = True,
    ) -> Any:  # fmt: skip
        x = _filled(array_of(a), where, neutral)
        return into_out(of(x, axes_of(x, axis), keepdims=keepdims), out)

    return truth


implements(np.any)(_truth(statistics.any, False))
implements(np.all)(_truth(statistics.all, True))


@implements(np.count_nonzero)
def count_nonzero(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    return sum(mask_of(a), axis, keepdims=keepdims)


def _mean(
    x: Tensor, axes: tuple[int, ...], where: ArrayLike, keepdims: bool, ddof: float = 0
) -> Tensor:
    """The sum of the selected elements over (their count - ddof), or NaN if none is selected."""
    if is_half(x.dtype):
        return _mean(x.astype(np.float32), axes, where, keepdims, ddof).astype(x.dtype)
    total = statistics.sum(_filled(x, where, 0), axes, keepdims=keepdims)
    freedom = elementwise.maximum(_count(x, axes, where, keepdims) - ddof, 0)
    with ignore_fp_errors():
        return total / freedom.astype(x.real.dtype)


def _average(skips_nan: bool) -> Function:
    def mean(
        a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, out: Any = None,
        keepdims: bool = False, *, where: ArrayLike = True,
    ) -> Any:  # fmt: skip
        x = array_of(a)
        axes, where = axes_of(x, axis), _present(x, where) if skips_nan else where
        if where is True:
            return into_out(statistics.mean(x, axes, dtype=dtype, keepdims=keepdims), out, "unsafe")
        result = _mean(inexact(asarray(x, dtype)), axes, where, keepdims)
        return into_out(asarray(result, dtype), out, "unsafe")

    return mean


mean = implements(np.mean)(_average(False))
implements(np.nanmean)(_average(True))


def _spread(skips_nan: bool, takes_root: bool) -> Function:
    def spread(
        a: ArrayLike, axis: Axes = None, dtype: DTypeLike = None, out: Any = None, ddof: float = 0,
        keepdims: bool = False, *, where: ArrayLike = True, mean: ArrayLike = None,
        correction: float | None = None,
    ) -> Any:  # fmt: skip
        if correction is not None and ddof:
            raise ValueError("Give correction or ddof, not both.")
        x, ddof = array_of(a), ddof if correction is None else correction
        axes, where = axes_of(x, axis), _present(x, where) if skips_nan else where
        x = inexact(x if dtype is None else x.astype(np.result_type(x.dtype, dtype)))
        if where is True and mean is None:
            result = statistics.var(x, axes, correction=ddof, keepdims=keepdims)
        else:
            centre = _mean(x, axes, where, True) if mean is None else array_of(mean)
            deviation = _filled(x - centre, where, 0)
            result = _mean((deviation * deviation.conj()).real, axes, where, keepdims, ddof)
            if skips_nan:
                result = _filled(result, _count(x, axes, where, keepdims) > ddof, math.nan)
        result = elementwise.sqrt(result) if takes_root else result
        return into_out(asarray(result, dtype), out, "unsafe")

    return spread


implements(np.var)(_spread(False, False))
implements(np.std)(_spread(False, True))
implements(np.nanvar)(_spread(True, False))
implements(np.nanstd)(_spread(True, True))


def _position(of: Function, worst: float | None) -> Function:
    def position(
        a: ArrayLike, axis: int | None = None, out: Any = None, *, keepdims: bool = False
    ) -> Any:
        x = array_of(a)
        axis = axis if axes_of(x, axis) else None
        if worst is not None and (present := _present(x, True)) is not True:
            if not present.any(axis).all():
                raise ValueError("A slice has nothing but NaN, and so no extreme.")
            x = _filled(x, present, worst)
        return into_out(of(x, axis, keepdims=keepdims), out)

    return position


implements(np.argmax)(_position(selection.argmax, None))
implements(np.argmin)(_position(selection.argmin, None))
implements(np.nanargmax)(_position(selection.argmax, -math.inf))
implements(np.nanargmin)(_position(selection.argmin, math.inf))


def _running(of: Function, for_nan: int | None) -> Function:
    def running(
        a: ArrayLike, axis: int | None = None, dtype: DTypeLike = None, out: Any = None
    ) -> Any:
        x = array_of(a)
        x = x if for_nan is None else _filled(x, _present(x, True), for_nan)
        return into_out(of(x, axis, dtype=dtype), out, "unsafe")

    return running


implements(np.cumsum)(_running(statistics.cumsum, None))
implements(np.cumprod)(_running(statistics.cumprod, None))
implements(np.nancumsum)(_running(statistics.cumsum, 0))
implements(np.nancumprod)(_running(statistics.cumprod, 1))


@implements(np.cumulative_sum)
def cumulative_sum(x: ArrayLike, /, *, out: Any = None, **options: Any) -> Any:
    return into_out(statistics.cumulative_sum(array_of(x), **options), out, "unsafe")


@implements(np.cumulative_prod)
def cumulative_prod(x: ArrayLike, /, *, out: Any = None, **options: Any) -> Any:
    return into_out(statistics.cumulative_prod(array_of(x), **options), out, "unsafe")
