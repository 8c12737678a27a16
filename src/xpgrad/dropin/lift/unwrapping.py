"""A tensor as the stand-in for an ndarray, a NumPy scalar or a Python number."""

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
from xpgrad.tensors.numpy_bridge import type_stood_for
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor, wrap

# Types whose values hold no tensor, and whose operators need no hook.
ATOMS = frozenset(
    {bool, int, float, complex, str, bytes, range, slice, type, type(None), type(...)}
    | set(np.sctypeDict.values()) - {np.void, np.object_}
)


def is_traced(x: Any) -> bool:
    return isinstance(x, Tensor) and isinstance(strip_finished_traces(x._cell.value), Box)


def has_numbers(x: Any) -> bool:
    """Under vmap, and in a captured graph, a tensor has no one value to look at."""
    return not isinstance(x, Tensor) or not isinstance(_undifferentiated(x._cell.value), Box)


def _undifferentiated(value: Value) -> Value:
    while type(value) in (ReverseBox, ForwardBox):
        value = value.value
    return stop_gradient(value) if isinstance(value, Box) else value


def concrete_value(x: Any) -> Any:
    """What a tensor stands for, without its derivative. Anything else is left as it is."""
    if not isinstance(x, Tensor):
        return x
    value = _undifferentiated(x._borrow())
    array = x.numpy() if isinstance(value, Box) else np.array(to_device(value, host()))
    if array.ndim or x._is_mutable:
        return array
    return array.item() if x._is_weak_scalar else array[()]


def sample_of(x: Tensor) -> Any:
    """An empty value of the type that the tensor stands for, to put questions to."""
    if x.ndim or x._is_mutable:
        return np.empty((0,) * x.ndim, x.dtype)
    return type_stood_for(x)()


def as_number(x: Tensor, dtype: Any = None) -> Any:
    """The only element, standing for a Python number, or as one if it is not traced."""
    if x.size != 1:
        raise TypeError(f"Only one element converts to a Python number, not shape {x.shape}.")
    value = reshape(x._share(), ())
    dtype = dtype or {"f": float, "c": complex}.get(dtype_of(value).kind, dtype_of(value))
    number = wrap(cast(value, np.dtype(dtype)))
    number._is_weak_scalar = True
    return number if is_traced(number) else concrete_value(number)


def untraced_to_numpy(result: Any, kept: Any = ()) -> Any:
    """NumPy's values in place of the host's untraced tensors, except for views of `kept`."""
    if isinstance(result, Tensor):
        if is_traced(result) or result.device != host():
            return result
        return result if any(x._cell is result._cell for x in kept) else concrete_value(result)
    if not isinstance(result, tuple | list) or not any(isinstance(x, Tensor) for x in result):
        return result
    parts = [untraced_to_numpy(part, kept) for part in result]
    return getattr(type(result), "_make", type(result))(parts)
