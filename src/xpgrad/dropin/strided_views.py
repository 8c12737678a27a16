"""Turns an ndarray view's offset and strides into the same view of a tensor."""

import math

import numpy as np

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Value
from xpgrad.ops.creation import to_device
from xpgrad.ops.indexing import read
from xpgrad.ops.view_steps import Permute, Reshape, Slice
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.views import ReadOnlyStep

Axis = tuple[int, int]  # a length, and a stride in elements


def strided(flat: Tensor, offset: int, shape: tuple[int, ...], strides: list[int]) -> Tensor:
    """The view of `flat` whose element (i, j, ...) is at offset + i * strides[0] + ..."""
    if math.prod(shape) == len(flat) and strides == [
        math.prod(shape[i + 1 :]) for i in range(len(shape))
    ]:
        return flat._make_view(Reshape(flat.shape, shape))
    used = [axis for axis, length in enumerate(shape) if length > 1]
    order = sorted(used, key=lambda axis: -abs(strides[axis]))
    axes = [(shape[axis], abs(strides[axis])) for axis in order]
    first = offset + sum((shape[axis] - 1) * min(strides[axis], 0) for axis in used)
    span = axes[0][0] * axes[0][1] if axes else 1
    end = first + 1 + sum((length - 1) * stride for length, stride in axes)
    for start, size in (0, len(flat)), (first, span), (end - span, span):
        if 0 <= start <= len(flat) - size and (found := _grid(size, first - start, axes)):
            grid, key = found
            view = flat if size == len(flat) else flat[start : start + size]
            view = view._make_view(Reshape((size,), grid))._make_view(Slice((*key, ...)))
            if order != used:
                view = view._make_view(Permute(tuple(map(order.index, used))))
            if any(strides[axis] < 0 for axis in used):
                view = view[tuple(slice(None, None, np.sign(strides[axis])) for axis in used)]
            return view if len(used) == len(shape) else view._make_view(Reshape(view.shape, shape))
    places = offset + sum(i * stride for i, stride in zip(np.indices(shape), strides, strict=True))

    def gather(value: Value) -> Value:
        return read(value, to_device(places, device_of(value)), path=())

    return flat._make_view(ReadOnlyStep("as_strided or a broadcast", gather))


def _grid(size: int, offset: int, axes: list[Axis]) -> tuple[tuple[int, ...], list[object]] | None:
    """A reshape of `size` elements and a slice of it that give `axes`, or None if none does."""
    grid: list[int] = []
    key: list[object] = []
    for length, stride in axes:
        cell = math.gcd(size, stride)
        start, step = offset // cell, stride // cell
        last = start + (length - 1) * step
        if not step or last >= size // cell:
            return None
        grid.append(size // cell)
        key.append(slice(start, last + 1, step))
        size, offset = cell, offset % cell
    return (*grid, size), [*key, offset]
