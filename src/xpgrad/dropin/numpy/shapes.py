"""Changing shapes and the order of axes. Where NumPy returns a view, so do these functions."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Axes
from xpgrad.core.shapes import as_axes, as_axis, as_shape
from xpgrad.core.shapes import new_shape as checked_shape
from xpgrad.core.sticky_errors import sticky
from xpgrad.dropin.numpy.operands import array_of, into_out, read_only_view
from xpgrad.dropin.numpy.registry import implements
from xpgrad.tensors.flat import cycled
from xpgrad.tensors.functions import manipulation
from xpgrad.tensors.functions.creation import arange, zeros
from xpgrad.tensors.functions.manipulation import along
from xpgrad.tensors.memory_order import axis_order, is_contiguous
from xpgrad.tensors.tensor import Tensor


@implements(np.reshape)
def reshape(
    a: ArrayLike, shape: Any = None, order: str = "C", *, newshape: Any = None,
    copy: bool | None = None,
) -> Tensor:  # fmt: skip
    x, shape = array_of(a), as_shape(newshape if shape is None else shape)
    order = order and order.upper()
    if order == "K":
        raise ValueError('reshape takes order="C", "F" or "A", but not "K".')
    if order == "F" or axis_order(x, order or "C") != list(range(x.ndim)):
        return manipulation.reshape(x.T, shape[::-1], copy=copy).T
    return manipulation.reshape(x, shape, copy=copy)


@implements(np.ndarray.reshape)
def reshape_method(x: Tensor, *shape: Any, order: str = "C", copy: bool | None = None) -> Tensor:
    return reshape(x, shape[0] if len(shape) == 1 else shape, order, copy=copy)


@implements(np.ravel)
def ravel(a: ArrayLike, order: str = "C") -> Tensor:
    x = array_of(a)
    return manipulation.ravel(manipulation.permute_dims(x, axis_order(x, (order or "C").upper())))


@implements(np.transpose)
def transpose(a: ArrayLike, axes: Any = None) -> Tensor:
    return manipulation.permute_dims(array_of(a), axes)


@implements(np.matrix_transpose)
def matrix_transpose(x: ArrayLike, /) -> Tensor:
    return array_of(x).mT


@implements(np.swapaxes)
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Tensor:
    return array_of(a).swapaxes(axis1, axis2)


@implements(np.moveaxis)
def moveaxis(a: ArrayLike, source: Any, destination: Any) -> Tensor:
    return manipulation.moveaxis(array_of(a), source, destination)


@implements(np.rollaxis)
def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Tensor:
    x = array_of(a)
    axis, start = as_axis(axis, x.ndim), start if start == x.ndim else as_axis(start, x.ndim)
    return moveaxis(x, axis, start - (axis < start))


@implements(np.expand_dims)
def expand_dims(a: ArrayLike, axis: Axes) -> Tensor:
    return manipulation.expand_dims(array_of(a), axis)


@implements(np.squeeze)
def squeeze(a: ArrayLike, axis: Axes = None) -> Tensor:
    x = array_of(a)
    return x.squeeze(axis if x.ndim else None)


def _at_least(*keys: Any) -> Callable[..., Any]:
    """Build np.atleast_1d, 2d or 3d. `keys[ndim]` is the index that adds the missing axes."""

    def at_least(*arys: ArrayLike) -> Any:
        results = [x[keys[x.ndim]] if x.ndim < len(keys) else x for x in map(array_of, arys)]
        return results[0] if len(results) == 1 else tuple(results)

    return at_least


atleast_1d = implements(np.atleast_1d)(_at_least(None))
atleast_2d = implements(np.atleast_2d)(_at_least((None, None), None))
atleast_3d = implements(np.atleast_3d)(_at_least((None,) * 3, (None, ..., None), (..., None)))


@implements(np.broadcast_to)
def broadcast_to(array: ArrayLike, shape: Any, subok: bool = False) -> Tensor:
    return manipulation.broadcast_to(array_of(array), shape)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Tensor, ...]:
    arrays = [array_of(x) for x in args]
    shape = manipulation.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(x if x.shape == shape else broadcast_to(x, shape) for x in arrays)


@implements(np.broadcast)
class Broadcast:
    """np.broadcast for tensors: the common shape, and an iterator over tuples of elements."""

    def __init__(self, *arrays: ArrayLike) -> None:
        self.iters = tuple(x.flat for x in broadcast_arrays(*arrays))
        self.shape = self.iters[0].base.shape if arrays else ()
        self.size, self.numiter = math.prod(self.shape), len(arrays)
        self.ndim = self.nd = len(self.shape)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        return zip(*self.iters, strict=True)


@implements(np.meshgrid)
def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: Any = "xy"
) -> tuple[Tensor, ...]:
    lines = [array_of(x) for x in xi]
    shapes = np.meshgrid(*(np.empty(x.size, bool) for x in lines), sparse=True, indexing=indexing)
    grids = tuple(x.reshape(like.shape) for x, like in zip(lines, shapes, strict=True))
    grids = grids if sparse else broadcast_arrays(*grids)
    return tuple(x.copy() for x in grids) if copy else grids


@implements(np.flip)
def flip(m: ArrayLike, axis: Axes = None) -> Tensor:
    return manipulation.flip(array_of(m), axis)


implements(np.flipud)(lambda m: flip(m, 0))
implements(np.fliplr)(lambda m: flip(m, 1))


@implements(np.rot90)
def rot90(m: ArrayLike, k: int = 1, axes: Any = (0, 1)) -> Tensor:
    x = array_of(m)[...]
    first, second = as_axes(axes, x.ndim)
    for _ in range(k % 4):
        x = flip(x, second).swapaxes(first, second)
    return x


@implements(np.roll)
def roll(a: ArrayLike, shift: Any, axis: Axes = None) -> Tensor:
    return into_out(manipulation.roll(array_of(a), shift, axis))


@implements(np.tile)
def tile(A: ArrayLike, reps: Any) -> Tensor:
    return manipulation.tile(array_of(A), reps)


@implements(np.resize)
def resize(a: ArrayLike, new_shape: Any) -> Tensor:
    x, shape = array_of(a), checked_shape(new_shape)
    return cycled(x, shape) if x.size else zeros(shape, x.dtype)


def windows(x: Tensor, length: int, axis: int) -> Tensor:
    """The sliding windows of `length` elements along an axis, on a new last axis."""
    positions = arange(x.shape[axis] - length + 1, device=x.device)[:, None]
    runs = along(x, axis, positions + arange(length, device=x.device))
    return manipulation.moveaxis(runs, axis + 1, -1)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    x: ArrayLike, window_shape: Any, axis: Any = None, *, subok: bool = False,
    writeable: bool = False,
) -> Tensor:  # fmt: skip
    whole, lengths = array_of(x), checked_shape(window_shape)
    # NumPy checks the arguments, on an array that takes no memory.
    np.lib.stride_tricks.sliding_window_view(np.broadcast_to(0, whole.shape), lengths, axis)
    axes = range(whole.ndim) if axis is None else [as_axis(i, whole.ndim) for i in as_shape(axis)]

    def slide(part: Tensor) -> Tensor:
        for length, one in zip(lengths, axes, strict=True):
            part = windows(part, length, one)
        return part

    return read_only_view(whole, "sliding_window_view", slide)


@implements(np.lib.stride_tricks.as_strided)
def as_strided(
    x: ArrayLike, shape: Any = None, strides: Any = None, subok: bool = False,
    writeable: bool = True, *, check_bounds: bool | None = None,
) -> Tensor:  # fmt: skip
    """A read-only view, whose bounds are always checked. Strides count as in `x.strides`."""
    whole = array_of(x)
    shape = whole.shape if shape is None else checked_shape(shape)
    strides = whole.strides if strides is None else as_shape(strides)
    steps = [arange(n) * (step // whole.itemsize) for n, step in zip(shape, strides, strict=True)]
    positions = sum(meshgrid(*steps, sparse=True, indexing="ij"), zeros((), int))
    outside = (positions < 0) | (positions >= whole.size)
    if not is_contiguous(whole, "C") or any(s % whole.itemsize for s in strides) or outside.any():
        message = (
            "as_strided takes a C-contiguous tensor, and strides that stay on its elements. Use "
            "np.lib.stride_tricks.sliding_window_view, or index with arrays."
        )
        raise sticky(ValueError(message))
    return read_only_view(whole, "as_strided", lambda part: part.reshape(-1)[positions])
