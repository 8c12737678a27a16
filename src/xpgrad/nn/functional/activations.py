"""Activations."""

import math
import warnings

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.core.op import Op
from xpgrad.core.shapes import as_axis
from xpgrad.nn.functional.operands import as_float, cast_like, maybe_inplace, narrowed, widened
from xpgrad.nn.functional.regularization import check_probability as check_probability
from xpgrad.nn.functional.regularization import drop as drop
from xpgrad.ops import activations, elementary, relu_family
from xpgrad.ops.indexing import reshape
from xpgrad.ops.searching import along_axis
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions import random
from xpgrad.tensors.functions.creation import arange
from xpgrad.tensors.functions.manipulation import split
from xpgrad.tensors.tensor import Tensor, apply, as_tensor, wrap

__all__ = [
    "celu", "elu", "gelu", "glu", "gumbel_softmax", "hardshrink", "hardsigmoid", "hardswish",
    "hardtanh", "leaky_relu", "log_softmax", "logsigmoid", "mish", "prelu", "relu", "relu6",
    "rrelu", "selu", "sigmoid", "silu", "softmax", "softmin", "softplus", "softshrink", "softsign",
    "tanh", "tanhshrink", "threshold",
]  # fmt: skip

SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def _activation(op: Op, input: ArrayLike, inplace: bool = False, **settings: float) -> Tensor:
    numbers = {name: float(setting) for name, setting in settings.items()}
    return maybe_inplace(input, wrap(op(as_float(input), **numbers)), inplace)


