"""Writes Python that rebuilds, from a program's outputs, the objects that a call has made."""

import types
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np

from xpgrad.autodiff.backward import is_freed, is_view
from xpgrad.autodiff.modes import ALL_PAUSED, TAPE_PAUSED
from xpgrad.autodiff.reverse import Node
from xpgrad.compiler.capture import unrecorded
from xpgrad.compiler.frontend.array_arguments import COMPUTED_VIEW, ArrayArguments, plain_type
from xpgrad.compiler.frontend.compiled_backward import OpenTape, split_at_results
from xpgrad.compiler.frontend.guards.arrays import TENSOR_STATE
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.overlap import overlaps
from xpgrad.compiler.frontend.inputs import (
    Slot,
    TensorInput,
    beneath_tape,
    tape_node,
)
from xpgrad.compiler.frontend.python_source import Script, is_atom, tuple_of
from xpgrad.compiler.frontend.recording import StepCapture
from xpgrad.core.boxes import Value
from xpgrad.core.graph import Var
from xpgrad.core.op import Op
from xpgrad.core.symbols import SYMBOLS, hint, map_symbols
from xpgrad.core.user_code import is_library_class, package_of
from xpgrad.dropin.shadows import shadow_or_self
from xpgrad.ops.indexing import Cell
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.detached import Source, Steps, source_of, steps_of
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.memory_order import strides_of
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.views import ReadOnlyStep


