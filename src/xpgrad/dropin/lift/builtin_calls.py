"""Substitutes for Python's built-in functions, and for those that take functions or iterables."""

import bisect
import builtins
import collections
import contextvars
import functools
import itertools
import operator
import sys
import types
import typing
from collections.abc import Iterable
from typing import Any

import numpy as np

from xpgrad.dropin.lift.attributes import get_attribute, set_attribute
from xpgrad.dropin.lift.callees import callee, substitutes
from xpgrad.dropin.lift.dict_lookups import dict_of
from xpgrad.dropin.lift.hidden_reads import check_converted, check_step
from xpgrad.dropin.lift.items import get_item, is_in, iterable, mapping, set_item
from xpgrad.dropin.lift.opaque_calls import call_showing
from xpgrad.dropin.lift.operators import OPERATORS
from xpgrad.dropin.lift.rewritten_functions import Function, hook, rewritten, special_method
from xpgrad.dropin.lift.text import check_source, checked, for_text
from xpgrad.dropin.shadows import shadow_or_self
from xpgrad.dropin.unwrapping import (
    ATOMS,
    CONTAINERS,
    as_number,
    concrete_value,
    empty_example,
    is_left_alone,
)
from xpgrad.tensors.numpy_bridge import is_only_compiling, is_real_tensor
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.to_python import is_followed

_add, _multiply = OPERATORS[operator.add], OPERATORS[operator.mul]

for _original, _substitute in OPERATORS.items():
    substitutes(_original)(_substitute)
substitutes(operator.getitem)(get_item)
substitutes(operator.setitem)(lambda whole, key, value: set_item(value, whole, key))
substitutes(operator.contains)(lambda whole, item: is_in(item, whole))
substitutes(operator.call)(lambda function, /, *args, **named: callee(function)(*args, **named))
substitutes(setattr)(set_attribute)
substitutes(print)(functools.partial(call_showing, print))


# Numbers


@substitutes(float)
def _float(x: Any = 0.0, /) -> Any:
    x = shadow_or_self(x)
    if type(x) not in ATOMS and (method := special_method(type(x), "__float__")):
        x = method(x)
    if isinstance(x, Tensor) and (is_followed(x) or not is_left_alone(x)):
        return as_number(x.real, float)
    return checked(float(x), [x])


@substitutes(complex)
def _complex(*args: Any, **kwargs: Any) -> Any:
    parts = {**dict(zip(("real", "imag"), args, strict=False)), **kwargs}
    real, imag = shadow_or_self(parts.get("real", 0)), shadow_or_self(parts.get("imag", 0))
    if not isinstance(real, Tensor) and not isinstance(imag, Tensor):
        check_converted(real, "__complex__", "__float__")
        return checked(complex(*args, **kwargs), args)
    return as_number(real + 1j * imag, complex)


@substitutes(round)
def _round(number: Any, ndigits: int | None = None) -> Any:
    if isinstance(number := shadow_or_self(number), Tensor):
        np.round(number, ndigits or 0)  # a solver learns from this op where the result jumps
    return round(concrete_value(check_converted(number, "__round__")), ndigits)


