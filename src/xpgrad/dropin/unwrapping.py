"""From a tensor to the ndarray, NumPy scalar or Python number that it represents."""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpgrad.autodiff.forward import ForwardBox
from xpgrad.autodiff.modes import paused_below
from xpgrad.autodiff.reverse import ReverseBox
from xpgrad.core.boxes import CAPTURE_LEVEL, Box, Value
from xpgrad.core.capture_api import capturing
from xpgrad.core.devices import host
from xpgrad.core.dtypes import dtype_of
from xpgrad.core.trees import BRANCHES
from xpgrad.ops.creation import to_device
from xpgrad.ops.indexing import identity, reshape
from xpgrad.ops.pointwise import cast, stop_gradient
from xpgrad.tensors.memory_order import arranged, strides_of
from xpgrad.tensors.numpy_bridge import is_real_tensor, represented_type
from xpgrad.tensors.pandas_checks import may_be_labelled
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor, wrap

# Types whose values hold no tensor, and whose operators need no hook.
ATOMS = frozenset(
    {bool, int, float, complex, str, bytes, range, slice, type, type(None), type(...)}
    | set(np.sctypeDict.values()) - {np.void, np.object_}
)
DICTS = frozenset({dict, defaultdict, Counter, OrderedDict})
CONTAINERS = DICTS | {list, tuple, set, frozenset, str, range, deque}


def is_traced(x: object) -> bool:
    return isinstance(x, Tensor) and isinstance(strip_finished_traces(x._cell.value), Box)


def has_numbers(x: object) -> bool:
    """Whether `x` has one definite value. Under vmap, or in a captured graph, it has not."""
    return not isinstance(x, Tensor) or not isinstance(_undifferentiated(x._cell.value), Box)


def is_captured(x: object) -> bool:
    """Whether `x` varies between the runs of a graph. Reading it keeps `xg.compile` eager."""
    value = _undifferentiated(x._cell.value) if isinstance(x, Tensor) else None
    return isinstance(value, Box) and value.trace.level == CAPTURE_LEVEL


def is_captured_nonfinite(x: Tensor) -> bool:
    """Whether a captured `x` is NaN or infinite, where Python's math might have raised instead."""
    capture = capturing.get()
    if capture is None or not is_captured(x):
        return False
    return not capture.guard_finite(_undifferentiated(x._borrow()))


def _undifferentiated(value: Value) -> Value:
    while type(value) in (ReverseBox, ForwardBox):
        value = value.value
    return stop_gradient(value) if isinstance(value, Box) else value


def concrete_value(x: Any) -> Any:
    """The NumPy or Python value that a tensor represents. Other objects pass unchanged."""
    if not isinstance(x, Tensor):
        return x
    value = _undifferentiated(x._borrow())
    if not isinstance(value, np.ndarray | np.generic):
        value = wrap(value).numpy() if isinstance(value, Box) else to_device(value, host())
    if x._is_weak_scalar:
        return value.item()
    array = np.array(value)
    if array.ndim > 1:
        return arranged(array, strides_of(x))
    return array if array.ndim or x._is_mutable else array[()]


def empty_example(x: Tensor) -> Any:
    """An empty value of the type that `x` represents, for `isinstance` and `hasattr` to test."""
    if x.ndim or x._is_mutable:
        return np.empty((0,) * x.ndim, x.dtype)
    return represented_type(x)()


def as_number(x: Tensor, dtype: Any = None) -> Any:
    """`float(x)` or `x.item()`: a Python number, or if `x` is traced, a tensor that acts as one."""
    if x.size != 1:
        raise TypeError(f"Only one element converts to a Python number, not shape {x.shape}.")
    value = reshape(identity(x._share()) if paused_below.get() else x._share(), ())
    dtype = dtype or {"f": float, "c": complex}.get(dtype_of(value).kind, dtype_of(value))
    number = wrap(cast(value, np.dtype(dtype)))
    number._is_weak_scalar = True
    is_unbounded = number.dtype.kind in "iu" and is_captured(number)  # int64 could overflow
    return number if is_traced(number) and not is_unbounded else concrete_value(number)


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


def like_operands(result: Any, operands: Sequence[Tensor], given: Sequence[Any] = ()) -> Any:
    """An op's result as the plain function would have it: a real tensor if an operand is one, and
    otherwise a NumPy value, unless it is traced or may have pandas' labels from one of `given`."""
    for x in operands:
        if is_real_tensor(x):
            return as_real(result, operands)
    value = result._cell.value if type(result) is Tensor else None
    if isinstance(value, Box) and not value.trace.finished:
        return result
    if type(result) is Tensor and may_be_labelled(result, given):
        result._is_real = False
        return result
    return untraced_to_numpy(result, operands)


def as_real(result: Any, operands: Sequence[object]) -> Any:
    """Mark the new tensors in a result, so that lifted code sees them as tensors, not as arrays."""
    if id(result) in map(id, operands):
        return result
    for x in result if issubclass(type(result), BRANCHES) else (result,):
        if type(x) is Tensor and id(x) not in map(id, operands):
            x._is_real = True
    return result


def is_left_alone(x: Tensor) -> bool:
    """Whether `x` is a real tensor that no transform follows, so that `.item()` may read it."""
    value = strip_finished_traces(x._cell.value)
    return is_real_tensor(x) and (not isinstance(value, Box) or value.trace.level <= 0)
