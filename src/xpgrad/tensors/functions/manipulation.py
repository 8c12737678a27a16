"""Changing shapes, and joining and splitting tensors. What NumPy returns as a view is one here."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

from xpgrad.core import shapes
from xpgrad.core.boxes import ArrayLike, Axes, Shape, ShapeLike
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_axes, as_axis, as_shape, broadcasts_to, fill_in, new_shape
from xpgrad.ops import linear
from xpgrad.ops.view_steps import Permute, Reshape, moving
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.memory_order import can_reshape, is_contiguous, like_copy, like_ufunc
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap
from xpgrad.tensors.views import Layout, ReadOnlyStep

__all__ = [
    "broadcast_arrays", "broadcast_shapes", "broadcast_to", "concat", "concatenate", "expand_dims",
    "flip", "matrix_transpose", "meshgrid", "moveaxis", "permute_dims", "ravel", "reshape", "roll",
    "split", "squeeze", "stack", "swapaxes", "tile", "transpose", "unstack",
]  # fmt: skip


def as_tensors(arrays: Sequence[Any]) -> list[Tensor]:
    """Tensors for all of these. Lists and numbers go to the device of the first array."""
    anchor = next((x for x in arrays if isinstance(x, Tensor) or is_array(x)), None)
    device = None if anchor is None else as_tensor(anchor).device
    return [as_tensor(x, device) for x in arrays]


def reshape(x: ArrayLike, /, shape: ShapeLike, *, copy: bool | None = None) -> Tensor:
    """The same elements, in C order, in a new shape. One length may be -1."""
    x = as_tensor(x)
    before = x.shape
    shape = fill_in(as_shape(shape), before)
    if not before and not x._is_mutable:  # as with NumPy's scalars, which have no views
        x = x.copy()
    if not copy and can_reshape(x, shape):
        return x._make_view(Reshape(before, shape))
    if copy is False:
        raise ValueError(f"copy=False, but this view of shape {x.shape} has no view of {shape}.")
    return wrap((+x._make_view(Reshape(x.shape, shape)))._share())


def ravel(x: ArrayLike, /) -> Tensor:
    """The elements along one axis: a view if `x` is C-contiguous, and otherwise a copy."""
    x = as_tensor(x)
    return reshape(x, -1, copy=not is_contiguous(x))


def _change_ones(x: Tensor, shape: Shape) -> Tensor:
    """Add or remove axes of length 1, which is possible in any view."""
    return x._make_view(Reshape(x.shape, shape))


def expand_dims(x: ArrayLike, /, axis: Axes = 0) -> Tensor:
    """Insert axes of length 1 at these places of the result."""
    x = as_tensor(x)
    ndim = x.ndim + len(as_shape(axis))
    axes, lengths = as_axes(axis, ndim), iter(x.shape)
    return _change_ones(x, tuple(1 if i in axes else next(lengths) for i in range(ndim)))


def squeeze(x: ArrayLike, /, axis: Axes = None) -> Tensor:
    """Remove these axes of length 1, or all of them."""
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    if axis is not None and any(x.shape[i] != 1 for i in axes):
        raise ShapeError(f"Cannot squeeze axis {axis} of shape {x.shape}: its length is not 1.")
    return _change_ones(x, tuple(n for i, n in enumerate(x.shape) if n != 1 or i not in axes))


def permute_dims(x: ArrayLike, /, axes: ShapeLike = None) -> Tensor:
    """Put the axes in this order; by default, reverse them."""
    x = as_tensor(x)
    order = tuple(range(x.ndim))[::-1] if axes is None else as_axes(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(
            f"Transposing shape {x.shape} takes an order for all {x.ndim} axes, not {axes}. "
            "To exchange two axes, use .swapaxes(a, b)."
        )
    return x._make_view(Permute(order))


transpose = permute_dims


def swapaxes(x: ArrayLike, /, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    x = as_tensor(x)
    order = list(range(x.ndim))
    a, b = as_axis(axis1, x.ndim), as_axis(axis2, x.ndim)
    order[a], order[b] = b, a
    return x._make_view(Permute(tuple(order)))


def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """Exchange the last two axes."""
    return swapaxes(x, -1, -2)


def moveaxis(x: ArrayLike, source: Axes, destination: Axes, /) -> Tensor:
    """Move axes to new places, and keep the others in order."""
    x = as_tensor(x)
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis needs a place for each axis, not {source} to {destination}.")
    return x._make_view(moving(sources, destinations, x.ndim))


def flip(x: ArrayLike, /, axis: Axes = None) -> Tensor:
    """Reverse the order of the elements along these axes."""
    x = as_tensor(x)
    axes = as_axes(axis, x.ndim)
    return x[(*(slice(None, None, -1 if i in axes else 1) for i in range(x.ndim)), ...)]


def broadcast_shapes(*given: Any) -> Shape:
    """The shape to which arrays of these shapes broadcast."""
    return shapes.broadcast_shapes(*map(new_shape, given))


def broadcast_to(x: ArrayLike, /, shape: ShapeLike) -> Tensor:
    """A read-only view in a larger shape."""
    x, shape = as_tensor(x), as_shape(shape)
    if not broadcasts_to(x.shape, shape) or shapes.has_negative(shape):
        raise ShapeError(f"Cannot broadcast shape {x.shape} to {shape}.")

    def stretched(layout: Layout) -> Layout:
        padded = [(1, 0)] * (len(shape) - len(layout)) + layout
        return [(n, stride * (n == old)) for n, (old, stride) in zip(shape, padded, strict=True)]

    function = partial(linear.broadcast, shape=shape)
    return x._make_view(ReadOnlyStep("broadcast_to", function, layout=stretched))


def broadcast_arrays(*arrays: ArrayLike) -> tuple[Tensor, ...]:
    """Read-only views of the arrays, all in one shape."""
    tensors = as_tensors(arrays)
    shape = broadcast_shapes(*(x.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """The coordinates of a grid, with the first two axes swapped unless `indexing` is "ij"."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f'indexing must be "xy" or "ij", not {indexing!r}.')
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [
        reshape(x, [-1 if i == axis else 1 for i in range(len(arrays))])
        for x, axis in zip(as_tensors(arrays), axes, strict=True)
    ]
    return tuple(grid.copy() for grid in broadcast_arrays(*lines))


