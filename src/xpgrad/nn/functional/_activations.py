"""Activations and dropout."""

from typing import Any

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Value
from xpgrad.core.op import Op
from xpgrad.core.shapes import as_axis
from xpgrad.nn.functional._operands import floating, widened
from xpgrad.ops import activations, elementary
from xpgrad.ops.indexing import reshape
from xpgrad.ops.pointwise import cast, greater_equal, multiply
from xpgrad.ops.searching import along_axis
from xpgrad.tensors.sampling import words
from xpgrad.tensors.tensor import Tensor, apply, as_tensor, wrap


def _written(input: Any, result: Tensor, inplace: bool) -> Tensor:
    if not inplace or not isinstance(input, Tensor):
        return result
    input[...] = result
    return input


def relu(input: Any, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return _written(input, apply(activations.relu, input), inplace)


def tanh(input: Any) -> Tensor:
    """The hyperbolic tangent."""
    return apply(elementary.tanh, input)


def sigmoid(input: Any) -> Tensor:
    """1 / (1 + exp(-x))."""
    return wrap(elementary.sigmoid(floating(input, allow_complex=True)))


def gelu(input: Any, approximate: str = "none") -> Tensor:
    """x times the normal distribution function at x, or its approximation by "tanh"."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f'approximate must be "none" or "tanh", not {approximate!r}.')
    return wrap(activations.gelu(floating(input), approximate=approximate == "tanh"))


def _over(op: Op, input: Any, dim: int, dtype: Any) -> Tensor:
    x, half = widened(floating(input if dtype is None else as_tensor(input).astype(dtype)))
    axis = as_axis(dim, x.ndim or 1)
    if not x.ndim:
        x = reshape(op(reshape(x, (1,))), ())
    elif x.shape[axis]:
        x = along_axis(op, x, axis)
    return wrap(x if half is None else cast(x, half))


def softmax(input: Any, dim: int, *, dtype: Any = None) -> Tensor:
    """exp(x) / sum(exp(x)) along `dim`."""
    return _over(activations.softmax, input, dim, dtype)


def log_softmax(input: Any, dim: int, *, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`, without overflow."""
    return _over(activations.log_softmax, input, dim, dtype)


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"A dropout probability must be from 0 to 1, not {p}.")


def drop(x: Value, p: float) -> Value:
    if p == 1:
        return multiply(x, 0)
    keep = greater_equal(words(x.shape, device_of(x))._read(), int(float(p) * 2**32))
    return activations.masked_scale(x, keep, scale=1 / (1 - float(p)))


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with chance `p`, and scale the others to keep the expected value."""
    check_probability(p)
    if not training or p == 0:
        return as_tensor(input)
    return _written(input, wrap(drop(floating(input, allow_complex=True), p)), inplace)
