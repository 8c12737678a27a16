"""`x[key]` and `x[key] = value`: translates NumPy's keys for the `read` and `write` ops."""

import operator
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core.adapters import Device, device_of, mixed_devices
from xpgrad.core.boxes import ArrayLike, Box, Shape, Value
from xpgrad.core.devices import host
from xpgrad.core.dtypes import bool_, dtype_of
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import broadcast_shapes, broadcasts_to
from xpgrad.core.symbols import INTEGERS, SymInt, as_index
from xpgrad.ops.creation import to_device
from xpgrad.ops.indexing import read, reshape
from xpgrad.ops.linear import broadcast_to
from xpgrad.ops.pointwise import cast, where
from xpgrad.ops.scatter import flat_positions
from xpgrad.ops.searching import as_positions, nonzero
from xpgrad.ops.view_steps import Reshape, Slice, ViewStep, moving, selected, within_bounds
from xpgrad.tensors.from_python import NotAnArrayError, is_array, snapshot
from xpgrad.tensors.memory_order import axis_order, lay_out
from xpgrad.tensors.tensor import Tensor, convert, wrap
from xpgrad.tensors.views import ReadOnlyStep
from xpgrad.tensors.writes import store


class Selection(NamedTuple):
    """What a key selects: the view at `path`, whose leading axes `indices` then index."""

    path: tuple[ViewStep, ...]
    indices: list[Value]
    shape: Shape  # of the result
    moved: tuple[int, ...]  # where the indices' axes go in the result, unless they stay in front
    is_element: bool


def get_item(tensor: Tensor, key: Any) -> Tensor:
    shape = tensor.shape
    chosen = _leading(key, shape) or _select(_items(key, tensor), shape, tensor)
    if not chosen.indices and not chosen.is_element:
        if not shape and not tensor._is_mutable:  # as with NumPy's scalars, which have no views
            tensor = tensor.copy()
        for step in chosen.path or (None,):
            tensor = tensor._make_view(step)
        return tensor
    if chosen.indices and chosen.shape and _has_only_scalars(key, chosen):
        return _view_at(tensor, chosen)
    value = read(tensor._borrow(), *chosen.indices, path=chosen.path, copy=True)
    if chosen.moved:
        value = read(value, path=(_to_front(chosen).inverse(),))
    if len(chosen.shape) < 2 or (tensor._strides is None and not chosen.moved):
        return wrap(value)
    return lay_out(wrap(value), _gathered_order(tensor, chosen))


def _has_only_scalars(key: Any, chosen: Selection) -> bool:
    """Whether all index arrays are traced integers, for which NumPy would return a view."""
    if not all(isinstance(index, Box) and not index.ndim for index in chosen.indices):
        return False
    items = key if isinstance(key, tuple) else (key,)
    return not any(isinstance(x, Tensor) and x._is_mutable for x in items)


def _view_at(tensor: Tensor, chosen: Selection) -> Tensor:
    indices = chosen.indices
    at_index = ReadOnlyStep(
        "indexing",
        lambda value: read(value, *indices, path=(), copy=True),
        layout=lambda layout: layout[len(indices) :],
        indices=indices,
    )
    for step in (*chosen.path, at_index):
        tensor = tensor._make_view(step)
    tensor._borrow()  # raises now if an index is out of range
    return tensor


def _gathered_order(tensor: Tensor, chosen: Selection) -> list[int]:
    """NumPy puts the index arrays' axes first in memory. The others keep their order."""
    for step in chosen.path:
        tensor = tensor._make_view(step)
    count = len(chosen.indices)
    front = len(chosen.shape) - (tensor.ndim - count)
    order = [*range(front), *(i - count + front for i in axis_order(tensor) if i >= count)]
    return [_to_front(chosen).axes[i] for i in order] if chosen.moved else order