def relu(input: ArrayLike, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return maybe_inplace(input, apply(activations.relu, input), inplace)


def tanh(input: ArrayLike) -> Tensor:
    """The hyperbolic tangent."""
    return apply(elementary.tanh, input)


def sigmoid(input: ArrayLike) -> Tensor:
    """1 / (1 + exp(-x))."""
    return wrap(elementary.sigmoid(as_float(input, allow_complex=True)))


def gelu(input: ArrayLike, approximate: str = "none") -> Tensor:
    """x times the normal distribution function at x, or its approximation by "tanh"."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}.')
    return wrap(activations.gelu(as_float(input), approximate=approximate == "tanh"))


def hardtanh(
    input: ArrayLike, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """x, limited to [min_val, max_val]."""
    if not min_val <= max_val:
        raise ValueError(f"min_val={min_val} must not be above max_val={max_val}.")
    return _activation(relu_family.hardtanh, input, inplace, low=min_val, high=max_val)


def relu6(input: ArrayLike, inplace: bool = False) -> Tensor:
    """x, limited to [0, 6]."""
    return hardtanh(input, 0, 6, inplace)


def leaky_relu(input: ArrayLike, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x above zero, and negative_slope * x below."""
    return _activation(relu_family.leaky_relu, input, inplace, slope=negative_slope)


def prelu(input: ArrayLike, weight: ArrayLike) -> Tensor:
    """`leaky_relu` with a learned slope: one for all, or one for each channel (axis 1)."""
    slopes = wrap(as_float(weight))
    x = wrap(cast_like(input, slopes._borrow()))
    if slopes.ndim > 1 or slopes.size not in (1, *x.shape[1:2]):
        raise ShapeError(f"prelu's slopes {slopes.shape} do not fit the channels of {x.shape}.")
    return apply(relu_family.prelu, x, slopes.reshape([-1, *[1] * (x.ndim - 2)][: x.ndim]))


def rrelu(
    input: ArrayLike,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """`leaky_relu` with a uniform random slope for each element, or outside training their mean."""
    if not lower <= upper:
        raise ValueError(f"lower={lower} must not be above upper={upper}.")
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    x = wrap(as_float(input))
    slopes = lower + (upper - lower) * random.random(x.shape, dtypes.float32, device=x.device)
    return maybe_inplace(input, fn.where(x > 0, x, x * slopes.astype(x.dtype)), inplace)


def elu(input: ArrayLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above zero, and alpha * (exp(x) - 1) below."""
    return _activation(relu_family.elu, input, inplace, alpha=alpha)


def celu(input: ArrayLike, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above zero, and alpha * (exp(x / alpha) - 1) below."""
    if not alpha > 0:
        raise ValueError(f"The alpha of celu must be positive, not {alpha}.")
    return maybe_inplace(input, float(alpha) * elu(wrap(as_float(input)) / float(alpha)), inplace)


def selu(input: ArrayLike, inplace: bool = False) -> Tensor:
    """The `elu` that keeps a mean of 0 and a variance of 1."""
    return maybe_inplace(input, SELU_SCALE * elu(input, SELU_ALPHA), inplace)


def silu(input: ArrayLike, inplace: bool = False) -> Tensor:
    """x * sigmoid(x)."""
    return _activation(relu_family.silu, input, inplace)


def mish(input: ArrayLike, inplace: bool = False) -> Tensor:
    """x * tanh(softplus(x))."""
    return _activation(relu_family.mish, input, inplace)


def hardsigmoid(input: ArrayLike, inplace: bool = False) -> Tensor:
    """x / 6 + 1 / 2, limited to [0, 1]."""
    return _activation(relu_family.hardsigmoid, input, inplace)


def hardswish(input: ArrayLike, inplace: bool = False) -> Tensor:
    """x * hardsigmoid(x)."""
    return _activation(relu_family.hardswish, input, inplace)


def softplus(input: ArrayLike, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta * x)) / beta, and x itself where beta * x is above the threshold."""
    if beta == 1:
        return _activation(relu_family.softplus, input, threshold=threshold)
    return softplus(wrap(as_float(input)) * float(beta), 1, threshold) / float(beta)


def logsigmoid(input: ArrayLike) -> Tensor:
    """log(sigmoid(x)), without overflow."""
    return -softplus(-wrap(as_float(input)), 1, math.inf)


def softsign(input: ArrayLike) -> Tensor:
    """x / (1 + |x|)."""
    x = wrap(as_float(input))
    return x / (1 + abs(x))


def tanhshrink(input: ArrayLike) -> Tensor:
    """x - tanh(x)."""
    x = wrap(as_float(input))
    return x - tanh(x)


def hardshrink(input: ArrayLike, lambd: float = 0.5) -> Tensor:
    """0 within `lambd` of zero, and x elsewhere."""
    x = wrap(as_float(input))
    return fn.where(abs(x) <= float(lambd), 0, x)


def softshrink(input: ArrayLike, lambd: float = 0.5) -> Tensor:
    """x, moved towards zero by at most `lambd`."""
    if not lambd >= 0:
        raise ValueError(f"lambd must not be negative, but is {lambd}.")
    x = wrap(as_float(input))
    return x - fn.clip(x, -float(lambd), float(lambd))


def threshold(input: ArrayLike, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x above the threshold, and `value` elsewhere."""
    x = wrap(as_float(input))
    return maybe_inplace(input, fn.where(x <= float(threshold), float(value), x), inplace)


def glu(input: ArrayLike, dim: int = -1) -> Tensor:
    """a * sigmoid(b), where a and b are the halves of the input along `dim`."""
    x = wrap(as_float(input))
    if x.shape[as_axis(dim, x.ndim)] % 2:
        raise ShapeError(f"glu cannot halve axis {dim} of shape {x.shape}.")
    values, gate = split(x, 2, dim)
    return values * sigmoid(gate)


def _along_dim(op: Op, input: ArrayLike, dim: int | None, dtype: DTypeLike) -> Tensor:
    x = as_float(input if dtype is None else as_tensor(input).astype(dtype))
    if dim is None:
        dim = 0 if x.ndim in (0, 1, 3) else 1
        warnings.warn(f"{op.name} got no dim and takes dim={dim}, as PyTorch does.", stacklevel=3)
    axis = as_axis(dim, x.ndim or 1)
    if not x.ndim:
        x = reshape(op(reshape(x, (1,))), ())
    elif x.shape[axis]:
        x = along_axis(op, x, axis)
    return wrap(x)


def softmax(input: ArrayLike, dim: int | None = None, *, dtype: DTypeLike = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`."""
    return _along_dim(activations.softmax, input, dim, dtype)


def log_softmax(input: ArrayLike, dim: int | None = None, *, dtype: DTypeLike = None) -> Tensor:
    """The logarithm of `softmax`, without overflow."""
    return _along_dim(activations.log_softmax, input, dim, dtype)


def softmin(input: ArrayLike, dim: int | None = None, *, dtype: DTypeLike = None) -> Tensor:
    """softmax(-x)."""
    return _along_dim(activations.softmax, -wrap(as_float(input)), dim, dtype)


def gumbel_softmax(
    logits: ArrayLike, tau: float = 1, hard: bool = False, *, dim: int = -1
) -> Tensor:
    """A differentiable draw from softmax(logits). `hard` makes the value alone one-hot."""
    if not tau > 0:
        raise ValueError(f"The temperature tau must be positive, not {tau}.")
    value, half = widened(as_float(logits))
    x = wrap(value)
    soft = softmax((x + random._gumbel(x.shape, x.device).astype(x.dtype)) / float(tau), dim)
    if not hard:
        return narrowed(soft, half)
    axis = as_axis(dim, x.ndim)
    classes = arange(x.shape[axis], device=x.device).reshape(-1, *[1] * (x.ndim - 1 - axis))
    chosen = (classes == soft.argmax(axis, keepdims=True)).astype(x.dtype)
    return narrowed(chosen + (soft - soft.detach()), half)
