"""Finds all that a call can depend on, starting from the function, and writes the guards.

The guards follow the same path from the function to each value, and keep what they pass in
variables. So they also hold for other objects of the same structure, such as a copy of a model.
"""

import enum
import functools
import io
import operator
import os
import random
import re
import sys
import threading
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, MappingView
from contextvars import ContextVar
from typing import Any

import numpy as np

from xpgrad.compiler.bytecode_names import REFLECTIVE
from xpgrad.compiler.frontend.guards import hyperparameters
from xpgrad.compiler.frontend.guards.arrays import pin_shared_arguments, visit_array, visit_tensor
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.code import (
    is_library_function,
    visit_builtin,
    visit_cached,
    visit_class,
    visit_function,
    visit_module,
)
from xpgrad.compiler.frontend.guards.purity import has_unknown_c_code, is_pure
from xpgrad.compiler.frontend.guards.snapshots import (
    ListSnapshot,
    context_value,
)
from xpgrad.compiler.frontend.python_source import SINGLETONS, Unguardable, is_atom
from xpgrad.core.adapters import Adapter
from xpgrad.core.op import Op
from xpgrad.core.symbols import SYMBOLS
from xpgrad.core.user_code import is_library, is_library_class, package_of
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.tensor import Tensor

MAX_GUARDS = 200_000

FOREIGN_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
INERT = (Op, Adapter, np.ufunc, io.IOBase)  # guarded by identity

# For each type that wraps a function, the attributes to guard.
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


