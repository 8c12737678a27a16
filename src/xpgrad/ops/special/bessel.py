"""Bessel functions of any real order.

The portable kernels compute K by quadrature. At an imaginary argument, K gives J and Y. These reach
higher orders by their recurrence, which is stable upwards. I (and J below its first zero) decreases
with the order, so it comes from a continued fraction and the Wronskian instead.
"""

import math
from collections.abc import Callable
from functools import partial

from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.dtypes import promote
from xpgrad.core.op import Op
from xpgrad.ops.elementary import absolute, asinh, exp, hypot, maximum, sinh, sqrt, square
from xpgrad.ops.indexing import reshape
from xpgrad.ops.linear import total
from xpgrad.ops.pointwise import (
    add,
    chain,
    divide,
    multiply,
    negative,
    sign,
    stop_gradient,
    subtract,
    where,
)
from xpgrad.ops.special.base import (
    Special,
    by_cases,
    extreme,
    integrate_logs,
    no_derivative,
    node_groups,
    wide,
)
from xpgrad.ops.special.gamma import rgamma, sin_pi

ORDER_NODES = 128
HIGHEST_ORDER = 10_000  # the recurrence takes one step per order


def _scaled_k(xp: Namespace, v: Array, z: Array, scale: Array = 1) -> tuple[Array, Array]:
    """scale e^z K(z) of orders v >= 0 and v + 1, for z on the positive or the imaginary axis."""
    steps = math.floor(extreme(xp, v, xp.max, 0))
    if steps > HIGHEST_ORDER:
        raise ValueError(f"Bessel functions of an order above {HIGHEST_ORDER} need SciPy.")
    part = v - xp.floor(v)
    low = max(min(math.log(extreme(xp, xp.abs(z), xp.min, 1)), 0) - 75, -740)

    def start(order: Array) -> Array:  # a Laplace integral
        def integrand(t: Array) -> Array:
            return xp.exp(-t) * t ** (order + 0.5) * (1 + t / (2 * z)) ** (order - 0.5)

        integral = integrate_logs(xp, integrand, (low, 4), z)
        return scale * xp.sqrt(math.pi / (2 * z)) * rgamma(order + 0.5) * integral

    lower, upper = start(part), start(part + 1)
    for step in range(1, steps + 1):
        higher = lower + 2 * (part + step) / z * upper
        lower, upper = xp.where(v >= step, upper, lower), xp.where(v >= step, higher, upper)
    return lower, upper


def _modified(xp: Namespace, v: Array, x: Array, scaled: bool) -> tuple[Array, Array]:
    """I_v(x) and K_v(x) for x >= 0; if `scaled`, e^-x I_v(x) and e^x K_v(x)."""
    order = xp.abs(v)
    undone = xp.zeros_like(x) if scaled else xp.clip(x, None, 600.0)  # unscale before overflow
    k, next_k = _scaled_k(xp, order, x, xp.exp(-undone))
    rest = 0  # Perron's continued fraction for I_(v+1) / I_v
    for n in range(60, 0, -1):
        rest = (2 * order + 1 + 2 * n) * x / (2 * order + 2 + n + 2 * x - rest)
    i = 1 / (x * (next_k + k * x / (2 * order + 2 + x - rest)))
    i, k = where(x == 0, where(v == 0, 1.0, 0.0), i), where(x == 0, math.inf, k)
    i = xp.where(v < 0, i + chain(2 / math.pi * sin_pi(xp, order), k * xp.exp(2 * (undone - x))), i)
    i, k = where(x == math.inf, 0, i), by_cases((x == math.inf, 0), (x < 0, math.nan), otherwise=k)
    return (i, k) if scaled else (i * xp.exp(x - undone), k * xp.exp(undone - x))


def _ordinary(xp: Namespace, v: Array, x: Array) -> tuple[Array, Array]:
    """J_v(x) and Y_v(x), for x >= 0."""
    order, z = xp.abs(v), xp.astype(x, xp.complex128) * -1j
    k, next_k = _scaled_k(xp, order, z)
    turn = xp.exp(-z) * xp.exp(order % 4 * (-0.5j * math.pi)) * (2 / (math.pi * 1j))
    y, next_y = xp.imag(turn * k), xp.imag(turn * next_k * -1j)
    ratio = 0  # J_(v+1) / J_v
    for n in range(30 + int(10 * extreme(xp, order, xp.max, 1) ** (1 / 3)), 0, -1):
        ratio = x / (2 * (order + n) - x * ratio)
    j = xp.where(x < order, 2 / (math.pi * x * (ratio * y - next_y)), xp.real(turn * k))
    overflows = (x == 0) | ((x < order) & ~xp.isfinite(next_y))
    j, y = where(overflows, where(v == 0, 1.0, 0.0), j), where(overflows, -math.inf, y)
    sine, cosine = sin_pi(xp, order), sin_pi(xp, order + 0.5)
    mirrored = cosine * j - chain(sine, y), sine * j + chain(cosine, y)
    return xp.where(v < 0, mirrored[0], j), xp.where(v < 0, mirrored[1], y)


def _parity(xp: Namespace, v: Array, x: Array) -> Array:
    """f(x) / f(|x|) for J and I. For x < 0 it is NaN unless the order is an integer."""
    return by_cases((x >= 0, 1), (v % 1 == 0, 1 - 2 * (v % 2)), otherwise=math.nan)


