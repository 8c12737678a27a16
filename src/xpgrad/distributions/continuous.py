"""Distributions of real numbers and vectors. All have `rsample`."""

import math
from typing import Any, Self

from xpgrad import linalg, special
from xpgrad.amp import autocast
from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Shape
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.distributions.base import Distribution, as_floats
from xpgrad.nn.functional import softmax
from xpgrad.nn.functional.operands import wide_dtype
from xpgrad.special import digamma, gammaln, xlogy
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions import random
from xpgrad.tensors.functions.inspection import finfo
from xpgrad.tensors.functions.manipulation import broadcast_to, stack
from xpgrad.tensors.functions.selection import triu
from xpgrad.tensors.tensor import Tensor

__all__ = [
    "Beta", "Dirichlet", "Exponential", "Gamma", "Laplace", "MultivariateNormal", "Normal",
    "Uniform",
]  # fmt: skip

LOG_ROOT_2PI = math.log(2 * math.pi) / 2


class _Continuous(Distribution):
    """Samples come from the inverse of the cdf, unless a subclass has a quicker way."""

    has_rsample = True

    def rsample(self: Any, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(self._uniform(sample_shape)).astype(self._like.dtype)

    def _normal(self, sample_shape: Shape) -> Tensor:
        shape, x = self._extended_shape(sample_shape), self._like
        return random.normal(size=shape, dtype=wide_dtype(x.dtype), device=x.device).astype(x.dtype)


class _LocationScale(_Continuous):
    loc: Tensor
    scale: Tensor
    mean = mode = property(lambda self: self.loc)

    def __init__(self, loc: ArrayLike, scale: ArrayLike, validate_args: bool | None = None) -> None:
        self._set(validate_args, loc=(loc, "a number"), scale=(scale, "positive"))

    def _standardized(self, value: ArrayLike) -> Tensor:
        return (self._value(value) - self.loc) / self.scale


class Normal(_LocationScale):
    """The density is exp(-z^2 / 2) / (scale sqrt(2 pi)), for z = (x - loc) / scale."""

    variance = property(lambda self: self.scale**2)
    stddev = property(lambda self: self.scale)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self.scale * self._normal(sample_shape)

    def log_prob(self, value: ArrayLike) -> Tensor:
        return -0.5 * self._standardized(value) ** 2 - fn.log(self.scale) - LOG_ROOT_2PI

    def cdf(self, value: ArrayLike) -> Tensor:
        return special.ndtr(self._standardized(value))

    def icdf(self, value: ArrayLike) -> Tensor:
        return self.loc + self.scale * special.ndtri(self._value(value))

    def entropy(self) -> Tensor:
        return fn.log(self.scale) + (0.5 + LOG_ROOT_2PI)

    def _kl(self, q: Self) -> Tensor:
        ratio, distance = self.scale / q.scale, (self.loc - q.loc) / q.scale
        return (ratio**2 + distance**2 - 1) / 2 - fn.log(ratio)


class Laplace(_LocationScale):
    """The density is exp(-|x - loc| / scale) / (2 scale)."""

    variance = property(lambda self: 2 * self.scale**2)

    def log_prob(self, value: ArrayLike) -> Tensor:
        return -abs(self._standardized(value)) - fn.log(2 * self.scale)

    def icdf(self, value: ArrayLike) -> Tensor:
        u = 2 * self._value(value) - 1
        return self.loc - self.scale * fn.sign(u) * fn.log1p(-abs(u))

    def entropy(self) -> Tensor:
        return 1 + fn.log(2 * self.scale)

    def _kl(self, q: Self) -> Tensor:
        ratio, distance = self.scale / q.scale, abs(self.loc - q.loc)
        return distance / q.scale + ratio * fn.exp(-distance / self.scale) - fn.log(ratio) - 1


class Uniform(_Continuous):
    """Equal density from `low` to `high`."""

    low: Tensor
    high: Tensor
    mean = property(lambda self: (self.low + self.high) / 2)
    variance = property(lambda self: (self.high - self.low) ** 2 / 12)

    def __init__(self, low: ArrayLike, high: ArrayLike, validate_args: bool | None = None) -> None:
        self._set(validate_args, low=(low, "a number"), high=(high, "a number"))
        self._require(lambda x: x < self.high, self.low, "low", "below high")

    def log_prob(self, value: ArrayLike) -> Tensor:
        x = self._value(value)
        self._require(self._contains, x, "the value", "from low to high")
        return fn.where(self._contains(x), -self.entropy(), -math.inf)

    def _contains(self, x: Tensor) -> Tensor:
        return (self.low <= x) & (x <= self.high)

    def icdf(self, value: ArrayLike) -> Tensor:
        return self.low + self._value(value) * (self.high - self.low)

    def entropy(self) -> Tensor:
        return fn.log(self.high - self.low)

    def _kl(self, q: Self) -> Tensor:
        is_inside = q._contains(self.low) & q._contains(self.high)
        return fn.where(is_inside, q.entropy() - self.entropy(), math.inf)


class Gamma(_Continuous):
    """The density is proportional to x^(concentration - 1) exp(-rate x)."""

    concentration: Tensor
    rate: Tensor
    _support = "at least 0"
    mean = property(lambda self: self.concentration / self.rate)
    variance = property(lambda self: self.concentration / self.rate**2)

    def __init__(
        self, concentration: ArrayLike, rate: ArrayLike, validate_args: bool | None = None
    ) -> None:
        self._set(validate_args, concentration=(concentration, "positive"), rate=(rate, "positive"))

    def log_prob(self, value: ArrayLike) -> Tensor:
        x, a = self._value(value), self.concentration
        return a * fn.log(self.rate) + xlogy(a - 1, x) - self.rate * x - gammaln(a)

    def icdf(self, value: ArrayLike) -> Tensor:
        x = special.gammaincinv(self.concentration, self._value(value)) / self.rate
        return fn.maximum(x, float(finfo(self.rate.dtype).smallest_normal))  # keeps log(x) finite

    def entropy(self) -> Tensor:
        a = self.concentration
        return a - fn.log(self.rate) + gammaln(a) + (1 - a) * digamma(a)

    def _kl(self, q: Self) -> Tensor:
        a, b, ratio = self.concentration, q.concentration, q.rate / self.rate
        return (a - b) * digamma(a) + gammaln(b) - gammaln(a) + a * (ratio - 1) - b * fn.log(ratio)


class Exponential(Gamma):
    """The density is rate exp(-rate x): a gamma distribution with concentration 1."""

    def __init__(self, rate: ArrayLike, validate_args: bool | None = None) -> None:
        super().__init__(1, rate, validate_args)

    def icdf(self, value: ArrayLike) -> Tensor:
        return -fn.log1p(-self._value(value)) / self.rate


class Dirichlet(_Continuous):
    """Shares x that sum to 1, with a density proportional to prod(x^(concentration - 1))."""

    concentration: Tensor
    _support = "shares that sum to 1"
    _total = property(lambda self: self.concentration.sum(-1, keepdims=True))
    mean = property(lambda self: self.concentration / self._total)
    variance = property(lambda self: self.mean * (1 - self.mean) / (self._total + 1))

    def __init__(self, concentration: ArrayLike, validate_args: bool | None = None) -> None:
        self._set(validate_args, 1, concentration=(concentration, "positive"))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        # Normalize draws from Gamma(a). Those underflow for a small a, so work with the logarithm
        # of Gamma(a + 1) * u^(1 / a), which has the same distribution.
        a, limits = self.concentration.astype(dtypes.float64), finfo(self._like.dtype)
        logs = fn.log(special.gammaincinv(a + 1, self._uniform(sample_shape)))
        shares = softmax(logs + fn.log(self._uniform(sample_shape)) / a, -1)
        shares = shares.clip(float(limits.smallest_normal), 1 - float(limits.eps) / 2)
        return shares.astype(self._like.dtype)

    def _log_beta(self) -> Tensor:
        return gammaln(self.concentration).sum(-1) - gammaln(self.concentration.sum(-1))

    def _mean_log(self) -> Tensor:
        return digamma(self.concentration) - digamma(self._total)

    def log_prob(self, value: ArrayLike) -> Tensor:
        return xlogy(self.concentration - 1, self._value(value)).sum(-1) - self._log_beta()

    def entropy(self) -> Tensor:
        return self._log_beta() - ((self.concentration - 1) * self._mean_log()).sum(-1)

    def _kl(self, q: Self) -> Tensor:
        terms = (self.concentration - q.concentration) * self._mean_log()
        return terms.sum(-1) + q._log_beta() - self._log_beta()


class Beta(_Continuous):
    """The first share of a Dirichlet distribution with these two concentrations."""

    concentration1: Tensor
    concentration0: Tensor
    _support = "from 0 to 1"
    mean = property(lambda self: self._pair.mean[..., 0])
    variance = property(lambda self: self._pair.variance[..., 0])

    def __init__(
        self, concentration1: ArrayLike, concentration0: ArrayLike,
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        a, b = (concentration1, "positive"), (concentration0, "positive")
        self._set(validate_args, concentration1=a, concentration0=b)
        self._pair = Dirichlet(stack([self.concentration1, self.concentration0], -1), False)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._pair.rsample(sample_shape)[..., 0]

    def log_prob(self, value: ArrayLike) -> Tensor:
        x = self._value(value)
        return self._pair.log_prob(stack([x, 1 - x], -1))

    def entropy(self) -> Tensor:
        return self._pair.entropy()

    def _kl(self, q: Self) -> Tensor:
        return self._pair._kl(q._pair)


class MultivariateNormal(_Continuous):
    """loc + scale_tril @ z, for a standard normal vector z. Give one of the three matrices."""

    loc: Tensor
    mean = mode = property(lambda self: self.loc)
    variance = property(lambda self: (self.scale_tril**2).sum(-1))
    covariance_matrix = property(lambda self: self._scaled(self.scale_tril.mT))
    precision_matrix = property(lambda self: linalg.inv(self.covariance_matrix))

    def __init__(
        self, loc: ArrayLike, covariance_matrix: ArrayLike = None,
        precision_matrix: ArrayLike = None, scale_tril: ArrayLike = None,
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        given = [x for x in (covariance_matrix, precision_matrix, scale_tril) if x is not None]
        if len(given) != 1:
            raise ValueError("Give one of covariance_matrix, precision_matrix and scale_tril.")
        loc, matrix = as_floats(loc, *given)
        if matrix.ndim < 2 or matrix.shape[-2:] != 2 * loc.shape[-1:]:
            raise ShapeError(f"A loc of shape {loc.shape} does not fit a {matrix.shape} matrix.")
        loc = broadcast_to(loc, broadcast_shapes(loc.shape, matrix.shape[:-1]))
        self._set(validate_args, 1, loc=(loc, "a number"))
        if scale_tril is None:
            self._require(_is_symmetric, matrix, "the matrix", "symmetric")
            # Cholesky reads one triangle. With the mean of both, the gradient is symmetric too.
            matrix = (matrix + matrix.mT) / 2
            matrix = linalg.cholesky(matrix if precision_matrix is None else linalg.inv(matrix))
        else:
            self._require(_is_cholesky, matrix, "scale_tril", "lower, with a positive diagonal")
        self.scale_tril = broadcast_to(matrix, (*loc.shape, loc.shape[-1]))

    def _scaled(self, columns: Tensor) -> Tensor:
        with autocast(enabled=False):  # bfloat16 would round a correlation of 0.999 to 1
            return self.scale_tril @ columns

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self._scaled(self._normal(sample_shape)[..., None])[..., 0]

    def _whitened_squares(self, columns: Tensor) -> Tensor:
        return (linalg.solve_triangular(self.scale_tril, columns, upper=False) ** 2).sum((-2, -1))

    def _log_normalizer(self) -> Tensor:
        return (fn.log(linalg.diagonal(self.scale_tril)) + LOG_ROOT_2PI).sum(-1)

    def log_prob(self, value: ArrayLike) -> Tensor:
        offset = self._value(value) - self.loc
        return -self._whitened_squares(offset[..., None]) / 2 - self._log_normalizer()

    def entropy(self) -> Tensor:
        return self.event_shape[0] / 2 + self._log_normalizer()

    def _kl(self, q: Self) -> Tensor:
        return q._whitened_squares(self.scale_tril) / 2 - q.log_prob(self.loc) - self.entropy()


def _is_symmetric(matrix: Tensor) -> Tensor:
    return abs(matrix - matrix.mT) <= 1e-4 * abs(matrix).max((-2, -1), keepdims=True)


def _is_cholesky(matrix: Tensor) -> Tensor:
    return (triu(matrix, 1) == 0).all(-1) & (linalg.diagonal(matrix) > 0)
