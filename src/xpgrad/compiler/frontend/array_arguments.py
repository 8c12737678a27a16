"""While a call is recorded, tensors replace its array arguments. This file swaps them in and out.

Afterwards the caller must find what the plain function would have left: arrays and NumPy scalars
in the result and in containers, views that share memory, and the writes in the caller's arrays.
"""

import types
from collections import deque
from collections.abc import Callable, Iterator, MappingView
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from xpgrad.adapters.numpy.copies import copied
from xpgrad.compiler.capture import CaptureBox, unrecorded
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.overlap import overlaps
from xpgrad.compiler.frontend.guards.snapshots import ABSENT, Attributes
from xpgrad.compiler.frontend.inputs import Slot, tape_node
from xpgrad.compiler.frontend.python_source import is_atom
from xpgrad.compiler.frontend.recording import StepCapture
from xpgrad.core.boxes import Array, Value, innermost
from xpgrad.core.devices import host
from xpgrad.core.trees import tree_leaves
from xpgrad.ops.indexing import Cell, read
from xpgrad.ops.scatter import duplicate
from xpgrad.ops.view_steps import Path
from xpgrad.tensors.memory_order import Strides, arranged, keep, strides_of
from xpgrad.tensors.numpy_bridge import is_real_tensor, represented_type
from xpgrad.tensors.tensor import Tensor, wrap_mutable
from xpgrad.tensors.views import ReadOnlyStep

COMPUTED_VIEW = "it returns or keeps a view such as a diagonal or a broadcast: use a .copy()"


def as_type(array: Array, kind: type, strides: Strides | None) -> Any:
    """A copy of a program's output: a scalar of this type, or an array in this memory order."""
    if kind is not np.ndarray:
        return kind(array.item())
    if not isinstance(array, np.ndarray | np.generic):
        return duplicate(array)
    array = np.asarray(array)
    return np.array(arranged(array, strides)) if strides else copied(array, "C")


def plain_type(x: Tensor) -> type:
    return represented_type(x) if x.device == host() else np.ndarray


def needs_arrays(result: object, guards: Guards) -> str:
    """After a plain call, a reason why tensors must not replace its arrays, or ""."""
    leaves = [x for x in tree_leaves(result) if id(x) not in guards.seen]
    for x in leaves:
        is_lazy = isinstance(x, Iterator | MappingView | partial)
        if is_lazy or (type(x) is np.ndarray and x.dtype.hasobject):
            return f"its result is a new {type(x).__name__}, which cannot be made again"
    if any(x.array.shape != x.var.shape for x in guards.arguments.values()):
        return "it changes the shape of an argument"
    given = [slot.array for slot in guards.arguments.values()]
    arrays = [*given, *(x for x in leaves if type(x) is np.ndarray and x.base is not None)]
    views = ((arrays[i], arrays[j]) for i, j in overlaps(arrays) if i < len(given) <= j)
    is_computed = any(a.dtype != b.dtype or a.flags.writeable > b.flags.writeable for a, b in views)
    return COMPUTED_VIEW if is_computed else ""


class _ArgumentCell(Cell):
    """Reports each write at once, for an argument that overlaps another or is read-only."""

    __slots__ = ("on_write",)
    on_write: Callable[[Value], None]

    def replace(self, value: Value, exclusive: bool = False) -> None:
        self.on_write(value)
        super().replace(value, exclusive)


