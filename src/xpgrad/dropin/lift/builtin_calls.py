"""Substitutes for Python's built-in functions, and for those that take functions or iterables."""

import builtins
import collections
import functools
import itertools
import operator
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.dropin.lift.access import get_attribute, get_item, iterable, set_attribute, set_item
from xpgrad.dropin.lift.callees import callee, substitutes
from xpgrad.dropin.lift.inlining import hook, rewritten, rewritten_method
from xpgrad.dropin.lift.opaque_calls import call_showing
from xpgrad.dropin.lift.operators import OPERATORS
from xpgrad.dropin.shadows import shadow_or_self
from xpgrad.dropin.unwrapping import ATOMS, as_number, concrete_value, empty_example
from xpgrad.tensors.tensor import Tensor

_add, _multiply = OPERATORS[operator.add], OPERATORS[operator.mul]

for _original, _substitute in OPERATORS.items():
    substitutes(_original)(_substitute)
substitutes(operator.getitem)(lambda whole, key: get_item((whole, key)))
substitutes(operator.setitem)(lambda whole, key, value: set_item((value, whole, key)))
substitutes(setattr)(lambda owner, name, value: set_attribute((value, owner, name)))
substitutes(print)(functools.partial(call_showing, print))


# Numbers


@substitutes(float)
def _float(x: Any = 0.0, /) -> Any:
    x = shadow_or_self(x)
    if type(x) not in ATOMS and (method := rewritten_method(x, "__float__")):
        x = method()
    return as_number(x.real, float) if isinstance(x, Tensor) else float(x)


@substitutes(complex)
def _complex(*args: Any, **kwargs: Any) -> Any:
    parts = {**dict(zip(("real", "imag"), args, strict=False)), **kwargs}
    real, imag = shadow_or_self(parts.get("real", 0)), shadow_or_self(parts.get("imag", 0))
    if not isinstance(real, Tensor) and not isinstance(imag, Tensor):
        return complex(*args, **kwargs)
    return as_number(real + 1j * imag, complex)


@substitutes(round)
def _round(number: Any, ndigits: int | None = None) -> Any:
    return round(concrete_value(shadow_or_self(number)), ndigits)


@substitutes(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    return OPERATORS[operator.pow](base, exp) if mod is None else pow(base, exp, mod)


@substitutes(divmod)
def _divmod(a: Any, b: Any, /) -> Any:
    if not isinstance(shadow_or_self(a), Tensor) and not isinstance(shadow_or_self(b), Tensor):
        return divmod(a, b)
    return OPERATORS[operator.floordiv](a, b), OPERATORS[operator.mod](a, b)


@substitutes(sum)
def _sum(items: Any, /, start: Any = 0) -> Any:
    """Python's own sum is compensated, so it takes each run of plain numbers."""
    for is_plain, run in itertools.groupby(iterable(items), lambda x: type(x) in ATOMS):
        if is_plain and type(start) in ATOMS:
            start = sum(run, start)
        else:
            start = functools.reduce(_add, run, start)
    return start


# Types


def _is_instance(x: Tensor, kinds: Any) -> bool:
    if isinstance(kinds, tuple | types.UnionType) or typing.get_origin(kinds) is typing.Union:
        return any(_is_instance(x, kind) for kind in getattr(kinds, "__args__", kinds))
    is_ours = isinstance(kinds, type) and issubclass(kinds, Tensor)
    return isinstance(x if is_ours else empty_example(x), kinds)


@substitutes(isinstance)
def _isinstance(x: Any, kinds: Any, /) -> bool:
    return _is_instance(x, kinds) if isinstance(x, Tensor) else isinstance(x, kinds)


@substitutes(type)
def _type(*args: Any, **kwargs: Any) -> type:
    if len(args) == 3:  # a new class takes its module from the caller
        module = sys._getframe(1).f_globals.get("__name__")
        return type(args[0], args[1], {"__module__": module, **args[2]}, **kwargs)
    return type(*(empty_example(x) if isinstance(x, Tensor) else x for x in args))


class _Welcoming(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return True


class _Anything(float, metaclass=_Welcoming):
    """Matches every subject and, as `case float(x)` does, binds it."""


@hook
def class_pattern(triple: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    subject, kind, names = triple
    matches = isinstance(subject, Tensor) and _is_instance(subject, kind)
    return names, _Anything if matches else kind, subject


@substitutes(hasattr)
def _hasattr(x: Any, name: str, /) -> bool:
    return (
        _getattr(x, name, _hasattr) is not _hasattr
        if not isinstance(x, Tensor)
        else hasattr(empty_example(x), name)
    )


@substitutes(getattr)
def _getattr(x: Any, name: str, /, *default: Any) -> Any:
    if default and isinstance(x, Tensor) and not hasattr(empty_example(x), name):
        return default[0]
    try:
        return get_attribute((x, name))
    except AttributeError:
        if not default:
            raise
        return default[0]


# Functions that call, iterate or look on the caller's behalf


def _handing(original: Any, hand: Callable[[Any], Any], function_at: int | None = None) -> None:
    """Pass each argument through `hand`, and the one that is a function through `callee`."""

    @substitutes(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        handed = [callee(x) if i == function_at else hand(x) for i, x in enumerate(args)]
        if original in _KEYED:
            kwargs |= {name: callee(kwargs[name]) for name in ("key", "func") if name in kwargs}
        return original(*handed, **kwargs)


_KEYED = (max, min, sorted, list.sort, itertools.accumulate)

for _original in (
    all, any, enumerate, list, sorted, tuple, zip, collections.deque, itertools.chain,
    itertools.combinations, itertools.cycle, itertools.islice, itertools.pairwise,
    itertools.product, itertools.zip_longest,
):  # fmt: skip
    _handing(_original, iterable)
for _original in (
    bool, format, int, max, min, repr, set, str, list.sort, list.extend, collections.deque.extend,
):  # fmt: skip
    _handing(_original, shadow_or_self)
for _original in (filter, map, itertools.starmap):
    _handing(_original, iterable, function_at=0)
_handing(functools.reduce, shadow_or_self, function_at=0)
_handing(itertools.accumulate, iterable, function_at=1)


@substitutes(iter)
def _iter(items: Any, /, *sentinel: Any) -> Any:
    if sentinel:
        return iter(callee(items), *sentinel)
    method = rewritten_method(items, "__iter__")
    return iter(iterable(items)) if method is None else method()


@substitutes(next)
def _next(iterator: Any, /, *default: Any) -> Any:
    if (method := rewritten_method(iterator, "__next__")) is None:
        return next(iterator, *default)
    try:
        return method()
    except StopIteration:
        return next(iter(()), *default)


@substitutes(reversed)
def _reversed(items: Any, /) -> Any:
    return iter(iterable(items[::-1])) if type(items) is np.ndarray else reversed(items)


def _running_text(original: Any) -> None:
    @substitutes(original)
    def run(source: Any, /, globals: Any = None, locals: Any = None, **options: Any) -> Any:
        if globals is None:
            caller = sys._getframe(1)
            globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
        if isinstance(source, str):
            text = source.lstrip(" \t") if original is eval else source
            source = compile(text, "<string>", original.__name__, dont_inherit=True)
        code = rewritten(source) if isinstance(source, types.CodeType) else source
        return original(code, globals, locals, **options)


_running_text(builtins.eval)
_running_text(builtins.exec)
