"""Hooks for items, attributes, `in`, `with` and iteration."""

import functools
import sys
from collections.abc import Iterator
from types import FunctionType, GeneratorType, NoneType
from typing import Any

import numpy as np

from xpgrad.core.devices import host
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import advice, sticky
from xpgrad.core.user_code import is_installed, package_of
from xpgrad.dropin.lift import caches
from xpgrad.dropin.lift.hidden_reads import check_operand, may_wrap_array
from xpgrad.dropin.lift.inline_caches import UNCHANGING, Site, cached, clear_caches
from xpgrad.dropin.lift.inlining import (
    Function,
    class_attribute,
    expects_python_errors,
    hook,
    lifted_frames,
    rewrite,
    should_rewrite,
    special_method,
)
from xpgrad.dropin.shadows import (
    PLAIN_CONTAINERS,
    SHADOWS,
    destination,
    find_tensors,
    root_of,
    shadow_or_self,
)
from xpgrad.dropin.unwrapping import (
    ATOMS,
    CONTAINERS,
    DICTS,
    as_number,
    concrete_value,
    empty_example,
    is_traced,
)
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.numpy_bridge import is_real_tensor, represented_type
from xpgrad.tensors.tensor import Tensor, as_tensor

_ARRAYS = (np.ndarray, Tensor)
_ITERATORS = frozenset({GeneratorType, enumerate, map, zip, type({}.items()), type({}.values())})
_VIEWS = frozenset({"T", "mT", "real", "imag", "flat"})
_MEMORY = frozenset({"ctypes", "data", "__array_interface__", "__array_struct__"})
# An untraced result, such as a mask, is a NumPy value. Code may still ask it for these.
_TENSORS_ONLY = frozenset({"array", "detach", "numpy", "requires_grad", "to"})

hook(shadow_or_self)


def _is_plain_key(key: Any) -> bool:
    if type(key) is not tuple:
        return type(key) in ATOMS
    for part in key:  # noqa: SIM110 (a loop is quicker than all())
        if type(part) not in ATOMS:
            return False
    return True


@hook
def get_item(whole: Any, key: Any) -> Any:
    kind = type(whole)
    if kind is np.ndarray and SHADOWS and (id(whole) in SHADOWS or whole.base is not None):
        kind = type(whole := shadow_or_self(whole))
    if kind is Tensor:
        return _tensor_item(whole, key)
    if kind is np.ndarray or kind in PLAIN_CONTAINERS:
        if type(key) is int or _is_plain_key(key):
            return whole[key]
    elif method := special_method(kind, "__getitem__"):
        return method(whole, key)
    return _other_item(whole, key)


def _other_item(whole: Any, key: Any) -> Any:
    if getattr(type(whole), "__getitem__", None) is dict.__getitem__:
        return caches.look_up(whole, key)
    if type(whole) is np.flatiter:
        whole = get_attribute(whole.base, "flat")
    if isinstance(whole := shadow_or_self(whole), np.ndarray):
        _, indices = find_tensors(key)
        if any(is_traced(index) or index.device != host() for index in indices):
            whole = asarray(whole, device=indices[0].device, copy=True)
    return check_operand(whole)[key]


def _tensor_item(x: Tensor, key: Any) -> Any:
    if x._is_weak_scalar and expects_python_errors():
        return empty_example(x)[key]  # raises the TypeError of indexing a Python float
    part = x[key]
    if x._is_real is not None:
        part._is_real = x._is_real
        if not x._is_real and part._view is None and not is_traced(part) and x.device == host():
            return concrete_value(part)
    return part


@hook
def set_item(value: Any, whole: Any, key: Any) -> None:
    kind = type(whole)
    if kind is np.ndarray and type(value) in ATOMS:
        may_have_shadow = SHADOWS and (id(whole) in SHADOWS or whole.base is not None)
        (shadow_or_self(whole) if may_have_shadow else whole)[key] = value
    elif kind is list:
        whole[key] = iterable(value) if type(key) is slice else value
    elif kind in DICTS and kind in PLAIN_CONTAINERS and _is_plain_key(key):
        whole[key] = value
    elif isinstance(whole, _ARRAYS):
        if isinstance(whole, Tensor) and _is_numpy_scalar(whole):
            empty_example(whole)[key] = 0  # raises the TypeError of writing to a NumPy scalar
        target, value = destination(whole, value)
        target[key] = value
    elif kind is np.flatiter:
        target, value = destination(whole.base, value)
        target.flat[key] = value
    elif method := special_method(kind, "__setitem__"):
        method(whole, key, value)
    elif isinstance(whole, dict):
        caches.store(whole, key, value)
    else:
        check_operand(whole)[key] = shadow_or_self(value) if may_wrap_array(kind) else value


