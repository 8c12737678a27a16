"""Strided views of buffers that have no address yet: NumPy's views, at compile time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core.boxes import Shape
from xpgrad.core.dtypes import DType
from xpgrad.core.symbols import hint
from xpgrad.ops.view_steps import Permute, Reshape, Slice, ViewStep, selected


@dataclass(eq=False, slots=True)
class MemoryBlock:
    """A buffer of `size` bytes. A constant has `contents`; memory planning places the others."""

    size: int
    contents: np.ndarray | None = None
    symbol: Any = None  # if `contents` is one number that each call computes anew


class StridedView(NamedTuple):
    """An array inside a buffer. Offset and strides are in bytes."""

    buffer: MemoryBlock
    offset: int
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> list[int]:
        """The axes from the largest stride to the smallest. Broadcast axes keep their positions."""
        moving = [i for i, n in enumerate(self.shape) if n > 1 and self.strides[i]]
        by_stride = iter(sorted(moving, key=lambda i: -abs(hint(self.strides[i]))))
        return [next(by_stride) if i in moving else i for i in range(len(self.shape))]

    @property
    def runs(self) -> list[tuple[int, int]]:
        """The lengths and strides that are left once neighbouring axes have merged."""
        return [(length, strides[0]) for length, strides in merged(self.shape, [self.strides])]

    @property
    def is_dense(self) -> bool:
        return self.size < 2 or self.runs == [(self.size, self.dtype.itemsize)]

    @property
    def is_whole(self) -> bool:
        """Whether the view covers each byte of its buffer exactly once."""
        fills = self.size * self.dtype.itemsize == self.buffer.size
        return fills and self.permuted(self.order).is_dense

    def lies_like(self, other: StridedView) -> bool:
        return (self.shape, self.dtype, self.runs) == (other.shape, other.dtype, other.runs)

    def on(self, memory: np.ndarray, start: int = 0) -> np.ndarray:
        """This view as a NumPy array, given memory in which the buffer begins at `start`."""
        if not self.size:
            return np.empty(self.shape, self.dtype)
        return np.ndarray(self.shape, self.dtype, memory, start + self.offset, self.strides)

    def viewed(self, step: ViewStep) -> StridedView | None:
        """The view after one more step, or None for a reshape that needs a copy."""
        if isinstance(step, Slice):
            return self.sliced(step.key)
        if isinstance(step, Permute):
            return self.permuted(step.axes)
        assert isinstance(step, Reshape)
        return self.reshaped(step.after)

    def permuted(self, axes: Sequence[int]) -> StridedView:
        shape, strides = (tuple([x[axis] for axis in axes]) for x in (self.shape, self.strides))
        return StridedView(self.buffer, self.offset, shape, strides, self.dtype)

    def sliced(self, key: tuple[Any, ...]) -> StridedView:
        offset, shape, strides = self.offset, [], []
        for axis, (length, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            item = key[axis] if axis < len(key) - 1 else slice(None)
            if type(item) is slice:
                start, count, step = selected(item, length)
                shape.append(count)
                strides.append(stride * (step if count > 1 else 1))
                offset += start * stride if count else 0
            else:
                offset += (item + length if item < 0 else item) * stride
        return StridedView(self.buffer, offset, tuple(shape), tuple(strides), self.dtype)

    def reshaped(self, shape: Shape) -> StridedView | None:
        """None if a copy is needed, which is when a new axis spans two `runs` of the old axes."""
        runs, strides, left, stride = self.runs, [], 1, self.dtype.itemsize
        for length in reversed(shape):
            if length > 1 and self.size:
                left, stride = runs.pop() if left == 1 else (left, stride)
                if left % length:
                    return None
                left //= length
            strides.append(stride)
            stride *= length
        return StridedView(self.buffer, self.offset, tuple(shape), tuple(strides[::-1]), self.dtype)

    def broadcast(self, shape: Shape) -> StridedView:
        if shape == self.shape:
            return self
        own = [0 if n == 1 else s for n, s in zip(self.shape, self.strides, strict=True)]
        strides = ([0] * len(shape) + own)[len(own) :]
        return StridedView(self.buffer, self.offset, tuple(shape), tuple(strides), self.dtype)


def is_below(size: int, limit: int) -> bool:
    """For choices that only tune speed. A symbolic size counts as large, and so needs no guard."""
    return type(size) is int and size < limit


def merged(shape: Shape, strides: Sequence[Sequence[int]]) -> list[tuple[int, list[int]]]:
    """For arrays of one shape: each axis's length and strides, with as few axes as all allow."""
    axes: list[tuple[int, list[int]]] = []
    for axis, length in enumerate(shape):
        if length != 1:
            steps = [each[axis] for each in strides]
            if axes and axes[-1][1] == [step * length for step in steps]:
                length *= axes.pop()[0]
            axes.append((length, steps))
    return axes


def allocated(shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> StridedView:
    """All of a new buffer, with the axes in this order from the slowest to the fastest."""
    strides, size = [0] * len(shape), dtype.itemsize
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], size = size, size * shape[axis]
    return StridedView(MemoryBlock(size), 0, tuple(shape), tuple(strides), dtype)


def like(array: np.ndarray) -> StridedView:
    """A new, dense buffer with the same order of axes in memory as `array`."""
    order = StridedView(MemoryBlock(0), 0, array.shape, array.strides, array.dtype).order
    return allocated(array.shape, array.dtype, order)


def constant(value: Any) -> StridedView:
    array = np.asarray(value)
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    view = like(distinct)
    view.buffer.contents = np.require(distinct.transpose(view.order), None, ["C", "A"]).reshape(-1)
    return view.broadcast(array.shape)
