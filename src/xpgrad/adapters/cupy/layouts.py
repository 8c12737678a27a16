"""Dense arrays whose axes are permuted in memory, such as channels-last images.

Our kernels keep that order. CuPy's results are always in C order, which costs a transposition.
"""

from xpgrad.adapters.cupy.launch import PACK_BYTES
from xpgrad.adapters.cupy.operands import empty
from xpgrad.core.boxes import Array, Shape
from xpgrad.core.dtypes import DType

Order = tuple[int, ...] | None  # the axes from the largest stride to the smallest; None for C


def order_of(x: Array) -> Order:
    """The order of the axes in memory. None if `x` is in C order, or is not dense."""
    if x.flags.c_contiguous:
        return None
    order = tuple(sorted(range(x.ndim), key=x.strides.__getitem__, reverse=True))
    return order if x.transpose(order).flags.c_contiguous else None


def image_order(x: Array) -> Order:
    """Channels last if neighbouring channels of `x` are adjacent in memory, or else C order."""
    if x.flags.c_contiguous or x.ndim < 3 or x.strides[1] != x.itemsize:
        return None
    return (0, *range(2, x.ndim), 1)


def empty_in(
    order: Order, like: Array, shape: Shape | None = None, dtype: DType | None = None
) -> Array:
    if order is None:
        return empty(like, shape, dtype)
    shape = like.shape if shape is None else shape
    memory = empty(like, [shape[axis] for axis in order], dtype)
    return memory.transpose([order.index(axis) for axis in range(len(order))])


def is_in(order: Order, x: Array) -> bool:
    """Whether `x` is dense in this order, and 16-byte aligned."""
    in_memory = x if order is None else x.transpose(order)
    return in_memory.flags.c_contiguous and not x.data.ptr % PACK_BYTES


def arranged(order: Order, x: Array) -> Array:
    """`x`, dense in this order and aligned. It is copied only if it has to be."""
    if is_in(order, x):
        return x
    out = empty_in(order, x)
    out[...] = x
    return out
