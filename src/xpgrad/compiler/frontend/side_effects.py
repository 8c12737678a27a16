"""Finds a recorded call's results and side effects, and writes Python that reproduces them."""

import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from xpgrad.autodiff.backward import is_view
from xpgrad.autodiff.reverse import Node
from xpgrad.compiler.capture import CaptureBox
from xpgrad.compiler.frontend.compiled_backward import OpenTape
from xpgrad.compiler.frontend.guards.arrays import TENSOR_STATE
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.snapshots import ABSENT, DictSnapshot, ListSnapshot
from xpgrad.compiler.frontend.inputs import (
    Slot,
    TensorInput,
    beneath_tape,
    tape_node,
    unbox_cell,
    view_steps,
)
from xpgrad.compiler.frontend.python_source import Script, is_atom, tuple_of
from xpgrad.compiler.frontend.recording import ArrayArguments, StepCapture
from xpgrad.core.boxes import Value, innermost
from xpgrad.core.graph import Var
from xpgrad.core.op import Op
from xpgrad.core.user_code import is_library_class, package_of
from xpgrad.ops.indexing import Cell
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.memory_order import strides_of
from xpgrad.tensors.tensor import Tensor


class SideEffects:
    """The lines that run after the program, whose outputs they find in `o0`, `o1` and so on."""

    def __init__(
        self, guards: Guards, capture: StepCapture, replaced: ArrayArguments, result: Any
    ) -> None:
        self.guards, self.capture, self.fall_back = guards, capture, capture.fall_back
        self.first, self.script = Script("f"), Script("w")  # before and after `open_tape`
        self.slots = {
            x.var: x
            for x in (*guards.cells.values(), *guards.views.values(), *guards.arguments.values())
        }
        self.outputs: dict[Var, str] = {}
        self.uses: Counter[Var] = Counter()
        self.updated: list[tuple[Slot, Var]] = []  # cells that keep their shape and dtype
        # Each replaced `.grad`: the old tensor, the new value, and the new tensor's variable.
        self.gradients: list[tuple[TensorInput, Var, str]] = []
        self.found = {id(found.tensor): found for found in guards.tensors}
        self.named: set[str] = set()  # the variables that are returned or stored
        self.made: dict[int, tuple[Any, str]] = {}
        self.tensors: list[Tensor] = []
        self.outside: dict[Node, Any] = {x.node: x for x in self.slots.values() if x.node}
        self.roots: dict[Node, str] = {}
        self.tape: OpenTape | None = None
        self.arguments = {id(x): guards.seen[key] for key, x in replaced.tensors.items()}

        for slot in guards.cells.values():
            self._cell(slot)
        for slot in guards.arguments.values():
            self._argument(slot)
        for found in guards.tensors:
            self._tensor_state(found)
        for entries in guards.dicts:
            self._dict_changes(entries)
        for items in guards.lists:
            self._list_changes(items)
        for key, (name, count, before) in guards.runtime.counts.items():
            if steps := guards.seen[key][0].get("step", before) - before:
                self.script.add(f"{name}['step'] = {count} + {steps}")
        self.is_pure = not (self.script.lines or self.first.lines or self.updated)
        self.result = self.describe(result, "its result")
        if self.roots:
            self._open_tape()
        for tensor in self.tensors:
            unbox_cell(tensor._cell, tensor._view)

    # Values

    def array(self, value: Value) -> str:
        """An expression for the raw array. An input is shared, as eager code would share it."""
        var = self.capture.operand(beneath_tape(value))
        self.uses[var] += 1
        if (slot := self.slots.get(var)) is None:
            return self.outputs.setdefault(var, f"o{len(self.outputs)}")
        slot.guard(self.guards.script)
        if not slot.cell_name:
            return self.first.let(f"duplicate({slot.array_name})")
        self.first.add(f"{slot.cell_name}.exclusive = False")
        return slot.array_name

    def node(self, node: Node) -> str:
        if (known := self.outside.get(node)) is None:
            base: Any = node
            while is_view(base) and base not in self.outside and not base.watch:
                base = base.parents[0]
            if base.op is not None and base.saved is None and base not in self.outside:
                vars(base.op).pop("residuals", None)  # of a custom_vjp
                return self.script.constant(freed_like(node, base.op))
            return self.roots.setdefault(node, f"r{len(self.roots)}")
        if isinstance(known, Slot):
            known.guard(self.guards.script)
            return known.node_name
        return known

    def value(self, value: Value) -> str:
        array, node = self.array(value), tape_node(value)
        return array if node is None else f"ReverseBox({array}, TAPE, {self.node(node)})"

    def describe(self, x: Any, label: str) -> str:
        """An expression for `x`: the guards' variable, or code that rebuilds a new object."""
        for known in (self.guards.seen, self.made, self.arguments):
            if id(x) in known:
                self.named.add(known[id(x)][1])
                return known[id(x)][1]
        if is_atom(x) or isinstance(x, type | types.ModuleType):
            return self.script.constant(x)
        if isinstance(x, Tensor):
            name = self._new_tensor(x, label)
        elif isinstance(x, np.ndarray) or is_array(x):
            copy = x.copy() if isinstance(x, np.ndarray) else duplicate(x)
            if isinstance(x, np.ndarray) and x.base is not None and self._is_found(x):
                self.fall_back(f"{label} is a view of an array from outside")
            name = self.script.let(f"deepcopy({self.script.constant(copy)})")
        else:
            name = self._new_object(x, label)
        self.made[id(x)] = x, name
        return name

    def _is_found(self, view: np.ndarray) -> bool:
        arrays = (x for x, _ in self.guards.arrays if isinstance(x, np.ndarray))
        return view.flags.writeable and any(np.may_share_memory(view, x) for x in arrays)

    def _new_tensor(self, x: Tensor, label: str) -> str:
        script, value = self.script, x._borrow()
        self.tensors.append(x)
        if label != "its result":
            is_shared = sum(other._cell is x._cell for other in self.tensors) > 1
            if id(x._cell) in self.guards.cells or is_shared:
                self.fall_back(f"it keeps a view in {label}: keep a .copy()")
        node = tape_node(value)
        is_leaf = node is not None and node.op is None and node not in self.outside
        content = self.array(value) if is_leaf else self.value(value)
        if type(x) is Tensor and type(x._cell) is Cell:
            name = script.let(f"wrap({content})")
        else:
            name = script.let(f"object.__new__({script.constant(type(x))})")
            script.add(f"{name}._cell = {script.constant(type(x._cell))}({content})")
        if x._is_mutable:
            script.add(f"{name}._is_mutable = True")
        if strides := strides_of(x):
            script.add(f"{name}._strides = {strides}")
        if is_leaf:
            if node.watch.hooks:  # type: ignore[union-attr]
                self.fall_back(f"{label} has a hook")
            script.add(f"{name}.requires_grad_()")
        self.made[id(x)] = x, name
        if x._grad is not None:
            script.add(f"{name}._grad = {self.describe(x._grad, label)}")
        for key in [key for key in vars(x) if key not in TENSOR_STATE]:
            script.add(
                f"{name}.__dict__[{script.constant(key)}] = {self.describe(vars(x)[key], label)}"
            )
        return name

    def _new_object(self, x: Any, label: str) -> str:
        script, kind = self.script, type(x)
        made = script.constant(kind)
        if isinstance(x, tuple) and (kind is tuple or hasattr(x, "_fields")):
            items = tuple_of([self.describe(item, label) for item in x])
            return script.let(items if kind is tuple else f"tuple.__new__({made}, {items})")
        is_plain = not is_library_class(kind) or package_of(kind.__module__) == "xpgrad"
        is_plain &= not callable(x) and kind.__new__ in (object.__new__, dict.__new__, list.__new__)
        if kind in (list, dict, set, OrderedDict, Counter, types.SimpleNamespace):
            name = script.let(f"{made}()")
        elif kind is defaultdict:
            name = script.let(f"{made}({self.describe(x.default_factory, label)})")
        elif kind is deque:
            name = script.let(f"{made}((), {x.maxlen})")
        elif is_plain:
            name = script.let(f"{made}.__new__({made})")
        else:
            self.fall_back(f"{label} is a new {kind.__name__}, which cannot be made again")
            return "None"
        self.made[id(x)] = x, name
        if isinstance(x, dict):
            for key, item in x.items():
                script.add(f"{name}[{self.describe(key, label)}] = {self.describe(item, label)}")
        elif isinstance(x, list | deque | set):
            self._fill(name, x, label)
        state: Any = object.__getstate__(x) if is_plain else getattr(x, "__dict__", None)
        for attributes in state if isinstance(state, tuple) else [state]:
            for key, item in (attributes or {}).items():
                item = self.describe(item, label)
                script.add(f"object.__setattr__({name}, {script.constant(key)}, {item})")
        return name

    def _fill(self, name: str, x: Any, label: str) -> None:
        items = tuple_of([self.describe(item, label) for item in x])
        self.script.add(f"{name}.{'update' if isinstance(x, set) else 'extend'}({items})")

    # Changes

    def _cell(self, slot: Slot) -> None:
        assert slot.cell is not None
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
        for found in self.guards.tensors:
            if found.slot.cell is slot.cell and found.slot.view is not None:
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
            owner = next(x for x in self.guards.tensors if x.slot.cell is slot.cell)
            self.first.add(f"{owner.name}.requires_grad_({node is not None})")
            if owner.slot is not slot:
                self.fall_back(f"it changes {slot.label}.requires_grad")
            if node is not None:
                self.outside[node] = self.first.let(f"tape_node({slot.cell_name}.value)")

    def _argument(self, slot: Slot) -> None:
        if slot.cell is None or not slot.cell.version:
            return
        guards = self.guards.script
        others = [x.array_name for x in self.guards.arguments.values() if x is not slot]
        for other in others + [name for _, name in self.guards.arrays]:
            guards.require(f"not overlap({slot.array_name}, {other})", slot.label)
        self.script.add(f"{slot.array_name}[...] = {self.array(slot.cell.value)}")

    def _tensor_state(self, found: TensorInput) -> None:
        x, name, label = found.tensor, found.name, found.slot.label
        if x._cell is not found.slot.cell or x._view is not found.slot.view:
            self.tensors.append(x)
            node = tape_node(x._borrow())
            if node is not None and node.op is None and node not in self.outside:  # a new leaf
                self.script.add(
                    f"{name}._cell, {name}._view = Cell({self.array(x._borrow())}), None"
                )
                self.script.add(f"{name}.requires_grad_()")
            else:
                self.script.add(
                    f"{name}._cell, {name}._view = Cell({self.value(x._borrow())}), None"
                )
        if x._grad is not found.grad:
            self._plan_gradient_reuse(found.grad, x._grad)
            self.script.add(f"{name}._grad = {self.describe(x._grad, f'{label}.grad')}")
        extra = {key: item for key, item in vars(x).items() if key not in TENSOR_STATE}
        if extra or found.attributes:
            self._dict_changes(
                DictSnapshot(extra, name, label, are_attributes=True, before=found.attributes)
            )

    def _plan_gradient_reuse(self, old: Tensor | None, new: Tensor | None) -> None:
        """A new `.grad` may reuse the memory of the old one, if both are plain and alike."""
        if old is None or new is None or id(new) in self.guards.seen or id(new) in self.made:
            return
        found = self.found[id(old)]
        for x in (old, new):
            if type(x) is not Tensor or vars(x).keys() - {"_cell"} != {"_is_mutable"}:
                return
        var = self.capture.operand(beneath_tape(new._borrow()))
        is_new = var not in self.slots and id(new._cell) not in self.guards.cells
        is_new &= not any(other._cell is new._cell for other in self.tensors)
        is_left = old._cell is found.slot.cell and old._cell.version == found.slot.version
        is_plain = found.slot.node is None and not new.requires_grad and type(new._cell) is Cell
        if is_new and is_left and is_plain and repr(var) == repr(found.slot.var):
            self.array(new._borrow())
            self.made[id(new)] = new, f"n{len(self.gradients)}"
            self.gradients.append((found, var, self.made[id(new)][1]))
            self.tensors.append(new)

    def _dict_changes(self, snapshot: DictSnapshot) -> None:
        script = self.script
        if snapshot.has_runtime_changes() and not self.capture.repeats:
            self.fall_back(f"it changes the settings in {snapshot.label}")
        if snapshot.is_reordered():
            self.fall_back(f"it reorders {snapshot.label}")
        for key, item in snapshot.changes().items():
            label = f"{snapshot.label}[{key!r:.40}]" if is_atom(key) else snapshot.label
            name = self.describe(key, label)
            if item is ABSENT:
                script.add(
                    f"delattr({snapshot.name}, {name})"
                    if snapshot.are_attributes
                    else f"del {snapshot.name}[{name}]"
                )
                continue
            value = self._stored_value(
                snapshot.entries, key, snapshot.before.get(key), label, snapshot.are_attributes
            )
            script.add(
                f"setattr({snapshot.name}, {name}, {value})"
                if snapshot.are_attributes
                else f"{snapshot.name}[{name}] = {value}"
            )

    def _stored_value(
        self, entries: Any, key: Any, old: Any, label: str, is_attribute: bool = False
    ) -> str:
        """An expression for `entries[key]`. Code that was given arrays would store an array."""
        item = entries[key]
        value = self.describe(item, label)
        if is_attribute or not isinstance(item, Tensor) or not self.guards.arguments:
            return value
        if id(item) in self.arguments:
            entries[key] = self.arguments[id(item)][0]
        elif not isinstance(old, Tensor) and is_array(old) and not item.requires_grad:
            entries[key] = duplicate(innermost(item._borrow()))
            return f"duplicate({value}._borrow())"
        return value

    def _list_changes(self, snapshot: ListSnapshot) -> None:
        if not snapshot.has_changed():
            return
        if isinstance(snapshot.items, list) and len(snapshot.items) == len(snapshot.before):
            for i, old in enumerate(snapshot.before):
                if snapshot.items[i] is not old:
                    value = self._stored_value(snapshot.items, i, old, snapshot.label)
                    self.script.add(f"{snapshot.name}[{i}] = {value}")
        else:
            self.script.add(f"{snapshot.name}.clear()")
            self._fill(snapshot.name, snapshot.items, snapshot.label)

    def _open_tape(self) -> None:
        """Give each replay new tape nodes for the results that can still be differentiated."""
        tape = self.tape = OpenTape(list(self.roots), self.outside, self.fall_back)
        parents = tuple_of([self.node(node) for node in tape.take_parents()])
        saved = tuple_of([self.array(value) for value in tape.take_saved()])
        self.first.add(f"{tuple_of(self.roots.values())} = open_tape({parents}, {saved})")


def freed_like(node: Node, op: Op) -> Node:
    """A copy of a node that backward() has freed. It has no state, so all replays share it."""
    freed = Node(node)
    freed.op = op
    return freed
