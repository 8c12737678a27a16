"""Hooks for reading and assigning attributes."""

import functools
import sys
import weakref
from types import FunctionType, NoneType
from typing import Any

import numpy as np

from xpgrad.core.devices import host
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import advice, sticky
from xpgrad.core.user_code import is_installed, package_of
from xpgrad.dropin.lift.hidden_reads import check_operand
from xpgrad.dropin.lift.inline_caches import Site, cached, clear_caches, may_change
from xpgrad.dropin.lift.rewritten_functions import (
    Function,
    class_attribute,
    expects_python_errors,
    hook,
    lifted_frames,
    rewrite,
    should_rewrite,
    special_method,
)
from xpgrad.dropin.lift.trampolines import note_class
from xpgrad.dropin.shadows import destination, referent, shadow_or_self
from xpgrad.dropin.unwrapping import as_number, concrete_value, empty_example, is_traced
from xpgrad.tensors.numpy_bridge import is_real_tensor, represented_type
from xpgrad.tensors.tensor import Tensor, as_tensor

_VIEWS = frozenset({"T", "mT", "real", "imag", "flat"})
_MEMORY = frozenset({"ctypes", "data", "__array_interface__", "__array_struct__"})
# Lifted code gets an ndarray for an untraced result, and may use these tensor attributes on it.
_TENSORS_ONLY = frozenset({"array", "detach", "numpy", "requires_grad", "to"})
_DIFFERING = _MEMORY - {"data"} | {"__class__", "device"}


@hook
def get_attribute(owner: Any, name: str) -> Any:
    getter = _getter(type(owner), name)
    return getattr(owner, name) if getter is None else getter(owner)


@hook
def load_attribute(owner: Any, site: Site) -> Any:
    if (getter := _getter(type(owner), site.name)) is not None:
        return getter(owner)
    site.kind = kind = type(owner)
    (site.filled() if may_change(kind) else site).types.add(kind)
    return getattr(owner, site.name)


@cached
def _getter(kind: type, name: str) -> Function | None:
    """What reads this attribute of an instance, or None if Python's own lookup will do."""
    note_class(kind)
    if issubclass(kind, Tensor):
        return functools.partial(_tensor_attribute, name)
    if issubclass(kind, np.ndarray) and (name in _VIEWS or name in _MEMORY):
        return functools.partial(_array_attribute, name)
    if "_ctypes" in map(package_of, kind.__mro__):  # a pointer's `contents`, or a field
        return lambda x: getattr(check_operand(x), name)
    if name in _TENSORS_ONLY and (kind is np.ndarray or issubclass(kind, np.bool | np.number)):
        return lambda x: getattr(
            x if expects_python_errors() else as_tensor(shadow_or_self(x)), name
        )
    if kind is bool and hasattr(np.bool, name) and not hasattr(bool, name):  # `(x > 0).astype`
        return lambda x: getattr(x if expects_python_errors() else np.bool(x), name)
    if kind in weakref.ProxyTypes:
        return lambda proxy: get_attribute(referent(proxy), name)
    if kind is super:
        return functools.partial(_inherited_attribute, name)
    own = special_method(kind, "__getattribute__")
    getter = _descriptor_getter(kind, name) if own is None else lambda x: own(x, name)
    if (fallback := special_method(kind, "__getattr__")) is None:
        return getter
    look_up = class_attribute(kind, "__getattribute__")

    def with_fallback(owner: Any) -> Any:
        try:
            return look_up(owner, name) if getter is None else getter(owner)
        except AttributeError:
            return fallback(owner, name)

    return with_fallback


def _descriptor_getter(kind: type, name: str) -> Function | None:
    """Properties and other descriptors are Python code, which needs hooks too."""
    found = class_attribute(kind, name)
    if type(found) is property and should_rewrite(found.fget):
        return rewrite(found.fget)
    is_plain = type(found) in (NoneType, FunctionType)
    if is_plain or (get := special_method(type(found), "__get__")) is None:
        return None
    if hasattr(found, "__set__"):
        return lambda x: get(found, x, kind)
    return lambda x: getattr(x, name) if name in getattr(x, "__dict__", ()) else get(found, x, kind)


