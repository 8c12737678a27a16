"""One walk from a function finds all that a call of it can depend on, and writes the guards.

The guards take the same way from the function to each value, and leave what they pass in variables.
So they hold for other objects of the same build, such as a tensor's successor or a model's copy.
"""

import functools
import io
import logging
import os
import random
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from xpgrad.compiler import tunables
from xpgrad.compiler.naming import REFLECTIVE, is_library, is_library_class, names_in, package_of
from xpgrad.compiler.places import (
    ABSENT,
    Attributes,
    Keyed,
    Listed,
    cached_results,
    fingerprint,
    has_contents,
    host_copy,
)
from xpgrad.compiler.script import SINGLETONS, Script, is_atom
from xpgrad.compiler.slots import Found, Slot, make_plain, tape_node
from xpgrad.core.adapters import Adapter
from xpgrad.core.boxes import innermost
from xpgrad.core.dtypes import is_numeric
from xpgrad.core.op import Op
from xpgrad.nn.hooks import Hooked
from xpgrad.nn.module import Module
from xpgrad.tensors.inputs import is_array
from xpgrad.tensors.tensor import Tensor

MOST_GUARDS = 200_000
MANY = 16  # more atoms than this are compared in one call

FOREIGN_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
INERT = (Op, Adapter, np.ufunc, io.IOBase, logging.Logger)
MODULE_STATE = frozenset(("training", "_buffers", "_hook_tables", "forward", "__call__"))
NEVER_CALLED = ("__init__", "__new__", "__repr__", "__init_subclass__", "__post_init__")
TENSOR_STATE = frozenset(("_cell", "_view", "_grad", "_dormant", "_is_storage", "_is_number"))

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


class Unguardable(Exception):
    pass


