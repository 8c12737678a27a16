"""The special functions that are ops, and short formulas of them."""

import math
from typing import Any

from xpgrad.core.boxes import Box, Value
from xpgrad.core.dtypes import quietly
from xpgrad.ops import elementary, pointwise
from xpgrad.ops.special import bessel, incomplete, integrals, logs, normal
from xpgrad.ops.special import gamma as gammas
from xpgrad.ops.special.family import near_zero
from xpgrad.tensors import elementwise as xp
from xpgrad.tensors.manipulation import broadcast_arrays
from xpgrad.tensors.special.operands import formula, primitive
from xpgrad.tensors.statistics import logsumexp as _logsumexp
from xpgrad.tensors.tensor import Tensor, apply, as_tensor, wrap

__all__ = [
    "beta", "betainc", "betaincc", "betainccinv", "betaincinv", "betaln", "binom", "boxcox",
    "boxcox1p", "cbrt", "cosdg", "cosm1", "digamma", "ellipe", "ellipk", "ellipkm1", "entr", "erf",
    "erfc", "erfcinv", "erfcx", "erfinv", "exp1", "exp2", "exp10", "expi", "expit", "expm1", "expn",
    "exprel", "gamma", "gammainc", "gammaincc", "gammainccinv", "gammaincinv", "gammaln",
    "gammasgn", "huber", "i0", "i0e", "i1", "i1e", "inv_boxcox", "inv_boxcox1p", "iv", "ive", "j0",
    "j1", "jv", "k0", "k0e", "k1", "k1e", "kl_div", "kn", "kv", "kve", "lambertw", "log1p",
    "log_expit", "log_ndtr", "log_softmax", "loggamma", "logit", "logsumexp", "multigammaln",
    "ndtr", "ndtri", "ndtri_exp", "poch", "polygamma", "powm1", "pseudo_huber", "psi", "rel_entr",
    "rgamma", "sinc", "sindg", "softmax", "softplus", "stdtr", "stdtrit", "xlog1py", "xlogy", "y0",
    "y1", "yn", "yv", "zeta", "zetac",
]  # fmt: skip

EXPREL_SERIES = [1 / math.factorial(k + 1) for k in range(18)]
LOGREL_SERIES = [(-1) ** k / (k + 1) for k in range(18)]
SINC_SERIES = [(0, 1, 0, -1)[(k + 1) % 4] / math.factorial(k + 1) for k in range(19)]

erf, erfc, erfcx = primitive(normal.erf), primitive(normal.erfc), primitive(normal.erfcx)
erfinv, erfcinv = primitive(normal.erfinv, "y"), primitive(normal.erfcinv, "y")
ndtr, log_ndtr = primitive(normal.ndtr), primitive(normal.log_ndtr)
ndtri, ndtri_exp = primitive(normal.ndtri, "p"), primitive(normal.ndtri_exp, "y")

gamma, rgamma = primitive(gammas.gamma), primitive(gammas.rgamma)
gammaln, gammasgn = primitive(gammas.gammaln), primitive(gammas.gammasgn)
loggamma = primitive(gammas.loggamma)
digamma = psi = primitive(gammas.digamma)
beta, betaln = primitive(gammas.beta, "a, b"), primitive(gammas.betaln, "a, b")
binom, poch = primitive(gammas.binom, "n, k"), primitive(gammas.poch, "z, m")

gammainc = primitive(incomplete.gammainc, "a, x")
gammaincc = primitive(incomplete.gammaincc, "a, x")
gammaincinv = primitive(incomplete.gammaincinv, "a, y")
gammainccinv = primitive(incomplete.gammainccinv, "a, y")
betainc = primitive(incomplete.betainc, "a, b, x")
betaincc = primitive(incomplete.betaincc, "a, b, x")
betaincinv = primitive(incomplete.betaincinv, "a, b, y")
betainccinv = primitive(incomplete.betainccinv, "a, b, y")
stdtr, stdtrit = primitive(incomplete.stdtr, "df, t"), primitive(incomplete.stdtrit, "df, p")

