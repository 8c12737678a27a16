"""Lets `len`, `int`, `float`, `type`, `math` and NumPy's array creation work on symbols.

These need plain numbers, which would fix a symbol's value. So while a function is recorded with
symbols, its modules get globals of the same names that do the same, but keep the symbols.
"""

import builtins
import functools
import gc
import math
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from xpgrad.compiler.bytecode_names import names_in
from xpgrad.core.symbols import INTEGERS, SYMBOLS, computed, extreme, symbols_in
from xpgrad.core.user_code import is_library, package_of
from xpgrad.tensors.registry import functions
from xpgrad.tensors.tensor import Tensor

Function = Callable[..., Any]
CLASSES = ("int", "float", "type")  # replaced only where code just calls them
SYMBOL_MODULES = (__name__, "xpgrad.core.symbols", "xpgrad.core.polynomials")
TAKING_SETTINGS = ("xpgrad.nn.", "xpgrad.optim.lr_scheduler.")  # as in `float(dropout_rate)`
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

    # Another thread may call `int.from_bytes` while `call` has the name `int`.
    vars(call).update({name: getattr(function, name) for name in dir(function) if name[0] != "_"})
    return call


def _without_guard(function: Function, otherwise: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) < 2 or not INTEGERS.issuperset(map(type, args)):
            return otherwise(*args, **kwargs)
        return functools.reduce(functools.partial(extreme, function), args)

    return call


def _from_lengths(function: Function, otherwise: Function) -> Function:
    """A NumPy function that takes lengths. Given a symbol, it returns a tensor, not an array."""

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
    groups = plain, [min, max], [*in_numpy.values()]
    for wrap, group in zip((_keeping_symbols, _without_guard, _from_lengths), groups, strict=True):
        for x in group:
            found[id(x)] = wrap(x, x)
            SUBSTITUTES[id(found[id(x)])] = wrap(x, callee(x))  # for calls from lifted code
    for real, members in ((math, in_math), (np, in_numpy)):
        found[id(real)] = module = types.ModuleType(real.__name__)
        vars(module).update(vars(real), **{name: found[id(x)] for name, x in members.items()})
    return found


class _ModuleGlobals:
    """The globals of one module, and the replacements that are now among them."""

    def __init__(self, namespace: dict[str, Any], is_exported: bool) -> None:
        self.namespace, module = namespace, str(namespace.get("__name__"))
        self.is_users = not is_library(module)
        self.is_patched = self.is_users or (
            package_of(module) == "xpgrad" and module not in SYMBOL_MODULES
        )
        # The classes that must stay real, because code uses them as values and not only calls them.
        self.kept = set(() if self.is_users or module.startswith(TAKING_SETTINGS) else CLASSES)
        self.unchanged: set[int] = set() if self.is_users else {id(np)}  # ids, never replaced
        if not (self.is_users and is_exported):
            self.unchanged |= {id(min), id(max)}
        self.has_checked_threads = False
        self.seen: set[types.CodeType] = set()
        self.replaced: dict[str, tuple[object, object]] = {}  # the old and the new value of a name

    def patch_for(self, code: types.CodeType) -> None:
        """Replace the names that this code, which is about to run, looks up."""
        if not self.is_patched or code in self.seen:
            return
        self.seen.add(code)
        if classes := {*code.co_names}.intersection(CLASSES) - self.kept:
            self.kept |= classes & names_in(code).passed
            if classes - self.kept and not self.has_checked_threads:
                self.kept |= _passed_by_other_threads(self.namespace).intersection(CLASSES)
                self.has_checked_threads = True
            self.restore(self.kept)
        for name in {*code.co_names} - self.kept:
            old = self.namespace.get(name, _ABSENT)
            meant = vars(builtins).get(name) if old is _ABSENT else old
            is_alias = isinstance(meant, type) and name not in CLASSES
            new = _replacements().get(id(meant))
            if new is not None and not is_alias and id(meant) not in self.unchanged:
                self.replaced[name], self.namespace[name] = (old, new), new

    def restore(self, names: Iterable[str]) -> None:
        for name in self.replaced.keys() & names:
            old, new = self.replaced.pop(name)
            if self.namespace.get(name) is not new:
                continue  # other code has assigned to the name since, and that must last
            if old is _ABSENT:
                self.namespace.pop(name, None)
            else:
                self.namespace[name] = old


@contextmanager
def symbolic_builtins(is_exported: bool = False) -> Iterator[None]:
    """Replace the names in each module whose code runs in this block."""
    _replacements()  # this imports modules, which must not happen inside the trace function
    modules: dict[int, _ModuleGlobals] = {}

    def on_call(frame: types.FrameType, event: str, arg: object) -> None:
        if (key := id(frame.f_globals)) not in modules:
            modules[key] = _ModuleGlobals(frame.f_globals, is_exported)
        modules[key].patch_for(frame.f_code)

    tracer = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(tracer)
        for module in modules.values():
            module.restore(module.replaced)


def _passed_by_other_threads(namespace: dict[str, Any]) -> set[str]:
    """The names that other threads may use as values, as `isinstance(n, int)` uses `int`.

    Those threads can call any function of the module, and may be running its top-level code.
    """
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]
    if not stacks:
        return set()
    frames = (frame for top in stacks.values() for frame, _ in traceback.walk_stack(top))
    codes = [frame.f_code for frame in frames if frame.f_globals is namespace]
    codes += [x.__code__ for x in gc.get_referrers(namespace) if type(x) is types.FunctionType]
    return {name for code in codes for name in names_in(code).passed}
