"""Arrays that `xg.asarray` has borrowed. Their owner may refill them, so a graph keeps copies."""

import weakref
from collections.abc import Callable, Sequence

from xpgrad.core.boxes import Array, Value

Copier = Callable[[Array], Array]

# By the id of the array that owns the memory, for as long as that array lives.
BORROWED: dict[int, tuple[weakref.ref[Array], Copier]] = {}


def _owner(array: Value) -> Value:
    while hasattr(base := getattr(array, "base", None), "dtype"):
        array = base
    return array


def borrow(array: Array, copy: Copier) -> None:
    """Note that the user can change this memory, and how to take a snapshot of it."""
    owner = _owner(array)
    key, forget = id(owner), BORROWED.pop
    if key not in BORROWED:
        BORROWED[key] = weakref.ref(owner, lambda _: forget(key, None)), copy


def unborrowed(value: Value) -> Value:
    """The value, or a snapshot of it if it is a borrowed array or a view of one."""
    entry = BORROWED.get(id(_owner(value))) if BORROWED else None
    return value if entry is None else entry[1](value)


def unborrow_constants(saved: list[Value], parents: Sequence[object]) -> None:
    """Snapshot the borrowed arguments that a node has saved. Only constants can be borrowed."""
    for position, (value, parent) in enumerate(zip(saved, parents, strict=False)):
        if parent is None and value is not None and type(value) is not float:
            saved[position] = unborrowed(value)
