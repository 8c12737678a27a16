"""One step of an optimizer, for one parameter. Hyperparameters are arguments, not constants.

Each op returns the new parameter, in fresh memory, and then the new state. A kernel may
overwrite the state that it is given.
"""

from typing import Any

from xpgrad.core.boxes import Array, Namespace
from xpgrad.core.dtypes import dtype_of, is_half
from xpgrad.ops.creation import NonDifferentiable


class OptimizerStep(NonDifferentiable):
    """For a half-precision parameter, the arithmetic and the state are in float32."""

    def portable(self, xp: Namespace, /, parameter: Array, *args: Any, **params: Any) -> Any:
        if not is_half(dtype_of(parameter)):
            return self.kernel(xp, parameter, *args, **params)
        wide = (
            xp.astype(x, xp.float32) if getattr(x, "dtype", None) == parameter.dtype else x
            for x in (parameter, *args)
        )
        new, *state = self.kernel(xp, *wide, **params)
        return xp.astype(new, parameter.dtype), *state


@OptimizerStep
def sgd_update(
    xp: Namespace, parameter: Array, gradient: Array, velocity: Array, lr: float, momentum: float,
    intake: float, weight_decay: float, *, nesterov: bool,
) -> tuple[Array, Array]:  # fmt: skip
    """`intake` is 1 - dampening, the gradient's weight in the velocity. `velocity` may be None."""
    if weight_decay:
        gradient = gradient + weight_decay * parameter
    if velocity is None:
        return parameter - lr * gradient, None
    velocity = momentum * velocity + intake * gradient
    return parameter - lr * (gradient + momentum * velocity if nesterov else velocity), velocity


@OptimizerStep
def adam_update(
    xp: Namespace, parameter: Array, gradient: Array, mean: Array, square: Array, peak: Array,
    step_size: float, root_correction: float, beta1: float, beta2: float, eps: float,
    weight_decay: float, shrink: float,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """`peak` is AMSGrad's running maximum of `square`, or None. `shrink` is AdamW's decay."""
    if weight_decay:
        gradient = gradient + weight_decay * parameter
    mean = beta1 * mean + (1 - beta1) * gradient
    square = beta2 * square + (1 - beta2) * gradient * gradient
    if peak is not None:
        peak = xp.maximum(peak, square)
    spread = xp.sqrt(square if peak is None else peak) / root_correction + eps
    return shrink * parameter - step_size * mean / spread, mean, square, peak


@OptimizerStep
def adamax_update(
    xp: Namespace, parameter: Array, gradient: Array, mean: Array, peak: Array, step_size: float,
    beta1: float, beta2: float, eps: float, weight_decay: float,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """`peak` is a decaying maximum of the gradient's size."""
    if weight_decay:
        gradient = gradient + weight_decay * parameter
    mean = beta1 * mean + (1 - beta1) * gradient
    peak = xp.maximum(beta2 * peak, xp.abs(gradient) + eps)
    return parameter - step_size * mean / peak, mean, peak


@OptimizerStep
def rmsprop_update(
    xp: Namespace, parameter: Array, gradient: Array, square: Array, mean: Array, velocity: Array,
    lr: float, alpha: float, eps: float, weight_decay: float, momentum: float,
) -> tuple[Array, Array, Array, Array]:  # fmt: skip
    """`mean` is for centered RMSprop and `velocity` for momentum. Either may be None."""
    if weight_decay:
        gradient = gradient + weight_decay * parameter
    variance = square = alpha * square + (1 - alpha) * gradient * gradient
    if mean is not None:
        mean = alpha * mean + (1 - alpha) * gradient
        variance = square - mean * mean  # rounding can make this negative
        variance = xp.where(variance < 0, xp.zeros_like(variance), variance)
    step = gradient / (xp.sqrt(variance) + eps)
    if velocity is not None:
        step = velocity = momentum * velocity + step
    return parameter - lr * step, square, mean, velocity


@OptimizerStep
def adagrad_update(
    xp: Namespace, parameter: Array, gradient: Array, total: Array, lr: float, eps: float,
    weight_decay: float,
) -> tuple[Array, Array]:  # fmt: skip
    """`total` is the sum of all squared gradients."""
    if weight_decay:
        gradient = gradient + weight_decay * parameter
    total = total + gradient * gradient
    return parameter - lr * gradient / (xp.sqrt(total) + eps), total


@OptimizerStep
def adadelta_update(
    xp: Namespace, parameter: Array, gradient: Array, square: Array, moved: Array, lr: float,
    rho: float, eps: float, weight_decay: float,
) -> tuple[Array, Array, Array]:  # fmt: skip
    """`square` and `moved` are running means of the squared gradient and of the squared step."""
    if weight_decay:
        gradient = gradient + weight_decay * parameter
    square = rho * square + (1 - rho) * gradient * gradient
    step = xp.sqrt(moved + eps) / xp.sqrt(square + eps) * gradient
    return parameter - lr * step, square, rho * moved + (1 - rho) * step * step