@substitutes(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    return OPERATORS[operator.pow](base, exp) if mod is None else pow(base, exp, mod)


@substitutes(divmod)
def _divmod(a: Any, b: Any, /) -> Any:
    if not isinstance(shadow_or_self(a), Tensor) and not isinstance(shadow_or_self(b), Tensor):
        return divmod(check_converted(a, "__divmod__"), b)
    return OPERATORS[operator.floordiv](a, b), OPERATORS[operator.mod](a, b)


@substitutes(sum)
def _sum(items: Any, /, start: Any = 0) -> Any:
    """Python's own sum has less rounding error, so it adds up each run of plain numbers."""
    is_sequence = type(items) in (list, tuple, range)
    if is_sequence and type(start) in ATOMS and ATOMS.issuperset(map(type, items)):
        return sum(items, start)
    for is_plain, run in itertools.groupby(iterable(items), lambda x: type(x) in ATOMS):
        if is_plain and type(start) in ATOMS:
            start = sum(run, start)
        else:
            start = functools.reduce(_add, run, start)
    return start


# Types


def _acts_as_numpy(x: object) -> bool:
    return isinstance(x, Tensor) and not is_real_tensor(x)


def _is_instance(x: Tensor, kinds: Any) -> bool:
    if isinstance(kinds, tuple | types.UnionType) or typing.get_origin(kinds) is typing.Union:
        return any(_is_instance(x, kind) for kind in getattr(kinds, "__args__", kinds))
    is_ours = isinstance(kinds, type) and issubclass(kinds, Tensor)
    is_ours = is_ours and not is_only_compiling()  # the plain function has no tensor here
    return isinstance(x if is_ours else empty_example(x), kinds)


@substitutes(isinstance)
def _isinstance(x: Any, kinds: Any, /) -> bool:
    return _is_instance(x, kinds) if _acts_as_numpy(x) else isinstance(x, kinds)


@substitutes(type)
def _type(*args: Any, **kwargs: Any) -> type:
    if len(args) == 3:  # a new class takes its module from the caller
        module = sys._getframe(1).f_globals.get("__name__")
        return type(args[0], args[1], {"__module__": module, **args[2]}, **kwargs)
    return type(*(empty_example(x) if _acts_as_numpy(x) else x for x in args))


class _MatchingAll(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return True


class _Anything(float, metaclass=_MatchingAll):
    """A class pattern that matches any subject and binds it, as `case float(x)` does."""


@hook
def class_pattern(subject: Any, kind: type, names: tuple[str, ...]) -> tuple[Any, ...]:
    matches = _acts_as_numpy(subject) and _is_instance(subject, kind)
    return names, _Anything if matches else kind, subject


@substitutes(hasattr)
def _hasattr(x: Any, name: str, /) -> bool:
    if _acts_as_numpy(x):
        return hasattr(empty_example(x), name)
    return _getattr(x, name, _hasattr) is not _hasattr


@substitutes(getattr)
def _getattr(x: Any, name: str, /, *default: Any) -> Any:
    plain = empty_example(x) if _acts_as_numpy(x) else x
    if default and isinstance(plain, np.ndarray | np.generic | float) and not hasattr(plain, name):
        return default[0]
    try:
        return get_attribute(x, name)
    except AttributeError:
        if not default:
            raise
        return default[0]


@substitutes(hash)
def _hash(x: Any, /) -> int:
    is_array = _acts_as_numpy(x) and (x.ndim or x._is_mutable)
    return hash(empty_example(x) if is_array else x)  # an ndarray raises


# Functions that call, iterate or format on their caller's behalf


def _preparing(original: Any, prepare: Function, function_at: int | None = None) -> None:
    """Substitute a built-in by one that runs `prepare` on its arguments, and lifts its callback."""
    plain = ATOMS if prepare is for_text else ATOMS | CONTAINERS

    @substitutes(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if function_at is None and not kwargs and plain.issuperset(map(type, args)):
            return original(*args)
        prepared = [callee(x) if i == function_at else prepare(x) for i, x in enumerate(args)]
        if len(args) == 1 and original in (max, min):
            prepared = [iterable(args[0])]
        for name, x in kwargs.items():
            kwargs[name] = (
                for_text(x) if prepare is for_text else _KEYWORDS.get(name, shadow_or_self)(x)
            )
        return original(*prepared, **kwargs)


_KEYWORDS: dict[str, Function] = {"func": callee, "iterable": iterable, "key": callee}

for _original in (
    all, any, enumerate, frozenset, list, set, sorted, tuple, zip, collections.deque,
    itertools.chain, itertools.combinations, itertools.combinations_with_replacement,
    itertools.compress, itertools.cycle, itertools.islice, itertools.pairwise,
    itertools.permutations, itertools.product, itertools.tee, itertools.zip_longest,
    getattr(itertools, "batched", zip),
):  # fmt: skip
    _preparing(_original, iterable)
for _original in (
    bool, bytearray, bytes, int, max, memoryview, min, list.sort, operator.countOf,
    operator.indexOf, operator.truth, bisect.bisect_left, bisect.bisect_right, tuple.__new__,
    list.__init__, set.__init__, collections.deque.__init__, set.union, frozenset.union,
    set.symmetric_difference, frozenset.symmetric_difference, set.symmetric_difference_update,
):  # fmt: skip
    _preparing(_original, shadow_or_self)
for _original in (
    ascii, format, repr, str, str.format, np.format_float_positional, np.format_float_scientific,
):  # fmt: skip
    _preparing(_original, for_text)
for _original in (filter, map, itertools.dropwhile, itertools.filterfalse, itertools.takewhile):
    _preparing(_original, iterable, function_at=0)
_preparing(functools.reduce, shadow_or_self, function_at=0)
_preparing(itertools.accumulate, iterable, function_at=1)
_preparing(itertools.groupby, iterable, function_at=1)
_preparing(contextvars.Context.run, shadow_or_self, function_at=1)


def _extending(method: Function) -> None:
    """Substitute a method that adds an iterable's items. The container itself is left as it is."""
    substitutes(method)(lambda container, /, *parts: method(container, *map(iterable, parts)))


for _original in (list.extend, set.update, collections.deque.extend, collections.deque.extendleft):
    _extending(_original)


@substitutes(itertools.starmap)
def _starmap(function: Function, rows: Any, /) -> Any:
    return itertools.starmap(callee(function), map(iterable, iterable(rows)))


@substitutes(dict)
def _dict(pairs: Any = (), /, **named: Any) -> dict[Any, Any]:
    if hasattr(pairs, "keys") or not isinstance(pairs, Iterable):
        return dict(mapping(pairs), **named)
    rows = [x if type(x) is tuple else tuple(iterable(x)) for x in iterable(pairs)]
    return dict_of(rows, **named)


@substitutes(iter)
def _iter(items: Any, /, *sentinel: Any) -> Any:
    if sentinel:
        return iter(callee(items), *sentinel)
    method = special_method(type(items), "__iter__")
    items = items if method or isinstance(items, types.GeneratorType) else iterable(items)
    return (method or iter)(items)


@substitutes(next)
def _next(iterator: Any, /, *default: Any) -> Any:
    if (method := special_method(type(iterator), "__next__")) is None:
        return check_step(iterator, next(iterator, *default))
    try:
        return method(iterator)
    except StopIteration:
        return next(iter(()), *default)


@substitutes(reversed)
def _reversed(items: Any, /) -> Any:
    if type(items) is np.ndarray:
        return iter(iterable(items[::-1]))
    method = special_method(type(items), "__reversed__")
    return reversed(check_converted(items, "__getitem__")) if method is None else method(items)


def _rewriting_source(original: Any) -> None:
    @substitutes(original)
    def run(source: Any, /, globals: Any = None, locals: Any = None, **options: Any) -> Any:
        if globals is None:
            caller = sys._getframe(1)
            globals, locals = caller.f_globals, caller.f_locals if locals is None else locals
        if isinstance(source, str):
            check_source(source)
            text = source.lstrip(" \t") if original is eval else source
            source = compile(text, "<string>", original.__name__, dont_inherit=True)
        code = rewritten(source) if isinstance(source, types.CodeType) else source
        return original(code, globals, locals, **options)


_rewriting_source(builtins.eval)
_rewriting_source(builtins.exec)
