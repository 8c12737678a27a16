"""The special functions that are ops, with their close relatives."""

import math
from typing import Any

from xpgrad.core.boxes import ArrayLike, Axes, Box
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.ops import pointwise
from xpgrad.ops.checks import anywhere
from xpgrad.ops.special import bessel, incomplete, integrals, logs, normal
from xpgrad.ops.special import gamma as gammas
from xpgrad.tensors.functions import elementwise as xp
from xpgrad.tensors.functions.manipulation import broadcast_arrays
from xpgrad.tensors.functions.special.formulas import sindg
from xpgrad.tensors.functions.special.operands import formula, no_derivative_in, primitive
from xpgrad.tensors.functions.statistics import logsumexp as _logsumexp
from xpgrad.tensors.tensor import Tensor, apply, as_tensor

__all__ = [
    "beta", "betainc", "betaincc", "betainccinv", "betaincinv", "betaln", "binom", "digamma",
    "ellipe", "ellipk", "ellipkm1", "entr", "erf", "erfc", "erfcinv", "erfcx", "erfinv", "exp1",
    "expi", "expit", "expn", "gamma", "gammainc", "gammaincc", "gammainccinv", "gammaincinv",
    "gammaln", "gammasgn", "i0", "i0e", "i1", "i1e", "iv", "ive", "j0", "j1", "jv", "k0", "k0e",
    "k1", "k1e", "kn", "kv", "kve", "lambertw", "log_expit", "log_ndtr", "log_softmax", "loggamma",
    "logit", "logsumexp", "multigammaln", "ndtr", "ndtri", "ndtri_exp", "poch", "polygamma", "psi",
    "rel_entr", "rgamma", "softmax", "stdtr", "stdtrit", "xlog1py", "xlogy", "y0", "y1", "yn", "yv",
    "zeta", "zetac",
]  # fmt: skip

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


def lambertw(z: ArrayLike, k: ArrayLike = 0, tol: float = 1e-8) -> Tensor:
    """The complex w with w exp(w) = z, on branch k. It is found to full precision for any `tol`."""
    return apply(integrals.lambertw, as_tensor(z), k)


# Gamma and zeta


@formula
def polygamma(n: Tensor, x: Tensor) -> Tensor:
    """The n-th derivative of `digamma`."""
    order = n.detach()
    higher = -((-1.0) ** order) * gamma(order + 1) * apply(gammas.zeta, order.clip(1) + 1, x)
    value = xp.where(n == 0, digamma(x), xp.where(n < 0, math.nan, higher))
    return no_derivative_in(value, n, "polygamma", "order")


def multigammaln(a: ArrayLike, d: ArrayLike) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension d."""
    if d != int(d) or d < 1:
        raise ValueError(f"The dimension d must be a positive integer, not {d}.")
    a, d = as_tensor(a), int(d)
    if anywhere((a <= (d - 1) / 2)._share(), only_to_refuse=True):
        raise ValueError(f"multigammaln needs every a to exceed (d - 1) / 2 = {(d - 1) / 2}.")
    return sum((gammaln(a - j / 2) for j in range(1, d)), gammaln(a)) + d * (d - 1) / 4 * math.log(
        math.pi
    )


def zeta(x: ArrayLike, q: ArrayLike = None) -> Tensor:
    """The sum of 1 / (k + q)^x over k >= 0. Without `q`, Riemann's function, for any real x."""
    return zetac(x) + 1 if q is None else _hurwitz(x, q)


@formula
def _hurwitz(x: Tensor, q: Tensor) -> Tensor:
    if not isinstance(x._borrow(), Box):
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


# Sums of exponentials


def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Any:
    """log(sum(b * exp(a))), without overflow. With `return_sign`, log |sum| and the sum's sign."""
    if b is None and not return_sign:
        return _logsumexp(a, axis, keepdims=keepdims)
    a, b = formula(broadcast_arrays)(a, 1 if b is None else b)
    with ignore_fp_errors():
        peak = _logsumexp(xp.where(b == 0, -math.inf, a.real.detach()), axis, keepdims=True)
        peak = xp.where(xp.isfinite(peak), peak, 0)
        total = apply(pointwise.chain, b, xp.exp(a - peak)).sum(axis, keepdims=keepdims)
        logs = xp.log(abs(total) if return_sign else total) + peak.reshape(total.shape)
    return (logs, xp.sign(total)) if return_sign else logs


def log_softmax(x: ArrayLike, axis: Axes = None) -> Tensor:
    """x - logsumexp(x), over some axes or over all."""
    x = as_tensor(x)
    with ignore_fp_errors():
        shifted = x - x.detach().max(axis, keepdims=True)
    return shifted - _logsumexp(shifted, axis, keepdims=True)


def softmax(x: ArrayLike, axis: Axes = None) -> Tensor:
    """exp(x) / sum(exp(x)), over some axes or over all."""
    return xp.exp(log_softmax(x, axis))
