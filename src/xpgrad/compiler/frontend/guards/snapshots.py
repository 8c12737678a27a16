"""Containers and arrays as they were before a call, to detect what the call changes."""

import copy
import gc
import pickle
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpgrad.adapters.numpy.copies import same_bits
from xpgrad.compiler.frontend.python_source import is_atom
from xpgrad.core.boxes import Array
from xpgrad.core.devices import host
from xpgrad.ops.creation import to_device

ABSENT: Any = object()


@dataclass(eq=False)
class DictSnapshot:
    """A dict, or the attributes of an object, and its entries before the call."""

    entries: Mapping[Any, Any]
    name: str  # of the dict, or of the object whose attributes are set
    label: str
    owner: object = None  # the object, if the entries are set as its attributes
    is_whole: bool = True  # if not, only the keys in `before` are watched
    before: dict[Any, Any] = field(default_factory=dict)
    runtime_keys: set[Any] = field(default_factory=set)  # unguarded: a replay reads them afresh

    def changes(self) -> dict[Any, Any]:
        keys = [*self.before, *(self.entries if self.is_whole else ())]
        now = {key: self.entries.get(key, ABSENT) for key in keys if key not in self.runtime_keys}
        return {key: x for key, x in now.items() if x is not self.before.get(key, ABSENT)}

    def store(self, key: Any, value: object) -> None:
        """Set an entry, or delete it if the value is `ABSENT`."""
        if self.owner is None and value is ABSENT:
            del self.entries[key]  # type: ignore[attr-defined]
        elif self.owner is None:
            self.entries[key] = value  # type: ignore[index]
        elif value is ABSENT:
            delattr(self.owner, key)
        else:
            setattr(self.owner, key, value)

    def has_runtime_changes(self) -> bool:
        return any(
            self.entries.get(key) is not self.before[key] for key in self.runtime_keys - {"step"}
        )

    def is_reordered(self) -> bool:
        kept = [id(key) for key in self.before if self.is_whole and key in self.entries]
        return kept != list(map(id, self.entries))[: len(kept)] if kept else False


class Attributes(Mapping[str, Any]):
    """An object's attributes that are in no dict: its `__slots__`, or a closure's variable."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(self.owner, name)
        except (AttributeError, ValueError):
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: object) -> None:
        object.__setattr__(self.owner, name, value)  # the class's own method may convert or refuse

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self.owner, name)

    def __iter__(self) -> Any:
        return iter(())

    def __len__(self) -> int:
        return 0


@dataclass(eq=False)
class ListSnapshot:
    """A list, a deque or a set, and its items before the call."""

    items: Any
    name: str
    label: str
    before: list[Any]

    def has_changed(self) -> bool:
        return list(map(id, self.items)) != list(map(id, self.before))


def host_copy(array: Array) -> np.ndarray:
    return copy.deepcopy(array) if isinstance(array, np.ndarray) else to_device(array, host())


def has_contents(array: Array, contents: np.ndarray) -> bool:
    """Whether the array equals `contents` bit for bit."""
    array = array if isinstance(array, np.ndarray) else to_device(array, host())
    is_alike = array.shape == contents.shape and array.dtype == contents.dtype
    return is_alike and same_bits(array, contents)


def _cache_parts(function: Any) -> tuple[dict[Any, Any], list[Any]]:
    """The table of a `functools.lru_cache`, and the other objects that the cache refers to."""
    parts = [x for x in gc.get_referents(function) if x is not vars(function)]
    table = next(x for x in reversed(parts) if type(x) is dict)  # a result may be a dict too
    return table, [x for x in parts if x is not table]


def cache_entries(function: Any) -> list[Any]:
    """The cache's keys and values, in an order that a hit does not change."""
    table = _cache_parts(function)[0]
    return [*table, *table.values()]


def cached_results(function: Any) -> list[Any]:
    """The mutable results in an `lru_cache`. They are sorted, since a hit changes their order."""
    table, others = _cache_parts(function)
    kept = table.values() if function.cache_parameters()["maxsize"] is None else others
    return sorted((x for x in kept if not is_atom(x) and not isinstance(x, type)), key=id)


def context_value(variable: ContextVar[Any]) -> object:
    try:
        return variable.get()
    except LookupError:
        return ABSENT


def fingerprint(thing: object) -> bytes | None:
    """An opaque object's state as a pickle, or None. It is only compared, and never loaded."""
    try:
        return pickle.dumps(thing)
    except Exception:
        return None
