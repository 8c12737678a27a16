"""Special functions with no portable kernel: SciPy or CuPy gives the values, and we the rules."""

import math
from collections.abc import Callable

from xpgrad.core.boxes import Value
from xpgrad.core.op import Op
from xpgrad.ops.elementary import cos, exp, log1p, maximum, sin, sqrt, square
from xpgrad.ops.pointwise import add, chain, divide, multiply, negative, subtract
from xpgrad.ops.special.base import (
    LOG1P_RATIO_SERIES,
    SIN_RATIO_SERIES,
    Special,
    no_derivative,
    over_argument,
)
from xpgrad.ops.special.normal import erf


def _fresnel_angle(x: Value) -> Value:
    return multiply(square(x), math.pi / 2)


def _elliptic_root(angle: Value, m: Value) -> Value:
    return sqrt(subtract(1, multiply(m, square(sin(angle)))))


def _owens_t_in_h(a: Value, b: Value) -> Value:
    density = divide(exp(multiply(square(a), -0.5)), -2 * math.sqrt(math.tau))
    return multiply(density, erf(multiply(multiply(a, b), math.sqrt(0.5))))


def _owens_t_in_a(a: Value, b: Value) -> Value:
    spread = add(square(b), 1)
    return divide(exp(multiply(multiply(square(a), spread), -0.5)), multiply(spread, math.tau))


def _hypergeometric(name: str, parameters: int, rule: Callable[..., Value]) -> Op:
    raising_rules = [no_derivative(name, "parameters")] * parameters
    return Special(name, *raising_rules, rule, holomorphic=name != "hyperu")


def _hankel(name: str) -> Op:
    def rule(a: Value, b: Value) -> Value:
        return multiply(subtract(op(subtract(a, 1), b), op(add(a, 1), b)), 0.5)

    op = Special(name, no_derivative(name, "order"), rule, holomorphic=True)
    return op


def _spherical(name: str, lower_sign: int, higher_sign: int) -> Op:
    def rule(a: Value, b: Value) -> Value:
        lower = multiply(op(maximum(subtract(a, 1), 0), b), multiply(a, lower_sign))
        higher = multiply(op(add(a, 1), b), multiply(add(a, 1), higher_sign))
        return divide(add(lower, higher), add(add(a, a), 1))

    op = Special(name, None, rule, holomorphic=True)
    return op


ai: Op = Special("airy", lambda a: ai_prime(a), output=0, holomorphic=True)
ai_prime: Op = Special("airy", lambda a: multiply(a, ai(a)), output=1, holomorphic=True)
bi: Op = Special("airy", lambda a: bi_prime(a), output=2, holomorphic=True)
bi_prime: Op = Special("airy", lambda a: multiply(a, bi(a)), output=3, holomorphic=True)
fresnel_sine = Special("fresnel", lambda a: sin(_fresnel_angle(a)), output=0, holomorphic=True)
fresnel_cosine = Special("fresnel", lambda a: cos(_fresnel_angle(a)), output=1, holomorphic=True)
sine_integral = Special(
    "sici", lambda a: over_argument(sin, a, 0.5, SIN_RATIO_SERIES), output=0, holomorphic=True
)
cosine_integral = Special("sici", lambda a: divide(cos(a), a), output=1, holomorphic=True)

spence = Special(
    "spence",
    lambda a: negative(over_argument(log1p, subtract(a, 1), 0.1, LOG1P_RATIO_SERIES)),
    holomorphic=True,
)
wrightomega = Special("wrightomega", lambda out: divide(out, add(out, 1)), holomorphic=True)
owens_t = Special("owens_t", _owens_t_in_h, _owens_t_in_a)
ellipkinc = Special(
    "ellipkinc", lambda a, b: divide(1, _elliptic_root(a, b)), no_derivative("ellipkinc", "m")
)
ellipeinc = Special("ellipeinc", lambda a, b: _elliptic_root(a, b), no_derivative("ellipeinc", "m"))

hyp0f1: Op = _hypergeometric("hyp0f1", 1, lambda a, b: divide(hyp0f1(add(a, 1), b), a))
hyp1f1: Op = _hypergeometric(
    "hyp1f1", 2, lambda a, b, c: chain(divide(a, b), hyp1f1(add(a, 1), add(b, 1), c))
)
hyperu: Op = _hypergeometric(
    "hyperu", 2, lambda a, b, c: chain(negative(a), hyperu(add(a, 1), add(b, 1), c))
)
hyp2f1: Op = _hypergeometric(
    "hyp2f1",
    3,
    lambda a, b, c, d: chain(divide(multiply(a, b), c), hyp2f1(add(a, 1), add(b, 1), add(c, 1), d)),
)

hankel1, hankel2 = _hankel("hankel1"), _hankel("hankel2")
spherical_jn, spherical_yn = _spherical("spherical_jn", 1, -1), _spherical("spherical_yn", 1, -1)
spherical_in, spherical_kn = _spherical("spherical_in", 1, 1), _spherical("spherical_kn", -1, -1)
