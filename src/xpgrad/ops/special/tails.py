"""The tails of the gamma and beta distributions, by quadrature.

In s = log x or s = logit x, both densities are log-concave on the whole line. So one quadrature
gives the tails and their derivatives in the parameters. It is made of ops, so it can be traced.
"""

import math
from collections.abc import Callable

from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.ops.elementary import absolute, exp, log, log1p, sqrt
from xpgrad.ops.indexing import reshape
from xpgrad.ops.linear import total
from xpgrad.ops.pointwise import (
    add,
    divide,
    isinf,
    less,
    multiply,
    negative,
    stop_gradient,
    subtract,
    where,
)
from xpgrad.ops.special.base import by_cases, node_groups, wide
from xpgrad.ops.special.gamma import betaln, digamma, digamma_rise, gammaln
from xpgrad.ops.special.logs import expit, log_expit

NODES, FIRST_NODE = 96, -3.6


class Gamma:
    """The density of s = log x, for x from a gamma distribution."""

    def __init__(self, a: Value) -> None:
        self.a = wide(a)
        self.log_total = gammaln(self.a)
        self.middle = log1p(self.a)
        self.decay: tuple[Value, Value] = self.a, 1  # lower bounds on the two tails' decay rates

    def log_density(self, s: Value) -> Value:
        return subtract(subtract(multiply(self.a, s), exp(s)), self.log_total)

    def steepness(self, s: Value) -> Value:
        """|first derivative| + sqrt(|second derivative|) of the log density."""
        return add(absolute(subtract(self.a, exp(s))), exp(divide(s, 2)))

    def score(self, s: Value) -> Value:
        """The derivative of the log density in `a`."""
        return subtract(s, digamma(self.a))


class Beta:
    """The density of s = logit x, for x from a beta distribution."""

    def __init__(self, a: Value, b: Value) -> None:
        self.a, self.b = self.decay = wide(a), wide(b)
        self.log_total = betaln(self.a, self.b)
        self.middle = subtract(log1p(self.a), log1p(self.b))

    def log_density(self, s: Value) -> Value:
        logs = add(multiply(self.a, log_expit(s)), multiply(self.b, log_expit(negative(s))))
        return subtract(logs, self.log_total)

    def steepness(self, s: Value) -> Value:
        x, rest = expit(s), expit(negative(s))
        derivative = subtract(multiply(self.a, rest), multiply(self.b, x))
        return add(absolute(derivative), sqrt(multiply(add(self.a, self.b), multiply(x, rest))))

    def score(self, s: Value) -> Value:
        return add(log_expit(s), digamma_rise(self.a, self.b))


Density = Gamma | Beta


def _outwards(density: Density, s: Value, integrand: Callable[[Value], Value]) -> Value:
    """Integrate the tail beyond s by the trapezoid rule in v, at t = width * exp(v - exp(-v))."""
    is_left = less(s, density.middle)
    width = stop_gradient(divide(1, add(density.steepness(s), 1)))
    reach = multiply(add(divide(1, multiply(where(is_left, *density.decay), width)), 1), 50)
    step = stop_gradient(divide(subtract(log(reach), FIRST_NODE), NODES))
    result: Value = 0
    for nodes in node_groups(NODES, step):
        v = add(multiply(nodes, step), FIRST_NODE)
        distance = multiply(width, exp(subtract(v, exp(negative(v)))))
        weight = multiply(distance, add(1, exp(negative(v))))
        terms = multiply(weight, integrand(add(s, where(is_left, negative(distance), distance))))
        result = add(result, reshape(total(terms, axes=(0,)), step.shape))
    return multiply(result, step)


def log_tails(density: Density, s: Value) -> tuple[Value, Value]:
    """The logarithms of the mass to the left of s, and to the right."""
    peak = density.log_density(s)
    share = _outwards(density, s, lambda t: exp(subtract(density.log_density(t), peak)))
    near = where(less(peak, -1e15), peak, add(peak, log(share)))
    near = where(isinf(s), -math.inf, where(less(0, near), 0, near))
    far, is_left = log1p(negative(exp(near))), less(s, density.middle)
    return where(is_left, near, far), where(is_left, far, near)


def cdf_by_a(density: Density, s: Value) -> Value:
    """The derivative in `a` of the probability to the left of s."""
    at_end = isinf(s)
    s = where(at_end, 0, s)
    part = _outwards(density, s, lambda t: multiply(exp(density.log_density(t)), density.score(t)))
    return where(at_end, 0, where(less(s, density.middle), part, negative(part)))


def quantile(xp: Namespace, density: Density, left: Array, right: Array) -> Array:
    """The s with probabilities `left` and `right` on its sides, by Newton on the log of a tail."""
    in_left = left < right
    target, s = xp.log(xp.minimum(left, right)), density.middle
    for _ in range(100):
        tail = xp.where(in_left, *log_tails(density, s))
        step = (tail - target) * xp.exp(tail - density.log_density(s)) * where(in_left, -1.0, 1.0)
        # Limit the step: it can overshoot far into a steep tail, from which Newton returns slowly.
        limit = 1 + xp.abs(s - density.middle)
        s = s + xp.clip(step, -limit, limit)
        if not xp.any((xp.abs(step) > 1e-9) & (xp.abs(s) < 1e3) & xp.isfinite(target)):
            break
    return by_cases((left == 0, -math.inf), (right == 0, math.inf), otherwise=s)