def _jv(xp: Namespace, v: Array, x: Array) -> Array:
    return _parity(xp, v, x) * _ordinary(xp, v, xp.abs(x))[0]


def _yv(xp: Namespace, v: Array, x: Array) -> Array:
    return where(x < 0, math.nan, _ordinary(xp, v, xp.abs(x))[1])


def _iv(xp: Namespace, v: Array, x: Array, scaled: bool = False) -> Array:
    return _parity(xp, v, x) * _modified(xp, v, xp.abs(x), scaled)[0]


def _kv(xp: Namespace, v: Array, x: Array, scaled: bool = False) -> Array:
    return _modified(xp, v, x, scaled)[1]


_ive, _kve = partial(_iv, scaled=True), partial(_kv, scaled=True)


def _neighbours(op: Op, combine: Op, v: Value, x: Value) -> Value:
    """(f_(v-1) + f_(v+1)) / 2, or the same with their difference."""
    return multiply(combine(op(subtract(v, 1), x), op(add(v, 1), x)), 0.5)


def _k_by_order(v: Value, x: Value, scaled: bool) -> Value:
    """dK_v(x)/dv: the integral of t sinh(v t) exp(-x cosh t) over t > 0, by the midpoint rule."""
    if promote(v, x).kind == "c":
        return no_derivative("kv of a complex number", "order")()
    v, x = wide(v), wide(x)
    size, scale = stop_gradient(absolute(v)), stop_gradient(x)
    peak, drop = asinh(divide(size, scale)), 45  # the ends lie e^-drop below the peak
    low = maximum(subtract(peak, add(divide(drop, size), sqrt(divide(2 * drop, size)))), 0)
    high = add(peak, multiply(asinh(sqrt(divide(drop / 2, hypot(size, scale)))), 2))
    step = divide(subtract(high, low), ORDER_NODES)
    result: Value = 0
    for nodes in node_groups(ORDER_NODES, step):
        t = add(low, multiply(add(nodes, 0.5), step))
        decay = multiply(x, add(multiply(square(sinh(divide(t, 2))), 2), 0 if scaled else 1))
        up, down = (exp(subtract(multiply(multiply(v, t), side), decay)) for side in (1, -1))
        terms = total(multiply(t, subtract(up, down)), axes=(0,))
        result = add(result, reshape(terms, step.shape))
    return multiply(result, divide(step, 2))


def _any_order(name: str, rule: Callable[..., Value], kernel: Callable[..., Array]) -> Special:
    def k_in_order(a: Value, b: Value) -> Value:
        return _k_by_order(a, b, scaled=name == "kve")

    in_order = k_in_order if name.startswith("k") else no_derivative(name, "order")
    return Special(name, in_order, rule, kernel=kernel, holomorphic=name != "ive")


def _fixed_order(name: str, general: Op, rule: Callable[..., Value]) -> Op:
    """Orders 0 and 1 are ops of their own, as libraries have faster kernels for them."""
    assert isinstance(general, Special)
    order = float(name[1])
    return Special(name, rule, kernel=lambda xp, x: general.compute(xp, xp.full_like(x, order), x))


def _scaled_rule(derivative: Value, out: Value, x: Value) -> Value:
    """The derivative of out = e^-|x| f(x), given e^-|x| f'(x)."""
    return subtract(derivative, multiply(sign(x), out))


jv: Op = _any_order("jv", lambda a, b: _neighbours(jv, subtract, a, b), _jv)
yv: Op = _any_order("yv", lambda a, b: _neighbours(yv, subtract, a, b), _yv)
iv: Op = _any_order("iv", lambda a, b: _neighbours(iv, add, a, b), _iv)
kv: Op = _any_order("kv", lambda a, b: negative(_neighbours(kv, add, a, b)), _kv)
ive: Op = _any_order(
    "ive", lambda out, a, b: _scaled_rule(_neighbours(ive, add, a, b), out, b), _ive
)
kve: Op = _any_order("kve", lambda out, a, b: subtract(out, _neighbours(kve, add, a, b)), _kve)

j0: Op = _fixed_order("j0", jv, lambda a: negative(j1(a)))
j1: Op = _fixed_order("j1", jv, lambda a: _neighbours(jv, subtract, 1, a))
y0: Op = _fixed_order("y0", yv, lambda a: negative(y1(a)))
y1: Op = _fixed_order("y1", yv, lambda a: _neighbours(yv, subtract, 1, a))
i0: Op = _fixed_order("i0", iv, lambda a: i1(a))
i1: Op = _fixed_order("i1", iv, lambda a: _neighbours(iv, add, 1, a))
k0: Op = _fixed_order("k0", kv, lambda a: negative(k1(a)))
k1: Op = _fixed_order("k1", kv, lambda a: negative(_neighbours(kv, add, 1, a)))
i0e: Op = _fixed_order("i0e", ive, lambda out, a: _scaled_rule(i1e(a), out, a))
i1e: Op = _fixed_order("i1e", ive, lambda out, a: _scaled_rule(_neighbours(ive, add, 1, a), out, a))
k0e: Op = _fixed_order("k0e", kve, lambda out, a: subtract(out, k1e(a)))
k1e: Op = _fixed_order("k1e", kve, lambda out, a: subtract(out, _neighbours(kve, add, 1, a)))
