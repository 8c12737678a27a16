"""The operators, built-in functions and NumPy functions that native loops know."""

import ast
import cmath
import functools
import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from xpgrad.compiler.loops import arithmetic, draws, fourier, indexing, ir, library
from xpgrad.compiler.loops.arithmetic import cast, converted, elementwise, operand
from xpgrad.compiler.loops.inputs import range_of
from xpgrad.compiler.loops.ir import Operand, UnsupportedError
from xpgrad.compiler.loops.lists import is_active
from xpgrad.compiler.loops.merging import widened
from xpgrad.compiler.loops.objects import Objects, counting, zipped
from xpgrad.compiler.loops.statements import LIBM
from xpgrad.compiler.loops.values import (
    Array,
    ArrayView,
    Index,
    Items,
    Lazy,
    Pair,
    Scalar,
    Stream,
    Symbolic,
    c_strides,
    integer,
    parts_of,
    stored,
    truth,
)
from xpgrad.core.dtypes import DType, bool_, complex128, float64, int64

_OPERATORS: dict[type, str] = {
    ast.Add: "add", ast.Sub: "subtract", ast.Mult: "multiply", ast.Div: "divide", ast.Pow: "pow",
    ast.FloorDiv: "floor_divide", ast.Mod: "remainder", ast.BitAnd: "bitwise_and",
    ast.BitOr: "bitwise_or", ast.BitXor: "bitwise_xor", ast.USub: "negative",
    ast.Invert: "bitwise_invert", ast.Eq: "equal", ast.NotEq: "not_equal", ast.Lt: "less",
    ast.LtE: "less_equal", ast.Gt: "greater", ast.GtE: "greater_equal",
}  # fmt: skip
_NUMBERS = float, int, bool, complex
_IN_MATH = [*LIBM.split(), "sqrt", "atan2", "hypot", "copysign", "pow"]
_UFUNCS = [
    *_OPERATORS.values(), *_IN_MATH, "abs", "square", "maximum", "minimum", "sign", "isnan",
    "isinf", "isfinite", "floor", "ceil", "trunc", "logical_and", "logical_or", "logical_not",
    "conjugate",
]  # fmt: skip
_METHODS = "sum mean var std prod max min any all argmax argmin cumsum "
_METHODS += "dot trace copy reshape ravel transpose clip"
# By the function, a method's name, or for SciPy, which may not be imported, the module and name.
# Each rule takes `Objects` before the call's own arguments.
RULES: dict[Any, Callable[..., Symbolic]] = fourier.RULES | draws.RULES
_NOT_ONLY_NUMPY = "append", "real", "imag", "reduce", *draws.RULES  # methods of other objects too


def _rule(*functions: Any) -> Callable[[Callable[..., Symbolic]], Callable[..., Symbolic]]:
    def register(rule: Callable[..., Symbolic]) -> Callable[..., Symbolic]:
        RULES.update(dict.fromkeys(functions, rule))
        return rule

    return register


def call(
    objects: Objects, function: Symbolic, args: list[Symbolic], kwargs: dict[str, Symbolic]
) -> Symbolic:
    name = function if isinstance(function, str) else getattr(function, "__name__", "an object")
    if function == "at" and isinstance(args[0], np.ufunc) and args[0] is np.add:
        function, args = np.add.at, args[1:]
    elif function is getattr(sys.modules.get("scipy.special"), name, ...):
        function = "scipy.special", name
    elif isinstance(function, str) and function in RULES and function not in _NOT_ONLY_NUMPY:
        is_numpy = isinstance(args[0], Array) or (isinstance(args[0], Scalar) and args[0].is_numpy)
        ir.check(is_numpy, f"it uses .{name} of something that is no array")
    if (rule := RULES.get(function)) is None:
        raise UnsupportedError(f"it calls {name}")
    if function not in (len, "append", zip, enumerate, reversed):
        args = list(map(objects.plain, args))
    try:
        inspect.signature(rule).bind(objects, *args, **kwargs)
    except TypeError:
        raise UnsupportedError(f"it calls {name} with unusual arguments") from None
    return rule(objects, *args, **kwargs)


