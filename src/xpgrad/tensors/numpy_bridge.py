"""Makes a tensor answer type tests and hash as the NumPy value that it replaces in a transform."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from xpgrad.autodiff.backward import is_view
from xpgrad.autodiff.forward import ForwardBox
from xpgrad.autodiff.modes import running
from xpgrad.autodiff.reverse import TAPE, Node, ReverseBox, next_order
from xpgrad.core.boxes import Box, Shape, Value
from xpgrad.core.capture_api import capturing
from xpgrad.core.devices import host
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import advice, sticky
from xpgrad.ops.view_steps import Slice

if TYPE_CHECKING:
    from xpgrad.tensors.tensor import Tensor


@dataclass
class NumpyCall:
    """A running transform that was given no tensor: its function expects NumPy's values."""

    labels: dict[Shape, Any] = field(default_factory=dict)  # the axes of pandas' objects, by shape
    converted: dict[int, Tensor] = field(default_factory=dict)  # results of np.asarray, by id
    first_order: int = 1  # graph nodes with a higher order were made before pandas took part
    unlabelled: set[Node] = field(default_factory=set)  # nodes known to be free of pandas

    def note(self, data: Any) -> None:
        self.first_order = self.first_order if self.labels else next_order()
        self.labels[data.shape] = data.axes
        for axis in data.axes:  # a sum or a product makes a Series of a DataFrame
            self.labels.setdefault(axis.shape, [axis] if axis is data.index else [])


numpy_call: ContextVar[NumpyCall | None] = ContextVar("numpy_call", default=None)


class LiftedCall(Protocol):
    """The outermost running call of a lifted function: see `dropin/lift/dict_lookups.py`."""

    def note_hash(self, x: Tensor, caller: FrameType) -> None:
        """Record that `caller` hashes `x`, a number that is being differentiated."""


lifted_call: ContextVar[LiftedCall | None] = ContextVar("lifted_call", default=None)
# Set by an explicit `xg.lift`, whose function takes every tensor for an array.
tensors_are_arrays: ContextVar[bool] = ContextVar("tensors_are_arrays", default=False)


def is_real_tensor(x: Tensor) -> bool:
    """Whether the function would have a tensor here also if it were called without a transform.

    So it is with parameters, with the results of xpgrad's functions, and with all that is computed
    from those. Lifted code sees them as tensors, and every other tensor as a NumPy value.
    """
    if (is_real := x._is_real) is None:
        value = x._cell.value
        is_real = not isinstance(value, Box) or value.is_real or value.trace is TAPE
        is_real = is_real or type(x).__name__ != "Tensor"
    return is_real and not tensors_are_arrays.get()


def is_only_compiling() -> bool:
    """Whether tensors replace arrays only because `xg.compile` is recording a call."""
    return capturing.get() is not None and len(running.get()) == 1 and not tensors_are_arrays.get()


def represented_type(x: Tensor) -> type:
    """The type that plain NumPy code would have in place of `x`."""
    if x.ndim or x._is_mutable:
        return np.ndarray
    return type(x.dtype.type().item()) if x._is_weak_scalar else x.dtype.type


def spoofed_class(x: Tensor) -> type:
    """`x.__class__`, which `isinstance` asks for when the real type does not match."""
    if numpy_call.get() is None and (capturing.get() is None or is_real_tensor(x)):
        return type(x)
    caller: Any = sys._getframe(1)
    while (module := str(caller.f_globals.get("__name__"))) in ("abc", "typing"):
        caller = caller.f_back
    is_ours = module.partition(".")[0] == "xpgrad"
    return type(x) if is_ours or x.device != host() else represented_type(x)


def derivative_key(value: Value) -> Hashable:
    """What tells apart equal numbers with different derivatives. Two reads of one element agree."""
    if type(value) is ForwardBox and isinstance(value.tangent, np.ndarray | np.generic):
        return value.trace, value.tangent.tobytes(), derivative_key(value.value)
    if type(value) is not ReverseBox:
        return value.tobytes() if isinstance(value, np.ndarray | np.generic) else id(value)
    node: Any = value.node
    steps = []
    while is_view(node):
        steps += [step.key if type(step) is Slice else step for step in node.params["path"]]
        node = node.parents[0]
    return node, repr(steps)


def scalar_hash(x: Tensor) -> int:
    """The hash of a computed 0-d tensor: that of its number, as for NumPy's scalars.

    In code that was given tensors, one that is being differentiated is a key of its own.
    """
    call, value = lifted_call.get(), x._borrow()
    if type(value) in (ReverseBox, ForwardBox) and not value.trace.finished:
        if call is not None and not is_real_tensor(x):
            call.note_hash(x, sys._getframe(2))
        elif value.trace is TAPE:
            return id(x)
        elif call is not None or numpy_call.get() is None:
            return hash(derivative_key(value))
        else:
            message = "Without lifting, a number that is being differentiated cannot be hashed."
            raise sticky(GradientError(f"{message} {advice()}"))
    number = x._constant().item()
    return hash(number) if number == number else id(x)
