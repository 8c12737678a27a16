"""The norms and the small products of the standard's `linalg` extension."""

import math
from functools import partial
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Axes, Value
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_axes, as_axis
from xpgrad.ops.indexing import identity, narrow
from xpgrad.ops.linalg import base
from xpgrad.ops.linalg.norm_at_zero import under_norm
from xpgrad.tensors.functions.elementwise import sqrt, square
from xpgrad.tensors.functions.linalg import check_matrix, svdvals
from xpgrad.tensors.functions.manipulation import as_tensors, moveaxis, stack
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap
from xpgrad.tensors.to_python import is_followed
from xpgrad.tensors.views import ReadOnlyStep


def _inexact(x: ArrayLike) -> Tensor:
    x = as_tensor(x)
    return x if dtypes.is_inexact(x.dtype) else x.astype(dtypes.float64)


def _largest(sizes: Tensor, axes: Axes, keepdims: bool = False) -> Tensor:
    """The maximum of magnitudes, which is 0 if there are none."""
    return (sizes.max if sizes.size else sizes.sum)(axes, keepdims=keepdims)


def vector_norm(
    x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2
) -> Tensor:
    """sum(|x|^ord)^(1/ord) over some axes, or over all. At zero, its gradient is zero.

    >>> vector_norm([3.0, 4.0])
    Tensor(5.)
    """
    x = _inexact(x)
    axes = as_axes(axis, x.ndim)
    if isinstance(ord, str):
        raise ValueError(f"The order of a vector norm must be a number, not {ord!r}.")
    if ord == math.inf:
        return _largest(abs(x), axes, keepdims)
    if ord == -math.inf:
        return abs(x).min(axes, keepdims=keepdims)
    if ord == 0:
        return (x != 0).sum(axes, keepdims=keepdims).astype(x.real.dtype)
    is_fixed = not (isinstance(ord, Tensor) and is_followed(ord))
    if is_fixed and ord == 1:
        return abs(x).sum(axes, keepdims=keepdims)
    if dtypes.is_half(x.dtype):  # the powers would overflow long before the norm does
        wide = vector_norm(x.astype(dtypes.float32), axis=axes, keepdims=keepdims, ord=ord)
        return wide.astype(x.dtype)
    if is_fixed and ord == 2:
        squares = square(x.real) + square(x.imag) if x.dtype.kind == "c" else square(x)
        return sqrt(squares.sum(axes, keepdims=keepdims))
    x = wrap(under_norm(x._share(), axes=axes))
    power = ord if isinstance(ord, Tensor) else float(ord)
    return ((abs(x) ** power).sum(axes, keepdims=keepdims) ** (1 / power)).astype(x.real.dtype)


def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """A norm of each matrix: "fro", "nuc", or the operator norm of order 1, 2 or inf.

    A negative order takes the smallest where the positive one takes the largest.
    """
    x = check_matrix(_inexact(x), "matrix_norm")
    if ord in ("fro", None):
        norm = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        norm = svdvals(x).sum(-1)
    elif ord in (1, -1, 2, -2, math.inf, -math.inf):
        sizes = svdvals(x) if abs(ord) == 2 else abs(x).sum(-2 if abs(ord) == 1 else -1)
        norm = _largest(sizes, -1) if ord > 0 else sizes.min(-1)
    else:
        raise ValueError(f'A matrix norm has order "fro", "nuc", ±1, ±2 or ±inf, not {ord!r}.')
    return +norm[..., None, None] if keepdims else norm


def _diagonal(x: Value, offset: int) -> Value:
    return identity(base.diagonal(narrow(x, -1 if offset > 0 else -2, slice(abs(offset), None))))


def diagonal(x: ArrayLike, /, *, offset: int = 0) -> Tensor:
    """A diagonal of each matrix, above the main one if `offset` is positive. A read-only view."""
    x = check_matrix(as_tensor(x), "diagonal")
    return x._make_view(ReadOnlyStep("diagonal", partial(_diagonal, offset=offset)))


def trace(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike = None) -> Tensor:
    """The sum of a diagonal of each matrix."""
    return diagonal(x, offset=offset).sum(-1, dtype=dtype)


def outer(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The matrix of the products x1[i] * x2[j]."""
    a, b = as_tensors((x1, x2))
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"outer needs two vectors, not shapes {a.shape} and {b.shape}.")
    return a[:, None] * b


def cross(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """The cross product of vectors of length 3 that lie along an axis."""
    a, b = as_tensors((x1, x2))
    if any(x.shape[as_axis(axis, x.ndim)] != 3 for x in (a, b)):
        raise ShapeError(f"cross needs length 3 along axis {axis} of {a.shape} and {b.shape}.")
    (a0, a1, a2), (b0, b1, b2) = moveaxis(a, axis, 0), moveaxis(b, axis, 0)
    return stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axis)
