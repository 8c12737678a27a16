"""Invertible functions, and the distribution of such a function of a random variable."""

import math
from collections.abc import Sequence
from typing import Any, Self

from xpgrad import special
from xpgrad.core.boxes import ArrayLike, Shape, is_number
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.distributions.base import Distribution, as_floats, sum_last
from xpgrad.distributions.continuous import Normal
from xpgrad.nn import functional as F
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions.creation import zeros_like
from xpgrad.tensors.functions.inspection import finfo
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = [
    "AffineTransform", "ExpTransform", "LogNormal", "SigmoidTransform", "TanhTransform",
    "Transform", "TransformedDistribution",
]  # fmt: skip


class Transform:
    """A subclass defines `_call`, `_inverse` and `log_abs_det_jacobian`.

    With `cache_size=1`, `inv` of the last result gives its input back, even where tanh saturates.
    """

    event_dim = 0  # how many of the last axes `log_abs_det_jacobian` sums over
    _call: Any
    _inverse: Any
    _cache_size = 0
    _last: tuple[Tensor, Tensor] | None = None

    def __init__(self, cache_size: int = 0) -> None:
        self._cache_size = cache_size

    def __call__(self, x: ArrayLike) -> Tensor:
        y = self._call(x := as_tensor(x))
        if self._cache_size:
            self._last = x, y
        return y

    def inv(self, y: ArrayLike) -> Tensor:
        """The input that gives `y`."""
        return self._last[0] if self._last and self._last[1] is y else self._inverse(as_tensor(y))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """log |dy / dx|, given an input and its result."""
        raise NotImplementedError(f"{type(self).__name__} has no log_abs_det_jacobian().")

    def forward_shape(self, shape: Shape) -> Shape:
        return shape


class ExpTransform(Transform):
    """y = exp(x)."""

    _call, _inverse = staticmethod(fn.exp), staticmethod(fn.log)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


class TanhTransform(Transform):
    """y = tanh(x)."""

    _call, _inverse = staticmethod(fn.tanh), staticmethod(fn.atanh)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return 2 * (math.log(2) - x + F.logsigmoid(2 * x))  # log(1 - y^2), even where y rounds to 1


class SigmoidTransform(Transform):
    """y = 1 / (1 + exp(-x))."""

    _call = staticmethod(F.sigmoid)

    def _inverse(self, y: Tensor) -> Tensor:
        limits = finfo(y.dtype)
        return special.logit(y.clip(float(limits.smallest_normal), 1 - float(limits.eps)))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return F.logsigmoid(x) + F.logsigmoid(-x)


class AffineTransform(Transform):
    """y = loc + scale * x."""

    def __init__(
        self, loc: ArrayLike, scale: ArrayLike, event_dim: int = 0, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = (x if is_number(x) else as_floats(x)[0] for x in (loc, scale))
        self.event_dim = event_dim

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return sum_last(fn.log(abs(self.scale + zeros_like(y))), self.event_dim)

    def forward_shape(self, shape: Shape) -> Shape:
        return broadcast_shapes(shape, *(getattr(x, "shape", ()) for x in (self.loc, self.scale)))


class TransformedDistribution(Distribution):
    """The distribution of a sample of `base_distribution`, after each transform in turn."""

    def __init__(
        self, base_distribution: Distribution, transforms: Transform | Sequence[Transform],
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        base, shape = base_distribution, base_distribution._extended_shape()
        self.transforms = [transforms] if isinstance(transforms, Transform) else list(transforms)
        for transform in self.transforms:
            shape = transform.forward_shape(shape)
        split = len(shape) - max([len(base.event_shape), *(t.event_dim for t in self.transforms)])
        if split < 0:
            raise ValueError(f"Samples of shape {shape} have too few axes for these transforms.")
        super().__init__(shape[:split], shape[split:], validate_args)
        batch = shape[: len(shape) - len(base.event_shape)]
        self.base_dist = base if batch == base.batch_shape else base.expand(batch)
        self.has_rsample = base.has_rsample

    _like = property(lambda self: getattr(self.base_dist, "_like", 0.0))

    def _forward(self, x: Tensor) -> Tensor:
        for transform in self.transforms:
            x = transform(x)
        return x

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with no_grad():
            return self._forward(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._forward(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: ArrayLike) -> Tensor:
        y, dims, terms = self._value(value), len(self.event_shape), []
        for transform in reversed(self.transforms):
            x = transform.inv(y)
            terms.append(sum_last(transform.log_abs_det_jacobian(x, y), dims - transform.event_dim))
            y = x
        base = self.base_dist
        return sum_last(base.log_prob(y), dims - len(base.event_shape)) - sum(terms)


class LogNormal(TransformedDistribution):
    """exp(x), for x from Normal(loc, scale)."""

    base_dist: Normal
    _support = "positive"
    loc = property(lambda self: self.base_dist.loc)
    scale = property(lambda self: self.base_dist.scale)
    mean = property(lambda self: fn.exp(self.loc + self.scale**2 / 2))
    variance = property(lambda self: fn.expm1(self.scale**2) * self.mean**2)

    def __init__(self, loc: ArrayLike, scale: ArrayLike, validate_args: bool | None = None) -> None:
        super().__init__(Normal(loc, scale, validate_args), ExpTransform(), validate_args)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc

    def _kl(self, q: Self) -> Tensor:
        return self.base_dist._kl(q.base_dist)