def operate(operator: ast.AST, *args: Symbolic) -> Symbolic:
    if not any(isinstance(x, Array) for x in args) and not all(isinstance(x, Scalar) for x in args):
        raise UnsupportedError("it applies an operator to a list or an object")
    if isinstance(operator, ast.MatMult):
        return arithmetic.matmul(*args)
    if (name := _OPERATORS.get(type(operator))) is None:
        raise UnsupportedError(f"it uses the operator {type(operator).__name__}")
    return elementwise(getattr(np, name), name, *args, is_operator=True)


def in_place(operator: ast.AST, target: Symbolic, other: Symbolic) -> Symbolic:
    result = operate(operator, target, other)
    if not isinstance(target, ArrayView):
        return result
    fits = np.can_cast(result.dtype, target.dtype, "same_kind") and not isinstance(
        operator, ast.MatMult
    )
    ir.check(bool(fits), "a result does not fit in place")
    indexing.write(target, result)
    return target


def _is_varying(x: Symbolic) -> bool:
    is_constant = isinstance(x, Scalar) and not isinstance(x.value, ir.Reg)
    return isinstance(x, Scalar | Array) and x.dtype.kind == "f" and not is_constant


def compare(operator: ast.AST, a: Symbolic, b: Symbolic) -> Symbolic:
    is_negated = isinstance(operator, ast.IsNot | ast.NotEq | ast.NotIn)
    if isinstance(operator, ast.In | ast.NotIn) and isinstance(b, Items):
        tests = [truth(compare(ast.Eq(), a, item)) for item in b.items]
        is_found = functools.reduce(functools.partial(ir.apply, "logical_or"), tests, False)
        return Scalar.of(ir.apply("not_equal", is_found, is_negated))
    if isinstance(operator, ast.Is | ast.IsNot) and (a is None or b is None):
        return Scalar.of((a is b) != is_negated)
    is_constant = all(x is None or isinstance(x, str | np.dtype | type) for x in (a, b))
    if isinstance(operator, ast.Eq | ast.NotEq) and is_constant:
        return Scalar.of(bool(a == b) != is_negated)
    if isinstance(operator, ast.Eq | ast.NotEq) and a is not b and all(map(_is_varying, (a, b))):
        # This may be a cache that compares its input to the last one, which lifted code checks.
        differs = ir.apply("not_equal", *(cast(_scalar(x).value, float64) for x in (a, b)))
        is_traced = ir.apply("logical_or", *(is_active(_scalar(x).value) for x in (a, b)))
        is_safe = ir.apply("logical_or", differs, ir.apply("logical_not", is_traced))
        ir.check(is_safe, "a traced number equals another variable")
    if all(isinstance(x, Scalar) for x in (a, b)) and {a.dtype, b.dtype} == {int64, float64}:
        widened(a if a.dtype == int64 else b)  # Python compares an int with a float exactly
    return operate(operator, a, b)


# Numbers


def _scalar(x: Symbolic) -> Scalar:
    if isinstance(x, Scalar | Array) and not x.ndim:
        return x if isinstance(x, Scalar) else Scalar(stored(x).element([]), x.dtype, True)
    raise UnsupportedError("it takes an array or an object for a number")


def _as(dtype: DType, is_numpy: bool, _: Objects, x: Symbolic, /) -> Scalar:
    return Scalar(cast(_scalar(x).value, dtype), dtype, is_numpy)


def _math(name: str, _: Objects | None, *args: Symbolic) -> Scalar:
    ir.check(len(args) == getattr(np, name, np.rint).nin, f"it calls {name} with unusual arguments")
    return Scalar.of(
        arithmetic.compute(name, [cast(_scalar(x).value, float64) for x in args], float64)
    )


def _rounded(name: str, _: Objects, x: Symbolic, /) -> Scalar:
    value = _scalar(x).value
    value = ir.apply(name, value, dtype=x.dtype) if x.dtype.kind == "f" else value
    return Scalar.of(cast(value, int64))


