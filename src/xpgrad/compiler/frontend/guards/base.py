"""`Guards`: the checks written so far, what they reach, and the checks of containers."""

import re
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from xpgrad.compiler.bytecode_names import REFLECTIVE
from xpgrad.compiler.frontend.guards.snapshots import (
    ABSENT,
    Attributes,
    DictSnapshot,
    ListSnapshot,
    fingerprint,
)
from xpgrad.compiler.frontend.inputs import Slot, TensorInput
from xpgrad.compiler.frontend.python_source import Script, is_atom
from xpgrad.core.boxes import Array
from xpgrad.core.symbols import Symbol
from xpgrad.core.user_code import package_of
from xpgrad.nn.hooks import Hooked
from xpgrad.nn.module import Module
from xpgrad.tensors.tensor import Tensor

MANY = 16  # more immutable items than this are compared in one call
MODULE_STATE = frozenset(("training", "_buffers", "_hook_tables", "forward", "__call__"))


@dataclass
class RuntimeState:
    """Objects whose numbers a replay reads afresh. Each is keyed by id, and gives its variable."""

    objects: dict[int, str] = field(default_factory=dict)  # optimizers, schedulers, generators
    groups: dict[int, str] = field(default_factory=dict)  # parameter groups
    # For a parameter's optimizer state: its variable, its step count's variable, and the count.
    counts: dict[int, tuple[str, str, int]] = field(default_factory=dict)
    dicts: set[int] = field(default_factory=set)  # containers that only the optimizer may read
    # Gradients and optimizer state that only xpgrad reads, whatever their `.grad` and strides.
    tensors: set[int] = field(default_factory=set)
    changing: list[str] = field(default_factory=list)  # dicts to restore if a replay fails


