"""Margin losses for ranking and for learning embeddings. Their targets are 1 and -1."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.errors import ShapeError
from xpgrad.nn.functional.activations import softplus
from xpgrad.nn.functional.distances import cosine_similarity, pairwise_distance
from xpgrad.nn.functional.losses import check_reduction, paired, reduced
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = [
    "cosine_embedding_loss", "hinge_embedding_loss", "margin_ranking_loss", "soft_margin_loss",
    "triplet_margin_loss", "triplet_margin_with_distance_loss",
]  # fmt: skip


def _hinge(x: Tensor) -> Tensor:
    """max(x, 0), whose derivative at 0 is 1, as in PyTorch's margin losses."""
    return fn.clip(x, 0)


def soft_margin_loss(
    input: ArrayLike,
    target: ArrayLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """log(1 + exp(-target * input))."""
    check_reduction(reduction, size_average, reduce)
    x, y, half = paired("soft_margin_loss", input, target)
    return reduced(softplus(-y * x, 1, math.inf), reduction, half)


def hinge_embedding_loss(
    input: ArrayLike,
    target: ArrayLike,
    margin: float = 1.0,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """The distance x for a target of 1, and max(0, margin - x) for one of -1."""
    check_reduction(reduction, size_average, reduce)
    x, y, half = paired("hinge_embedding_loss", input, target, may_stretch=True)
    losses = fn.where(y != -1, x, 0) + fn.where(y != 1, _hinge(float(margin) - x), 0)
    return reduced(losses, reduction, half)


def margin_ranking_loss(
    input1: ArrayLike,
    input2: ArrayLike,
    target: ArrayLike,
    margin: float = 0,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """max(0, margin - target * (input1 - input2))."""
    check_reduction(reduction, size_average, reduce)
    first, second, half = paired("margin_ranking_loss", input1, input2, may_stretch=True)
    lead, y, _ = paired("margin_ranking_loss", first - second, target, may_stretch=True)
    return reduced(_hinge(float(margin) - y * lead), reduction, half)


def cosine_embedding_loss(
    input1: ArrayLike,
    input2: ArrayLike,
    target: ArrayLike,
    margin: float = 0,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """1 - cos for a target of 1, and max(0, cos - margin) for one of -1."""
    check_reduction(reduction, size_average, reduce)
    cosines = cosine_similarity(input1, input2, -1, 1e-6)
    cosines, y, half = paired("cosine_embedding_loss", cosines, target, may_stretch=True)
    apart = fn.where(y == -1, _hinge(cosines - float(margin)), 0)
    return reduced(fn.where(y == 1, 1 - cosines, apart), reduction, half)


def triplet_margin_with_distance_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """max(0, margin + d(anchor, positive) - d(anchor, negative)).

    With `swap`, the positive takes the anchor's place where it is nearer to the negative.
    """
    check_reduction(reduction, None, None)
    if not margin > 0:
        raise ValueError(f"margin must be positive, not {margin}.")
    a = as_tensor(anchor)
    p, n = as_tensor(positive, a.device), as_tensor(negative, a.device)
    if not a.ndim == p.ndim == n.ndim:
        raise ShapeError(f"A triplet's shapes {a.shape}, {p.shape} and {n.shape} do not match.")
    distance = distance_function or pairwise_distance
    far = fn.minimum(distance(a, n), distance(p, n)) if swap else distance(a, n)
    return reduced(_hinge(float(margin) + distance(a, p) - far), reduction, None)


def triplet_margin_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss`, by `pairwise_distance` in the p-norm."""
    check_reduction(reduction, size_average, reduce)
    options: dict[str, Any] = {"margin": margin, "swap": swap, "reduction": reduction}
    options["distance_function"] = partial(pairwise_distance, p=p, eps=eps)
    return triplet_margin_with_distance_loss(anchor, positive, negative, **options)
