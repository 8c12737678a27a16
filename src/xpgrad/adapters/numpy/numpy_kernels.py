"""Kernels in plain NumPy, where it has something faster than the Array API standard."""

import math
from typing import Any

import numpy as np
from numpy import ndarray

from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Value
from xpgrad.core.op import OPS
from xpgrad.ops import linear, pointwise, scatter, searching

SHORT = 2048
FEW_TERMS, FEW_ELEMENTS = 128, 16


def chain(a: Value, b: Value) -> ndarray:
    """Multiply, and repair only on finding a NaN: masking first would cost many times more."""
    product = np.multiply(a, b)
    if product.size <= SHORT and product.dtype.char in "fd":
        flat = product if product.ndim == 1 else product.ravel("K")
        # A NaN element makes a sum NaN. Python sums a tiny array faster than NumPy's `dot`.
        has_nan = math.isnan(sum(flat.tolist()) if flat.size < FEW_ELEMENTS else flat.dot(flat))
    else:
        has_nan = np.isnan(product).any()
    return np.where((a == 0) | (b == 0), product.dtype.type(0), product) if has_nan else product


def total(x: ndarray, *, axes: tuple[int, ...]) -> ndarray:
    """A sum. NumPy is only pairwise along contiguous axes, so other long sums use float64."""
    if x.itemsize == 2:
        return NotImplemented
    if x.size > FEW_TERMS and x.dtype.char in "fF" and _is_long_and_strided(x, axes):
        wide = np.promote_types(x.dtype, np.float64)
        return np.add.reduce(x, axes, wide, keepdims=True).astype(x.dtype)
    return np.add.reduce(x, axes, keepdims=True)


def _is_long_and_strided(x: ndarray, axes: tuple[int, ...]) -> bool:
    is_along_memory = x.flags.c_contiguous and min(axes, default=0) == x.ndim - len(axes)
    return not is_along_memory and math.prod(x.shape[axis] for axis in axes) > FEW_TERMS


def broadcast(x: ndarray, *, shape: tuple[int, ...]) -> ndarray:
    """A faster `np.broadcast_to` for one number, which is how the gradient of every sum starts."""
    if x.size != 1 or not x.flags.c_contiguous or x.dtype.char not in "fd":
        return NotImplemented
    return np.ndarray(shape, x.dtype, x, 0, (0,) * len(shape))


def contains(x: ndarray, point: float) -> bool | np.bool_:
    if x.size <= FEW_ELEMENTS:
        return point in x.ravel().tolist() if x.ndim else x.item() == point
    return np.count_nonzero(x) < x.size if point == 0 and x.size <= SHORT else (x == point).any()


def gather(x: ndarray, *indices: ndarray) -> ndarray:
    try:
        if len(indices) == 1 and x.ndim == 2 and x.flags.c_contiguous and x.size:
            return x.take(indices[0], axis=0)  # copies whole rows, so it is the faster
        return x[tuple(map(np.asarray, indices))]  # a scalar, unlike a 0-d array, would give a view
    except IndexError:  # the portable kernel has a clearer message
        return NotImplemented


def scatter_in_place(x: ndarray, update: Value, *indices: ndarray, add: bool) -> ndarray:
    if add and x.itemsize == 2:  # the portable kernel sums half precision in float32
        return NotImplemented
    try:
        if add:
            np.add.at(x, indices, update)
        else:
            # With equal, dense layouts NumPy assigns in C order, so that the last write wins.
            indices = tuple(np.asarray(i, order="C") for i in np.broadcast_arrays(*indices))
            x[indices] = np.asarray(update, x.dtype, order="C")
    except IndexError:  # raised before anything is written
        return NotImplemented
    return x


def assign(x: ndarray, update: Value, *, key: tuple[Any, ...], add: bool) -> ndarray:
    if add:
        x[key] += update
    else:
        x[key] = update
    return x


def check_range(x: ndarray, *, size: int, what: str, ignored: int | None = None) -> ndarray:
    """A one-pass check, since negative indices are huge as unsigned. The portable kernel raises."""
    return x if x.size and x.view(np.uint64).max() < size else NotImplemented


KERNELS: Kernels = {
    op: getattr(np, op.name)
    for op in OPS.values()
    if isinstance(op, pointwise.Pointwise) and op.kernel is None
}
KERNELS |= {
    "contains": contains,
    "eigh.upper": lambda a: np.linalg.eigh(a, UPLO="U"),
    linear.broadcast: broadcast,
    scatter.gather: gather,
    searching.check_range: check_range,
}
