"""Losses for predicting classes."""

import math
import warnings
from typing import Any, NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Shape, Value
from xpgrad.core.dtypes import DType, dtype_of
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import broadcasts_to
from xpgrad.nn.functional.activations import relu, softplus
from xpgrad.nn.functional.losses import check_reduction, paired, reduced
from xpgrad.nn.functional.operands import (
    as_float,
    as_indices,
    cast_checked,
    cast_like,
    narrowed,
    on_device,
    widened,
)
from xpgrad.ops.activations import class_loss, log_softmax
from xpgrad.ops.indexing import moveaxis, reshape
from xpgrad.ops.losses import binary_surprise, label_loss, logistic_loss, smoothed_class_loss
from xpgrad.ops.pointwise import chain
from xpgrad.ops.searching import check_range
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions.creation import arange
from xpgrad.tensors.tensor import Tensor, apply, wrap

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy",
    "multi_margin_loss", "multilabel_soft_margin_loss", "nll_loss",
]  # fmt: skip


class _Scores(NamedTuple):
    """Scores of shape (classes,) or (batch, classes, ...), with a row for each prediction."""

    name: str
    given: Value
    axis: int
    shape: Shape  # of the predictions
    weights: Tensor | None
    half: DType | None

    @classmethod
    def of(cls, name: str, input: ArrayLike, weight: ArrayLike) -> "_Scores":
        x, half = widened(as_float(input))
        axis = min(x.ndim - 1, 1)
        if axis < 0 or x.shape[axis] == 0:
            raise ShapeError(f"{name} finds no classes in input of shape {x.shape}.")
        weight = cast_checked(weight, x, (x.shape[axis],), f"The weight of {name}")
        shape = (*x.shape[:axis], *x.shape[axis + 1 :])
        return cls(name, x, axis, shape, None if weight is None else wrap(weight), half)

    def as_rows(self, x: Value) -> Value:
        return reshape(moveaxis(x, self.axis, -1), (math.prod(self.shape), x.shape[self.axis]))

    def labels(self, target: Value, ignored: int | None, alternative: str = "") -> Value:
        classes = self.given.shape[self.axis]
        if tuple(target.shape) != self.shape:
            raise ShapeError(
                f"For input of shape {tuple(self.given.shape)}, with {classes} classes on axis "
                f"{self.axis}, {self.name} needs labels of shape {self.shape}{alternative}, "
                f"but got {dtype_of(target)} of shape {tuple(target.shape)}."
            )
        labels = as_indices(wrap(target), self.given, "Class labels")
        labels = reshape(labels, (math.prod(self.shape),))
        return check_range(labels, size=classes, what="The label", ignored=ignored)

    def shares(self, labels: Value, ignored: int) -> Tensor:
        """The weight of each row in the mean: its class's weight, or 0 if it is ignored."""
        kept = wrap(labels) != ignored
        if self.weights is None:
            return kept
        return fn.where(kept, self.weights[fn.where(kept, wrap(labels), 0)], 0)

    def reduced(self, losses: Tensor, reduction: str, shares: Tensor | None = None) -> Tensor:
        return reduced(wrap(reshape(losses._share(), self.shape)), reduction, self.half, shares)


def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """-log softmax(input)[target], for logits of shape (classes,) or (batch, classes, ...).

    The target holds a class number for each prediction, or a probability for each logit.

    >>> cross_entropy([[0.0, 0.0]], [1])
    Tensor(0.69314718)
    """
    check_reduction(reduction, size_average, reduce)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}.")
    scores, smoothing = _Scores.of("cross_entropy", input, weight), float(label_smoothing)
    logits, target = scores.as_rows(scores.given), on_device(target, scores.given)
    weights, ignored, even = scores.weights, int(ignore_index), smoothing / logits.shape[1]
    if target.shape == scores.given.shape and dtypes.is_floating(dtype_of(target)):
        if ignored >= 0:
            warnings.warn(f"ignore_index={ignored} has no effect on soft targets.", stacklevel=2)
        probs = (1 - smoothing) * wrap(scores.as_rows(cast_like(wrap(target), logits))) + even
        return scores.reduced(_soft_target_loss(logits, probs, weights), reduction)
    labels = scores.labels(target, ignored, " or floating-point probabilities of the input's shape")
    shares = scores.shares(labels, ignored)
    if smoothing and weights is None:
        losses = wrap(smoothed_class_loss(logits, labels, ignored=ignored, smoothing=smoothing))
    else:
        losses = wrap(class_loss(logits, labels, ignored=ignored))
        losses = losses if weights is None else losses * shares
        if smoothing:
            spread = fn.where(wrap(labels) != ignored, _soft_target_loss(logits, even, weights), 0)
            losses = (1 - smoothing) * losses + spread
    return scores.reduced(losses, reduction, shares)