def build_guards(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Guards:
    """Guard a call. A pass may find code that mentions new attributes, so repeat until stable."""
    names: frozenset[str] = frozenset()
    pinned: frozenset[int] = frozenset()
    while True:
        guards = GuardBuilder(names, pinned)
        try:
            guards.start(function, args, kwargs)
        except RecursionError:
            raise Unguardable("it reaches objects that are nested too deeply to guard") from None
        except Unguardable:
            raise
        except Exception as error:  # from an object's own code, such as its `__getattr__`
            raise Unguardable(f"one of its objects cannot be inspected ({error!r})") from None
        if guards.named <= names and guards.pinned <= pinned:
            return guards
        names, pinned = names | guards.named, pinned | guards.pinned


class GuardBuilder(Guards):
    """Chooses the guards for each type of object."""

    def start(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        script = self.script
        hyperparameters.guard_context(self)
        for i, name in enumerate(script.unpack("args", len(args), "the number of arguments")):
            self.visit(args[i], name, f"argument {i}", is_argument=True)
        for key, name in self.entries(kwargs, "kwargs", "the keyword arguments"):
            self.visit(kwargs[key], name, f"argument {key}", is_argument=True)
        self.visit(function, "function", getattr(function, "__name__", "self"))
        for label, builtin in self.impure_builtins:
            # The profile hook sees a direct call, but not one that `map` or `partial` makes.
            if (key := label.rpartition(".")[2]) in self.passed or key not in self.lines:
                reason = f"it passes on {builtin} as {self.located(label)}"
                self.watched.append((lambda: False, reason))
        if module := sys.modules.get("numpy.random"):  # SciPy draws from NumPy's global generator
            self.watch_state(module.random.__self__, "it draws from np.random: use xg.random")
        pin_shared_arguments(self)
        label = "which of its tensors, arrays and objects are one and the same"
        cells = [slot.cell_name for slot in self.cells.values()]
        for distinct in (cells, self.mutable):
            if len(distinct) > 1:
                script.require(f"are_distinct({', '.join(distinct)})", label)

    def visit(self, x: Any, expression: str, label: str, is_argument: bool = False) -> None:
        script, kind = self.script, type(x)
        if len(script.lines) > MAX_GUARDS:
            raise Unguardable(f"it reaches too many values to guard, as in {label}")
        if issubclass(kind, (*SINGLETONS, *INERT)) or kind is object:
            self.require_identical(x, expression, label)
            self._inert(x, expression, label)
        elif kind in SYMBOLS:
            self.bind(x, expression, label)
        elif is_atom(x):
            name, constant = script.let(expression, label), script.constant(x)
            script.require(f"{name} is {constant} or same({name}, {constant})", label)
        elif issubclass(kind, types.ModuleType):
            self.require_identical(x, expression, label)
            visit_module(self, x)
        elif issubclass(kind, type):
            self.require_identical(x, expression, label)
            visit_class(self, x, is_called=True)
            if not is_library_class(kind):  # a metaclass
                visit_class(self, kind, is_called=True)
            if has_unknown_c_code(x) or x is np.datetime64:
                self.distrust(label, "a class whose C code may have side effects")
        elif id(x) in self.seen:
            if id(x) in self.runtime.dicts or (id(x) in self.arguments and not is_argument):
                self.pinned.add(id(x))
            script.require(f"{expression} is {self.seen[id(x)][1]}", label)
        elif kind is types.FunctionType and is_library_function(x):
            self.require_identical(x, expression, label)
            self._library_function(x)
        else:
            self._by_type(x, script.let(expression, label), label, is_argument)

    def _inert(self, x: Any, expression: str, label: str) -> None:
        """Check more than the identity of an enum or op that has user code, or of an input file."""
        if isinstance(x, enum.Enum | Op):
            visit_class(self, type(x), is_called=False)
            for key, item in vars(x).items():
                is_users = type(item) is types.FunctionType and not is_library(item)
                if is_users or (key == "_value_" and isinstance(item, list | dict)):
                    self.visit(item, f"{expression}.__dict__[{self.script.constant(key)}]", label)
        elif isinstance(x, io.IOBase) and x not in (sys.stdout, sys.stderr) and self._may_read(x):
            self.distrust(label, "a file whose state it may read")

    def _may_read(self, file: io.IOBase) -> bool:
        return "closed" in self.names or (not file.closed and file.readable())

    def _library_function(self, x: Any) -> None:
        """Guard what a library function reads implicitly, as `os.getenv` reads `os.environ`."""
        self.named.update({x.__name__} & {*REFLECTIVE, "replace"})
        if x is os.getenv:
            self.visit(os.environ, self.script.constant(os.environ), "os.environ")

    def _by_type(self, x: Any, name: str, label: str, is_argument: bool) -> None:
        kind = type(x)
        self.script.require(f"type({name}) is {self.script.constant(kind)}", label)
        if kind in PARTS:
            for part in PARTS[kind]:
                inner = f"{label}.func" if part == "func" else label
                self.visit(getattr(x, part), f"{name}.{part}", inner)
            if kind is functools.partial:  # whose strings may name attributes, as for `getattr`
                self.named.update(arg for arg in x.args if type(arg) is str)
        elif kind in (types.BuiltinMethodType, types.MethodWrapperType):
            self._library_function(x)
            visit_builtin(self, x, name, label)
        elif kind is tuple:
            self.visit_items(x, name, label, is_argument)
        elif isinstance(x, Tensor):
            visit_tensor(self, x, name, label)
        elif isinstance(x, np.ndarray) or (is_library_class(kind) and is_array(x)):
            visit_array(self, x, name, label, is_argument)
        else:
            self.enter(x, name)
            if not self._special(x, name, label):
                self._object(x, name, label, is_argument)

    def _special(self, x: Any, name: str, label: str) -> bool:
        """Guard `x` if its type has a rule of its own, and return whether it has."""
        kind = type(x)
        if kind is types.FunctionType:
            visit_function(self, x, name, label)
        elif kind is types.CellType:
            self.visit_attribute(x, name, "cell_contents", label)
        elif kind in (weakref.ref, weakref.KeyedRef):
            self.visit(x(), f"{name}()", label)
        elif kind is ContextVar:
            self.require_identical(x, name, label)
            self.visit(context_value(x), f"context_value({name})", label)
        elif package_of(kind) == "xpgrad" and hasattr(kind, "_guarded"):
            (part,) = kind._guarded
            self.visit(getattr(x, part), f"{name}.{part}", label)
        elif kind is Cached:
            visit_cached(self, x, name, label)
        elif x is os.environ:
            self.visit(vars(x)["_data"], f"{name}._data", "os.environ")
        elif isinstance(x, FOREIGN_GENERATORS):
            self._foreign_generator(x, label)
        else:
            return False
        return True

    def _foreign_generator(self, x: object, label: str) -> None:
        self.watch_state(x, f"it draws from {self.located(label)}: use xg.random")
        if not self.names.isdisjoint(("bit_generator", "get_state")):
            self.watched.append((lambda: False, f"it reads the state of {self.located(label)}"))

    def _object(self, x: Any, name: str, label: str, is_argument: bool) -> None:
        """Guard a container's items or an opaque object's state, and then the attributes."""
        if isinstance(x, int | float | complex | str | bytes):  # an instance of a subclass
            self.require_identical(x, name, label)
        elif isinstance(x, dict | types.MappingProxyType):
            self.visit_dict(x, name, label, is_argument=is_argument)
        elif isinstance(x, list | deque | tuple | set | frozenset):
            self.visit_items(x, name, label, is_argument)
            if not isinstance(x, tuple | frozenset):
                self.lists.append(ListSnapshot(x, name, label, list(x)))
        elif isinstance(x, MappingView):
            self.visit_items(x, name, label)
        elif isinstance(x, Iterator) and (is_library_class(type(x)) or _is_opaque(x)):
            raise Unguardable(
                f"it may take items from the iterator {self.located(label)}: pass them in"
            )
        elif _is_opaque(x) and (state := self.watch_state(x, f"it changes {label}")):
            self.script.require(f"fingerprint({name}) == {self.script.constant(state)}", label)
        elif _is_opaque(x):
            self.require_identical(x, name, label)
        self._hidden_uses(x, label)
        if "id()" in self.names:
            self.script.require(f"id({name}) == {id(x)}", label)
        if not hyperparameters.visit(self, x, name, label):
            is_copied = "replace" in self.names and hasattr(type(x), "__dataclass_fields__")
            visit_class(self, type(x), is_called=is_copied)
            self.visit_attributes(x, name, label)

    def _hidden_uses(self, x: Any, label: str) -> None:
        """Guard objects that run C code unseen by the profile hook, as a defaultdict does."""
        kind = type(x)
        if kind in (operator.attrgetter, operator.methodcaller):
            self.named.update(re.findall(r"\w+", repr(x).partition("(")[2]))
        elif kind is defaultdict:
            self.visit(x.default_factory, f"{self.seen[id(x)][1]}.default_factory", f"{label}[]")
        elif kind in (memoryview, *weakref.ProxyTypes):
            self.distrust(label, "whose target cannot be guarded")
        elif hasattr(kind, "__code__") or kind is types.MethodDescriptorType:  # Cython, or C
            if not is_pure(x):
                self.distrust(label, "a C function that may have side effects")
        elif has_unknown_c_code(kind) and not isinstance(x, threading.local):
            self.distrust(label, f"a {kind.__name__} whose state is hidden in C")


def _is_opaque(x: Any) -> bool:
    """Whether the object keeps its state in C, or in attributes that only library code names."""
    kind = type(x)
    if not is_library_class(kind) or package_of(kind.__module__) == "xpgrad":
        return not hasattr(x, "__dict__") and not hasattr(kind, "__slots__")
    if package_of(kind.__module__) in ("numpy", "scipy", "types", "argparse", "collections"):
        return not hasattr(x, "__dict__")
    return True
