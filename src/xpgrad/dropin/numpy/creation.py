"""Creating and converting arrays. NumPy dispatches most of these only with `like=` or `lift`."""

import enum
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.devices import DeviceLike, default_device
from xpgrad.core.dtypes import DTypeLike, is_inexact, is_numeric
from xpgrad.core.shapes import as_shape
from xpgrad.dropin.numpy.operands import array_of, check_cast, concrete, operand
from xpgrad.dropin.numpy.registry import implements
from xpgrad.tensors.from_python import NotAnArrayError
from xpgrad.tensors.functions import creation, elementwise
from xpgrad.tensors.functions.manipulation import moveaxis
from xpgrad.tensors.memory_order import is_contiguous, like_copy
from xpgrad.tensors.tensor import Tensor


def _numeric(dtype: DTypeLike) -> Any:
    if dtype is not None and not is_numeric(np.dtype(dtype)):
        raise NotAnArrayError(f"Got dtype={np.dtype(dtype)}.")
    return dtype


def _in_order(x: Tensor, order: str | None) -> Tensor:
    if order not in ("C", "F", "A", "K", None):
        raise ValueError(f'order must be "C", "F", "A" or "K", not {order!r}.')
    return x.copy(order) if order in ("C", "F") and not is_contiguous(x, order) else x


@implements(np.array)
def array(
    object: Any, dtype: DTypeLike = None, *, copy: bool | None = True, order: str | None = "K",
    subok: bool = False, ndmin: int = 0, ndmax: int = 0,
) -> Tensor:  # fmt: skip
    if isinstance(copy, enum.Enum):  # NumPy's private modes, which array-api-compat passes
        copy = {"ALWAYS": True, "NEVER": False}.get(copy.name)
    given = array_of(object)
    if 0 < ndmax < given.ndim:
        raise ValueError(f"The array would have {given.ndim} dimensions, but ndmax={ndmax}.")
    x = creation.asarray(given, _numeric(dtype), copy=copy or None)
    x = _in_order(x, order) if x is given else like_copy(x, given, order)
    if copy is False and x is not object:
        raise ValueError("copy=False, but this conversion needs a copy.")
    return x.reshape((1,) * (ndmin - x.ndim) + x.shape) if x.ndim < ndmin else x


@implements(np.asarray, np.asanyarray)
def asarray(
    a: ArrayLike, dtype: DTypeLike = None, order: str | None = None, *, device: DeviceLike = None,
    copy: bool | None = None,
) -> Tensor:  # fmt: skip
    return creation.asarray(array(a, dtype, copy=copy, order=order), device=device)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: ArrayLike, dtype: DTypeLike = None) -> Tensor:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray)
def asfortranarray(a: ArrayLike, dtype: DTypeLike = None) -> Tensor:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.asarray_chkfinite)
def asarray_chkfinite(a: ArrayLike, dtype: DTypeLike = None, order: str | None = None) -> Tensor:
    x = asarray(a, dtype, order)
    if not elementwise.isfinite(x).all():
        raise ValueError("The array must not contain infs or NaNs.")
    return x


@implements(np.require)
def require(a: ArrayLike, dtype: DTypeLike = None, requirements: Any = None) -> Tensor:
    wanted = {name[0].upper() for name in requirements or ()}
    if not wanted <= set("CFAWOE") or {"C", "F"} <= wanted:
        raise ValueError(f"No array can meet the requirements {requirements!r}.")
    x = asarray(a, dtype)
    copy = ("W" in wanted and not x.flags.writeable) or ("O" in wanted and not x.flags.owndata)
    return array(x, copy=copy or None, order=next(iter(wanted & {"C", "F"}), None))


@implements(np.copy)
def copy(a: ArrayLike, order: str = "K", subok: bool = False) -> Tensor:
    return array(a, order=order)


@implements(np.astype)
def astype(
    x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: DeviceLike = None
) -> Tensor:
    return creation.astype(x, _numeric(dtype), copy=copy, device=device)


@implements(np.ndarray.astype)
def astype_method(
    x: Tensor, dtype: DTypeLike, order: str = "K", casting: str = "unsafe", subok: bool = True,
    copy: bool = True,
) -> Tensor:  # fmt: skip
    check_cast(x.dtype, dtype, casting)
    result = astype(x, dtype, copy=copy)
    return _in_order(x, order) if result is x else like_copy(result, x, order)


def _convert(kind: type, x: ArrayLike = 0, /) -> Tensor:
    """Call a scalar type, as in np.float64(x). An array is cast and keeps its shape."""
    result = creation.asarray(array_of(x), kind)
    return result if result.ndim else +result


for _kind in {
    np.dtype(code).type for code in np.typecodes["AllFloat"] + np.typecodes["AllInteger"]
}:
    implements(_kind)(partial(_convert, _kind))
implements(np.bool_)(partial(_convert, np.bool_))


@implements(np.fromiter)
def fromiter(iter: Any, dtype: DTypeLike, count: int = -1) -> Tensor:
    items = list(iter if count < 0 else itertools.islice(iter, count))
    if len(items) < count:
        raise ValueError(f"The iterator has {len(items)} items, but count={count}.")
    element = np.dtype(dtype)
    return array(items, element.base).reshape(len(items), *element.shape).copy()


