"""Formulas for the private ufuncs that the distributions of `scipy.stats` call."""

import math
import sys
from collections.abc import Callable
from typing import Any

from xpgrad.dropin.numpy.operands import concrete
from xpgrad.tensors.functions import elementwise as xp
from xpgrad.tensors.functions.special import distributions, formulas, scipy_backed
from xpgrad.tensors.functions.special import primitives as special
from xpgrad.tensors.functions.special.operands import formula
from xpgrad.tensors.tensor import Tensor, as_tensor
from xpgrad.transforms.custom_root import newton_steps
from xpgrad.transforms.grad import grad


def _over_beta(x: Tensor, i: Tensor, j: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """x^i (1 - x)^j / beta(a, b). At x = 0 and 1, logarithms would lose the derivative in x."""
    by_logs = xp.exp(special.xlogy(i, x) + special.xlog1py(j, -x) - special.betaln(a, b))
    direct = x**i * (1 - x) ** j / special.beta(a, b)
    return xp.where(((x == 0) | (x == 1)) & xp.isfinite(direct), direct, by_logs)


def _ncx2_pdf(x: Tensor, df: Tensor, nc: Tensor) -> Tensor:
    order = df / 2 - 1
    exponent = order / 2 * xp.log(x / nc) - (xp.sqrt(x) - xp.sqrt(nc)) ** 2 / 2
    return xp.exp(exponent) * special.ive(order, xp.sqrt(nc * x)) / 2


def _skewnorm_cdf(x: Tensor, centre: Tensor, scale: Tensor, shape: Tensor) -> Tensor:
    z = (x - centre) / scale
    return special.ndtr(z) - 2 * scipy_backed.owens_t(z, shape)


def _cauchy_ppf(p: Tensor, centre: Tensor, scale: Tensor) -> Tensor:
    tail = xp.where(p < 0.5, -1 / xp.tan(math.pi * p), 1 / xp.tan(math.pi * (1 - p)))
    return centre + scale * xp.where(abs(p - 0.5) < 0.25, xp.tan(math.pi * (p - 0.5)), tail)


def _inverse(name: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """SciPy's ufunc `name`, which finds the x where function(x, *parameters) equals y."""

    def inverse(y: Tensor, *parameters: Tensor) -> Tensor:
        ufunc = getattr(sys.modules["scipy.special._ufuncs"], name)
        x = as_tensor(ufunc(*concrete((y, *parameters), name)), y.device)
        slope = grad(lambda x: function(x, *parameters).sum())(x).detach()
        return newton_steps(lambda x: function(x, *parameters) - y, x, lambda r: r / slope)

    return inverse


_FORMULAS: dict[str, Callable[..., Any]] = {
    "_beta_pdf": lambda x, a, b: _over_beta(x, a - 1, b - 1, a, b),
    "_beta_ppf": lambda q, a, b: special.betaincinv(a, b, q),
    "_binom_pmf": lambda k, n, p: _over_beta(p, k, n - k, k + 1, n - k + 1) / (n + 1),
    "_binom_cdf": distributions.bdtr,
    "_binom_sf": distributions.bdtrc,
    "_nbinom_pmf": lambda k, n, p: _over_beta(p, n, k, n, k + 1) / (n + k),
    "_nbinom_cdf": lambda k, n, p: special.betainc(n, k + 1, p),
    "_nbinom_sf": lambda k, n, p: special.betaincc(n, k + 1, p),
    "_nbinom_mean": lambda n, p: n * (1 - p) / p,
    "_nbinom_variance": lambda n, p: n * (1 - p) / p**2,
    "_nbinom_skewness": lambda n, p: (2 - p) / xp.sqrt(n * (1 - p)),
    "_nbinom_kurtosis_excess": lambda n, p: 6 / n + p**2 / (n * (1 - p)),
    "_cauchy_ppf": _cauchy_ppf,
    "_cauchy_isf": lambda q, centre, scale: _cauchy_ppf(q, centre, -scale),
    "_ncx2_pdf": _ncx2_pdf,
    "_skewnorm_cdf": _skewnorm_cdf,
    "_skewnorm_ppf": _inverse("_skewnorm_ppf", _skewnorm_cdf),
    "_skewnorm_isf": _inverse("_skewnorm_isf", lambda x, c, s, a: _skewnorm_cdf(-x, -c, s, -a)),
    "tklmbda": _inverse("tklmbda", lambda p, a: formulas.boxcox(p, a) - formulas.boxcox1p(-p, a)),
    "_log1mexp": lambda x: xp.where(x < -1, xp.log1p(-xp.exp(x)), xp.log(-xp.expm1(x))),
}
FORMULAS = {name: formula(body) for name, body in _FORMULAS.items()}
