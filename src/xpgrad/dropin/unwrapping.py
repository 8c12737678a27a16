"""From a tensor to the ndarray, NumPy scalar or Python number that it represents."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from xpgrad.autodiff.forward import ForwardBox
from xpgrad.autodiff.reverse import ReverseBox
from xpgrad.core.boxes import Box, Value
from xpgrad.core.devices import host
from xpgrad.core.dtypes import dtype_of
from xpgrad.ops.creation import to_device
from xpgrad.ops.indexing import reshape
from xpgrad.ops.pointwise import cast, stop_gradient
from xpgrad.tensors.numpy_bridge import represented_type
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor, wrap

# Types whose values hold no tensor, and whose operators need no hook.
ATOMS = frozenset(
    {bool, int, float, complex, str, bytes, range, slice, type, type(None), type(...)}
    | set(np.sctypeDict.values()) - {np.void, np.object_}
)


def is_traced(x: object) -> bool:
    return isinstance(x, Tensor) and isinstance(strip_finished_traces(x._cell.value), Box)


def has_numbers(x: object) -> bool:
    """Whether `x` has one definite value. Under vmap, or in a captured graph, it has not."""
    return not isinstance(x, Tensor) or not isinstance(_undifferentiated(x._cell.value), Box)


def _undifferentiated(value: Value) -> Value:
    while type(value) in (ReverseBox, ForwardBox):
        value = value.value
    return stop_gradient(value) if isinstance(value, Box) else value


def concrete_value(x: Any) -> Any:
    """The NumPy or Python value that a tensor represents. Other objects pass unchanged."""
    if not isinstance(x, Tensor):
        return x
    value = _undifferentiated(x._borrow())
    array = x.numpy() if isinstance(value, Box) else np.array(to_device(value, host()))
    if array.ndim or x._is_mutable:
        return array
    return array.item() if x._is_weak_scalar else array[()]


def empty_example(x: Tensor) -> Any:
    """An empty value of the type that `x` represents, for `isinstance` and `hasattr` to test."""
    if x.ndim or x._is_mutable:
        return np.empty((0,) * x.ndim, x.dtype)
    return represented_type(x)()


def as_number(x: Tensor, dtype: Any = None) -> Any:
    """`float(x)` or `x.item()`: a Python number, or if `x` is traced, a tensor that acts as one."""
    if x.size != 1:
        raise TypeError(f"Only one element converts to a Python number, not shape {x.shape}.")
    value = reshape(x._share(), ())
    dtype = dtype or {"f": float, "c": complex}.get(dtype_of(value).kind, dtype_of(value))
    number = wrap(cast(value, np.dtype(dtype)))
    number._is_weak_scalar = True
    return number if is_traced(number) else concrete_value(number)


def untraced_to_numpy(result: Any, kept: Sequence[Tensor] = ()) -> Any:
    """Turn untraced CPU tensors into NumPy's values, unless they share memory with `kept`."""
    if isinstance(result, Tensor):
        if is_traced(result) or result.device != host():
            return result
        return result if any(x._cell is result._cell for x in kept) else concrete_value(result)
    if not isinstance(result, tuple | list) or not any(isinstance(x, Tensor) for x in result):
        return result
    parts = [untraced_to_numpy(part, kept) for part in result]
    return getattr(type(result), "_make", type(result))(parts)
