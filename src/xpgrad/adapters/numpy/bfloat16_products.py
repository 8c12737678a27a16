"""Matrix products and linear layers in bfloat16, on CPUs whose dot products make that quicker.

On other CPUs these kernels decline, so the op widens its operands and runs in float32.
"""

from functools import cache

from numpy import ndarray

from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.layouts import Grads, OptArray
from xpgrad.adapters.numpy.native import ABSENT, accepts, call, library
from xpgrad.core.dtypes import int32, is_bfloat16
from xpgrad.ops.composite import Needs

STRIP = 16  # columns: the most lanes that a vector has


@cache
def is_fast() -> bool:
    return bool(library().has_fast_bfloat16())


def _accepts(*arrays: OptArray) -> bool:
    for x in arrays:
        if x is not None and not (x.__class__ is ndarray and is_bfloat16(x.dtype) and x.size):
            return False
    return accepts() and is_fast()


def _strips(depth: int, width: int) -> ndarray:
    """Room for a packed operand."""
    return empty(((width + STRIP - 1) // STRIP, (depth + 1) // 2, STRIP), int32)


def _product(a: ndarray, b: ndarray, bias: ndarray = ABSENT, sums: ndarray = ABSENT) -> ndarray:
    """a b + bias. `sums` gets the sum of each row of `a`."""
    (rows, depth), columns = a.shape, b.shape[1]
    out = empty((rows, columns), a.dtype)
    is_read_in_place = sums is ABSENT and a.strides[1] == 2 and depth % 2 == 0
    a_strips = ABSENT if is_read_in_place else _strips(depth, rows)
    call("multiply_bfloat16", out, sums, a, b, bias, a_strips, _strips(depth, columns))
    return out


def _rows(x: ndarray) -> ndarray:
    return x.reshape(-1, x.shape[-1])


def matmul(a: ndarray, b: ndarray) -> ndarray:
    return _product(a, b) if a.ndim == b.ndim == 2 and _accepts(a, b) else NotImplemented


def affine(x: ndarray, weight: ndarray, bias: OptArray) -> ndarray:
    if not _accepts(x, weight, bias):
        return NotImplemented
    bias = ABSENT if bias is None else bias.astype(bias.dtype, "C", copy=False)
    return _product(_rows(x), weight.T, bias).reshape(*x.shape[:-1], weight.shape[0])


def affine_backward(g: ndarray, x: ndarray, weight: ndarray, needs: Needs) -> Grads:
    if not _accepts(g, x, weight):
        return NotImplemented
    g = _rows(g)
    dx = _product(g, weight).reshape(x.shape) if needs[0] else None
    if not (needs[1] or needs[2]):
        return [dx, None, None]
    d_bias = empty(g.shape[1:], g.dtype) if needs[2] else ABSENT
    # For the bias alone, one column of x is enough: the sums come from packing g.
    d_weight = _product(g.T, _rows(x) if needs[1] else _rows(x)[:, :1], sums=d_bias)
    return [dx, d_weight if needs[1] else None, d_bias if needs[2] else None]
