"""`scipy.stats`: the private routines beneath `gaussian_kde` and `multivariate_normal`."""

import math
from typing import Any

import numpy as np

from xpgrad.dropin.numpy.operands import array_of, concrete
from xpgrad.dropin.scipy.registry import original, replaces
from xpgrad.tensors.functions import linalg
from xpgrad.tensors.functions.elementwise import exp, log, square
from xpgrad.tensors.functions.statistics import logsumexp
from xpgrad.tensors.tensor import Tensor


def _log_kernels(points: Any, xi: Any, cho_cov: Any) -> Tensor:
    """The logarithm of the Gaussian around each of the points, in a row for each xi."""
    low = array_of(cho_cov)
    centres, at = (linalg.solve_triangular(low, array_of(x).T, upper=False) for x in (points, xi))
    scale = log(low.diagonal()).sum() + len(low) / 2 * math.log(2 * math.pi)
    return -square(at[:, :, None] - centres[:, None]).sum(0) / 2 - scale


@replaces("stats._stats")
def gaussian_kernel_estimate(points: Any, values: Any, xi: Any, cho_cov: Any, dtype: Any) -> Tensor:
    return (exp(_log_kernels(points, xi, cho_cov)) @ values).astype(dtype)


@replaces("stats._stats")
def gaussian_kernel_estimate_log(
    points: Any, values: Any, xi: Any, cho_cov: Any, dtype: Any
) -> Tensor:
    terms = _log_kernels(points, xi, cho_cov)[..., None] + log(array_of(values))
    return logsumexp(terms, 1).astype(dtype)


@replaces("stats._multivariate")
def _PSD(M: Any, cond: Any = None, rcond: Any = None, lower: bool = True, **options: Any) -> Any:
    """SciPy whitens with eigenvectors, which have no derivative at a covariance such as the
    identity. A Cholesky factor whitens as well. At a lower rank, SciPy's own code is followed."""
    numbers = np.array(concrete(M, "A covariance"))
    factored = original("stats._multivariate", "_PSD")(numbers, cond, rcond, lower, **options)
    if factored.rank < len(numbers):
        return NotImplemented
    low = linalg.cholesky(array_of(M) if lower else array_of(M).T)
    factored._M, factored.U = array_of(M), linalg.inv(low).T
    factored.log_pdet = 2 * log(low.diagonal()).sum()
    return factored
