"""Slice, reshape and permute: the steps from an array to a view. A tuple of steps is a path."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from xpgrad.core.boxes import Array, Namespace, Shape
from xpgrad.core.symbols import SYMBOLS, as_index, extreme, is_exported
from xpgrad.ops.scatter import assign


@dataclass(slots=True)
class Slice:
    """Basic indexing. The key has ints and slices, all within bounds, and ends with `...`."""

    key: tuple[Any, ...]

    def take(self, xp: Namespace, whole: Array) -> Array:
        return whole[self.key]

    def put_back(self, xp: Namespace, whole: Array, part: Array) -> Array:
        return assign(whole, part, key=self.key, add=False)

    def shape_after(self, shape: Shape) -> Shape:
        pairs = zip(self.key[:-1], shape, strict=False)
        kept = [selected(item, length)[1] for item, length in pairs if type(item) is slice]
        return (*kept, *shape[len(self.key) - 1 :])

    def batched(self, size: int) -> "Slice":
        return Slice((slice(None), *self.key))


@dataclass(slots=True)
class Reshape:
    before: Shape
    after: Shape

    def take(self, xp: Namespace, whole: Array) -> Array:
        return xp.reshape(whole, self.after)

    def put_back(self, xp: Namespace, whole: Array, part: Array) -> Array:
        return xp.reshape(part, self.before)

    def shape_after(self, shape: Shape) -> Shape:
        return self.after

    def batched(self, size: int) -> "Reshape":
        return Reshape((size, *self.before), (size, *self.after))

    def inverse(self) -> "Reshape":
        return Reshape(self.after, self.before)


@dataclass(slots=True)
class Permute:
    axes: tuple[int, ...]

    def take(self, xp: Namespace, whole: Array) -> Array:
        return xp.permute_dims(whole, self.axes)

    def put_back(self, xp: Namespace, whole: Array, part: Array) -> Array:
        return self.inverse().take(xp, part)

    def shape_after(self, shape: Shape) -> Shape:
        return tuple([shape[axis] for axis in self.axes])

    def batched(self, size: int) -> "Permute":
        return Permute((0, *(axis + 1 for axis in self.axes)))

    def inverse(self) -> "Permute":
        return Permute(tuple(sorted(range(len(self.axes)), key=self.axes.__getitem__)))


ViewStep: TypeAlias = Slice | Reshape | Permute
Path: TypeAlias = tuple[ViewStep, ...]


def selected(span: slice, length: int) -> tuple[int, int, int]:
    """The first position that a slice selects on an axis, the number of positions, and the step."""
    if SYMBOLS.isdisjoint((type(length), type(span.start), type(span.stop), type(span.step))):
        positions = range(length)[span]
        return positions.start, len(positions), positions.step
    step = 1 if span.step is None else as_index(span.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    first, last = (0, length) if step > 0 else (-1, length - 1)

    def clamped(bound: Any, default: int) -> int:
        if bound is None:
            return default
        if is_exported(bound := as_index(bound)):  # its sign may change, and cannot be tested
            is_negative = extreme(min, extreme(max, -bound, 0), 1)
            return extreme(min, extreme(max, bound + is_negative * length, first), last)
        return extreme(max, bound + length, first) if bound < 0 else extreme(min, bound, last)

    start = clamped(span.start, first if step > 0 else last)
    stop = clamped(span.stop, last if step > 0 else first)
    return start, extreme(max, (stop - start + step - (1 if step > 0 else -1)) // step, 0), step


def within_bounds(start: int, count: int, step: int) -> slice:
    """An in-bounds slice for these positions, as the standard leaves other slices undefined."""
    if is_exported(start) or is_exported(count):  # ONNX clamps bounds, so no test is needed
        start = extreme(max, start, 0)
        stop = start + count * step
        return slice(start, stop if step > 0 else stop + extreme(min, stop, 0) * 2**31, step)
    if not count:
        return slice(0, 0)
    stop = start + (count - 1) * step + (1 if step > 0 else -1)
    return slice(start, stop if step > 0 or stop >= 0 else None, step)


def moving(source: tuple[int, ...], destination: tuple[int, ...], ndim: int) -> Permute:
    """The permutation that moves `source` axes to `destination`, as `np.moveaxis` does."""
    order = [axis for axis in range(ndim) if axis not in source]
    for place, axis in sorted(zip(destination, source, strict=True)):
        order.insert(place, axis)
    return Permute(tuple(order))
