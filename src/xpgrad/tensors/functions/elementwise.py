"""The standard's elementwise functions."""

import builtins
import math
import operator
from collections.abc import Callable
from typing import Any, overload

from xpgrad.core.boxes import ArrayLike, Value, is_number
from xpgrad.core.dtypes import dtype_of, holds, is_inexact, promote
from xpgrad.core.op import Op
from xpgrad.ops import elementary, pointwise
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import identity
from xpgrad.tensors.memory_order import like_ufunc
from xpgrad.tensors.tensor import Tensor, apply, as_tensor, values_of, wrap
from xpgrad.tensors.views import Layout, ReadOnlyStep

__all__ = [
    "abs", "acos", "acosh", "add", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "ceil", "clip", "conj", "copysign", "cos", "cosh", "divide", "equal", "exp", "expm1", "floor",
    "floor_divide", "greater", "greater_equal", "hypot", "imag", "isfinite", "isinf", "isnan",
    "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative",
    "nextafter", "not_equal", "positive", "pow", "real", "reciprocal", "remainder", "round",
    "rsqrt", "sign", "signbit", "sin", "sinh", "sqrt", "square", "subtract", "tan", "tanh", "trunc",
    "where",
]  # fmt: skip


def _unary(op: Op) -> Callable[[Any], Tensor]:
    def function(x: ArrayLike, /) -> Tensor:
        if isinstance(x, Tensor) and x._strides is None:
            return wrap(op(x._share()))
        return like_ufunc(wrap(op(*values_of(x))), x)

    return _named(function, op)


