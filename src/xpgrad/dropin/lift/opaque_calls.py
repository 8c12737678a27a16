"""Calls of code that gets no hooks: compiled code, xpgrad itself, and what is not entered."""

import functools
import operator
import sys
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import advice, sticky
from xpgrad.core.user_code import package_of
from xpgrad.dropin.lift import numpy_calls
from xpgrad.dropin.lift.entry import lifted
from xpgrad.dropin.lift.inlining import class_attribute
from xpgrad.dropin.lift.operators import for_display
from xpgrad.dropin.lift.random_calls import draw
from xpgrad.dropin.numpy.operands import map_tensors
from xpgrad.dropin.numpy.registry import name_of
from xpgrad.dropin.shadows import SHADOWS, find_tensors, shadow_or_self
from xpgrad.dropin.unwrapping import concrete_value, has_numbers, is_traced, untraced_to_numpy
from xpgrad.tensors.to_python import is_followed

Function = Callable[..., Any]

# These store, compare and pass on any object, or they look at their caller's frame.
INDIFFERENT = {
    "_abc", "_bisect", "_collections", "_contextvars", "_functools", "_heapq", "_operator",
    "_queue", "_thread", "_warnings", "_weakref", "abc", "builtins", "collections", "dataclasses",
    "enum", "functools", "importlib", "inspect", "itertools", "operator", "queue", "sys",
    "traceback", "types", "typing",
}  # fmt: skip
_DISPLAYING = {"IPython", "logging", "matplotlib", "pprint"}


def unfollowed(function: Any, package: str) -> Function:
    if package in INDIFFERENT:
        return function
    if package in _DISPLAYING:
        return functools.partial(call_showing, function)
    if package == "xpgrad":
        return functools.partial(_call_ours, function)
    code = constructors(function) if isinstance(function, type) else (function,)
    is_python = any(type(part) is FunctionType for part in code)
    is_python |= type(class_attribute(type(function), "__call__")) is FunctionType
    return functools.partial(_call_unentered if is_python else call_compiled, function)


def constructors(kind: type) -> tuple[Any, ...]:
    return kind.__new__, class_attribute(kind, "__init__")


def substituted(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of our own version of a routine, if it has one and gets a tensor."""
    owner = type(getattr(function, "__self__", None))
    if owner.__module__.startswith("numpy.random"):
        args, kwargs, tensors = numpy_calls.arguments(args, kwargs)
        return draw(function, args, kwargs) if tensors else NotImplemented
    if "scipy" not in sys.modules:  # its compiled routines often name no package
        return NotImplemented
    from xpgrad.dropin.scipy import holds_traced_sparse, substitute_for

    if (substitute := substitute_for(function)) is None:
        return NotImplemented
    args, kwargs, tensors = numpy_calls.arguments(args, kwargs)
    if not tensors and not holds_traced_sparse((args, kwargs)):
        return NotImplemented
    return untraced_to_numpy(substitute(*args, **kwargs), tensors)


def _handed_over(argument: Any) -> Any:
    is_function = type(argument) in (FunctionType, MethodType, functools.partial)
    is_ours = is_function and package_of(argument) == "xpgrad"
    return lifted(argument) if is_function and not is_ours else shadow_or_self(argument)


def _call_ours(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    def handed(x: Any) -> Any:
        return find_tensors(x)[0] if type(x) in (list, tuple) else _handed_over(x)

    function = _lifted_inside(function)
    return function(*map(handed, args), **{name: handed(x) for name, x in kwargs.items()})


def _lifted_inside(transformed: Any) -> Any:
    """`grad(lift(f))` for a `grad(f)` or a `checkpoint(f)` that was made before the lifted call."""
    inner = getattr(transformed, "__wrapped__", None)
    if inner is None or str(transformed.__module__).startswith("xpgrad"):
        return transformed
    if type(transformed) is not FunctionType or not transformed.__closure__:
        return transformed

    def replaced(cell: CellType) -> CellType:
        if cell.cell_contents is inner:
            return CellType(lifted(inner))
        is_on_the_way = getattr(cell.cell_contents, "__wrapped__", None) is inner
        return CellType(_lifted_inside(cell.cell_contents)) if is_on_the_way else cell

    if transformed.__code__ is lifted(inner).__code__:
        return transformed
    closure = tuple(map(replaced, transformed.__closure__))
    return FunctionType(transformed.__code__, transformed.__globals__, closure=closure)


def call_compiled(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """No tensor gets through: C code may trust its Python wrapper to have made it an ndarray."""
    result = substituted(function, args, kwargs)
    if result is not NotImplemented:
        return result
    handed, named, tensors = numpy_calls.arguments(args, kwargs)
    if any(is_followed(x) or not has_numbers(x) for x in tensors):
        raise _refused(function)
    handed, named = map_tensors(concrete_value, handed), map_tensors(concrete_value, named)
    return function(*map(_handed_over, handed), **{k: _handed_over(x) for k, x in named.items()})


def _call_unentered(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Python code without hooks may still work on tensors, which refuse it their numbers."""
    args, kwargs = _with_shadows(args), _with_shadows(kwargs)
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError, AttributeError) as error:
        _, tensors = find_tensors((*args, *kwargs.values()))
        if isinstance(error, GradientError) or not any(map(is_traced, tensors)):
            raise
        raise _refused(function) from error


def _with_shadows(item: Any, depth: int = 3) -> Any:
    """Also inside containers, as pandas would take the marked NaN for a missing value."""
    if not SHADOWS or not depth or type(item) not in (list, tuple, dict):
        return shadow_or_self(item)
    old = list(item.values() if type(item) is dict else item)
    new = [_with_shadows(part, depth - 1) for part in old]
    if all(map(operator.is_, old, new)):
        return item
    return dict(zip(item, new, strict=True)) if type(item) is dict else type(item)(new)


def _refused(function: Any) -> Exception:
    message = f"{name_of(function)} cannot take a value that is being differentiated."
    return sticky(GradientError(f"{message} {advice()}"))


def call_showing(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call something that only displays, or checks, the numbers."""
    return function(*map(for_display, args), **{name: for_display(x) for name, x in kwargs.items()})
