"""The incomplete gamma and beta functions, Student's distribution, and their inverses."""

import math
from collections.abc import Callable

from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.op import Op
from xpgrad.ops.elementary import absolute, exp, log, log1p, power, sqrt, square
from xpgrad.ops.pointwise import (
    add,
    chain,
    divide,
    equal,
    isinf,
    multiply,
    negative,
    sign,
    subtract,
    where,
)
from xpgrad.ops.special.base import Special, by_cases, wide
from xpgrad.ops.special.gamma import betaln, gammaln, rgamma
from xpgrad.ops.special.logs import expit, logit, xlog1py, xlogy
from xpgrad.ops.special.normal import ndtr, ndtri
from xpgrad.ops.special.tails import Beta, Gamma, cdf_by_a, log_tails, quantile


def _gamma_tail(side: int) -> Callable[..., Array]:
    def kernel(xp: Namespace, a: Array, x: Array) -> Array:
        return by_cases(
            ((a < 0) | (x < 0) | xp.isnan(a + x), math.nan),
            ((a == 0) | (x == math.inf), where(a == x, math.nan, 1 - side)),
            (a == math.inf, side),
            otherwise=xp.exp(log_tails(Gamma(a), xp.log(x))[side]),
        )

    return kernel


def _beta_tail(side: int) -> Callable[..., Array]:
    def kernel(xp: Namespace, a: Array, b: Array, x: Array) -> Array:
        all_left, all_right = (a == 0) | (b == math.inf), (b == 0) | (a == math.inf)
        return by_cases(
            ((a < 0) | (b < 0) | xp.isnan(a + b + logit(x)) | (all_left & all_right), math.nan),
            (all_left, where(x > 0, 1 - side, side)),
            (all_right, where(x < 1, side, 1 - side)),
            otherwise=xp.exp(log_tails(Beta(a, b), logit(x))[side]),
        )

    return kernel


def _gamma_quantile(xp: Namespace, a: Array, left: Array, right: Array) -> Array:
    return where(a > 0, xp.exp(quantile(xp, Gamma(a), left, right)), math.nan)


def _beta_quantile(xp: Namespace, a: Array, b: Array, left: Array, right: Array) -> Array:
    return where((a > 0) & (b > 0), expit(quantile(xp, Beta(a, b), left, right)), math.nan)


def _gamma_density(a: Value, x: Value) -> Value:
    direct = multiply(multiply(power(x, subtract(a, 1)), exp(negative(x))), rgamma(a))
    a, x = wide(a), wide(x)
    by_logs = exp(subtract(subtract(xlogy(subtract(a, 1), x), x), gammaln(a)))
    return by_cases((equal(x, 0), direct), (isinf(x), 0), otherwise=by_logs)


def _beta_density(a: Value, b: Value, x: Value) -> Value:
    a, b, x = wide(a), wide(b), wide(x)
    powers = multiply(power(x, subtract(a, 1)), power(subtract(1, x), subtract(b, 1)))
    logs = add(xlogy(subtract(a, 1), x), xlog1py(subtract(b, 1), negative(x)))
    log_total = betaln(a, b)
    at_end = equal(multiply(x, subtract(1, x)), 0)  # there, logs would spoil the next derivative
    return where(at_end, chain(powers, exp(negative(log_total))), exp(subtract(logs, log_total)))


def _gammainc_in_a(a: Value, x: Value) -> Value:
    return cdf_by_a(Gamma(a), log(wide(x)))


def _betainc_in_a(a: Value, b: Value, x: Value) -> Value:
    return cdf_by_a(Beta(a, b), logit(wide(x)))


def _betainc_in_b(a: Value, b: Value, x: Value) -> Value:
    return negative(cdf_by_a(Beta(b, a), negative(logit(wide(x)))))


def _shift(cdf_change: Value, density: Value) -> Value:
    """A quantile's derivative in a parameter: -(the CDF's derivative) / density."""
    return chain(cdf_change, divide(-1, density))


def _gamma_quantile_in_a(out: Value, a: Value) -> Value:
    return _shift(_gammainc_in_a(a, out), _gamma_density(a, out))


def _beta_quantile_in_a(out: Value, a: Value, b: Value) -> Value:
    return _shift(_betainc_in_a(a, b, out), _beta_density(a, b, out))


def _beta_quantile_in_b(out: Value, a: Value, b: Value) -> Value:
    return _shift(_betainc_in_b(a, b, out), _beta_density(a, b, out))


