"""What runs when C code calls a method, as `sorted` calls `__lt__` and `np.sum` calls `__add__`.

The original would read an array and miss its shadow, so `trampolines` sends such calls here.
"""

import contextlib
import enum
import functools
import traceback
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any

from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import retract, sticky
from xpgrad.dropin.lift.dict_lookups import assigns
from xpgrad.dropin.lift.rewriting import has_hooks
from xpgrad.dropin.lift.rewritten_functions import Function, lifted_line, rewrite, with_code
from xpgrad.dropin.lift.text import for_display
from xpgrad.dropin.shadows import shadow_or_self
from xpgrad.dropin.unwrapping import concrete_value
from xpgrad.tensors.numpy_bridge import lifted_call
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.to_python import is_followed

_CONVERSIONS = {"__array__", "__complex__", "__float__"}  # C takes no tensor from these
# The results of these have no derivative.
_TEXT_AND_HASH = {"__format__", "__hash__", "__repr__", "__str__"}
_PREDICATES = {"__bool__", "__eq__", "__ge__", "__gt__", "__le__", "__len__", "__lt__", "__ne__"}

# LIFTED runs the rewritten copy, SHOWING also drops its result's derivative, ORIGINAL has no hooks.
_Mode = enum.Enum("_Mode", "LIFTED SHOWING ORIGINAL")
_mode = ContextVar("implicit_calls", default=_Mode.LIFTED)


class ConversionError(GradientError):
    """C code has asked an object for numbers that have derivatives."""

    kind: type | None = None  # the object's class, if it was asked for an array


@contextlib.contextmanager
def showing() -> Iterator[None]:
    """In this block C code only displays the results of methods, and so gets their numbers."""
    token = _mode.set(_Mode.SHOWING)
    try:
        yield
    finally:
        _mode.reset(token)


class TrampolineTarget:
    """What one method's trampoline calls."""

    def __init__(self, method: FunctionType, name: str) -> None:
        self.method: Any = weakref.ref(method)  # the garbage collector does not look into code
        self.code, self.name = method.__code__, name
        self.copy: Function | None = None  # with hooks; kept only while the trampoline is in place

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a method's code for another process, where the original is to run."""
        return functools.partial, (with_code(self.method(), self.code),)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (mode := _mode.get()) is _Mode.ORIGINAL or lifted_call.get() is None:  # another thread
            return with_code(self.method(), self.code)(*args, **kwargs)
        self.copy = copy = self.copy or rewrite(self.method())
        token = _mode.set(_Mode.LIFTED)
        try:
            result = copy(*args, **kwargs)
        except GradientError as error:
            if not self._needs_no_derivative(error):
                raise
            retract(error)
            _mode.set(_Mode.ORIGINAL)
            return self(*args, **kwargs)
        finally:
            _mode.reset(token)
        if mode is _Mode.SHOWING:
            return for_display(result)
        return self._numbers(result, args[0]) if self.name in _CONVERSIONS else result

    def _needs_no_derivative(self, error: Exception) -> bool:
        """Whether the method may hand numbers to compiled code, as `hash(array.tobytes())` does.

        A predicate may not if it was about to store something, such as a cached cost to sort by.
        """
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        stores = any(assigns(frame) for frame in frames if has_hooks(frame.f_code))
        return self.name in _TEXT_AND_HASH or (self.name in _PREDICATES and not stores)

    def _numbers(self, result: Any, owner: object) -> Any:
        if not isinstance(x := shadow_or_self(result), Tensor) or not is_followed(x):
            return concrete_value(result)
        error = ConversionError(
            f"At {lifted_line()}: compiled code calls the special method {self.code.co_qualname}, "
            "and would lose the derivative of its result. Convert the object first, with "
            "np.asarray or float."
        )
        error.kind = type(owner) if self.name == "__array__" else None
        raise sticky(error)