class ArrayArguments:
    """The tensors that replace one call's arrays. With no array arguments, it does nothing."""

    def __init__(self, guards: Guards, capture: StepCapture) -> None:
        self.guards, self.capture = guards, capture
        # The arguments come first. A tensor may have borrowed the memory of one.
        self.slots = [*guards.arguments.values(), *guards.cells.values()]
        self.overlaps = overlaps([x.array for x in self.slots]) if guards.arguments else []
        self.overlaps = [pair for pair in self.overlaps if min(pair) < len(guards.arguments)]
        self.shared = {self.slots[i] for pair in self.overlaps for i in pair}
        self.tensors = {key: self._tensor(slot) for key, slot in guards.arguments.items()}
        # From the id of a tensor's cell to the array that it replaces, and the array's variable.
        self.by_cell = {id(x._cell): guards.seen[key] for key, x in self.tensors.items()}
        self.base_strides: dict[int, Strides | None] = {}  # of each cell that new arrays share
        self._swapped: list[tuple[Any, Any, Any]] = []  # a container, the old item and the new
        self._done: dict[int, Any] = {}  # by id: each object and its replacement
        self._bases: dict[int, Array] = {}  # by the id of a cell, the array that replaces it

    def _tensor(self, slot: Slot) -> Tensor:
        tensor = wrap_mutable(self._box(slot))
        if slot in self.shared or (
            type(slot.array) is np.ndarray and not slot.array.flags.writeable
        ):
            tensor._cell = _ArgumentCell(tensor._cell.value)
            tensor._cell.on_write = partial(self._write_through, slot)
        slot.cell = tensor._cell
        tensor._is_real = False
        return keep(tensor, slot.array)

    def _box(self, slot: Slot) -> CaptureBox:
        box = self.capture.box(unrecorded(duplicate, slot.array), slot.var)
        box.is_real = False
        return box

    def _write_through(self, slot: Slot, value: Value) -> None:
        self.capture.fall_back(f"it writes to {slot.label}, which is shared or read-only")
        slot.array[...] = innermost(value)
        for other in self.shared - {slot}:
            if type(other.cell) is _ArgumentCell:
                Cell.replace(other.cell, self._box(other))

    def write_back(self) -> None:
        """Copy the step's writes from the tensors into the caller's arrays."""
        for slot in self.guards.arguments.values():
            if slot.cell.version and slot not in self.shared:
                slot.array[...] = innermost(slot.cell.value)
            slot.cell.value = innermost(slot.cell.value)

    @contextmanager
    def swapped(self, args: Any, kwargs: Any) -> Iterator[Any]:
        """The arguments with tensors in place of arrays. Lists and dicts change for the block."""
        try:
            yield self._put_in((args, dict(kwargs)), set())
        finally:
            originals = {id(new): old for _, old, new in self._swapped}
            for x in {id(x): x for x, _, _ in self._swapped}.values():
                for key, item in _entries(x):
                    if id(item) in originals:
                        x[key] = originals[id(item)]

    def _put_in(self, x: Any, entered: set[int]) -> Any:
        if not self.tensors or id(x) in self.tensors:
            return self.tensors.get(id(x), x)
        if isinstance(x, tuple):
            return _mapped_tuple(x, lambda item: self._put_in(item, entered))
        if isinstance(x, dict | list | deque) and id(x) not in entered:
            entered.add(id(x))
            for key, old in _entries(x):
                if (new := self._put_in(old, entered)) is not old:
                    x[key] = new
                    self._swapped.append((x, old, new))
        return x

    def is_array(self, x: Tensor) -> bool:
        """Whether the plain function would have had an array or a number in place of `x`."""
        if not self.tensors or tape_node(x._cell.value) is not None:
            return False
        return x._is_weak_scalar or not is_real_tensor(x)

    def path(self, x: Tensor) -> Path | None:
        """The steps to `x` from its argument, or from its cell. None if it is no simple view."""
        views = x._view.lineage() if x._view else []
        steps = [view.step for view in views if view.step is not None]
        if plain_type(x) is not np.ndarray or any(isinstance(s, ReadOnlyStep) for s in steps):
            return None
        return tuple(steps)  # type: ignore[arg-type]

    def restore_stored(self) -> None:
        """Apply `restored` to all that the step has stored in the objects that it can reach."""
        for snapshot in self.guards.dicts if self.tensors else ():
            for key, item in snapshot.changes().items():
                if item is not ABSENT and (new := self.restored(item)) is not item:
                    snapshot.store(key, new)
        for items in self.guards.lists if self.tensors else ():
            if items.has_changed():
                self._restore_inside(items.items)

    def restored(self, x: Any) -> Any:
        """`x` with NumPy's values in place of the tensors that represent them."""
        if not self.tensors or is_atom(x) or id(x) in self.guards.seen:
            return x
        if id(x) not in self._done:
            self._done[id(x)] = x, x
            if isinstance(x, Tensor):
                self._done[id(x)] = x, self._array(x) if self.is_array(x) else x
            elif isinstance(x, tuple):
                self._done[id(x)] = x, _mapped_tuple(x, self.restored)
            elif not isinstance(x, type | types.ModuleType):
                self._restore_inside(x)
        return self._done[id(x)][1]

    def _array(self, x: Tensor) -> Any:
        key, path = id(x._cell), self.path(x)
        if path is None or (key not in self.by_cell and key not in self.base_strides):
            return as_type(innermost(x._borrow()), plain_type(x), strides_of(x))
        if key in self.by_cell:
            self._bases[key] = self.by_cell[key][0]
        elif key not in self._bases:
            self._bases[key] = as_type(innermost(x._cell.value), np.ndarray, self.base_strides[key])
        return read(self._bases[key], path=path) if path else self._bases[key]

    def _restore_inside(self, x: Any) -> None:
        for key, item in _entries(x) if isinstance(x, dict | list | deque) else ():
            if (new := self.restored(item)) is not item:
                x[key] = new
        for cell in x.__closure__ or () if type(x) is types.FunctionType else ():
            self.restored(cell)
        names = [*getattr(x, "__dict__", ()), *["cell_contents"] * (type(x) is types.CellType)]
        for base in type(x).__mro__ if hasattr(type(x), "__slots__") else ():
            names += [k for k, v in vars(base).items() if type(v) is types.MemberDescriptorType]
        for name in names:
            item = Attributes(x).get(name)
            if (new := self.restored(item)) is not item:
                object.__setattr__(x, name, new)


def _entries(x: Any) -> list[tuple[Any, Any]]:
    return list(x.items() if isinstance(x, dict) else enumerate(x))


def _mapped_tuple(x: tuple[Any, ...], function: Callable[[Any], Any]) -> tuple[Any, ...]:
    items = list(map(function, x))
    is_same = all(new is old for new, old in zip(items, x, strict=True))
    return x if is_same else tuple.__new__(type(x), items)
