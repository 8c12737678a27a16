"""Translations of the pointwise ops. VarOrNumbers are cast as NumPy's promotion rules say."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.dtypes import DType, bool_, int32, int64, is_floating, uint64
from xpgrad.formats.onnx.builder import TRANSLATIONS, Builder, VarOrNumber, translates
from xpgrad.ops.activations import ERFC_SERIES, FLOAT32_TERMS

OPERATORS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg",
    "pow": "Pow", "maximum": "Max", "minimum": "Min", "equal": "Equal", "less": "Less",
    "less_equal": "LessOrEqual", "greater": "Greater", "greater_equal": "GreaterOrEqual",
    "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor",
    "bitwise_invert": "BitwiseNot",
    **{name: name.title() for name in (
        "abs", "sign", "sqrt", "reciprocal", "exp", "log", "sigmoid", "sin", "cos", "tan", "asin",
        "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    )},
}  # fmt: skip
ON_BOOLEANS = {
    "logical_and": "And", "logical_or": "Or", "logical_xor": "Xor", "logical_not": "Not",
    "bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor", "bitwise_invert": "Not",
}  # fmt: skip


def _promoted(formula: Callable[..., str], b: Builder, *args: Any) -> str:
    """Translate as `formula(b, dtype, *operands)`, where the operands have that dtype."""
    name, op = b.instr.name, b.instr.op
    dtype, *_, result = dtypes.loop_dtypes(op.promotes_like, args)  # type: ignore[union-attr]
    if name in ON_BOOLEANS and result == bool_:
        return b.node(ON_BOOLEANS[name], *(b.cast(x, bool_) for x in args))
    if dtype != bool_:
        return formula(b, dtype, *(b.cast(x, dtype) for x in args))
    out = formula(b, int32, *(b.cast(x, int32) for x in args))  # ONNX has no boolean arithmetic
    return b.converted(out, int32, result)


def _pointwise(name: str, formula: Callable[..., str]) -> None:
    TRANSLATIONS[name] = partial(_promoted, formula)


def _operator(operator: str, b: Builder, dtype: DType, *operands: str) -> str:
    return b.node(operator, *operands)


def _rounding(operator: str, b: Builder, dtype: DType, x: str) -> str:
    return b.node(operator, x) if is_floating(dtype) else x


def _never(b: Builder, x: str) -> str:
    return b.Expand(np.array(False), b.Shape(x))


def _isinf(b: Builder, dtype: DType, x: str) -> str:
    return b.IsInf(x) if is_floating(dtype) else _never(b, x)


def _isnan(b: Builder, dtype: DType, x: str) -> str:
    return b.IsNaN(x) if is_floating(dtype) else _never(b, x)


def _signbit(b: Builder, dtype: DType, x: str) -> str:
    """x < 0, or 1 / x < 0, which detects -0.0."""
    zero = b.cast(0, dtype)
    return b.Or(b.Less(x, zero), b.Less(b.Reciprocal(x), zero))


def _copysign(b: Builder, dtype: DType, x: str, y: str) -> str:
    return b.Mul(b.Abs(x), b.Where(_signbit(b, dtype, y), -1, 1))


def _log1p(b: Builder, dtype: DType, x: str) -> str:
    """With u = 1 + x as rounded, x log(u) / (u - 1) cancels the rounding (Kahan)."""
    u = b.Add(x, 1)
    exact = b.Where(b.IsInf(u), b.Log(u), b.Mul(b.Log(u), b.Div(x, b.Sub(u, 1))))
    return b.Where(b.Equal(u, 1), x, exact)


def _expm1(b: Builder, dtype: DType, x: str) -> str:
    """Near 0, where exp(x) - 1 loses digits, the same trick as in `_log1p`."""
    u = b.Exp(x)
    near = b.Where(b.Equal(u, 1), x, b.Mul(b.Sub(u, 1), b.Div(x, b.Log(u))))
    return b.Where(b.Less(b.Abs(x), 1), near, b.Sub(u, 1))


def _logaddexp(b: Builder, dtype: DType, x: str, y: str) -> str:
    gap = b.Where(b.Equal(x, y), 0, b.Abs(b.Sub(x, y)))  # equal infinities have no gap
    return b.Add(b.Max(x, y), _log1p(b, dtype, b.Exp(b.Neg(gap))))


def _hypot(b: Builder, dtype: DType, x: str, y: str) -> str:
    x, y = b.Abs(x), b.Abs(y)
    longer = b.Max(x, y)
    ratio = b.Where(b.Equal(x, y), 1, b.Div(b.Min(x, y), longer))
    length = b.Mul(longer, b.Sqrt(b.Add(b.Mul(ratio, ratio), 1)))
    return b.Where(b.Or(b.IsInf(x), b.IsInf(y)), math.inf, length)


def _atan2(b: Builder, dtype: DType, y: str, x: str) -> str:
    rise, run = b.Abs(y), b.Abs(x)
    angle = b.Atan(b.Where(b.Equal(rise, run), b.Sign(rise), b.Div(rise, run)))
    return _copysign(b, dtype, b.Where(_signbit(b, dtype, x), b.Sub(math.pi, angle), angle), y)


def _remainder(b: Builder, dtype: DType, x: str, y: str) -> str:
    """It has the sign of y. For floats, ONNX has only C's, which has the sign of x."""
    if not is_floating(dtype):
        return b.Mod(x, y)
    rest = b.Mod(x, y, fmod=1)
    return b.Where(b.Less(b.Mul(b.Sign(rest), y), 0), b.Add(rest, y), rest)


