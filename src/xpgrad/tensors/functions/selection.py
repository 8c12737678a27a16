"""Searching, sorting, and picking elements by position."""

import operator

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Shape
from xpgrad.core.errors import ShapeError
from xpgrad.core.op import Op
from xpgrad.core.shapes import as_axis
from xpgrad.ops import searching
from xpgrad.ops.pointwise import cast
from xpgrad.tensors.functions.creation import arange, zeros_like
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.functions.manipulation import along, as_tensors, broadcast_to, expand_dims, flip
from xpgrad.tensors.indexing import set_item
from xpgrad.tensors.memory_order import like_copy
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap, wrap_mutable

__all__ = [
    "argmax", "argmin", "argsort", "nonzero", "repeat", "scatter_add", "searchsorted", "sort",
    "take", "take_along_axis", "tril", "triu",
]  # fmt: skip


def _with_axis(x: ArrayLike, axis: int | None) -> tuple[Tensor, int]:
    """An axis of None stands for the flattened array."""
    x = as_tensor(x)
    return (x.reshape(-1), 0) if axis is None else (x, as_axis(axis, x.ndim))


def _position(op: Op, x: ArrayLike, axis: int | None, keepdims: bool) -> Tensor:
    x = as_tensor(x)
    line, along_which = _with_axis(x, axis)
    if line.shape[along_which] == 0:
        raise ShapeError(f"An empty axis of shape {x.shape} has no {op.name}.")
    found = wrap(searching.along_axis(op, line._share(), along_which))
    if keepdims:
        return found.reshape((1,) * x.ndim) if axis is None else found
    return +found.squeeze(along_which)


def argmax(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Where the first maximum is."""
    return _position(searching.argmax, x, axis, keepdims)


def argmin(x: ArrayLike, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """Where the first minimum is."""
    return _position(searching.argmin, x, axis, keepdims)


def argsort(
    x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that put `x` in order. The sort is always stable."""
    x, axis = _with_axis(x, axis)
    if descending:
        return x.shape[axis] - 1 - flip(argsort(flip(x, axis), axis), axis)
    if x.dtype.kind == "c":  # by real part, and then by imaginary part
        order = argsort(x.imag, axis)
        return take_along_axis(order, argsort(take_along_axis(x.real, order, axis), axis), axis)
    return wrap(searching.along_axis(searching.argsort, x._share(), axis))


def sort(
    x: ArrayLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The elements in order along an axis."""
    x, axis = _with_axis(x, axis)
    return like_copy(take_along_axis(x, argsort(x, axis, descending=descending), axis), x)


def searchsorted(
    x1: ArrayLike, x2: ArrayLike, /, side: str = "left", sorter: ArrayLike = None
) -> Tensor:
    """Where each element of `x2` would go in the sorted vector `x1`."""
    table, needles = as_tensors((x1, x2))
    if table.ndim != 1:
        raise ShapeError(f"searchsorted needs a vector to search in, not shape {table.shape}.")
    table = table if sorter is None else table[sorter]
    dtype = dtypes.promote(table, needles)
    values = (cast(x._share(), dtype) for x in (table, needles))
    return wrap(searching.searchsorted(*values, side=side))


def nonzero(x: ArrayLike, /) -> tuple[Tensor, ...]:
    """The indices of the true elements, one tensor for each axis."""
    x = as_tensor(x)
    if x.ndim == 0:
        raise ShapeError("nonzero needs at least one dimension.")
    return tuple(map(wrap, searching.nonzero(x.astype(dtypes.bool_)._share())))


def _integers(indices: ArrayLike, x: Tensor) -> Tensor:
    indices = as_tensor(indices, x.device)
    if indices.dtype.kind not in "iu" and indices.size:
        raise IndexError(f"Indices must be integers, not {indices.dtype}.")
    return wrap_mutable(searching.as_positions(indices._share()))


def take(x: ArrayLike, indices: ArrayLike, /, axis: int | None = None) -> Tensor:
    """The slices at these positions along an axis."""
    x, axis = _with_axis(x, axis)
    return wrap(along(x, axis, _integers(indices, x))._share())  # always in C order


def take_along_axis(x: ArrayLike, indices: ArrayLike, /, axis: int | None = -1) -> Tensor:
    """Pick elements along an axis, with separate indices for each 1-d slice, as in NumPy."""
    x, axis = _with_axis(x, axis)
    indices = _integers(indices, x)
    if indices.ndim != x.ndim:
        raise ShapeError(f"Indices of shape {indices.shape} need as many axes as {x.shape} has.")
    return x[_key_along(x.shape, indices, axis)]


def _key_along(shape: Shape, indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    """An index with `indices` for one axis, and every position of `shape` for the others."""
    key = [
        arange(length, device=indices.device).reshape(length, *[1] * (len(shape) - other - 1))
        for other, length in enumerate(shape)
    ]
    key[axis] = indices
    return tuple(key)


def scatter_add(x: ArrayLike, /, axis: int, index: ArrayLike, src: ArrayLike) -> Tensor:
    """A copy of `x`, to which for axis 0 each src[i, j] is added at [index[i, j], j].

    >>> scatter_add([0, 0], 0, [1, 1, 0], [1, 2, 4]).tolist()
    [4, 3]
    """
    x, axis = _with_axis(x, axis)
    index, src = _integers(index, x), as_tensor(src, x.device)
    if not index.ndim == src.ndim == x.ndim or any(map(operator.gt, index.shape, src.shape)):
        raise ShapeError(
            f"scatter_add into shape {x.shape} needs an index and a src with as many axes, and "
            f"the index no larger, but got {index.shape} and {src.shape}."
        )
    result = x.astype(dtypes.promote(x, src))
    used = src[tuple(map(slice, index.shape))]
    set_item(result, _key_along(index.shape, index, axis), used, add=True)
    return result


def repeat(x: ArrayLike, repeats: ArrayLike, /, axis: int | None = None) -> Tensor:
    """Repeat each element, by one count for all or by one for each."""
    x, axis = _with_axis(x, axis)
    length = x.shape[axis]
    if isinstance(repeats, int) and repeats >= 0:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        copies = broadcast_to(expand_dims(x, axis + 1), (*before, length, repeats, *after))
        return +copies.reshape(*before, length * repeats, *after)
    counts = broadcast_to(_integers(repeats, x), (length,))
    if (counts < 0).any():
        raise ValueError(f"Cannot repeat an element {int(counts.min())} times.")
    slots = arange(int(counts.sum()), device=x.device)
    return take(x, searchsorted(counts.cumsum(), slots, "right"), axis)


def _diagonal_numbers(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"A triangle needs a matrix, not shape {x.shape}.")
    rows, columns = (arange(length, device=x.device) for length in x.shape[-2:])
    return columns - rows[:, None]


def tril(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Zero everything above the k-th diagonal."""
    x = as_tensor(x)
    return where(_diagonal_numbers(x) <= k, x, zeros_like(x))


def triu(x: ArrayLike, /, k: int = 0) -> Tensor:
    """Zero everything below the k-th diagonal."""
    x = as_tensor(x)
    return where(_diagonal_numbers(x) >= k, x, zeros_like(x))
