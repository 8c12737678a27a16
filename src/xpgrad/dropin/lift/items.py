"""Hooks for items, `in`, `with` and iteration."""

import contextlib
import functools
import gc
import itertools
import operator
import weakref
from collections.abc import Iterator, Mapping
from types import GeneratorType, MappingProxyType
from typing import Any

import numpy as np

from xpgrad.core.devices import host
from xpgrad.dropin.lift import dict_lookups
from xpgrad.dropin.lift.array_likes import converting
from xpgrad.dropin.lift.attributes import get_attribute
from xpgrad.dropin.lift.hidden_reads import check_operand, checking_steps, may_wrap_array
from xpgrad.dropin.lift.inline_caches import TypeTable
from xpgrad.dropin.lift.rewritten_functions import (
    Function,
    class_attribute,
    expects_python_errors,
    hook,
    special_method,
)
from xpgrad.dropin.shadows import (
    PLAIN_CONTAINERS,
    SHADOWS,
    destination,
    find_tensors,
    referent,
    root_of,
    shadow_or_self,
)
from xpgrad.dropin.unwrapping import (
    ATOMS,
    CONTAINERS,
    DICTS,
    concrete_value,
    empty_example,
    is_traced,
)
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.numpy_bridge import is_real_tensor
from xpgrad.tensors.pandas_checks import check_iteration, check_key, check_membership
from xpgrad.tensors.tensor import Tensor

_ARRAYS = (np.ndarray, Tensor)
_ITERATORS: list[type] = [GeneratorType, enumerate, map, zip, type({}.items()), type({}.values())]
_PLAIN_ITERS = [class_attribute(kind, "__iter__") for kind in (*CONTAINERS, *_ITERATORS)]
_IS_PLAIN_ITERABLE = TypeTable(lambda kind: class_attribute(kind, "__iter__") in _PLAIN_ITERS)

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
    is_plain = kind is np.ndarray or kind in PLAIN_CONTAINERS
    if is_plain and (type(key) is int or _is_plain_key(key)):
        return whole[key]
    return _ITEM_GETTERS[kind](whole, key)


def _item_getter(kind: type) -> Function:
    native = class_attribute(kind, "__getitem__")
    if native is dict.__getitem__:
        return dict_lookups.look_up
    if kind is MappingProxyType:
        return lambda proxy, key: get_item(gc.get_referents(proxy)[0], key)
    is_sequence = native is tuple.__getitem__ or native is list.__getitem__
    return operator.getitem if is_sequence else special_method(kind, "__getitem__") or _other_item


_ITEM_GETTERS = TypeTable(_item_getter)


def _other_item(whole: Any, key: Any) -> Any:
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
    check_key(x, key)
    return _by_position(x, key)


def _by_position(x: Tensor, key: Any) -> Any:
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
        check_key(whole, key)
        converting(_write, whole, key, value)
    elif kind is np.flatiter:
        converting(_write_flat, whole.base, key, value)
    elif method := special_method(kind, "__setitem__"):
        method(whole, key, value)
    elif isinstance(whole, dict):
        dict_lookups.store(whole, key, value)
    else:
        check_operand(whole)[key] = shadow_or_self(value) if may_wrap_array(kind) else value


def _write(array: Any, key: Any, value: Any) -> None:
    target, value = destination(array, value)
    target[key] = value


def _write_flat(array: Any, key: Any, value: Any) -> None:
    target, value = destination(array, value)
    target.flat[key] = value


def _is_numpy_scalar(x: Tensor) -> bool:
    return not x._is_mutable and not x.ndim and not is_real_tensor(x)


@hook
def is_in(item: Any, whole: Any) -> bool:
    if type(whole) in PLAIN_CONTAINERS and _is_plain_key(item):
        return item in whole
    if method := special_method(type(whole), "__contains__"):
        return bool(method(whole, item))
    if getattr(type(whole), "__contains__", None) is dict.__contains__:
        return dict_lookups.contains(whole, item)
    if isinstance(whole, Tensor):
        check_membership(whole)
    return item in shadow_or_self(whole)


@hook
def not_in(item: Any, whole: Any) -> bool:
    return not is_in(item, whole)


@hook
def iterable(items: Any) -> Any:
    """What a loop iterates over. An array is read row by row, as it may get a shadow meanwhile."""
    kind = type(items)
    if _IS_PLAIN_ITERABLE[kind]:
        return items if kind in CONTAINERS else checking_steps(items)
    if kind in weakref.ProxyTypes:
        return iterable(referent(items))
    if isinstance(items, Tensor):
        check_iteration(items)
        is_plain = items._is_real is None or not items.ndim
        return items if is_plain else (_by_position(items, i) for i in range(len(items)))
    if isinstance(items, np.ndarray):
        return _rows(items) if items.dtype.kind in "fc" and items.ndim else items
    if kind is np.flatiter and items.base.dtype.kind in "fc":
        return (get_item(items, i) for i in range(items.index, len(items)))
    if (method := special_method(kind, "__iter__")) is None:
        read = special_method(kind, "__getitem__") if not hasattr(kind, "__iter__") else None
        if read is None:
            return checking_steps(check_operand(items))
        return _by_index(functools.partial(read, items))
    iterator = method(items)
    advance = special_method(type(iterator), "__next__")
    return iterator if advance is None else _advancing(functools.partial(advance, iterator))


@hook
def mapping(table: Any) -> Any:
    """What `{**table}` and `dict(table)` copy. Python would read a Mapping without hooks."""
    if isinstance(table, dict) or not isinstance(table, Mapping):
        return table
    return {key: get_item(table, key) for key in iterable(table)}


def _rows(array: np.ndarray) -> Iterator[Any]:
    root = root_of(array)
    for i, row in enumerate(array):
        yield get_item(array, i) if SHADOWS and id(root) in SHADOWS else row


def _by_index(read: Function) -> Iterator[Any]:
    """How Python iterates over an object that has only `__getitem__`."""
    with contextlib.suppress(IndexError):
        yield from map(read, itertools.count())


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
    if type(manager) is np.errstate or not (enter := special_method(type(manager), "__enter__")):
        return manager
    leave = special_method(type(manager), "__exit__")
    return manager if leave is None else _Managed(manager, enter, leave)


class _Managed:
    def __init__(self, manager: Any, *methods: Any) -> None:
        self.enter, self.exit = (functools.partial(method, manager) for method in methods)

    def __enter__(self) -> Any:
        return self.enter()

    def __exit__(self, *error: Any) -> Any:
        return self.exit(*error)
