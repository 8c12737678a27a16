"""Watches the calls that a step really makes, and reports the first that may be impure.

Python's profile hook reports calls of Python functions and of built-in functions. It does not
report other C callables, such as classes and Cython functions: the guard builder judges those.
"""

import contextvars
import enum
import functools
import gc
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from xpgrad.compiler.bytecode_names import format_attributes
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.purity import is_pure, is_pure_module, module_of
from xpgrad.compiler.frontend.guards.snapshots import context_value
from xpgrad.core.user_code import is_library, package_of, user_line


class Owner(enum.Enum):
    """Whose code a frame runs."""

    USER = "its calls are judged, and the guards must have read its bytecode"
    XPGRAD = "it reports its own side effects, through `core/capture_api.py`"
    PURE_LIBRARY = "the calls that it makes for the user are judged"
    OTHER_LIBRARY = "to call it is impure"


# Pure libraries use these for their own locks, caches and warnings.
HOUSEKEEPING = frozenset({
    "atexit", "dis", "gc", "importlib", "inspect", "sys", "thread", "threading", "traceback",
    "warnings",
})  # fmt: skip
NEW_LOCKS = ("RLock", "allocate_lock")  # NumPy's generators make them in C, as if the user did
LIFT = "xpgrad.dropin.lift."
# Functions whose calls are not judged, by module and name.
UNWATCHED = frozenset({
    ("importlib._bootstrap", "_find_and_load"),  # happens only once
    (f"{LIFT}rewriting", "__init__"),  # likewise
    (f"{LIFT}rewriting", "rewrite"),
    (f"{LIFT}loop_headers", "at_header"),  # reports a native loop itself
    ("importlib._bootstrap", "_handle_fromlist"),  # an import statement
    ("importlib._bootstrap", "_lock_unlock_module"),
    ("importlib._bootstrap", "parent"),
    ("warnings", "_showwarnmsg"),  # NumPy's warnings, which a program does not give
    ("xpgrad.core.capture_api", "call"),  # `repeated_on_replay`
})  # fmt: skip


@functools.cache
def _owner(module: str) -> Owner:
    if module.startswith((LIFT, "namedtuple_")):  # lift calls for the user
        return Owner.PURE_LIBRARY
    if not is_library(module):
        return Owner.USER
    if not is_pure_module(module):
        return Owner.OTHER_LIBRARY
    return Owner.XPGRAD if package_of(module) == "xpgrad" else Owner.PURE_LIBRARY


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def can_watch() -> bool:
    """False inside another watched call, and under a C profiler that we could not restart."""
    profiler = sys.getprofile()
    if isinstance(getattr(profiler, "__self__", None), CallWatcher):
        return False
    return profiler is None or callable(profiler) or hasattr(profiler, "enable")


