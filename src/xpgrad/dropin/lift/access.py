"""Hooks for items, attributes and iteration."""

from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np

from xpgrad.core.devices import host
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import advice, sticky
from xpgrad.dropin.lift.inlining import (
    HOOKS,
    class_attribute,
    hook,
    rewrite,
    rewritten_method,
    should_rewrite,
)
from xpgrad.dropin.shadows import SHADOWS, destination, find_tensors, shadow_or_self
from xpgrad.dropin.unwrapping import ATOMS, as_number, concrete_value, empty_example, is_traced
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.numpy_bridge import represented_type
from xpgrad.tensors.tensor import Tensor

_CONTAINERS = frozenset({list, tuple, dict, set, str, range, ModuleType})
_PLAIN_MEMBERS = (NoneType, FunctionType)
_VIEWS = frozenset({"T", "mT", "real", "imag", "flat"})
_MEMORY = frozenset({"ctypes", "data", "__array_interface__", "__array_struct__"})


def get_item(pair: tuple[Any, Any]) -> Any:
    whole, key = pair
    if type(whole) in _CONTAINERS:
        return whole[key]
    if type(whole) is np.flatiter:
        whole = get_attribute((whole.base, "flat"))
    if isinstance(whole, np.ndarray):
        whole = shadow_or_self(whole) if SHADOWS else whole
        if type(key) is not int and type(whole) is np.ndarray:
            _, indices = find_tensors(key)
            if any(is_traced(index) or index.device != host() for index in indices):
                whole = asarray(whole, device=indices[0].device, copy=True)
    elif isinstance(whole, Tensor):
        if whole._is_weak_scalar:
            return empty_example(whole)[key]  # for its error, which code may be waiting for
    elif method := rewritten_method(whole, "__getitem__"):
        return method(key)
    return whole[key]


HOOKS.update(SUBSCR=get_item, shadow_or_self=shadow_or_self)


@hook
def set_item(triple: tuple[Any, Any, Any]) -> None:
    value, whole, key = triple
    if type(whole) is np.flatiter:
        target, value = destination(whole.base, value)
        target.flat[key] = value
    elif isinstance(whole, np.ndarray | Tensor):
        target, value = destination(whole, value)
        target[key] = value
    elif type(whole) is list:
        whole[key] = iterable(value) if type(key) is slice else value
    elif type(whole) is not dict and (method := rewritten_method(whole, "__setitem__")):
        method(key, value)
    else:
        whole[key] = value


@hook
def get_attribute(pair: tuple[Any, str]) -> Any:
    owner, name = pair
    kind = type(owner)
    if kind in _CONTAINERS or kind in ATOMS:
        return getattr(owner, name)
    if isinstance(owner, np.ndarray) and (name in _VIEWS or name in _MEMORY):
        owner = shadow_or_self(owner)
    if isinstance(owner, Tensor):
        return _tensor_attribute(owner, name)
    if (fallback := rewritten_method(owner, "__getattr__")) is None:
        return _own_attribute(owner, name, getattr)
    try:
        return _own_attribute(owner, name, class_attribute(kind, "__getattribute__"))
    except AttributeError:
        return fallback(name)


def _own_attribute(owner: Any, name: str, look_up: Callable[[Any, str], Any]) -> Any:
    """Properties and other descriptors are Python code, which needs hooks too."""
    found = class_attribute(type(owner), name)
    if type(found) is property and should_rewrite(found.fget):
        return rewrite(found.fget)(owner)
    getter = None if type(found) in _PLAIN_MEMBERS else rewritten_method(found, "__get__")
    if getter and (hasattr(found, "__set__") or name not in getattr(owner, "__dict__", ())):
        return getter(owner, type(owner))
    return look_up(owner, name)


def _tensor_attribute(x: Tensor, name: str) -> Any:
    if name == "__class__":
        return represented_type(x)
    if name == "device" and x.device == host():
        return "cpu"
    if name in _MEMORY - {"data"} and is_traced(x):
        raise sticky(GradientError(f".{name} hands a traced array's memory out. {advice()}"))
    if x._is_weak_scalar and name in ("real", "imag"):
        return as_number(getattr(x, name))
    if x._is_weak_scalar and hasattr(np.ndarray, name) and not hasattr(empty_example(x), name):
        return getattr(empty_example(x), name)  # for its error, which code may be waiting for
    try:
        return getattr(x, name)
    except AttributeError as error:
        if name in ("is_integer", "__bool__"):
            return getattr(concrete_value(x), name)
        if not hasattr(empty_example(x), name):
            raise
        if not is_traced(x):
            return getattr(concrete_value(x), name)
        raise sticky(AttributeError(f"{error} {advice()}")) from None


@hook
def set_attribute(triple: tuple[Any, Any, str]) -> None:
    value, owner, name = triple
    if isinstance(owner, np.ndarray) and name in _VIEWS:
        owner, value = destination(owner, value)
    elif method := rewritten_method(owner, "__setattr__"):
        return method(name, value)
    elif type(found := class_attribute(type(owner), name)) is property and should_rewrite(
        found.fset
    ):
        return rewrite(found.fset)(owner, value)
    elif setter := rewritten_method(found, "__set__"):
        return setter(owner, value)
    return setattr(owner, name, value)


@hook
def iterable(items: Any) -> Any:
    """The same items. An array's are read one by one, as the loop may give it a shadow."""
    if type(items) in _CONTAINERS or isinstance(items, Tensor):
        return items
    if isinstance(items, np.ndarray):
        is_fixed = items.dtype.kind not in "fc" or not items.ndim
        return items if is_fixed else (get_item((items, i)) for i in range(len(items)))
    if type(items) is np.flatiter and items.base.dtype.kind in "fc":
        return (get_item((items, i)) for i in range(items.index, len(items)))
    if (method := rewritten_method(items, "__iter__")) is None:
        return items
    iterator = method()
    advance = rewritten_method(iterator, "__next__")
    return iterator if advance is None else _advancing(advance)


def _advancing(advance: Any) -> Iterator[Any]:
    while True:
        try:
            item = advance()
        except StopIteration:
            return
        yield item