def _floor_divide(b: Builder, dtype: DType, x: str, y: str) -> str:
    if not is_floating(dtype):
        return b.Div(b.Sub(x, b.Mod(x, y)), y)
    rest = b.Mod(x, y, fmod=1)
    truncated = b.Round(b.Div(b.Sub(x, rest), y))
    floored = b.Where(b.Less(b.Mul(b.Sign(rest), y), 0), b.Sub(truncated, 1), truncated)
    return b.Where(b.Equal(y, 0), b.Div(x, y), floored)


def _trunc(b: Builder, dtype: DType, x: str) -> str:
    return b.Where(b.Less(x, 0), b.Ceil(x), b.Floor(x)) if is_floating(dtype) else x


def _shift(direction: str, b: Builder, dtype: DType, x: str, count: str) -> str:
    """ONNX shifts only unsigned integers. So a negative x is inverted around a right shift."""
    x, count = (b.converted(name, dtype, int64) for name in (x, count))
    zero, width = b.cast(0, int64), b.cast(8 * dtype.itemsize, int64)
    fill = zero
    if direction == "RIGHT" and dtype.kind == "i":
        fill = b.Where(b.Less(x, zero), b.cast(-1, int64), zero)
    fits = b.And(b.GreaterOrEqual(count, zero), b.Less(count, width))  # else no bit of x is left
    operands = b.BitwiseXor(x, fill), b.Where(fits, count, zero)
    bits = b.BitShift(*(b.converted(y, int64, uint64) for y in operands), direction=direction)
    kept = b.Where(fits, b.converted(bits, uint64, int64), zero)
    return b.converted(b.BitwiseXor(kept, fill), int64, dtype)


def _chain(b: Builder, dtype: DType, x: str, y: str) -> str:
    return b.Where(b.Or(b.Equal(x, 0), b.Equal(y, 0)), 0, b.Mul(x, y))


def _erfc(b: Builder, dtype: DType, x: str) -> str:
    """The series of `ops.activations`, as 1 - Erf would lose the tail."""
    series = ERFC_SERIES if dtype.itemsize > 4 else ERFC_SERIES[:FLOAT32_TERMS]
    size = b.Min(b.Abs(x), 30)
    t = b.Div(b.Sub(size, 3), b.Add(size, 3))
    ahead = further = b.input(0)
    for coefficient in series[:0:-1]:
        ahead, further = b.Add(b.Sub(b.Mul(b.Add(t, t), ahead), further), coefficient), ahead
    scaled = b.Add(b.Sub(b.Mul(t, ahead), further), series[0])
    tail = b.Div(b.Mul(scaled, b.Exp(b.Neg(b.Mul(size, size)))), b.Add(b.Add(size, size), 1))
    return b.Where(b.Less(x, 0), b.Sub(2, tail), tail)


