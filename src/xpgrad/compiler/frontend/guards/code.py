"""Guards for code: functions, classes and Python modules."""

import abc
import builtins
import sys
import types
from collections.abc import Iterator
from typing import Any

from xpgrad.compiler.bytecode_names import names_in
from xpgrad.compiler.frontend.guards.base import MODULE_STATE, Guards
from xpgrad.compiler.frontend.guards.purity import is_pure, is_pure_module
from xpgrad.compiler.frontend.guards.snapshots import (
    ABSENT,
    DictSnapshot,
    cache_entries,
    cached_results,
)
from xpgrad.core.user_code import is_library, is_library_class, package_of
from xpgrad.nn.hooks import Hooked
from xpgrad.tensors.tensor import Tensor

NEVER_CALLED = ("__init__", "__new__", "__repr__", "__init_subclass__", "__post_init__")


def visit_module(guards: Guards, module: types.ModuleType) -> None:
    entries, prefix = vars(module), f"{module.__name__}."
    snapshot = guards.namespace(entries)
    if not is_library(module.__name__):
        keys = {key for key in entries if guards.is_named(key) and not key.startswith("__")}
        if guards.is_reflective or "hasattr" in guards.names:
            keys.update(filter(str.isidentifier, guards.names))
        return guards.visit_keys(snapshot, sorted(keys), prefix)
    keys = {key for key in guards.names if key in entries}
    if is_pure_module(module.__name__):  # its containers are private tables and caches
        keys = {key for key in keys if not isinstance(entries[key], dict | list | set | Iterator)}
    elif module is sys and "modules" in keys:
        keys.remove("modules")
        guards.distrust("sys.modules", "which is too large to guard")
    guards.visit_keys(snapshot, sorted(keys), prefix)


def visit_class(guards: Guards, kind: type, is_called: bool) -> None:
    """Guard methods and class attributes, and the constructor too if `is_called`."""
    if is_called and isinstance(kind, abc.ABCMeta):  # `register` changes what isinstance says
        token = f"{guards.script.constant(abc.get_cache_token)}() == {abc.get_cache_token()}"
        guards.script.require(token, "the registry of an abstract class")
    overridable = {key for base in kind.__mro__ if is_library_class(base) for key in vars(base)}
    for base in kind.__mro__:
        is_users = not is_library_class(base)
        is_layer = package_of(base.__module__) == "xpgrad" and base is not Tensor
        if (base, is_called) in guards.classes or not (is_users or is_layer):
            continue
        guards.classes.add((base, is_called))
        entries, keys = vars(base), []
        for key, value in entries.items():
            if type(value) in (types.MemberDescriptorType, types.GetSetDescriptorType):
                continue
            if not is_users:
                is_wanted = key in MODULE_STATE or key in guards.names
                is_wanted &= not key.startswith("__") or key == "__call__"
            elif key.startswith("__") and key.endswith("__"):
                is_wanted = type(value) in (types.FunctionType, staticmethod, classmethod)
                is_wanted &= is_called or key not in NEVER_CALLED
            else:
                is_wanted = key != "_abc_impl" and (guards.is_named(key) or key in overridable)
            keys += [key] * is_wanted
        name, source = guards.script.constant(base), guards.script.constant(entries)
        snapshot = DictSnapshot(entries, name, base.__name__, owner=base, is_whole=False)
        guards.dicts.append(snapshot)
        if is_users or issubclass(base, Hooked):
            guards.script.require(f"len({source}) == {len(entries)}", f"class {base.__name__}")
        guards.visit_keys(snapshot, keys, f"{base.__name__}.", source)
        snapshot.before |= {key: ABSENT for key in guards.names if is_users and key not in entries}


def visit_function(guards: Guards, x: types.FunctionType, name: str, label: str) -> None:
    code = x.__code__
    guards.require_identical(code, f"{name}.__code__", label)
    for i, variable in enumerate(code.co_freevars):
        if variable != "__class__":
            guards.visit(x.__closure__[i], f"{name}.__closure__[{i}]", variable)  # type: ignore[index]
    if is_library(x.__globals__.get("__name__")):
        return
    names = names_in(code)
    guards.named |= names.attributes
    guards.passed |= names.passed
    guards.named |= {f"({key})" for key in names.passed}  # for `visit_attributes`
    guards.code.update((id(x.__globals__), *key) for key in names.code)
    guards.lines |= {key: f"{code.co_filename}:{line}" for key, line in names.lines.items()}
    guards.visit(x.__defaults__, f"{name}.__defaults__", f"the defaults of {label}")
    guards.visit(x.__kwdefaults__, f"{name}.__kwdefaults__", f"the defaults of {label}")
    guards.visit_attributes(x, name, label)
    snapshot = guards.namespace(x.__globals__)
    guards.script.require(f"{name}.__globals__ is {snapshot.name}", label)
    guards.visit_keys(snapshot, sorted(names.globals - {"__builtins__"}), "")
    added = [key for key in sorted(names.globals) if key not in x.__globals__ and _is_added(key)]
    guards.visit_keys(guards.namespace(vars(builtins)), added, "")
    for imported in sorted(names.imports):
        for key in (
            imported,
            package_of(imported),
            f"{x.__globals__.get('__package__')}.{imported}",
        ):
            if module := sys.modules.get(key.rstrip(".")):
                visit_module(guards, module)


def _is_added(name: str) -> bool:
    """Whether somebody has put this name into `builtins`, or replaced the function there."""
    value = vars(builtins).get(name, len)
    return getattr(value, "__module__", None) not in ("builtins", "io", "_io")


def visit_builtin(guards: Guards, x: Any, name: str, label: str) -> None:
    if not is_pure(x):
        guards.impure_builtins.append((label, x.__qualname__))
    if isinstance(x.__self__, types.ModuleType | type | None):
        return guards.script.require(f"{name} == {guards.script.constant(x)}", label)
    guards.visit(x.__name__, f"{name}.__name__", label)
    guards.visit(x.__self__, f"{name}.__self__", label)


def visit_cached(guards: Guards, x: Any, name: str, label: str) -> None:
    """Guard a `functools.cache`: the function inside, and the results that it holds."""
    guards.require_identical(x, name, label)
    if is_library(getattr(x, "__module__", None)):
        return
    guards.visit(x.__wrapped__, f"{name}.__wrapped__", label)
    label, entries = f"the cache of {label}", guards.script.constant(cache_entries(x))
    guards.script.require(f"same_items(cache_entries({name}), {entries})", label)
    guards.visit_items(cached_results(x), f"cached_results({name})", label)


def is_library_function(function: types.FunctionType) -> bool:
    """Whether a library defines this function, rather than wrapping a user's function in it."""
    if not is_library(function.__globals__.get("__name__")):
        return False
    if function.__closure__ is None:
        return True
    owner: Any = sys.modules.get(function.__module__) if is_library(function.__module__) else None
    for part in function.__qualname__.split("."):
        owner = getattr(owner, "__dict__", {}).get(part)
    return owner is function
