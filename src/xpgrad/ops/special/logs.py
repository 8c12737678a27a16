"""Entropies, x log y and the logistic function, with the right limits at 0 and infinity."""

import math

from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.op import Op
from xpgrad.ops.elementary import log, log1p, sigmoid
from xpgrad.ops.pointwise import add, chain, divide, multiply, negative, subtract, where
from xpgrad.ops.special.base import Special, by_cases


def _unless_zero(xp: Namespace, x: Array, y: Array, logarithm: Array) -> Array:
    return where((x == 0) & ~xp.isnan(y), 0, x * logarithm)


def _logit(xp: Namespace, p: Array) -> Array:
    middle = 2 * xp.atanh(2 * p - 1)
    return xp.where(xp.abs(p - 0.5) < 0.2, middle, xp.log(p / (1 - p)))


def _rel_entr(xp: Namespace, x: Array, y: Array) -> Array:
    ratio = x / y
    log_ratio = by_cases(
        ((ratio > 0.5) & (ratio < 2), xp.log1p((x - y) / y)),
        ((ratio > 1e-300) & (ratio < 1e300), xp.log(ratio)),
        otherwise=xp.log(x) - xp.log(y),
    )
    return by_cases(
        (xp.isnan(x) | xp.isnan(y), math.nan),
        ((x > 0) & (y > 0), x * log_ratio),
        ((x == 0) & (y >= 0), 0),
        otherwise=math.inf,
    )


def _ratio(a: Value, b: Value) -> Value:
    """a / b, taken as 0 where a = 0."""
    return chain(a, divide(1, b))


xlogy: Op = Special(
    "xlogy",
    lambda b: log(b),
    _ratio,
    kernel=lambda xp, x, y: _unless_zero(xp, x, y, xp.log(y)),
    holomorphic=True,
)
xlog1py: Op = Special(
    "xlog1py",
    lambda b: log1p(b),
    lambda a, b: _ratio(a, add(b, 1)),
    kernel=lambda xp, x, y: _unless_zero(xp, x, y, xp.log1p(y)),
    holomorphic=True,
)
entr: Op = Special(
    "entr",
    lambda a: subtract(-1, log(a)),
    kernel=lambda xp, x: where(x < 0, -math.inf, 0 - xlogy(x, x)),
)
rel_entr: Op = Special(
    "rel_entr",
    lambda a, b: add(subtract(log(a), log(b)), 1),
    lambda a, b: negative(_ratio(a, b)),
    kernel=_rel_entr,
)
# Unlike out * (1 - out), this derivative stays accurate for large positive x.
expit: Op = Special(
    "expit", lambda out, a: multiply(out, expit(negative(a))), kernel=lambda xp, x: sigmoid(x)
)
log_expit: Op = Special(
    "log_expit",
    lambda a: expit(negative(a)),
    kernel=lambda xp, x: -xp.logaddexp(-x, xp.zeros_like(x)),
)
logit: Op = Special("logit", lambda a: divide(1, multiply(a, subtract(1, a))), kernel=_logit)