def _erf(b: Builder, dtype: DType, x: str) -> str:
    """ONNX Runtime has no Erf in float64."""
    return b.Erf(x) if dtype.itemsize <= 4 else b.Sub(1, _erfc(b, dtype, x))


def _binary_surprise(b: Builder, dtype: DType, p: str, y: str) -> str:
    yes, no = b.Max(b.Log(p), -100), b.Max(_log1p(b, dtype, b.Neg(p)), -100)
    return b.Sub(b.Mul(b.Sub(y, 1), no), b.Mul(y, yes))


for _name, _onnx in (ON_BOOLEANS | OPERATORS).items():
    _pointwise(_name, partial(_operator, _onnx))
for _formula in (
    _isinf, _isnan, _signbit, _copysign, _log1p, _expm1, _logaddexp, _hypot, _atan2, _remainder,
    _floor_divide, _trunc, _chain, _erfc, _binary_surprise,
):  # fmt: skip
    _pointwise(_formula.__name__[1:], _formula)
_pointwise("bitwise_left_shift", partial(_shift, "LEFT"))
_pointwise("bitwise_right_shift", partial(_shift, "RIGHT"))
_pointwise("floor", partial(_rounding, "Floor"))
_pointwise("ceil", partial(_rounding, "Ceil"))
_pointwise("not_equal", lambda b, dtype, x, y: b.Not(b.Equal(x, y)))
_pointwise("isfinite", lambda b, dtype, x: b.Not(b.Or(_isinf(b, dtype, x), _isnan(b, dtype, x))))
_pointwise("square", lambda b, dtype, x: b.Mul(x, x))
_pointwise("log2", lambda b, dtype, x: b.Div(b.Log(x), math.log(2)))
_pointwise("log10", lambda b, dtype, x: b.Div(b.Log(x), math.log(10)))
_pointwise("relu", lambda b, dtype, x: b.Relu(x) if is_floating(dtype) else b.Max(x, 0))


@translates("special.erf", "special.erfc", "special.ndtr", "special.expit")
def _special(b: Builder, x: VarOrNumber) -> str:
    name, dtype = b.instr.name.removeprefix("special."), b.out.dtype
    x = b.cast(x, dtype)
    if name == "ndtr":
        return b.Mul(_erfc(b, dtype, b.Mul(x, -math.sqrt(0.5))), 0.5)
    return b.Sigmoid(x) if name == "expit" else {"erf": _erf, "erfc": _erfc}[name](b, dtype, x)


@translates("round")
def _round(b: Builder, x: VarOrNumber) -> str:
    return _rounding("Round", b, x.dtype, b.input(x))


@translates("where")
def _where(b: Builder, condition: VarOrNumber, x: VarOrNumber, y: VarOrNumber) -> str:
    # ONNX Runtime selects among neither booleans nor short integers.
    dtype = b.out.dtype if is_floating(b.out.dtype) else dtypes.int64
    chosen = b.Where(b.cast(condition, bool_), b.cast(x, dtype), b.cast(y, dtype))
    return b.converted(chosen, dtype, b.out.dtype)


@translates("check_range")
def _check_range(
    b: Builder, x: VarOrNumber, *, size: int, what: str, ignored: int | None = None
) -> str:
    """A negative index would count from the end. Make it too large, so that the runtime raises."""
    is_bad = b.Less(x, 0) if ignored is None else b.And(b.Less(x, 0), b.Not(b.Equal(x, ignored)))
    return b.Where(is_bad, size, x)


@translates("convert")
def _convert(b: Builder, x: VarOrNumber, *, dtype: DType) -> str:
    return b.cast(x, dtype)


@translates("stop_gradient", "scale_gradient", "under_norm")  # these only affect derivatives
@translates("duplicate", "transfer", "conj")
def _unchanged(b: Builder, x: VarOrNumber, *others: VarOrNumber, **settings: Any) -> str:
    return b.input(x)