def set_item(tensor: Tensor, key: Any, data: ArrayLike, add: bool = False) -> None:
    """With `add`, add the data, once for each time that an index occurs."""
    items, dtype = _items(key, tensor), tensor.dtype
    value = convert(data, tensor.device, dtype)
    if dtype_of(value).kind == "c" and dtype.kind not in "cb":
        raise TypeError(f"Storing complex numbers in {dtype} would lose their imaginary parts.")
    if not isinstance(data, Tensor | list | tuple | float | int):
        value = snapshot(value)
    value = cast(value, dtype)
    is_masked = len(items) == 1 and _is_mask(items[0]) and items[0].shape == tensor.shape
    if is_masked and not value.ndim and not add:
        mask = _on_device(items[0], tensor.device)
        store(tensor, where(mask, value, tensor._share()))  # a fixed shape, so vmap can do it
        return
    chosen = _leading(key, tensor.shape) or _select(items, tensor.shape, tensor)
    given = shape = tuple(value.shape)
    while len(shape) > len(chosen.shape) and shape[0] == 1:
        shape = shape[1:]
    if not broadcasts_to(shape, chosen.shape):
        raise ShapeError(f"Cannot store shape {given} in a part of shape {chosen.shape}.")
    value = reshape(value, shape)
    if chosen.moved:
        value = read(broadcast_to(value, chosen.shape), path=(_to_front(chosen),))
    store(tensor, value, chosen.path, chosen.indices, add)


def _leading(key: Any, shape: Shape) -> Selection | None:
    """A fast path for keys like `x[i]` and `x[i, j]`: only Python ints, all within bounds."""
    items = key if type(key) is tuple else (key,)
    if not 0 < len(items) <= len(shape):
        return None
    for item, length in zip(items, shape, strict=False):
        if type(item) is not int or not -length <= item < length:
            return None
    rest = shape[len(items) :]
    return Selection((Slice((*items, ...)),), [], rest, (), not rest)


def _to_front(chosen: Selection) -> Any:
    return moving(chosen.moved, tuple(range(len(chosen.moved))), len(chosen.shape))


def _items(key: Any, tensor: Tensor) -> list[Any]:
    """The key's entries as ints, slices, None, `...`, and integer or boolean values."""
    items = list(key) if isinstance(key, tuple) else [key]
    for position, item in enumerate(items):
        if isinstance(item, np.integer):
            items[position] = as_index(item)
        elif isinstance(item, Tensor) and _is_scalar(item):
            items[position] = int(item)
        elif not (type(item) in (int, SymInt, slice) or item is None or item is ...):
            items[position] = _index_array(item, tensor)
    return items


def _is_scalar(index: Tensor) -> bool:
    """Whether NumPy would have an integer scalar here, as from argmax, and so return a view."""
    if index._is_mutable or index.ndim or index.dtype.kind not in "iu":
        return False
    return not isinstance(index._borrow(), Box)  # under vmap, each example has its own


def _index_array(item: Any, tensor: Tensor) -> Value:
    if not isinstance(item, bool | Tensor) and not is_array(item) and hasattr(item, "__index__"):
        return operator.index(item)
    try:
        value = convert(item, host())
    except NotAnArrayError:
        raise IndexError(f"{item!r} is not a valid index.") from None
    dtype = dtype_of(value)
    if dtype.kind not in "biu" and not (isinstance(item, list | tuple) and 0 in value.shape):
        raise IndexError(f"Indices must be integers or booleans, not {dtype}.")
    if not isinstance(item, Tensor) and not isinstance(value, Box):
        value = snapshot(value)
    elif device_of(value) is not tensor.device and device_of(value) is host():
        raise mixed_devices("Indexing", (tensor._borrow(), value))
    return value if dtype == bool_ else as_positions(value)


def _on_device(index: Value, device: Device, length: int | None = None) -> Value:
    """Move a host index to `device`. Check its bounds first, since a GPU reports errors late."""
    if device is host() or device_of(index) is not host():
        return index
    if length is not None and isinstance(index, np.ndarray):
        flat_positions(np, (index,), (length,))
    return to_device(index, device)


