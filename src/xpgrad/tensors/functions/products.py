"""Matrix and tensor products."""

import math
import operator
from typing import Any

from xpgrad.core.boxes import ArrayLike, Value
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_axes, as_axis
from xpgrad.ops import einsum as contraction
from xpgrad.ops import linear
from xpgrad.ops.indexing import identity
from xpgrad.tensors.functions.elementwise import conj
from xpgrad.tensors.functions.manipulation import as_tensors, moveaxis
from xpgrad.tensors.tensor import Tensor, apply, wrap
from xpgrad.tensors.views import ReadOnlyStep

__all__ = ["einsum", "matmul", "tensordot", "vecdot"]


def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The matrix product `x1 @ x2`."""
    return apply(linear.matmul, x1, x2)


def tensordot(x1: ArrayLike, x2: ArrayLike, /, axes: Any = 2) -> Tensor:
    """Sum products over the last `axes` axes of x1 and the first of x2, or over two lists."""
    a, b = as_tensors((x1, x2))
    if not hasattr(axes, "__len__"):
        if operator.index(axes) < 0:
            raise ShapeError(f"tensordot cannot sum over {axes} axes.")
        axes = range(-axes, 0), range(axes)
    left, right = as_axes(axes[0], a.ndim), as_axes(axes[1], b.ndim)
    summed = [a.shape[i] for i in left]
    if summed != [b.shape[i] for i in right]:
        raise ShapeError(
            f"tensordot cannot pair axes {left} of {a.shape} and {right} of {b.shape}."
        )
    a, b = moveaxis(a, left, range(-len(left), 0)), moveaxis(b, right, range(len(right)))
    rows, columns, depth = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
    product = a.reshape(math.prod(rows), depth) @ b.reshape(depth, math.prod(columns))
    return +product.reshape(rows + columns)


def vecdot(x1: ArrayLike, x2: ArrayLike, /, *, axis: int = -1) -> Tensor:
    """sum(conj(x1) * x2) along an axis."""
    a, b = as_tensors((x1, x2))
    if a.shape[as_axis(axis, a.ndim)] != b.shape[as_axis(axis, b.ndim)]:
        raise ShapeError(
            f"vecdot needs equal lengths along axis {axis} of {a.shape} and {b.shape}."
        )
    product = conj(moveaxis(a, axis, -1)) * moveaxis(b, axis, -1)
    return product.sum(-1, dtype=product.dtype)


def einsum(*operands: ArrayLike, optimize: Any = "auto") -> Tensor:
    """Einstein summation, with NumPy's subscripts or its lists of axis numbers.

    Where NumPy returns a view, as for a diagonal, the result is a read-only view.

    >>> einsum("ij,j->i", [[1, 2], [3, 4]], [1, 1])
    Tensor([3, 7])
    """
    if len(operands) < 2:
        raise TypeError('einsum needs subscripts and arrays, as in einsum("ij,j->i", a, b).')
    if isinstance(operands[0], str):
        subscripts, *arrays = operands
    else:
        from opt_einsum.parser import convert_interleaved_input

        subscripts, arrays = convert_interleaved_input(operands)
    if isinstance(optimize, list):  # an explicit order, as from `np.einsum_path`
        optimize = tuple(tuple(step) for step in optimize if step != "einsum_path")
    tensors = as_tensors(arrays)

    def contract(*values: Value) -> Value:
        return identity(contraction.einsum(subscripts, values, optimize or "auto"))

    if len(tensors) == 1 and contraction.only_rearranges(subscripts, tensors[0].shape):
        return tensors[0]._make_view(ReadOnlyStep("einsum", contract))
    return wrap(contract(*(x._share() for x in tensors)))
