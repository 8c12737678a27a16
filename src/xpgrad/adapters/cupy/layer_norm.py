"""Layer norm and RMS norm."""

from xpgrad.adapters.cupy.batch_norm import column_totals
from xpgrad.adapters.cupy.launch import PACKED, Kernel, processors
from xpgrad.adapters.cupy.operands import (
    accepts,
    accepts_with_weights,
    aligned,
    empty,
    pack_size,
    widened,
)
from xpgrad.adapters.cupy.softmax import MAX_WIDTH, held, row_grid
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array
from xpgrad.core.dtypes import float64
from xpgrad.ops import norms

THREADS_PER_PROCESSOR = 512  # the backward kernel needs too many registers to run more

ROW_NORM = Kernel("layer_norm.cu", "row_norm", PACKED)
ROW_NORM_BACKWARD = Kernel("layer_norm.cu", "row_norm_backward", PACKED)


def _forward(x: Array, weight: Array, bias: Array, eps: float, centred: bool) -> Array:
    if not accepts_with_weights(x, weight, bias) or x.shape[-1] > MAX_WIDTH:
        return NotImplemented
    out, x, width = empty(x), aligned(x), x.shape[-1]
    rows, n = x.size // width, pack_size(width, x)
    args = (out, x, *widened(x, weight, bias), float(eps), centred, rows, width)
    ROW_NORM[x.dtype, n](*row_grid(rows, width, n), args)
    return out


def _backward(g: Array, x: Array, weight: Array, eps: float, centred: bool) -> list[Array]:
    if not accepts(x, g):
        return NotImplemented
    out, g, x, width = empty(x), aligned(g), aligned(x), x.shape[-1]
    rows, n = x.size // width, pack_size(width, x)
    (blocks,), (group_threads, per_block) = row_grid(rows, width, n)
    blocks = min(blocks, processors(x) * THREADS_PER_PROCESSOR // (group_threads * per_block))
    parts = empty(x, (blocks, width, 2), float64)
    if width > group_threads * held(n):
        parts.fill(0)
    args = (out, parts, g, x, *widened(x, weight), float(eps), centred, rows, width)
    ROW_NORM_BACKWARD[x.dtype, n]((blocks,), (group_threads, per_block), args)
    totals = column_totals(parts, width, (x if weight is None else weight).dtype)
    return [out, totals[1], totals[0]][: 2 + centred]


KERNELS: Kernels = {
    norms.layer_norm: lambda x, weight, bias, eps: _forward(x, weight, bias, eps, True),
    norms.layer_norm.backward: lambda g, x, w, bias, eps, needs: _backward(g, x, w, eps, True),
    norms.rms_norm: lambda x, weight, eps: _forward(x, weight, None, eps, False),
    norms.rms_norm.backward: lambda g, x, weight, eps, needs: _backward(g, x, weight, eps, False),
}
