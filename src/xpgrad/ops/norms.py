"""The ops of the normalization layers, and the p-norm of a vector."""

import math

from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import dtype_of, float32, is_half
from xpgrad.ops.composite import Composite, FusedOp
from xpgrad.ops.elementary import absolute, power, sqrt, square
from xpgrad.ops.indexing import narrow, reshape
from xpgrad.ops.linear import stack, total
from xpgrad.ops.pointwise import add, cast, divide, multiply, not_equal, subtract
from xpgrad.ops.reductions import Axes, largest, mean, smallest


def _moments(x: Value, axes: Axes) -> tuple[Value, Value]:
    """The mean and the biased variance, in two passes, so that a large mean costs no accuracy."""
    centre = mean(x, axes)
    return centre, mean(square(subtract(x, centre)), axes)


def _normalize(
    x: Value, centre: Value, variance: Value, weight: Value, bias: Value, eps: float
) -> Value:
    return _affine(divide(subtract(x, centre), sqrt(add(variance, eps))), weight, bias)


def _affine(out: Value, weight: Value, bias: Value) -> Value:
    out = out if weight is None else multiply(out, weight)
    return out if bias is None else add(out, bias)


def _all_but_channels(x: Value) -> Axes:
    return (0, *range(2, x.ndim))


@FusedOp
def layer_norm(x: Value, weight: Value, bias: Value, *, eps: float) -> Value:
    """Give each row mean 0 and variance 1, then scale and shift it."""
    return _normalize(x, *_moments(x, (x.ndim - 1,)), weight, bias, eps)


@FusedOp
def rms_norm(x: Value, weight: Value, *, eps: float) -> Value:
    """Give each row a mean square of 1, then scale it."""
    return _affine(divide(x, sqrt(add(mean(square(x), (x.ndim - 1,)), eps))), weight, None)


@FusedOp
def group_norm(x: Value, weight: Value, bias: Value, *, groups: int, eps: float) -> Value:
    """Normalize each group of channels in each example, then scale and shift each channel."""
    rows = reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))
    out = reshape(_normalize(rows, *_moments(rows, (2,)), None, None, eps), x.shape)
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    return _affine(out, *(None if p is None else reshape(p, shape) for p in (weight, bias)))


@Composite
def channel_moments(x: Value) -> Value:
    """The mean and the biased variance of each channel (axis 1), as two rows."""
    if is_half(dtype_of(x)):  # a variance may overflow half precision
        return channel_moments(cast(x, float32))
    return stack([reshape(m, (x.shape[1],)) for m in _moments(x, _all_but_channels(x))], 0)


@FusedOp
def batch_norm(
    x: Value, moments: Value, weight: Value, bias: Value, *, eps: float, from_batch: bool
) -> Value:
    """Normalize each channel. With `from_batch`, the gradient also flows through x's moments."""
    shape = (x.shape[1], *[1] * (x.ndim - 2))
    if from_batch:
        centre, variance = _moments(x, _all_but_channels(x))
    else:
        centre, variance = (reshape(narrow(moments, 0, slice(i, i + 1)), shape) for i in (0, 1))
    weight, bias = (None if p is None else reshape(p, shape) for p in (weight, bias))
    return _normalize(x, centre, variance, weight, bias, eps)


def vector_norm(x: Value, axes: Axes, order: float) -> Value:
    """sum(|x|^order)^(1 / order). The axes stay, with length 1."""
    if order == 2 and dtype_of(x).kind != "c":
        return sqrt(total(square(x), axes=axes))
    sizes = absolute(x)
    if math.isinf(order):
        return (largest if order > 0 else smallest)(sizes, axes=axes)
    if order == 0:
        return total(cast(not_equal(sizes, 0), dtype_of(sizes)), axes=axes)
    return power(total(power(sizes, order), axes=axes), 1 / order)