def _binary(op: Op) -> Callable[[Any, Any], Tensor]:
    def function(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
        return like_ufunc(wrap(op(*values_of(x1, x2))), x1, x2)

    return _named(function, op)


def _named(function: Any, op: Op) -> Any:
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = f"Apply `{op.name}` to each element, with NumPy's meaning and promotion."
    return function


abs = _unary(elementary.absolute)
acos = _unary(elementary.acos)
acosh = _unary(elementary.acosh)
asin = _unary(elementary.asin)
asinh = _unary(elementary.asinh)
atan = _unary(elementary.atan)
atanh = _unary(elementary.atanh)
cos = _unary(elementary.cos)
cosh = _unary(elementary.cosh)
exp = _unary(elementary.exp)
log = _unary(elementary.log)
log10 = _unary(elementary.log10)
log1p = _unary(elementary.log1p)
log2 = _unary(elementary.log2)
reciprocal = _unary(elementary.reciprocal)
sin = _unary(elementary.sin)
sinh = _unary(elementary.sinh)
sqrt = _unary(elementary.sqrt)
square = _unary(elementary.square)
tan = _unary(elementary.tan)
tanh = _unary(elementary.tanh)

bitwise_invert = _unary(pointwise.bitwise_invert)
ceil = _unary(pointwise.ceil)
floor = _unary(pointwise.floor)
isfinite = _unary(pointwise.isfinite)
isinf = _unary(pointwise.isinf)
isnan = _unary(pointwise.isnan)
logical_not = _unary(pointwise.logical_not)
negative = _unary(pointwise.negative)
signbit = _unary(pointwise.signbit)
trunc = _unary(pointwise.trunc)

atan2 = _binary(elementary.atan2)
copysign = _binary(elementary.copysign)
hypot = _binary(elementary.hypot)
logaddexp = _binary(elementary.logaddexp)
maximum = _binary(elementary.maximum)
minimum = _binary(elementary.minimum)
pow = _binary(elementary.power)

add = _binary(pointwise.add)
bitwise_and = _binary(pointwise.bitwise_and)
bitwise_left_shift = _binary(pointwise.bitwise_left_shift)
bitwise_or = _binary(pointwise.bitwise_or)
bitwise_right_shift = _binary(pointwise.bitwise_right_shift)
bitwise_xor = _binary(pointwise.bitwise_xor)
divide = _binary(pointwise.divide)
equal = _binary(pointwise.equal)
floor_divide = _binary(pointwise.floor_divide)
greater = _binary(pointwise.greater)
greater_equal = _binary(pointwise.greater_equal)
less = _binary(pointwise.less)
less_equal = _binary(pointwise.less_equal)
logical_and = _binary(pointwise.logical_and)
logical_or = _binary(pointwise.logical_or)
logical_xor = _binary(pointwise.logical_xor)
multiply = _binary(pointwise.multiply)
nextafter = _binary(pointwise.nextafter)
not_equal = _binary(pointwise.not_equal)
remainder = _binary(pointwise.remainder)
subtract = _binary(pointwise.subtract)


def round(x: ArrayLike, /, decimals: int = 0) -> Tensor:
    """Round to this many decimal places. Halves go to the even neighbour."""
    x, decimals = as_tensor(x), operator.index(decimals)
    if decimals == 0 or (decimals > 0 and not is_inexact(x.dtype)):
        return apply(pointwise.round_half_even, x)
    scale = 10.0 ** builtins.abs(decimals)
    return round(x * scale) / scale if decimals > 0 else (round(x / scale) * scale).astype(x.dtype)


def expm1(x: ArrayLike, /) -> Tensor:
    """exp(x) - 1, which stays accurate near zero."""
    value = x._share() if isinstance(x, Tensor) else values_of(x)[0]
    if dtype_of(value).kind != "c":
        return like_ufunc(wrap(elementary.expm1(value)), x)
    z = wrap(value)  # NumPy's kernel gives NaN at infinities where exp has a limit
    finite = isfinite(z)
    return where(finite, apply(elementary.expm1, where(finite, z, 0)), exp(where(finite, 0, z)) - 1)


def positive(x: ArrayLike, /) -> Tensor:
    """A new tensor with the same value."""
    return +as_tensor(x)


def sign(x: ArrayLike, /) -> Tensor:
    """-1, 0 or 1, and x / |x| for a complex number."""
    x = as_tensor(x)
    if x.dtype.kind == "c":
        return where(x == 0, 0, x / where(x == 0, 1, abs(x)))
    return apply(pointwise.sign, x)


def conj(x: ArrayLike, /) -> Tensor:
    """The complex conjugate."""
    x = as_tensor(x)
    return apply(elementary.conj, x) if x.dtype.kind == "c" else +x


def real(x: ArrayLike, /) -> Tensor:
    """The real part: a view if `x` is complex, and otherwise `x`."""
    x = as_tensor(x)
    if x.dtype.kind == "c":
        return x._make_view(ReadOnlyStep("real", _real_part, _put_real, _interleaved))
    return x


def _interleaved(layout: Layout) -> Layout:
    return [(length, 2 * stride) for length, stride in layout]


def _real_part(x: Value) -> Value:
    return pointwise.cast(x, dtype_of(x).type(0).real.dtype)


def imag(x: ArrayLike, /) -> Tensor:
    """The imaginary part, as a view. That of a real tensor is read-only."""
    x = as_tensor(x)
    if x.dtype.kind == "c":
        return x._make_view(ReadOnlyStep("imag", elementary.imag, _put_imag, _interleaved))
    return x._make_view(ReadOnlyStep("imag", lambda value: full_like(value, 0)))


def _put_real(whole: Value, part: Value) -> Value:
    return from_parts(wrap(part), wrap(whole).imag)._share()


def _put_imag(whole: Value, part: Value) -> Value:
    return from_parts(wrap(whole).real, wrap(part))._share()


def from_parts(real: Tensor, imag: Tensor) -> Tensor:
    """real + imag * 1j, without the NaN that multiplying an infinite `imag` would give."""
    turned = where(isfinite(imag), imag, 0) * 1j
    for infinity in (math.inf, -math.inf):
        turned = where(imag == infinity, complex(0, infinity), turned)
    return real + where(isnan(imag), complex(0, math.nan), turned)


@overload
def where(condition: ArrayLike, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: ArrayLike, x1: ArrayLike, x2: ArrayLike, /) -> Tensor: ...
def where(condition: ArrayLike, x1: ArrayLike = None, x2: ArrayLike = None, /) -> Any:
    """`x1` where the condition is true, else `x2`. The other branch adds nothing to a gradient.

    With the condition alone, this is `nonzero`, as in NumPy.
    """
    if x1 is None and x2 is None:
        from xpgrad.tensors.functions.selection import nonzero

        return nonzero(condition)
    return apply(pointwise.where, condition, x1, x2)


def clip(x: ArrayLike, /, min: ArrayLike = None, max: ArrayLike = None) -> Tensor:
    """Limit `x` to [min, max]. On a bound, the gradient goes to `x`."""
    x = as_tensor(x)
    if x.dtype.kind in "iu":  # a bound that the dtype cannot reach limits nothing
        min = None if type(min) is int and min < 0 and not holds(x.dtype, min) else min
        max = None if type(max) is int and max > 0 and not holds(x.dtype, max) else max
    limits = [(min, pointwise.less), (max, pointwise.greater)]
    limits = [(bound, beyond) for bound, beyond in limits if bound is not None]
    value, *bounds = values_of(x, *(bound for bound, _ in limits))
    value = identity(pointwise.cast(value, promote(value, *bounds)))
    for bound, (_, beyond) in zip(bounds, limits, strict=True):
        replaced = beyond(value, bound)
        if not is_number(bound) or bound != bound:
            replaced = pointwise.logical_or(replaced, pointwise.isnan(bound))
        value = pointwise.where(replaced, bound, value)
    return like_ufunc(wrap(value), x, min, max)


def rsqrt(x: ArrayLike, /) -> Tensor:
    """1 / sqrt(x)."""
    return reciprocal(sqrt(x))
