"""Operators, ufuncs and reductions, with the result types of Python and NumPy.

Wherever Python would raise or NumPy would warn, native code leaves the iteration to them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpgrad.compiler.cpu.expressions import C_TYPES
from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.complex_numbers import ComplexRules
from xpgrad.compiler.loops.ir import Operand, Reg, ScalarSlot, UnsupportedError
from xpgrad.compiler.loops.statements import LIBM
from xpgrad.compiler.loops.values import (
    Array,
    ArrayView,
    Index,
    Items,
    Lazy,
    Pair,
    Scalar,
    Symbolic,
    allocate,
    broadcast_shape,
    copy_of,
    each,
    element_at,
    is_stretched,
    parts_of,
    stored,
    take,
)
from xpgrad.core.dtypes import DType, bool_, complex64, complex128, float64, int64, uint64

DTYPES: set[DType] = set(C_TYPES) - {uint64} | {complex64, complex128}
MAX_PRODUCT = 100**3  # multiplications in a product of matrices. Beyond this, BLAS is quicker.
MAX_EXACT = 2.0**53  # a float64 holds every integer up to this one

_NARROW = {dtype for dtype in DTYPES if dtype.kind in "iu"} - {int64}
_DIVIDING = {"divide", "floor_divide", "remainder", "reciprocal"}
_MAY_FAIL = {*LIBM.split(), *_DIVIDING, "sqrt", "pow"}
_MAY_OVERFLOW = {"add", "subtract", "multiply", "negative", "square", "abs", "floor_divide"}
_KEEPING_INTEGERS = _MAY_OVERFLOW | {"remainder", "pow", "maximum", "minimum", "sign"}
_ON_BOOLS = {"bitwise_invert": "logical_not", "add": "logical_or", "multiply": "logical_and"}
_ON_BOOLS |= {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor")}


def _flag(condition: Operand) -> None:
    ir.check(condition, "a number is out of range", later=True)


def _is_within(x: Operand, dtype: DType) -> Operand:
    limits = np.iinfo(dtype)
    low, high = max(float(limits.min), -(2.0**62)), min(float(limits.max), 2.0**62)
    if not isinstance(x, Reg):
        return low <= x <= high
    x = ir.convert(x, float64)
    return ir.apply("logical_and", ir.apply("less_equal", low, x), ir.apply("less_equal", x, high))


def cast(x: Operand, dtype: DType) -> Operand:
    if dtype not in DTYPES:
        raise UnsupportedError(f"it computes in {dtype}")
    if dtype.kind == "c":
        parts = (x.real, x.imag) if isinstance(x, Pair) else (x, 0.0)
        return Pair(*(ir.convert(part, parts_of(dtype)) for part in parts))
    ir.check(not isinstance(x, Pair), "it takes a complex number for a real one")
    if dtype.kind in "iu" and not (isinstance(x, Reg) and np.can_cast(x.dtype, dtype)):
        _flag(fits := _is_within(x, dtype))
        x = ir.apply("where", fits, x, 0)
    return ir.convert(x, dtype)


def _power(base: Operand, exponent: Operand, dtype: DType) -> Operand:
    if not isinstance(exponent, Reg) and exponent == 2:
        return compute("square", [base], dtype)
    if dtype.kind == "f":
        return ir.apply("pow", base, exponent, dtype=dtype)
    _flag(ir.apply("less_equal", 0, exponent))
    result = ir.apply("pow", ir.convert(base, float64), ir.convert(exponent, float64))
    _flag(ir.apply("less", ir.apply("abs", result), MAX_EXACT))
    return cast(ir.apply("round", result), dtype)


def compute(name: str, args: Sequence[Operand], dtype: DType) -> Operand:
    """One element of a ufunc's result, from operands of this dtype."""
    if dtype.kind == "c":
        rules = ComplexRules(lambda name, *x: compute(name, x, parts_of(dtype)))
        return getattr(rules, name)(*args)
    if name == "conjugate":
        return args[0]
    name = _ON_BOOLS.get(name, name) if dtype == bool_ else name
    result = _power(*args, dtype) if name == "pow" else ir.apply(name, *args, dtype=dtype)  # type: ignore[call-arg]
    divisor = args[-1] if name in _DIVIDING | {"pow"} else 0
    is_safe = not isinstance(divisor, Reg) and (divisor == 2 if name == "pow" else divisor != 0)
    if dtype.kind == "f" and name in _MAY_FAIL and not is_safe:
        _flag(ir.apply("isfinite", result))
    elif dtype.kind in "iu":
        if name in _DIVIDING:
            _flag(ir.apply("not_equal", divisor, 0))
        if name in _MAY_OVERFLOW and isinstance(result, Reg):
            wide = [ir.convert(x, float64) for x in (args[:1] if name in _DIVIDING else args)]
            _flag(_is_within(ir.apply("abs" if name in _DIVIDING else name, *wide), dtype))
        elif name in _MAY_OVERFLOW:
            _flag(_is_within(result, dtype))
    return result


