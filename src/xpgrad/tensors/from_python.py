"""Converting users' data, such as lists and DataFrames, to raw arrays."""

import weakref
from typing import Any

import numpy as np
from array_api_compat import is_array_api_obj, is_torch_array

from xpgrad.adapters.numpy.copies import copied, same_bits
from xpgrad.core.adapters import OWNERS, owner_of
from xpgrad.core.boxes import Array, ArrayLike
from xpgrad.core.capture_api import capturing
from xpgrad.core.dtypes import DType, as_dtype, is_numeric
from xpgrad.core.errors import ShapeError
from xpgrad.core.sticky_errors import sticky
from xpgrad.ops.scatter import duplicate

SMALLEST_SHARED_BYTES = 1024  # below this, a copy costs less than looking for an earlier one

_snapshots: weakref.WeakValueDictionary[tuple[Any, ...], np.ndarray] = weakref.WeakValueDictionary()


class NotAnArrayError(TypeError):
    """An operator turns this into NotImplemented, so that Python tries the other operand."""


def is_array(data: ArrayLike) -> bool:
    """Whether this is some library's array, and so has a device of its own."""
    if isinstance(data, (np.generic, type)):  # NumPy's scalars and their classes look like arrays
        return False
    return OWNERS.get(type(data)) is not None or is_array_api_obj(data)


def as_array(data: ArrayLike, dtype: DType | None = None) -> Any:
    """`data` if it is an array, or else a NumPy array. Python numbers are read as `dtype`."""
    if not isinstance(data, np.ndarray) and is_array(data):
        owner_of(data)  # loads the library's adapter, which registers its dtypes
        return data
    if isinstance(data, np.ndarray) and hasattr(data, "mask"):
        message = "A masked array would lose its mask: pass array.filled(value) instead."
        raise sticky(TypeError(message))
    try:
        array = np.asarray(data)
        if array.dtype == object:  # such as a DataFrame whose columns differ in type
            array = np.asarray(array.tolist())
    except ValueError as error:
        raise ShapeError(
            f"The rows of this {type(data).__name__} differ in shape. {error}"
        ) from None
    if dtype is not None and array.dtype != dtype and _is_python_numbers(data, array):
        array = np.asarray(data, dtype=dtype)  # unlike a cast, this raises on overflow
    if not is_numeric(array.dtype):
        culprit = _first_non_number(data, array)
        if type(culprit) is int:
            raise OverflowError(f"{culprit} does not fit in 64 bits: pass dtype=xg.float64.")
        raise NotAnArrayError(f"Expected numbers, but got {culprit!r}.")
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    return array


def from_pytorch_state(value: ArrayLike) -> ArrayLike:
    """Make a PyTorch tensor one that DLPack can hand to NumPy. Any other value passes unchanged.

    DLPack refuses a tensor that requires grad, and NumPy reads no bfloat16 from it.
    """
    if not is_torch_array(value):
        return value
    import torch

    if value.dtype != torch.bfloat16:
        return value.detach()
    return value.detach().cpu().view(torch.int16).numpy().view(as_dtype("bfloat16"))


def refuse_matrix(data: ArrayLike) -> None:
    if isinstance(data, np.matrix):
        message = (
            "An np.matrix makes `*` a matrix product, in its results too, and tensors do not. "
            "Convert it with np.asarray(matrix), and write products with `@`."
        )
        raise sticky(TypeError(message))


def _is_python_numbers(data: ArrayLike, array: np.ndarray) -> bool:
    if array.dtype == object:  # integers beyond 64 bits, or else something like None
        return all(isinstance(x, int | float) for x in array.flat)
    return isinstance(data, int | float | complex | list | tuple) and array.dtype.kind in "iufc"


def _first_non_number(data: ArrayLike, array: np.ndarray) -> Any:
    items = np.asarray(data, dtype=object).flat  # in `array`, one string turns all into strings
    return next((x for x in items if np.asarray(x).dtype.kind not in "biufc"), array.dtype)


def snapshot(array: Array) -> Any:
    """A copy of the user's array. An earlier copy is reused if it is alive and still equal."""
    if not isinstance(array, np.ndarray):
        return duplicate(array)
    if array.nbytes < SMALLEST_SHARED_BYTES:
        return duplicate(array) if capturing.get() else np.array(array)  # skips the op's dispatch
    key = (array.ctypes.data, array.shape, array.strides, array.dtype)
    earlier = _snapshots.get(key)
    if earlier is None or not same_bits(earlier, array):
        earlier = _snapshots[key] = copied(array, is_internal=True)
    return earlier
