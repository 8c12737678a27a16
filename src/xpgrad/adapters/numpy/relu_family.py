"""ReLU's variants and the elementwise losses, in C."""

from functools import partial

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import dense, mapped
from xpgrad.adapters.numpy.layouts import Grads, OptArray, memory_order
from xpgrad.adapters.numpy.native import ABSENT, accepts, call
from xpgrad.core.adapters import Kernels
from xpgrad.ops import losses, relu_family
from xpgrad.ops.composite import Needs

ACTIVATIONS = (  # in the order of relu_family.c
    relu_family.leaky_relu, relu_family.hardtanh, relu_family.hardsigmoid, relu_family.hardswish,
    relu_family.elu, relu_family.softplus, relu_family.mish, losses.huber,
)  # fmt: skip
PART = 1 << 14


def activation(number: int, x: ndarray, g: OptArray = None, **settings: float) -> ndarray:
    if not accepts(x, g):
        return NotImplemented
    order, back = memory_order(x)
    x, g = dense(x.transpose(order)), ABSENT if g is None else dense(g.transpose(order))
    out, (first, second) = empty(x.shape), [*settings.values(), 0, 0][:2]
    call("activation", out, x, g, number, settings.get("low", first), settings.get("high", second))
    return out.transpose(back)


def activation_backward(
    number: int, g: ndarray, x: ndarray, *, needs: Needs, **settings: float
) -> Grads:
    dx = activation(number, x, g, **settings)
    return dx if dx is NotImplemented else [dx]


def silu_backward(g: ndarray, x: ndarray, *, needs: Needs) -> Grads:
    dx = mapped("silu_backward", g, x)
    return dx if dx is NotImplemented else [dx]


def squared_distance(x: ndarray, y: ndarray) -> ndarray:
    if not accepts(x, y):
        return NotImplemented
    order, parts = memory_order(x)[0], empty((-(-x.size // PART),))
    call("squared_distance", parts, dense(x.transpose(order)), dense(y.transpose(order)))
    return np.asarray(parts.sum())


def squared_distance_backward(g: ndarray, x: ndarray, y: ndarray, *, needs: Needs) -> Grads:
    pairs = zip(((x, y), (y, x)), needs, strict=True)
    return [
        mapped("scaled_difference", *pair, 2 * float(g)) if need else None for pair, need in pairs
    ]


def logistic_loss_backward(g: ndarray, x: ndarray, y: ndarray, *, needs: Needs) -> Grads:
    if needs[1] or (dx := mapped("logistic_loss_backward", x, y, g)) is NotImplemented:
        return NotImplemented
    return [dx, None]


KERNELS: Kernels = {
    **{op: partial(activation, number) for number, op in enumerate(ACTIVATIONS)},
    **{op.backward: partial(activation_backward, number) for number, op in enumerate(ACTIVATIONS)},
    relu_family.silu: partial(mapped, "silu"),
    relu_family.silu.backward: silu_backward,
    losses.squared_distance: squared_distance,
    losses.squared_distance.backward: squared_distance_backward,
    losses.logistic_loss: partial(mapped, "logistic_loss"),
    losses.logistic_loss.backward: logistic_loss_backward,
}
