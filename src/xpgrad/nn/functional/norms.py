"""Normalization."""

import math
from typing import Any

from xpgrad.autodiff.batching import BatchBox
from xpgrad.core.boxes import ArrayLike, Shape, Value
from xpgrad.core.dtypes import dtype_of, is_half
from xpgrad.core.errors import ShapeError
from xpgrad.core.op import Op
from xpgrad.core.shapes import Sizes, as_shape
from xpgrad.core.symbols import hint
from xpgrad.nn.functional.operands import (
    as_float,
    cast_checked,
    cast_like,
    narrowed,
    on_device,
    widened,
)
from xpgrad.nn.functional.shapes import pad
from xpgrad.ops import norms
from xpgrad.ops.indexing import narrow, reshape
from xpgrad.ops.linear import stack
from xpgrad.ops.pointwise import stop_gradient
from xpgrad.tensors.tensor import Tensor, wrap

__all__ = [
    "batch_norm", "group_norm", "instance_norm", "layer_norm", "local_response_norm", "rms_norm",
]  # fmt: skip


def _input(input: ArrayLike, eps: float, *parameters: Any) -> tuple[Value, Value]:
    """The input, and an array with the parameters' dtype, which under autocast may be wider."""
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}.")
    for parameter in parameters:
        if parameter is not None:
            return cast_like(input, anchor := as_float(parameter)), anchor
    return (x := as_float(input)), x