@implements(np.fromfunction)
def fromfunction(
    function: Callable[..., Any], shape: Any, *, dtype: DTypeLike = float, **kwargs: Any
) -> Any:
    return function(*_from_sizes(np.indices, shape, dtype), **kwargs)


@implements(np.full)
def full(
    shape: Any, fill_value: ArrayLike, dtype: DTypeLike = None, order: str = "C", *,
    device: DeviceLike = None,
) -> Tensor:  # fmt: skip
    made = creation.full(shape, operand(fill_value), _numeric(dtype), device=device)
    return _in_order(made, order)


@implements(np.full_like)
def full_like(
    a: ArrayLike, fill_value: ArrayLike, dtype: DTypeLike = None, order: str = "K",
    subok: bool = True, shape: Any = None, *, device: DeviceLike = None,
) -> Tensor:  # fmt: skip
    x = array_of(a)
    shape, dtype = x.shape if shape is None else shape, x.dtype if dtype is None else dtype
    made = full(shape, fill_value, dtype, order, device=device)
    return like_copy(made, x, order)


def _register_filled(fill: float, plain: Any, like: Any) -> None:
    @implements(plain)
    def filled(
        shape: Any, dtype: DTypeLike = None, order: str = "C", *, device: DeviceLike = None
    ) -> Tensor:
        return full(shape, fill, dtype, order, device=device)

    @implements(like)
    def filled_like(a: ArrayLike, *args: Any, **options: Any) -> Tensor:
        return full_like(a, fill, *args, **options)


_register_filled(0.0, np.zeros, np.zeros_like)
_register_filled(0.0, np.empty, np.empty_like)
_register_filled(1.0, np.ones, np.ones_like)


def _from_sizes(function: Callable[..., Any], *args: Any, **options: Any) -> Tensor:
    """Implement a function such as np.eye, whose result depends only on the sizes given."""
    made = function(*concrete(args, function.__name__), **concrete(options, function.__name__))
    return creation.asarray(made, device=default_device())


for _function in (np.eye, np.identity, np.tri):
    implements(_function)(partial(_from_sizes, _function))


@implements(np.arange)
def arange(
    start: ArrayLike = None, stop: ArrayLike = None, step: Any = None, dtype: DTypeLike = None, *,
    device: DeviceLike = None,
) -> Tensor:  # fmt: skip
    """The values are differentiable in `start` and `step`. Their number is a constant."""
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    step = 1 if step is None else step
    values = _from_sizes(np.arange, start, stop, step, dtype)
    if is_inexact(values.dtype):
        for bound, slope in ((start, 1), (step, creation.arange(len(values)))):
            if isinstance(bound, Tensor):
                values = values + (slope * (bound - bound.detach())).astype(values.dtype)
    return creation.asarray(values, device=device)


@implements(np.linspace)
def linspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, retstep: bool = False,
    dtype: DTypeLike = None, axis: int = 0, *, device: DeviceLike = None,
) -> Any:  # fmt: skip
    start, stop, (num,) = operand(start), operand(stop), as_shape(num)
    if num < 0:
        raise ValueError(f"The number of samples cannot be negative, but is {num}.")
    working = creation.result_type(start, stop, 1.0)
    start, stop = creation.asarray(start, working), creation.asarray(stop, working)
    span, intervals = stop - start, num - bool(endpoint)
    step = span / intervals if intervals > 0 else +creation.asarray(math.nan)
    counts = creation.arange(num, dtype=working).reshape(num, *[1] * span.ndim)
    values = counts * (step if intervals > 0 else span) + start
    if endpoint and num > 1:
        values[-1] = stop
    if dtype is not None and np.dtype(dtype).kind in "iu":
        values = elementwise.floor(values)
    values = creation.asarray(+moveaxis(values, 0, axis), dtype, device=device)
    return (values, step) if retstep else values


@implements(np.logspace)
def logspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True, base: Any = 10.0,
    dtype: DTypeLike = None, axis: int = 0,
) -> Tensor:  # fmt: skip
    base, exponents = operand(base), linspace(start, stop, num, endpoint, axis=-1)
    powers = (base[..., None] if isinstance(base, Tensor) else base) ** exponents
    return creation.asarray(+moveaxis(powers, -1, axis), dtype)


@implements(np.geomspace)
def geomspace(
    start: ArrayLike, stop: ArrayLike, num: int = 50, endpoint: bool = True,
    dtype: DTypeLike = None, axis: int = 0,
) -> Tensor:  # fmt: skip
    start, stop = array_of(start), array_of(stop)
    working = creation.result_type(start, stop, 1.0, np.dtype(dtype))
    start, stop = start.astype(working), stop.astype(working)
    if ((start == 0) | (stop == 0)).any():
        raise ValueError("A geometric sequence cannot include zero.")
    sign = elementwise.sign(start)
    first, last = elementwise.log10(start / sign), elementwise.log10(stop / sign)
    values = sign * logspace(first, last, num, endpoint)
    values[:1] = start
    if endpoint and num > 1:
        values[-1] = stop
    return creation.asarray(+moveaxis(values, 0, axis), dtype)
