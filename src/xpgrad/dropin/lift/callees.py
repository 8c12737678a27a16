"""The hook for calls: what lifted code calls in place of each callee."""

import functools
import operator
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType, MethodWrapperType
from typing import Any

import numpy as np

from xpgrad.core.user_code import package_of
from xpgrad.dropin.lift import numpy_calls
from xpgrad.dropin.lift.access import get_item
from xpgrad.dropin.lift.inlining import class_attribute, hook, rewrite, should_rewrite
from xpgrad.dropin.lift.opaque_calls import (
    INDIFFERENT,
    Function,
    call_compiled,
    call_showing,
    constructors,
    substituted,
    unfollowed,
)
from xpgrad.dropin.lift.root_calls import find_root, is_root_finder
from xpgrad.dropin.numpy.protocols import is_known
from xpgrad.dropin.shadows import find_tensors, shadow_or_self
from xpgrad.dropin.unwrapping import ATOMS
from xpgrad.tensors.tensor import Tensor

SUBSTITUTES: dict[int, Function] = {}  # by id, as a callee need not be hashable

_COMPAT_LINALG = "array_api_compat.numpy.linalg"  # SciPy and others keep copies of it

_CACHE = type(functools.cache(print))
_GETTERS = (operator.itemgetter, operator.attrgetter)
_DISPATCHER = type(np.sum)
_ARRAYS = (Tensor, np.ndarray, np.generic)


def substitutes(*originals: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        SUBSTITUTES.update(dict.fromkeys(map(id, originals), function))
        return function

    return register


@hook
def callee(function: Any) -> Any:
    """Where it can, this returns a twin and not a wrapper, so that recursion goes as deep."""
    if (substitute := SUBSTITUTES.get(id(function))) is not None:
        return substitute
    kind = type(function)
    if kind is FunctionType:
        return _python_function(function)
    if kind is np.ufunc or kind is _DISPATCHER:
        return functools.partial(numpy_calls.call, function)
    if not callable(function):
        return function
    if isinstance(function, type):
        return _class(function)
    if kind is functools.partial:
        return kind(callee(function.func), *function.args, **function.keywords)
    if kind in _GETTERS:
        return functools.partial(_get, function)
    if kind is _CACHE:
        return functools.partial(_call_cached, function)
    if should_rewrite(method := class_attribute(kind, "__call__")):
        return MethodType(callee(method), function)
    return _method_or_compiled(function)


def _python_function(function: Any) -> Function:
    package = package_of(function)
    if function.__name__ == "solve" and str(function.__module__).endswith(_COMPAT_LINALG):
        return functools.partial(numpy_calls.call, np.linalg.solve)  # it calls NumPy's C code
    if package == "numpy" and is_known(function):
        return functools.partial(numpy_calls.call, function)
    if package == "numpy" and function.__module__.startswith("numpy.testing"):
        return functools.partial(call_showing, function)
    if package == "scipy" and is_root_finder(function):
        return functools.partial(find_root, function)
    if package in ("numpy", "scipy"):
        return functools.partial(_call_library, function)
    return rewrite(function) if should_rewrite(function) else unfollowed(function, package)


def _method_or_compiled(function: Any) -> Function:
    kind: Any = type(function)
    is_bound = kind in (MethodType, BuiltinFunctionType, MethodWrapperType)
    owner = function.__self__ if is_bound else None
    if isinstance(owner, _ARRAYS) and not should_rewrite(getattr(function, "__func__", None)):
        return functools.partial(numpy_calls.call_method, owner, function)
    if isinstance(owner, np.ufunc) or (kind is BuiltinFunctionType and is_known(function)):
        return functools.partial(numpy_calls.call, function)
    if type(owner).__name__ == "SuperLU":  # SciPy's sparse factors, which name no module
        return functools.partial(call_compiled, function)
    if kind is MethodType and type(function.__func__).__module__ in INDIFFERENT:
        return MethodType(callee(function.__func__), owner)
    if owner is not None and kind is not MethodType and function.__qualname__ != function.__name__:
        unbound = class_attribute(type(owner), function.__name__)
        if id(unbound) in SUBSTITUTES:
            return MethodType(SUBSTITUTES[id(unbound)], owner)
        home = getattr(function, "__objclass__", None) or getattr(unbound, "__objclass__", None)
        home = home or _compiled_base(owner if isinstance(owner, type) else type(owner))
        return unfollowed(function, package_of(home))
    home = getattr(function, "__objclass__", None)
    if home in (np.ndarray, np.generic):
        return functools.partial(_call_unbound, function)
    return unfollowed(function, package_of(home or function))


def _call_unbound(method: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As in np.ndarray.sum(x)."""
    bound = getattr(x, method.__name__) if isinstance(x, Tensor) else method.__get__(x)
    return callee(bound)(*args, **kwargs)


def _class(kind: type) -> Function:
    if package_of(kind) == "numpy" and is_known(kind):
        return functools.partial(numpy_calls.call, kind)
    if (call := class_attribute(type(kind), "__call__")) is not type.__dict__["__call__"]:
        return MethodType(callee(call), kind)
    if any(map(should_rewrite, constructors(kind))):
        return functools.partial(_construct, kind)
    base = _compiled_base(kind)
    is_inherited = FunctionType not in map(type, constructors(kind))
    is_inherited &= package_of(base) in INDIFFERENT
    return kind if is_inherited and base is not object else unfollowed(kind, package_of(kind))


def _compiled_base(kind: type) -> type:
    """The class whose compiled code makes the instances, such as `dict` for its subclasses."""
    makers = (vars(base).get("__new__") for base in kind.__mro__)
    return next(maker.__self__ for maker in makers if type(maker) is BuiltinFunctionType)  # type: ignore[return-value]


def _construct(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (result := substituted(kind, args, kwargs)) is not NotImplemented:
        return result
    new = kind.__new__
    instance = new(kind) if new is object.__new__ else callee(new)(kind, *args, **kwargs)
    if kind in type(instance).__mro__:
        callee(type(instance).__init__)(instance, *args, **kwargs)
    return instance


def _get(getter: Any, whole: Any, /) -> Any:
    kind, keys = getter.__reduce__()
    if kind is operator.itemgetter:
        parts = [get_item((whole, key)) for key in keys]
    else:
        parts = [functools.reduce(callee(getattr), key.split("."), whole) for key in keys]
    return parts[0] if len(parts) == 1 else tuple(parts)


def _call_cached(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A tensor is no key. An object may hold one, so its method is not cached either."""
    if _is_inert((*args, *kwargs.values())):
        return function(*args, **kwargs)
    attributes = getattr(args and args[0], "__dict__", {})
    _, tensors = find_tensors((*args, *kwargs.values(), *attributes.values()))
    return (callee(function.__wrapped__) if tensors else function)(*args, **kwargs)


def _is_inert(item: Any) -> bool:
    """Whether no tensor can be reached from here."""
    if type(item) in (tuple, list):
        return ATOMS.issuperset(map(type, item)) or all(map(_is_inert, item))
    if type(item) is np.ndarray:
        return item.dtype.kind != "O" and shadow_or_self(item) is item
    return type(item) in ATOMS or isinstance(item, np.dtype)


def _call_library(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """NumPy's and SciPy's Python functions need no hooks for plain arguments."""
    if _is_inert((*args, *kwargs.values())):
        return function(*args, **kwargs)
    result = substituted(function, args, kwargs)
    return rewrite(function)(*args, **kwargs) if result is NotImplemented else result