def _is_array(item: Any) -> bool:
    return hasattr(item, "shape")


def _is_mask(item: Any) -> bool:
    return _is_array(item) and dtype_of(item) == bool_


def _axes_used(item: Any) -> int:
    return 0 if item is None or item is ... else item.ndim if _is_mask(item) else 1


def _unused_axes(items: list[Any], shape: Shape) -> int:
    unused = len(shape) - sum(map(_axes_used, items))
    if unused < 0:
        raise IndexError(f"{len(shape) - unused} indices are too many for shape {shape}.")
    if sum(item is ... for item in items) > 1:
        raise IndexError("An index can have only one '...'.")
    return unused


def _select(items: list[Any], shape: Shape, tensor: Tensor) -> Selection:
    unused = _unused_axes(items, shape)
    key: list[Any] = []
    sliced: list[int] = []  # the shape after basic indexing with `key`
    expanded: list[int] = []  # that shape, with the new axes of None
    indexed: dict[int, Value] = {}  # integer arrays, by axis of `expanded`
    fancy: list[tuple[int, int]] = []  # each int's or array's position in `items` and in `expanded`
    kept: Shape
    for position, item in enumerate(items):
        axis, kept = len(key), ()
        if type(item) in INTEGERS:
            if not -shape[axis] <= item < shape[axis]:
                raise IndexError(f"Index {item} is out of range for axis {axis} of shape {shape}.")
            key.append(item)
            fancy.append((position, len(expanded)))
        elif type(item) is slice:
            start, count, step = selected(item, shape[axis])
            key.append(within_bounds(start, count, step))
            kept = (count,)
        elif item is None:
            expanded.append(1)
        else:
            kept = shape[axis : axis + (unused if item is ... else _axes_used(item))]
            key += [slice(None)] * len(kept)
            if item is not ...:
                fancy.append((position, len(expanded)))
                indexed.update(enumerate(_positions(item, kept, axis, shape), len(expanded)))
                expanded += [] if kept else [1]
        sliced += kept
        expanded += kept
    sliced += shape[len(key) :]
    expanded += shape[len(key) :]

    path: list[ViewStep] = []
    if any(type(item) is not slice or item.start is not None for item in key):
        path.append(Slice((*key, ...)))
    if len(expanded) > len(sliced):
        path.append(Reshape(tuple(sliced), tuple(expanded)))
    if not indexed:
        is_element = not expanded and not any(item is ... for item in items)
        return Selection(tuple(path), [], tuple(expanded), (), is_element)

    try:
        index_shape = broadcast_shapes(*(index.shape for index in indexed.values()))
    except ShapeError as error:
        raise IndexError(f"The index arrays do not fit together. {error}") from None
    if tuple(indexed) != tuple(range(len(indexed))):
        path.append(moving(tuple(indexed), tuple(range(len(indexed))), len(expanded)))
    rest = [length for axis, length in enumerate(expanded) if axis not in indexed]
    # NumPy's rule: adjacent index arrays keep their position, and separated ones move to the front.
    place = fancy[0][1] if fancy[-1][0] - fancy[0][0] == len(fancy) - 1 else 0
    moved = tuple(range(place, place + len(index_shape))) if place else ()
    result = (*rest[:place], *index_shape, *rest[place:])
    device = tensor.device
    indices = [_on_device(index, device, expanded[axis]) for axis, index in indexed.items()]
    return Selection(tuple(path), indices, result, moved, False)


def _positions(item: Value, lengths: Shape, axis: int, shape: Shape) -> list[Value]:
    """Integer arrays, one for each axis that this item indexes."""
    if not _is_mask(item):
        return [item]
    if tuple(item.shape) != lengths:
        raise IndexError(f"A mask of shape {item.shape} does not fit axis {axis} of {shape}.")
    return nonzero(item if lengths else reshape(item, (1,)))