class ResultWriter:
    """The lines find the program's outputs in `o0`, `o1` and so on."""

    def __init__(self, guards: Guards, capture: StepCapture, arguments: ArrayArguments) -> None:
        self.guards, self.capture, self.arguments = guards, capture, arguments
        self.fall_back = capture.fall_back
        # A replay runs these in order: they make tape nodes, then tensors, then all the rest.
        self.first, self.values, self.script = Script("f"), Script("v"), Script("w")
        groups = guards.cells, guards.views, guards.arguments
        self.slots = {x.var: x for group in groups for x in group.values()}
        self.outputs: dict[Var, str] = {}
        self.uses: Counter[Var] = Counter()
        self.named: set[str] = set()  # the variables that are returned or stored
        self.made: dict[int, tuple[Any, str]] = {}  # by id: each new object, and its variable
        self.tensors: list[Tensor] = []  # new or rebound, to unbox when the recording ends
        self.outside: dict[Node, Any] = {x.node: x for x in self.slots.values() if x.node}
        self.roots: dict[Node, str] = {}
        self.tapes: list[OpenTape] = []
        # By id, an expression for each cell and view that a new tensor may share.
        self.cells = {key: slot.cell_name for key, slot in guards.cells.items()}
        self._views = {id(x.slot.view): f"{x.name}._view" for x in guards.tensors if x.slot.view}
        self.users: dict[int, list[TensorInput]] = defaultdict(list)  # of each cell, by its id
        for found in guards.tensors:
            self.users[id(found.slot.cell)].append(found)
        self.new_tensors: dict[int, list[Tensor]] = defaultdict(list)  # by the id of their cell
        self._arrays: set[int] = set()  # ids of the new tensors that represent arrays
        self._constants: list[np.ndarray] = []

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
            if base not in self.outside and is_freed(base):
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
        for known in (self.guards.seen, self.made):
            if id(x) in known:
                self.named.add(known[id(x)][1])
                return known[id(x)][1]
        if is_atom(x) or type(x) in SYMBOLS or isinstance(x, type | types.ModuleType):
            return self.script.constant(x)
        if isinstance(x, Tensor):
            name = self._new_tensor(x, label, self.arguments.is_array(x))
        elif (shadow := shadow_or_self(x)) is not x:  # lift keeps the array's traced values there
            name = self._new_tensor(shadow, label, is_array=True)
        elif isinstance(x, np.ndarray) or is_array(x):
            self._constants.append(x)
            if x.dtype == object:
                self.fall_back(f"{label} is a new array of objects, which cannot be made again")
            copy = x.copy("K") if isinstance(x, np.ndarray) else unrecorded(duplicate, x)
            name = self.script.let(f"deepcopy({self.script.constant(copy)})")
        else:
            name = self._new_object(x, label)
        self.made[id(x)] = x, name
        return name

    def _new_tensor(self, x: Tensor, label: str, is_array: bool) -> str:
        """Name the tensor. `finish` defines it, once it is known what shares its memory."""
        if id(x) in self.made:
            return self.made[id(x)][1]
        if x._view and any(getattr(view.step, "indices", ()) for view in x._view.lineage()):
            x._cell, x._view = Cell(x._share()), None  # `y[i]`, whose `i` changes with each call
        name = f"t{len(self.tensors)}"
        self.made[id(x)] = x, name
        self.tensors.append(x)
        self.new_tensors[id(x._cell)].append(x)
        self._arrays.update([id(x)] * is_array)
        extra = {key: item for key, item in vars(x).items() if key not in TENSOR_STATE}
        for key, item in (extra if x._grad is None else extra | {"_grad": x._grad}).items():
            target = f"{name}.__dict__[{self.script.constant(key)}]"
            self.script.add(f"{target} = {self.describe(item, label)}")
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

    def finish(self) -> None:
        """Define the new tensors, and the tape nodes that they need."""
        for key, tensors in self.new_tensors.items():
            self._define_arrays(key, [x for x in tensors if id(x) in self._arrays])
            self._define_tensors(key, [x for x in tensors if id(x) not in self._arrays])
        for tensors in self.new_tensors.values():
            self._link_detached(tensors)
        arrays = [*self._constants, *(x for x, _ in self.guards.arrays)]
        if self._constants and any(min(pair) < len(self._constants) for pair in overlaps(arrays)):
            self.fall_back("it returns or keeps a view of a constant array")
        for roots in split_at_results(list(self.roots), self.outside):
            tape = OpenTape(roots, self.outside, self.fall_back)
            parents = tuple_of([self.node(node) for node in tape.take_parents()])
            saved = tuple_of([self.array(value) for value in tape.take_saved()])
            names = {root: self.roots[root] for root in roots}
            sized = f".at({tuple_of(tape.symbols)})" if tape.symbols else ""
            call = f"open_tapes[{len(self.tapes)}]{sized}({parents}, {saved})"
            self.first.add(f"{tuple_of(names.values())} = {call}")
            self.outside |= names
            self.tapes.append(tape)

    def _define_arrays(self, key: int, tensors: list[Tensor]) -> None:
        """Arrays that share a cell become views of one array: the argument, if it is one."""
        script, argument = self.values, self.arguments.by_cell.get(key)
        base = argument[1] if argument else ""
        for x in tensors:
            path, is_shared = self.arguments.path(x), base or len(tensors) > 1
            if path is None and is_shared and x._view is not None:
                self.fall_back(COMPUTED_VIEW)
            if path is None or not is_shared:
                kind = script.constant(plain_type(x))
                value = f"as_type({self.array(x._borrow())}, {kind}, {strides_of(x)})"
            else:
                base = base or self._base(x._cell, tensors)
                value = f"read({base}, path={script.constant(path)})" if path else base
            script.add(f"{self.made[id(x)][1]} = {value}")

    def _base(self, cell: Cell, tensors: list[Tensor]) -> str:
        wholes = [x for x in tensors if x._view is None]
        if not wholes and any(x._strides for x in tensors):
            self.fall_back("it returns or keeps transposed views of one array: use a .copy()")
        strides = self.arguments.base_strides[id(cell)] = strides_of(wholes[0]) if wholes else None
        return self.values.let(f"as_type({self.array(cell.value)}, ndarray, {strides})")

    def _define_tensors(self, key: int, tensors: list[Tensor]) -> None:
        """Tensors that share a cell, with each other or with a tensor from outside, do so again."""
        script = self.values
        is_shared = key in self.cells or len(tensors) > 1
        for x in sorted(tensors, key=lambda x: x._view is not None):
            name, value = self.made[id(x)][1], x._cell.value if is_shared else x._borrow()
            node = tape_node(value)
            is_leaf = node is not None and node.op is None and node not in self.outside
            if key in self.guards.cells:
                self.guards.cells[key].guard(self.guards.script)
            if key not in self.cells or not is_shared:
                content = self.array(value) if is_leaf else self.value(value)
                self.cells[key] = script.let(f"{script.constant(type(x._cell))}({content})")
            script.add(f"{name} = object.__new__({script.constant(type(x))})")
            script.add(f"{name}._cell = {self.cells[key]}")
            if is_shared and x._view is not None:
                script.add(f"{name}._view = {self._view(x)}")
            if x._is_mutable:
                script.add(f"{name}._is_mutable = True")
            if strides := x._strides if is_shared else strides_of(x):
                script.add(f"{name}._strides = {strides}")
            if is_leaf and x._view is None:
                script.add(f"{name}.requires_grad_()")
            if is_leaf and node and node.watched().hooks:
                self.fall_back("it returns or keeps a new leaf that has a hook")

    def _link_detached(self, tensors: list[Tensor]) -> None:
        """A write to a `.detach()` reaches its source, if that outlives the call."""
        x = tensors[0]
        if (source := source_of(x._cell)) is None or id(x) in self._arrays:
            return
        cell: Any = source.cell()
        steps = source.steps + (steps_of(x) if len(tensors) == 1 else ())
        found = [found.tensor for found in self.users.get(id(cell), ())]
        for anchor in (*found, *self.new_tensors.get(id(cell), ())):
            if steps[: len(start := steps_of(anchor))] == start and id(anchor) not in self._arrays:
                rest = self.script.constant(steps[len(start) :])
                ends = f"{self.made[id(x)][1]}, {self.describe(anchor, '')}"
                self.script.add(f"link_detached({ends}, {rest}, {source.version == cell.version})")
                return

    def _view(self, x: Tensor) -> str:
        parent, constant = "None", self.values.constant
        for view in x._view.lineage() if x._view else ():
            if id(view) not in self._views:
                if (node := tape_node(view.alias)) and node.watch and node not in self.outside:
                    self.fall_back("it returns or keeps a view whose gradient it hooks or retains")
                if self.guards.scope and isinstance(view.step, ReadOnlyStep):
                    self.fall_back("it returns or keeps a read-only view")  # its shape is no symbol
                paused = view.paused if view.paused == ALL_PAUSED else min(view.paused, TAPE_PAUSED)
                made = f"View({parent}, {constant(view.step)}, {paused})"
                name = self._views[id(view)] = self.values.let(made)
                if node and node not in self.outside and view.version == x._cell.version:
                    state = f"{self.value(view.alias)}, {self.cells[id(x._cell)]}.version"
                    self.values.add(f"{name}.alias, {name}.version = {state}")  # keep its node
            parent = self._views[id(view)]
        return parent


def link_detached(x: Tensor, anchor: Tensor, steps: Steps, is_current: bool) -> None:
    """Make `x` the `.detach()` of the view that these steps take of `anchor`."""
    if source := source_of(anchor.detach()._cell):
        version = source.version if is_current else -1
        x._cell.source = Source(source.cell, source.steps + steps, version)


def freed_like(node: Node, op: Op) -> Node:
    """A copy of a node that backward() has freed. It has no state, so all replays share it."""
    freed = Node(node)
    freed.op, freed.shape = op, map_symbols(hint, node.shape)
    return freed
