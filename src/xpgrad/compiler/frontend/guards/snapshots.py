"""Places that a step may write to, and objects that can only be compared with what they were."""

import copy
import gc
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpgrad.compiler.frontend.python_source import is_atom
from xpgrad.core.devices import host
from xpgrad.ops.creation import to_device
from xpgrad.tensors.tensor import Tensor

ABSENT: Any = object()


@dataclass(eq=False)
class DictSnapshot:
    """A dict, or the attributes of an object, and its entries before the call."""

    entries: Mapping[Any, Any]
    name: str  # of the dict, or of the object whose attributes are set
    label: str
    are_attributes: bool = False
    is_whole: bool = True  # if not, only the keys in `before` are watched
    before: dict[Any, Any] = field(default_factory=dict)
    live: set[Any] = field(default_factory=set)  # keys that a replay reads and changes by itself

    def changes(self) -> dict[Any, Any]:
        keys = [*self.before, *(self.entries if self.is_whole else ())]
        now = {key: self.entries.get(key, ABSENT) for key in keys if key not in self.live}
        return {key: x for key, x in now.items() if x is not self.before.get(key, ABSENT)}

    def has_live_changes(self) -> bool:
        return any(self.entries.get(key) is not self.before[key] for key in self.live - {"step"})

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


def host_copy(array: Any) -> np.ndarray:
    return copy.deepcopy(array) if isinstance(array, np.ndarray) else to_device(array, host())


def has_contents(array: Any, contents: np.ndarray) -> bool:
    """Bit for bit."""
    array = array if isinstance(array, np.ndarray) else to_device(array, host())
    if array.shape != contents.shape or array.dtype != contents.dtype:
        return False
    if array.nbytes < 2**16 or array.itemsize not in (1, 2, 4, 8) or array.dtype.hasobject:
        return array.tobytes() == contents.tobytes()
    bits = f"u{array.itemsize}"
    return bool((array.view(bits) == contents.view(bits)).all())


def cached_results(function: Any) -> list[Any]:
    """What `functools.cache` has kept that may change. A bounded cache lists it by last use."""
    kept = [part for part in gc.get_referents(function) if part is not vars(function)]
    kept += [item for part in kept if type(part) is dict for item in part.values()]
    changeable = (x for x in kept if isinstance(x, Tensor | np.ndarray | tuple | list))
    return sorted((x for x in changeable if not is_atom(x)), key=id)


def fingerprint(thing: Any) -> bytes | None:
    """The state of an object that cannot be looked into, if it has a way to tell."""
    try:
        return pickle.dumps(thing)
    except Exception:
        return None
