"""The gamma function, its derivatives, and its ratios."""

import math

from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.dtypes import promote
from xpgrad.core.op import Op
from xpgrad.ops.elementary import cos, imag, log1p, minimum, power, sin, square
from xpgrad.ops.pointwise import (
    add,
    divide,
    equal,
    greater,
    less,
    multiply,
    negative,
    subtract,
    where,
)
from xpgrad.ops.special.base import Special, by_cases, no_derivative, polynomial, wide

SHIFT = 10  # for x >= SHIFT, the asymptotic series below reach float64 precision
BERNOULLI = (  # B_2, B_4, ...
    1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798,
    -174611 / 330,
)  # fmt: skip
STIRLING_SERIES = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(BERNOULLI, 1)]
DIGAMMA_SERIES = [b / (2 * k) for k, b in enumerate(BERNOULLI, 1)]


def _is_pole(xp: Namespace, x: Array) -> Array:
    return (x <= 0) & (x == xp.floor(x))


def sin_pi(xp: Namespace, x: Array) -> Array:
    """sin(pi x), which is exactly zero at the integers."""
    whole = xp.round(x)
    return xp.sin(math.pi * (x - whole)) * (1 - 2 * (whole % 2))


def _stirling_rest(z: Array) -> Array:
    """log gamma(z) - ((z - 1/2) log z - z + log(2 pi) / 2), for a large z."""
    return polynomial(1 / (z * z), STIRLING_SERIES) / z


def _shifted(xp: Namespace, x: Array) -> tuple[Array, Array]:
    """A large z and a product, such that gamma(x) = gamma(z) / product."""
    small = x < SHIFT
    return xp.where(small, x + SHIFT, x), where(small, math.prod(x + k for k in range(SHIFT)), 1)


def _gammaln(xp: Namespace, x: Array) -> Array:
    z, product = _shifted(xp, xp.abs(x))
    right = (z - 0.5) * xp.log(z) - z + _stirling_rest(z) - xp.log(product / math.sqrt(math.tau))
    left = math.log(math.pi) - xp.log(-x) - xp.log(xp.abs(sin_pi(xp, x))) - right
    return by_cases((xp.isinf(x), x), ((x == 1) | (x == 2), 0), (x < 0, left), otherwise=right)


def _gamma(xp: Namespace, x: Array) -> Array:
    z, product = _shifted(xp, xp.clip(xp.abs(x), None, 200.0))
    root = z ** (z / 2 - 0.25)  # its square would overflow before the result does
    right = root * xp.exp(-z) * xp.exp(_stirling_rest(z)) * math.sqrt(math.tau) / product * root
    right = xp.where(x == xp.floor(x), xp.round(right), right)
    left = -math.pi / (x * right * sin_pi(xp, x))
    return by_cases((x == 0, 1 / x), (_is_pole(xp, x), math.nan), (x < 0, left), otherwise=right)


def _gammasgn(xp: Namespace, x: Array) -> Array:
    at_pole = where(x == 0, xp.sign(1 / x), math.nan)
    return by_cases((x > 0, 1), (_is_pole(xp, x), at_pole), otherwise=xp.sign(sin_pi(xp, x)))


def _digamma(xp: Namespace, x: Array) -> Array:
    start = xp.where(x < 0, 1 - x, x)
    z = start + SHIFT
    right = xp.log(z) - 0.5 / z - polynomial(1 / (z * z), DIGAMMA_SERIES) / (z * z)
    right = right - sum(1 / (start + k) for k in range(SHIFT))
    left = right - math.pi / xp.tan(math.pi * (x - xp.round(x)))
    return by_cases((x == 0, -1 / x), (_is_pole(xp, x), math.nan), (x < 0, left), otherwise=right)


