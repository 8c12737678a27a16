"""The losses that reduce to one number, in C."""

import math

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import dense
from xpgrad.adapters.numpy.layouts import Grads, memory_order
from xpgrad.adapters.numpy.native import ABSENT, accepts, call
from xpgrad.core.adapters import Kernels
from xpgrad.ops import losses
from xpgrad.ops.composite import Needs


def _array(g: ndarray) -> ndarray:
    """The gradient of a loss may be a NumPy scalar, which C cannot read."""
    return g if isinstance(g, ndarray) else np.asarray(g)


def distance(x: ndarray, y: ndarray, *, delta: float = math.inf) -> ndarray:
    if not accepts(x, y):
        return NotImplemented
    order, out = memory_order(x)[0], empty(())
    call("sum_all", out, dense(x.transpose(order)), dense(y.transpose(order)), delta)
    return out


def distance_backward(
    g: ndarray, x: ndarray, y: ndarray, *, needs: Needs, delta: float = math.inf
) -> Grads:
    order, back = memory_order(x)
    x, y = dense(x.transpose(order)), dense(y.transpose(order))
    grads = [empty(x.shape) if need else None for need in needs]
    for out, pair in zip(grads, ((x, y), (y, x)), strict=True):
        if out is not None:
            call("distance_backward", out, _array(g), *pair, delta)
    return [None if out is None else out.transpose(back) for out in grads]


def label_loss(x: ndarray, labels: ndarray, *, ignored: int, averages: bool) -> ndarray:
    if not accepts(x):
        return NotImplemented
    out, labels = empty(()), labels.astype(np.int64, "C", copy=False)
    call("label_loss", out, ABSENT, x, labels, ignored, averages)
    return out


def label_loss_backward(
    g: ndarray, x: ndarray, labels: ndarray, *, ignored: int, averages: bool, needs: Needs
) -> Grads:
    dx, labels = empty(x.shape), labels.astype(np.int64, "C", copy=False)
    call("label_loss", dx, _array(g), x, labels, ignored, averages)
    return [dx, None]


KERNELS: Kernels = {
    **dict.fromkeys((losses.squared_distance, losses.huber_distance), distance),
    losses.squared_distance.backward: distance_backward,
    losses.huber_distance.backward: distance_backward,
    losses.label_loss: label_loss,
    losses.label_loss.backward: label_loss_backward,
}
