"""ReLU, GELU, dropout, softmax and the cross-entropy loss."""

import math

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.dtypes import dtype_of
from xpgrad.core.op import Op
from xpgrad.ops.composite import Composite, FusedOp
from xpgrad.ops.creation import count_up
from xpgrad.ops.elementary import exp, log, sigmoid, square
from xpgrad.ops.indexing import read
from xpgrad.ops.linear import total
from xpgrad.ops.pointwise import (
    Pointwise,
    add,
    divide,
    equal,
    less_equal,
    multiply,
    negative,
    stop_gradient,
    subtract,
    where,
)
from xpgrad.ops.reductions import largest

# Chebyshev series of (1 + 2x) exp(x^2) erfc(x) in t = (x - 3) / (x + 3), for x >= 0.
ERFC_SERIES = (
    1.17756257419656, 0.005353904539615676, -0.09377550342284209, 0.05436652555744322,
    -0.018976596707845208, 0.004453426061462712, -0.0006335531710553147, 1.7661719523171593e-05,
    1.2841532864056671e-05, -2.0072285659059913e-06, -1.807522790414837e-07, 7.549828343825093e-08,
    1.885668523838603e-09, -2.699519049798364e-09, -1.460079119939105e-11, 1.0361607445969489e-10,
    1.475715976623473e-12, -4.277340064396911e-12, -2.07922492859799e-13, 1.8134502003176963e-13,
    1.973425574544739e-14, -7.287943737592673e-15, -1.5169878690228116e-15, 2.3514112258781403e-16,
    1.0006111691821667e-16,
)  # fmt: skip
FLOAT32_TERMS = 12
TANH_SCALE, TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def scaled_erfc(xp: Namespace, magnitude: Array) -> Array:
    """exp(x^2) erfc(x), for a raw array of finite x >= 0."""
    series = ERFC_SERIES if dtype_of(magnitude).itemsize > 4 else ERFC_SERIES[:FLOAT32_TERMS]
    twice_t = 2 * (magnitude - 3) / (magnitude + 3)
    b1 = b2 = xp.zeros_like(magnitude)
    for coefficient in series[:0:-1]:  # Clenshaw's recurrence
        b1, b2 = twice_t * b1 - b2 + coefficient, b1
    return (0.5 * twice_t * b1 - b2 + series[0]) / (1 + 2 * magnitude)


def _erfc(xp: Namespace, x: Array) -> Array:
    magnitude = xp.clip(xp.abs(x), None, 30.0)  # erfc(30) already underflows
    tail = scaled_erfc(xp, magnitude) * xp.exp(-magnitude * magnitude)
    return xp.where(x < 0, 2 - tail, tail)


@Composite
def relu_backward(g: Value, out: Value) -> Value:
    return where(less_equal(out, 0), 0, g)


erfc: Op = Pointwise(
    "erfc",
    lambda a: multiply(exp(negative(square(a))), -2 / math.sqrt(math.pi)),
    kernel=_erfc,
    promotes_like="exp",
)
relu: Op = Pointwise(
    "relu",
    lambda g, out: relu_backward(g, out),
    kernel=lambda xp, x: xp.maximum(x, xp.zeros_like(x)),
    promotes_like="positive",
)


@FusedOp
def gelu(x: Value, *, approximate: bool) -> Value:
    """x * P(Z < x), where Z is a standard normal variable."""
    if approximate:  # (1 + tanh(u)) / 2 = sigmoid(2u)
        cubic = multiply(x, add(TANH_SCALE, multiply(square(x), TANH_SCALE * TANH_CUBIC)))
        return multiply(x, sigmoid(cubic))
    return multiply(x, multiply(erfc(multiply(x, -math.sqrt(0.5))), 0.5))


@FusedOp
def masked_scale(x: Value, keep: Value, *, scale: float) -> Value:
    """Dropout with a given mask: x * scale where `keep` is true, and 0 elsewhere."""
    return where(keep, multiply(x, scale), 0)


def _row_max(x: Value) -> Value:
    """Each row's maximum. Subtracting it leaves softmax unchanged, and `exp` cannot overflow."""
    return largest(stop_gradient(x), axes=(x.ndim - 1,)) if x.shape[-1] else 0


@FusedOp
def softmax(x: Value) -> Value:
    """exp(x) / sum(exp(x)) along the last axis."""
    last = (x.ndim - 1,)
    weights = exp(subtract(x, _row_max(x)))
    return divide(weights, total(weights, axes=last))


@FusedOp
def log_softmax(x: Value) -> Value:
    """x - log(sum(exp(x))) along the last axis."""
    last = (x.ndim - 1,)
    shifted = subtract(x, _row_max(x))
    return subtract(shifted, log(total(exp(shifted), axes=last)))


@FusedOp
def class_loss(logits: Value, labels: Value, *, ignored: int) -> Value:
    """-log softmax(logits)[label] for each row, and 0 where the label is `ignored`."""
    skipped = equal(labels, ignored)
    rows = count_up(length=logits.shape[0], device=device_of(logits))
    chosen = read(log_softmax(logits), rows, where(skipped, 0, labels), path=())
    return where(skipped, 0, negative(chosen))
