"""Where paths meet, a value that differs between them goes through slots.

A template is a value with a slot for each part that differs. Each path stores into the template,
and the code that follows loads from it. An array passes as a pointer, so aliases stay aliases.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.arithmetic import MAX_EXACT
from xpgrad.compiler.loops.ir import Operand, Reg, ScalarSlot
from xpgrad.compiler.loops.values import (
    UNBOUND,
    ArrayView,
    Items,
    Pair,
    Scalar,
    Symbolic,
    Unknown,
    parts_of,
)
from xpgrad.core.dtypes import DType, bool_, float64, int64

MIXED = Unknown("a variable holds different objects or types on different paths")


@dataclass(frozen=True, eq=False)
class Maybe:
    """A variable that only some paths assign."""

    value: Symbolic
    is_bound: Operand


def _parts(x: Symbolic) -> list[tuple[Operand, DType]]:
    if isinstance(x, Scalar):
        values = [x.value.real, x.value.imag] if isinstance(x.value, Pair) else [x.value]
        flags = [(x.is_numpy, bool_), (x.is_integer, bool_)]
        return [(value, parts_of(x.dtype)) for value in values] + flags
    if isinstance(x, ArrayView):
        return [(part, int64) for part in (x.pointer, x.offset, *x.shape, *x.strides)]
    return []


def _with_parts(x: Symbolic, parts: list[Operand]) -> Symbolic:
    if isinstance(x, Scalar):
        return Scalar(Pair(*parts[:2]) if x.dtype.kind == "c" else parts[0], x.dtype, *parts[-2:])
    shape, strides = tuple(parts[2 : 2 + x.ndim]), tuple(parts[2 + x.ndim :])
    return replace(x, pointer=parts[0], offset=parts[1], shape=shape, strides=strides)


def _mapped(function: Callable[[Operand], Operand], x: Symbolic) -> Symbolic:
    if isinstance(x, Maybe):
        return Maybe(_mapped(function, x.value), function(x.is_bound))
    if isinstance(x, Items) and x.kind is not list:
        return replace(x, items=[_mapped(function, item) for item in x.items])
    return _with_parts(x, [function(part) for part, _ in _parts(x)]) if _parts(x) else x


def _slot(a: Operand, b: Operand, dtype: DType) -> Operand:
    is_kept = isinstance(a, ScalarSlot) or ir.same(a, b)
    return a if is_kept else ScalarSlot(dtype, getattr(a, "element", None))


def join(a: Symbolic, b: Symbolic) -> Symbolic:
    """A template that can hold both values. It is `a` itself if that already can."""
    if a is b or (type(a) is str and a == b):
        return a
    if any(x is UNBOUND or isinstance(x, Maybe) for x in (a, b)):
        return _join_unbound(a, b)
    if isinstance(a, Unknown) or type(a) is not type(b):
        return MIXED
    if isinstance(a, Items) and a.kind is b.kind is not list and len(a.items) == len(b.items):
        items = list(map(join, a.items, b.items))
        if any(isinstance(item, Unknown) for item in items):
            return MIXED
        return a if items == a.items else replace(a, items=items)
    return _join_parts(a, b) if _parts(a) else MIXED


def _join_parts(a: Symbolic, b: Symbolic) -> Symbolic:
    first = a
    if isinstance(a, Scalar) and {a.dtype, b.dtype} == {int64, float64}:
        a, b = (
            x if x.dtype == float64 else Scalar(ScalarSlot(float64), float64, x.is_numpy, True)
            for x in (a, b)
        )
    if a.dtype != b.dtype or a.ndim != b.ndim:
        return MIXED
    flags = "is_c_order", "is_contiguous", "is_whole", "is_writeable"
    for flag in flags if isinstance(a, ArrayView) else ():
        if getattr(a, flag) and not getattr(b, flag):
            a = replace(a, **{flag: False})
    parts = [_slot(x, y, dtype) for (x, dtype), (y, _) in zip(_parts(a), _parts(b), strict=True)]
    is_same = a is first and parts == [part for part, _ in _parts(a)]
    return a if is_same else _with_parts(a, parts)


def _join_unbound(a: Symbolic, b: Symbolic) -> Symbolic:
    x, y = (value.value if isinstance(value, Maybe) else value for value in (a, b))
    if x is UNBOUND or (y is UNBOUND and not isinstance(a, Maybe)):
        value = _mapped(_as_slot, y if x is UNBOUND else x)
    else:
        value = x if y is UNBOUND else join(x, y)
    if isinstance(a, Maybe) and isinstance(a.is_bound, ScalarSlot):
        return a if value is x else Maybe(value, a.is_bound)
    return Maybe(_mapped(_as_slot, value), ScalarSlot(bool_))


def _as_slot(x: Operand) -> Operand:
    return ScalarSlot(x.dtype, x.element) if isinstance(x, Reg) else x


def store(template: Symbolic, x: Symbolic, is_initial: bool = False) -> None:
    if isinstance(template, Maybe):
        is_bound = x.is_bound if isinstance(x, Maybe) else x is not UNBOUND
        if isinstance(template.is_bound, ScalarSlot):
            ir.emit(ir.STORE, template.is_bound, 0, is_bound)
        if x is not UNBOUND:
            store(template.value, x.value if isinstance(x, Maybe) else x, is_initial)
    elif isinstance(template, Items) and template.kind is not list:
        for slots, item in zip(template.items, x.items, strict=True):
            store(slots, item, is_initial)
    elif _parts(template):
        x = x if x.dtype == template.dtype else widened(x)
        for (slot, _), (part, _) in zip(_parts(template), _parts(x), strict=True):
            if isinstance(slot, ScalarSlot):
                ir.emit(ir.STORE, slot, 0, part, is_initial=is_initial)


def widened(x: Scalar) -> Scalar:
    """An integer, held as a float."""
    value = ir.convert(x.value, float64)
    size = ir.apply("abs", value) if isinstance(value, Reg) else abs(value)
    ir.check(ir.apply("less", size, MAX_EXACT), "an integer is too large for a float")
    return Scalar(value, float64, x.is_numpy, True)


def load(template: Symbolic) -> Symbolic:
    return _mapped(lambda x: ir.load(x) if isinstance(x, ScalarSlot) else x, template)


def bound(x: Symbolic) -> Symbolic:
    """The value of a variable that is being read."""
    if isinstance(x, Maybe):
        ir.check(x.is_bound, UNBOUND.reason)
        x = x.value
    if isinstance(x, Unknown):
        raise ir.UnsupportedError(x.reason)
    return x
