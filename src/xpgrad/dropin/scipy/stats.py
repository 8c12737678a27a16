"""`scipy.stats`: the private routines beneath `gaussian_kde` and `multivariate_normal`."""

import math
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.dropin.numpy.operands import array_of, concrete
from xpgrad.dropin.scipy.registry import original, replaces
from xpgrad.tensors.functions import linalg
from xpgrad.tensors.functions.elementwise import exp, log, square
from xpgrad.tensors.functions.statistics import logsumexp
from xpgrad.tensors.tensor import Tensor


def _log_kernels(points: ArrayLike, xi: ArrayLike, cho_cov: ArrayLike) -> Tensor:
    """out[i, j] is the log density at xi[i] of the Gaussian that is centred on points[j]."""
    low = array_of(cho_cov)
    centres, at = (linalg.solve_triangular(low, array_of(x).T, upper=False) for x in (points, xi))
    scale = log(low.diagonal()).sum() + len(low) / 2 * math.log(2 * math.pi)
    return -square(at[:, :, None] - centres[:, None]).sum(0) / 2 - scale


@replaces("stats._stats")
def gaussian_kernel_estimate(
    points: ArrayLike, values: ArrayLike, xi: ArrayLike, cho_cov: ArrayLike, dtype: DTypeLike
) -> Tensor:
    return (exp(_log_kernels(points, xi, cho_cov)) @ values).astype(dtype)


@replaces("stats._stats")
def gaussian_kernel_estimate_log(
    points: ArrayLike, values: ArrayLike, xi: ArrayLike, cho_cov: ArrayLike, dtype: DTypeLike
) -> Tensor:
    terms = _log_kernels(points, xi, cho_cov)[..., None] + log(array_of(values))
    return logsumexp(terms, 1).astype(dtype)


@replaces("stats._multivariate")
def _PSD(
    M: ArrayLike, cond: Any = None, rcond: ArrayLike = None, lower: bool = True, **options: Any
) -> Any:
    """Whiten a covariance by its Cholesky factor. SciPy uses eigenvectors, which have no derivative
    at repeated eigenvalues, as in the identity. A singular matrix runs SciPy's code.
    """
    numbers = np.array(concrete(M, "A covariance"))
    factored = original("stats._multivariate", "_PSD")(numbers, cond, rcond, lower, **options)
    if factored.rank < len(numbers):
        return NotImplemented
    low = linalg.cholesky(array_of(M) if lower else array_of(M).T)
    factored._M, factored.U = array_of(M), linalg.inv(low).T
    factored.log_pdet = 2 * log(low.diagonal()).sum()
    return factored