def operand(x: Symbolic) -> Scalar | Array:
    """`np.asarray(x)`, except that a number stays one."""
    if isinstance(x, Scalar | Array):
        return x
    if isinstance(x, Items):
        return stack(list(map(operand, x.items)))
    raise UnsupportedError("it computes with something that is no number or array")


def _resolved(resolve: Callable[..., Any], operands: Sequence[Symbolic]) -> Any:
    """`resolve` of the operands' dtypes. Python's numbers count by their type, as in NumPy."""

    def kinds(if_unknown: bool) -> list[Any]:
        flags = [getattr(x, "is_numpy", True) for x in operands]
        flags = [if_unknown if isinstance(flag, Reg) else flag for flag in flags]
        pairs = zip((x.dtype for x in operands), flags, strict=True)
        return [d if flag or d == bool_ else type(d.type().item()) for d, flag in pairs]

    try:
        weak, strong = resolve(kinds(False)), resolve(kinds(True))
    except TypeError as error:
        raise UnsupportedError("NumPy rejects the types of the operands") from error
    for x in operands if weak != strong else ():
        if isinstance(x, Scalar) and isinstance(x.is_numpy, Reg):
            ir.check(ir.apply("logical_not", x.is_numpy), "a NumPy scalar widens an array")
    return weak


def result_dtype(operands: Sequence[Symbolic]) -> DType:
    samples = lambda kinds: (k() if isinstance(k, type) else k for k in kinds)  # noqa: E731
    return _resolved(lambda kinds: np.result_type(*samples(kinds)), operands)


def all_integers(operands: Sequence[Symbolic]) -> Operand:
    flags = [x.dtype.kind in "biu" or getattr(x, "is_integer", False) for x in operands]
    return functools.reduce(functools.partial(ir.apply, "logical_and"), flags)


def _require_floats(operands: Sequence[Symbolic], dtype: DType) -> None:
    """A result's dtype cannot depend on whether a variable holds an int or a float."""
    if dtype.kind == "f" and any(x.dtype.kind == "f" for x in operands):
        is_float = ir.apply("logical_not", all_integers(operands))
        ir.check(is_float, "a result's dtype changes as the loop runs")


def mapped(function: Callable[..., Operand], operands: Sequence[Symbolic], dtype: DType) -> Lazy:
    shape = broadcast_shape(*(x.shape for x in operands))
    operands = [stored(x) if is_stretched(x, shape) else x for x in operands]
    full = [x for x in operands if x.ndim == len(shape) and not is_stretched(x, shape)]
    is_c_order = any(getattr(x, "is_c_order", True) for x in full)
    is_c_order |= all(getattr(x, "is_c_order", True) for x in operands)

    def element(index: Index) -> Operand:
        return function(*(element_at(x, index) for x in operands))

    return Lazy(shape, dtype, element, operands, True, is_c_order)


