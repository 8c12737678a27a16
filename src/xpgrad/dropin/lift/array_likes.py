"""Users' objects that NumPy converts with `__array__`, or whose own methods it calls."""

import inspect
import operator
import weakref
from typing import Any

import numpy as np

from xpgrad.core.sticky_errors import first_sticky, retract
from xpgrad.core.user_code import is_library
from xpgrad.dropin.lift.hidden_reads import check_converted, check_operand
from xpgrad.dropin.lift.implicit_calls import ConversionError
from xpgrad.dropin.lift.rewritten_functions import Function, special_method
from xpgrad.dropin.shadows import referent, shadow_or_self
from xpgrad.dropin.unwrapping import ATOMS
from xpgrad.tensors.tensor import Tensor

_METHOD_NAMES = {np.amax: "max", np.amin: "min", np.around: "round"}


def via_array_method(x: Any) -> Any:
    """The result of `x.__array__()` if that is a tensor, and otherwise `x`."""
    if type(x) in ATOMS or isinstance(x, Tensor | np.ndarray):
        return x
    if type(x) in (list, tuple):
        return x if not x or not hasattr(x[0], "__array__") else type(x)(map(via_array_method, x))
    if hasattr(x, "__array_ufunc__") or hasattr(x, "__array_function__"):
        return check_operand(x)
    if (method := special_method(type(x), "__array__")) is None:
        return check_operand(check_converted(x, "__float__", "__getitem__"))
    array = shadow_or_self(method(x))
    return array if isinstance(array, Tensor) else x


def converting(function: Function, /, *args: Any) -> Any:
    """Call `function`. If NumPy asks an object in `args` for an array that has derivatives, call
    it again with the tensor in that object's place. Only NumPy knows what it will convert."""
    try:
        return function(*args)
    except Exception:
        error = first_sticky()  # which may have been wrapped in another error
        if not isinstance(error, ConversionError) or hasattr(error.kind, "__array_wrap__"):
            raise
        if error.kind is None or (converted := _converted(args, error.kind)) is args:
            raise
        retract(error)
    return converting(function, *converted)


def _converted(x: Any, kind: type) -> Any:
    """Nested arguments, with an array or a tensor in place of each instance of `kind`."""
    if isinstance(x, kind) and (method := special_method(kind, "__array__")):
        return shadow_or_self(method(x))
    if type(x) not in (list, tuple, dict):
        return x
    old = [*x.values()] if type(x) is dict else x
    new = [_converted(part, kind) for part in old]
    if all(map(operator.is_, old, new)):
        return x
    return dict(zip(x, new, strict=True)) if type(x) is dict else type(x)(new)


def defers_to_method(function: Any, x: Any) -> bool:
    """Whether a NumPy function calls a method of the user's, as `np.mean` calls `mean`."""
    kind = type(referent(x) if type(x) is weakref.ProxyType else x)
    if hasattr(kind, "__array_function__"):
        return False
    method = special_method(kind, _METHOD_NAMES.get(function, function.__name__))
    if method is None or is_library(method):
        return False
    home = getattr(inspect.unwrap(function), "__globals__", {}).get("__name__", "")
    # If the method rejects NumPy's options, NumPy converts the object after all.
    parameters = inspect.signature(method).parameters.values()
    takes_options = any(p.name == "out" or p.kind == p.VAR_KEYWORD for p in parameters)
    return takes_options and home.endswith(".fromnumeric")
