"""Hooks in the methods that C code calls, as `sorted` calls `__lt__` and `np.sum` calls `__add__`.

No instruction makes such a call, so none can send it to a rewritten copy, and the method would read
an array and miss its shadow. While any shadow exists, the code of these methods is therefore
replaced by a trampoline. That runs the rewritten copy in a lifted call, and the original elsewhere.
"""

import contextlib
import functools
import gc
import inspect
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import reraise_sticky, sticky
from xpgrad.core.user_code import is_library
from xpgrad.dropin import shadows
from xpgrad.dropin.lift.inline_caches import cached, may_change
from xpgrad.dropin.lift.rewriting import Mark, has_hooks
from xpgrad.dropin.lift.rewritten_functions import (
    lifted_line,
    rewrite,
    should_rewrite,
    with_code,
)
from xpgrad.dropin.lift.text import for_display
from xpgrad.dropin.unwrapping import ATOMS, concrete_value
from xpgrad.tensors.numpy_bridge import lifted_call
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.to_python import is_followed

MAX_SEARCHED, MAX_ITEMS = 200, 8  # objects in all, and items of one container

_CONVERSIONS = {"__array__", "__complex__", "__float__"}  # C takes no tensor from these
_DESCRIPTIONS = {"__format__", "__hash__", "__repr__", "__str__"}
# The special methods of numbers and arrays, and those that ufuncs call on an array of objects.
_NAMES = {name for kind in (int, np.ndarray) for name in dir(kind) if name.startswith("__")}
_NAMES |= {name for name, x in vars(np).items() if isinstance(x, np.ufunc)}
_NAMES |= {"__bytes__", "__next__", "__reversed__"}
# These build or save an object, or have hooks of their own.
_NAMES -= {
    "__copy__", "__deepcopy__", "__getattribute__", "__getnewargs__", "__getstate__", "__init__",
    "__reduce__", "__reduce_ex__", "__setattr__", "__setstate__",
}  # fmt: skip
_ITEMS: dict[type, Callable[[Any], Iterable[Any]]] = {
    deque: deque.__iter__, dict: dict.values, list: list.__iter__, set: set.__iter__,
    tuple: tuple.__iter__,
}  # fmt: skip

is_showing = ContextVar("is_showing", default=False)  # as in Matplotlib, which needs only numbers
_trampolines = weakref.WeakKeyDictionary[FunctionType, CodeType]()  # by the method that each serves
_installed: set[FunctionType] = set()


@cached
def note_class(kind: type) -> None:
    """Give trampolines to the methods of a class that lifted code uses."""
    for base in filter(may_change, kind.__mro__):
        for name in _NAMES.intersection(vars(base)):
            if _needs_trampoline(method := vars(base)[name]):
                with shadows.CHANGING:
                    _trampolines[method] = _trampoline(method, name)
                    if shadows.SHADOWS:
                        _install(method)


def _needs_trampoline(method: Any) -> bool:
    if type(method) is not FunctionType or has_hooks(method.__code__):
        return False
    if method in _trampolines and _original(_trampolines[method]) is method.__code__:
        return False
    is_generator = inspect.isgeneratorfunction(method)  # Python keeps a function's kind of code
    return should_rewrite(method) and not is_library(method) and not is_generator


def _original(trampoline: CodeType) -> CodeType:
    return trampoline.co_consts[-1].original


@functools.cache
def _template(cells: int) -> CodeType:
    """Code that passes its arguments to a constant, and fits a closure of this many cells."""
    names, scope = ", ".join(f"cell{i}" for i in range(cells)), dict[str, Any]()
    body = f"call = 'target'; return call(*args, **kwargs); ({names})"
    exec(f"def outer({names}):\n def inner(*args, **kwargs): {body}\n return inner", scope)
    return scope["outer"](*range(cells)).__code__