def _soft_target_loss(logits: Value, probs: Any, weights: Tensor | None) -> Tensor:
    """-sum(weight * target * log p). A target of 0 adds 0, even where log p is -inf."""
    probs = probs if weights is None else probs * weights
    with dtypes.ignore_fp_errors():
        return -apply(chain, wrap(log_softmax(logits)), probs).sum(-1)


def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """-input[target], where the input holds log-probabilities."""
    check_reduction(reduction, size_average, reduce)
    scores, ignored = _Scores.of("nll_loss", input, weight), int(ignore_index)
    labels = scores.labels(on_device(target, scores.given), ignored)
    rows = wrap(scores.as_rows(scores.given))
    if weight is None and reduction != "none":
        loss = label_loss(rows._share(), labels, ignored=ignored, averages=reduction == "mean")
        return narrowed(wrap(loss), scores.half)
    shares = scores.shares(labels, ignored)
    kept = wrap(labels) != ignored
    chosen = rows[arange(len(rows), device=rows.device), fn.where(kept, wrap(labels), 0)]
    losses = fn.where(kept, -chosen, 0)
    return scores.reduced(losses if weight is None else losses * shares, reduction, shares)


def multi_margin_loss(
    input: ArrayLike,
    target: ArrayLike,
    p: int = 1,
    margin: float = 1.0,
    weight: ArrayLike = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """The sum of max(0, margin - x[target] + x[i])^p over wrong classes i, divided by len(x)."""
    check_reduction(reduction, size_average, reduce)
    if p not in (1, 2):
        raise ValueError(f"p must be 1 or 2, not {p}.")
    scores = _Scores.of("multi_margin_loss", input, weight)
    labels = wrap(scores.labels(on_device(target, scores.given), None))
    x = wrap(scores.as_rows(scores.given))
    is_target = labels[:, None] == arange(x.shape[1], device=x.device)
    chosen = fn.where(is_target, x, 0).sum(1, keepdims=True)
    losses = fn.where(is_target, 0, relu(float(margin) - chosen + x) ** int(p)).mean(1)
    losses = losses if scores.weights is None else losses * scores.weights[labels]
    return scores.reduced(losses, reduction)


def _factor(weight: ArrayLike, x: Tensor, name: str) -> Tensor:
    factor = wrap(cast_like(weight, x._borrow()))
    if not broadcasts_to(factor.shape, x.shape):
        raise ShapeError(f"{name} has shape {factor.shape}, which does not fit input of {x.shape}.")
    return factor


def _check_probs(x: Tensor, what: str) -> None:
    """Raise unless 0 <= x <= 1. It reuses the label check, which never makes a GPU synchronize."""
    x = fn.clip(x.detach(), -1e9, 1e9)
    outwards = fn.where(x > 1, fn.ceil(x), fn.where(x < 0, fn.floor(x), 0))
    check_range(outwards.astype(dtypes.int64)._share(), size=2, what=what)


def binary_cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """-y log(p) - (1 - y) log(1 - p), for probabilities p. Each log is at least -100."""
    check_reduction(reduction, size_average, reduce)
    p, y, half = paired("binary_cross_entropy", input, target)
    _check_probs(p, "For logits, use binary_cross_entropy_with_logits. The rounded input")
    _check_probs(y, "The rounded target of binary_cross_entropy")
    losses = apply(binary_surprise, p, y)
    losses = losses if weight is None else losses * _factor(weight, p, "weight")
    return reduced(losses, reduction, half)


def _logistic(x: Tensor, y: Tensor, weight: ArrayLike, pos_weight: ArrayLike) -> Tensor:
    if pos_weight is None:
        losses = apply(logistic_loss, x, y)
    else:
        positives = y * _factor(pos_weight, x, "pos_weight")
        with dtypes.ignore_fp_errors():
            losses = apply(chain, positives, softplus(-x, 1, math.inf))
            losses = losses + apply(chain, 1 - y, softplus(x, 1, math.inf))
    return losses if weight is None else losses * _factor(weight, x, "weight")


def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: ArrayLike = None,
) -> Tensor:
    """-pos_weight * y log sigmoid(x) - (1 - y) log sigmoid(-x), which never overflows."""
    check_reduction(reduction, size_average, reduce)
    x, y, half = paired("binary_cross_entropy_with_logits", input, target)
    return reduced(_logistic(x, y, weight, pos_weight), reduction, half)


def multilabel_soft_margin_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """The mean of `binary_cross_entropy_with_logits` over the last axis."""
    check_reduction(reduction, size_average, reduce)
    x, y, half = paired("multilabel_soft_margin_loss", input, target)
    return reduced(_logistic(x, y, weight, None).mean(-1), reduction, half)
