"""Making tensors, and changing their dtype or device."""

from types import ModuleType
from typing import Any

import numpy as np

from xpgrad.autodiff.borrowed import borrow
from xpgrad.core import dtypes
from xpgrad.core.adapters import Device
from xpgrad.core.boxes import ArrayLike, Box, ShapeLike, is_number
from xpgrad.core.devices import DeviceLike, as_device
from xpgrad.core.dtypes import DType, DTypeLike, as_dtype, dtype_of
from xpgrad.core.shapes import new_shape
from xpgrad.core.symbols import INTEGERS, SYMBOLS, hint
from xpgrad.ops import creation
from xpgrad.ops.pointwise import cast, stop_gradient
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.from_python import is_array, snapshot
from xpgrad.tensors.memory_order import keep, like_copy
from xpgrad.tensors.tensor import Tensor, as_tensor, convert, wrap_mutable

__all__ = [
    "arange", "asarray", "astype", "empty", "empty_like", "eye", "full", "full_like", "linspace",
    "ones", "ones_like", "result_type", "tensor", "zeros", "zeros_like",
]  # fmt: skip


def tensor(
    data: ArrayLike, dtype: DTypeLike = None, *, device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:  # fmt: skip
    """A new tensor with a copy of the data. With `requires_grad`, it is a new leaf of the tape.

    >>> tensor([[1, 2]], dtype="float32", requires_grad=True)
    Tensor([[1., 2.]], dtype=float32, requires_grad=True)
    """
    copy = asarray(data, dtype, device=device, copy=True)
    value = copy._share()
    if requires_grad and isinstance(value, Box) and value.trace.level == 0:
        value = stop_gradient(value)
    result = keep(wrap_mutable(value), copy)
    return result.requires_grad_() if requires_grad else result


def asarray(
    obj: ArrayLike, /, dtype: DTypeLike = None, *, device: DeviceLike = None,
    copy: bool | None = None,
) -> Tensor:  # fmt: skip
    """A tensor is returned as it is. An array is borrowed: the tensor shows later changes to it.

    A write to the tensor never reaches the array, and gradients use the values that an op read.

    Arrays stay on their device unless `device` is given; other data goes to the default one.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    place = None if device is None else as_device(device)
    if isinstance(obj, Tensor):
        unchanged = (dtype is None or dtype == obj.dtype) and place in (None, obj.device)
        if unchanged:
            return obj.copy("K") if copy else obj
    given = value = convert(obj, place, dtype)
    if dtype is not None:
        value = cast(value, dtype)
    if place is not None:
        value = creation.to_device(value, place)
    if copy is False and (value is not given or not (isinstance(obj, Tensor) or is_array(obj))):
        raise ValueError("copy=False, but this conversion needs a copy.")
    if isinstance(obj, Tensor):
        return like_copy(obj._alike(value), obj)
    if isinstance(obj, list | tuple):
        return wrap_mutable(value)
    # Without `.base`, a view of the array could not be told from other arrays. So copy those.
    if value is given and is_array(obj) and (copy is False or (not copy and hasattr(obj, "base"))):
        borrow(value, snapshot)
        return keep(wrap_mutable(value), value)
    return like_copy(wrap_mutable(duplicate(value) if value is given else value), given)


def astype(
    x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: DeviceLike = None
) -> Tensor:
    """`x` in another dtype. The gradient passes between floating-point dtypes."""
    return asarray(as_tensor(x), dtype, device=device, copy=copy or None)


def parse_targets(
    targets: tuple[Any, ...], device: DeviceLike, dtype: DTypeLike
) -> tuple[Device | None, DType | None]:
    """The device and the dtype that the arguments of a `.to()` ask for."""
    place = None
    for target in targets:
        if isinstance(target, Tensor):
            place, dtype = target.device, target.dtype
        elif isinstance(target, ModuleType):
            place, device = as_device(target, device), None
        elif _is_dtype(target):
            dtype = target
        else:
            place = as_device(target)
    if device is not None:
        place = as_device(device)
    return place, None if dtype is None else as_dtype(dtype)


def _is_dtype(target: Any) -> bool:
    try:
        return not isinstance(target, Device) and dtypes.is_numeric(as_dtype(target))
    except TypeError:
        return False


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The common dtype of these, by NumPy's promotion rules."""
    return np.result_type(*(
        x if is_number(x) else dtype_of(x) if isinstance(x, Tensor) or is_array(x) else as_dtype(x)
        for x in map(hint, arrays_and_dtypes)
    ))  # fmt: skip


def full(
    shape: ShapeLike, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:  # fmt: skip
    """A tensor in which every element is `fill_value`."""
    shape = new_shape(shape)
    if is_number(fill_value):
        dtype = dtypes.promote(fill_value) if dtype is None else as_dtype(dtype)
        is_symbol = type(fill_value) in SYMBOLS
        fill = fill_value if is_symbol else np.asarray(fill_value, dtype).item()
        result = wrap_mutable(
            creation.full(shape=shape, fill=fill, dtype=dtype, device=as_device(device))
        )
    else:
        source = asarray(fill_value, dtype, device=device)
        result = zeros(shape, source.dtype, device=source.device)
        result[...] = source
    return result.requires_grad_() if requires_grad else result


def zeros(
    shape: ShapeLike, dtype: DTypeLike = None, *, device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:  # fmt: skip
    """A tensor of zeros, float64 by default."""
    return full(shape, 0.0, dtype, device=device, requires_grad=requires_grad)


def ones(
    shape: ShapeLike, dtype: DTypeLike = None, *, device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:  # fmt: skip
    """A tensor of ones, float64 by default."""
    return full(shape, 1.0, dtype, device=device, requires_grad=requires_grad)


def empty(
    shape: ShapeLike, dtype: DTypeLike = None, *, device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:  # fmt: skip
    """A tensor that is to be filled in. Its elements are unspecified."""
    return zeros(shape, dtype, device=device, requires_grad=requires_grad)


def full_like(
    x: ArrayLike, /, fill_value: ArrayLike, dtype: DTypeLike = None, *, device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:  # fmt: skip
    """`full`, with the shape of `x` and by default its dtype and device."""
    x = asarray(x)
    dtype, device = x.dtype if dtype is None else dtype, x.device if device is None else device
    return like_copy(
        full(x.shape, fill_value, dtype, device=device, requires_grad=requires_grad), x
    )


def zeros_like(
    x: ArrayLike, /, dtype: DTypeLike = None, *, device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:  # fmt: skip
    """Zeros, with the shape of `x` and by default its dtype and device."""
    return full_like(x, 0, dtype, device=device, requires_grad=requires_grad)


def ones_like(
    x: ArrayLike, /, dtype: DTypeLike = None, *, device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:  # fmt: skip
    """Ones, with the shape of `x` and by default its dtype and device."""
    return full_like(x, 1, dtype, device=device, requires_grad=requires_grad)


def empty_like(
    x: ArrayLike, /, dtype: DTypeLike = None, *, device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:  # fmt: skip
    """`empty`, with the shape of `x` and by default its dtype and device."""
    return zeros_like(x, dtype, device=device, requires_grad=requires_grad)


def arange(
    start: ArrayLike, /, stop: ArrayLike = None, step: ArrayLike = 1, dtype: DTypeLike = None, *,
    device: Any = None,
) -> Tensor:  # fmt: skip
    """Evenly spaced values from `start` up to, but not including, `stop`."""
    bounds = (0, start) if stop is None else (start, stop)
    start, stop, step = (x if is_number(x) else _host_scalar(x) for x in (*bounds, step))
    place = as_device(device)
    if all(type(x) in INTEGERS for x in (start, stop, step)) and step:
        length = max(-((start - stop) // step), 0)
        steps = wrap_mutable(creation.count_up(length=length, device=place))
        is_plain = type(start) is int and (start, step) == (0, 1)
        return asarray(steps if is_plain else start + step * steps, dtype)
    return asarray(np.arange(start, stop, step), dtype, device=place)


def _host_scalar(x: ArrayLike) -> Any:
    return np.asarray(asarray(x, device="cpu"))[()]


def linspace(
    start: ArrayLike, stop: ArrayLike, /, num: int = 50, *, dtype: DTypeLike = None,
    device: DeviceLike = None, endpoint: bool = True,
) -> Tensor:  # fmt: skip
    """`num` evenly spaced values. Tensors as bounds are differentiated."""
    if not isinstance(start, Tensor) and not isinstance(stop, Tensor):
        numbers = np.linspace(start, stop, num, endpoint, dtype=dtype and as_dtype(dtype))
        return asarray(numbers, device=as_device(device))
    span = stop - start
    shares = np.linspace(0, 1, num, endpoint).reshape(num, *[1] * span.ndim)
    weight = asarray(shares, np.result_type(span.dtype, 1.0), device=span.device)
    return asarray((1 - weight) * start + weight * stop, dtype, device=device)


def eye(
    n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: DTypeLike = None, *,
    device: Any = None,
) -> Tensor:  # fmt: skip
    """Ones on the k-th diagonal, and zeros elsewhere."""
    shape = new_shape((n_rows, n_rows if n_cols is None else n_cols))
    rows, columns = (arange(length, device=device) for length in shape)
    return astype(rows[:, None] + k == columns, dtypes.float64 if dtype is None else dtype)
