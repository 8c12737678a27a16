"""Layer norm and batch norm."""

from xpgrad.core.boxes import Value
from xpgrad.ops.composite import Composite, Layer
from xpgrad.ops.elementary import sqrt, square
from xpgrad.ops.indexing import narrow, reshape
from xpgrad.ops.linear import stack
from xpgrad.ops.pointwise import add, divide, multiply, subtract
from xpgrad.ops.reductions import Axes, mean


def _moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean and the biased variance, in two passes, so that a large mean costs no accuracy."""
    centre = mean(x, axes)
    return centre, mean(square(subtract(x, centre)), axes)


def _normalize(
    x: Value, centre: Value, variance: Value, weight: Value, bias: Value, eps: float
) -> Value:
    out = divide(subtract(x, centre), sqrt(add(variance, eps)))
    out = out if weight is None else multiply(out, weight)
    return out if bias is None else add(out, bias)


def _all_but_channels(x: Value) -> Axes:
    return (0, *range(2, x.ndim))


@Layer
def layer_norm(x: Value, weight: Value, bias: Value, *, eps: float) -> Value:
    """Give each row mean 0 and variance 1, then scale and shift it."""
    return _normalize(x, *_moments(x, (x.ndim - 1,)), weight, bias, eps)


@Composite
def channel_moments(x: Value) -> Value:
    """The mean and the biased variance of each channel (axis 1), as two rows."""
    return stack([reshape(m, (x.shape[1],)) for m in _moments(x, _all_but_channels(x))], 0)


@Layer
def batch_norm(
    x: Value, moments: Value, weight: Value, bias: Value, *, eps: float, from_batch: bool
) -> Value:
    """Normalize each channel. With `from_batch`, the moments are x's own and vary with it."""
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    if from_batch:
        centre, variance = _moments(x, _all_but_channels(x))
    else:
        centre, variance = (reshape(narrow(moments, 0, slice(i, i + 1)), shape) for i in (0, 1))
    weight, bias = (None if p is None else reshape(p, shape) for p in (weight, bias))
    return _normalize(x, centre, variance, weight, bias, eps)