@_rule(np.round, np.around, np.rint, "round")
def _round(_: Objects, x: Symbolic, /) -> Symbolic:
    x = operand(x)
    ir.check(ir.apply("logical_not", arithmetic.all_integers([x])), "it rounds integers")
    return elementwise(np.rint, "round", x)


def _ufunc(name: str, _: Objects, *args: Symbolic) -> Symbolic:
    ir.check(len(args) == getattr(np, name).nin, f"it calls {name} with an output")
    return elementwise(getattr(np, name), name, *args)


for _name in _UFUNCS:
    RULES[getattr(np, _name)] = functools.partial(_ufunc, _name)
for _name in (*_IN_MATH, "isnan", "isinf", "isfinite"):
    RULES[getattr(math, _name)] = functools.partial(_math, _name)
for _function in (math.floor, math.ceil, math.trunc, round):
    RULES[_function] = functools.partial(_rounded, _function.__name__)
for _kind in (*_NUMBERS, np.float64, np.float32, np.int64, np.int32):
    RULES[_kind] = functools.partial(_as, np.dtype(_kind), _kind.__module__ == "numpy")
RULES[math.fabs] = functools.partial(_math, "abs")
RULES[abs] = lambda _, x, /: elementwise(np.abs, "abs", _array_or_number(x), is_operator=True)
RULES[pow] = lambda _, base, exponent, /: operate(ast.Pow(), base, exponent)
RULES[np.where] = lambda _, condition, a, b, /: arithmetic.where(condition, a, b)
RULES[np.matmul] = lambda _, a, b, /: arithmetic.matmul(a, b)
RULES[np.dot] = RULES[np.matmul]
RULES["item"] = lambda _, x, /: _as(np.dtype(type(x.dtype.type().item())), False, _, x)


def _part(name: str, _: Objects, x: Symbolic, /) -> Symbolic:
    """`x.real` or `x.imag`, which is a view unless `x` is a temporary array."""
    if (x := operand(x)).dtype.kind != "c":
        ir.check(name == "real" and x.dtype != bool_, "it takes a part of a real number")
        return x
    if isinstance(x, Scalar):
        return Scalar(getattr(x.value, name), parts_of(x.dtype), x.is_numpy)
    if not isinstance(x, ArrayView):
        return arithmetic.mapped(lambda z: getattr(z, name), [x], parts_of(x.dtype))
    offset, *strides = (ir.times(n, 2) for n in (x.offset, *x.strides))
    offset = ir.add(offset, int(name == "imag"))
    return replace(_strided(x, x.shape, strides, x.is_c_order), offset=offset, is_complex=False)


def _cmath(name: str, _: Objects, z: Symbolic, /) -> Scalar:
    result = arithmetic.compute(name, [cast(_scalar(z).value, complex128)], complex128)
    return Scalar(result, complex128 if isinstance(result, Pair) else float64)


for _name in ("real", "imag"):
    RULES[_name] = RULES[getattr(np, _name)] = functools.partial(_part, _name)
for _name in ("exp", "log", "sqrt"):
    RULES[getattr(cmath, _name)] = functools.partial(_cmath, _name)
RULES["conj"] = RULES["conjugate"] = lambda _, x, /: (
    _ufunc("conjugate", _, x) if x.dtype.kind == "c" else x
)
RULES[cmath.phase] = functools.partial(_cmath, "angle")
RULES[np.iscomplexobj] = lambda _, x: Scalar.of(operand(x).dtype.kind == "c")


def _array_or_number(x: Symbolic) -> Symbolic:
    return x if isinstance(x, Array) else _scalar(x)


def _extreme(comparison: ast.AST, objects: Objects, *args: Symbolic) -> Symbolic:
    """Python's `min` and `max` keep the first of equal items."""
    items = objects.unpack(args[0]) if len(args) == 1 else list(map(stored, args))
    ir.check(len(items) > 0, "it takes the extreme of no items")

    def better(best: Symbolic, item: Symbolic) -> Symbolic:
        return objects.control.choose(
            truth(operate(comparison, item, best)), lambda: item, lambda: best
        )

    return functools.reduce(better, items)


