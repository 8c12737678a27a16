"""Lets `len`, `int`, `float`, `type`, `math` and NumPy's array creation work on symbols.

These need plain numbers, which would fix a symbol's value. So while a function is recorded with
symbols, its modules get globals of the same names that do the same, but keep the symbols.
"""

import builtins
import functools
import math
import sys
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from xpgrad.compiler.bytecode_names import names_in
from xpgrad.core.symbols import SYMBOLS, computed, symbols_in
from xpgrad.core.user_code import is_library, package_of
from xpgrad.tensors.registry import functions
from xpgrad.tensors.tensor import Tensor

Function = Callable[..., Any]
CLASSES = ("int", "float", "type")  # replaced only where code just calls them
OWN_MODULES = (__name__, "xpgrad.core.symbols", "xpgrad.core.polynomials")
TAKING_SETTINGS = ("xpgrad.nn.", "xpgrad.optim.lr_scheduler.")  # these call `float` on them
TAKING_LENGTHS = ("zeros", "ones", "empty", "full", "arange", "eye", "tile", "broadcast_to", "prod")
_ABSENT = object()


def _keeping_symbols(function: Function, otherwise: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if function is len and len(args) == 1 and issubclass(type(args[0]), Tensor):
            return args[0].__len__()
        if kwargs or SYMBOLS.isdisjoint(map(type, args)):
            return otherwise(*args, **kwargs)
        if function is type:
            return args[0].__class__
        return args[0] if function is args[0].__class__ else computed(function, *args)

    return call


def _from_lengths(function: Function, otherwise: Function) -> Function:
    """A NumPy function that takes lengths. Given a symbol, it makes a tensor for the array."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if not symbols_in((args, kwargs)):
            return otherwise(*args, **kwargs)
        if function is np.prod:
            return computed(np.prod, math.prod(*args, **kwargs))
        made = getattr(functions, function.__name__)(*args, **kwargs)
        if not any(type(x) is Tensor for x in args):  # NumPy would return a plain array here
            made._is_real = made._borrow().is_real = False
        return made

    return call


@functools.cache
def _replacements() -> dict[int, Any]:
    """What replaces each function and each module, by id."""
    from xpgrad.dropin.lift.callees import SUBSTITUTES, callee

    in_math = {name: x for name, x in vars(math).items() if isinstance(x, type(len))}
    in_numpy = {name: getattr(np, name) for name in TAKING_LENGTHS}
    found: dict[int, Any] = {}
    plain: list[Any] = [len, int, float, type, *in_math.values()]
    for wrap, group in ((_keeping_symbols, plain), (_from_lengths, [*in_numpy.values()])):
        for x in group:
            found[id(x)] = wrap(x, x)
            SUBSTITUTES[id(found[id(x)])] = wrap(x, callee(x))  # for calls from lifted code
    for real, members in ((math, in_math), (np, in_numpy)):
        found[id(real)] = module = types.ModuleType(real.__name__)
        vars(module).update(vars(real), **{name: found[id(x)] for name, x in members.items()})
    return found


@contextmanager
def symbolic_builtins() -> Iterator[None]:
    """Replace the names in each module whose code runs in this block."""
    replacements = _replacements()
    before: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}
    seen: set[tuple[types.CodeType, int]] = set()
    passed: dict[int, set[str]] = {}  # for each module, the names that it uses as values

    def restore(namespace: dict[str, Any], name: str) -> None:
        if (old := before.pop((id(namespace), name))[1]) is _ABSENT:
            del namespace[name]
        else:
            namespace[name] = old

    def on_call(frame: types.FrameType, event: str, arg: object) -> None:
        code, namespace = frame.f_code, frame.f_globals
        if (code, id(namespace)) in seen:
            return
        seen.add((code, id(namespace)))
        module, kept = str(namespace.get("__name__")), set(CLASSES)
        is_users = not is_library(module)
        if is_users or module.startswith(TAKING_SETTINGS):
            if id(namespace) not in passed:
                passed[id(namespace)] = _passed_by_other_threads(namespace)
            passed[id(namespace)] |= names_in(code).passed
            kept &= passed[id(namespace)]
        elif package_of(module) != "xpgrad" or module in OWN_MODULES:
            return
        for name in [name for name in kept if (id(namespace), name) in before]:
            restore(namespace, name)
        for name in {*code.co_names} - kept:
            old = namespace.get(name, _ABSENT)
            meant = vars(builtins).get(name) if old is _ABSENT else old
            is_alias = isinstance(meant, type) and name not in CLASSES
            new = replacements.get(id(meant))
            if new is not None and not is_alias and (is_users or meant is not np):
                before[id(namespace), name], namespace[name] = (namespace, old), new

    tracer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(tracer)
        for (_, name), (namespace, _) in list(before.items()):
            restore(namespace, name)


def _passed_by_other_threads(namespace: dict[str, Any]) -> set[str]:
    """Another thread may run any function of the module, and needs the real `int` as a value."""
    members = list(namespace.values()) if threading.active_count() > 1 else []
    members += [x for kind in members if type(kind) is type for x in vars(kind).values()]
    functions = (x for x in members if type(x) is types.FunctionType and x.__globals__ is namespace)
    return {name for x in functions for name in names_in(x.__code__).passed}
