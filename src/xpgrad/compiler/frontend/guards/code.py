"""The part of the walk that follows code: functions, classes and Python's modules."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from xpgrad.compiler.frontend.guards.bytecode_names import names_in
from xpgrad.compiler.frontend.guards.snapshots import (
    ABSENT,
    DictSnapshot,
    cached_results,
)
from xpgrad.core.user_code import is_library, is_library_class, package_of
from xpgrad.nn.hooks import Hooked
from xpgrad.tensors.tensor import Tensor

if TYPE_CHECKING:
    from xpgrad.compiler.frontend.guards.builder import GuardBuilder

MODULE_STATE = frozenset(("training", "_buffers", "_hook_tables", "forward", "__call__"))
NEVER_CALLED = ("__init__", "__new__", "__repr__", "__init_subclass__", "__post_init__")


def visit_module(walk: GuardBuilder, module: types.ModuleType) -> None:
    entries, prefix = vars(module), f"{module.__name__}."
    place = walk.namespace(entries)
    if not is_library(module.__name__):
        keys = {key for key in entries if walk.is_named(key) and not key.startswith("__")}
        if walk.is_reflective or "hasattr" in walk.names:
            keys.update(filter(str.isidentifier, walk.names))
        return walk.visit_keys(place, sorted(keys), prefix)
    keys = {key for key in walk.names if key in entries and not _is_machinery(entries[key])}
    walk.visit_keys(place, sorted(keys), prefix)


def visit_class(walk: GuardBuilder, kind: type, is_called: bool) -> None:
    """Its methods and class attributes. The constructor counts if the step may call it."""
    overridable = {key for base in kind.__mro__ if is_library_class(base) for key in vars(base)}
    for base in kind.__mro__:
        is_users = not is_library_class(base)
        is_layer = package_of(base.__module__) == "xpgrad" and base is not Tensor
        if (base, is_called) in walk.classes or not (is_users or is_layer):
            continue
        walk.classes.add((base, is_called))
        entries, keys = vars(base), []
        for key, value in entries.items():
            if type(value) in (types.MemberDescriptorType, types.GetSetDescriptorType):
                continue
            if not is_users:
                is_wanted = key in MODULE_STATE or key in walk.names
                is_wanted &= not key.startswith("__") or key == "__call__"
            elif key.startswith("__") and key.endswith("__"):
                is_wanted = type(value) in (types.FunctionType, staticmethod, classmethod)
                is_wanted &= is_called or key not in NEVER_CALLED
            else:
                is_wanted = key != "_abc_impl" and (walk.is_named(key) or key in overridable)
            keys += [key] * is_wanted
        name, source = walk.script.constant(base), walk.script.constant(entries)
        place = DictSnapshot(entries, name, base.__name__, are_attributes=True, is_whole=False)
        walk.keyed.append(place)
        if is_users or issubclass(base, Hooked):
            walk.script.require(f"len({source}) == {len(entries)}", f"class {base.__name__}")
        walk.visit_keys(place, keys, f"{base.__name__}.", source)
        place.before |= {key: ABSENT for key in walk.names if is_users and key not in entries}


def visit_function(walk: GuardBuilder, x: types.FunctionType, name: str, label: str) -> None:
    code = x.__code__
    walk.require_identical(code, f"{name}.__code__", label)
    for i, variable in enumerate(code.co_freevars):
        if variable != "__class__":
            walk.visit(x.__closure__[i], f"{name}.__closure__[{i}]", variable)  # type: ignore[index]
    if is_library(x.__globals__.get("__name__")):
        return
    names = names_in(code)
    walk.named |= names.attributes
    walk.visit(x.__defaults__, f"{name}.__defaults__", f"the defaults of {label}")
    walk.visit(x.__kwdefaults__, f"{name}.__kwdefaults__", f"the defaults of {label}")
    walk.visit_attributes(x, name, label)
    place = walk.namespace(x.__globals__)
    walk.script.require(f"{name}.__globals__ is {place.name}", label)
    walk.visit_keys(place, [key for key in names.globals if key != "__builtins__"], "")
    for imported in names.imports:
        for key in (
            imported,
            package_of(imported),
            f"{x.__globals__.get('__package__')}.{imported}",
        ):
            if module := sys.modules.get(key.rstrip(".")):
                visit_module(walk, module)


def visit_builtin(walk: GuardBuilder, x: Any, name: str, label: str) -> None:
    if isinstance(x.__self__, types.ModuleType | type | None):
        return walk.script.require(f"{name} == {walk.script.constant(x)}", label)
    walk.visit(x.__name__, f"{name}.__name__", label)
    walk.visit(x.__self__, f"{name}.__self__", label)


def visit_cached(walk: GuardBuilder, x: Any, name: str, label: str) -> None:
    """The tensors that `functools.cache` has kept are state like any other."""
    walk.require_identical(x, name, label)
    if is_library(getattr(x, "__module__", None)):
        return
    walk.visit(x.__wrapped__, f"{name}.__wrapped__", label)
    walk.visit_items(cached_results(x), f"cached_results({name})", f"the cache of {label}")


def is_fixed(function: types.FunctionType) -> bool:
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