RULES[min], RULES[max] = (functools.partial(_extreme, x) for x in (ast.Lt(), ast.Gt()))


@_rule(sum)
def _sum(objects: Objects, items: Symbolic, /) -> Symbolic:
    if isinstance(items, Array) and items.dtype.kind == "f" and items.ndim:
        ir.check(ir.apply("less", 0, items.shape[0]), "it sums an empty array")
        return arithmetic.total(items, [0])
    return functools.reduce(
        functools.partial(operate, ast.Add()), objects.unpack(items), Scalar.of(0)
    )


# Sequences


@_rule(range)
def _range(_: Objects, first: Symbolic, stop: Symbolic = ..., step: Symbolic = ..., /) -> Stream:
    start, end = (0, integer(first)) if stop is ... else (integer(first), integer(stop))
    return range_of(start, end, 1 if step is ... else integer(step))


@_rule(len)
def _len(objects: Objects, x: Symbolic, /) -> Scalar:
    ir.check(not getattr(x, "is_iterator", False), "it takes the length of an iterator")
    return Scalar.of(objects.stream(x).count)


@_rule(reversed)
def _reversed(objects: Objects, x: Symbolic, /) -> Stream:
    last, items = ir.add(_len(objects, x).value, -1), objects.stream(x)
    return Stream(items.count, lambda k: items.item(ir.apply("subtract", last, k)))


RULES[zip] = lambda objects, first, /, *rest: zipped(list(map(objects.stream, (first, *rest))))
RULES[enumerate] = lambda objects, items, /, start=...: zipped(
    [counting(0 if start is ... else integer(start)), objects.stream(items)]
)
RULES[tuple] = lambda objects, items, /: Items(objects.unpack(items))
RULES[list] = lambda objects, items, /: Items(objects.unpack(items), list)
RULES["append"] = lambda objects, owner, item, /: objects.append(owner, item)


# Making arrays


def _dtype(x: Symbolic, default: Any) -> Any:
    if x is None:
        return default
    if not isinstance(x, np.dtype) and x not in (*_NUMBERS, *(d.type for d in arithmetic.DTYPES)):
        raise UnsupportedError("it names an unusual dtype")
    return np.dtype(x)


def _integers(x: Symbolic) -> list[Operand]:
    return list(map(integer, x.items if isinstance(x, Items) else [x]))


@_rule(np.full)
def _full(_: Objects, shape: Symbolic, fill_value: Symbolic, dtype: Symbolic = None) -> Lazy:
    fill, lengths = stored(converted(_scalar(fill_value), _dtype(dtype, None))), _integers(shape)
    for length in lengths:
        ir.check(ir.apply("less_equal", 0, length), "a length is negative")
    value = fill.element([])
    return Lazy(lengths, fill.dtype, lambda _: value)


def _filled(fill: int, _: Objects, shape: Symbolic, dtype: Symbolic = None) -> Lazy:
    return _full(_, shape, Scalar.of(fill), _dtype(dtype, float64))


def _filled_like(fill: int, _: Objects, a: Symbolic, dtype: Symbolic = None) -> Lazy:
    like = stored(converted(a)) if isinstance(a := stored(operand(a)), Scalar) else a
    kind = _dtype(dtype, like.dtype)
    return Lazy(like.shape, kind, lambda _: cast(fill, kind), is_c_order=like.is_c_order)


for _name, _fill in {"zeros": 0, "empty": 0, "ones": 1}.items():
    RULES[getattr(np, _name)] = functools.partial(_filled, _fill)
    RULES[getattr(np, f"{_name}_like")] = functools.partial(_filled_like, _fill)


@_rule(np.eye, np.identity)
def _eye(_: Objects, n: Symbolic, /, *, dtype: Symbolic = None) -> Lazy:
    ir.check(ir.apply("less_equal", 0, length := integer(n)), "a length is negative")
    kind = _dtype(dtype, float64)
    return Lazy((length, length), kind, lambda index: cast(ir.apply("equal", *index), kind))


