"""Exponential and complete elliptic integrals, and Lambert's W."""

import math

from xpgrad.core import dtypes
from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.op import Op
from xpgrad.ops.elementary import exp, maximum
from xpgrad.ops.pointwise import (
    Unpromoted,
    add,
    as_arrays,
    divide,
    equal,
    multiply,
    negative,
    subtract,
    where,
)
from xpgrad.ops.special.base import (
    Special,
    by_cases,
    extreme,
    integrate_logs,
    near_zero,
    polynomial,
    working_dtype,
)

EULER = 0.5772156649015329
EXPI_SERIES = [0.0, *(1 / (k * math.factorial(k)) for k in range(1, 130))]
EXPI_FAR_SERIES = [float(math.factorial(k)) for k in range(40)]
ELLIPK_SERIES = [math.pi / 2 * (math.comb(2 * k, k) / 4**k) ** 2 for k in range(22)]
D_ELLIPK_SERIES = [k * term for k, term in enumerate(ELLIPK_SERIES)][1:]
D_ELLIPE_SERIES = [k * term / (1 - 2 * k) for k, term in enumerate(ELLIPK_SERIES)][1:]


def _expn(xp: Namespace, n: Array, x: Array) -> Array:
    """e^-x times the integral of e^(-x t) / (1 + t)^n over t > 0."""
    n = xp.trunc(n)
    low = -38 - math.log(extreme(xp, x + n, xp.max, 1))
    high = min(4 - math.log(extreme(xp, x, xp.min, 1)), 709)
    area = integrate_logs(xp, lambda t: t * xp.exp(-x * t) / (1 + t) ** n, (low, high), x)
    at_zero = where(n > 1, 1 / (n - 1), math.inf)
    return by_cases(((x < 0) | (n < 0), math.nan), (x == 0, at_zero), otherwise=xp.exp(-x) * area)


def _expi(xp: Namespace, x: Array) -> Array:
    root = xp.exp(x / 2)
    return by_cases(
        (x <= 0, -exp1(-x)),
        (x < 40, EULER + xp.log(x) + polynomial(x, EXPI_SERIES)),
        (x == math.inf, math.inf),
        otherwise=root / x * polynomial(1 / x, EXPI_FAR_SERIES) * root,
    )


def _d_expn(out: Value, a: Value, b: Value) -> Value:
    lower = expn(maximum(subtract(a, 1), 0), b)
    return negative(where(equal(a, 0), multiply(out, add(1, divide(1, b))), lower))


def _elliptic(xp: Namespace, p: Array) -> tuple[Array, Array]:
    """K and E at m = 1 - p, by the arithmetic-geometric mean."""
    a, b, deficit = xp.ones_like(p), xp.sqrt(p), (1 - p) / 2
    for step in range(14):
        a, b, deficit = (a + b) / 2, xp.sqrt(a * b), deficit + 2.0**step * ((a - b) / 2) ** 2
    k = math.pi / (2 * a)
    e = by_cases((p == 0, 1), (p == math.inf, math.inf), otherwise=k * (1 - deficit))
    return where(p == 0, math.inf, k), e


def _d_ellipk(m: Value, p: Value) -> Value:
    """dK/dm. It takes both m and p = 1 - m, since either may be too small to get from the other."""

    def formula(safe_m: Value) -> Value:
        difference = subtract(divide(ellipe(m), p), ellipkm1(p))
        return divide(difference, multiply(safe_m, 2))

    return near_zero(m, 0.1, D_ELLIPK_SERIES, formula)


def _d_ellipe(a: Value) -> Value:
    def formula(m: Value) -> Value:
        return divide(subtract(ellipe(m), ellipk(m)), multiply(m, 2))

    return near_zero(a, 0.1, D_ELLIPE_SERIES, formula)


def _lambertw(xp: Namespace, *args: Array) -> Array:
    """The w with w e^w = z on branch k, by Halley's method. The result is always complex."""
    z, k = xp.broadcast_arrays(*as_arrays(xp, args, [dtypes.complex128, dtypes.float64]))
    with dtypes.ignore_fp_errors():
        far = xp.log(z) + 2j * math.pi * k
        w = _guess_lambertw(xp, z, k, far)
        for _ in range(12):
            half = xp.exp(-w / 2)  # its square could overflow
            miss = w - z * half * half
            step = miss / (w + 1 - (w + 2) * miss / (2 * w + 2))
            w = xp.where(xp.isfinite(step), w - step, w)
    x = xp.real(z)  # rounding must not give a real solution an imaginary part
    is_real = (xp.imag(z) == 0) & (x >= -1 / math.e) & ((k == 0) | ((k == -1) & (x < 0)))
    at_zero = where(k == 0, z, -math.inf)
    w = by_cases((z == 0, at_zero), (xp.isinf(z), far), (is_real, xp.real(w)), otherwise=w)
    is_single = working_dtype(args[0]) in (dtypes.float32, dtypes.complex64)
    return xp.astype(w, xp.complex64) if is_single else w


def _guess_lambertw(xp: Namespace, z: Array, k: Array, far: Array) -> Array:
    root = xp.sqrt(math.e * z + 1)  # which vanishes at the branch point
    principal = 2.036 * xp.log((1 + 1.15 * root) / (1 + 0.455 * xp.log(1 + root))) - 1
    series = polynomial(root * where(k == 0, 2**0.5, -(2**0.5)), (-1, 1, -1 / 3, 11 / 72))
    meets = (k == 0) | (k == where(xp.imag(z) >= 0, -1.0, 1.0))
    cases = (meets & (xp.abs(root) < 0.9), series), ((k == 0) & (xp.abs(z) < 10), principal)
    return by_cases(*cases, otherwise=far - xp.log(far))


exp1: Op = Special(
    "exp1",
    lambda a: negative(divide(exp(negative(a)), a)),
    kernel=lambda xp, x: _expn(xp, xp.ones_like(x), x),
    holomorphic=True,
)
expi: Op = Special("expi", lambda a: divide(exp(a), a), kernel=_expi, holomorphic=True)
expn: Op = Special("expn", None, _d_expn, kernel=_expn)
ellipk: Op = Special(
    "ellipk", lambda a: _d_ellipk(a, subtract(1, a)), kernel=lambda xp, m: _elliptic(xp, 1 - m)[0]
)
ellipkm1: Op = Special(
    "ellipkm1",
    lambda a: negative(_d_ellipk(subtract(1, a), a)),
    kernel=lambda xp, p: _elliptic(xp, p)[0],
)
ellipe: Op = Special("ellipe", _d_ellipe, kernel=lambda xp, m: _elliptic(xp, 1 - m)[1])
lambertw: Op = Unpromoted(
    "special.lambertw", lambda out: divide(exp(negative(out)), add(out, 1)), None, kernel=_lambertw
)
