"""Makes a tensor answer type tests and hash as the NumPy value that it replaces in a transform."""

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
from xpgrad.ops.view_steps import Slice

if TYPE_CHECKING:
    from xpgrad.tensors.tensor import Tensor


@dataclass
class NumpyCall:
    """A running transform that was given no tensor: its function expects NumPy's values."""

    labels: dict[Shape, Any] = field(default_factory=dict)  # the axes of pandas' objects, by shape

    def note(self, data: Any) -> None:
        self.labels[data.shape] = data.axes
        for axis in data.axes:  # a sum or a product makes a Series of a DataFrame
            self.labels.setdefault(axis.shape, [])


numpy_call: ContextVar[NumpyCall | None] = ContextVar("numpy_call", default=None)
# The ids of the tensors that take the places of arrays, in a call that also has real tensors.
array_arguments: ContextVar[frozenset[int]] = ContextVar("array_arguments", default=frozenset())


def represented_type(x: Tensor) -> type:
    """The type that plain NumPy code would have in place of `x`."""
    if x.ndim or x._is_mutable:
        return np.ndarray
    return type(x.dtype.type().item()) if x._is_weak_scalar else x.dtype.type


def spoofed_class(x: Tensor) -> type:
    """`x.__class__`, which `isinstance` asks for when the real type does not match."""
    if numpy_call.get() is None and id(x) not in array_arguments.get():
        return type(x)
    caller: Any = sys._getframe(1)
    while (module := str(caller.f_globals.get("__name__"))) in ("abc", "typing"):
        caller = caller.f_back
    is_ours = module.partition(".")[0] == "xpgrad"
    return type(x) if is_ours or x.device != host() else represented_type(x)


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