def layer_norm(
    input: ArrayLike,
    normalized_shape: Sizes,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes."""
    x, anchor = _input(input, eps, weight, bias)
    return _over_last_axes(norms.layer_norm, x, anchor, normalized_shape, eps, weight, bias)


def rms_norm(
    input: ArrayLike, normalized_shape: Sizes, weight: ArrayLike = None, eps: float | None = None
) -> Tensor:
    """x / sqrt(mean(x^2) + eps) * weight, over the last axes. eps defaults to the precision."""
    x, anchor = _input(input, eps or 0, weight)
    if eps is None:
        eps = 2.0**-52 if dtype_of(x).itemsize > 4 else 2.0**-23
    return _over_last_axes(norms.rms_norm, x, anchor, normalized_shape, eps, weight)


def _over_last_axes(
    op: Op, x: Value, anchor: Value, normalized_shape: Sizes, eps: float, *parameters: Any
) -> Tensor:
    tail = as_shape(normalized_shape)
    if not tail or tuple(x.shape[-len(tail) :]) != tail:
        raise ShapeError(f"{op.name} needs a shape that ends in {tail}, not {tuple(x.shape)}.")
    factors = [cast_checked(p, anchor, tail, f"A parameter of {op.name}") for p in parameters]
    if len(tail) == 1:
        return wrap(op(x, *factors, eps=float(eps)))
    factors = [None if p is None else reshape(p, (math.prod(tail),)) for p in factors]
    rows = reshape(x, (*x.shape[: -len(tail)], math.prod(tail)))
    return wrap(reshape(op(rows, *factors, eps=float(eps)), x.shape))


def _per_channel(x: Value, anchor: Value, name: str, *parameters: Any) -> list[Value]:
    if x.ndim < 2:
        raise ShapeError(f"{name} needs (batch, channels, ...), not shape {tuple(x.shape)}.")
    what = f"For input of shape {tuple(map(hint, x.shape))}, each parameter of {name}"
    return [cast_checked(p, anchor, (x.shape[1],), what) for p in parameters]


def _channel_operands(name: str, input: ArrayLike, eps: float, *tensors: ArrayLike) -> list[Value]:
    """The input, the weight, the bias and the running statistics, which are at least float32."""
    weight, bias, mean, variance = tensors
    if weight is None and bias is None and mean is not None:  # 16-bit input then keeps its dtype
        input = wrap(on_device(input, stored := as_float(mean)))
        is_kept = is_half(input.dtype) and dtype_of(stored).itemsize <= 4
        x, anchor = _input(input, eps, None if is_kept else mean)
    else:
        x, anchor = _input(input, eps, weight, bias)
    w, b = _per_channel(x, anchor, name, weight, bias)
    if mean is not None and getattr(anchor.dtype, "itemsize", 4) == 2:
        anchor, _ = widened(as_float(mean))
    return [x, w, b, *_per_channel(x, anchor, name, mean, variance)]


def group_norm(
    input: ArrayLike,
    num_groups: int,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    eps: float = 1e-5,
) -> Tensor:
    """The formula of `layer_norm` over each group of channels, with parameters for each channel."""
    x, anchor = _input(input, eps, weight, bias)
    w, b = _per_channel(x, anchor, "group_norm", weight, bias)
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ShapeError(f"{num_groups} groups do not divide the channels of {tuple(x.shape)}.")
    return wrap(norms.group_norm(x, w, b, groups=int(num_groups), eps=float(eps)))


def instance_norm(
    input: ArrayLike,
    running_mean: ArrayLike = None,
    running_var: ArrayLike = None,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel of each example by its own moments, or else by the running ones."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    tensors = weight, bias, running_mean, running_var
    x, w, b, *running = _channel_operands("instance_norm", input, eps, *tensors)
    shape: Shape = tuple(x.shape)
    if (count := math.prod(shape[2:])) < 2:
        raise ShapeError(f"instance_norm needs several values in each channel, unlike {shape}.")
    if shape[0] and any(moment is not None for moment in running):
        each = norms.channel_moments(reshape(stop_gradient(x), (1, shape[0] * shape[1], count)))
        moments = wrap(reshape(each, (2, *shape[:2]))).mean(1)._share()
        _update_running(running_mean, running_var, moments, count, momentum)
    return wrap(norms.group_norm(x, w, b, groups=shape[1], eps=float(eps)))


def local_response_norm(
    input: ArrayLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """x / (k + alpha * mean(x^2))^beta, with the mean over `size` neighbouring channels."""
    value, half = widened(as_float(input))
    x = wrap(value)
    if x.ndim < 3 or size < 1:
        raise ShapeError(f"local_response_norm over {size} channels cannot take shape {x.shape}.")
    squares = pad(x * x, (*[0, 0] * (x.ndim - 2), size // 2, (size - 1) // 2))._share()
    nearby = sum(wrap(narrow(squares, 1, slice(i, i + x.shape[1]))) for i in range(size))
    return narrowed(x / (float(k) + float(alpha) / size * nearby) ** float(beta), half)


def batch_norm(
    input: ArrayLike,
    running_mean: ArrayLike,
    running_var: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel (axis 1), by the batch's moments in training, else by running ones.

    Training moves the running moments, in place, by `momentum` towards the batch's.
    """
    operands = weight, bias, running_mean, running_var
    x, w, b, centre, variance = _channel_operands("batch_norm", input, eps, *operands)
    if (centre is None) != (variance is None) or (centre is None and not training):
        raise ValueError(
            "batch_norm needs both running_mean and running_var, or in training neither."
        )
    if training:
        count = x.shape[0] * math.prod(x.shape[2:])
        if count < 2:
            raise ShapeError(
                f"In training, batch_norm needs several values for each channel, but got shape "
                f"{tuple(x.shape)}. Use a larger batch, or call model.eval()."
            )
        moments = norms.channel_moments(stop_gradient(x))
        if centre is not None:
            _update_running(running_mean, running_var, moments, count, momentum)
    else:
        moments = stack([centre, variance], 0)
    out = norms.batch_norm(x, moments, w, b, eps=float(eps), from_batch=bool(training))
    return wrap(out)


def _update_running(
    centre: Any, variance: ArrayLike, moments: Value, count: int, momentum: Any
) -> None:
    if not isinstance(centre, Tensor) or not isinstance(variance, Tensor):
        raise TypeError("running_mean and running_var are updated in place, so must be tensors.")
    if isinstance(moments, BatchBox) and not isinstance(centre._borrow(), BatchBox):
        raise ShapeError(
            "Under vmap, each example would give batch norm other running statistics. "
            "Call model.eval(), or build it with track_running_stats=False."
        )
    new, momentum = wrap(moments), momentum if isinstance(momentum, Tensor) else float(momentum)
    means = centre, variance
    if is_half(centre.dtype):  # round a 16-bit buffer only once
        means = centre.astype(new.dtype), variance.astype(new.dtype)
    centre[...] = (1 - momentum) * means[0] + momentum * new[0]
    variance[...] = (1 - momentum) * means[1] + (momentum * count / (count - 1)) * new[1]