def elementwise(ufunc: np.ufunc, name: str, *args: Symbolic, is_operator: bool = False) -> Symbolic:
    """The ufunc, whose op is `name`. An operator on Python's numbers gives a Python number."""
    operands = list(map(operand, args))
    flags = [getattr(x, "is_numpy", True) for x in operands]
    is_numpy = functools.reduce(functools.partial(ir.apply, "logical_or"), flags, not is_operator)
    if all(x.dtype == bool_ for x in operands) and name in (*_MAY_OVERFLOW, "bitwise_invert"):
        ir.check(is_numpy, "it computes with Python's truth values")

    def resolve(kinds: list[Any]) -> tuple[DType, ...]:
        if all(isinstance(kind, type) for kind in kinds):
            kinds = list(map(np.dtype, kinds))
        return ufunc.resolve_dtypes((*kinds, None))

    *takes, out = _resolved(resolve, operands)
    dtype = bool_ if name.startswith("logical") else takes[0]
    if len(set(takes)) > 1 or out not in DTYPES:
        raise UnsupportedError(f"it computes in {out}")

    def function(*elements: Operand) -> Operand:
        return compute(name, [cast(x, dtype) for x in elements], dtype)

    if any(x.ndim for x in operands):
        _require_floats(operands, out)
        return mapped(function, operands, out)
    if name in ("floor", "ceil", "trunc") or any(x.dtype in _NARROW for x in operands):
        _require_floats(operands, out)
    result = function(*(stored(x).element([]) for x in operands))
    is_integer = out == float64 and name in _KEEPING_INTEGERS and all_integers(operands)
    if is_integer is not False:
        result = ir.add(result, ir.apply("where", is_integer, 0.0, -0.0))  # no integer is -0.0
        is_exact = ir.apply("less", ir.apply("abs", result), MAX_EXACT)
        if name == "pow":
            is_exact = ir.apply(
                "logical_and", is_exact, ir.apply("less_equal", 0, operands[1].element([]))
            )
        _flag(ir.apply("logical_or", ir.apply("logical_not", is_integer), is_exact))
    return Scalar(result, out, is_numpy, is_integer)


def where(condition: Symbolic, a: Symbolic, b: Symbolic) -> Lazy:
    operands = list(map(operand, (condition, a, b)))
    dtype = result_dtype(operands[1:])
    _require_floats(operands[1:], dtype)

    def choose(flag: Operand, a: Operand, b: Operand) -> Operand:
        pick = functools.partial(ir.apply, "where", cast(flag, bool_), dtype=parts_of(dtype))
        a, b = cast(a, dtype), cast(b, dtype)
        return Pair(pick(a.real, b.real), pick(a.imag, b.imag)) if dtype.kind == "c" else pick(a, b)

    return mapped(choose, operands, dtype)


def converted(x: Scalar | Array, dtype: DType | None = None) -> Lazy:
    """A new array with the elements of `x`."""
    if dtype is None:
        _require_floats([x], dtype := x.dtype)
    return mapped(lambda element: cast(element, dtype), [x], dtype)


def stack(parts: Sequence[Scalar | Array], is_flat: bool = False) -> ArrayView:
    """`np.stack` along the first axis, or with `is_flat`, `np.concatenate`."""
    if len({x.ndim for x in parts}) != 1 or parts[0].ndim < is_flat:
        raise UnsupportedError("it joins nothing, or arrays of different dimensions")
    dtype, rest = np.result_type(*(x.dtype for x in parts)), parts[0].shape[is_flat:]
    _require_floats(parts, dtype)
    for x in parts:
        for mine, first in zip(x.shape[is_flat:], rest, strict=True):
            ir.check(ir.apply("equal", mine, first), "it joins arrays of different shapes")
    lengths = [x.shape[0] if is_flat else 1 for x in parts]
    is_c_order = any(getattr(x, "is_c_order", True) for x in parts)
    new = allocate((ir.add(*lengths), *rest), dtype, is_c_order)
    for k, x in enumerate(parts):
        take(x)
        with each(x.shape) as index:
            first, *others = index if is_flat else (0, *index)
            position = new.position([ir.add(*lengths[:k], first), *others])
            new.store(position, cast(x.element(index), dtype))
    return new


