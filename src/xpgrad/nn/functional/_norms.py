"""Normalization."""

import math
from typing import Any

from xpgrad.autodiff.batching import BatchBox
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import DType
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_shape
from xpgrad.nn.functional._operands import floating, like, shaped, widened
from xpgrad.ops import norms
from xpgrad.ops.indexing import reshape
from xpgrad.ops.linear import stack
from xpgrad.ops.pointwise import cast, stop_gradient
from xpgrad.tensors.tensor import Tensor, wrap


def _input(input: Any, eps: float, *parameters: Any) -> tuple[Value, DType | None]:
    if not eps >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}.")
    for parameter in parameters:
        if parameter is not None:
            return widened(like(input, floating(parameter)))
    return widened(floating(input))


def layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """(x - mean) / sqrt(variance + eps) * weight + bias, over the last axes."""
    (x, half), tail = _input(input, eps, weight, bias), as_shape(normalized_shape)
    if not tail or tuple(x.shape[-len(tail) :]) != tail:
        raise ShapeError(f"layer_norm needs a shape that ends in {tail}, not {tuple(x.shape)}.")
    w, b = (shaped(p, x, tail, "A parameter of layer_norm") for p in (weight, bias))
    if len(tail) == 1:
        out = norms.layer_norm(x, w, b, eps=float(eps))
    else:
        w, b = (None if p is None else reshape(p, (math.prod(tail),)) for p in (w, b))
        rows = reshape(x, (*x.shape[: -len(tail)], math.prod(tail)))
        out = reshape(norms.layer_norm(rows, w, b, eps=float(eps)), x.shape)
    return wrap(out if half is None else cast(out, half))


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel (axis 1), by the batch's moments in training, else by running ones.

    Training moves the running moments, in place, by `momentum` towards the batch's.
    """
    x, half = _input(input, eps, weight, bias, running_mean)
    if x.ndim < 2:
        raise ShapeError(f"batch_norm needs (batch, channels, ...), not shape {tuple(x.shape)}.")
    name = f"For input of shape {tuple(x.shape)}, each parameter of batch_norm"
    operands = (weight, bias, running_mean, running_var)
    w, b, centre, variance = (shaped(p, x, (x.shape[1],), name) for p in operands)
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
            _track(running_mean, running_var, moments, count, float(momentum))
    else:
        moments = stack([centre, variance], 0)
    out = norms.batch_norm(x, moments, w, b, eps=float(eps), from_batch=bool(training))
    return wrap(out if half is None else cast(out, half))


def _track(centre: Any, variance: Any, moments: Value, count: int, momentum: float) -> None:
    if not isinstance(centre, Tensor) or not isinstance(variance, Tensor):
        raise TypeError("running_mean and running_var are updated in place, so must be tensors.")
    if isinstance(moments, BatchBox) and not isinstance(centre._peek(), BatchBox):
        raise ShapeError(
            "Under vmap, each example would give batch norm other running statistics. "
            "Call model.eval(), or build it with track_running_stats=False."
        )
    new = wrap(moments)
    centre[...] = (1 - momentum) * centre + momentum * new[0]
    variance[...] = (1 - momentum) * variance + (momentum * count / (count - 1)) * new[1]
