"""ReLU's variants and the elementwise losses, in C."""

from functools import partial

from numpy import ndarray

from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import dense, mapped
from xpgrad.adapters.numpy.layouts import Grads, OptArray, memory_order
from xpgrad.adapters.numpy.native import ABSENT, accepts, call
from xpgrad.adapters.numpy.softmax import total
from xpgrad.core.adapters import Kernels
from xpgrad.ops import losses, relu_family
from xpgrad.ops.composite import Needs

ACTIVATIONS = (  # in the order of relu_family.c
    relu_family.leaky_relu, relu_family.hardtanh, relu_family.hardsigmoid, relu_family.hardswish,
    relu_family.elu, relu_family.softplus, relu_family.mish, losses.huber,
)  # fmt: skip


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


def prelu_backward(g: ndarray, x: ndarray, slopes: ndarray, *, needs: Needs) -> Grads:
    if not accepts(g):
        return NotImplemented
    dx, d_slopes = mapped("prelu_backward", g, x, slopes) if needs[0] else None, None
    if needs[1]:
        lengths = (1,) * (x.ndim - slopes.ndim) + slopes.shape
        axes = tuple(axis for axis, length in enumerate(lengths) if length == 1)
        d_slopes = total(mapped("prelu_slope_terms", g, x), axes=axes).reshape(slopes.shape)
    return [dx, d_slopes]


def logistic_loss_backward(g: ndarray, x: ndarray, y: ndarray, *, needs: Needs) -> Grads:
    if needs[1] or (dx := mapped("logistic_loss_backward", x, y, g)) is NotImplemented:
        return NotImplemented
    return [dx, None]


KERNELS: Kernels = {
    **{op: partial(activation, number) for number, op in enumerate(ACTIVATIONS)},
    **{op.backward: partial(activation_backward, number) for number, op in enumerate(ACTIVATIONS)},
    relu_family.silu: partial(mapped, "silu"),
    relu_family.silu.backward: silu_backward,
    relu_family.prelu: partial(mapped, "prelu"),
    relu_family.prelu.backward: prelu_backward,
    losses.logistic_loss: partial(mapped, "logistic_loss"),
    losses.logistic_loss.backward: logistic_loss_backward,
}