def euler_maclaurin(s: Value, q: Value) -> Value:
    """The sum of (q + k)^-s over k >= 0, for q > 0 and s > -1. It can be differentiated in s."""
    z = add(q, SHIFT)
    tail, rising = add(divide(z, subtract(s, 1)), 0.5), divide(s, z)
    for k, bernoulli in enumerate(BERNOULLI, 1):
        tail = add(tail, multiply(rising, bernoulli / math.factorial(2 * k)))
        rising = multiply(rising, multiply(divide(add(s, 2 * k - 1), z), divide(add(s, 2 * k), z)))
    result = multiply(tail, power(z, negative(s)))
    for k in reversed(range(SHIFT)):
        result = add(result, power(add(q, k), negative(s)))
    return result


def _zeta(xp: Namespace, s: Array, q: Array) -> Array:
    part = q - xp.floor(q)  # for q < 0, the terms with q + k < 0 are a difference of two sums
    mirrored = euler_maclaurin(s, 1 - part) - euler_maclaurin(s, 1 - q)
    left = euler_maclaurin(s, part) + (-1.0) ** s * mirrored
    return by_cases(
        (s < 1, math.nan),
        ((s == 1) | _is_pole(xp, q), math.inf),
        (q < 0, left),
        (q == math.inf, 0),
        otherwise=euler_maclaurin(s, q),
    )


def _log_rising(xp: Namespace, z: Array, m: Array) -> Array:
    """log |gamma(z + m) / gamma(z)|, without cancellation where z is large."""
    end = z + m
    large = (z - 0.5) * xp.log1p(m / z) + m * xp.log(end) - m
    large = large + _stirling_rest(end) - _stirling_rest(z)
    return xp.where((z > SHIFT) & (end > SHIFT), large, gammaln(end) - gammaln(z))


def _poch(xp: Namespace, z: Array, m: Array) -> Array:
    mirror = _is_pole(xp, z) & _is_pole(xp, z + m)  # (z)_m = (-1)^m (1 - z - m)_m
    z = xp.where(mirror, 1 - z - m, z)
    sign = where(mirror, 1 - 2 * (m % 2), gammasgn(z) * gammasgn(z + m))
    value = sign * xp.exp(_log_rising(xp, z, m))
    value = xp.where((z % 1 == 0) & (m % 1 == 0) & (m > 0), xp.round(value), value)
    cases = (m == 0, 1), (_is_pole(xp, z), 0), (_is_pole(xp, z + m), math.inf)
    return by_cases(*cases, otherwise=value)


def _betaln(xp: Namespace, a: Array, b: Array) -> Array:
    small, large = xp.minimum(a, b), xp.maximum(a, b)
    mirror = _is_pole(xp, small) & _is_pole(xp, a + b) & (large > 0)
    small = xp.where(mirror, 1 - a - b, small)
    value = gammaln(small) - _log_rising(xp, large, small)
    return by_cases(
        (_is_pole(xp, small), math.inf), (large == math.inf, -math.inf), otherwise=value
    )


def _beta(xp: Namespace, a: Array, b: Array) -> Array:
    sign = gammasgn(a) * gammasgn(b) * gammasgn(a + b)
    size = xp.exp(betaln(a, b))
    at_pole = where(xp.isinf(size), 1, 1 - 2 * (xp.floor(xp.maximum(a, b)) % 2))
    return size * where(_is_pole(xp, a) | _is_pole(xp, b) | (size == 0), at_pole, sign)


def _binom(xp: Namespace, n: Array, k: Array) -> Array:
    value = 1 / ((n + 1) * beta(n - k + 1, k + 1))
    value = xp.where((n % 1 == 0) & (k % 1 == 0), xp.round(value), value)
    return by_cases((_is_pole(xp, n + 1), math.nan), otherwise=value)


def _d_rgamma(a: Value) -> Value:
    """(1 / gamma)'. For a < 0.5 it uses the reflection formula, to avoid digamma's poles."""
    if promote(a).kind == "c":
        return negative(multiply(rgamma(a), digamma(a)))
    is_left = less(a, 0.5)
    x, angle = where(is_left, subtract(1, a), a), multiply(a, math.pi)
    left = subtract(cos(angle), multiply(digamma(x), divide(sin(angle), math.pi)))
    return where(is_left, multiply(gamma(x), left), negative(multiply(rgamma(x), digamma(x))))