def walk_from(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Walk":
    """Each walk may find code that names more attributes, so walk until none does."""
    names: frozenset[str] = frozenset()
    pinned: frozenset[int] = frozenset()
    while True:
        walk = Walk(names, pinned)
        try:
            walk.start(function, args, kwargs)
        except RecursionError:
            raise Unguardable("it reaches objects that are nested too deeply to guard") from None
        if walk.named <= names and walk.pinned <= pinned:
            return walk
        names, pinned = names | walk.named, pinned | walk.pinned


class Walk:
    def __init__(self, names: frozenset[str], pinned: frozenset[int]) -> None:
        self.names, self.named = names, set[str]()
        self.pinned = set(pinned)  # dicts of an optimizer that the step also reaches by itself
        self.is_reflective = not names.isdisjoint(REFLECTIVE)
        self.script = Script("g")
        self.seen: dict[int, tuple[Any, str]] = {}  # by id: each object, and its variable
        self.tensors: list[Found] = []
        self.cells: dict[int, Slot] = {}
        self.views: dict[int, Slot] = {}
        self.bare: dict[int, Slot] = {}  # arguments that are arrays
        self.arrays: list[tuple[Any, str]] = []  # all other arrays, and their variables
        self.keyed: list[Keyed] = []
        self.listed: list[Listed] = []
        self.watched: list[tuple[Callable[[], bool], str]] = []  # what must stay as it is, or why
        self.live = tunables.Live()
        self._namespaces: dict[int, Keyed] = {}
        self._classes: set[tuple[type, bool]] = set()
        self._mutable: list[str] = []

    def start(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        script = self.script
        tunables.guard_context(self)
        for i, name in enumerate(script.unpack("args", len(args), "the number of arguments")):
            self.visit(args[i], name, f"argument {i}", is_argument=True)
        for key, name in self._entries(kwargs, "kwargs", "the keyword arguments"):
            self.visit(kwargs[key], name, f"argument {key}", is_argument=True)
        self.visit(function, "function", getattr(function, "__name__", "self"))
        label = "which of its tensors, arrays and objects are one and the same"
        cells = [slot.cell_name for slot in self.cells.values()]
        for distinct in (cells, [f"id({name})" for name in self._mutable]):
            if len(distinct) > 1:
                script.require(f"len({{{', '.join(distinct)}}}) == {len(distinct)}", label)

    def visit(self, x: Any, expression: str, label: str, is_argument: bool = False) -> None:
        """Guard `x`, which the expression gives, and all that can be reached from it."""
        script, kind = self.script, type(x)
        if len(script.lines) > MOST_GUARDS:
            raise Unguardable(f"it reaches too many values to guard, as in {label}")
        if issubclass(kind, (*SINGLETONS, *INERT)) or kind is object:
            return self._identical(x, expression, label)
        if is_atom(x):
            name, constant = script.let(expression, label), script.constant(x)
            return script.require(f"{name} is {constant} or same({name}, {constant})", label)
        if issubclass(kind, types.ModuleType):
            self._identical(x, expression, label)
            return self._module(x)
        if issubclass(kind, type):
            self._identical(x, expression, label)
            return self.visit_class(x, is_called=True)
        if id(x) in self.seen and not (id(x) in self.bare and not is_argument):
            self.pinned.update({id(x)} & self.live.dicts)
            return script.require(f"{expression} is {self.seen[id(x)][1]}", label)
        if kind is types.FunctionType and _is_fixed(x):
            return self._identical(x, expression, label)
        name = script.let(expression, label)
        script.require(f"type({name}) is {script.constant(kind)}", label)
        if kind in PARTS:
            for part in PARTS[kind]:
                self.visit(getattr(x, part), f"{name}.{part}", label)
        elif kind is types.BuiltinMethodType:
            self._builtin(x, name, label)
        elif kind is tuple:
            self._items(x, name, label, is_argument)
        elif isinstance(x, Tensor):
            self._tensor(x, name, label)
        elif isinstance(x, np.ndarray) or (is_library_class(kind) and is_array(x)):
            self._array(x, name, label, is_argument)
        else:
            self.enter(x, name)
            self._object(x, name, label, is_argument)

    def enter(self, x: Any, name: str) -> None:
        self.seen[id(x)] = x, name
        if type(x) is not types.FunctionType:
            self._mutable.append(name)

    def _identical(self, x: Any, expression: str, label: str) -> None:
        self.script.require(f"{expression} is {self.script.constant(x)}", label)

    def _object(self, x: Any, name: str, label: str, is_argument: bool) -> None:
        kind, script = type(x), self.script
        if kind is types.FunctionType:
            return self._function(x, name, label)
        if kind is types.CellType:
            return self._attribute(x, name, "cell_contents", label)
        if kind is weakref.ref or kind is ContextVar:
            read = f"{name}()" if kind is weakref.ref else f"{name}.get(None)"
            return self.visit(x() if kind is weakref.ref else x.get(None), read, label)
        if package_of(kind.__module__) == "xpgrad" and hasattr(kind, "_guarded"):
            (part,) = kind._guarded
            return self.visit(getattr(x, part), f"{name}.{part}", label)
        if kind is Cached:
            return self._cached(x, name, label)
        if x is os.environ:
            return self.visit(vars(x)["_data"], f"{name}._data", "os.environ")
        if isinstance(x, FOREIGN_GENERATORS):
            return self._watch_state(x, f"it draws from {label}: use xg.random")
        if isinstance(x, int | float | complex | str | bytes):  # of a subclass
            self._identical(x, name, label)
        elif isinstance(x, dict | types.MappingProxyType):
            self.visit_dict(x, name, label, is_argument=is_argument)
        elif isinstance(x, list | deque | tuple | set | frozenset):
            self._items(x, name, label, is_argument)
            if not isinstance(x, tuple | frozenset):
                self.listed.append(Listed(x, name, label, list(x)))
        elif isinstance(x, MappingView):
            self._items(x, name, label)
        elif isinstance(x, Iterator) and (is_library_class(kind) or _is_opaque(x)):
            raise Unguardable(f"it may take items from the iterator {label}: pass them in")
        elif _is_opaque(x) and (state := self._watch_state(x, f"it changes {label}")):
            return script.require(f"fingerprint({name}) == {script.constant(state)}", label)
        elif _is_opaque(x):
            self._identical(x, name, label)
        if "id()" in self.names:
            script.require(f"id({name}) == {id(x)}", label)
        if not tunables.visit(self, x, name, label):
            self.visit_class(kind, is_called=False)
            self.visit_attributes(x, name, label)

    def _watch_state(self, x: Any, reason: str) -> Any:
        if (state := fingerprint(x)) is not None:
            self.watched.append((lambda: fingerprint(x) == state, reason))
        return state

    # Containers

    def _items(self, x: Any, name: str, label: str, is_argument: bool = False) -> None:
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
            self._items(keys, name, label)
        return zip(keys, script.unpack(f"{name}.values()", len(keys), label), strict=True)

    def open_dict(self, x: Any, name: str, label: str) -> tuple[Keyed, Iterable[tuple[Any, str]]]:
        self.keyed.append(place := Keyed(x, name, label, before=dict(x)))
        return place, self._entries(x, name, f"the entries of {label}")

    def visit_dict(self, x: Any, name: str, label: str, is_argument: bool = False) -> None:
        if len(x) > MANY and all(map(is_atom, (*x, *x.values()))):
            self.keyed.append(Keyed(x, name, label, before=dict(x)))
            self._items(x, name, label)
            return self._items(x.values(), f"{name}.values()", label)
        for key, item in self.open_dict(x, name, label)[1]:
            shown = f"{key!r:.40}" if is_atom(key) else "..."
            self.visit(x[key], item, f"{label}[{shown}]", is_argument)

    # Objects, classes and modules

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
        place = Keyed(Attributes(x), name, label, are_attributes=True, is_whole=False)
        value = place.before[key] = place.entries.get(key, ABSENT)
        self.keyed.append(place)
        read = f"Attributes({name}).get({key!r}, ABSENT)" if value is ABSENT else f"{name}.{key}"
        self.visit(value, read, label)

    def _some(self, place: Keyed, keys: Iterable[str], prefix: str, source: str = "") -> None:
        """Watch and guard these keys of a namespace, be they there or not."""
        for key in keys:
            if key not in place.before:
                value = place.before[key] = place.entries.get(key, ABSENT)
                read = "{}.get({}, ABSENT)" if value is ABSENT else "{}[{}]"
                read = read.format(source or place.name, self.script.constant(key))
                self.visit(value, read, prefix + key)

    def _namespace(self, entries: dict[str, Any]) -> Keyed:
        if id(entries) not in self._namespaces:
            place = Keyed(entries, self.script.constant(entries), "a global", is_whole=False)
            self._namespaces[id(entries)] = place
            self.keyed.append(place)
        return self._namespaces[id(entries)]

    def _module(self, module: types.ModuleType) -> None:
        entries, prefix = vars(module), f"{module.__name__}."
        place = self._namespace(entries)
        if not is_library(module.__name__):
            keys = {key for key in entries if self.is_named(key) and not key.startswith("__")}
            if self.is_reflective or "hasattr" in self.names:
                keys.update(filter(str.isidentifier, self.names))
            return self._some(place, sorted(keys), prefix)
        keys = {key for key in self.names if key in entries and not _is_machinery(entries[key])}
        self._some(place, sorted(keys), prefix)

    def visit_class(self, kind: type, is_called: bool) -> None:
        """Its methods and class attributes. The constructor counts if the step may call it."""
        overridable = {key for base in kind.__mro__ if is_library_class(base) for key in vars(base)}
        for base in kind.__mro__:
            is_users = not is_library_class(base)
            is_layer = package_of(base.__module__) == "xpgrad" and base is not Tensor
            if (base, is_called) in self._classes or not (is_users or is_layer):
                continue
            self._classes.add((base, is_called))
            entries, keys = vars(base), []
            for key, value in entries.items():
                if type(value) in (types.MemberDescriptorType, types.GetSetDescriptorType):
                    continue
                if not is_users:
                    is_wanted = key in MODULE_STATE or key in self.names
                    is_wanted &= not key.startswith("__") or key == "__call__"
                elif key.startswith("__") and key.endswith("__"):
                    is_wanted = type(value) in (types.FunctionType, staticmethod, classmethod)
                    is_wanted &= is_called or key not in NEVER_CALLED
                else:
                    is_wanted = key != "_abc_impl" and (self.is_named(key) or key in overridable)
                keys += [key] * is_wanted
            name, source = self.script.constant(base), self.script.constant(entries)
            place = Keyed(entries, name, base.__name__, are_attributes=True, is_whole=False)
            self.keyed.append(place)
            if is_users or issubclass(base, Hooked):
                self.script.require(f"len({source}) == {len(entries)}", f"class {base.__name__}")
            self._some(place, keys, f"{base.__name__}.", source)
            place.before |= {key: ABSENT for key in self.names if is_users and key not in entries}

    # Functions

    def _function(self, x: types.FunctionType, name: str, label: str) -> None:
        code = x.__code__
        self._identical(code, f"{name}.__code__", label)
        for i, variable in enumerate(code.co_freevars):
            if variable != "__class__":
                self.visit(x.__closure__[i], f"{name}.__closure__[{i}]", variable)  # type: ignore[index]
        if is_library(x.__globals__.get("__name__")):
            return
        names = names_in(code)
        self.named |= names.attributes
        self.visit(x.__defaults__, f"{name}.__defaults__", f"the defaults of {label}")
        self.visit(x.__kwdefaults__, f"{name}.__kwdefaults__", f"the defaults of {label}")
        self.visit_attributes(x, name, label)
        place = self._namespace(x.__globals__)
        self.script.require(f"{name}.__globals__ is {place.name}", label)
        self._some(place, [key for key in names.globals if key != "__builtins__"], "")
        for imported in names.imports:
            for key in (
                imported,
                package_of(imported),
                f"{x.__globals__.get('__package__')}.{imported}",
            ):
                if module := sys.modules.get(key.rstrip(".")):
                    self._module(module)

    def _builtin(self, x: Any, name: str, label: str) -> None:
        if isinstance(x.__self__, types.ModuleType | type | None):
            return self.script.require(f"{name} == {self.script.constant(x)}", label)
        self.visit(x.__name__, f"{name}.__name__", label)
        self.visit(x.__self__, f"{name}.__self__", label)

    def _cached(self, x: Any, name: str, label: str) -> None:
        """The tensors that `functools.cache` has kept are state like any other."""
        self._identical(x, name, label)
        if is_library(getattr(x, "__module__", None)):
            return
        self.visit(x.__wrapped__, f"{name}.__wrapped__", label)
        self._items(cached_results(x), f"cached_results({name})", f"the cache of {label}")

    # Arrays and tensors

    def _array(self, x: Any, name: str, label: str, is_argument: bool) -> None:
        script = self.script
        is_usual = not isinstance(x, np.ndarray) or (
            type(x) in (np.ndarray, np.memmap) and is_numeric(x.dtype) and x.dtype.isnative
        )
        if is_usual and is_argument:
            self.enter(x, name)
            if type(x) is np.memmap:
                name = script.let(f"{name}.view({script.constant(np.ndarray)})")
            slot = Slot(np.asarray(x) if type(x) is np.memmap else x, None, label, name)
            self.bare[id(x)] = slot
            return slot.guard(script)
        if id(x) not in self.seen:
            self.enter(x, name)
        self.arrays.append((x, name))
        if not is_usual:
            if (state := self._watch_state(x, f"it writes to {label}")) is None:
                raise Unguardable(f"the contents of {label} cannot be guarded")
            return script.require(f"fingerprint({name}) == {script.constant(state)}", label)
        contents = host_copy(x)
        script.require(f"has_contents({name}, {script.constant(contents)})", label)
        self.watched.append((lambda: has_contents(x, contents), f"it writes to the array {label}"))

    def _tensor(self, x: Tensor, name: str, label: str) -> None:
        script, cell, view = self.script, x._cell, x._view
        is_shared = id(cell) in self.cells
        self.seen[id(x)] = x, name
        if view is not None or is_shared:  # or else its cell tells it from the others
            self._mutable.append(name)
        x._peek()
        make_plain(cell, view)
        script.require(f"{name}._view is {'not ' * bool(view)}None", f"whether {label} is a view")
        if is_shared:
            slot = self.cells[id(cell)]
            script.require(f"{name}._cell is {slot.cell_name}", f"what {label} shares memory with")
        else:
            cell_name = script.let(f"{name}._cell")
            slot = self.cells[id(cell)] = _slot(cell.value, label, f"{cell_name}.value")
            slot.cell, slot.cell_name, slot.version = cell, cell_name, cell.version
        if view is not None:  # the rest of its cell matters only if the step writes to that
            slot = self.views[id(x)] = _slot(view.alias, label, f"{name}._peek()")
            slot.cell, slot.cell_name, slot.view = cell, self.cells[id(cell)].cell_name, view
        slot.guard(script)
        if not x.ndim:
            script.require(f"{name}._is_storage is {x._is_storage}", label)
        extra = {key: value for key, value in vars(x).items() if key not in TENSOR_STATE}
        self.tensors.append(Found(x, name, slot, x._grad, extra))
        if is_own_leaf(x, slot):
            watch = script.let(f"{slot.node_name}.watch")
            script.require(f"{watch}.receiver() is {name}", label)
            if hooks := slot.node.watch.hooks:  # type: ignore[union-attr]
                self.visit(hooks, f"{watch}.hooks", f"the hooks of {label}")
            else:
                script.require(f"not {watch}.hooks", f"the hooks of {label}")
        self.visit(x._grad, f"{name}._grad", f"{label}.grad")
        self._tensor_extras(x, name, label, extra)

    def _tensor_extras(self, x: Tensor, name: str, label: str, extra: dict[str, Any]) -> None:
        script = self.script
        if "id()" in self.names and not label.startswith("argument") and x._is_storage:
            script.require(
                f"{name}._grad is None and not {name}.requires_grad or id({name}) == {id(x)}", label
            )
        if not is_library_class(type(x)):
            self.visit_class(type(x), is_called=False)
        if self.is_reflective or "hasattr" in self.names:
            keys = script.constant(set(extra))
            script.require(
                f"{name}.__dict__.keys() - {script.constant(TENSOR_STATE)} == {keys}", label
            )
        for key in filter(self.is_named, extra):
            self.visit(extra[key], f"{name}.__dict__[{script.constant(key)}]", f"{label}.{key}")


def _slot(value: Any, label: str, source: str) -> Slot:
    return Slot(innermost(value), tape_node(value), label, source)


def is_own_leaf(tensor: Tensor, slot: Slot) -> bool:
    watch = slot.node.watch if slot.node is not None and slot.node.op is None else None
    return watch is not None and watch.receiver is not None and watch.receiver() is tensor


def _is_fixed(function: types.FunctionType) -> bool:
    """Whether this is a library's function, and no wrapper that it has made around another."""
    if not is_library(function.__globals__.get("__name__")):
        return False
    if function.__closure__ is None:
        return True
    owner: Any = sys.modules.get(function.__module__) if is_library(function.__module__) else None
    for part in function.__qualname__.split("."):
        owner = getattr(owner, "__dict__", {}).get(part)
    return owner is function


def _is_machinery(value: Any) -> bool:
    """Whether this attribute of a library's module is one of the library's own tables."""
    return isinstance(value, dict | list | set | Iterator) and value is not sys.argv


def _is_opaque(x: Any) -> bool:
    """Whether the object's state is in C, or is read by code that the walk does not look at."""
    kind = type(x)
    if not is_library_class(kind) or package_of(kind.__module__) == "xpgrad":
        return not hasattr(x, "__dict__") and not hasattr(kind, "__slots__")
    if package_of(kind.__module__) in ("numpy", "scipy", "types", "argparse", "collections"):
        return not hasattr(x, "__dict__")
    return True