class Guards:
    """The guards of one call. Only attributes in `names`, which its code mentions, need one."""

    def __init__(self, names: frozenset[str], pinned: frozenset[int]) -> None:
        self.names, self.named = names, set[str]()  # found by earlier passes, and by this pass
        # Ids of array arguments and optimizer dicts that the step also reaches by another path.
        # They are guarded by value, and are not inputs.
        self.pinned = set(pinned)
        self.is_reflective = not names.isdisjoint(REFLECTIVE)
        self.script = Script("g", is_guards=True)
        self.seen: dict[int, tuple[Any, str]] = {}  # by id: each object, and its variable
        self.tensors: list[TensorInput] = []
        self.cells: dict[int, Slot] = {}
        self.views: dict[int, Slot] = {}
        self.arguments: dict[int, Slot] = {}  # the arguments that are raw arrays
        self.arrays: list[tuple[Array, str]] = []  # all other arrays, and their variables
        self.dicts: list[DictSnapshot] = []
        self.lists: list[ListSnapshot] = []
        # Tests that must still pass after the call, each with the reason to give if it fails.
        self.watched: list[tuple[Callable[[], bool], str]] = []
        self.runtime = RuntimeState()
        self.code: set[tuple[int, str, int]] = set()  # functions read: id of globals, name, line
        self.passed: set[str] = set()  # see `MentionedNames`
        self.lines: dict[str, str] = {}  # for each name, a file and line that mention it
        self.impure_builtins: list[tuple[str, str]] = []  # labels, and the functions' names
        self._namespaces: dict[int, DictSnapshot] = {}
        self.scope: Any = None  # of the symbols, if the call is recorded with any
        self.bound: set[str] = set()  # the symbols that the guards have given a value
        self.classes: set[tuple[type, bool]] = set()
        self.mutable: list[str] = []  # the variables that must hold distinct objects

    def visit(self, x: Any, expression: str, label: str, is_argument: bool = False) -> None:
        """Guard `x`, the value of `expression`, and all that can be reached from `x`."""
        raise NotImplementedError

    def enter(self, x: Any, name: str) -> None:
        self.seen[id(x)] = x, name
        if type(x) is not types.FunctionType:
            self.mutable.append(name)

    def require_identical(self, x: Any, expression: str, label: str) -> None:
        self.script.require(f"{expression} is {self.script.constant(x)}", label)

    def bind(self, symbol: Symbol, expression: str, label: str) -> None:
        """Give the symbol the value of the expression, or check it against the value it has."""
        name, script = symbol.text, self.script
        if name in self.bound:
            return script.require(f"same({expression}, {name})", label)
        self.bound.add(name)
        script.add(f"{name} = {expression}", label)
        if name in symbol.scope.least:
            script.require(f"{name} >= {symbol.scope.least[name]}", label)
        else:
            script.require(f"type({name}) is {script.constant(symbol.__class__)}", label)

    def add_symbol_guards(self) -> None:
        """Add the lines that compute the other symbols, and check what Python learned of them."""
        self.script.constants |= self.scope.constants
        for line in self.scope.lines:
            if guard := self.scope.guards.get(line):
                self.script.require(line, f"the outcome of a test at {guard.line}")
            else:
                self.script.add(line, "a number")

    def size(self) -> int:
        """Roughly how many values are guarded."""
        items = sum(len(x.before) for x in self.lists) + sum(len(x.before) for x in self.dicts)
        return len(self.script.lines) + items

    def located(self, label: str) -> str:
        """The label, with a line of the step that mentions it."""
        lines = (self.lines.get(name) for name in re.findall(r"\w+", label))
        line = next(filter(None, lines), None)
        return f"{label} at {line}" if line else label

    def distrust(self, label: str, what: str) -> None:
        """Stay eager if the code mentions this value, since the profile hook cannot see its use."""
        attribute = label.rpartition(".")[2].partition("[")[0]
        if "." not in label or self.is_named(attribute):
            self.watched.append((lambda: False, f"it uses {self.located(label)}, {what}"))

    def violation(self) -> str:
        """After the call, the reason to stay eager if it has changed something that is watched."""
        return next((reason for holds, reason in self.watched if not holds()), "")

    def has_changes(self) -> bool:
        """After the call, whether anything that the guards reach has changed."""
        slots = (*self.cells.values(), *self.arguments.values())
        return (
            any(slot.cell.version != slot.version for slot in slots)
            or any(x.tensor._grad is not x.grad for x in self.tensors)
            or any(x.tensor._cell is not x.slot.cell for x in self.tensors)
            or any(x.changes() or x.has_runtime_changes() for x in self.dicts)
            or any(x.has_changed() for x in self.lists)
            or bool(self.violation())
        )

    def watch_state(self, x: Any, reason: str) -> bytes | None:
        """Stay eager if the call changes how `x` pickles. Returns the pickle, if any."""
        if (state := fingerprint(x)) is not None:
            self.watched.append((lambda: fingerprint(x) == state, reason))
        return state

    # Containers

    def visit_items(self, x: Any, name: str, label: str, is_argument: bool = False) -> None:
        script, items = self.script, list(x)
        if len(items) > MANY and all(map(is_atom, items)):
            return script.require(f"same_items({name}, {script.constant(items)})", label)
        if len(items) > MANY:  # unpacking a list that has grown would take long to fail
            script.require(f"len({name}) == {len(items)}", f"the length of {label}")
        for i, item in enumerate(script.unpack(name, len(items), f"the length of {label}")):
            self.visit(items[i], item, f"{label}[{i}]", is_argument)

    def entries(self, x: Any, name: str, label: str) -> Iterable[tuple[Any, str]]:
        """Guard a dict's keys and their order. Returns each key with its value's variable."""
        script, keys = self.script, list(x)
        if not keys:
            script.require(f"not {name}", label)
            return ()
        if all(type(key) is str for key in keys):
            script.require(f"has_keys({name}, {script.constant(keys)})", label)
        else:
            self.visit_items(keys, name, label)
        return zip(keys, script.unpack(f"{name}.values()", len(keys), label), strict=True)

    def open_dict(
        self, x: Any, name: str, label: str
    ) -> tuple[DictSnapshot, Iterable[tuple[Any, str]]]:
        self.dicts.append(snapshot := DictSnapshot(x, name, label, before=dict(x)))
        return snapshot, self.entries(x, name, f"the entries of {label}")

    def visit_dict(self, x: Any, name: str, label: str, is_argument: bool = False) -> None:
        if len(x) > MANY and all(map(is_atom, (*x, *x.values()))):
            self.dicts.append(DictSnapshot(x, name, label, before=dict(x)))
            self.visit_items(x, name, label)
            return self.visit_items(x.values(), f"{name}.values()", label)
        for key, item in self.open_dict(x, name, label)[1]:
            shown = f"{key!r:.40}" if is_atom(key) else "..."
            self.visit(x[key], item, f"{label}[{shown}]", is_argument)

    # Objects

    def is_named(self, key: Any) -> bool:
        return self.is_reflective or key in self.names

    def visit_attributes(self, x: Any, name: str, label: str) -> None:
        """Guard the attributes that the step names, or all if a library's methods may read them."""
        owners = [kind for kind in type(x).__mro__ if kind not in (Module, Hooked)]
        is_whole = any(package_of(c.__module__) in ("xpgrad", "numpy", "scipy") for c in owners)
        if types.SimpleNamespace in owners:  # if it is passed on, `str` or `==` may read it all
            key = label.rpartition(".")[2]
            is_whole |= not key.isidentifier() or f"({key})" in self.names
        for kind in owners:
            for key, member in vars(kind).items() if "__slots__" in vars(kind) else ():
                if type(member) is types.MemberDescriptorType and (is_whole or self.is_named(key)):
                    self.visit_attribute(x, name, key, f"{label}.{key}")
        if type(entries := getattr(x, "__dict__", None)) is not dict:
            return
        for key, item in self.open_dict(entries, self.script.let(f"{name}.__dict__"), label)[1]:
            is_part = key in MODULE_STATE or isinstance(entries[key], Module | Tensor | None)
            is_content = key in ("data", "maps") and isinstance(x, Mapping | Sequence)
            if is_whole or self.is_named(key) or is_content or (is_part and isinstance(x, Module)):
                self.visit(entries[key], item, f"{label}.{key}")

    def visit_attribute(self, x: Any, name: str, key: str, label: str) -> None:
        snapshot = DictSnapshot(Attributes(x), f"Attributes({name})", label, is_whole=False)
        value = snapshot.before[key] = snapshot.entries.get(key, ABSENT)
        self.dicts.append(snapshot)
        read = f"Attributes({name}).get({key!r}, ABSENT)" if value is ABSENT else f"{name}.{key}"
        self.visit(value, read, label)

    def visit_keys(
        self, snapshot: DictSnapshot, keys: Iterable[str], prefix: str, source: str = ""
    ) -> None:
        """Guard these keys of a namespace, or their absence, and note their values."""
        for key in keys:
            if key not in snapshot.before:
                value = snapshot.before[key] = snapshot.entries.get(key, ABSENT)
                read = "{}.get({}, ABSENT)" if value is ABSENT else "{}[{}]"
                read = read.format(source or snapshot.name, self.script.constant(key))
                self.visit(value, read, prefix + key)

    def namespace(self, entries: dict[str, Any]) -> DictSnapshot:
        if id(entries) not in self._namespaces:
            snapshot = DictSnapshot(
                entries, self.script.constant(entries), "a global", is_whole=False
            )
            self._namespaces[id(entries)] = snapshot
            self.dicts.append(snapshot)
        return self._namespaces[id(entries)]
