"""Converting tensors to Python numbers, NumPy arrays, text and pickles."""

import math
from typing import Any

import numpy as np

from xpgrad.autodiff.backward import is_view
from xpgrad.autodiff.batching import BatchBox
from xpgrad.autodiff.modes import paused_below
from xpgrad.autodiff.multiple_results import ResultOf
from xpgrad.autodiff.reverse import TAPE
from xpgrad.core.adapters import Device, device_of
from xpgrad.core.boxes import Array, Box, innermost
from xpgrad.core.capture_api import capturing
from xpgrad.core.devices import host
from xpgrad.core.errors import CaptureError, GradientError, ShapeError
from xpgrad.core.sticky_errors import advice, sticky
from xpgrad.ops.checks import anywhere
from xpgrad.ops.creation import to_device
from xpgrad.tensors import registry
from xpgrad.tensors.tape import node_of, off_tape, strip_finished_traces
from xpgrad.tensors.tensor import Tensor, wrap_mutable


def as_library_array(tensor: Tensor, action: str) -> Any:
    value = tensor._share()
    if isinstance(batch := strip_finished_traces(value), BatchBox):
        raise GradientError(
            f"{action} needs one value, but under {batch.trace.name} this tensor has one for each "
            "example. Use xg.where in place of `if`, and xg.asarray(table)[i] to index an array."
        )
    if isinstance(array := off_tape(value, action), Box):
        if array.trace.lets_read():  # type: ignore[attr-defined]
            return read_only(array.value)
        message = (
            f"{action} needs the value of a tensor that differs from call to call, so the graph "
            f"that {array.trace.name} records would hold for this one call only. Keep it a "
            "tensor: use xg.where in place of `if`, xg.asarray(table)[i] to index an array, and "
            "xg.lift around NumPy code that makes or fills arrays."
        )
        raise sticky(CaptureError(message))
    return read_only(array)


def read_only(array: Array) -> Any:
    if isinstance(array, np.ndarray | np.generic):
        array = np.asarray(array).view()
        array.flags.writeable = False
    return array


def as_numpy(tensor: Tensor, action: str) -> np.ndarray:
    array = as_library_array(tensor, action)
    return array if type(array) is np.ndarray else read_only(to_device(array, host()))


def only_element(tensor: Tensor, action: str) -> Any:
    value = tensor._borrow()
    array = value.value if isinstance(value, Box) and value.trace is TAPE else value
    if type(array) is np.ndarray and array.size == 1:  # a fast path for `loss.item()`
        return array.item()
    if tensor.size != 1:
        raise ShapeError(f"{action} needs one element, but the tensor has shape {tensor.shape}.")
    return as_numpy(tensor, action).item()


def truth(tensor: Tensor) -> bool:
    """Under `xg.compile`, each outcome of the test gets a program of its own."""
    if (capture := capturing.get()) is not None and tensor.size == 1:
        value = strip_finished_traces(tensor._borrow())
        if isinstance(value, Box) and value.trace is capture and capture.lets_branch():
            return anywhere(value)
    return bool(only_element(tensor, "A truth test"))


def is_followed(tensor: Tensor) -> bool:
    """Whether the tensor is being differentiated, so that `float(tensor)` would lose a gradient."""
    value = strip_finished_traces(tensor._borrow())
    if not isinstance(value, Box) or isinstance(value, BatchBox):
        return False
    if value.trace.level < paused_below.get():
        return False
    if value.trace is not TAPE:
        return True
    node: Any = node_of(tensor)
    while is_view(node) or (type(node.op) is ResultOf and node.parents):
        node = node.parents[0]
    return node.op is None or not (node.saved is None or node.is_spent)


def constant(tensor: Tensor, action: str) -> Tensor:
    """The tensor as a constant, for `action`. Raises if that would lose a gradient."""
    value = strip_finished_traces(tensor._borrow())
    if not isinstance(value, Box) or isinstance(value, BatchBox):
        return tensor
    if not is_followed(tensor):
        return tensor._constant()
    message = f"{action} would drop the gradient of a tensor that {value.trace.name} is following."
    raise sticky(GradientError(f"{message} {advice()}"), value.trace)


def describe(tensor: Tensor) -> str:
    name, value = type(tensor).__name__, tensor._borrow()
    array = innermost(value)
    if capturing.get() is not None and tuple(array.shape) == tensor.shape:
        as_library_array(tensor._constant(), "Printing")
    if tuple(array.shape) != tensor.shape:
        return f"{name}(one example under vmap, shape={tensor.shape}, dtype={tensor.dtype})"
    numbers = np.asarray(to_device(array, host()))
    # NumPy shortens only long axes, so it would print all of a tensor that has many short ones.
    most = max(np.get_printoptions()["threshold"], 10_000)
    is_endless = math.prod(min(n, 6) for n in numbers.shape) > most
    parts = ["..." if is_endless else np.array2string(numbers, separator=", ", prefix=f"{name}(")]
    if is_endless or not numbers.size:
        parts.append(f"shape={tensor.shape}")
    if tensor.dtype.name not in ("float64", "int64", "bool", "complex128"):
        parts.append(f"dtype={tensor.dtype}")
    if device_of(array) != host():
        parts.append(f"device={str(device_of(array))!r}")
    if tensor.requires_grad:
        parts.append("requires_grad=True")
    return f"{name}({', '.join(parts)})"


_NOT_COPIED = ("_cell", "_view", "_strides", "_frozen_leaf")


def reduce(tensor: Tensor) -> tuple[Any, ...]:
    """A pickle or deep copy is a leaf with the same value and `.grad`, and no history or hooks."""
    state = {name: item for name, item in vars(tensor).items() if name not in _NOT_COPIED}
    numbers = as_numpy(tensor, "Copying or pickling")
    return restore, (type(tensor), numbers, tensor.device, tensor.requires_grad), state


def restore(kind: type[Tensor], numbers: np.ndarray, device: Device, requires_grad: bool) -> Tensor:
    """Pickles name this function, so it keeps its name and its arguments."""
    tensor = kind.__new__(kind)
    tensor._cell = wrap_mutable(to_device(numbers, device))._cell
    return tensor.requires_grad_(requires_grad)


def apply_ufunc(
    ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """NumPy sends `array + tensor` here, as well as calls such as `np.sin(tensor)`."""
    function = registry.UFUNCS.get(ufunc)
    if function is None or method != "__call__" or options:
        return registry.dropin().apply_ufunc(ufunc, method, inputs, options)
    if ufunc in _COMPARISONS:  # `np.float64(1) < tensor` arrives with its scalar as a 0-d array
        inputs = tuple([x[()] if type(x) is np.ndarray and not x.ndim else x for x in inputs])
    return function(*inputs)


_COMPARISONS = {np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal}
