"""Raises where code without hooks could read an array that has a shadow.

Such code would find the right numbers in the array, but not their derivatives. An array that is
an argument is replaced by its shadow. This file finds those that are held inside other objects.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterable
from types import CodeType, FrameType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import advice, sticky
from xpgrad.core.user_code import is_library, is_library_class, package_of
from xpgrad.dropin.lift.dict_lookups import call_state
from xpgrad.dropin.lift.inline_caches import cached
from xpgrad.dropin.lift.rewriting import has_hooks
from xpgrad.dropin.lift.rewritten_functions import NEVER_REWRITTEN, class_attribute, special_method
from xpgrad.dropin.shadows import SHADOWS, referent, root_of, shadow_or_self
from xpgrad.dropin.unwrapping import ATOMS, is_traced
from xpgrad.tensors.tensor import Tensor

MAX_DEPTH = 8  # references from an argument to an array

_WRAPPING = NEVER_REWRITTEN - {"xpgrad"} | {"_ctypes", "array", "mmap"}
# With the classes of itertools, these run the functions and iterators that they hold.
_CALLING_ON = {map, filter, enumerate, type(iter(int, 1)), functools.partial}
_NOT_FLOATS = {int, bool, str, type(None), FunctionType, MethodType}


def reaches_shadow(objects: Iterable[object], names: set[str] | None = None) -> bool:
    """Whether the objects refer to memory with a traced shadow.

    With `names`, only attributes of these names are followed in the user's own objects.
    """
    owners = set()
    for shadow in list(SHADOWS.values()):
        owner: Any = shadow.root() if is_traced(shadow.tensor) else None
        while owner is not None:  # the array, and the buffer that it may borrow
            owners.add(id(owner))
            owner = owner.obj if type(owner) is memoryview else getattr(owner, "base", None)
    level, seen = list[Any](objects), set[int]()
    for _ in range(MAX_DEPTH if owners else 0):
        found = {id(x): x for x in level if type(x) not in ATOMS and id(x) not in seen}
        arrays = (root_of(x) for x in found.values() if issubclass(type(x), np.ndarray))
        if not owners.isdisjoint([*found, *map(id, arrays)]):
            return True
        seen.update(found)
        level = [part for x in found.values() for part in _parts(x, names)]
    return False


def _parts(x: Any, names: set[str] | None) -> Iterable[object]:
    kind = type(x)
    if kind is FunctionType:
        if has_hooks(x.__code__) or is_library(x) or x.__dict__.get("is_lifted"):
            return ()
        cells = gc.get_referents(*x.__closure__ or ())
        return [*cells, *(x.__defaults__ or ()), *_globals_named(x.__code__, x.__globals__, names)]
    if issubclass(kind, Tensor | type | ModuleType | FrameType):
        return ()
    if kind in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError):
            return [referent(x)]
    if names is None or kind is MethodType or is_library_class(kind):
        return gc.get_referents(x)
    attributes = getattr(x, "__dict__", {})
    return [attributes.get(name, class_attribute(kind, name)) for name in names]


def _globals_named(code: CodeType, scope: dict[str, Any], names: set[str] | None) -> list[object]:
    if names is not None:
        names.update(code.co_names)
    return [scope.get(name) for name in code.co_names]


def refuse_hidden(reader: str, objects: Iterable[object], names: set[str] | None = None) -> None:
    if reaches_shadow(objects, names):
        message = f"{reader} can read a plain array that was given traced values"
        raise sticky(GradientError(f"{message}, and would lose their derivatives. {advice()}"))


@cached
def may_wrap_array(kind: type) -> bool:
    """Whether an instance may show an array's memory through code that has no hooks."""
    return kind is memoryview or any(package_of(base) in _WRAPPING for base in kind.__mro__)


def check_operand(x: Any) -> Any:
    """Return `x`, but raise if it is a memoryview or Series that would bypass an array's shadow."""
    if SHADOWS and may_wrap_array(type(x)):
        refuse_hidden(f"A {type(x).__name__}", [x])
    return x


def check_converted(x: Any, *methods: str) -> Any:
    """Return `x`, but raise if C code could reach a shadow through one of these special methods."""
    if SHADOWS and any(special_method(type(x), name) for name in methods):
        refuse_hidden(f"A special method of {type(x).__name__}", [x])
    return x


def _callbacks(x: Any, depth: int = 4) -> list[tuple[object, CodeType]]:
    """The functions and generators without hooks that the iterator `x` runs, and their code."""
    kind = type(x)
    if depth and (kind in _CALLING_ON or kind.__module__ == "itertools"):
        return [found for part in gc.get_referents(x) for found in _callbacks(part, depth - 1)]
    code = getattr(x, "__code__", None) if kind in (FunctionType, MethodType) else None
    code, owner = (x.gi_code, x.gi_frame) if kind is GeneratorType else (code, x)
    return [(x, code)] if code and owner and not has_hooks(code) and not is_library(owner) else []


def check_step(iterator: Any, item: Any) -> Any:
    """Return the iterator's item, but raise if code without hooks may have read it off a shadow."""
    if SHADOWS and type(item) not in _NOT_FLOATS and shadow_or_self(item) is item:
        memo, key = call_state().memo, (id(iterator), *SHADOWS)
        if (callbacks := _callbacks(iterator)) and key not in memo:
            names = {name for _, code in callbacks for name in code.co_names}
            refuse_hidden("An iterator from outside the transform", callbacks, names)
            memo[key] = iterator  # kept, so that its id stays taken
    return item


def checking_steps(x: Any) -> Any:
    """`x`, with `check_step` at each step: the loop's body may be what makes the shadow."""
    return _checked_steps(x) if _callbacks(x) else x


def _checked_steps(x: Any, sent: Any = None) -> Any:
    try:
        while True:  # `yield from` may send values, and read the returned one
            sent = yield check_step(x, x.send(sent) if sent is not None else next(x))
    except StopIteration as end:
        return end.value


def check_callers(frame: FrameType | None, lifted: Any) -> None:
    """After a lifted call, check the unlifted frames between it and its transform."""
    objects: list[object] = []
    names: set[str] = set()
    while frame is not None and frame.f_globals.get("__name__") != "xpgrad.transforms.common":
        if not is_library(frame):
            objects += [*frame.f_locals.values()]
            objects += _globals_named(frame.f_code, frame.f_globals, names)
        frame = frame.f_back
    if frame is not None and objects:
        names.discard(getattr(lifted, "__name__", ""))
        refuse_hidden(
            "The lifted function's caller", (x for x in objects if x is not lifted), names
        )
