"""The hook for calls: what lifted code calls in place of each callee."""

import functools
import itertools
import operator
import sys
import weakref
from abc import ABCMeta
from collections import OrderedDict
from collections.abc import Callable
from random import Random
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np

from xpgrad.core.user_code import package_of
from xpgrad.dropin import wrappers
from xpgrad.dropin.lift import caches, dict_lookups, numpy_calls
from xpgrad.dropin.lift.inline_caches import Site, TypeTable, cached
from xpgrad.dropin.lift.items import get_item, iterable
from xpgrad.dropin.lift.opaque_calls import (
    INDIFFERENT,
    call_compiled,
    call_iterating,
    call_showing,
    constructors,
    opaque_callee,
    substituted,
)
from xpgrad.dropin.lift.rewriting import has_hooks
from xpgrad.dropin.lift.rewritten_functions import (
    Function,
    class_attribute,
    hook,
    rewrite,
    rewritten,
    should_rewrite,
    was_rewritten_for_user,
)
from xpgrad.dropin.lift.text import checked
from xpgrad.dropin.lift.trampolines import note_class
from xpgrad.dropin.numpy.protocols import is_known
from xpgrad.dropin.shadows import SHADOWS, find_tensors, referent, shadow_or_self
from xpgrad.dropin.unwrapping import ATOMS, CONTAINERS
from xpgrad.tensors.numpy_bridge import tensors_are_arrays
from xpgrad.tensors.tensor import Tensor

SUBSTITUTES: dict[int, Function] = {}  # by id, as a callee need not be hashable
_resolved: dict[int, Function] = {}  # the same for NumPy's and xpgrad's functions, once called

_COMPAT_LINALG = "array_api_compat.numpy.linalg"  # SciPy and other packages vendor this module

_CACHE = type(functools.cache(print))
_GETTERS = (operator.itemgetter, operator.attrgetter, operator.methodcaller)
# Callees that a call site may keep. Other callables are made anew for each call, or may change.
_LASTING = {FunctionType, BuiltinFunctionType, np.ufunc, type(np.sum), type, ABCMeta, _CACHE}
_LASTING |= {functools.partial, *_GETTERS}
_CALL_AS_IT_IS = functools.partial(operator.call)  # marks a callee as resolved
_ARRAYS = (Tensor, np.ndarray, np.generic)