@_rule(np.arange)
def _arange(objects: Objects, *bounds: Symbolic) -> Lazy:
    numbers = call(objects, range, list(bounds), {})
    ir.check(all(x.dtype == int64 for x in bounds), "it counts in an unusual dtype")
    return Lazy([numbers.count], int64, lambda index: numbers.item(index[0]).value)


@_rule(np.array)
def _array(_: Objects, x: Symbolic, /, dtype: Symbolic = None) -> Symbolic:
    if isinstance(x, Items) and dtype is None:
        return operand(x)
    return converted(operand(x), _dtype(dtype, None))


@_rule("astype")
def _astype(_: Objects, x: Symbolic, /, dtype: Symbolic) -> Symbolic:
    kind = _dtype(dtype, float64)
    return _as(kind, True, _, x) if isinstance(x, Scalar) else converted(x, kind)


@_rule(np.asarray)
def _asarray(_: Objects, x: Symbolic, /, dtype: Symbolic = None) -> Symbolic:
    return x if isinstance(x, Array) and _dtype(dtype, x.dtype) == x.dtype else _array(_, x, dtype)


@_rule("copy")
def _copy(_: Objects, x: Symbolic, /) -> Symbolic:
    return x if isinstance(x, Scalar) else Lazy(x.shape, x.dtype, x.element, [x], is_aligned=True)


RULES[np.copy] = lambda _, a: converted(operand(a))
RULES["fill"] = lambda _, x, value, /: indexing.write(_view(x), _scalar(value))
RULES[np.stack] = lambda objects, arrays: arithmetic.stack(
    [operand(x) for x in objects.unpack(arrays)]
)
RULES[np.concatenate] = lambda objects, arrays, /: arithmetic.stack(
    [operand(x) for x in objects.unpack(arrays)], is_flat=True
)


@_rule(np.hstack)
def _hstack(objects: Objects, arrays: Symbolic, /) -> ArrayView:
    given = [operand(objects.plain(x)) for x in objects.unpack(arrays)]
    parts = [_view(x if x.ndim else Items([x])) for x in given]
    ir.check(all(x.ndim < 3 and x.is_c_order for x in parts), "it joins unusual arrays")
    joined = arithmetic.stack([_transpose(objects, x) for x in parts], is_flat=True)
    return stored(_copy(objects, _transpose(objects, joined)))


@_rule(np.add.at)
def _add_at(_: Objects, a: Symbolic, indices: Symbolic, b: Symbolic, /) -> None:
    ir.check(_view(a).dtype == float64, "it calls add.at on something other than float64")
    indexing.set_item(a, indices, b, adds=True)


# Shapes


def _view(x: Symbolic) -> ArrayView:
    if not isinstance(x := operand(x), Array):
        raise UnsupportedError("it takes a number for an array")
    return stored(x)


def _axes(x: Symbolic, axis: Symbolic) -> list[int]:
    axes = list(range(x.ndim)) if axis is None else _integers(axis)
    return [indexing.checked(ir.constant(k, "an axis"), x.ndim) for k in axes]


RULES["shape"] = RULES[np.shape] = lambda _, x: Items([*map(Scalar.of, stored(operand(x)).shape)])
RULES["ndim"] = RULES[np.ndim] = lambda _, x: Scalar.of(operand(x).ndim)
RULES["size"] = RULES[np.size] = lambda _, x: Scalar.of(ir.times(*operand(x).shape))
RULES["dtype"] = lambda _, x: stored(converted(x)).dtype if isinstance(x, Scalar) else x.dtype


@_rule(np.transpose, "T")
def _transpose(_: Objects, a: Symbolic, /) -> ArrayView:
    x = _view(a)
    return _strided(x, x.shape[::-1], x.strides[::-1], x.ndim < 2)


def _strided(x: ArrayView, shape: Index, strides: Index, is_c_order: bool) -> ArrayView:
    """Another view that starts where `x` does."""
    view = replace(x, shape=tuple(shape), strides=tuple(strides), is_c_order=is_c_order)
    return replace(view, is_contiguous=False, is_whole=False)