@hook
def make_super(function: Function, kind: type, owner: object) -> object:
    """From Python 3.12 on, one instruction both calls `super` and reads its attribute."""
    return function(kind, owner)


def _inherited_attribute(name: str, proxy: Any) -> Any:
    """`super().name`, with hooks in a base class's property."""
    bases = type(proxy.__self__).__mro__
    if proxy.__thisclass__ in bases:  # not so in a class method
        later = bases[bases.index(proxy.__thisclass__) + 1 :]
        found = next((vars(base)[name] for base in later if name in vars(base)), None)
        if type(found) is property and should_rewrite(found.fget):
            return rewrite(found.fget)(proxy.__self__)
    return getattr(proxy, name)


def _array_attribute(name: str, array: np.ndarray) -> Any:
    x = shadow_or_self(array)
    return getattr(x, name) if x is array else _tensor_attribute(name, x)


def _tensor_attribute(name: str, x: Tensor) -> Any:
    if name in _DIFFERING or x._is_weak_scalar:
        found = _numpy_attribute(name, x)
        if found is not NotImplemented:
            return found
    try:
        found = getattr(x, name)
    except AttributeError as error:
        if is_real_tensor(x) or not hasattr(empty_example(x), name):
            raise
        if name == "is_integer" or not is_traced(x):
            return getattr(concrete_value(x), name)
        raise sticky(AttributeError(f"{error} {advice()}")) from None
    if name in _VIEWS and x._is_real is not None and type(found) is Tensor:
        found._is_real = x._is_real
    return found


def _numpy_attribute(name: str, x: Tensor) -> Any:
    """The attributes in which a NumPy value or a Python number differs from a tensor."""
    if name == "device" and x.device == host():  # libraries pass the device on to NumPy
        caller = next(lifted_frames(), sys._getframe())
        if not is_real_tensor(x) or is_installed(caller.f_code.co_filename):
            return "cpu"
    if is_real_tensor(x):
        return type(x) if name == "__class__" else NotImplemented
    if name == "__class__":
        return represented_type(x)
    if name in _MEMORY - {"data"} and is_traced(x):
        raise sticky(GradientError(f".{name} hands a traced array's memory out. {advice()}"))
    if x._is_weak_scalar and name in ("real", "imag"):
        return as_number(getattr(x, name))
    if x._is_weak_scalar and hasattr(np.ndarray, name) and expects_python_errors():
        getattr(empty_example(x), name)  # raises the AttributeError of a Python float
    return NotImplemented


def set_attribute(owner: Any, name: str, value: Any) -> None:
    (_setter(type(owner), name) or setattr)(owner, name, value)


@hook
def store_attribute(value: Any, owner: Any, site: Site) -> None:
    if (setter := _setter(type(owner), site.name)) is None:
        site.filled().types.add(type(owner))
    (setter or setattr)(owner, site.name, value)


@cached
def _setter(kind: type, name: str) -> Function | None:
    """What takes the place of `setattr` for this attribute of an instance, if anything does."""
    note_class(kind)
    if kind in weakref.ProxyTypes:
        return lambda proxy, _, value: set_attribute(referent(proxy), name, value)
    found = class_attribute(kind, name)
    if issubclass(kind, np.ndarray) and name in _VIEWS:
        return _set_view
    if method := special_method(kind, "__setattr__"):
        return method
    if issubclass(kind, type | FunctionType):
        return _set_code
    if type(found) is property and should_rewrite(found.fset):
        setter = rewrite(found.fset)
        return lambda owner, _, value: setter(owner, value)
    if put := special_method(type(found), "__set__"):
        return lambda owner, _, value: put(found, owner, value)
    return None


def _set_view(array: np.ndarray, name: str, value: Any) -> None:
    target, value = destination(array, value)
    setattr(target, name, value)


def _set_code(owner: Any, name: str, value: Any) -> None:
    """Assign to a class or a function. A new method or default outdates the rewritten copies."""
    setattr(owner, name, value)
    if name.startswith("__") or hasattr(value, "__get__"):
        clear_caches()
