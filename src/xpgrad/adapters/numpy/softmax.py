"""Softmax, cross-entropy, layer norm and RMS norm in C. Each works on the rows of a matrix."""

import math
from functools import partial

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy import elementwise, numpy_kernels
from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import as_rows, copy_into, dense
from xpgrad.adapters.numpy.layouts import Grads, OptArray, memory_order
from xpgrad.adapters.numpy.native import ABSENT, accepts, call
from xpgrad.core.adapters import Kernels
from xpgrad.ops import activations, linear, losses, norms
from xpgrad.ops.composite import Needs

SHORTEST_SUM = 64  # shorter rows would spend their time adding up the lanes of a vector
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
    call("column_sums", totals, matrix, ABSENT, ABSENT, ABSENT, ABSENT)
    return totals[0]


def total(x: ndarray, *, axes: tuple[int, ...]) -> ndarray:
    """A sum. It runs in C if, in memory, the axes that remain are neighbours."""
    if x.size < elementwise.LARGE or not axes or not accepts(x):
        return numpy_kernels.total(x, axes=axes)
    order, back = memory_order(x)
    block, shape = x.transpose(order), [1 if axis in axes else x.shape[axis] for axis in order]
    start = next((i for i, length in enumerate(shape) if length > 1), 0)
    stop = next((i + 1 for i in reversed(range(x.ndim)) if shape[i] > 1), 0)
    kept, after = math.prod(shape), math.prod(block.shape[stop:])
    is_suited = after >= SHORTEST_SUM or (after == 1 and kept <= WIDEST_SUM)
    if not (is_suited and block.flags.c_contiguous and math.prod(block.shape[start:stop]) == kept):
        return numpy_kernels.total(x, axes=axes)
    if kept == 1:
        call("sum_all", sums := empty(()), block, ABSENT, 0.0)
    elif after == 1:
        sums = column_sums(block.reshape(-1, kept))
    else:
        both, centre = empty((2, kept)), copy_into(empty((kept,)), 0)
        call("plane_sums", both, ABSENT, block.reshape(-1, kept, after), centre, ABSENT, ABSENT)
        sums = both[0]
    return sums.reshape(shape).transpose(back)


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
