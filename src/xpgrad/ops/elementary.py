"""The elementary functions and their derivatives. `ops.pointwise` says how to read a rule."""

import math

from xpgrad.core.boxes import Array, Namespace, Value, is_number
from xpgrad.core.dtypes import dtype_of, promote
from xpgrad.core.op import Op
from xpgrad.ops.composite import Composite
from xpgrad.ops.pointwise import (
    Pointwise,
    Unpromoted,
    add,
    cast,
    chain,
    divide,
    equal,
    less,
    multiply,
    negative,
    sign,
    signbit,
    subtract,
    where,
)


def _or_one(x: Value) -> Value:
    return where(equal(x, 0), 1, x)


def _one_minus_square(x: Value) -> Value:
    """1 - x^2, factored to stay accurate near 1 and -1."""
    return multiply(subtract(1, x), add(1, x))


def _pow_by_base(a: Value, b: Value) -> Value:
    if is_number(b) and b == 2:
        return multiply(a, 2)
    if not is_number(b):
        b = cast(b, promote(a, b))
    return chain(b, power(a, subtract(b, 1)))  # 0 where b = 0, even at a = 0


def _pow_by_exponent(out: Value, a: Value) -> Value:
    if not is_number(a):
        a = cast(a, dtype_of(out))
    elif dtype_of(out).kind == "c":
        a = complex(a)
    return chain(out, log(_or_one(a)))


def _abs_derivative(a: Value) -> Value:
    return divide(conj(a), _or_one(absolute(a))) if dtype_of(a).kind == "c" else sign(a)


def _over_square_norm(top: Value, a: Value, b: Value) -> Value:
    norm = _or_one(hypot(a, b))
    return divide(divide(top, norm), norm)


def _maximum_rule(g: Value, a: Value, b: Value) -> Value:
    """The gradient of maximum(a, b) for a: `g` where a > b, g / 2 in a tie, and 0 where a < b."""
    return where(less(a, b), 0, where(equal(a, b), multiply(g, 0.5), g))


def _softmax_weight(a: Value, b: Value) -> Value:
    """exp(a) / (exp(a) + exp(b)), which is a half when both are the same infinity."""
    return sigmoid(where(equal(a, b), _zero_difference(a, b), subtract(a, b)))


def _zero_difference(a: Value, b: Value) -> Value:
    return where(less(absolute(a), math.inf), subtract(a, b), 0)


def _sigmoid(xp: Namespace, x: Array) -> Array:
    small = xp.exp(-xp.abs(x))
    return xp.where(x < 0, small, xp.ones_like(x)) / (1 + small)


@Composite
def tanh_backward(g: Value, out: Value) -> Value:
    return chain(g, _one_minus_square(out))


power: Op = Pointwise("pow", _pow_by_base, _pow_by_exponent)
square: Op = Pointwise("square", lambda a: multiply(a, 2))
sqrt: Op = Pointwise("sqrt", lambda out: divide(0.5, out))
reciprocal: Op = Pointwise("reciprocal", lambda out: negative(square(out)))
absolute: Op = Pointwise("abs", _abs_derivative)
copysign: Op = Pointwise(
    "copysign", lambda a, b: where(signbit(b), negative(sign(a)), sign(a)), None
)
hypot: Op = Pointwise(
    "hypot", lambda out, a: divide(a, _or_one(out)), lambda out, b: divide(b, _or_one(out))
)
maximum: Op = Pointwise("maximum", _maximum_rule, lambda g, a, b: _maximum_rule(g, b, a))
minimum: Op = Pointwise("minimum", lambda g, a, b: _maximum_rule(g, b, a), _maximum_rule)

exp: Op = Pointwise("exp", lambda out: out)
expm1: Op = Pointwise("expm1", lambda a: exp(a))
log: Op = Pointwise("log", lambda a: reciprocal(a))
log1p: Op = Pointwise("log1p", lambda a: reciprocal(add(a, 1)))
log2: Op = Pointwise("log2", lambda a: divide(1 / math.log(2), a))
log10: Op = Pointwise("log10", lambda a: divide(1 / math.log(10), a))
logaddexp: Op = Pointwise("logaddexp", _softmax_weight, lambda a, b: _softmax_weight(b, a))
sigmoid: Op = Pointwise(
    "sigmoid", lambda out: multiply(out, subtract(1, out)), kernel=_sigmoid, promotes_like="exp"
)

sin: Op = Pointwise("sin", lambda a: cos(a))
cos: Op = Pointwise("cos", lambda a: negative(sin(a)))
tan: Op = Pointwise("tan", lambda out: add(1, square(out)))
asin: Op = Pointwise("asin", lambda a: divide(1, sqrt(_one_minus_square(a))))
acos: Op = Pointwise("acos", lambda a: divide(-1, sqrt(_one_minus_square(a))))
atan: Op = Pointwise("atan", lambda a: reciprocal(add(1, square(a))))
atan2: Op = Pointwise(
    "atan2",
    lambda a, b: _over_square_norm(b, a, b),
    lambda a, b: negative(_over_square_norm(a, a, b)),
)

sinh: Op = Pointwise("sinh", lambda a: cosh(a))
cosh: Op = Pointwise("cosh", lambda a: sinh(a))
tanh: Op = Pointwise("tanh", lambda g, out: tanh_backward(g, out))
asinh: Op = Pointwise("asinh", lambda out: reciprocal(cosh(out)))
acosh: Op = Pointwise("acosh", lambda out: reciprocal(sinh(out)))
atanh: Op = Pointwise("atanh", lambda a: reciprocal(_one_minus_square(a)))


conj: Op = Unpromoted("conj", lambda g: conj(g), kernel=lambda xp, x: xp.conj(x))
imag: Op = Unpromoted("imag", -1j, kernel=lambda xp, x: xp.imag(x))


def conjugate(x: Value) -> Value:
    """The complex conjugate. A real value is returned as it is."""
    return conj(x) if dtype_of(x).kind == "c" else x
