"""Softmax and the class loss. Each sees its input as a dense matrix, a row for each team."""

from functools import lru_cache, partial
from typing import Any

from xpgrad.adapters.cupy.launch import (
    FLAGS,
    THREADS,
    WHOLE_PACKS,
    Kernel,
    accepts,
    aligned,
    dense,
    empty,
    packs,
    power_of_two,
)
from xpgrad.core.adapters import Kernels
from xpgrad.core.dtypes import int64
from xpgrad.ops import activations, losses

LARGEST_TEAM = 512  # as in rows.cuh
WIDEST = 1 << 30  # columns are counted in 32 bits, and rows in 64

SOFTMAX = Kernel("softmax.cu", "softmax", WHOLE_PACKS, FLAGS)
SOFTMAX_BACKWARD = Kernel("softmax.cu", "softmax_backward", WHOLE_PACKS, FLAGS)
CLASS_LOSS = Kernel("softmax.cu", "class_loss", WHOLE_PACKS)
CLASS_LOSS_BACKWARD = Kernel("softmax.cu", "class_loss_backward", WHOLE_PACKS)


def accepts_rows(x: Any, *others: Any) -> bool:
    return accepts(x, *others) and x.shape[-1] <= WIDEST


def held(n: int) -> int:
    """The elements of a row that a thread keeps in registers, with packs of `n`."""
    return n * (2 if n > 4 else 4)


@lru_cache(1024)
def teams(rows: int, width: int, n: int) -> tuple[tuple[int], tuple[int, int]]:
    """The grid and the block: a team is as small as can hold its row in registers."""
    team = power_of_two(width / held(n), LARGEST_TEAM)
    team = max(team, power_of_two(width / n, 8))  # neighbours should read neighbouring packs
    per_block = max(1, THREADS // team)
    return (-(-rows // per_block),), (team, per_block)


def _over_rows(kernel: Any, x: Any, *args: Any) -> None:
    width = x.shape[-1]
    rows = x.size // width
    kernel(*teams(rows, width, packs(x)[1]), (*args, rows, width))


def softmax(logarithm: bool, x: Any) -> Any:
    if not accepts_rows(x):
        return NotImplemented
    out, x = empty(x), aligned(x)
    _over_rows(SOFTMAX[*packs(x), logarithm], x, out, x)
    return out


def softmax_backward(logarithm: bool, g: Any, x: Any, *, needs: Any) -> Any:
    if not accepts_rows(x, g):
        return NotImplemented
    out, g, x = empty(x), aligned(g), aligned(x)
    _over_rows(SOFTMAX_BACKWARD[*packs(x), logarithm], x, out, g, x)
    return [out]


def class_loss(logits: Any, labels: Any, *, ignored: int, smoothing: float = 0) -> Any:
    if not accepts_rows(logits) or labels.dtype != int64:
        return NotImplemented
    out, x = empty(logits, labels.shape), aligned(logits)
    _over_rows(CLASS_LOSS[packs(x)], x, out, x, dense(labels), ignored, float(smoothing))
    return out


def class_loss_backward(
    g: Any, logits: Any, labels: Any, *, ignored: int, needs: Any, smoothing: float = 0
) -> Any:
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
