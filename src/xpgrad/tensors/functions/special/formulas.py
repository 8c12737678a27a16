"""Elementary functions in forms that stay accurate, robust losses, and Box-Cox transformations."""

import math

from xpgrad.core.op import Op
from xpgrad.ops import elementary
from xpgrad.ops.special import base, logs
from xpgrad.tensors.functions import elementwise as xp
from xpgrad.tensors.functions.special.operands import formula
from xpgrad.tensors.tensor import Tensor, apply, wrap

__all__ = [
    "boxcox", "boxcox1p", "cbrt", "cosdg", "cosm1", "cotdg", "exp2", "exp10", "expm1", "exprel",
    "huber", "inv_boxcox", "inv_boxcox1p", "kl_div", "log1p", "powm1", "pseudo_huber", "radian",
    "sinc", "sindg", "softplus", "tandg",
]  # fmt: skip


def _over_argument(function: Op, x: Tensor, radius: float, series: list[float]) -> Tensor:
    return wrap(base.over_argument(function, x._share(), radius, series))


@formula
def expm1(x: Tensor) -> Tensor:
    """exp(x) - 1."""
    return xp.expm1(x)


@formula
def log1p(x: Tensor) -> Tensor:
    """log(1 + x)."""
    return xp.log1p(x)


@formula
def exprel(x: Tensor) -> Tensor:
    """(exp(x) - 1) / x, which is 1 at zero."""
    ratio = _over_argument(elementary.expm1, x, 0.5, base.EXPM1_RATIO_SERIES)
    return xp.where(x == math.inf, x, ratio)


@formula
def sinc(x: Tensor) -> Tensor:
    """sin(pi x) / (pi x), which is 1 at zero."""
    return _over_argument(elementary.sin, math.pi * x, 0.5, base.SIN_RATIO_SERIES)


@formula
def cosm1(x: Tensor) -> Tensor:
    """cos(x) - 1."""
    return -2 * xp.sin(x / 2) ** 2


@formula
def sindg(x: Tensor) -> Tensor:
    """The sine of an angle in degrees."""
    turns = xp.round(x / 180)
    return xp.sin((x - 180 * turns) * (math.pi / 180)) * (1 - 2 * (turns % 2))


@formula
def cosdg(x: Tensor) -> Tensor:
    """The cosine of an angle in degrees."""
    return sindg(90 - x)


@formula
def tandg(x: Tensor) -> Tensor:
    """The tangent of an angle in degrees."""
    return xp.where(cosdg(x) == 0, math.inf, sindg(x) / cosdg(x))


@formula
def cotdg(x: Tensor) -> Tensor:
    """The cotangent of an angle in degrees."""
    return xp.where(sindg(x) == 0, math.inf, cosdg(x) / sindg(x))


@formula
def radian(degrees: Tensor, minutes: Tensor, seconds: Tensor) -> Tensor:
    """An angle in radians."""
    return ((degrees * 60 + minutes) * 60 + seconds) * (math.pi / 648_000)


@formula
def exp2(x: Tensor) -> Tensor:
    """2^x."""
    return 2**x


@formula
def exp10(x: Tensor) -> Tensor:
    """10^x."""
    return 10**x


@formula
def cbrt(x: Tensor) -> Tensor:
    """The real cube root."""
    sign = xp.where(x < 0, -1, 1).astype(x.dtype)
    root = sign * (sign * x) ** (1 / 3)
    polished = root + (x / root**2 - root) / 3  # a Newton step, because 1 / 3 was rounded
    return xp.where(xp.isfinite(polished), polished, root)


@formula
def powm1(x: Tensor, y: Tensor) -> Tensor:
    """x^y - 1."""
    exponent = y * xp.log(x)
    return xp.where(abs(exponent) < 1, xp.expm1(exponent), x**y - 1)


@formula
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x))."""
    return -apply(logs.log_expit, -x)


@formula
def kl_div(x: Tensor, y: Tensor) -> Tensor:
    """x log(x / y) - x + y."""
    entropy = apply(logs.rel_entr, x, y)
    return xp.where((x < 0) | (y < 0), math.inf, entropy - x + y)


@formula
def huber(delta: Tensor, r: Tensor) -> Tensor:
    """r^2 / 2 up to |r| = delta, and a straight line from there."""
    loss = xp.where(abs(r) <= delta, r * r / 2, delta * (abs(r) - delta / 2))
    return xp.where(delta < 0, math.inf, loss)


@formula
def pseudo_huber(delta: Tensor, r: Tensor) -> Tensor:
    """delta^2 (sqrt(1 + (r / delta)^2) - 1)."""
    loss = delta * r * (r / (xp.hypot(delta, r) + delta))
    cases = xp.where(xp.isinf(r), delta * abs(r), loss)
    return xp.where(delta < 0, math.inf, xp.where((delta == 0) & ~xp.isfinite(cases), 0, cases))


def _boxcox_of_log(logarithm: Tensor, lmbda: Tensor) -> Tensor:
    """Through `exprel`, the derivative by lmbda is right even at lmbda = 0."""
    at_end = xp.where(lmbda == 0, logarithm, xp.expm1(lmbda * logarithm) / lmbda)
    return xp.where(xp.isinf(logarithm), at_end, logarithm * exprel(lmbda * logarithm))


def _log_of_inverse(y: Tensor, lmbda: Tensor) -> Tensor:
    at_end = xp.where(lmbda == 0, y, xp.log1p(lmbda * y) / lmbda)
    ratio = _over_argument(elementary.log1p, lmbda * y, 0.1, base.LOG1P_RATIO_SERIES)
    return xp.where(xp.isinf(y), at_end, y * ratio)


@formula
def boxcox(x: Tensor, lmbda: Tensor) -> Tensor:
    """(x^lmbda - 1) / lmbda, which is log(x) at lmbda = 0."""
    at_zero = xp.where(lmbda == 0, -math.inf, (x**lmbda - 1) / lmbda)  # differentiable by x
    return xp.where(x == 0, at_zero, _boxcox_of_log(xp.log(x), lmbda))


@formula
def boxcox1p(x: Tensor, lmbda: Tensor) -> Tensor:
    """boxcox(1 + x, lmbda)."""
    return xp.where(x == -1, boxcox(1 + x, lmbda), _boxcox_of_log(xp.log1p(x), lmbda))


@formula
def inv_boxcox(y: Tensor, lmbda: Tensor) -> Tensor:
    """The x with boxcox(x, lmbda) = y."""
    return xp.exp(_log_of_inverse(y, lmbda))


@formula
def inv_boxcox1p(y: Tensor, lmbda: Tensor) -> Tensor:
    """The x with boxcox1p(x, lmbda) = y."""
    return xp.expm1(_log_of_inverse(y, lmbda))