def _trigamma(a: Value) -> Value:
    if promote(a).kind != "c":
        return zeta(2, a)
    is_left = less(imag(multiply(a, 1j)), 0)
    right = euler_maclaurin(2, where(is_left, subtract(1, a), a))
    return where(
        is_left, subtract(square(divide(math.pi, sin(multiply(a, math.pi)))), right), right
    )


def digamma_rise(z: Value, m: Value) -> Value:
    """digamma(z + m) - digamma(z), without cancellation where z is large."""
    z, m = wide(z), wide(m)
    end = add(z, m)
    is_far = greater(minimum(z, end), 1000)
    start, stop = where(is_far, z, 1.0), where(is_far, end, 1.0)
    gap = divide(divide(m, start), stop)  # 1 / z - 1 / (z + m)
    second_order = add(divide(add(divide(1, start), divide(1, stop)), 12), 0.5)
    far = add(log1p(divide(m, start)), multiply(gap, second_order))
    return where(is_far, far, subtract(digamma(end), digamma(z)))


def _d_ratio(out: Value, z: Value, m: Value, factor: Value) -> Value:
    """d/dz of out = factor * gamma(z + m) / gamma(z), which also holds where out is zero."""
    # The product rule's first term is 0 here too, but it is needed for the next derivative.
    terms = add(multiply(digamma(add(z, m)), rgamma(z)), _d_rgamma(z))
    at_zero = multiply(multiply(factor, gamma(add(z, m))), terms)
    return where(equal(out, 0), at_zero, multiply(out, digamma_rise(z, m)))


def _d_betaln(a: Value, b: Value) -> Value:
    return negative(digamma_rise(a, b))


def _binom_by_n(out: Value, a: Value, b: Value) -> Value:
    return _d_ratio(out, add(subtract(a, b), 1), b, rgamma(add(b, 1)))


def _binom_by_k(out: Value, a: Value, b: Value) -> Value:
    """d/dk binom(n, k): d/dn at a fixed n - k, minus d/dn at a fixed k."""
    return subtract(_binom_by_n(out, a, subtract(a, b)), _binom_by_n(out, a, b))


gamma: Op = Special(
    "gamma", lambda out, a: multiply(out, digamma(a)), kernel=_gamma, holomorphic=True
)
gammaln: Op = Special("gammaln", lambda a: digamma(a), kernel=_gammaln)
loggamma: Op = Special(
    "loggamma",
    lambda a: digamma(a),
    kernel=lambda xp, x: where(x < 0, math.nan, gammaln(x)),
    holomorphic=True,
)
gammasgn: Op = Special("gammasgn", kernel=_gammasgn)
rgamma: Op = Special(
    "rgamma",
    _d_rgamma,
    kernel=lambda xp, x: where(_is_pole(xp, x), 0, 1 / gamma(x)),
    holomorphic=True,
)
digamma: Op = Special("digamma", _trigamma, kernel=_digamma, holomorphic=True)
zeta: Op = Special(
    "zeta",
    no_derivative("zeta", "exponent"),  # a traced exponent goes to `euler_maclaurin`
    lambda a, b: multiply(negative(a), zeta(add(a, 1), b)),
    kernel=_zeta,
)
betaln: Op = Special("betaln", _d_betaln, lambda a, b: _d_betaln(b, a), kernel=_betaln)
beta: Op = Special(
    "beta",
    lambda out, a, b: multiply(out, _d_betaln(a, b)),
    lambda out, a, b: multiply(out, _d_betaln(b, a)),
    kernel=_beta,
)
poch: Op = Special(
    "poch",
    lambda out, a, b: _d_ratio(out, a, b, 1),
    lambda out, a, b: multiply(out, digamma(add(a, b))),
    kernel=_poch,
)
binom: Op = Special("binom", _binom_by_n, _binom_by_k, kernel=_binom)
