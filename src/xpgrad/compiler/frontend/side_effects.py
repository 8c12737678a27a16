"""Finds what a recorded call has changed, and writes Python that does the same after a replay."""

from typing import Any

import numpy as np

from xpgrad.compiler.capture import CaptureBox
from xpgrad.compiler.frontend.array_arguments import ArrayArguments
from xpgrad.compiler.frontend.guards.arrays import TENSOR_STATE
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.snapshots import ABSENT, DictSnapshot, ListSnapshot
from xpgrad.compiler.frontend.inputs import (
    Slot,
    TensorInput,
    beneath_tape,
    tape_node,
    view_steps,
)
from xpgrad.compiler.frontend.python_source import is_atom, tuple_of
from xpgrad.compiler.frontend.recording import StepCapture
from xpgrad.compiler.frontend.results import ResultWriter
from xpgrad.core.graph import Var
from xpgrad.dropin.shadows import shadow_or_self
from xpgrad.ops.indexing import Cell
from xpgrad.tensors.tensor import Tensor


class SideEffects(ResultWriter):
    """Compares every tensor and container with its snapshot. `result` is an expression."""

    def __init__(
        self, guards: Guards, capture: StepCapture, arguments: ArrayArguments, result: Any
    ) -> None:
        super().__init__(guards, capture, arguments)
        self.updated: list[tuple[Slot, Var]] = []  # cells that keep their shape and dtype
        # Each replaced `.grad`: the old tensor, the new value, and the new tensor's variable.
        self.gradients: list[tuple[TensorInput, Var, str]] = []
        self._found = {id(found.tensor): found for found in guards.tensors}
        self.changes_gradients = any(map(self._has_new_gradient, guards.tensors))

        for slot in guards.cells.values():
            self._cell(slot)
        self._arrays_written()
        for found in guards.tensors:
            self._rebound(found)
        for found in guards.tensors:
            self._attributes(found)
        for entries in guards.dicts:
            self._dict_changes(entries)
        for items in guards.lists:
            self._list_changes(items)
        for key, (name, count, before) in guards.runtime.counts.items():
            if steps := guards.seen[key][0].get("step", before) - before:
                self.script.add(f"{name}['step'] = {count} + {steps}")
        self.result = self.describe(result, "its result")
        self.finish()

    def _has_new_gradient(self, found: TensorInput) -> bool:
        if found.grad is None or found.tensor._grad is not found.grad:
            return found.tensor._grad is not found.grad
        if found.grad.is_sparse:
            return True
        slot = self.guards.cells.get(id(found.grad._cell))
        return slot is None or slot.cell.version != slot.version

    def _cell(self, slot: Slot) -> None:
        if slot.cell.version == slot.version:
            return
        value, node = slot.cell.value, tape_node(slot.cell.value)
        inner = beneath_tape(value)
        is_same = isinstance(inner, CaptureBox) and inner.var is slot.var
        if is_same and node is slot.node:
            return
        slot.guard(self.guards.script)
        self.guards.script.require(
            f"type({slot.cell_name}) is Cell", f"whether {slot.label} is read-only"
        )
        for found in self.users[id(slot.cell)]:
            if found.slot.view is not None:
                steps = self.guards.script.constant(view_steps(found.slot.view))
                self.guards.script.require(
                    f"view_steps({found.name}._view) == {steps}", found.slot.label
                )
        is_toggled = (node is None) != (slot.node is None) and (node or slot.node).op is None  # type: ignore[union-attr]
        if node is not slot.node and not is_toggled:
            self.script.add(f"{slot.cell_name}.replace({self.value(value)})")
            return
        if not is_same:
            var = self.capture.operand(inner)
            if is_toggled or var in self.slots or repr(var) != repr(slot.var):
                boxed = f"with_node({self.array(value)}, {slot.node_name})"
                self.first.add(f"{slot.cell_name}.replace({boxed})")
            else:
                self.array(value)
                self.updated.append((slot, var))
        if is_toggled:
            owner = self.users[id(slot.cell)][0]
            self.first.add(f"{owner.name}.requires_grad_({node is not None})")
            if owner.slot is not slot:
                self.fall_back(f"it changes {slot.label}.requires_grad")
            if node is not None:
                self.outside[node] = self.first.let(f"tape_node({slot.cell_name}.value)")

    def _arrays_written(self) -> None:
        guards, slots = self.guards, self.arguments.slots
        for array, _ in guards.arrays:
            if shadow_or_self(array) is not array:
                self.fall_back("it writes to an array that is not one of its arguments")
        written = [slot for slot in guards.arguments.values() if slot.cell.version]
        for slot in written:
            if type(slot.array) is np.ndarray:
                guards.script.require(f"{slot.array_name}.flags.writeable", slot.label)
            self.script.add(f"{slot.array_name}[...] = {self.array(slot.cell.value)}")
        if written:  # which is right only if no other array shows the same memory
            names = [x.array_name or f"innermost({x.source})" for x in slots]
            arrays = tuple_of([*names, *(name for _, name in guards.arrays)])
            pairs = f"[x for x in overlaps({arrays}) if min(x) < {len(guards.arguments)}]"
            expected = guards.script.constant(self.arguments.overlaps)
            guards.script.require(f"{pairs} == {expected}", "which of its arrays overlap")

    def _rebound(self, found: TensorInput) -> None:
        """Repeat an assignment such as `p.data = new`, which gives the tensor another cell."""
        x, name, script = found.tensor, found.name, self.values
        if x._cell is found.slot.cell and x._view is found.slot.view:
            return
        if x._view is not None:
            self.fall_back(f"it changes the shape or the flags of {found.slot.label}")
        self.tensors.append(x)
        node = tape_node(value := x._borrow())
        is_leaf = node is not None and node.op is None and node not in self.outside
        content = self.array(value) if is_leaf else self.value(value)
        self.cells[id(x._cell)] = script.let(f"Cell({content})")
        script.add(f"{name}._cell, {name}._view = {self.cells[id(x._cell)]}, None")
        if is_leaf:
            script.add(f"{name}.requires_grad_()")

    def _attributes(self, found: TensorInput) -> None:
        x, name, label = found.tensor, found.name, found.slot.label
        if x._grad is not found.grad:
            self._plan_gradient_reuse(found.grad, x._grad)
            self.script.add(f"{name}._grad = {self.describe(x._grad, f'{label}.grad')}")
        extra = {key: item for key, item in vars(x).items() if key not in TENSOR_STATE}
        if extra or found.attributes:
            snapshot = DictSnapshot(extra, name, label, owner=x, before=found.attributes)
            self._dict_changes(snapshot)

    def _plan_gradient_reuse(self, old: Tensor | None, new: Tensor | None) -> None:
        """A new `.grad` may reuse the memory of the old one, if both are plain and alike."""
        if old is None or new is None or id(new) in self.guards.seen or id(new) in self.made:
            return
        for x in (old, new):
            if type(x) is not Tensor or vars(x).keys() - {"_cell", "_is_real"} != {"_is_mutable"}:
                return
        found, var = self._found[id(old)], self.capture.operand(beneath_tape(new._borrow()))
        cell = id(new._cell)
        is_new = var not in self.slots and cell not in self.cells and cell not in self.new_tensors
        is_left = old._cell is found.slot.cell and old._cell.version == found.slot.version
        is_plain = found.slot.node is None and not new.requires_grad and type(new._cell) is Cell
        if is_new and is_left and is_plain and repr(var) == repr(found.slot.var):
            self.array(new._borrow())
            self.made[id(new)] = new, f"n{len(self.gradients)}"
            self.gradients.append((found, var, self.made[id(new)][1]))
            self.cells[cell] = f"{self.made[id(new)][1]}._cell"
            self.tensors.append(new)

    def _dict_changes(self, snapshot: DictSnapshot) -> None:
        script = self.script
        if snapshot.has_runtime_changes() and not self.capture.repeats:
            self.fall_back(f"it changes the settings in {snapshot.label}")
        if snapshot.is_reordered():
            self.fall_back(f"it reorders {snapshot.label}")
        for key, item in snapshot.changes().items():
            label = f"{snapshot.label}[{key!r:.40}]" if is_atom(key) else snapshot.label
            whole, part = snapshot.name, self.describe(key, label)
            if item is ABSENT:
                lines = f"del {whole}[{part}]", f"delattr({whole}, {part})"
            else:
                value = self.describe(item, label)
                lines = f"{whole}[{part}] = {value}", f"setattr({whole}, {part}, {value})"
            script.add(lines[snapshot.owner is not None])

    def _list_changes(self, snapshot: ListSnapshot) -> None:
        if not snapshot.has_changed():
            return
        if isinstance(snapshot.items, list) and len(snapshot.items) == len(snapshot.before):
            for i, old in enumerate(snapshot.before):
                if snapshot.items[i] is not old:
                    value = self.describe(snapshot.items[i], snapshot.label)
                    self.script.add(f"{snapshot.name}[{i}] = {value}")
        else:
            self.script.add(f"{snapshot.name}.clear()")
            self._fill(snapshot.name, snapshot.items, snapshot.label)
