"""Under a transform, tensors run through code that was written for NumPy's and pandas' values.

Where such code would quietly do something else with a tensor, it gets NumPy's answer or an error.
"""

from __future__ import annotations

import sys
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from xpgrad.autodiff.backward import is_view
from xpgrad.autodiff.forward import ForwardBox
from xpgrad.autodiff.reverse import ReverseBox
from xpgrad.core.boxes import Shape, Value
from xpgrad.core.devices import host
from xpgrad.core.sticky_errors import sticky
from xpgrad.ops.view_steps import Slice

if TYPE_CHECKING:
    from xpgrad.tensors.tensor import Tensor


@dataclass
class NumpyCall:
    """A running transform that was given no tensor, so that its function need not know of them."""

    labels: dict[Shape, Any] = field(default_factory=dict)  # the axes of pandas' objects, by shape

    def note(self, data: Any) -> None:
        self.labels[data.shape] = data.axes
        for axis in data.axes:  # a sum or a product makes a Series of a DataFrame
            self.labels.setdefault(axis.shape, [])


numpy_call: ContextVar[NumpyCall | None] = ContextVar("numpy_call", default=None)
# The ids of the tensors that take the places of arrays, in a call that also has real tensors.
array_arguments: ContextVar[frozenset[int]] = ContextVar("array_arguments", default=frozenset())


def type_stood_for(x: Tensor) -> type:
    if x.ndim or x._is_mutable:
        return np.ndarray
    return type(x.dtype.type().item()) if x._is_weak_scalar else x.dtype.type


def spoofed_class(x: Tensor) -> type:
    """`x.__class__`, which `isinstance` asks for when the real type does not match."""
    if numpy_call.get() is None and id(x) not in array_arguments.get():
        return type(x)
    asker: Any = sys._getframe(1)
    while (module := str(asker.f_globals.get("__name__"))) in ("abc", "typing"):
        asker = asker.f_back
    is_ours = module.partition(".")[0] == "xpgrad"
    return type(x) if is_ours or x.device != host() else type_stood_for(x)


def traced_hash(value: Value) -> int:
    """Equal numbers with different derivatives must be different keys, or a cache would mix them
    up. Two reads of one element are the same key."""
    if type(value) is ForwardBox and isinstance(value.tangent, np.ndarray | np.generic):
        return hash((value.trace, value.tangent.tobytes(), traced_hash(value.value)))
    if type(value) is not ReverseBox:
        return hash(value.tobytes()) if isinstance(value, np.ndarray | np.generic) else id(value)
    node: Any = value.node
    steps = []
    while is_view(node):
        steps += [cut.key if type(cut) is Slice else cut for cut in node.params["path"]]
        node = node.parents[0]
    return hash((node, repr(steps)))


# pandas

_REDUCTIONS = ("all", "any", "cumprod", "cumsum", "max", "mean", "min", "prod", "std", "sum", "var")


def check_pandas_operand(data: Any) -> None:
    """Note an operand that is about to become a bare array, if it is one of pandas'."""
    if not hasattr(data, "iloc") or (call := numpy_call.get()) is None:
        return
    if np.any(np.asarray(data.isna())):
        raise _unlike_pandas("pandas would skip the missing values, and tensors do not")
    for old, new in zip(call.labels.get(data.shape, ()), data.axes, strict=False):
        if not old.equals(new) and old.isin(new).any():
            raise _unlike_pandas("pandas would align these by label, and tensors go by position")
    call.note(data)


def check_reduction(x: Tensor, name: str, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    """Refuse a method whose defaults differ in pandas, if `x` may stand for one of its objects."""
    call = numpy_call.get()
    if call is None or name not in _REDUCTIONS or x.shape not in call.labels:
        return
    asker = sys._getframe(2).f_globals.get("__name__")  # who called the method
    if str(asker).partition(".")[0] in ("numpy", "scipy", "xpgrad"):
        return
    if name in ("std", "var") and "ddof" not in keywords:
        raise _unlike_pandas(f".{name}() has ddof=1 in pandas and 0 in NumPy. Pass ddof=")
    if x.ndim == 2 and not args and "axis" not in keywords:
        raise _unlike_pandas(f".{name}() has axis=0 in pandas and None in NumPy. Pass axis=")


def _unlike_pandas(difference: str) -> Exception:
    message = (
        f"A Series or a DataFrame that meets a traced value becomes a tensor. But {difference}. "
        "To compute as NumPy does, call .to_numpy() on it first."
    )
    return sticky(TypeError(message))
