"""np.convolve and np.correlate."""

from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.errors import ShapeError
from xpgrad.dropin.numpy.operands import array_of, is_known_true
from xpgrad.dropin.numpy.padding import pad
from xpgrad.dropin.numpy.registry import implements
from xpgrad.dropin.numpy.shapes import atleast_1d, windows
from xpgrad.tensors.functions.creation import result_type, zeros
from xpgrad.tensors.functions.elementwise import isfinite
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.tensor import Tensor

MAX_WINDOW_ELEMENTS = 2**16  # a larger matrix of all sliding windows is too costly to build
BLOCK = 64


def _by_blocks(signal: Tensor, taps: Tensor, count: int) -> Tensor:
    """Correlate by multiplying with a banded Toeplitz matrix, one block of rows at a time."""
    rows, depth = -(-count // BLOCK), -(-(len(taps) - 1) // BLOCK) + 1
    blocks = pad(signal, (0, (rows + depth - 1) * BLOCK - len(signal))).reshape(-1, BLOCK)
    band = windows(pad(taps, (BLOCK - 1, depth * BLOCK - len(taps))), BLOCK, 0)[:, ::-1]
    total = blocks[:rows] @ band[:BLOCK]
    for j in range(1, depth):
        total = total + blocks[j : j + rows] @ band[j * BLOCK : (j + 1) * BLOCK]
    return +total.reshape(-1)[:count]


def _correlate(signal: Tensor, taps: Tensor, mode: Any) -> Tensor:
    """out[i] = sum(signal[i + k] * taps[k] for each k), where `signal` is the longer vector."""
    if signal.ndim != 1 or taps.ndim != 1 or not len(taps):
        raise ShapeError(f"Convolution needs two vectors, not {signal.shape} and {taps.shape}.")
    reach = len(taps) - 1
    widths = {"valid": (0, 0), "same": (len(taps) // 2, reach // 2), "full": (reach, reach)}
    mode = dict(enumerate(widths)).get(mode, mode)
    if mode not in widths:
        raise ValueError(f'mode must be "valid", "same" or "full", not {mode!r}.')
    count = len(signal) + sum(widths[mode]) - reach
    # The matrix products multiply by zeros, so a NaN would spread further than in NumPy.
    if mode == "valid" or not is_known_true(~isfinite(taps).all()):
        padded = pad(signal, widths[mode])
        if count * len(taps) <= MAX_WINDOW_ELEMENTS:
            return windows(padded, len(taps), 0) @ taps
        if count < min(len(taps), BLOCK):
            return stack([padded[i : i + len(taps)] @ taps for i in range(count)])
        if is_known_true(isfinite(signal).all() & isfinite(taps).all()):
            return _by_blocks(padded, taps, count)
    total = zeros(len(signal) + reach, result_type(signal, taps))
    for shift, tap in enumerate(taps[::-1]):
        total[shift : shift + len(signal)] += signal * tap
    return +total[reach - widths[mode][0] :][:count]


@implements(np.convolve)
def convolve(a: ArrayLike, v: ArrayLike, mode: Any = "full") -> Tensor:
    signal, taps = sorted(atleast_1d(a, v), key=len, reverse=True)
    return _correlate(signal, taps[::-1], mode)


@implements(np.correlate)
def correlate(a: ArrayLike, v: ArrayLike, mode: Any = "valid") -> Tensor:
    a, v = array_of(a), array_of(v).conj()
    return _correlate(a, v, mode) if a.size >= v.size else +_correlate(v, a, mode)[::-1]
