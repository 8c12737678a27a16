"""What all distributions share: shapes, checks of parameters and values, and `kl_divergence`."""

import copy
import itertools
from collections.abc import Callable
from typing import Any, Self

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Shape
from xpgrad.core.default_dtype import layer_dtype
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.ops.checks import anywhere
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions import random
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.functions.manipulation import broadcast_to
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor, as_tensor

CONSTRAINTS: dict[str, Callable[[Tensor], Tensor]] = {
    "a number": lambda x: x == x,
    "positive": lambda x: x > 0,
    "at least 0": lambda x: x >= 0,
    "from 0 to 1": lambda x: (x >= 0) & (x <= 1),
    "0 or 1": lambda x: (x == 0) | (x == 1),
    "a count": lambda x: (x >= 0) & (x == fn.floor(x)),
    "shares that sum to 1": lambda x: (x >= 0).all(-1) & _is_about_one(x.sum(-1), x.dtype),
    "one-hot": lambda x: ((x == 0) | (x == 1)).all(-1) & (x.sum(-1) == 1),
}


def _is_about_one(total: Tensor, dtype: dtypes.DType) -> Tensor:
    return abs(total - 1) < (1e-2 if dtypes.is_half(dtype) else 1e-4)


def as_floats(*given: ArrayLike) -> list[Tensor]:
    """Tensors of one floating-point dtype. Numbers and lists follow the arrays, or else layers."""
    arrays = [asarray(x) for x in given if isinstance(x, Tensor) or is_array(x)]
    floats = [x for x in arrays if dtypes.is_floating(x.dtype)]
    dtype = dtypes.promote(*floats) if floats else layer_dtype()
    device = arrays[0].device if arrays else None
    return [asarray(as_tensor(x, device), dtype) for x in given]


def sum_last(x: Tensor, count: int) -> Tensor:
    return x.sum(tuple(range(-count, 0))) if count else x


