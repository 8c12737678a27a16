"""Distributions of classes and counts."""

import math
from typing import Self

from xpgrad import special
from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Shape
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.distributions.base import CONSTRAINTS, Distribution, as_floats
from xpgrad.nn import functional as F
from xpgrad.nn.functional.operands import wide_dtype
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions import random
from xpgrad.tensors.functions.inspection import finfo
from xpgrad.tensors.functions.manipulation import broadcast_to
from xpgrad.tensors.functions.selection import take_along_axis
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = ["Bernoulli", "Categorical", "OneHotCategorical", "Poisson"]


def _one_of(probs: ArrayLike, logits: ArrayLike) -> Tensor:
    if (probs is None) == (logits is None):
        raise ValueError("Give either probs or logits.")
    return as_floats(logits if probs is None else probs)[0]


def _clipped(probs: Tensor) -> Tensor:
    """As in PyTorch, probabilities stay off 0 and 1, so that their logarithms are finite.

    The limit is at least as fine as float32's, since bfloat16's would raise 0.001 to 0.008.
    """
    eps = float(finfo(dtype := wide_dtype(probs.dtype)).eps)
    return probs.astype(dtype, copy=False).clip(eps, 1 - eps)


def _times(p: Tensor, log: Tensor) -> Tensor:
    """p * log, where 0 * -inf is 0, as for a class whose logit is masked."""
    return p * fn.where((p == 0) & fn.isinf(log), 0, log)


def _kl_term(p: Tensor, log_p: Tensor, q: Tensor, log_q: Tensor) -> Tensor:
    """p log(p / q). A q of 0 was given as such if log_q is log(eps), and else has been rounded."""
    was_clipped = (q == 0) & (log_q > math.log(finfo(wide_dtype(q.dtype)).eps) - 0.5)
    return fn.where(was_clipped & (p > 0), math.inf, _times(p, log_p) - _times(p, log_q))


class Bernoulli(Distribution):
    """1 with probability `probs`, which is sigmoid(`logits`), and otherwise 0."""

    probs: Tensor
    logits: Tensor
    _support = "0 or 1"
    mean = property(lambda self: self.probs)
    mode = property(lambda self: (self.probs > 0.5).astype(self.probs.dtype))
    variance = property(lambda self: self.probs * (1 - self.probs))

    def __init__(
        self, probs: ArrayLike = None, logits: ArrayLike = None, validate_args: bool | None = None
    ) -> None:
        given = _one_of(probs, logits)
        if probs is None:
            self._set(validate_args, logits=(given, "a number"))
            self.probs = F.sigmoid(given)
        else:
            self._set(validate_args, probs=(given, "from 0 to 1"))
            self.logits = special.logit(_clipped(given)).astype(given.dtype, copy=False)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return (self._uniform(sample_shape) < self.probs).astype(self.probs.dtype)

    def _mean_log_prob(self, p: Tensor) -> Tensor:
        return _times(p, F.logsigmoid(self.logits)) + _times(1 - p, F.logsigmoid(-self.logits))

    def log_prob(self, value: ArrayLike) -> Tensor:
        return self._mean_log_prob(self._value(value))

    def entropy(self) -> Tensor:
        return -self._mean_log_prob(self.probs)

    def _kl(self, q: Self) -> Tensor:
        ones = self.probs, F.logsigmoid(self.logits), q.probs, F.logsigmoid(q.logits)
        zeros = 1 - self.probs, F.logsigmoid(-self.logits), 1 - q.probs, F.logsigmoid(-q.logits)
        return _kl_term(*ones) + _kl_term(*zeros)


