"""Arithmetic on shapes and axes."""

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from xpgrad.core.boxes import Shape, ShapeLike
from xpgrad.core.errors import AxisError, ShapeError
from xpgrad.core.symbols import as_index

Sizes = int | Sequence[int]  # a layer's setting: one number for all axes, or one for each


def as_shape(shape: ShapeLike) -> Shape:
    """A tuple of ints from one integer or a sequence of them."""
    if isinstance(shape, Iterable) and getattr(shape, "ndim", 1) != 0:
        return tuple([n if type(n) is int else as_index(n) for n in shape])
    return (as_index(shape),)


def new_shape(shape: ShapeLike) -> Shape:
    """`as_shape` for a new array, so that negative lengths are errors."""
    shape = as_shape(shape)
    if has_negative(shape):
        raise ShapeError(f"The shape {shape} has a negative length.")
    return shape


def has_negative(shape: Shape) -> bool:
    """Unlike `min(shape) < 0`, this compares no two lengths, which would guard their order."""
    for length in shape:  # noqa: SIM110  (a loop is faster than `any`)
        if length < 0:
            return True
    return False


def as_axis(axis: Any, ndim: int) -> int:
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise AxisError(f"Axis {axis} is out of range for an array of {ndim} dimensions.")
    return axis % ndim


def as_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    """Non-negative axes from one axis, several, or None for all."""
    if axis is None:
        return tuple(range(ndim))
    axes = tuple([as_axis(one, ndim) for one in as_shape(axis)])
    if len(set(axes)) < len(axes):
        raise ShapeError(f"The axes {axis} name one dimension twice.")
    return axes


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape to which all of these broadcast."""
    result = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                listed = " and ".join(str(tuple(shape)) for shape in shapes)
                raise ShapeError(f"The shapes {listed} do not broadcast together.")
    return tuple(result)


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def fill_in(shape: Shape, before: Shape) -> Shape:
    """The new shape of a reshape, with its -1 worked out."""
    size, filled = math.prod(before), shape
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        filled = tuple([size // known if length == -1 else length for length in shape])
    if math.prod(filled) != size or has_negative(filled):
        raise ShapeError(f"Cannot reshape {tuple(before)}, which has {size} elements, to {shape}.")
    return filled