def _trampoline(method: FunctionType, name: str) -> CodeType:
    code, mark = method.__code__, Mark(method.__code__)
    mark.original, mark.is_trampoline = code, True
    target, template = _Target(method, name), _template(len(code.co_freevars))
    return template.replace(
        co_consts=(*[target if x == "target" else x for x in template.co_consts], mark),
        co_freevars=code.co_freevars, co_name=code.co_name, co_qualname=code.co_qualname,
        co_filename=code.co_filename, co_firstlineno=code.co_firstlineno,
    )  # fmt: skip


class _Target:
    """What a trampoline calls."""

    def __init__(self, method: FunctionType, name: str) -> None:
        self.method: Any = weakref.ref(method)  # the garbage collector does not look into code
        self.code, self.name = method.__code__, name

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a method's code for another process, where the original is to run."""
        return functools.partial, (with_code(self.method(), self.code),)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if lifted_call.get() is not None:  # another thread is to see plain arrays
            if self.name not in _DESCRIPTIONS:
                return self._for_c(_run_lifted(self.method(), args, kwargs))
            # The result has no derivative, so the method may hand the numbers to compiled code.
            with contextlib.suppress(Exception), reraise_sticky():
                return _run_lifted(self.method(), args, kwargs)
        return with_code(self.method(), self.code)(*args, **kwargs)

    def _for_c(self, result: Any) -> Any:
        if is_showing.get():
            return for_display(result)
        if self.name not in _CONVERSIONS:
            return result
        if isinstance(x := shadows.shadow_or_self(result), Tensor) and is_followed(x):
            message = (
                f"At {lifted_line()}: compiled code calls the special method "
                f"{self.code.co_qualname}, and would lose the derivative of its result. Convert "
                "the object first, with np.asarray or float."
            )
            raise sticky(GradientError(message))
        return concrete_value(result)


def _run_lifted(method: FunctionType, args: Any, kwargs: Any) -> Any:
    token = is_showing.set(False)
    try:
        return rewrite(method)(*args, **kwargs)
    finally:
        is_showing.reset(token)


def _note_classes_near(roots: Iterable[Any]) -> None:
    """Search for objects from outside, which C may get before lifted code has looked at one."""
    found, seen = list(roots), set[int]()
    for x in itertools.islice(found, MAX_SEARCHED):  # which grows meanwhile
        if id(x) not in seen:
            seen.add(id(x))
            note_class(type(x))
            found += [part for part in _parts(x) if type(part) not in ATOMS]


def _parts(x: Any) -> Iterable[Any]:
    kind = type(x)
    if kind is FunctionType and not is_library(x):
        named = [x.__globals__.get(name) for name in _names_in(x.__code__)]
        return [*gc.get_referents(*x.__closure__ or ()), *(x.__defaults__ or ()), *named]
    for base, items in _ITEMS.items():
        if issubclass(kind, base):
            return list(itertools.islice(items(x), MAX_ITEMS))
    if kind is np.ndarray:
        return x.flat[:MAX_ITEMS] if x.dtype == object else ()
    if kind in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):
            return [shadows.referent(x)]
    is_leaf = issubclass(kind, Tensor | type | ModuleType | FunctionType)
    return () if is_leaf else gc.get_referents(x)[: 4 * MAX_ITEMS]


def _names_in(code: CodeType) -> list[str]:
    inner = [x for x in code.co_consts if type(x) is CodeType]
    return [*code.co_names, *itertools.chain(*map(_names_in, inner))]


def _install(method: FunctionType) -> None:
    if method.__code__ is _original(trampoline := _trampolines[method]):
        _installed.add(method)
        method.__code__ = trampoline


def _install_all() -> None:
    _note_classes_near(getattr(lifted_call.get(), "roots", ()))
    for method in list(_trampolines):
        _install(method)


def _uninstall_all() -> None:
    for method in _installed:
        if method.__code__ is (trampoline := _trampolines[method]):
            method.__code__ = _original(trampoline)
    _installed.clear()


shadows.AT_FIRST.append(_install_all)
shadows.AFTER_LAST.append(_uninstall_all)