expit, log_expit, logit = primitive(logs.expit), primitive(logs.log_expit), primitive(logs.logit)
xlogy, xlog1py = primitive(logs.xlogy, "x, y"), primitive(logs.xlog1py, "x, y")
entr, rel_entr = primitive(logs.entr), primitive(logs.rel_entr, "x, y")

jv, j0, j1 = primitive(bessel.jv, "v, x"), primitive(bessel.j0), primitive(bessel.j1)
yv, y0, y1 = primitive(bessel.yv, "v, x"), primitive(bessel.y0), primitive(bessel.y1)
iv, i0, i1 = primitive(bessel.iv, "v, x"), primitive(bessel.i0), primitive(bessel.i1)
kv, k0, k1 = primitive(bessel.kv, "v, x"), primitive(bessel.k0), primitive(bessel.k1)
ive, i0e, i1e = primitive(bessel.ive, "v, x"), primitive(bessel.i0e), primitive(bessel.i1e)
kve, k0e, k1e = primitive(bessel.kve, "v, x"), primitive(bessel.k0e), primitive(bessel.k1e)

exp1, expi = primitive(integrals.exp1), primitive(integrals.expi)
ellipk, ellipe = primitive(integrals.ellipk, "m"), primitive(integrals.ellipe, "m")
ellipkm1 = primitive(integrals.ellipkm1, "p")


@formula
def expn(n: Tensor, x: Tensor) -> Tensor:
    """The exponential integral of integer order n."""
    return apply(integrals.expn, xp.trunc(n), x)


@formula
def yn(n: Tensor, x: Tensor) -> Tensor:
    """`yv` of an integer order."""
    return yv(xp.trunc(n), x)


@formula
def kn(n: Tensor, x: Tensor) -> Tensor:
    """`kv` of an integer order."""
    return kv(xp.trunc(n), x)


def lambertw(z: Any, k: Any = 0, tol: float = 1e-8) -> Tensor:
    """The complex w with w exp(w) = z, on branch k. It is found to full precision for any `tol`."""
    return apply(integrals.lambertw, as_tensor(z), k)


# Gamma and zeta


@formula
def polygamma(n: Tensor, x: Tensor) -> Tensor:
    """The n-th derivative of `digamma`."""
    n = n.detach()
    higher = -((-1.0) ** n) * gamma(n + 1) * apply(gammas.zeta, xp.maximum(n, 1) + 1, x)
    return xp.where(n == 0, digamma(x), xp.where(n < 0, math.nan, higher))


def multigammaln(a: Any, d: Any) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension d."""
    if d != int(d) or d < 1:
        raise ValueError(f"The dimension d must be a positive integer, not {d}.")
    a, d = as_tensor(a), int(d)
    if (a <= (d - 1) / 2).any():
        raise ValueError(f"multigammaln needs every a to exceed (d - 1) / 2 = {(d - 1) / 2}.")
    return sum((gammaln(a - j / 2) for j in range(1, d)), gammaln(a)) + d * (d - 1) / 4 * math.log(
        math.pi
    )


def zeta(x: Any, q: Any = None) -> Tensor:
    """The sum of 1 / (k + q)^x over k >= 0. Without `q`, Riemann's function, for any real x."""
    return zetac(x) + 1 if q is None else _hurwitz(x, q)


@formula
def _hurwitz(x: Tensor, q: Tensor) -> Tensor:
    if not isinstance(x._peek(), Box):
        return apply(gammas.zeta, x, q)
    is_smooth = (x > 1) & (q > 0)
    elsewhere = apply(gammas.zeta, x.detach(), q)
    return xp.where(is_smooth, apply(gammas.euler_maclaurin, x, q), elsewhere)


