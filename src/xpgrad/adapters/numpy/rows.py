"""Softmax, the class loss and the norms in C. Each sees its input as a dense matrix."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy import elementwise, routines
from xpgrad.adapters.numpy.buffers import empty
from xpgrad.adapters.numpy.elementwise import as_rows, dense
from xpgrad.adapters.numpy.native import ABSENT, FLOAT32, accepts, call
from xpgrad.core.dtypes import quietly
from xpgrad.core.op import Op
from xpgrad.ops import activations, linear, norms

WIDEST_SUM = 4096  # the running sums of wider rows would not fit in the nearest cache


def softmax(logarithm: bool, x: Any) -> Any:
    if not accepts(x):
        return NotImplemented
    out = empty(x.shape)
    call("softmax", out, as_rows(x), logarithm)
    return out


def softmax_backward(logarithm: bool, g: Any, x: Any, *, needs: Any) -> Any:
    if not accepts(g):
        return NotImplemented
    out = empty(x.shape)
    call("softmax_backward", out, as_rows(g), as_rows(x), logarithm)
    return [out]


def class_loss(logits: Any, labels: Any, *, ignored: int) -> Any:
    if not accepts(logits):
        return NotImplemented
    out = empty(labels.shape)
    call("class_loss", out, dense(logits), np.ascontiguousarray(labels, np.int64), ignored)
    return out


def class_loss_backward(g: Any, logits: Any, labels: Any, *, ignored: int, needs: Any) -> Any:
    if not accepts(g):
        return NotImplemented
    out, labels = empty(logits.shape), np.ascontiguousarray(labels, np.int64)
    call("class_loss_backward", out, np.ascontiguousarray(g), dense(logits), labels, ignored)
    return [out, None]


def _optional(vector: Any) -> ndarray:
    return ABSENT if vector is None else dense(vector)


def layer_norm(x: Any, weight: Any, bias: Any, *, eps: float) -> Any:
    if not accepts(x, weight, bias):
        return NotImplemented
    out = empty(x.shape)
    call("layer_norm", out, as_rows(x), _optional(weight), _optional(bias), eps)
    return out


def layer_norm_backward(g: Any, x: Any, weight: Any, bias: Any, *, eps: float, needs: Any) -> Any:
    if not accepts(g):
        return NotImplemented
    out, totals = empty(x.shape), empty((2, x.shape[-1]))
    call("layer_norm_backward", out, totals, as_rows(g), as_rows(x), _optional(weight), eps)
    return [out, *totals]


def _sums(g: ndarray, x: ndarray, centre: ndarray, width: int) -> ndarray:
    totals = empty((2, width))
    call("column_sums", totals, g, x, centre)
    return totals


def column_sums(matrix: ndarray) -> ndarray:
    return _sums(matrix, ABSENT, ABSENT, matrix.shape[1])[0]


def total(x: Any, *, axes: tuple[int, ...]) -> Any:
    """Sums over the axes that come first in memory are column sums, as in a bias's gradient."""
    if x.size >= elementwise.LARGE and 0 < len(axes) < x.ndim and accepts(x):
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        matrix = x.transpose(*sorted(axes), *kept)
        width = math.prod(matrix.shape[len(axes) :])
        if matrix.flags.c_contiguous and 1 < width <= WIDEST_SUM:
            shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
            return column_sums(matrix.reshape(-1, width)).reshape(shape)
    return routines.total(x, axes=axes)


def channels_last(x: ndarray) -> ndarray:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: ndarray) -> ndarray:
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def channel_moments(x: Any) -> Any:
    if not accepts(x):
        return NotImplemented
    rows = as_rows(channels_last(x))
    centre = column_sums(rows) / len(rows)
    moments = _sums(ABSENT, rows, centre, len(centre)) / len(rows)
    moments[0] = centre
    return moments


def _combined(x: ndarray, rows: ndarray, *factors: ndarray) -> ndarray:
    out = empty(channels_last(x).shape)
    call("combine_columns", out, rows, *factors)
    return channels_first(out)


def batch_norm(
    x: Any, moments: Any, weight: Any, bias: Any, *, eps: float, from_batch: bool
) -> Any:
    if not accepts(x, moments, weight, bias):
        return NotImplemented
    with quietly():
        scale = (1 if weight is None else weight) / np.sqrt(moments[1] + eps)
    shift = np.zeros(len(scale), FLOAT32) if bias is None else dense(bias)
    return _combined(x, as_rows(channels_last(x)), dense(moments[0]), scale, shift, ABSENT, ABSENT)


def batch_norm_backward(
    g: Any,
    x: Any,
    moments: Any,
    weight: Any,
    bias: Any,
    *,
    eps: float,
    from_batch: bool,
    needs: Any,
) -> Any:
    """With n the normalized input, dx = scale * (g - mean(g) - n * mean(g n))."""
    if needs[1] or not accepts(g):
        return NotImplemented
    rows, g_rows, centre = as_rows(channels_last(x)), as_rows(channels_last(g)), dense(moments[0])
    d_bias, covariance = _sums(g_rows, rows, centre, len(centre))
    inverse = 1 / np.sqrt(moments[1] + eps)
    scale, d_weight = inverse if weight is None else inverse * weight, covariance * inverse
    if not needs[0]:
        dx = None
    elif from_batch:
        share = scale / -len(rows)
        dx = _combined(x, rows, centre, share * inverse * d_weight, share * d_bias, g_rows, scale)
    else:
        zeros = np.zeros_like(scale)
        dx = _combined(x, g_rows, zeros, scale, zeros, ABSENT, ABSENT)
    return [dx, None, d_weight, d_bias]


KERNELS: dict[Op | str, Callable[..., Any]] = {
    linear.total: total,
    activations.softmax: partial(softmax, False),
    activations.softmax.backward: partial(softmax_backward, False),
    activations.log_softmax: partial(softmax, True),
    activations.log_softmax.backward: partial(softmax_backward, True),
    activations.class_loss: class_loss,
    activations.class_loss.backward: class_loss_backward,
    norms.layer_norm: layer_norm,
    norms.layer_norm.backward: layer_norm_backward,
    norms.channel_moments: channel_moments,
    norms.batch_norm: batch_norm,
    norms.batch_norm.backward: batch_norm_backward,
}
