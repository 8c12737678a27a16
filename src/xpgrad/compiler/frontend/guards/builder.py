"""One walk from a function finds all that a call of it can depend on, and writes the guards.

The guards take the same way from the function to each value, and leave what they pass in variables.
So they hold for other objects of the same build, such as a tensor's successor or a model's copy.
"""

import functools
import io
import logging
import os
import random
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from xpgrad.compiler.frontend.guards import hyperparameters
from xpgrad.compiler.frontend.guards.arrays import visit_array, visit_tensor
from xpgrad.compiler.frontend.guards.bytecode_names import REFLECTIVE
from xpgrad.compiler.frontend.guards.code import (
    MODULE_STATE,
    is_fixed,
    visit_builtin,
    visit_cached,
    visit_class,
    visit_function,
    visit_module,
)
from xpgrad.compiler.frontend.guards.snapshots import (
    ABSENT,
    Attributes,
    DictSnapshot,
    ListSnapshot,
    fingerprint,
)
from xpgrad.compiler.frontend.inputs import Slot, TensorInput
from xpgrad.compiler.frontend.python_source import SINGLETONS, Script, Unguardable, is_atom
from xpgrad.core.adapters import Adapter
from xpgrad.core.op import Op
from xpgrad.core.user_code import is_library_class, package_of
from xpgrad.nn.hooks import Hooked
from xpgrad.nn.module import Module
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.tensor import Tensor

MAX_GUARDS = 200_000
MANY = 16  # more atoms than this are compared in one call

FOREIGN_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
INERT = (Op, Adapter, np.ufunc, io.IOBase, logging.Logger)

