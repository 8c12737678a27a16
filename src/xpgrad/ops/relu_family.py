"""Activations that are variants of ReLU. At a kink, each has the derivative that PyTorch gives."""

from xpgrad.core.boxes import Value
from xpgrad.ops.composite import FusedOp
from xpgrad.ops.elementary import expm1, logaddexp, sigmoid, tanh
from xpgrad.ops.pointwise import add, divide, greater, greater_equal, less_equal, multiply, where


def _between(x: Value, low: float, high: float) -> Value:
    return where(less_equal(x, low), low, where(greater_equal(x, high), high, x))


@FusedOp
def leaky_relu(x: Value, *, slope: float) -> Value:
    """x above zero, and slope * x below."""
    return where(greater(x, 0), x, multiply(x, slope))


@FusedOp
def prelu(x: Value, slopes: Value) -> Value:
    """`leaky_relu` with an array of slopes, which broadcasts to the shape of x."""
    return where(greater(x, 0), x, multiply(x, slopes))


@FusedOp
def hardtanh(x: Value, *, low: float, high: float) -> Value:
    """x, limited to [low, high]."""
    return _between(x, low, high)


@FusedOp
def hardsigmoid(x: Value) -> Value:
    """The line from 0 at -3 to 1 at 3, and constant outside."""
    return divide(add(_between(x, -3, 3), 3), 6)


@FusedOp
def hardswish(x: Value) -> Value:
    """x * hardsigmoid(x)."""
    return multiply(x, hardsigmoid(x))


@FusedOp
def elu(x: Value, *, alpha: float) -> Value:
    """x above zero, and alpha * (exp(x) - 1) below."""
    is_above = greater(x, 0)
    return where(is_above, x, multiply(expm1(where(is_above, 0, x)), alpha))


@FusedOp
def softplus(x: Value, *, threshold: float) -> Value:
    """log(1 + exp(x)), and x itself above the threshold."""
    return where(greater(x, threshold), x, logaddexp(x, 0))


@FusedOp
def silu(x: Value) -> Value:
    """x * sigmoid(x)."""
    return multiply(x, sigmoid(x))


@FusedOp
def mish(x: Value) -> Value:
    """x * tanh(log(1 + exp(x)))."""
    return multiply(x, tanh(logaddexp(x, 0)))
