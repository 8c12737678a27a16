"""Dropout of elements and of whole channels."""

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import ArrayLike, Shape, Value
from xpgrad.core.errors import ShapeError
from xpgrad.nn.functional.operands import as_float, maybe_inplace
from xpgrad.nn.functional.window_arguments import SIDES, for_each_dimension
from xpgrad.ops import activations
from xpgrad.ops.pointwise import greater_equal, multiply, where
from xpgrad.tensors.functions.random import words
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap

__all__ = [
    "alpha_dropout", "dropout", "dropout1d", "dropout2d", "dropout3d", "feature_alpha_dropout",
]  # fmt: skip

SELU_FLOOR = -1.7580993408473766  # the limit of selu(x) for x towards minus infinity


def check_probability(p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"A dropout probability must be from 0 to 1, not {p}.")


def _keep_mask(x: Value, p: float, axes: int | None) -> Value:
    """A random mask of what to keep. It varies along the first `axes` axes, or with None all."""
    shape: Shape = x.shape[:axes]
    draws = words((*shape, *[1] * (x.ndim - len(shape))), device_of(x))
    return greater_equal(draws._share(), int(float(p) * 2**32))


def drop(x: Value, p: float, axes: int | None = None) -> Value:
    if p == 1:
        return multiply(x, 0)
    return activations.masked_scale(x, _keep_mask(x, p, axes), scale=1 / (1 - float(p)))


def dropout(
    input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zero each element with probability `p`, and scale the rest to keep the expected value."""
    check_probability(p)
    if not training or p == 0:
        return as_tensor(input)
    return maybe_inplace(input, wrap(drop(as_float(input, allow_complex=True), p)), inplace)


def channel_dropout(
    dims: int, input: ArrayLike, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """`dropout` of whole channels."""
    check_probability(p)
    x = as_tensor(input)
    if x.ndim - dims not in ((0, 1, 2) if dims == 2 else (1, 2)):
        raise ShapeError(f"dropout{dims}d needs (batch, channels, {SIDES[dims]}), not {x.shape}.")
    if not training or p == 0:
        return x
    axes = 2 if dims == 2 else x.ndim - dims  # PyTorch's dropout2d always takes axis 0 as a batch
    return maybe_inplace(input, wrap(drop(as_float(x, allow_complex=True), p, axes)), inplace)


dropout1d, dropout2d, dropout3d = for_each_dimension(channel_dropout, "dropout")


def _alpha_drop(
    input: ArrayLike, p: float, training: bool, inplace: bool, axes: int | None
) -> Tensor:
    check_probability(p)
    if not training or p in (0, 1):
        return dropout(input, p, training, inplace)
    x, p = as_float(input), float(p)
    floored = wrap(where(_keep_mask(x, p, axes), x, SELU_FLOOR))
    out = (floored - p * SELU_FLOOR) / ((1 - p) * (1 + p * SELU_FLOOR**2)) ** 0.5
    return maybe_inplace(input, out, inplace)


def alpha_dropout(
    input: ArrayLike, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Dropout for SELU networks, which keeps a mean of 0 and a variance of 1."""
    return _alpha_drop(input, p, training, inplace, None)


def feature_alpha_dropout(
    input: ArrayLike, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """`alpha_dropout` of whole channels."""
    return _alpha_drop(input, p, training, inplace, 2)