class CallWatcher:
    """Runs a function under a profile hook, and leaves the verdict in `impurity`."""

    def __init__(self, guards: Guards, is_needed: bool = True) -> None:
        self.guards, self.is_needed = guards, is_needed
        self.impurity = ""  # a reason to stay eager
        self._profiler: Any = None
        self._unwatched: FrameType | None = None
        self._xpgrad_modules = {"xpgrad"}  # this and the next cache earlier verdicts
        self._pure_builtins = set[tuple[str, str]]()

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call the function. A profiler that is running goes on afterwards."""
        if not self.is_needed:
            return function(*args, **kwargs)
        profiler = self._profiler = sys.getprofile()
        hook = self._chained if callable(profiler) else self._on_event
        context, collects = contextvars.copy_context(), gc.isenabled()
        try:
            gc.disable()  # a collection would run other objects' finalizers inside the step
            sys.setprofile(hook)
            result = function(*args, **kwargs)
            if sys.getprofile() is not hook:
                self._report("it starts a profiler, or recurses too deeply")
        finally:
            sys.setprofile(profiler if callable(profiler) else None)
            if profiler is not None and not callable(profiler):
                profiler.enable()  # cProfile, before Python 3.12
            if collects:
                gc.enable()
        for variable, value in contextvars.copy_context().items():
            before = context.run(context_value, variable)
            is_same = before is value or (type(value) is tuple and value == before)
            if not is_same and variable.name != "decimal_context":  # set on first use
                self._report(f"it sets the context variable {variable.name}")
        return result

    def _chained(self, frame: FrameType, *event: Any) -> None:
        if frame.f_code is not CallWatcher.run.__code__:  # keep its calls and returns paired
            self._profiler(frame, *event)
        self._on_event(frame, *event)

    def _on_event(self, frame: FrameType, event: str, arg: Any) -> None:
        if self._unwatched is not None:
            if event == "return" and frame is self._unwatched:
                self._unwatched = None
        elif event == "call":
            if frame.f_globals.get("__name__") not in self._xpgrad_modules and not self.impurity:
                self._python_call(frame)
        elif event == "c_call" and frame.f_globals.get("__name__") not in self._xpgrad_modules:
            self._builtin_call(frame, arg)

    def _builtin_call(self, caller: FrameType, function: Any) -> None:
        key = function.__module__, function.__qualname__
        if key in self._pure_builtins or self.impurity:
            return
        if function.__qualname__ == "ContextVar.get":  # as in np.get_printoptions
            is_known = id(function.__self__) in self.guards.seen or package_of(caller) == "xpgrad"
            if not is_known and _acts_for_user(caller):
                self._library_call("contextvars", f"{function.__self__.name}.get", caller)
        elif function.__qualname__ == "str.format" and _owner(_module(caller)) is Owner.USER:
            if not all(map(self.guards.is_named, format_attributes(function.__self__))):
                self._library_call("string", "str.format", caller)
        elif is_pure(function):
            self._pure_builtins.add(key)
        elif _acts_for_user(caller):
            self._library_call(module_of(function), function.__qualname__, caller)

    def _python_call(self, frame: FrameType) -> None:
        module, code = _module(frame), frame.f_code
        if (module, code.co_name) in UNWATCHED:
            self._unwatched = frame
        elif (owner := _owner(module)) is Owner.XPGRAD:
            self._xpgrad_modules.update({module} - {name for name, _ in UNWATCHED})
        elif owner is Owner.USER:
            if (id(frame.f_globals), code.co_name, code.co_firstlineno) in self.guards.code:
                return
            if code.co_name == "__del__" or not _acts_for_user(frame.f_back):
                self._unwatched = frame  # a finalizer, or another array library or its adapter
            else:
                where = f"{code.co_filename}:{code.co_firstlineno}"
                self._report(f"it runs {code.co_name} at {where}, which no name leads to")
        elif owner is Owner.OTHER_LIBRARY and frame.f_back and _acts_for_user(frame.f_back):
            is_environ = code.co_qualname.startswith(("getenv", "_Environ", "_createenviron"))
            if not (module == "os" and is_environ and id(os.environ) in self.guards.seen):
                self._library_call(module, f"{module}.{code.co_qualname}", frame.f_back)
                self._unwatched = frame  # the verdict covers all that it calls

    def _library_call(self, module: str, name: str, caller: FrameType) -> None:
        """Report a call of unknown code, unless a pure library makes it for its own needs."""
        is_forwarded = _module(caller) == f"{LIFT}opaque_calls" and name != "_getframe"
        is_direct = is_forwarded or _owner(_module(caller)) is Owner.USER
        is_housekeeping = package_of(module).lstrip("_") in HOUSEKEEPING
        if not is_housekeeping or (is_direct and not name.endswith(NEW_LOCKS)):
            line = user_line(traceback.walk_stack(caller))
            self._report(f"it calls {name} at {line}, which may have side effects or hidden state")

    def _report(self, reason: str) -> None:
        self.impurity = self.impurity or reason


def _acts_for_user(frame: FrameType | None) -> bool:
    """Whether the frame is the user's, or a library's that the user called and xpgrad did not."""
    while frame is not None:
        if (owner := _owner(_module(frame))) in (Owner.USER, Owner.XPGRAD):
            return owner is Owner.USER
        frame = frame.f_back
    return False