@_rule(np.diagonal, "diagonal")
def _diagonal(_: Objects, a: Symbolic, /) -> ArrayView:
    ir.check((x := _view(a)).ndim == 2, "it takes the diagonal of something that is no matrix")
    view = _strided(x, [ir.apply("minimum", *x.shape)], [ir.add(*x.strides)], True)
    return replace(view, is_writeable=False)


@_rule(np.fill_diagonal)
def _fill_diagonal(objects: Objects, a: Symbolic, val: Symbolic) -> None:
    diagonal = _diagonal(objects, x := _view(a))
    indexing.write(replace(diagonal, is_writeable=x.is_writeable), operand(val))


@_rule(np.flip)
def _flip(_: Objects, m: Symbolic, axis: Symbolic = None) -> ArrayView:
    axes = _axes(x := _view(m), axis)
    ir.check(0 < len(axes) == len({*axes}), "it flips no axis, or one twice")
    steps = [slice(None, None, Scalar.of(-1) if k in axes else None) for k in range(x.ndim)]
    return indexing.get_item(x, Items(steps))


@_rule(np.reshape)
def _reshape(_: Objects, a: Symbolic, shape: Symbolic, /) -> ArrayView:
    x, lengths = _view(a), _integers(shape)
    ir.check(x.is_contiguous and x.is_c_order, "it reshapes an array that may not be contiguous")
    size = ir.times(*x.shape)
    if lengths.count(-1) == 1:
        known = ir.times(*(n for n in lengths if n != -1))
        ir.check(ir.apply("less", 0, known), "a reshape is ambiguous")
        lengths[lengths.index(-1)] = ir.apply("floor_divide", size, known)
    for length in lengths:
        ir.check(ir.apply("less_equal", 0, length), "a length is negative")
    wanted = ir.times(*(ir.convert(n, float64) for n in lengths), 1.0)  # which cannot wrap around
    ir.check(ir.apply("equal", wanted, ir.convert(size, float64)), "a reshape changes the size")
    return replace(x, shape=tuple(lengths), strides=c_strides(lengths), is_whole=False)


RULES["reshape"] = lambda _, x, first, /, *rest: _reshape(
    _, x, Items([first, *rest]) if rest else first
)
RULES[np.ravel] = lambda _, a: _reshape(_, a, Scalar.of(-1))
RULES["flatten"] = lambda _, x, /: _copy(_, _reshape(_, _copy(_, x), Scalar.of(-1)))


@_rule(np.roll)
def _roll(_: Objects, a: Symbolic, shift: Symbolic, axis: Symbolic = None) -> Lazy:
    axes, shifts = _axes(x := _view(a), axis), _integers(shift)
    fits = len(axes) == len(shifts) == len({*axes}) and (axis is not None or x.ndim == 1)
    ir.check(fits, "it rolls a flattened array, or one axis twice")
    by_axis = {k: ir.apply("remainder", n, x.shape[k]) for k, n in zip(axes, shifts, strict=True)}

    def element(index: Index) -> Operand:
        moved = [ir.apply("subtract", i, by_axis.get(k, 0)) for k, i in enumerate(index)]
        return x.element(
            [indexing.from_end(i, x.shape[k]) if k in axes else i for k, i in enumerate(moved)]
        )

    return Lazy(x.shape, x.dtype, element, [x], is_c_order=x.is_c_order)


# Reductions