class _Classes(Distribution):
    probs: Tensor
    logits: Tensor
    _is_one_hot = False

    def __init__(
        self, probs: ArrayLike = None, logits: ArrayLike = None, validate_args: bool | None = None
    ) -> None:
        given = _one_of(probs, logits)
        if probs is None:
            self._set(validate_args, 1, logits=(F.log_softmax(given, -1), "a number"))
            self.probs = fn.exp(self.logits)
        else:
            self._set(validate_args, 1, probs=(given, "at least 0"))
            total = given.sum(-1, keepdims=True)
            self._require(lambda x: (x > 0) & fn.isfinite(x), total, "the sum of probs", "positive")
            self.probs = given / total
            self.logits = fn.log(_clipped(self.probs)).astype(given.dtype, copy=False)
        self.event_shape = self.event_shape if self._is_one_hot else ()

    def _encoded(self, classes: Tensor) -> Tensor:
        count, dtype = self.probs.shape[-1], self.probs.dtype
        return F.one_hot(classes, count).astype(dtype) if self._is_one_hot else classes

    mode = property(lambda self: self._encoded(self.probs.argmax(-1)))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        logits = fn.where(self.probs > 0, self.logits, -math.inf)
        return self._encoded(random.categorical(logits, size=(*sample_shape, *self.batch_shape)))

    def _logits_at(self, classes: Tensor) -> Tensor:
        shape = broadcast_shapes(classes.shape, self.batch_shape)
        logits = broadcast_to(self.logits, (*shape, self.logits.shape[-1]))
        return take_along_axis(logits, broadcast_to(classes, shape)[..., None])[..., 0]

    def entropy(self) -> Tensor:
        return -_times(self.probs, self.logits).sum(-1)

    def _kl(self, q: Self) -> Tensor:
        if (ours := self.probs.shape[-1]) != (theirs := q.probs.shape[-1]):
            raise ShapeError(f"One distribution has {ours} classes, and the other {theirs}.")
        return _kl_term(self.probs, self.logits, q.probs, q.logits).sum(-1)


class Categorical(_Classes):
    """A class number, in proportion to `probs` or to exp(`logits`) on the last axis."""

    def log_prob(self, value: ArrayLike) -> Tensor:
        x, count = as_tensor(value, self.logits.device), self.logits.shape[-1]
        self._require(lambda x: CONSTRAINTS["a count"](x) & (x < count), x, "the value", "a class")
        return self._logits_at(x.astype(dtypes.int64))


class OneHotCategorical(_Classes):
    """`Categorical`, with each class as a vector of zeros and a single one."""

    _support, _is_one_hot = "one-hot", True
    mean = property(lambda self: self.probs)
    variance = property(lambda self: self.probs * (1 - self.probs))

    def log_prob(self, value: ArrayLike) -> Tensor:
        return self._logits_at(self._value(value).argmax(-1))


class Poisson(Distribution):
    """The count k has probability rate^k exp(-rate) / k!."""

    rate: Tensor
    _support = "a count"
    mean = variance = property(lambda self: self.rate)

    def __init__(self, rate: ArrayLike, validate_args: bool | None = None) -> None:
        self._set(validate_args, rate=(rate, "at least 0"))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        # Invert the cdf by bisection, around a Cornish-Fisher estimate that is less than 16 off.
        u, rate = self._uniform(sample_shape), self.rate.detach().astype(dtypes.float64)
        z = special.ndtri(u)
        below = fn.maximum(fn.floor(rate + fn.sqrt(rate) * z + (z * z - 1) / 6) - 16, -1)
        for step in (16, 8, 4, 2, 1):
            below = fn.where(special.pdtr(below + step, rate) < u, below + step, below)
        return (below + 1).astype(self.rate.dtype)

    def log_prob(self, value: ArrayLike) -> Tensor:
        # These large terms nearly cancel, and 16 bits would round the count itself.
        k, rate = as_floats(value, self.rate.astype(wide_dtype(self.rate.dtype), copy=False))
        return special.xlogy(self._value(k), rate) - rate - special.gammaln(k + 1)

    def _kl(self, q: Self) -> Tensor:
        return special.kl_div(self.rate, q.rate)