def _is_numpy_scalar(x: Tensor) -> bool:
    return not x._is_mutable and not x.ndim and not is_real_tensor(x)


@hook
def is_in(item: Any, whole: Any) -> bool:
    if type(whole) in PLAIN_CONTAINERS and _is_plain_key(item):
        return item in whole
    if method := special_method(type(whole), "__contains__"):
        return bool(method(whole, item))
    if getattr(type(whole), "__contains__", None) is dict.__contains__:
        return caches.contains(whole, item)
    return item in shadow_or_self(whole)


@hook
def not_in(item: Any, whole: Any) -> bool:
    return not is_in(item, whole)


# Attributes


@hook
def get_attribute(owner: Any, name: str) -> Any:
    getter = _getter(type(owner), name)
    return getattr(owner, name) if getter is None else getter(owner)


@hook
def load_attribute(owner: Any, site: Site) -> Any:
    if (getter := _getter(type(owner), site.name)) is not None:
        return getter(owner)
    site.kind = kind = type(owner)
    (site if kind.__module__ in UNCHANGING else site.filled()).types.add(kind)
    return getattr(owner, site.name)


@cached
def _getter(kind: type, name: str) -> Function | None:
    """What reads this attribute of an instance, or None if Python's own lookup will do."""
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
    getter = _descriptor_getter(kind, name)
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


def _array_attribute(name: str, array: np.ndarray) -> Any:
    x = shadow_or_self(array)
    return getattr(x, name) if x is array else _tensor_attribute(name, x)


def _tensor_attribute(name: str, x: Tensor) -> Any:
    if name in _AS_NUMPY_HAS_THEM or x._is_weak_scalar:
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


_AS_NUMPY_HAS_THEM = _MEMORY - {"data"} | {"__class__", "device"}


def _numpy_attribute(name: str, x: Tensor) -> Any:
    """The attributes in which a NumPy value or a Python number differs from a tensor."""
    if name == "device" and x.device == host():  # libraries pass it on to NumPy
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
    """A new method or new defaults outdate the cached copies of functions."""
    setattr(owner, name, value)
    if name.startswith("__") or hasattr(value, "__get__"):
        clear_caches()


# Protocols


@hook
def iterable(items: Any) -> Any:
    """The same items. An array's are read one by one, as the loop may give it a shadow."""
    kind = type(items)
    if kind in CONTAINERS or kind in _ITERATORS:
        return items
    if isinstance(items, Tensor):
        is_plain = items._is_real is None or not items.ndim
        return items if is_plain else map(functools.partial(get_item, items), range(len(items)))
    if isinstance(items, np.ndarray):
        return _rows(items) if items.dtype.kind in "fc" and items.ndim else items
    if kind is np.flatiter and items.base.dtype.kind in "fc":
        return (get_item(items, i) for i in range(items.index, len(items)))
    if (method := special_method(kind, "__iter__")) is None:
        return check_operand(items)
    iterator = method(items)
    advance = special_method(type(iterator), "__next__")
    return iterator if advance is None else _advancing(functools.partial(advance, iterator))


def _rows(array: np.ndarray) -> Iterator[Any]:
    root = root_of(array)
    for i, row in enumerate(array):
        yield get_item(array, i) if SHADOWS and id(root) in SHADOWS else row


def _advancing(advance: Function) -> Iterator[Any]:
    while True:
        try:
            item = advance()
        except StopIteration:
            return
        yield item


@hook
def context_manager(manager: Any) -> Any:
    """The manager of a `with` block, with hooks in its `__enter__` and `__exit__`."""
    methods = [special_method(type(manager), name) for name in ("__enter__", "__exit__")]
    return _Managed(manager, *methods) if all(methods) else manager


class _Managed:
    def __init__(self, manager: Any, *methods: Any) -> None:
        self.enter, self.exit = (functools.partial(method, manager) for method in methods)

    def __enter__(self) -> Any:
        return self.enter()

    def __exit__(self, *error: Any) -> Any:
        return self.exit(*error)
