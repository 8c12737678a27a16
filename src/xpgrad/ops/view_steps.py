"""Slice, reshape and permute: the steps from an array to a view. A tuple of steps is a path."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from xpgrad.core.boxes import Array, Namespace, Shape
from xpgrad.ops.scatter import assign


@dataclass(slots=True)
class Slice:
    """Basic indexing. The key has ints and slices, all within bounds, and ends with `...`."""

    key: tuple[Any, ...]

    def take(self, xp: Namespace, whole: Array) -> Array:
        return whole[self.key]

    def put_back(self, xp: Namespace, whole: Array, part: Array) -> Array:
        return assign(whole, part, key=self.key, add=False)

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

    def batched(self, size: int) -> "Permute":
        return Permute((0, *(axis + 1 for axis in self.axes)))

    def inverse(self) -> "Permute":
        return Permute(tuple(sorted(range(len(self.axes)), key=self.axes.__getitem__)))


ViewStep: TypeAlias = Slice | Reshape | Permute
Path: TypeAlias = tuple[ViewStep, ...]


def within_bounds(positions: range) -> slice:
    """An in-bounds slice for these positions, as the standard leaves other slices undefined."""
    if not positions:
        return slice(0, 0)
    stop = positions[-1] + (1 if positions.step > 0 else -1)
    return slice(positions[0], stop if stop >= 0 else None, positions.step)


def moving(source: tuple[int, ...], destination: tuple[int, ...], ndim: int) -> Permute:
    """The permutation that moves `source` axes to `destination`, as `np.moveaxis` does."""
    order = [axis for axis in range(ndim) if axis not in source]
    for place, axis in sorted(zip(destination, source, strict=True)):
        order.insert(place, axis)
    return Permute(tuple(order))
