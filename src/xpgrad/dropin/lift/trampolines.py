"""Trampolines: code that stands in for a method's own while any shadow exists.

No instruction makes the call when C code calls a method, so none can send it to a rewritten copy.
A trampoline has the method's signature, and passes the call on to `implicit_calls`.
"""

import contextlib
import functools
import gc
import inspect
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from inspect import Parameter
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from xpgrad.core.user_code import is_library, is_library_class
from xpgrad.dropin import shadows
from xpgrad.dropin.lift.dict_lookups import call_state
from xpgrad.dropin.lift.implicit_calls import TrampolineTarget
from xpgrad.dropin.lift.inline_caches import cached, may_change
from xpgrad.dropin.lift.rewriting import Mark, has_hooks
from xpgrad.dropin.lift.rewritten_functions import should_rewrite
from xpgrad.dropin.unwrapping import ATOMS
from xpgrad.tensors.tensor import Tensor

MAX_SEARCHED, MAX_ITEMS = 200, 8  # objects in all, and items of one container

# The special methods of numbers and arrays, and those that ufuncs call on an array of objects.
_NAMES = {name for kind in (int, np.ndarray) for name in dir(kind) if name.startswith("__")}
_NAMES |= {name for name, x in vars(np).items() if isinstance(x, np.ufunc)}
_NAMES |= {"__bytes__", "__next__", "__reversed__"}
# These build or save an object, or have hooks of their own.
_NAMES -= {
    "__copy__", "__deepcopy__", "__getattribute__", "__getnewargs__", "__getstate__", "__init__",
    "__reduce__", "__reduce_ex__", "__setattr__", "__setstate__",
}  # fmt: skip
_SUSPENDING = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PASSED: dict[object, str] = {
    Parameter.VAR_POSITIONAL: "*{}",
    Parameter.KEYWORD_ONLY: "{0}={0}",
    Parameter.VAR_KEYWORD: "**{}",
}
_LEAVES = *ATOMS, Tensor, type, ModuleType
_HOLDERS = MethodType, SimpleNamespace, functools.partial
_ITEMS: dict[type, Callable[[Any], Iterable[Any]]] = {
    deque: deque.__iter__, dict: dict.values, list: list.__iter__, set: set.__iter__,
    tuple: tuple.__iter__,
}  # fmt: skip

_trampolines = weakref.WeakKeyDictionary[FunctionType, CodeType]()  # by the method that each serves
_installed: dict[FunctionType, CodeType] = {}


@cached
def note_class(kind: type) -> None:
    """Give trampolines to the methods of a class that lifted code uses."""
    for base in filter(may_change, kind.__mro__):
        for name in _NAMES.intersection(vars(base)):
            if _needs_trampoline(method := vars(base)[name]):
                with shadows.SHADOWS_LOCK:
                    _trampolines[method] = _trampoline(method, name)
                    if shadows.SHADOWS:
                        _install(method)


def _needs_trampoline(method: Any) -> bool:
    if type(method) is not FunctionType or has_hooks(method.__code__):
        return False
    if method in _trampolines and _original(_trampolines[method]) is method.__code__:
        return False
    code = method.__code__
    # Python deprecates giving a generator or a coroutine plain code. The methods that a dataclass
    # generates only pass its fields on.
    if code.co_flags & _SUSPENDING or code.co_qualname.startswith("__create_fn__"):
        return False
    return should_rewrite(method) and not is_library(method)


def _original(trampoline: CodeType) -> CodeType:
    return trampoline.co_consts[-1].original


def _trampoline(method: FunctionType, name: str) -> CodeType:
    code, mark = method.__code__, Mark(method.__code__)
    mark.original, mark.is_trampoline = code, True
    template, target = (
        _template(_parameters(code), code.co_freevars),
        TrampolineTarget(method, name),
    )
    return template.replace(
        co_consts=(*[target if x is ... else x for x in template.co_consts], mark),
        co_name=code.co_name, co_qualname=code.co_qualname, co_filename=code.co_filename,
        co_firstlineno=code.co_firstlineno,
    )  # fmt: skip


def _parameters(code: CodeType) -> inspect.Signature:
    return inspect.signature(FunctionType(code, {}, closure=(CellType(),) * len(code.co_freevars)))


@functools.lru_cache
def _template(signature: inspect.Signature, cells: tuple[str, ...]) -> CodeType:
    """Code that passes its parameters to the constant `...`, and has these free variables."""
    passed = [_PASSED.get(p.kind, "{}").format(name) for name, p in signature.parameters.items()]
    body = f"_target_ = ...; return _target_({', '.join(passed)}); ({', '.join(cells)})"
    text = f"def outer({', '.join(cells)}):\n def inner{signature}: {body}"
    (outer,) = _nested(compile(text, "", "exec"))
    return _nested(outer)[0]


def _nested(code: CodeType) -> list[CodeType]:
    return [x for x in code.co_consts if type(x) is CodeType]


def _note_classes_near(roots: tuple[object, ...]) -> None:
    """Note the classes of objects that were made before the call and that `roots` lead to.

    C code may call a method of such an object before lifted code has touched the object.
    """
    found, seen = [roots], set[int]()
    for x in itertools.islice(found, MAX_SEARCHED):  # which grows meanwhile
        if id(x) not in seen and type(type(x)).__hash__ is not None:
            seen.add(id(x))
            note_class(type(x))
            found += [part for part in _parts(x) if not issubclass(type(part), _LEAVES)]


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
    if kind is FunctionType:  # such as a transform's result
        return [x.__dict__.get("__wrapped__")]
    is_followed = kind in _HOLDERS or not is_library_class(kind)
    return gc.get_referents(x)[: 4 * MAX_ITEMS] if is_followed else ()


def _names_in(code: CodeType) -> list[str]:
    return [*code.co_names, *itertools.chain(*map(_names_in, _nested(code)))]


def _install(method: FunctionType) -> None:
    if method.__code__ is _original(trampoline := _trampolines[method]):
        _installed[method] = method.__code__ = trampoline


def _install_all() -> None:
    state = call_state()
    _note_classes_near(state.roots)
    state.roots = ()
    for method in list(_trampolines):
        _install(method)


def _uninstall_all() -> None:
    for method, trampoline in _installed.items():
        for target in trampoline.co_consts:
            if type(target) is TrampolineTarget:
                target.copy = None
        if method.__code__ is trampoline:
            method.__code__ = _original(trampoline)
    _installed.clear()


shadows.ON_FIRST_SHADOW.append(_install_all)
shadows.ON_LAST_RELEASE.append(_uninstall_all)
