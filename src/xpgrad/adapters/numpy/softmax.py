"""Softmax, cross-entropy, layer norm and RMS norm in C. Each works on the rows of a matrix."""

import math
from functools import partial

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy import elementwise, numpy_kernels
from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import as_rows, dense
from xpgrad.adapters.numpy.layouts import Grads, OptArray
from xpgrad.adapters.numpy.native import ABSENT, accepts, call
from xpgrad.core.adapters import Kernels
from xpgrad.ops import activations, linear, losses, norms
from xpgrad.ops.composite import Needs

WIDEST_SUM = 4096  # the running sums of wider rows would not fit in the L1 cache


def softmax(logarithm: bool, x: ndarray) -> ndarray:
    if not accepts(x):
        return NotImplemented
    out = empty(x.shape)
    call("softmax", out, as_rows(x), logarithm)
    return out


def softmax_backward(logarithm: bool, g: ndarray, x: ndarray, *, needs: Needs) -> Grads:
    if not accepts(g):
        return NotImplemented
    out = empty(x.shape)
    call("softmax_backward", out, as_rows(g), as_rows(x), logarithm)
    return [out]


def class_loss(logits: ndarray, labels: ndarray, *, ignored: int, smoothing: float = 0) -> ndarray:
    if not accepts(logits):
        return NotImplemented
    out = empty(labels.shape)
    call(
        "class_loss",
        out,
        dense(logits),
        labels.astype(np.int64, "C", copy=False),
        ignored,
        smoothing,
    )
    return out


def class_loss_backward(
    g: ndarray, logits: ndarray, labels: ndarray, *, ignored: int, needs: Needs,
    smoothing: float = 0,
) -> Grads:  # fmt: skip
    if not accepts(g):
        return NotImplemented
    out, labels = empty(logits.shape), labels.astype(np.int64, "C", copy=False)
    call(
        "class_loss_backward",
        out,
        g.astype(g.dtype, "C", copy=False),
        dense(logits),
        labels,
        ignored,
        smoothing,
    )
    return [out, None]


def optional(vector: OptArray) -> ndarray:
    return ABSENT if vector is None else dense(vector)


def row_norm(
    centres: bool, x: ndarray, weight: OptArray, bias: OptArray = None, *, eps: float
) -> ndarray:
    if not accepts(x, weight, bias):
        return NotImplemented
    out = empty(x.shape)
    call("layer_norm", out, as_rows(x), optional(weight), optional(bias), eps, centres)
    return out


def row_norm_backward(
    centres: bool, g: ndarray, x: ndarray, weight: OptArray, bias: OptArray = None, *, eps: float,
    needs: Needs,
) -> Grads:  # fmt: skip
    if not accepts(g):
        return NotImplemented
    out, totals = empty(x.shape), empty((2, x.shape[-1]))
    call("layer_norm_backward", out, totals, as_rows(g), as_rows(x), optional(weight), eps, centres)
    return [out, *totals][: len(needs)]


def column_sums(matrix: ndarray) -> ndarray:
    totals = empty((2, matrix.shape[1]))
    call("column_sums", totals, matrix, ABSENT, ABSENT)
    return totals[0]


def total(x: ndarray, *, axes: tuple[int, ...]) -> ndarray:
    """A sum. Over leading axes, as for a bias's gradient, it runs in C as column sums."""
    if x.size >= elementwise.LARGE and 0 < len(axes) < x.ndim and accepts(x):
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        matrix = x.transpose(*sorted(axes), *kept)
        width = math.prod(matrix.shape[len(axes) :])
        if matrix.flags.c_contiguous and 1 < width <= WIDEST_SUM:
            shape = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
            return column_sums(matrix.reshape(-1, width)).reshape(shape)
    return numpy_kernels.total(x, axes=axes)


KERNELS: Kernels = {
    linear.total: total,
    activations.softmax: partial(softmax, False),
    activations.softmax.backward: partial(softmax_backward, False),
    activations.log_softmax: partial(softmax, True),
    activations.log_softmax.backward: partial(softmax_backward, True),
    activations.class_loss: class_loss,
    activations.class_loss.backward: class_loss_backward,
    losses.smoothed_class_loss: class_loss,
    losses.smoothed_class_loss.backward: class_loss_backward,
    norms.layer_norm: partial(row_norm, True),
    norms.layer_norm.backward: partial(row_norm_backward, True),
    norms.rms_norm: partial(row_norm, False),
    norms.rms_norm.backward: partial(row_norm_backward, False),
}