# The parts of wrappers around functions.
PARTS: dict[Any, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
Cached = type(functools.cache(id))


def walk_from(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "GuardBuilder":
    """Each walk may find code that names more attributes, so walk until none does."""
    names: frozenset[str] = frozenset()
    pinned: frozenset[int] = frozenset()
    while True:
        walk = GuardBuilder(names, pinned)
        try:
            walk.start(function, args, kwargs)
        except RecursionError:
            raise Unguardable("it reaches objects that are nested too deeply to guard") from None
        if walk.named <= names and walk.pinned <= pinned:
            return walk
        names, pinned = names | walk.named, pinned | walk.pinned


class GuardBuilder:
    def __init__(self, names: frozenset[str], pinned: frozenset[int]) -> None:
        self.names, self.named = names, set[str]()
        self.pinned = set(pinned)  # dicts of an optimizer that the step also reaches by itself
        self.is_reflective = not names.isdisjoint(REFLECTIVE)
        self.script = Script("g")
        self.seen: dict[int, tuple[Any, str]] = {}  # by id: each object, and its variable
        self.tensors: list[TensorInput] = []
        self.cells: dict[int, Slot] = {}
        self.views: dict[int, Slot] = {}
        self.bare: dict[int, Slot] = {}  # arguments that are arrays
        self.arrays: list[tuple[Any, str]] = []  # all other arrays, and their variables
        self.keyed: list[DictSnapshot] = []
        self.listed: list[ListSnapshot] = []
        self.watched: list[tuple[Callable[[], bool], str]] = []  # what must stay as it is, or why
        self.live = hyperparameters.RuntimeState()
        self._namespaces: dict[int, DictSnapshot] = {}
        self.classes: set[tuple[type, bool]] = set()
        self.mutable: list[str] = []

    def start(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        script = self.script
        hyperparameters.guard_context(self)
        for i, name in enumerate(script.unpack("args", len(args), "the number of arguments")):
            self.visit(args[i], name, f"argument {i}", is_argument=True)
        for key, name in self._entries(kwargs, "kwargs", "the keyword arguments"):
            self.visit(kwargs[key], name, f"argument {key}", is_argument=True)
        self.visit(function, "function", getattr(function, "__name__", "self"))
        label = "which of its tensors, arrays and objects are one and the same"
        cells = [slot.cell_name for slot in self.cells.values()]
        for distinct in (cells, [f"id({name})" for name in self.mutable]):
            if len(distinct) > 1:
                script.require(f"len({{{', '.join(distinct)}}}) == {len(distinct)}", label)

    def visit(self, x: Any, expression: str, label: str, is_argument: bool = False) -> None:
        """Guard `x`, which the expression gives, and all that can be reached from it."""
        script, kind = self.script, type(x)
        if len(script.lines) > MAX_GUARDS:
            raise Unguardable(f"it reaches too many values to guard, as in {label}")
        if issubclass(kind, (*SINGLETONS, *INERT)) or kind is object:
            return self.require_identical(x, expression, label)
        if is_atom(x):
            name, constant = script.let(expression, label), script.constant(x)
            return script.require(f"{name} is {constant} or same({name}, {constant})", label)
        if issubclass(kind, types.ModuleType):
            self.require_identical(x, expression, label)
            return visit_module(self, x)
        if issubclass(kind, type):
            self.require_identical(x, expression, label)
            return visit_class(self, x, is_called=True)
        if id(x) in self.seen and not (id(x) in self.bare and not is_argument):
            self.pinned.update({id(x)} & self.live.dicts)
            return script.require(f"{expression} is {self.seen[id(x)][1]}", label)
        if kind is types.FunctionType and is_fixed(x):
            return self.require_identical(x, expression, label)
        name = script.let(expression, label)
        script.require(f"type({name}) is {script.constant(kind)}", label)
        if kind in PARTS:
            for part in PARTS[kind]:
                self.visit(getattr(x, part), f"{name}.{part}", label)
        elif kind is types.BuiltinMethodType:
            visit_builtin(self, x, name, label)
        elif kind is tuple:
            self.visit_items(x, name, label, is_argument)
        elif isinstance(x, Tensor):
            visit_tensor(self, x, name, label)
        elif isinstance(x, np.ndarray) or (is_library_class(kind) and is_array(x)):
            visit_array(self, x, name, label, is_argument)
        else:
            self.enter(x, name)
            self._object(x, name, label, is_argument)

    def enter(self, x: Any, name: str) -> None:
        self.seen[id(x)] = x, name
        if type(x) is not types.FunctionType:
            self.mutable.append(name)

    def require_identical(self, x: Any, expression: str, label: str) -> None:
        self.script.require(f"{expression} is {self.script.constant(x)}", label)

    def _object(self, x: Any, name: str, label: str, is_argument: bool) -> None:
        kind, script = type(x), self.script
        if kind is types.FunctionType:
            return visit_function(self, x, name, label)
        if kind is types.CellType:
            return self._attribute(x, name, "cell_contents", label)
        if kind is weakref.ref or kind is ContextVar:
            read = f"{name}()" if kind is weakref.ref else f"{name}.get(None)"
            return self.visit(x() if kind is weakref.ref else x.get(None), read, label)
        if package_of(kind.__module__) == "xpgrad" and hasattr(kind, "_guarded"):
            (part,) = kind._guarded
            return self.visit(getattr(x, part), f"{name}.{part}", label)
        if kind is Cached:
            return visit_cached(self, x, name, label)
        if x is os.environ:
            return self.visit(vars(x)["_data"], f"{name}._data", "os.environ")
        if isinstance(x, FOREIGN_GENERATORS):
            return self.watch_state(x, f"it draws from {label}: use xg.random")
        if isinstance(x, int | float | complex | str | bytes):  # of a subclass
            self.require_identical(x, name, label)
        elif isinstance(x, dict | types.MappingProxyType):
            self.visit_dict(x, name, label, is_argument=is_argument)
        elif isinstance(x, list | deque | tuple | set | frozenset):
            self.visit_items(x, name, label, is_argument)
            if not isinstance(x, tuple | frozenset):
                self.listed.append(ListSnapshot(x, name, label, list(x)))
        elif isinstance(x, MappingView):
            self.visit_items(x, name, label)
        elif isinstance(x, Iterator) and (is_library_class(kind) or _is_opaque(x)):
            raise Unguardable(f"it may take items from the iterator {label}: pass them in")
        elif _is_opaque(x) and (state := self.watch_state(x, f"it changes {label}")):
            return script.require(f"fingerprint({name}) == {script.constant(state)}", label)
        elif _is_opaque(x):
            self.require_identical(x, name, label)
        if "id()" in self.names:
            script.require(f"id({name}) == {id(x)}", label)
        if not hyperparameters.visit(self, x, name, label):
            visit_class(self, kind, is_called=False)
            self.visit_attributes(x, name, label)

    def watch_state(self, x: Any, reason: str) -> Any:
        if (state := fingerprint(x)) is not None:
            self.watched.append((lambda: fingerprint(x) == state, reason))
        return state

    # Containers

    def visit_items(self, x: Any, name: str, label: str, is_argument: bool = False) -> None:
        script, items = self.script, list(x)
        if len(items) > MANY and all(map(is_atom, items)):
            return script.require(f"same_items({name}, {script.constant(items)})", label)
        for i, item in enumerate(script.unpack(name, len(items), f"the length of {label}")):
            self.visit(items[i], item, f"{label}[{i}]", is_argument)

    def _entries(self, x: Any, name: str, label: str) -> Iterable[tuple[Any, str]]:
        """Guard a dict's keys and their order. Gives each key, with its value's variable."""
        script, keys = self.script, list(x)
        if not keys:
            script.require(f"not {name}", label)
            return ()
        if all(type(key) is str for key in keys):
            script.require(f"[*{name}] == {script.constant(keys)}", label)
        else:
            self.visit_items(keys, name, label)
        return zip(keys, script.unpack(f"{name}.values()", len(keys), label), strict=True)

    def open_dict(
        self, x: Any, name: str, label: str
    ) -> tuple[DictSnapshot, Iterable[tuple[Any, str]]]:
        self.keyed.append(place := DictSnapshot(x, name, label, before=dict(x)))
        return place, self._entries(x, name, f"the entries of {label}")

    def visit_dict(self, x: Any, name: str, label: str, is_argument: bool = False) -> None:
        if len(x) > MANY and all(map(is_atom, (*x, *x.values()))):
            self.keyed.append(DictSnapshot(x, name, label, before=dict(x)))
            self.visit_items(x, name, label)
            return self.visit_items(x.values(), f"{name}.values()", label)
        for key, item in self.open_dict(x, name, label)[1]:
            shown = f"{key!r:.40}" if is_atom(key) else "..."
            self.visit(x[key], item, f"{label}[{shown}]", is_argument)

    # Objects

    def is_named(self, key: Any) -> bool:
        return self.is_reflective or key in self.names

    def visit_attributes(self, x: Any, name: str, label: str) -> None:
        """All attributes of what a library's code reads, and else those that the step names."""
        owners = [kind for kind in type(x).__mro__ if kind not in (Module, Hooked)]
        is_whole = any(package_of(c.__module__) in ("xpgrad", "numpy", "scipy") for c in owners)
        for kind in owners:
            for key, member in vars(kind).items() if "__slots__" in vars(kind) else ():
                if type(member) is types.MemberDescriptorType and (is_whole or self.is_named(key)):
                    self._attribute(x, name, key, f"{label}.{key}")
        if type(entries := getattr(x, "__dict__", None)) is not dict:
            return
        for key, item in self.open_dict(entries, self.script.let(f"{name}.__dict__"), label)[1]:
            is_part = key in MODULE_STATE or isinstance(entries[key], Module | Tensor | None)
            is_content = key in ("data", "maps") and isinstance(x, Mapping | Sequence)
            if is_whole or self.is_named(key) or is_content or (is_part and isinstance(x, Module)):
                self.visit(entries[key], item, f"{label}.{key}")

    def _attribute(self, x: Any, name: str, key: str, label: str) -> None:
        place = DictSnapshot(Attributes(x), name, label, are_attributes=True, is_whole=False)
        value = place.before[key] = place.entries.get(key, ABSENT)
        self.keyed.append(place)
        read = f"Attributes({name}).get({key!r}, ABSENT)" if value is ABSENT else f"{name}.{key}"
        self.visit(value, read, label)

    def visit_keys(
        self, place: DictSnapshot, keys: Iterable[str], prefix: str, source: str = ""
    ) -> None:
        """Watch and guard these keys of a namespace, be they there or not."""
        for key in keys:
            if key not in place.before:
                value = place.before[key] = place.entries.get(key, ABSENT)
                read = "{}.get({}, ABSENT)" if value is ABSENT else "{}[{}]"
                read = read.format(source or place.name, self.script.constant(key))
                self.visit(value, read, prefix + key)

    def namespace(self, entries: dict[str, Any]) -> DictSnapshot:
        if id(entries) not in self._namespaces:
            place = DictSnapshot(entries, self.script.constant(entries), "a global", is_whole=False)
            self._namespaces[id(entries)] = place
            self.keyed.append(place)
        return self._namespaces[id(entries)]


def _is_opaque(x: Any) -> bool:
    """Whether the object's state is in C, or is read by code that the walk does not look at."""
    kind = type(x)
    if not is_library_class(kind) or package_of(kind.__module__) == "xpgrad":
        return not hasattr(x, "__dict__") and not hasattr(kind, "__slots__")
    if package_of(kind.__module__) in ("numpy", "scipy", "types", "argparse", "collections"):
        return not hasattr(x, "__dict__")
    return True
