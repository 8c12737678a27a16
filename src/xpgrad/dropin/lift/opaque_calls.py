"""Calls of code that gets no hooks: compiled code, xpgrad, and packages that are not rewritten."""

import contextvars
import functools
import sys
import threading
from types import FunctionType, MethodType, ModuleType
from typing import Any

from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import advice, sticky
from xpgrad.core.user_code import is_installed, package_of
from xpgrad.dropin.lift import numpy_calls
from xpgrad.dropin.lift.dict_lookups import call_state
from xpgrad.dropin.lift.entry import lifted
from xpgrad.dropin.lift.hidden_reads import refuse_hidden
from xpgrad.dropin.lift.implicit_calls import showing
from xpgrad.dropin.lift.inline_caches import NUMBERS, clear_caches
from xpgrad.dropin.lift.random_calls import draw
from xpgrad.dropin.lift.rewriting import has_hooks
from xpgrad.dropin.lift.rewritten_functions import Function, class_attribute
from xpgrad.dropin.lift.text import checked, for_display, for_text, forget_shown
from xpgrad.dropin.numpy.operands import map_tensors
from xpgrad.dropin.numpy.registry import name_of
from xpgrad.dropin.shadows import SHADOWS, find_tensors, shadow_or_self, with_shadows
from xpgrad.dropin.unwrapping import (
    as_real,
    concrete_value,
    has_numbers,
    is_captured,
    is_traced,
    untraced_to_numpy,
)
from xpgrad.dropin.wrappers import TracedWrapper
from xpgrad.tensors.numpy_bridge import is_real_tensor
from xpgrad.tensors.to_python import is_followed
from xpgrad.transforms.custom_vjp import custom_vjp

# Modules that are called as they are: they take any object, or look at their caller's frame.
INDIFFERENT = {
    "_abc", "_bisect", "_collections", "_contextvars", "_functools", "_heapq", "_operator",
    "_queue", "_random", "_thread", "_warnings", "_weakref", "abc", "builtins", "collections",
    "dataclasses", "enum", "functools", "importlib", "inspect", "itertools", "operator", "queue",
    "sys", "traceback", "types", "typing", "cytoolz", "optree", "tree",
}  # fmt: skip
# Their callables of these names iterate over an argument, so that must be an array's shadow.
_ITERATING = ("Counter", "UserList", "_make", "fromkeys")
# Modules whose functions return what a user's function returned, such as the transforms.
_PASSING_ON = ("xpgrad.transforms", "xpgrad.compiler", "xpgrad.dropin")
_EVALUATING = ("query", "eval")  # they look up `@name` in their caller's frame
_LOGGING = ("debug", "info", "warning", "error", "exception", "critical", "log")
_DISPLAYING = {"IPython", "logging", "matplotlib", "pprint"}


def opaque_callee(function: Any, package: str) -> Function:
    """What lifted code calls in place of a function of this package that is not rewritten."""
    if package == "xpgrad" or package_of(type(function)) == "xpgrad":
        is_python = type(function) is FunctionType
        module = function.__globals__["__name__"] if is_python else type(function).__module__
        return functools.partial(_call_ours, function, not module.startswith(_PASSING_ON))
    if package in INDIFFERENT and getattr(function, "__name__", "") in _ITERATING:
        return functools.partial(call_iterating, function)
    if package in INDIFFERENT or (package == "pandas" and name_of(function).endswith(_EVALUATING)):
        return function
    if package in _DISPLAYING:
        return functools.partial(call_showing, function)
    if package == "numba" and type(function) is FunctionType:
        return functools.partial(_call_numba, function)
    code = constructors(function) if isinstance(function, type) else (function,)
    is_python = any(type(part) is FunctionType for part in code)
    is_python |= type(class_attribute(type(function), "__call__")) is FunctionType
    return functools.partial(_call_python if is_python else call_compiled, function)