@formula
def zetac(x: Tensor) -> Tensor:
    """zeta(x) - 1."""
    if x.dtype.kind == "c":
        raise TypeError(f"zeta takes real numbers, not {x.dtype}.")
    is_left = x < -0.5
    s = xp.where(is_left, 1 - x, x).clip(max=1100)  # further on, the sum underflows
    right = apply(gammas.euler_maclaurin, s, 2)
    factor = 2 * xp.exp(gammaln(s) - s * math.log(math.tau)) * sindg(90 * x)
    return xp.where(is_left, factor * (right + 1) - 1, right)


# Elementary functions, in forms that stay accurate


def _ratio_to_argument(function: Any, x: Tensor, radius: float, series: list[float]) -> Tensor:
    def ratio(value: Value) -> Value:
        return pointwise.divide(function(value), value)

    return wrap(near_zero(x._read(), radius, series, ratio))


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
    ratio = _ratio_to_argument(elementary.expm1, x, 0.5, EXPREL_SERIES)
    return xp.where(x == math.inf, x, ratio)


@formula
def sinc(x: Tensor) -> Tensor:
    """sin(pi x) / (pi x), which is 1 at zero."""
    return _ratio_to_argument(elementary.sin, math.pi * x, 0.5, SINC_SERIES)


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
    polished = root + (x / root**2 - root) / 3  # as 1 / 3 was rounded
    return xp.where(xp.isfinite(polished), polished, root)


@formula
def powm1(x: Tensor, y: Tensor) -> Tensor:
    """x^y - 1."""
    exponent = y * xp.log(x)
    return xp.where(abs(exponent) < 1, xp.expm1(exponent), x**y - 1)


@formula
def softplus(x: Tensor) -> Tensor:
    """log(1 + exp(x))."""
    return -log_expit(-x)


def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """log(sum(b * exp(a))), without overflow. With `return_sign`, log |sum| and the sum's sign."""
    if b is None and not return_sign:
        return _logsumexp(a, axis, keepdims=keepdims)
    a, b = formula(broadcast_arrays)(a, 1 if b is None else b)
    with quietly():
        peak = _logsumexp(xp.where(b == 0, -math.inf, a.real.detach()), axis, keepdims=True)
        peak = xp.where(xp.isfinite(peak), peak, 0)
        total = apply(pointwise.chain, b, xp.exp(a - peak)).sum(axis, keepdims=keepdims)
        logs = xp.log(abs(total) if return_sign else total) + peak.reshape(total.shape)
    return (logs, xp.sign(total)) if return_sign else logs


def log_softmax(x: Any, axis: Any = None) -> Tensor:
    """x - logsumexp(x), over some axes or over all."""
    x = as_tensor(x)
    with quietly():
        shifted = x - x.detach().max(axis, keepdims=True)
    return shifted - _logsumexp(shifted, axis, keepdims=True)


def softmax(x: Any, axis: Any = None) -> Tensor:
    """exp(x) / sum(exp(x)), over some axes or over all."""
    return xp.exp(log_softmax(x, axis))


# Losses, and the Box-Cox transformation


@formula
def kl_div(x: Tensor, y: Tensor) -> Tensor:
    """x log(x / y) - x + y."""
    entropy = rel_entr(x, y)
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
    """Through `exprel`, the slope in lmbda also holds at lmbda = 0."""
    at_end = xp.where(lmbda == 0, logarithm, xp.expm1(lmbda * logarithm) / lmbda)
    return xp.where(xp.isinf(logarithm), at_end, logarithm * exprel(lmbda * logarithm))


def _log_of_inverse(y: Tensor, lmbda: Tensor) -> Tensor:
    at_end = xp.where(lmbda == 0, y, xp.log1p(lmbda * y) / lmbda)
    ratio = _ratio_to_argument(elementary.log1p, lmbda * y, 0.1, LOGREL_SERIES)
    return xp.where(xp.isinf(y), at_end, y * ratio)


@formula
def boxcox(x: Tensor, lmbda: Tensor) -> Tensor:
    """(x^lmbda - 1) / lmbda, which is log(x) at lmbda = 0."""
    at_zero = xp.where(lmbda == 0, -math.inf, (x**lmbda - 1) / lmbda)  # which keeps the slope in x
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
