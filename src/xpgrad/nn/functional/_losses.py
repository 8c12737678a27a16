"""Loss functions."""

import math
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import DType, dtype_of
from xpgrad.core.errors import ShapeError
from xpgrad.nn.functional._operands import beside, floating, like, positions, shaped, widened
from xpgrad.ops.activations import class_loss, log_softmax
from xpgrad.ops.indexing import moveaxis, reshape
from xpgrad.ops.linear import total
from xpgrad.ops.pointwise import cast, chain, divide
from xpgrad.ops.searching import check_range
from xpgrad.tensors import elementwise as fn
from xpgrad.tensors.tensor import Tensor, apply, wrap


def check_reduction(reduction: str, size_average: Any, reduce: Any) -> None:
    if size_average is not None or reduce is not None:
        raise ValueError("size_average and reduce are not supported: pass reduction= instead.")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')


def _mean(losses: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return losses.mean()
    terms = losses._read()
    axes, shares = tuple(range(terms.ndim)), cast(weights._read(), dtype_of(terms))
    count = total(reshape(shares, terms.shape), axes=axes)
    return wrap(reshape(divide(total(terms, axes=axes), count), ()))


def _reduced(losses: Tensor, reduction: str, weights: Tensor | None, half: DType | None) -> Tensor:
    if reduction == "sum":
        losses = losses.sum()
    elif reduction == "mean":
        with dtypes.quietly():  # the mean of nothing is NaN
            losses = _mean(losses, weights)
    return losses if half is None else losses.astype(half)


def mse_loss(
    input: Any,
    target: Any,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: Any = None,
) -> Tensor:
    """(input - target)^2. The shapes must be equal: broadcasting here is nearly always a slip."""
    check_reduction(reduction, size_average, reduce)
    x, half = widened(floating(input))
    y = like(target, x)
    if x.shape != y.shape:
        raise ShapeError(
            f"mse_loss got input of shape {tuple(x.shape)} and a target of shape {tuple(y.shape)}. "
            "Reshape one to match, or use xg.broadcast_to if broadcasting is meant."
        )
    losses = fn.square(wrap(x) - wrap(y))
    if weight is None:
        return _reduced(losses, reduction, None, half)
    weights = wrap(shaped(weight, x, tuple(x.shape), "The weight of mse_loss"))
    return _reduced(losses * weights, reduction, weights, half)


def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log softmax(input)[target], for logits of shape (classes,) or (batch, classes, ...).

    The target holds a class number for each prediction, or a chance for each logit.

    >>> cross_entropy([[0.0, 0.0]], [1])
    Tensor(0.69314718)
    """
    check_reduction(reduction, size_average, reduce)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    logits, half = widened(floating(input))
    target = beside(target, logits)
    axis = min(logits.ndim - 1, 1)
    if axis < 0 or logits.shape[axis] == 0:
        raise ShapeError(f"cross_entropy finds no classes in logits of shape {logits.shape}.")
    classes, shape = logits.shape[axis], (*logits.shape[:axis], *logits.shape[axis + 1 :])
    weight = shaped(weight, logits, (classes,), "The weight of cross_entropy")
    weights = None if weight is None else wrap(weight)

    def as_rows(x: Value) -> Value:
        return reshape(moveaxis(x, axis, -1), (math.prod(shape), classes))

    counted, smoothing = None, float(label_smoothing)
    if target.shape == logits.shape and dtypes.is_floating(dtype_of(target)):
        chances = wrap(as_rows(like(wrap(target), logits)))
        chances = (1 - smoothing) * chances + smoothing / classes
        losses = _expected_surprise(as_rows(logits), chances, weights)
    elif tuple(target.shape) == shape:
        labels = reshape(positions(wrap(target), logits, "Class labels"), (math.prod(shape),))
        losses, counted = _label_losses(
            as_rows(logits), labels, weights, int(ignore_index), smoothing
        )
    else:
        raise ShapeError(
            f"For logits of shape {tuple(logits.shape)}, with {classes} classes on axis {axis}, "
            f"cross_entropy needs labels of shape {shape} or floating-point chances of the logits' "
            f"shape, but got {dtype_of(target)} of shape {tuple(target.shape)}."
        )
    return _reduced(wrap(reshape(losses._read(), shape)), reduction, counted, half)


def _expected_surprise(logits: Value, chances: Any, weights: Tensor | None) -> Tensor:
    """-sum(weight * chance * log p). A class with no chance counts for nothing, even if p is 0."""
    chances = chances if weights is None else chances * weights
    with dtypes.quietly():
        return -apply(chain, wrap(log_softmax(logits)), chances).sum(-1)


def _label_losses(
    logits: Value, labels: Value, weights: Tensor | None, ignored: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and how much the row counts in a mean."""
    classes = logits.shape[1]
    labels = check_range(labels, size=classes, what="The label", ignored=ignored)
    losses = wrap(class_loss(logits, labels, ignored=ignored))
    counted = kept = wrap(labels) != ignored
    if weights is not None:
        counted = fn.where(kept, weights[fn.where(kept, wrap(labels), 0)], 0)
        losses = losses * counted
    if smoothing:
        uniform = fn.where(kept, _expected_surprise(logits, 1 / classes, weights), 0)
        losses = (1 - smoothing) * losses + smoothing * uniform
    return losses, counted
