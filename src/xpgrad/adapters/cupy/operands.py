"""Checking, allocating and preparing the arrays that a kernel wrapper passes to its kernel."""

from collections.abc import Sequence

from xpgrad.adapters.cupy.launch import FLOATS, PACK_BYTES
from xpgrad.core.boxes import Array
from xpgrad.core.dtypes import DType, float32, float64

Needs = Sequence[bool]  # for each argument of an op, whether backward has to give its cotangent


def accepts(x: Array, *others: Array) -> bool:
    """Whether `x` is a floating array with elements, and the others have its dtype or are None."""
    dtype = getattr(x, "dtype", None)
    if dtype is None or dtype not in FLOATS or not x.size:
        return False
    return all(y is None or (type(y) is type(x) and y.dtype == dtype) for y in others)


def accepts_with_weights(x: Array, *weights: Array) -> bool:
    """Like `accepts`, but half-precision input may come with float32 weights."""
    return accepts(x) and all(w is None or w.dtype in (x.dtype, wide(x.dtype)) for w in weights)


def wide(dtype: DType) -> DType:
    """The dtype in which kernels compute and sum: `Wide<T>` in `common.cuh`."""
    return float64 if dtype == float64 else float32


def empty(like: Array, shape: Sequence[int] | None = None, dtype: DType | None = None) -> Array:
    """A new C-ordered array from the current pool. Its shape and dtype default to `like`'s."""
    shape = like.shape if shape is None else shape
    return type(like)(shape, like.dtype if dtype is None else dtype)


def dense(x: Array) -> Array:
    """`x` in C order, copied only if it is not. None stays None."""
    return x if x is None or x.flags.c_contiguous else x.copy()


def aligned(x: Array) -> Array:
    """`x` in C order at a 16-byte-aligned address, copied only if it is not. None stays None."""
    return x if x is None or (x.flags.c_contiguous and not x.data.ptr % PACK_BYTES) else x.copy()


def widened(x: Array, *weights: Array) -> list[Array]:
    """Weights and the like, aligned and cast to the dtype in which a kernel computes on `x`."""
    dtype = wide(x.dtype)
    return [aligned(w if w is None or w.dtype == dtype else w.astype(dtype)) for w in weights]


def packs(x: Array) -> tuple[DType, int]:
    """The template arguments <T, N> for an aligned array: its dtype, and a full pack."""
    return x.dtype, PACK_BYTES // x.itemsize


def pack_size(length: int, x: Array, *others: Array) -> int:
    """The elements per load: a full pack if `length` and all the addresses allow it, or else 1."""
    n = PACK_BYTES // x.itemsize
    addresses = x.data.ptr
    for other in others:
        if other is not None:
            addresses |= other.data.ptr
    return 1 if length % n or addresses % PACK_BYTES else n
