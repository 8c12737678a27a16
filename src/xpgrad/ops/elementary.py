"""The elementary functions and their derivatives. `ops.pointwise` says how to read a rule."""

import math
from typing import Any

from xpgrad.core.boxes import Array, Namespace, Value, is_number
from xpgrad.core.dtypes import dtype_of, float64, promote
from xpgrad.core.op import Op, Parents
from xpgrad.ops.composite import Composite, Needs
from xpgrad.ops.pointwise import (
    Pointwise,
    Singular,
    Unpromoted,
    add,
    cast,
    chain,
    divide,
    equal,
    less,
    logical_and,
    multiply,
    negative,
    not_equal,
    sign,
    signbit,
    subtract,
    where,
)


def or_one(x: Value) -> Value:
    """`x` with its zeros replaced by 1, to be safe as a divisor."""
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
    return chain(out, log(or_one(a)))


def _abs_derivative(a: Value) -> Value:
    return divide(conj(a), or_one(absolute(a))) if dtype_of(a).kind == "c" else sign(a)


def _over_square_norm(top: Value, a: Value, b: Value) -> Value:
    norm = or_one(hypot(a, b))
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


@tanh_backward.defvjp
def _tanh_backward_vjp(h: Value, g: Value, out: Value, *, needs: Needs) -> list[Value]:
    return [
        tanh_backward(h, out) if needs[0] else None,
        tanh_double_backward(h, g, out) if needs[1] else None,
    ]


@Composite
def tanh_double_backward(h: Value, g: Value, out: Value) -> Value:
    """h times the derivative of g (1 - out^2) by `out`, which is -2 h g out."""
    return chain(chain(h, g), multiply(out, -2))


@tanh_double_backward.defvjp
def _tanh_double_backward_vjp(k: Value, *factors: Value, needs: Needs) -> list[Value]:
    """The op is a product, so each factor's cotangent is k times the other two."""
    others = [factors[:i] + factors[i + 1 :] for i in range(3)]
    return [tanh_double_backward(k, *others[i]) if needs[i] else None for i in range(3)]


class Power(Singular):
    def may_be_singular(self, values: list[Value], traced: Parents) -> bool:
        b = values[1]
        is_smooth = type(b) in (int, float) and (b >= 1 or b == 0)
        return not is_smooth and super().may_be_singular(values, traced)

    def is_singular(self, values: list[Value]) -> Value:
        b = values[1].real if is_number(values[1]) else cast(values[1], float64)
        return logical_and(equal(values[0], 0), logical_and(less(b, 1), not_equal(b, 0)))


def _pow_limit(b: Value) -> Value:
    """Of the powers with an infinite derivative at 0, only a square root has a limit."""
    return where(equal(b, 0.5), 0.5, math.nan)


AT_ZERO, AT_ONES = {"a": (0.0,)}, {"a": (-1.0, 1.0)}
power: Op = Power("pow", _pow_by_base, _pow_by_exponent, at=AT_ZERO, limits=[_pow_limit])
square: Op = Pointwise("square", lambda a: multiply(a, 2))
sqrt: Op = Singular("sqrt", lambda out: divide(0.5, out), at={"out": (0.0,)}, limits=[0.5])
reciprocal: Op = Singular("reciprocal", lambda out: negative(square(out)), at=AT_ZERO)
absolute: Op = Singular(
    "abs", _abs_derivative, at=AT_ZERO, limits=[lambda a: conjugate(a)], is_kink=True
)
copysign: Op = Singular(
    "copysign",
    lambda a, b: where(signbit(b), negative(sign(a)), sign(a)),
    None,
    at=AT_ZERO,
    limits=[lambda a: a],
    is_kink=True,
)
AT_ORIGIN: dict[str, Any] = {"at": {"a": (0,), "b": (0,)}, "is_kink": True}
hypot: Op = Singular(
    "hypot",
    lambda out, a: divide(a, or_one(out)),
    lambda out, b: divide(b, or_one(out)),
    limits=[lambda a: a, lambda b: b],
    **AT_ORIGIN,
)
maximum: Op = Pointwise("maximum", _maximum_rule, lambda g, a, b: _maximum_rule(g, b, a))
minimum: Op = Pointwise("minimum", lambda g, a, b: _maximum_rule(g, b, a), _maximum_rule)

exp: Op = Pointwise("exp", lambda out: out)
expm1: Op = Pointwise("expm1", lambda a: exp(a))
log: Op = Singular("log", lambda a: reciprocal(a), at=AT_ZERO)
log1p: Op = Singular("log1p", lambda a: reciprocal(add(a, 1)), at={"a": (-1,)})
log2: Op = Singular("log2", lambda a: divide(1 / math.log(2), a), at=AT_ZERO)
log10: Op = Singular("log10", lambda a: divide(1 / math.log(10), a), at=AT_ZERO)
logaddexp: Op = Pointwise("logaddexp", _softmax_weight, lambda a, b: _softmax_weight(b, a))
sigmoid: Op = Pointwise(
    "sigmoid", lambda out: multiply(out, subtract(1, out)), kernel=_sigmoid, promotes_like="exp"
)

sin: Op = Pointwise("sin", lambda a: cos(a))
cos: Op = Pointwise("cos", lambda a: negative(sin(a)))
tan: Op = Pointwise("tan", lambda out: add(1, square(out)))
asin: Op = Singular(
    "asin",
    lambda a: divide(1, sqrt(_one_minus_square(a))),
    at=AT_ONES,
    limits=[lambda a: negative(a)],
)
acos: Op = Singular(
    "acos",
    lambda a: divide(-1, sqrt(_one_minus_square(a))),
    at=AT_ONES,
    limits=[lambda a: negative(a)],
)
atan: Op = Pointwise("atan", lambda a: reciprocal(add(1, square(a))))
atan2: Op = Singular(
    "atan2",
    lambda a, b: _over_square_norm(b, a, b),
    lambda a, b: negative(_over_square_norm(a, a, b)),
    **AT_ORIGIN,
)

sinh: Op = Pointwise("sinh", lambda a: cosh(a))
cosh: Op = Pointwise("cosh", lambda a: sinh(a))
tanh: Op = Pointwise("tanh", lambda g, out: tanh_backward(g, out))
asinh: Op = Pointwise("asinh", lambda out: reciprocal(cosh(out)))
acosh: Op = Singular("acosh", lambda out: reciprocal(sinh(out)), at=AT_ONES, limits=[lambda a: a])
atanh: Op = Singular("atanh", lambda a: reciprocal(_one_minus_square(a)), at=AT_ONES)


conj: Op = Unpromoted("conj", lambda g: conj(g), kernel=lambda xp, x: xp.conj(x))
imag: Op = Unpromoted("imag", -1j, kernel=lambda xp, x: xp.imag(x))

# The ops whose zero derivative means that they discard an element, as relu does a negative one.
SELECTING = {"where", "maximum", "minimum", "relu", "remainder", "scale_gradient"}


def conjugate(x: Value) -> Value:
    """The complex conjugate. A real value is returned as it is."""
    return conj(x) if dtype_of(x).kind == "c" else x
