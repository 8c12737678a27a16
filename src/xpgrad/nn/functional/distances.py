"""Lengths, distances and angles of vectors."""

from typing import Any

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.shapes import as_axes, as_axis
from xpgrad.nn.functional.operands import as_float, cast_like, narrowed, widened
from xpgrad.ops.norms import vector_norm
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions.manipulation import broadcast_arrays
from xpgrad.tensors.tensor import Tensor, wrap

__all__ = ["cosine_similarity", "normalize", "pairwise_distance"]


def _unit(x: Tensor, p: float, dim: Any, eps: float) -> Tensor:
    axes = as_axes(dim, x.ndim or 1)[: x.ndim]
    return x / fn.clip(wrap(vector_norm(x._share(), axes, float(p))), float(eps))


def normalize(input: ArrayLike, p: float = 2.0, dim: Any = 1, eps: float = 1e-12) -> Tensor:
    """x / max(|x|, eps), where |x| is the p-norm along `dim`."""
    x, half = widened(as_float(input, allow_complex=True))
    return narrowed(_unit(wrap(x), p, dim, eps), half)


def cosine_similarity(x1: ArrayLike, x2: ArrayLike, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. The operands broadcast."""
    x, half = widened(as_float(x1))
    a, b = wrap(x), wrap(cast_like(x2, x))
    wide_a, wide_b = broadcast_arrays(a, b)
    axis = as_axis(dim, wide_a.ndim) - wide_a.ndim
    if -axis > min(a.ndim, b.ndim) or a.shape[axis] != b.shape[axis]:
        a, b = wide_a, wide_b
    return narrowed((_unit(a, 2, axis, eps) * _unit(b, 2, axis, eps)).sum(axis), half)


def pairwise_distance(
    x1: ArrayLike, x2: ArrayLike, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The p-norm of x1 - x2 + eps, along the last axis."""
    x, half = widened(as_float(x1))
    gap = wrap(x) - wrap(cast_like(x2, x)) + float(eps)
    out = wrap(vector_norm(gap._share(), as_axes(-1, gap.ndim), float(p)))
    return narrowed(out if keepdim else out.squeeze(-1), half)