def _reduce(
    name: str, objects: Objects, a: Symbolic, axis: Symbolic = None, *, keepdims: Symbolic = None
) -> Symbolic:
    x = converted(a) if isinstance(a := operand(a), Scalar) else a
    axes = _axes(x, axis)
    ir.check(len(axes) == len({*axes}), "it reduces over one axis twice")
    if name in ("max", "min"):
        result = arithmetic.extreme(f"{name}imum", x, axes)
    elif name in ("any", "all"):
        count = arithmetic.total(converted(x, bool_), axes)
        limit = 0 if name == "any" else ir.add(ir.times(*(x.shape[k] for k in axes)), -1)
        result = operate(ast.Gt(), count, Scalar.of(limit))
    else:
        ir.check(x.dtype.kind != "u", "it sums unsigned integers")
        is_counted = name == "mean" and x.dtype.kind in "bi"
        result = arithmetic.total(x, axes, float64 if is_counted else None)
    if name == "mean":
        result = operate(ast.Div(), result, Scalar.of(ir.times(*(x.shape[k] for k in axes))))
    if result.ndim > 1 and not x.is_c_order:
        result = replace(stored(result), is_c_order=False)
    if keepdims is None or not ir.constant(truth(keepdims), "keepdims") or not x.ndim:
        return result
    shape = [Scalar.of(1 if k in axes else n) for k, n in enumerate(x.shape)]
    return _reshape(
        objects, converted(result) if isinstance(result, Scalar) else result, Items(shape)
    )


for _name in ("sum", "mean", "max", "min", "any", "all"):
    RULES[getattr(np, _name)] = functools.partial(_reduce, _name)
RULES[np.amax], RULES[np.amin] = RULES[np.max], RULES[np.min]


@_rule(np.einsum)
def _einsum(_: Objects, subscripts: str, /, *args: Symbolic) -> Symbolic:
    """A sum of products, over an index space with one axis for each letter."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    terms, arrays, letters = inputs.split(","), list(map(_view, args)), inputs.replace(",", "")
    fits = list(map(len, terms)) == [x.ndim for x in arrays] and arrow and letters.isalpha()
    fits = fits and len({*output} & {*letters}) == len(output) < len({*letters})
    ir.check(bool(fits) and all(x.dtype.kind in "fc" for x in arrays), "it takes an unusual einsum")
    lengths = dict(zip(letters, (n for x in arrays for n in x.shape), strict=True))
    order, factors = list(dict.fromkeys(output + letters)), []
    for term, x in zip(terms, arrays, strict=True):
        strides = dict.fromkeys(order, 0)
        for letter, length, stride in zip(term, x.shape, x.strides, strict=True):
            ir.check(ir.apply("equal", length, lengths[letter]), "the shapes in an einsum differ")
            strides[letter] = ir.add(strides[letter], stride)
        factors.append(replace(x, shape=(*map(lengths.get, order),), strides=(*strides.values(),)))
    product = functools.reduce(functools.partial(operate, ast.Mult()), factors)
    result = arithmetic.total(product, range(len(output), len(order)))
    return replace(stored(result), is_c_order=False) if result.ndim > 1 else result


def _inlined(name: str, objects: Objects, *args: Symbolic, **kwargs: Symbolic) -> Symbolic:
    ir.check(name != "norm" or len(args) == 1, "it takes an unusual norm")
    arrays = [operand(x) if isinstance(x, Items) else x for x in args]
    if name in library.EXPRESSIONS:
        function = objects.get_item(objects.written_in_python("EXPRESSIONS"), name)
        return objects.call(function, arrays, kwargs)
    result = objects.call(objects.written_in_python(name), arrays, kwargs)
    return replace(result, kind=type(np.linalg.slogdet([[1]]))) if name == "slogdet" else result


for _name in (*dict(inspect.getmembers(library, inspect.isfunction)), *library.EXPRESSIONS):
    if not _name.startswith("_"):
        _key = getattr(np, _name, None) or getattr(np.linalg, _name, ("scipy.special", _name))
        RULES[_key] = functools.partial(_inlined, _name)
RULES[np.radians], RULES[np.degrees] = RULES[np.deg2rad], RULES[np.rad2deg]
_REDUCTIONS = {np.add: np.sum, np.maximum: np.max, np.logaddexp: ("scipy.special", "logsumexp")}
RULES["reduce"] = lambda _, ufunc, a, /, axis=...: call(
    _, _REDUCTIONS.get(ufunc), [a, Scalar.of(0) if axis is ... else axis], {}
)
for _name in _METHODS.split():
    RULES.setdefault(_name, RULES[getattr(np, _name)])
