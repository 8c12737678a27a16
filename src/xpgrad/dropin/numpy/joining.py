"""Joining and splitting arrays, and inserting and deleting slices."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Axes
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_axis, as_shape
from xpgrad.dropin.numpy.operands import (
    array_of,
    check_cast,
    check_dropped_zeros,
    concrete,
    into_out,
)
from xpgrad.dropin.numpy.registry import implements
from xpgrad.dropin.numpy.shapes import atleast_1d, atleast_2d, atleast_3d
from xpgrad.tensors.functions import manipulation
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.functions.manipulation import along, moveaxis
from xpgrad.tensors.tensor import Tensor


def _parts(arrays: ArrayLike, dtype: DTypeLike, casting: str) -> list[Tensor]:
    parts = [array_of(x) for x in arrays]
    if dtype is None:
        return parts
    for part in parts:
        check_cast(part.dtype, dtype, casting)
    return [part.astype(dtype, copy=False) for part in parts]


@implements(np.concatenate)
def concatenate(
    arrays: ArrayLike, /, axis: int | None = 0, out: Any = None, *, dtype: DTypeLike = None,
    casting: str = "same_kind",
) -> Any:  # fmt: skip
    return into_out(manipulation.concat(_parts(arrays, dtype, casting), axis), out, casting)


@implements(np.stack)
def stack(
    arrays: ArrayLike, axis: int = 0, out: Any = None, *, dtype: DTypeLike = None,
    casting: str = "same_kind",
) -> Any:  # fmt: skip
    return into_out(manipulation.stack(_parts(arrays, dtype, casting), axis), out, casting)


@implements(np.vstack)
def vstack(tup: Any, *, dtype: DTypeLike = None, casting: str = "same_kind") -> Tensor:
    return concatenate(map(atleast_2d, tup), dtype=dtype, casting=casting)


@implements(np.hstack)
def hstack(tup: Any, *, dtype: DTypeLike = None, casting: str = "same_kind") -> Tensor:
    parts = [atleast_1d(x) for x in tup]
    return concatenate(parts, int(bool(parts) and parts[0].ndim > 1), dtype=dtype, casting=casting)


@implements(np.dstack)
def dstack(tup: Any) -> Tensor:
    return concatenate(map(atleast_3d, tup), 2)


@implements(np.column_stack)
def column_stack(tup: Any) -> Tensor:
    return concatenate([x.reshape(-1, 1) if x.ndim < 2 else x for x in map(array_of, tup)], 1)


@implements(np.append)
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Tensor:
    return concatenate((arr, values), axis)


def _leaves(blocks: Any, depth: int = 0) -> list[tuple[Any, int]]:
    if isinstance(blocks, tuple):
        raise TypeError("np.block arranges lists, not tuples.")
    if not isinstance(blocks, list):
        return [(blocks, depth)]
    return [leaf for item in blocks for leaf in _leaves(item, depth + 1)]


@implements(np.block)
def block(arrays: ArrayLike) -> Tensor:
    leaves = _leaves(arrays)
    depths = {depth for _, depth in leaves}
    if len(depths) != 1:
        raise ValueError("np.block needs all of its blocks at the same depth of lists.")
    ndim = max(*depths, *(np.ndim(x) for x, _ in leaves))

    def join(blocks: Any, levels: int) -> Tensor:
        if levels:
            return concatenate([join(item, levels - 1) for item in blocks], -levels)
        x = array_of(blocks)
        return x.reshape((1,) * (ndim - x.ndim) + x.shape)

    return into_out(join(arrays, depths.pop()))


@implements(np.unstack)
def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    return manipulation.unstack(array_of(x), axis)


@implements(np.array_split)
def array_split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    x, edges = array_of(ary), concrete(indices_or_sections, "np.array_split")
    if not np.ndim(edges):
        if edges < 1:
            raise ValueError(f"Cannot split into {edges} parts.")
        each, extra = divmod(x.shape[as_axis(axis, x.ndim)], int(edges))
        edges = [i * each + min(i, extra) for i in range(1, int(edges))]
    spans = itertools.pairwise((0, *as_shape(edges), None))
    return [along(x, axis, slice(*span)) for span in spans]


@implements(np.split)
def split(ary: ArrayLike, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and parts[0].shape != parts[-1].shape:
        length = sum(part.shape[axis] for part in parts)
        raise ShapeError(f"Cannot split a length of {length} into {len(parts)} equal parts.")
    return parts


def _split_along(axis: int, fewest: int) -> Callable[..., list[Tensor]]:
    def split_along(ary: ArrayLike, indices_or_sections: Any) -> list[Tensor]:
        x = array_of(ary)
        if x.ndim < fewest:
            raise ShapeError(f"This split needs {fewest} dimensions, but got shape {x.shape}.")
        return split(x, indices_or_sections, min(axis, x.ndim - 1))

    return split_along


implements(np.vsplit)(_split_along(0, 2))
implements(np.hsplit)(_split_along(1, 1))
implements(np.dsplit)(_split_along(2, 3))


def with_axis(a: ArrayLike, axis: int | None) -> tuple[Tensor, int]:
    """The array and a valid axis. For axis=None, the flattened array and axis 0."""
    x = array_of(a)
    return (x.reshape(-1), 0) if axis is None else (x, as_axis(axis, x.ndim))


@implements(np.delete)
def delete(arr: ArrayLike, obj: Any, axis: int | None = None) -> Tensor:
    x, axis = with_axis(arr, axis)
    return along(x, axis, np.delete(np.arange(x.shape[axis]), concrete(obj, "np.delete")))


@implements(np.insert)
def insert(arr: ArrayLike, obj: Any, values: ArrayLike, axis: int | None = None) -> Tensor:
    """Append the new slices, then reorder them as np.insert reorders an array of indices."""
    x, axis = with_axis(arr, axis)
    places, length = concrete(obj, "np.insert"), x.shape[axis]
    new = asarray(array_of(values), x.dtype)
    new = new.reshape((1,) * (x.ndim - new.ndim) + new.shape)
    count = len(np.insert(np.empty(length, bool), places, False)) - length
    if count == 1:  # with a single index, all the new slices go there
        new = new if np.ndim(places) or isinstance(places, slice) else moveaxis(new, 0, axis)
        count = new.shape[axis]
    new = manipulation.broadcast_to(new, (*x.shape[:axis], count, *x.shape[axis + 1 :]))
    order = np.insert(np.arange(length), places, length + np.arange(count))
    return along(concatenate((x, new), axis), axis, order)


@implements(np.trim_zeros)
def trim_zeros(filt: ArrayLike, trim: str = "fb", axis: Axes = None) -> Tensor:
    x = array_of(filt)
    filled = concrete(x != 0, "np.trim_zeros")
    if not set(trim.lower()) <= {"f", "b"}:
        raise ValueError(f'trim must be "f", "b" or "fb", not {trim!r}.')
    for one in range(x.ndim) if axis is None else [as_axis(i, x.ndim) for i in as_shape(axis)]:
        used = np.nonzero(filled)[one]
        start = used.min() if used.size and "f" in trim.lower() else 0
        stop = 0 if not used.size else used.max() + 1 if "b" in trim.lower() else None
        for dropped in (slice(start), slice(x.shape[one] if stop is None else stop, None)):
            check_dropped_zeros(along(x, one, dropped), "np.trim_zeros, which np.poly1d calls too,")
        x = along(x, one, slice(start, stop))
    return x
