"""`scipy.spatial.distance`. The distance between two equal points has a gradient of zero."""

import functools
import math
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.dropin.numpy.operands import array_of, concrete, into_out
from xpgrad.dropin.scipy.linalg_solvers import rearranged
from xpgrad.dropin.scipy.registry import Unsupported, original, replaces
from xpgrad.ops.linalg.norm_at_zero import under_norm
from xpgrad.tensors.functions import linalg
from xpgrad.tensors.functions.elementwise import sqrt, square, where
from xpgrad.tensors.functions.manipulation import concat
from xpgrad.tensors.tensor import Tensor, wrap

scipy_distance = replaces("spatial.distance")

ALIASES = {
    "euclidean": ("e", "eu", "euclid"), "sqeuclidean": ("sqe", "sqeuclid"), "cosine": ("cos",),
    "cityblock": ("c", "cb", "cblock"), "chebyshev": ("ch", "cheb", "cheby", "chebychev"),
    "minkowski": ("m", "mi", "pnorm"), "correlation": ("co",), "seuclidean": ("s", "se"),
    "mahalanobis": ("mah", "mahal"),
}  # fmt: skip


def _full_name(metric: object, p: float) -> str:
    if not isinstance(metric, str):
        raise Unsupported("a function as the metric")
    given = metric.lower()
    name = next((name for name, short in ALIASES.items() if given in short), given)
    return "chebyshev" if name == "minkowski" and p == math.inf else name


def _weighted_sum(w: ArrayLike, terms: Tensor) -> Tensor:
    return (terms if w is None else terms * array_of(w)).sum(-1)


def _between(
    u: Tensor, v: Tensor, points: Tensor, metric: Any, p: float = 2, w: ArrayLike = None,
    V: ArrayLike = None, VI: ArrayLike = None,
) -> Tensor:  # fmt: skip
    """The distances between `u` and `v` on the last axis. `points` gives default (co)variances."""
    total = functools.partial(_weighted_sum, w)
    match metric := _full_name(metric, p):
        case "euclidean":
            return sqrt(total(square(u - v)))
        case "sqeuclidean":
            return total(square(u - v))
        case "cityblock":
            return total(abs(u - v))
        case "minkowski":
            apart = u - v if p == 2 else wrap(under_norm((u - v)._share(), axes=(u.ndim - 1,)))
            return total(abs(apart) ** p) ** (1 / p)
        case "chebyshev":
            return abs(u - v if w is None else where(array_of(w) > 0, u - v, 0)).max(-1)
        case "canberra":
            size = abs(u) + abs(v)
            return total(abs(u - v) / where(size == 0, 1, size))
        case "braycurtis":
            return total(abs(u - v)) / total(abs(u + v))
        case "correlation":
            count = u.shape[-1] if w is None else array_of(w).sum()
            u, v = (x - total(x)[..., None] / count for x in (u, v))
            return _between(u, v, points, "cosine", w=w)
        case "cosine":
            distance = 1 - total(u * v) / sqrt(total(square(u)) * total(square(v)))
            return distance + (distance.clip(0, 2) - distance).detach()  # clip the value only
        case "seuclidean":
            variances = points.var(0, ddof=1) if V is None else array_of(V)
            return sqrt(total(square(u - v) / variances))
        case "mahalanobis":
            centred = points - points.mean(0)
            VI = linalg.inv(centred.T @ centred / (len(points) - 1)) if VI is None else VI
            return sqrt(total((u - v) @ array_of(VI) * (u - v)))
    raise Unsupported(f"metric={metric!r}")


def _points(x: ArrayLike) -> Tensor:
    x = array_of(x)
    if x.ndim != 2 or x.dtype.kind == "c":
        raise ValueError(
            f"Points go in the rows of a real matrix, not {x.dtype} of shape {x.shape}."
        )
    return x.astype(np.float64, copy=False)


@scipy_distance
def cdist(
    XA: ArrayLike, XB: ArrayLike, metric: Any = "euclidean", *, out: Any = None, **options: Any
) -> Any:
    a, b = _points(XA), _points(XB)
    if a.shape[1] != b.shape[1]:
        raise ValueError(f"XA and XB need the same number of columns, not {a.shape} and {b.shape}.")
    return into_out(_between(a[:, None], b, concat([a, b]), metric, **options), out)


@scipy_distance
def pdist(X: ArrayLike, metric: Any = "euclidean", *, out: Any = None, **options: Any) -> Any:
    x = _points(X)
    first, second = np.triu_indices(len(x), 1)
    return into_out(_between(x[first], x[second], x, metric, **options), out)


@scipy_distance
def squareform(X: ArrayLike, force: str = "no", checks: bool = True) -> Tensor:
    x, routine = array_of(X), original("spatial.distance", "squareform")
    if checks and x.ndim == 2:
        routine(concrete(x, "squareform with checks=True"), force)
    return rearranged(lambda numbers: routine(numbers, force, False), x)
