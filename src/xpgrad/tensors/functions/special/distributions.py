"""Distribution functions and their inverses, from the incomplete gamma and beta functions."""

import math

from xpgrad.tensors.functions.elementwise import floor, trunc, where
from xpgrad.tensors.functions.special.operands import formula
from xpgrad.tensors.functions.special.primitives import (
    betainc,
    betaincc,
    betainccinv,
    betaincinv,
    gammainc,
    gammaincc,
    gammainccinv,
    gammaincinv,
)
from xpgrad.tensors.tensor import Tensor

__all__ = [
    "bdtr", "bdtrc", "bdtri", "chdtr", "chdtrc", "chdtri", "fdtr", "fdtrc", "fdtri", "gdtr",
    "gdtrc", "gdtrix", "nbdtr", "nbdtrc", "nbdtri", "pdtr", "pdtrc", "pdtri",
]  # fmt: skip


@formula
def chdtr(v: Tensor, x: Tensor) -> Tensor:
    """The probability that a chi-square variable with v degrees of freedom is at most x."""
    return gammainc(v / 2, x / 2)


@formula
def chdtrc(v: Tensor, x: Tensor) -> Tensor:
    """1 - chdtr(v, x)."""
    return gammaincc(v / 2, x / 2)


@formula
def chdtri(v: Tensor, p: Tensor) -> Tensor:
    """The x with chdtrc(v, x) = p."""
    return 2 * gammainccinv(v / 2, p)


@formula
def gdtr(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """The probability that a gamma variable of rate a and shape b is at most x."""
    return where(x < 0, math.nan, gammainc(b, a * x))


@formula
def gdtrc(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    """1 - gdtr(a, b, x)."""
    return where(x < 0, math.nan, gammaincc(b, a * x))


@formula
def gdtrix(a: Tensor, b: Tensor, p: Tensor) -> Tensor:
    """The x with gdtr(a, b, x) = p."""
    return gammaincinv(b, p) / a


def _f_tail(dfn: Tensor, dfd: Tensor, x: Tensor, is_left: bool) -> Tensor:
    """A tail of the F distribution, from the smaller of z and 1 - z, which is the more accurate."""
    direct, mirrored = (betainc, betaincc) if is_left else (betaincc, betainc)
    whole = dfn * x + dfd
    small, large = (
        direct(dfn / 2, dfd / 2, dfn * x / whole),
        mirrored(dfd / 2, dfn / 2, dfd / whole),
    )
    is_valid = (dfn > 0) & (dfd > 0) & (x >= 0)
    return where(is_valid, where(dfn * x < dfd, small, large), math.nan)


@formula
def fdtr(dfn: Tensor, dfd: Tensor, x: Tensor) -> Tensor:
    """The probability that an F variable is at most x."""
    return _f_tail(dfn, dfd, x, is_left=True)


@formula
def fdtrc(dfn: Tensor, dfd: Tensor, x: Tensor) -> Tensor:
    """1 - fdtr(dfn, dfd, x)."""
    return _f_tail(dfn, dfd, x, is_left=False)


@formula
def fdtri(dfn: Tensor, dfd: Tensor, p: Tensor) -> Tensor:
    """The x with fdtr(dfn, dfd, x) = p."""
    return dfd * betaincinv(dfn / 2, dfd / 2, p) / (dfn * betainccinv(dfd / 2, dfn / 2, p))


@formula
def pdtr(k: Tensor, m: Tensor) -> Tensor:
    """The probability that a Poisson variable of mean m is at most k."""
    return where(k < 0, math.nan, gammaincc(floor(k) + 1, m))


@formula
def pdtrc(k: Tensor, m: Tensor) -> Tensor:
    """1 - pdtr(k, m)."""
    return where(k < 0, math.nan, gammainc(floor(k) + 1, m))


@formula
def pdtri(k: Tensor, y: Tensor) -> Tensor:
    """The m with pdtr(k, m) = y."""
    return where((trunc(k) < 0) | (y >= 1), math.nan, gammainccinv(trunc(k) + 1, y))


@formula
def bdtr(k: Tensor, n: Tensor, p: Tensor) -> Tensor:
    """The probability of at most k successes in n trials."""
    k, n = floor(k), trunc(n)
    certain = (k == n) & (p >= 0) & (p <= 1)
    return where(k < 0, math.nan, where(certain, 1, betaincc(k + 1, n - k, p)))


@formula
def bdtrc(k: Tensor, n: Tensor, p: Tensor) -> Tensor:
    """1 - bdtr(k, n, p)."""
    k, n = floor(k), trunc(n)
    probability = where(k < 0, 1, where(k == n, 0, betainc(k + 1, n - k, p)))
    return where((k <= n) & (p >= 0) & (p <= 1), probability, math.nan)


@formula
def bdtri(k: Tensor, n: Tensor, y: Tensor) -> Tensor:
    """The p with bdtr(k, n, p) = y."""
    k, n = floor(k), trunc(n)
    return where((k >= 0) & (k < n), betainccinv(k + 1, n - k, y), math.nan)


@formula
def nbdtri(k: Tensor, n: Tensor, y: Tensor) -> Tensor:
    """The p with nbdtr(k, n, p) = y."""
    return where(trunc(k) < 0, math.nan, betaincinv(trunc(n), trunc(k) + 1, y))


@formula
def nbdtr(k: Tensor, n: Tensor, p: Tensor) -> Tensor:
    """The probability of at most k failures before the n-th success."""
    return where((trunc(k) < 0) | (n < 1), math.nan, betainc(trunc(n), trunc(k) + 1, p))


@formula
def nbdtrc(k: Tensor, n: Tensor, p: Tensor) -> Tensor:
    """1 - nbdtr(k, n, p)."""
    return where((trunc(k) < 0) | (n < 1), math.nan, betaincc(trunc(n), trunc(k) + 1, p))
