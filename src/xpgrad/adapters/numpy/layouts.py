"""Helpers for memory layouts, such as images with their channels last."""

from numpy import ndarray

from xpgrad.core.boxes import Shape
from xpgrad.core.symbols import hint

OptArray = ndarray | None  # an optional argument, or a gradient that is not needed
Grads = list[OptArray]  # what a backward kernel returns: a gradient for each argument


def channels_last(x: ndarray) -> ndarray:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: ndarray) -> ndarray:
    return x.transpose(0, -1, *range(1, x.ndim - 1))


def strided(x: ndarray, shape: Shape, offset: int, strides: Shape) -> ndarray:
    """A view of the memory of `x`, which is dense. NumPy checks its bounds."""
    if type(x) is not ndarray:  # see `compiler/cpu/symbolic_arrays.py`
        return x.strided(shape, offset, strides)  # type: ignore[attr-defined]
    return ndarray(shape, x.dtype, x, offset, strides)


def memory_order(x: ndarray) -> tuple[list[int], list[int]]:
    """The axes from the slowest to the fastest, and the permutation that undoes that order."""
    order = list(range(x.ndim))
    if not x.flags.c_contiguous and 0 not in x.strides:
        order.sort(key=lambda axis: -abs(hint(x.strides[axis])))
    return order, sorted(range(x.ndim), key=order.__getitem__)