def _fill(shape: Index, dtype: DType, value: Operand) -> ArrayView:
    return stored(Lazy(shape, dtype, lambda _: cast(value, dtype)))


def total(x: Array, axes: Sequence[int], dtype: DType | None = None) -> Symbolic:
    """The sum over these axes. Floats are added up in float64."""
    dtype = dtype or (x.dtype if x.dtype.kind in "fc" else int64)
    wide = {"f": float64, "c": complex128}.get(dtype.kind, int64)
    kept = [k for k in range(x.ndim) if k not in axes]
    take(x)
    if not kept and wide != complex128:
        ir.emit(ir.STORE, place := ScalarSlot(wide), 0, 0)
        with each(x.shape) as index:
            ir.emit(ir.ADD_TO, place, 0, cast(x.element(index), wide))
        return Scalar(cast(ir.load(place), dtype), dtype, True)
    out = _fill([x.shape[k] for k in kept], wide, 0)
    with each(x.shape) as index:
        out.store(out.position([index[k] for k in kept]), cast(x.element(index), wide), ir.ADD_TO)
    if not kept:
        return Scalar(cast(out.element([]), dtype), dtype, True)
    return out if dtype == wide else converted(out, dtype)


def extreme(name: str, x: Array, axes: Sequence[int]) -> Symbolic:
    """The maximum or minimum. Equal elements share its derivative, as in `ops.reductions`."""
    x, kept = stored(x), [k for k in range(x.ndim) if k not in axes]
    for axis in axes:
        ir.check(ir.apply("less", 0, x.shape[axis]), "it takes the extreme of no elements")
    if x.dtype.kind != "f":
        raise UnsupportedError("it takes the extreme of integers")
    best = _fill([x.shape[k] for k in kept], x.dtype, math.inf if name == "minimum" else -math.inf)
    with each(x.shape, is_vector=False) as index:
        position, value = best.position([index[k] for k in kept]), x.element(index)
        value = ir.apply(name, ir.load(best.pointer, position), ir.apply("stop_gradient", value))
        ir.emit(ir.STORE, best.pointer, position, value)

    def is_best(index: Index) -> Operand:
        return ir.apply("equal", x.element(index), best.element([index[k] for k in kept]))

    def zero(index: Index) -> Operand:
        value = x.element(index)
        change = ir.apply("subtract", value, ir.apply("stop_gradient", value))
        return ir.apply("where", is_best(index), change, 0.0)

    ties = total(Lazy(x.shape, bool_, is_best), axes, x.dtype)
    share = elementwise(np.divide, "divide", total(Lazy(x.shape, x.dtype, zero), axes), ties)
    return elementwise(np.add, "add", best, share)


def matmul(a: Symbolic, b: Symbolic) -> Symbolic:
    a, b = operand(a), operand(b)
    dtype = np.result_type(a.dtype, b.dtype)
    if not {a.ndim, b.ndim} <= {1, 2} or dtype not in (float64, np.float32, int64, complex128):
        raise UnsupportedError("it multiplies stacks of matrices, or small integers")
    ir.check(ir.apply("equal", a.shape[-1], b.shape[0]), "the shapes in a product differ")
    shape = (*a.shape, *b.shape[1:])
    if len(shape) == 3:
        work = ir.times(*(ir.convert(length, float64) for length in shape))
        ir.check(ir.apply("less_equal", work, MAX_PRODUCT), "it multiplies large matrices")
    # A new array goes onto the tape once, and not each time that the product reads an element.
    is_large = any(isinstance(length, Reg) for length in shape)
    a, b = (stored(x) if is_stretched(x, shape) else x for x in (a, b))
    a, b = (copy_of(x) if is_large and other.ndim == 2 else x for x, other in ((a, b), (b, a)))

    def element(index: Index) -> Operand:
        pair = a.element(index[: a.ndim]), b.element(index[a.ndim - 1 :])
        return compute("multiply", [cast(x, dtype) for x in pair], dtype)

    return total(Lazy(shape, dtype, element, [a, b]), [a.ndim - 1])
