"""The strides that NumPy's array would have in a tensor's place.

They decide whether `reshape` and `ravel` return views, what `order="K"` means, and `flags`. They
are only bookkeeping, counted in elements: kernels lay the real array out as they like.

`tensor._strides` is None in the common case: the cell is in C order, and no view transposes it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from xpgrad.core.boxes import ArrayLike, Shape
from xpgrad.core.capture_api import cached_unless_capturing, capturing
from xpgrad.core.symbols import hint, map_symbols
from xpgrad.tensors.views import Layout, c_layout, reshaped

if TYPE_CHECKING:
    from xpgrad.tensors.tensor import Tensor

Strides = tuple[int, ...]


def layout_of(x: Tensor) -> Layout | None:
    """The length and stride of each axis, or None for a computed view that has no strides."""
    if x._strides is not None:
        return list(zip(x._borrow().shape, x._strides, strict=True))
    base = tuple(x._cell.value.shape)
    return c_layout(base) if x._view is None else x._view.layout(base)


def can_reshape(x: Tensor, shape: Shape) -> bool:
    """Whether NumPy would reshape without copying."""
    if x._view is None and x._strides is None:
        return True
    return (layout := layout_of(x)) is not None and reshaped(layout, shape) is not None


def is_contiguous(x: Tensor, order: str = "C") -> bool:
    if order == "C" and x._view is None and x._strides is None:
        return True
    if (layout := layout_of(x)) is None:
        return False
    size = math.prod(length for length, _ in layout)
    return reshaped(layout[::-1] if order == "F" else layout, (size,)) == [(size, 1)]


def strides_of(x: ArrayLike) -> Strides | None:
    """The strides of a tensor or a raw array, or None if it is C-contiguous or has none."""
    if hasattr(x, "_cell"):
        is_whole = x._view is None and x._strides is None
        layout = None if is_whole or is_contiguous(x) else layout_of(x)
        return None if layout is None else tuple([stride for _, stride in layout])
    if getattr(getattr(x, "flags", None), "c_contiguous", True):
        return None
    return tuple([stride // x.itemsize for stride in x.strides])


def keep(x: Tensor, source: ArrayLike) -> Tensor:
    """Give `x` the same strides as the tensor or array that it stands for."""
    if (strides := strides_of(source)) is not None:
        x._strides = strides
    return x


def axis_order(x: ArrayLike, order: str | None = "K") -> list[int]:
    """The axes from slowest to fastest in NumPy's copy of `x` in this order."""
    if order not in ("C", "F", "A", "K", None):
        raise ValueError(f'order must be "C", "F", "A" or "K", not {order!r}.')
    axes, strides = list(range(x.ndim)), None if order in ("C", "F") else strides_of(x)
    if order == "F" or (order == "A" and strides is not None and is_contiguous(x, "F")):
        return axes[::-1]
    return axes if strides is None or order == "A" else sorted(axes, key=lambda i: -abs(strides[i]))


def lay_out(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Mark the new tensor `x` as dense, with these axes from slowest to fastest."""
    if (strides := dense_strides(x.shape, tuple(axes))) != x._strides:
        x._strides = strides
    return x


def like_copy(x: Tensor, source: ArrayLike, order: str | None = "K") -> Tensor:
    """Lay the new tensor `x` out as NumPy does a copy of `source`."""
    if x._strides is None and order in ("C", "K") and getattr(source, "_strides", ()) is None:
        return x
    is_alike = getattr(source, "ndim", 0) == x.ndim > 1
    return lay_out(x, axis_order(source, order) if is_alike else range(x.ndim))


def like_ufunc(x: Tensor, *operands: ArrayLike) -> Tensor:
    """Lay the new tensor `x` out as NumPy does the result of an elementwise function."""
    for operand in operands:
        if type(operand) is np.ndarray:
            if operand.ndim > 1 and not operand.flags.c_contiguous:
                break
        elif getattr(operand, "_strides", None) is not None and operand.ndim > 1:
            break
    else:
        return x
    arrays = [y for y in operands if getattr(y, "ndim", 0) > 1]
    layouts = tuple([(y.shape, strides_of(y)) for y in arrays])
    if capturing.get():  # the order of the strides does not depend on lengths above 1
        layouts = map_symbols(hint, layouts)
    return lay_out(x, _common_order(layouts, x.ndim))


@cached_unless_capturing
def dense_strides(shape: Shape, axes: tuple[int, ...]) -> Strides | None:
    long = [axis for axis in axes if shape[axis] > 1]
    if long == sorted(long) or 0 in shape:
        return None
    strides = {axis: math.prod(shape[i] for i in axes[n + 1 :]) for n, axis in enumerate(axes)}
    return tuple(strides[axis] for axis in range(len(shape)))


@functools.lru_cache(maxsize=1024)
def _common_order(operands: tuple[tuple[Shape, Strides | None], ...], ndim: int) -> list[int]:
    """Ask NumPy's iterator, using tiny arrays with these strides whose memory is never read."""
    dummies = []
    for shape, strides in list(dict.fromkeys(operands))[:30]:  # the iterator takes few operands
        small = [1 + (length > 1) for length in shape]
        steps = strides or [stride for _, stride in c_layout(shape)]
        dummy = np.lib.stride_tricks.as_strided(np.zeros(1, np.uint8), small, steps)
        dummies.append(dummy[(None,) * (ndim - len(shape))])
    return axis_order(np.nditer([*dummies, None]).operands[-1])


def arranged(array: np.ndarray, strides: Strides | None) -> np.ndarray:
    """The array, or a copy of it, whose axes lie in memory in the order that `strides` gives."""
    axes = sorted(range(array.ndim), key=lambda axis: -abs(strides[axis]) if strides else 0)
    return np.asarray(array.transpose(axes), order="C").transpose(np.argsort(axes))
