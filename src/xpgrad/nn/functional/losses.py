"""Losses for predicting numbers and distributions, and what all losses share."""

import math
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike
from xpgrad.core.dtypes import DType, dtype_of
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import broadcasts_to
from xpgrad.nn.functional.operands import as_float, cast_checked, cast_like, narrowed, widened
from xpgrad.ops.indexing import reshape
from xpgrad.ops.linear import total
from xpgrad.ops.losses import huber, huber_distance, squared_distance
from xpgrad.ops.pointwise import cast, chain, divide
from xpgrad.ops.searching import check_range
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.tensor import Tensor, apply, wrap

__all__ = [
    "gaussian_nll_loss", "huber_loss", "kl_div", "l1_loss", "mse_loss", "poisson_nll_loss",
    "smooth_l1_loss",
]  # fmt: skip


def check_reduction(reduction: str, size_average: Any, reduce: Any) -> None:
    if getattr(size_average, "ndim", 0):
        raise TypeError("Make the loss first, and then call it: nn.MSELoss()(input, target).")
    if size_average is not None or reduce is not None:
        raise ValueError("size_average and reduce are not supported: pass reduction= instead.")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", not {reduction!r}.')


def _mean(losses: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return losses.mean()
    terms = losses._share()
    axes, shares = tuple(range(terms.ndim)), cast(weights._share(), dtype_of(terms))
    count = total(reshape(shares, terms.shape), axes=axes)
    return wrap(reshape(divide(total(terms, axes=axes), count), ()))


def reduced(
    losses: Tensor, reduction: str, half: DType | None, weights: Tensor | None = None
) -> Tensor:
    """The losses, their sum or their mean, which with `weights` divides by their sum."""
    if reduction == "sum":
        losses = losses.sum()
    elif reduction == "mean":
        with dtypes.ignore_fp_errors():  # the mean of nothing is NaN
            losses = _mean(losses, weights)
    return narrowed(losses, half)


def paired(
    name: str, input: ArrayLike, target: ArrayLike, may_stretch: bool = False
) -> tuple[Tensor, Tensor, DType | None]:
    """Input and target in one dtype. Their shapes must match: broadcasting is usually a bug."""
    x, half = widened(as_float(input))
    y = cast_like(target, x)
    if x.shape != y.shape and not (may_stretch and broadcasts_to(y.shape, x.shape)):
        raise ShapeError(
            f"{name} got input of shape {tuple(x.shape)} and a target of shape {tuple(y.shape)}. "
            "Reshape one to match, or use xg.broadcast_to if broadcasting is meant."
        )
    return wrap(x), wrap(y), half


def _weighted(losses: Tensor, weight: ArrayLike, name: str) -> tuple[Tensor, Tensor | None]:
    if weight is None:
        return losses, None
    weights = wrap(cast_checked(weight, losses._borrow(), losses.shape, f"The weight of {name}"))
    return losses * weights, weights


def mse_loss(
    input: ArrayLike,
    target: ArrayLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: ArrayLike = None,
) -> Tensor:
    """(input - target)^2."""
    check_reduction(reduction, size_average, reduce)
    x, y, half = paired("mse_loss", input, target)
    if weight is None and reduction != "none" and (count := math.prod(x.shape)):
        loss = apply(squared_distance, x, y)
        return narrowed(loss / count if reduction == "mean" else loss, half)
    losses, weights = _weighted(fn.square(x - y), weight, "mse_loss")
    return reduced(losses, reduction, half, weights)


def l1_loss(
    input: ArrayLike,
    target: ArrayLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: ArrayLike = None,
) -> Tensor:
    """|input - target|."""
    check_reduction(reduction, size_average, reduce)
    x, y, half = paired("l1_loss", input, target)
    losses, weights = _weighted(abs(x - y), weight, "l1_loss")
    return reduced(losses, reduction, half, weights)


def huber_loss(
    input: ArrayLike,
    target: ArrayLike,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: ArrayLike = None,
) -> Tensor:
    """Half the squared error up to `delta`, and from there on a line of the same slope."""
    check_reduction(reduction, None, None)
    if not delta > 0:
        raise ValueError(f"delta must be positive, not {delta}.")
    x, y, half = paired("huber_loss", input, target)
    if weight is None and reduction != "none" and (count := math.prod(x.shape)):
        loss = apply(huber_distance, x, y, delta=float(delta))
        return narrowed(loss / (2 * count if reduction == "mean" else 2), half)
    return reduced(
        _weighted(apply(huber, x - y, delta=float(delta)), weight, "huber_loss")[0], reduction, half
    )


def smooth_l1_loss(
    input: ArrayLike,
    target: ArrayLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`huber_loss` with delta = beta, divided by beta. At 0 that is `l1_loss`."""
    check_reduction(reduction, size_average, reduce)
    if not beta >= 0:
        raise ValueError(f"beta must not be negative, but is {beta}.")
    x, y, half = paired("smooth_l1_loss", input, target)
    if beta and reduction != "none":
        return narrowed(huber_loss(x, y, reduction, beta) / float(beta), half)
    losses = apply(huber, x - y, delta=float(beta)) / float(beta) if beta else abs(x - y)
    return reduced(losses, reduction, half)


def kl_div(
    input: ArrayLike,
    target: ArrayLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """target * (log(target) - input), where the input holds log-probabilities.

    The divergence for each example is `reduction="batchmean"`; "mean" also divides by the classes.
    """
    check_reduction("sum" if reduction == "batchmean" else reduction, size_average, reduce)
    x, y, half = paired("kl_div", input, target, may_stretch=True)
    with dtypes.ignore_fp_errors():  # `chain` makes 0 * inf zero, for a target probability of 0
        probs, logarithms = (fn.exp(y), y) if log_target else (y, fn.log(y))
        losses = apply(chain, probs, logarithms - x)
        if reduction == "batchmean":
            return narrowed(losses.sum() / math.prod(x.shape[:1]), half)
    return reduced(losses, reduction, half)


def poisson_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    log_input: bool = True,
    full: bool = False,
    size_average: None = None,
    eps: float = 1e-8,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """rate - count * log(rate). `full` adds Stirling's approximation of log(count!)."""
    check_reduction(reduction, size_average, reduce)
    x, y, half = paired("poisson_nll_loss", input, target)
    losses = fn.exp(x) - y * x if log_input else x - y * fn.log(x + float(eps))
    if full:
        n = fn.maximum(y, 1)
        losses = losses + fn.where(y > 1, n * fn.log(n) - n + 0.5 * fn.log(2 * math.pi * n), 0)
    return reduced(losses, reduction, half)


def gaussian_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    var: ArrayLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """(log(var) + (input - target)^2 / var) / 2. `full` adds the constant log(2 pi) / 2."""
    check_reduction(reduction, None, None)
    x, y, half = paired("gaussian_nll_loss", input, target, may_stretch=True)
    variance = wrap(cast_like(var, x._borrow()))
    variance = variance[..., None] if x.ndim and variance.shape == x.shape[:-1] else variance
    if variance.ndim not in (0, x.ndim) or not broadcasts_to(variance.shape, x.shape):
        raise ShapeError(f"var has shape {variance.shape}, which does not fit input of {x.shape}.")
    signs = -(variance < 0).astype(dtypes.int64)
    check_range(signs._share(), size=2, what="var must not be negative. Its sign")
    floor = fn.maximum(variance.detach(), float(eps))  # clamps the value, not the gradient
    variance = floor + (variance - variance.detach())
    losses = 0.5 * (fn.log(variance) + fn.square(x - y) / variance)
    return reduced(losses + 0.5 * math.log(2 * math.pi) if full else losses, reduction, half)