def substitutes(*originals: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        SUBSTITUTES.update(dict.fromkeys(map(id, originals), function))
        return function

    return register


@hook
def callee(function: Any) -> Any:
    """What lifted code calls in place of `function`.

    For a Python function that is its rewritten copy, not a wrapper, so recursion goes as deep.
    """
    if (known := SUBSTITUTES.get(id(function)) or _resolved.get(id(function))) is not None:
        return known
    kind = type(function)
    if kind is FunctionType:
        return rewrite(function) if was_rewritten_for_user(function) else _python_function(function)
    if kind is np.ufunc or kind is numpy_calls.DISPATCHER:
        return _remembered(function, functools.partial(numpy_calls.call, function))
    if kind is MethodType or kind is BuiltinFunctionType:
        return _method_or_compiled(function)
    if not callable(function):
        return function
    if kind is weakref.CallableProxyType:
        return callee(referent(function))
    if isinstance(function, type):
        return _class(function)
    return _callable_object(function)


@hook
def cache_callee(function: Any, site: Site) -> Any:
    """Look up what runs in place of `function`, and cache that at the call site.

    A bound method is not cached, since that would keep its owner alive.
    """
    kind = type(function)
    if kind is FunctionType and has_hooks(function.__code__):  # lifted code has defined it
        site.filled().callee = entry = function, rewrite(function)
        return entry[1]
    if kind not in _LASTING:
        method = _CALL_METHODS[kind]
        return callee(function) if method is None else MethodType(method, function)
    owner = function.__self__ if kind is BuiltinFunctionType else None
    if type(owner) is np.ndarray:
        is_plain = not owner.dtype.hasobject and (not SHADOWS or shadow_or_self(owner) is owner)
        if is_plain and not site.arguments:
            return function
        return functools.partial(numpy_calls.call_method, owner, function)
    if type(owner) in CONTAINERS:
        substitute = _compiled_member(type(owner), function.__name__)[0]
        return function if substitute is None else MethodType(substitute, owner)
    target = callee(function)
    if owner is None or isinstance(owner, ModuleType | Random):
        is_permanent = id(function) in SUBSTITUTES or id(function) in _resolved
        (site if is_permanent else site.filled()).callee = function, target
        if id(function) in SUBSTITUTES or getattr(target, "func", None) is numpy_calls.call:
            site.native = None if function in numpy_calls.UNFILLED else function
    return target


def _call_method(kind: type) -> Function | None:
    method = class_attribute(kind, "__call__")
    return callee(method) if should_rewrite(method) else None


_CALL_METHODS = TypeTable(_call_method)


@hook
def cache_method(method: MethodType, site: Site) -> tuple[Any, Any]:
    """The first argument and the function for a call of a bound method."""
    if type(target := callee(method)) is not MethodType:
        return target, _CALL_AS_IT_IS
    site.filled().callee = method.__func__, target.__func__
    return target.__self__, target.__func__


@hook
def plain_owners(name: str) -> set[type]:
    """The built-in containers whose method of this name runs as it is."""
    kinds = (kind for kind in CONTAINERS if not kind.__dictoffset__)  # no instance can override
    methods = {kind: class_attribute(kind, name) for kind in kinds}
    methods = {kind: f for kind, f in methods.items() if type(f) is MethodDescriptorType}
    return {kind for kind, f in methods.items() if id(f) not in SUBSTITUTES or f in _DICT_READS}


@hook
def dict_read(method: Any) -> Any:
    return _DICT_READS.get(method, method) if type(method) is MethodDescriptorType else method


_DICT_READS: dict[Any, Function] = {
    getattr(kind, name): substitute
    for kind in (dict, OrderedDict)
    for name, substitute in dict_lookups.METHODS.items()
}
SUBSTITUTES.update({id(method): substitute for method, substitute in _DICT_READS.items()})
substitutes(np.errstate)(np.errstate)
substitutes(_CACHE.cache_clear)(caches.clear_cached)


def _remembered(function: Any, target: Function) -> Function:
    """Cache the target permanently if the function is a module's attribute, and so never freed."""
    module = sys.modules.get(getattr(function, "__module__", None) or "numpy")
    if getattr(module, "__dict__", {}).get(function.__name__) is function:
        _resolved[id(function)] = target
    return target


def _callable_object(function: Any) -> Function:
    kind = type(function)
    if kind is functools.partial:
        return kind(callee(function.func), *function.args, **function.keywords)
    if kind in _GETTERS:
        return functools.partial(_get, function)
    if kind is _CACHE:
        return functools.partial(caches.call_cached, function)
    if (method := _CALL_METHODS[kind]) is not None:
        return MethodType(method, function)
    return _method_or_compiled(function)


def _python_function(function: Any) -> Function:
    package = package_of(function)
    if package == "xpgrad" and not should_rewrite(function):
        return _remembered(function, opaque_callee(function, package))
    if function.__name__ == "array_namespace":
        return functools.partial(_array_namespace, function)
    if function.__name__ == "solve" and str(function.__module__).endswith(_COMPAT_LINALG):
        return functools.partial(numpy_calls.call, np.linalg.solve)  # it calls NumPy's C code
    if package == "numpy" and is_known(function):
        return functools.partial(numpy_calls.call, function)
    if package == "numpy" and function.__module__.startswith("numpy.testing"):
        return functools.partial(call_showing, function)
    if package in ("numpy", "scipy"):
        return functools.partial(_call_library, function)
    if not should_rewrite(function):
        return opaque_callee(function, package)
    rewritten(function.__code__).co_consts[-1].is_users = True
    return rewrite(function)


def _method_or_compiled(function: Any) -> Function:
    kind: Any = type(function)
    is_bound = kind in (MethodType, BuiltinFunctionType, MethodWrapperType)
    owner = function.__self__ if is_bound else None
    if type(owner) in (Tensor, np.ndarray) or (
        isinstance(owner, _ARRAYS) and not should_rewrite(getattr(function, "__func__", None))
    ):
        return functools.partial(numpy_calls.call_method, owner, function)
    if isinstance(owner, np.ufunc) or (kind is BuiltinFunctionType and is_known(function)):
        return functools.partial(numpy_calls.call, function)
    if kind is MethodType and str(type(owner).__module__).startswith("numpy.random"):
        return MethodType(functools.partial(_draw, function.__func__), owner)
    if type(owner).__name__ == "SuperLU":  # SciPy's sparse factors, which name no module
        return functools.partial(call_compiled, function)
    if kind is MethodType and type(function.__func__).__module__ in INDIFFERENT:
        return MethodType(callee(function.__func__), owner)
    if owner is not None and kind is not MethodType and function.__qualname__ != function.__name__:
        return _compiled_method(function, owner)
    home = getattr(function, "__objclass__", None)
    if home in (np.ndarray, np.generic):
        return functools.partial(_call_unbound, function)
    return opaque_callee(function, package_of(home or function))


def _compiled_method(function: Any, owner: Any) -> Function:
    if owner is itertools.chain:  # from_iterable
        return lambda parts: function(map(iterable, iterable(parts)))
    substitute, package = _compiled_member(type(owner), function.__name__)
    if substitute is not None:
        return MethodType(substitute, owner)
    if package is None:  # a class method
        package = package_of(_compiled_base(owner if isinstance(owner, type) else type(owner)))
    return opaque_callee(function, package)


@cached
def _compiled_member(kind: type, name: str) -> tuple[Function | None, str | None]:
    """A compiled method's substitute and package. Overrides are skipped, as `super()` does."""
    members = (vars(base).get(name) for base in kind.__mro__)
    unbound = next((x for x in members if x and type(x) is not FunctionType), None)
    home = getattr(unbound, "__objclass__", None)
    return SUBSTITUTES.get(id(unbound)), home and ("" if home is memoryview else package_of(home))


def _draw(function: Any, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if ATOMS.issuperset(map(type, (*args, *kwargs.values()))):
        return function(generator, *args, **kwargs)
    return call_compiled(MethodType(function, generator), *args, **kwargs)


def _array_namespace(function: Any, /, *arrays: Any, **options: Any) -> Any:
    """Code that is written for the Array API gets xpgrad's, except under an explicit `xg.lift`."""
    arrays, tensors = find_tensors(arrays)
    if not tensors or tensors_are_arrays.get():
        return rewrite(function)(*arrays, **options)
    is_numeric = [type(x) is np.ndarray and x.dtype.kind in "biufc" for x in arrays]
    kept = [x for x, is_array in zip(arrays, is_numeric, strict=True) if not is_array]
    return function(*kept, **options)


def _call_unbound(method: Any, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A method that is called through its class, as in `np.ndarray.sum(x)`."""
    bound = getattr(x, method.__name__) if isinstance(x, Tensor) else method.__get__(x)
    return callee(bound)(*args, **kwargs)


def _class(kind: type) -> Function:
    note_class(kind)
    if kind is np.ndarray:
        make = opaque_callee(kind, "numpy")
        return lambda *args, **kwargs: numpy_calls.repeatable(make(*args, **kwargs))
    if package_of(kind) == "numpy" and is_known(kind):
        return functools.partial(numpy_calls.call, kind)
    if (call := class_attribute(type(kind), "__call__")) is not type.__dict__["__call__"]:
        return MethodType(callee(call), kind)
    if package_of(kind.__new__).startswith("namedtuple_") and kind.__init__ is object.__init__:  # type: ignore[misc]
        return kind
    if any(map(should_rewrite, constructors(kind))):
        return _constructor(kind)
    base = _compiled_base(kind)
    is_inherited = FunctionType not in map(type, constructors(kind))
    is_inherited &= package_of(base) in INDIFFERENT
    if is_inherited and base in CONTAINERS and kind is not base:
        return functools.partial(call_iterating, kind)
    return kind if is_inherited and base is not object else opaque_callee(kind, package_of(kind))


def _compiled_base(kind: type) -> type:
    """The class whose compiled code makes the instances, such as `dict` for its subclasses."""
    makers = (vars(base).get("__new__") for base in kind.__mro__)
    return next(maker.__self__ for maker in makers if type(maker) is BuiltinFunctionType)  # type: ignore[return-value]


def _constructor(kind: Any) -> Function:
    """What `kind(...)` does, with hooks in `__new__` and `__init__`."""
    new = None if kind.__new__ is object.__new__ else callee(kind.__new__)
    initialize, is_scipys = callee(kind.__init__), package_of(kind) == "scipy"

    def construct(*args: Any, **kwargs: Any) -> Any:
        if is_scipys and (result := substituted(kind, args, kwargs)) is not NotImplemented:
            return result
        instance = object.__new__(kind) if new is None else new(kind, *args, **kwargs)
        if type(instance) is kind:
            initialize(instance, *args, **kwargs)
        elif kind in type(instance).__mro__:
            callee(type(instance).__init__)(instance, *args, **kwargs)
        return instance

    return construct


def _get(getter: Any, whole: Any, /) -> Any:
    kind, keys = getter.__reduce__()
    if type(getter) is operator.methodcaller:  # with keywords, `kind` is a partial with the name
        name, *args = getattr(kind, "args", ()) + keys
        return callee(callee(getattr)(whole, name))(*args, **getattr(kind, "keywords", {}))
    if kind is operator.itemgetter:
        parts = [get_item(whole, key) for key in keys]
    else:
        parts = [functools.reduce(callee(getattr), key.split("."), whole) for key in keys]
    return parts[0] if len(parts) == 1 else tuple(parts)


def _is_plain(item: Any) -> bool:
    """Whether the argument can hold no tensor."""
    if type(item) in (tuple, list):
        return ATOMS.issuperset(map(type, item)) or all(map(_is_plain, item))
    if type(item) is np.ndarray:
        return item.dtype.kind != "O" and shadow_or_self(item) is item
    return type(item) in ATOMS or isinstance(item, np.dtype)


def _call_library(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """NumPy's and SciPy's Python functions need no hooks for plain arguments."""
    if _is_plain((*args, *kwargs.values())):
        return checked(function(*args, **kwargs), args)
    if package_of(function) == "scipy":
        return _call_scipy(function, args, kwargs)
    if function.__module__.startswith("numpy.ma") and wrappers.has_traced(
        (*args, *kwargs.values())
    ):
        if function.__name__ == "__call__":  # most of np.ma's functions are objects
            function, args = args[0], args[1:]
        return wrappers.call(function, *args, **kwargs)
    return rewrite(function)(*args, **kwargs)


def _call_scipy(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from xpgrad.dropin.scipy.shortcuts import call_scipy
    from xpgrad.dropin.scipy.solvers import solver_for

    if (solver := solver_for(function)) is not None:
        return solver(*args, **kwargs)
    if (result := substituted(function, args, kwargs)) is not NotImplemented:
        return result
    return call_scipy(function, rewrite(function), args, kwargs)
