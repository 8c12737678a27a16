"""Dense arrays whose axes lie in memory in any order, as those of channels-last images do.

CuPy's own results are always in C order, so each of its calls on such an array also transposes it.
"""

from typing import Any

from xpgrad.adapters.cupy.launch import PACK_BYTES, empty
from xpgrad.core.boxes import Shape
from xpgrad.core.dtypes import DType

Order = tuple[int, ...] | None  # the axes from the slowest in memory to the fastest, or C order


def order_of(x: Any) -> Order:
    """The order in which `x` is dense, or C order if there is none."""
    if x.flags.c_contiguous:
        return None
    order = tuple(sorted(range(x.ndim), key=x.strides.__getitem__, reverse=True))
    return order if x.transpose(order).flags.c_contiguous else None


def image_order(x: Any) -> Order:
    """Channels last if `x` is nearer to that, and otherwise C order."""
    if x.flags.c_contiguous or x.ndim < 3 or x.strides[1] != x.itemsize:
        return None
    return (0, *range(2, x.ndim), 1)


def empty_in(
    order: Order, like: Any, shape: Shape | None = None, dtype: DType | None = None
) -> Any:
    if order is None:
        return empty(like, shape, dtype)
    shape = like.shape if shape is None else shape
    memory = empty(like, [shape[axis] for axis in order], dtype)
    return memory.transpose([order.index(axis) for axis in range(len(order))])


def is_in(order: Order, x: Any) -> bool:
    """Whether `x` is dense in this order, and starts where a pack can."""
    in_memory = x if order is None else x.transpose(order)
    return in_memory.flags.c_contiguous and not x.data.ptr % PACK_BYTES


def arranged(order: Order, x: Any) -> Any:
    """`x` if it `is_in` this order, and otherwise a copy that is."""
    if is_in(order, x):
        return x
    out = empty_in(order, x)
    out[...] = x
    return out
