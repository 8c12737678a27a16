"""Arrays that `xg.asarray` has borrowed. Their owner may refill them, so a graph keeps copies."""

import weakref
from collections.abc import Callable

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


def unborrow_all(saved: list[Value]) -> None:
    for position, value in enumerate(saved):
        if value is not None and type(value) is not float:
            saved[position] = unborrowed(value)