gammainc: Op = Special(
    "gammainc",
    lambda a, b: _gammainc_in_a(a, b),
    lambda a, b: _gamma_density(a, b),
    kernel=_gamma_tail(0),
)
gammaincc: Op = Special(
    "gammaincc",
    lambda a, b: negative(_gammainc_in_a(a, b)),
    lambda a, b: negative(_gamma_density(a, b)),
    kernel=_gamma_tail(1),
)
gammaincinv: Op = Special(
    "gammaincinv",
    _gamma_quantile_in_a,
    lambda out, a: divide(1, _gamma_density(a, out)),
    kernel=lambda xp, a, p: _gamma_quantile(xp, a, p, 1 - p),
)
gammainccinv: Op = Special(
    "gammainccinv",
    _gamma_quantile_in_a,
    lambda out, a: divide(-1, _gamma_density(a, out)),
    kernel=lambda xp, a, q: _gamma_quantile(xp, a, 1 - q, q),
)
betainc: Op = Special(
    "betainc",
    lambda a, b, c: _betainc_in_a(a, b, c),
    lambda a, b, c: _betainc_in_b(a, b, c),
    lambda a, b, c: _beta_density(a, b, c),
    kernel=_beta_tail(0),
)
betaincc: Op = Special(
    "betaincc",
    lambda a, b, c: negative(_betainc_in_a(a, b, c)),
    lambda a, b, c: negative(_betainc_in_b(a, b, c)),
    lambda a, b, c: negative(_beta_density(a, b, c)),
    kernel=_beta_tail(1),
)
betaincinv: Op = Special(
    "betaincinv",
    _beta_quantile_in_a,
    _beta_quantile_in_b,
    lambda out, a, b: divide(1, _beta_density(a, b, out)),
    kernel=lambda xp, a, b, p: _beta_quantile(xp, a, b, p, 1 - p),
)
betainccinv: Op = Special(
    "betainccinv",
    _beta_quantile_in_a,
    _beta_quantile_in_b,
    lambda out, a, b: divide(-1, _beta_density(a, b, out)),
    kernel=lambda xp, a, b, q: _beta_quantile(xp, a, b, 1 - q, q),
)

# Student's t: x = df / (df + t^2) has a beta distribution, and s = logit x = log(df / t^2).

NORMAL_DF = 1e300  # used in place of df = inf


def _stdtr(xp: Namespace, df: Array, t: Array) -> Array:
    s = xp.log(df) - 2 * xp.log(xp.abs(t))
    tail = xp.exp(log_tails(Beta(df / 2, 0.5), s)[0]) / 2
    return by_cases(
        (df <= 0, math.nan), (df == math.inf, ndtr(t)), (t < 0, tail), otherwise=1 - tail
    )


def _stdtrit(xp: Namespace, df: Array, p: Array) -> Array:
    tails = 2 * xp.minimum(p, 1 - p)
    s = quantile(xp, Beta(df / 2, 0.5), tails, xp.abs(1 - 2 * p))
    t = xp.sign(p - 0.5) * xp.sqrt(df) * xp.exp(-s / 2)
    return by_cases((df <= 0, math.nan), (df == math.inf, ndtri(p)), otherwise=t)


def _student_density(df: Value, t: Value) -> Value:
    df, t = where(isinf(df), NORMAL_DF, wide(df)), wide(t)
    logs = multiply(divide(add(df, 1), -2), log1p(divide(square(t), df)))
    return divide(exp(subtract(logs, betaln(divide(df, 2), 0.5))), sqrt(df))


def _stdtr_in_df(df: Value, t: Value) -> Value:
    df, t, at_zero = wide(df), wide(t), equal(t, 0)
    density = Beta(divide(df, 2), 0.5)
    s = subtract(log(df), multiply(log(absolute(where(at_zero, 1, t))), 2))
    tails = add(divide(cdf_by_a(density, s), 2), divide(exp(density.log_density(s)), df))
    # Near t = 0, the derivative is t times the density's derivative in df.
    growth = multiply(subtract(density.score(math.inf), divide(1, df)), _student_density(df, 0.0))
    return divide(where(at_zero, multiply(t, growth), multiply(tails, negative(sign(t)))), 2)


stdtr: Op = Special(
    "stdtr", lambda a, b: _stdtr_in_df(a, b), lambda a, b: _student_density(a, b), kernel=_stdtr
)
stdtrit: Op = Special(
    "stdtrit",
    lambda out, a: _shift(_stdtr_in_df(a, out), _student_density(a, out)),
    lambda out, a: divide(1, _student_density(a, out)),
    kernel=_stdtrit,
)