class Distribution:
    """A batch of distributions, whose samples have shape sample_shape + batch_shape + event_shape.

    A subclass defines `log_prob`, and `sample` or `rsample`.
    """

    has_rsample = False
    _validate_args = True
    _support = "a number"  # a key of `CONSTRAINTS`
    _like: Any  # a parameter, whose dtype and device the samples have

    def __init__(
        self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: bool | None = None
    ) -> None:
        self.batch_shape, self.event_shape = tuple(batch_shape), tuple(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Whether to check parameters and values. On a GPU, each check waits for the device."""
        Distribution._validate_args = value

    def _set(self, validate: bool | None, event_dims: int = 0, /, **given: tuple[Any, str]) -> None:
        """Broadcast, check and store the parameters, each given with its constraint."""
        tensors = as_floats(*(x for x, _ in given.values()))
        shape = broadcast_shapes(*(x.shape for x in tensors))
        if (split := len(shape) - event_dims) < 0:
            raise ShapeError(f"{type(self).__name__} needs a vector, not a single number.")
        Distribution.__init__(self, shape[:split], shape[split:], validate)
        for (name, (_, rule)), x in zip(given.items(), tensors, strict=True):
            self._require(CONSTRAINTS[rule], x, name, rule)
            self._like = x if x.shape == shape else broadcast_to(x, shape)
            setattr(self, name, self._like)

    def _require(self, holds: Callable[[Tensor], Tensor], x: Tensor, name: str, rule: str) -> None:
        if self._validate_args and anywhere((~holds(x.detach()))._share(), only_to_refuse=True):
            raise ValueError(f"{type(self).__name__} needs {name} to be {rule}, but got {x!r}.")

    def _value(self, value: ArrayLike) -> Tensor:
        x, event = as_floats(value, self._like)[0], self.event_shape
        if event and x.shape[-len(event) :] != event:
            raise ShapeError(f"The value's shape {x.shape} does not end in the event's, {event}.")
        self._require(CONSTRAINTS[self._support], x, "the value", self._support)
        return x

    def _extended_shape(self, sample_shape: Shape = ()) -> Shape:
        return (*sample_shape, *self.batch_shape, *self.event_shape)

    def _uniform(self, sample_shape: Shape) -> Tensor:
        """Uniform float64 numbers, strictly between 0 and 1."""
        shape = self._extended_shape(sample_shape)
        return fn.maximum(random.random(shape, device=self._like.device), 2.0**-53)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """A draw, through which no derivative passes."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """A draw, as a differentiable function of the parameters and of noise."""
        raise NotImplementedError(f"{type(self).__name__} has no rsample(): use sample().")

    def log_prob(self, value: ArrayLike) -> Tensor:
        """The logarithm of the density or of the probability, for each event."""
        raise NotImplementedError(f"{type(self).__name__} has no log_prob().")

    def cdf(self, value: ArrayLike) -> Tensor:
        """The probability of a draw up to `value`."""
        raise NotImplementedError(f"{type(self).__name__} has no cdf(): see those in xg.special.")

    def entropy(self) -> Tensor:
        """The mean of -log_prob, for each distribution of the batch."""
        raise NotImplementedError(f"{type(self).__name__} has no entropy(): average -log_prob.")

    @property
    def stddev(self: Any) -> Tensor:
        return fn.sqrt(self.variance)

    def expand(self, batch_shape: Shape) -> Self:
        """The same distribution, broadcast to a larger batch."""
        new, old = copy.copy(self), len(self.batch_shape)
        for name, x in vars(self).items():
            if isinstance(x, Tensor):
                setattr(new, name, broadcast_to(x, (*batch_shape, *x.shape[old:])))
            elif isinstance(x, Distribution):
                setattr(new, name, x.expand((*batch_shape, *x.batch_shape[old:])))
        new.batch_shape = tuple(batch_shape)
        return new

    def __repr__(self) -> str:
        shapes = f"batch_shape={self.batch_shape}, event_shape={self.event_shape}"
        return f"{type(self).__name__}({shapes})"


Divergence = Callable[[Any, Any], Tensor]
_divergences: dict[tuple[type, type], Divergence] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Divergence], Divergence]:
    """A decorator that gives `kl_divergence` its formula for a pair of classes."""

    def register(formula: Divergence) -> Divergence:
        _divergences[type_p, type_q] = formula
        return formula

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of p.log_prob(x) - q.log_prob(x) for x from p, in closed form."""
    if p.event_shape != q.event_shape:
        raise ShapeError(f"The events differ in shape: {p.event_shape} and {q.event_shape}.")
    for pair in itertools.product(type(p).__mro__, type(q).__mro__):
        if pair in _divergences:
            return _divergences[pair](p, q)
        if pair[0] is pair[1] and "_kl" in vars(pair[0]):  # a family's formula, as a method
            return vars(pair[0])["_kl"](p, q)
    raise NotImplementedError(
        f"kl_divergence has no formula for {type(p).__name__} and {type(q).__name__}. Add one with "
        "register_kl, or average p.log_prob(x) - q.log_prob(x) over x = p.rsample()."
    )


class Independent(Distribution):
    """Treat the last batch axes as one event, so that `log_prob` sums over them."""

    def __init__(
        self, base_distribution: Distribution, reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:  # fmt: skip
        base, count = base_distribution, reinterpreted_batch_ndims
        if not 0 <= (split := len(base.batch_shape) - count) <= len(base.batch_shape):
            raise ValueError(f"Cannot take {count} axes from the batch shape {base.batch_shape}.")
        super().__init__(base.batch_shape[:split], base._extended_shape()[split:], validate_args)
        self.base_dist, self.reinterpreted_batch_ndims = base, count
        self.has_rsample = base.has_rsample

    _like = property(lambda self: getattr(self.base_dist, "_like", 0.0))
    mean = property(lambda self: self.base_dist.mean)
    mode = property(lambda self: self.base_dist.mode)
    variance = property(lambda self: self.base_dist.variance)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: ArrayLike) -> Tensor:
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def _kl(self, q: Self) -> Tensor:
        return sum_last(kl_divergence(self.base_dist, q.base_dist), self.reinterpreted_batch_ndims)