def call_iterating(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call something that reads an array's elements one by one, as `dict.fromkeys` does."""
    return function(*map(shadow_or_self, args), **kwargs)


def constructors(kind: type) -> tuple[Any, ...]:
    return kind.__new__, class_attribute(kind, "__init__")


def substituted(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of xpgrad's version of a routine, or NotImplemented if that is not needed."""
    owner = type(getattr(function, "__self__", None))
    if owner.__module__.startswith("numpy.random"):
        args, kwargs, tensors = numpy_calls.arguments(args, kwargs)
        return draw(function, args, kwargs) if tensors else NotImplemented
    if "scipy" not in sys.modules:  # SciPy's compiled routines often name no package
        return NotImplemented
    from xpgrad.dropin.lift.overwriting import overwrite_arguments
    from xpgrad.dropin.scipy import holds_traced_sparse, substitute_for

    if (substitute := substitute_for(function)) is None:
        return NotImplemented
    args, kwargs, tensors = numpy_calls.arguments(args, kwargs)
    if not tensors and not holds_traced_sparse((args, kwargs)):
        return NotImplemented
    result = substitute(*args, **kwargs)
    overwrite_arguments(function, args, kwargs, result)
    return untraced_to_numpy(result, tensors)


def _handed_over(argument: Any) -> Any:
    """An argument for code without hooks: a callback is lifted, and an array is its shadow."""
    if type(argument) not in (FunctionType, MethodType, functools.partial):
        return with_shadows(argument)
    if package_of(argument) == "xpgrad":
        return argument
    return functools.update_wrapper(lifted(argument), argument, updated=())


def _call_ours(function: Any, makes_tensors: bool, /, *args: Any, **kwargs: Any) -> Any:
    if SHADOWS:
        args, kwargs = with_shadows(args), with_shadows(kwargs)
        if type(function) is custom_vjp or getattr(function, "__name__", "") == "functional_call":
            _check_hidden(function, args, kwargs)  # these run the user's code without hooks
    if makes_tensors and TracedWrapper in map(type, args):
        args = tuple([x.as_tensor() if type(x) is TracedWrapper else x for x in args])
    result = function(*args, **kwargs)
    # An installed library may have taken xpgrad's namespace in place of NumPy's.
    if not makes_tensors or is_installed(sys._getframe(1).f_code.co_filename):
        return result
    is_same = args and result is args[0] and is_captured(result) and not is_real_tensor(result)
    if is_same and getattr(function, "__wrapped__", function).__module__.startswith(
        "xpgrad.tensors"
    ):
        result = result.copy()  # xg.asarray(array) makes a tensor
    return as_real(result, args)


def call_compiled(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call C code, or xpgrad's version of it. C gets no tensor, as it may assume an ndarray."""
    is_safe = not SHADOWS or type(getattr(function, "__self__", None)) is ModuleType
    if is_safe and not kwargs and NUMBERS.types.issuperset(map(type, args)):
        return function(*args)
    result = substituted(function, args, kwargs)
    if result is not NotImplemented:
        return result
    handed, named, tensors = numpy_calls.arguments(args, kwargs)
    if any(is_followed(x) or not (has_numbers(x) or is_captured(x)) for x in tensors):
        raise _refused(function)
    handed, named = map_tensors(concrete_value, handed), map_tensors(concrete_value, named)
    if not _is_pickling(function):
        handed, named = [*map(_handed_over, handed)], {k: _handed_over(x) for k, x in named.items()}
    _check_hidden(function, handed, named)
    return checked(function(*handed, **named), args)


def _is_pickling(function: Any) -> bool:
    """Pickle saves a function by its name, so it must get the function and not a lifted copy."""
    return getattr(function, "__name__", "") in ("dump", "dumps")


def _call_python(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call Python code that is not rewritten. It raises if it converts a traced tensor to NumPy."""
    if _starts_thread(function, args):
        return function(*map(_for_thread, args), **{k: _for_thread(x) for k, x in kwargs.items()})
    args, kwargs = with_shadows(args), with_shadows(kwargs)
    _check_hidden(function, args, kwargs)
    try:
        return checked(function(*args, **kwargs), args)
    except (TypeError, ValueError, AttributeError) as error:
        _, tensors = find_tensors((*args, *kwargs.values()))
        if isinstance(error, GradientError) or not any(map(is_traced, tensors)):
            raise
        raise _refused(function) from error


def _call_numba(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Numba compiles bytecode, so a function that lifted code has defined gets its own back."""
    for item in args:
        for member in vars(item).values() if isinstance(item, type) else (item,):
            if type(member) is FunctionType and has_hooks(member.__code__):
                member.__code__ = member.__code__.co_consts[-1].original
                clear_caches()
    return _call_python(function, *args, **kwargs)


def _starts_thread(function: Any, args: Any) -> bool:
    """Whether a callback will run in a thread. One for another process must stay picklable."""
    owner = type(args[0]).__name__ if args else ""
    is_pool = owner == "ThreadPoolExecutor" and package_of(function) == "concurrent"
    return is_pool or function is threading.Thread


def _for_thread(argument: Any) -> Any:
    """Lift a thread's callback, and pass its gradient errors on to the thread that started it."""
    if (callback := _handed_over(argument)) is argument or not callable(callback):
        return callback
    parent = contextvars.copy_context()

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return callback(*args, **kwargs)
        except GradientError as error:
            raise parent.copy().run(sticky, error) from None

    return run


def _check_hidden(function: Any, args: Any, kwargs: Any) -> None:
    if SHADOWS:
        refuse_hidden(name_of(function), (function, *args, *kwargs.values()))


def _refused(function: Any) -> Exception:
    message = f"{name_of(function)} cannot take a value that is being differentiated."
    return sticky(GradientError(f"{message} {advice()}"))


def call_showing(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call something that only displays, or checks, the numbers."""
    if package_of(function) == "logging" and getattr(function, "__name__", "") in _LOGGING:
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1  # so that it names the user's line
    is_kept = function is print and kwargs.get("file") not in (None, sys.stdout, sys.stderr)
    args = tuple(map(for_text if is_kept else for_display, args))
    start = len(call_state().just_formatted)
    try:
        with showing():
            return function(*args, **{name: for_display(x) for name, x in kwargs.items()})
    finally:
        if not is_kept:
            forget_shown(since=start)
