"""Converting the arguments of NumPy's functions to tensors, and the results back."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.adapters import Device
from xpgrad.core.boxes import ArrayLike, Box
from xpgrad.core.dtypes import PYTHON_NUMBERS, is_inexact, is_numeric
from xpgrad.core.errors import GradientError, ShapeError
from xpgrad.core.sticky_errors import advice, sticky
from xpgrad.core.trees import Tree
from xpgrad.tensors import to_python
from xpgrad.tensors.flat import Flat
from xpgrad.tensors.from_python import refuse_matrix
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.memory_order import like_copy
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap, wrap_mutable
from xpgrad.tensors.views import ReadOnlyStep


def array_of(data: Any) -> Tensor:
    """Convert an array-like to a tensor. A scalar is copied, since scalars have no views."""
    if isinstance(data, Tensor):
        return data if data._is_mutable or data.ndim else wrap_mutable(data._share())
    if isinstance(data, deque):
        data = list(data)
    elif isinstance(data, Flat):
        return data.copy()
    elif isinstance(data, np.ndarray):
        refuse_matrix(data)
        if data.dtype == object:
            return array_of(data.tolist())
    return as_tensor(data)


def operand(data: Any) -> Any:
    """Like `array_of`, but a Python number is left alone, so that it promotes no dtype."""
    return data if isinstance(data, Tensor) or type(data) in PYTHON_NUMBERS else array_of(data)


def inexact(data: Any) -> Tensor:
    """Like `array_of`, but integers and booleans become float64."""
    x = array_of(data)
    return x if is_inexact(x.dtype) else x.astype(np.float64)


def mask_of(data: Any) -> Tensor:
    return array_of(data).astype(bool, copy=False)


def is_known_true(flag: Tensor) -> bool:
    """Read a flag that validates an argument. A traced flag, as under vmap, counts as False."""
    return not isinstance(flag._share(), Box) and bool(flag)


def check_dropped_zeros(dropped: Tensor, name: str) -> None:
    """Raise if dropped zeros are being differentiated, since their gradient would be lost."""
    if dropped.size and to_python.is_followed(dropped):
        message = (
            f"{name} would drop zeros that are being differentiated, and their gradient with them. "
            "Slice them off if they are always zero, or else start from values that are not zero."
        )
        raise sticky(GradientError(message))


def read_only_view(x: Tensor, name: str, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function(x)` as a read-only view, which shows later writes to `x`."""
    return x._make_view(ReadOnlyStep(name, lambda value: function(wrap_mutable(value))._share()))


def on_device_of(numbers: Any, like: Tensor) -> Tensor:
    """Move a constant that NumPy has computed to the device of `like`."""
    return asarray(np.asarray(numbers), device=like.device)


def first_tensor(items: Any) -> Tensor | None:
    """The first tensor in nested lists and tuples."""
    for item in items:
        if isinstance(item, Tensor):
            return item
        if isinstance(item, list | tuple) and (inner := first_tensor(item)) is not None:
            return inner
    return None


def map_tensors(function: Callable[[Tensor], Any], tree: Tree) -> Any:
    if isinstance(tree, Tensor):
        return function(tree)
    if type(tree) is dict:
        return {key: map_tensors(function, item) for key, item in tree.items()}
    if isinstance(tree, list | tuple) and first_tensor(tree) is not None:
        return (list if isinstance(tree, list) else tuple)(map_tensors(function, x) for x in tree)
    return tree


def _on_host(x: Tensor, action: str) -> Any:
    array = to_python.as_numpy(x, action)
    return array if x.ndim or x._is_mutable else array[()]


def concrete(tree: Tree, action: str) -> Any:
    """Replace tensors by detached NumPy arrays, for a function that is piecewise constant."""
    return map_tensors(lambda x: _on_host(x.detach(), action), tree)


def constant(tree: Tree, action: str) -> Any:
    """Replace tensors by NumPy arrays, and raise if that would lose a derivative."""
    return map_tensors(lambda x: _on_host(to_python.constant(x, action), action), tree)


def from_host(result: Any, device: Device | None = None) -> Any:
    """Wrap the arrays in NumPy's result as tensors. NumPy scalars are left alone."""
    if type(result) in (tuple, list):
        return type(result)(from_host(item, device) for item in result)
    if type(result) is np.ndarray and is_numeric(result.dtype):
        return asarray(result, device=device)
    return result


def check_cast(source: Any, target: Any, casting: Any) -> None:
    if not np.can_cast(source, target, casting):
        raise TypeError(f"Cannot cast {source} to {target} under the rule casting={casting!r}.")


def assign(target: Any, key: Any, value: ArrayLike) -> None:
    """`target[key] = value`. Raises if a plain array would get a value that has a derivative."""
    if isinstance(target, Tensor):
        target[key] = value
    else:
        key, value = for_plain_array(target, (key, value))
        target[key] = value


def for_plain_array(target: Any, tree: Tree) -> Any:
    """Convert the tensors in `tree` to NumPy arrays, so that they can be written to `target`."""
    if not isinstance(target, np.ndarray):
        raise TypeError(f"Only an array can be written to, not a {type(target).__name__}.")

    def checked(x: Tensor) -> Any:
        if not is_inexact(target.dtype) and target.dtype != object:
            x = x.detach()  # rounding to integers has a derivative of zero anyway
        if to_python.is_followed(x):
            message = (
                "A plain array cannot hold a value that is being differentiated, as in `array += "
                f"tensor` or out=array, where `array = array + tensor` works. {advice()}"
            )
            raise sticky(GradientError(message))
        return _on_host(x.detach(), "Writing to a plain array")

    return map_tensors(checked, tree)


def into_out(result: Tensor, out: Any = None, casting: str = "same_kind") -> Any:
    """Write the result to `out` if given. Otherwise return a tensor that aliases no input."""
    if out is None or out is ...:
        return +result if result._is_mutable else like_copy(wrap(result._share()), result)
    if isinstance(out, tuple):
        (out,) = out
    if not isinstance(out, Tensor | np.ndarray):
        raise TypeError(f"out= must be an array, not a {type(out).__name__}.")
    if out.shape != result.shape:
        raise ShapeError(f"out= has shape {out.shape}, but the result has {result.shape}.")
    check_cast(result.dtype, out.dtype, casting)
    assign(out, ..., result.astype(out.dtype, copy=False))
    return out
