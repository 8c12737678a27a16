"""Copying and comparing arrays of any dtype, on all threads where they are large."""

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy import native
from xpgrad.adapters.numpy.buffer_pool import pool
from xpgrad.core.boxes import Array

LARGE_BYTES = 1 << 20
HUGE_BYTES = 1 << 24  # malloc gives such blocks back to the system, and new ones are slow to touch


def _is_large_block(x: ndarray) -> bool:
    is_large = type(x) is ndarray and x.nbytes >= LARGE_BYTES
    return is_large and x.flags.c_contiguous and not x.dtype.hasobject


def copied(x: Array, order: str = "K", is_internal: bool = False) -> ndarray:
    """`np.array(x, order=order)`. An internal copy need not own its memory, and may be pooled.

    A copy is no reason to wait for the C compiler, so this uses the kernels only once they exist.
    """
    if not _is_large_block(x):
        return np.array(x, order=order)  # type: ignore[call-overload]
    is_pooled = is_internal and x.nbytes >= HUGE_BYTES
    out = pool.take(x.shape, x.dtype) if is_pooled else np.empty_like(x)
    if native._library:
        native._library.copy_bytes(out, x, x.nbytes)
    else:
        out[...] = x
    return out


def same_bits(a: ndarray, b: ndarray) -> bool:
    """For arrays of one shape and dtype. Unlike ==, it tells 0.0 from -0.0, and NaN equals NaN."""
    if native._library and _is_large_block(a) and _is_large_block(b):
        return not native._library.bytes_differ(a, b, a.nbytes)
    if a.nbytes < 2**16 or a.itemsize not in (1, 2, 4, 8) or a.dtype.hasobject:
        return a.tobytes() == b.tobytes()
    bits = f"u{a.itemsize}"
    return bool((a.view(bits) == b.view(bits)).all())
