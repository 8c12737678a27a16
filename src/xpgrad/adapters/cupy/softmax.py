"""Softmax and cross-entropy, on a dense matrix. A group of threads shares each row."""

from functools import lru_cache, partial

from xpgrad.adapters.cupy.launch import FLAGS, THREADS, WHOLE_PACKS, Kernel, RawKernel, power_of_two
from xpgrad.adapters.cupy.operands import Needs, accepts, aligned, dense, empty, packs
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array, Value
from xpgrad.core.dtypes import int64
from xpgrad.ops import activations, losses

MAX_GROUP_THREADS = 512  # as in rows.cuh
MAX_WIDTH = 1 << 30  # columns are counted in 32 bits, and rows in 64

SOFTMAX = Kernel("softmax.cu", "softmax", WHOLE_PACKS, FLAGS)
SOFTMAX_BACKWARD = Kernel("softmax.cu", "softmax_backward", WHOLE_PACKS, FLAGS)
CLASS_LOSS = Kernel("softmax.cu", "class_loss", WHOLE_PACKS)
CLASS_LOSS_BACKWARD = Kernel("softmax.cu", "class_loss_backward", WHOLE_PACKS)


def accepts_rows(x: Array, *others: Array) -> bool:
    return accepts(x, *others) and x.shape[-1] <= MAX_WIDTH


def held(n: int) -> int:
    """The elements of a row that a thread keeps in registers, with packs of `n`."""
    return n * (2 if n > 4 else 4)


@lru_cache(1024)
def row_grid(rows: int, width: int, n: int) -> tuple[tuple[int], tuple[int, int]]:
    """The grid and the block. A row gets the fewest threads that can hold it in registers."""
    group_threads = power_of_two(width / held(n), MAX_GROUP_THREADS)
    # Neighbouring threads should read neighbouring memory.
    group_threads = max(group_threads, power_of_two(width / n, 8))
    per_block = max(1, THREADS // group_threads)
    return (-(-rows // per_block),), (group_threads, per_block)


def _over_rows(kernel: RawKernel, x: Array, *args: Value) -> None:
    width = x.shape[-1]
    rows = x.size // width
    kernel(*row_grid(rows, width, packs(x)[1]), (*args, rows, width))


def softmax(logarithm: bool, x: Array) -> Array:
    if not accepts_rows(x):
        return NotImplemented
    out, x = empty(x), aligned(x)
    _over_rows(SOFTMAX[*packs(x), logarithm], x, out, x)
    return out


def softmax_backward(logarithm: bool, g: Array, x: Array, *, needs: Needs) -> list[Array]:
    if not accepts_rows(x, g):
        return NotImplemented
    out, g, x = empty(x), aligned(g), aligned(x)
    _over_rows(SOFTMAX_BACKWARD[*packs(x), logarithm], x, out, g, x)
    return [out]


def class_loss(logits: Array, labels: Array, *, ignored: int, smoothing: float = 0) -> Array:
    if not accepts_rows(logits) or labels.dtype != int64:
        return NotImplemented
    out, x = empty(logits, labels.shape), aligned(logits)
    _over_rows(CLASS_LOSS[packs(x)], x, out, x, dense(labels), ignored, float(smoothing))
    return out


def class_loss_backward(
    g: Array, logits: Array, labels: Array, *, ignored: int, needs: Needs, smoothing: float = 0
) -> list[Array]:
    if not accepts_rows(logits, g):
        return NotImplemented
    out, x = empty(logits), aligned(logits)
    kernel = CLASS_LOSS_BACKWARD[packs(x)]
    _over_rows(kernel, x, out, dense(g), x, dense(labels), ignored, float(smoothing))
    return [out, None]


KERNELS: Kernels = {
    activations.softmax: partial(softmax, False),
    activations.softmax.backward: partial(softmax_backward, False),
    activations.log_softmax: partial(softmax, True),
    activations.log_softmax.backward: partial(softmax_backward, True),
    activations.class_loss: class_loss,
    activations.class_loss.backward: class_loss_backward,
    losses.smoothed_class_loss: class_loss,
    losses.smoothed_class_loss.backward: class_loss_backward,
}