def _to_join(arrays: ArrayLike, name: str) -> list[Tensor]:
    tensors = as_tensors(list(arrays))
    if not tensors:
        raise ValueError(f"{name} needs at least one array.")
    return tensors


def concat(arrays: ArrayLike, /, axis: int | None = 0) -> Tensor:
    """Join arrays along an existing axis."""
    tensors = _to_join(arrays, "concat")
    if axis is None:
        tensors, axis = [reshape(x, -1) for x in tensors], 0
    joined = linear.concat([x._share() for x in tensors], as_axis(axis, tensors[0].ndim))
    return like_ufunc(wrap(joined), *tensors)


concatenate = concat


def stack(arrays: ArrayLike, /, axis: int = 0) -> Tensor:
    """Join arrays of one shape along a new axis."""
    tensors = _to_join(arrays, "stack")
    if any(x._strides for x in tensors) and all(x.shape == tensors[0].shape for x in tensors):
        return concat([expand_dims(x, axis) for x in tensors], axis)
    return wrap(linear.stack([x._share() for x in tensors], as_axis(axis, tensors[0].ndim + 1)))


def unstack(x: ArrayLike, /, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices along an axis."""
    return tuple(moveaxis(x, axis, 0))


def along(x: Tensor, axis: int, key: Any) -> Tensor:
    """Index one axis."""
    return x[(*[slice(None)] * as_axis(axis, x.ndim), key)]


def split(x: ArrayLike, indices_or_sections: Any, /, axis: int = 0) -> list[Tensor]:
    """Cut into this many equal views, or at these indices, as NumPy does."""
    x = as_tensor(x)
    length, edges = x.shape[as_axis(axis, x.ndim)], as_shape(indices_or_sections)
    if not hasattr(indices_or_sections, "__len__"):
        if edges[0] < 1 or length % edges[0]:
            raise ShapeError(f"Cannot split a length of {length} into {edges[0]} equal parts.")
        edges = tuple(i * length // edges[0] for i in range(1, edges[0]))
    spans = zip((0, *edges), (*edges, length), strict=True)
    return [along(x, axis, slice(*span)) for span in spans]


def roll(x: ArrayLike, /, shift: ShapeLike, axis: Axes = None) -> Tensor:
    """Shift elements along axes. What leaves at one end comes in at the other."""
    x = source = as_tensor(x)
    if axis is None:
        return roll(reshape(x, -1), shift, 0).reshape(x.shape)
    shifts, axes = as_shape(shift), as_shape(axis)
    (count,) = broadcast_shapes((len(shifts),), (len(axes),))
    for steps, one in zip((shifts * count)[:count], (axes * count)[:count], strict=True):
        edge = -steps % max(x.shape[as_axis(one, x.ndim)], 1)
        x = concat([along(x, one, slice(edge, None)), along(x, one, slice(edge))], one)
    return like_copy(x.copy(), source)


def tile(x: ArrayLike, repetitions: ShapeLike, /) -> Tensor:
    """Repeat the whole array along each axis."""
    x, counts = as_tensor(x), as_shape(repetitions)
    pairs = list(zip_longest(counts[::-1], x.shape[::-1], fillvalue=1))[::-1]
    spaced = reshape(x, [n for _, length in pairs for n in (1, length)])
    copies = broadcast_to(spaced, [n for pair in pairs for n in pair])
    return reshape(copies, [math.prod(pair) for pair in pairs], copy=True)
