"""The error function, the normal distribution, and their inverses."""

import math

from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.dtypes import dtype_of
from xpgrad.core.op import Op
from xpgrad.ops import activations
from xpgrad.ops.elementary import absolute, exp, imag, square
from xpgrad.ops.pointwise import (
    add,
    divide,
    greater,
    greater_equal,
    logical_and,
    multiply,
    negative,
    subtract,
    where,
)
from xpgrad.ops.special.base import Special, polynomial

ROOT_PI, ROOT_2 = math.sqrt(math.pi), math.sqrt(2)
ERF_SERIES = [2 / ROOT_PI * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(14)]
# x^2 erfcx'(x), in powers of 1 / x^2
D_ERFCX_SERIES = [-math.prod(-j - 0.5 for j in range(1, k + 1)) / ROOT_PI for k in range(9)]


def _erf(xp: Namespace, x: Array) -> Array:
    far = xp.sign(x) * (1 - activations.erfc(xp.abs(x)))
    return xp.where(xp.abs(x) < 0.5, x * polynomial(x * x, ERF_SERIES), far)


def _erfcx(xp: Namespace, x: Array) -> Array:
    size = xp.abs(x)
    right = where(size > 1e150, 1 / ROOT_PI / size, activations.scaled_erfc(xp, size))
    return xp.where(x < 0, 2 * xp.exp(x * x) - right, right)


def _log_ndtr(xp: Namespace, x: Array) -> Array:
    left = xp.log(erfcx(-x / ROOT_2) / 2) - x * x / 2
    return xp.where(x < 0, left, xp.log1p(-ndtr(-x)))


def _ndtri_exp(xp: Namespace, y: Array) -> Array:
    """Newton's method in the lower tail, where it converges because log_ndtr is concave."""
    is_upper = y > -math.log(2)
    target = xp.where(is_upper, xp.log(-xp.expm1(y)), y)
    x = -ROOT_2 * xp.sqrt(-target)
    for _ in range(7):
        x = x - (log_ndtr(x) - target) / _d_log_ndtr(x)
    x = where(target == -math.inf, -math.inf, x)
    return xp.where(is_upper, -x, x)


def _erfcinv(xp: Namespace, y: Array) -> Array:
    far = -ndtri_exp(xp.log(y) - math.log(2)) / ROOT_2
    return xp.where(xp.abs(1 - y) < 0.5, _erfinv_near_zero(1 - y), far)


def _erfinv_near_zero(y: Array) -> Array:
    """Newton's method on the series of erf keeps the relative precision."""
    x = y * (ROOT_PI / 2)
    for _ in range(5):
        x = x - (x * polynomial(x * x, ERF_SERIES) - y) / _d_erf(x)
    return x


def _erfinv(xp: Namespace, y: Array) -> Array:
    far = -xp.sign(y) * ndtri_exp(xp.log((1 - xp.abs(y)) / 2)) / ROOT_2
    return xp.where(xp.abs(y) < 0.5, _erfinv_near_zero(y), far)


def _ndtri(xp: Namespace, p: Array) -> Array:
    return xp.sign(p - 0.5) * ROOT_2 * erfcinv(2 * xp.minimum(p, 1 - p))


def _d_erf(a: Value) -> Value:
    return multiply(exp(negative(square(a))), 2 / ROOT_PI)


def _d_erfinv(out: Value) -> Value:
    return multiply(exp(square(out)), ROOT_PI / 2)


def _d_erfcx(out: Value, a: Value) -> Value:
    """erfcx'(x) = 2 x erfcx(x) - 2 / sqrt(pi). For large x the terms cancel, so use a series."""
    direct = subtract(multiply(add(a, a), out), 2 / ROOT_PI)
    if dtype_of(a).kind == "c":
        far = logical_and(greater(absolute(a), 30), greater_equal(imag(multiply(a, 1j)), 0))
    else:
        far = greater(a, 20)
    small = divide(1, square(where(far, a, 20)))
    return where(far, multiply(small, polynomial(small, D_ERFCX_SERIES)), direct)


def _d_log_ndtr(a: Value) -> Value:
    return divide(ROOT_2 / ROOT_PI, erfcx(divide(a, -ROOT_2)))


erf: Op = Special("erf", _d_erf, kernel=_erf, holomorphic=True)
erfc: Op = Special(
    "erfc",
    lambda a: negative(_d_erf(a)),
    kernel=lambda xp, x: activations.erfc(x),
    holomorphic=True,
)
erfcx: Op = Special("erfcx", _d_erfcx, kernel=_erfcx, holomorphic=True)
erfinv: Op = Special("erfinv", _d_erfinv, kernel=_erfinv)
erfcinv: Op = Special("erfcinv", lambda out: negative(_d_erfinv(out)), kernel=_erfcinv)
ndtr: Op = Special(
    "ndtr",
    lambda a: divide(exp(multiply(square(a), -0.5)), ROOT_2 * ROOT_PI),
    kernel=lambda xp, x: activations.erfc(-x / ROOT_2) / 2,
    holomorphic=True,
)
log_ndtr: Op = Special("log_ndtr", _d_log_ndtr, kernel=_log_ndtr, holomorphic=True)
ndtri: Op = Special(
    "ndtri", lambda out: multiply(exp(multiply(square(out), 0.5)), ROOT_2 * ROOT_PI), kernel=_ndtri
)
ndtri_exp: Op = Special("ndtri_exp", lambda out: divide(1, _d_log_ndtr(out)), kernel=_ndtri_exp)
