"""A snapshot of all that a step can change, so that one call can be run twice."""

import threading
from collections import deque
from typing import Any

import numpy as np

from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.snapshots import ABSENT, DictSnapshot, has_contents, host_copy
from xpgrad.compiler.frontend.python_source import is_atom, same
from xpgrad.core.boxes import innermost
from xpgrad.core.dtypes import ignore_fp_errors, is_inexact
from xpgrad.core.symbols import hint, map_symbols, symbols_in
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.pytorch_hints import Size
from xpgrad.tensors.tensor import Tensor

TOLERANCE = 1e-3  # two runs call the same kernels, but a GPU may add in another order


class State:
    """The present contents of the tensors, containers and array arguments that `guards` reach.

    No tensor's array is copied: while a call is recorded, every write goes to a new array.
    """

    def __init__(self, guards: Guards) -> None:
        self.cells = [(x.cell, x.cell.value, x.cell.version) for x in guards.cells.values()]
        views = (view for x in guards.views.values() if x.view for view in x.view.lineage())
        self.views = [(view, view.alias, view.version) for view in views]
        owners = [x.tensor for x in guards.tensors]
        owners += [guards.seen[key][0] for key in guards.runtime.objects]
        snapshots = [*guards.dicts, *(DictSnapshot(vars(x), "", "") for x in owners)]
        self.dicts: list[tuple[DictSnapshot, Any]] = [
            (
                x,
                {
                    key: x.entries.get(key, ABSENT)
                    for key in (x.entries if x.is_whole else x.before)
                },
            )
            for x in snapshots
        ]
        self.compared = len(guards.dicts)
        self.lists = [(x.items, list(x.items)) for x in guards.lists]
        self.arrays = [(x.array, x.array.copy()) for x in guards.arguments.values()]

    def restore(self, other: "State") -> None:
        """Go back to this state. `other` is the one at the other end of the plain call.

        If there are other threads, what that call did not change is theirs to change meanwhile.
        Those parts only lose their symbols.
        """
        is_alone = threading.active_count() == 1

        for (cell, value, version), (_, _, other_version) in zip(
            self.cells, other.cells, strict=True
        ):
            if is_alone or version != other_version:
                cell.value, cell.version, cell.exclusive = value, version, False
        for view, alias, version in self.views:
            view.alias, view.version = alias, version
        for (snapshot, saved), (_, others) in zip(self.dicts, other.dicts, strict=True):
            _restore_dict(snapshot, saved, others, is_alone)
        for (items, saved), (_, others) in zip(self.lists, other.lists, strict=True):
            is_theirs = not is_alone and _has_same_items(saved, others)
            new = map_symbols(hint, list(items)) if is_theirs else saved
            if not _has_same_items(new, items):
                items.clear()
                (items.update if isinstance(items, set) else items.extend)(new)
        for array, saved in self.arrays:
            if not has_contents(array, host_copy(saved)):
                array[...] = saved

    def contents(self) -> list[Any]:
        """What `agree` should compare."""
        return [
            [innermost(value) for _, value, _ in self.cells],
            [saved.get("_grad") for _, saved in self.dicts[self.compared :]],
            [saved for _, saved in (*self.dicts[: self.compared], *self.lists, *self.arrays)],
        ]


def _restore_dict(
    snapshot: DictSnapshot, saved: dict[Any, Any], others: dict[Any, Any], is_alone: bool
) -> None:
    for key in filter(symbols_in, list(snapshot.entries)):
        snapshot.store(key, ABSENT)  # an assignment would keep the symbol as the key
    for key in {**saved, **(snapshot.entries if snapshot.is_whole else {})}:
        now = snapshot.entries.get(key, ABSENT)
        item = saved.get(key, ABSENT)
        if not is_alone and item is others.get(key, ABSENT):
            item = now if isinstance(now, list | dict) else map_symbols(hint, now)
        if item is not now:
            snapshot.store(key, item)


def _has_same_items(a: Any, b: Any) -> bool:
    return list(map(id, a)) == list(map(id, b))


def agree(a: Any, b: Any, entered: set[tuple[int, int]]) -> bool:
    """Whether two runs gave the same result up to rounding. `b` may hold symbols."""
    if a is (b := hint(b)) or (id(a), id(b)) in entered:
        return True
    if type(a) is Size:  # a symbolic size is a plain int
        return a == b
    if type(a) is not type(b) and not (_is_numpys(a) and _is_numpys(b)):
        return False
    if isinstance(a, Tensor):
        a, b = innermost(a._borrow()), innermost(b._borrow())
    if _is_numpys(a) or is_array(a):
        return _are_close(np.asarray(host_copy(a)), np.asarray(host_copy(b)))
    if not isinstance(a, dict | list | tuple | deque) and not hasattr(a, "__dict__"):
        return same(a, b) or not is_atom(a)
    if not isinstance(a, tuple):
        entered.add((id(a), id(b)))
    return len(x := _parts(a)) == len(y := _parts(b)) and all(map(agree, x, y, [entered] * len(x)))


def _is_numpys(x: object) -> bool:
    return issubclass(type(x), np.ndarray | np.generic)


def _parts(x: Any) -> list[Any]:
    if isinstance(x, list | tuple | deque):
        return list(x)
    entries = x if isinstance(x, dict) else vars(x)
    return [*entries, *entries.values()]


def _are_close(a: np.ndarray, b: np.ndarray) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype) or not is_inexact(a.dtype):
        return has_contents(a, b)
    if has_contents(a, b):
        return True
    with ignore_fp_errors():
        a, b = (np.nan_to_num(x.astype(complex), posinf=0, neginf=0) for x in (a, b))
        return bool(np.linalg.norm(a - b) <= TOLERANCE * np.linalg.norm(a))
