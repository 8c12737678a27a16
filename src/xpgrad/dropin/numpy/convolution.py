"""np.convolve and np.correlate."""

from typing import Any

import numpy as np

from xpgrad.core.errors import ShapeError
from xpgrad.dropin.numpy.operands import array_of, is_known_true
from xpgrad.dropin.numpy.padding import pad
from xpgrad.dropin.numpy.registry import implements
from xpgrad.dropin.numpy.shapes import atleast_1d, windows
from xpgrad.tensors.functions.creation import result_type, zeros
from xpgrad.tensors.functions.elementwise import isfinite
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.tensor import Tensor

MAX_WINDOW_ELEMENTS = 2**16  # past this, copying every window out costs too much
BLOCK = 64


def _by_blocks(signal: Tensor, taps: Tensor, count: int) -> Tensor:
    """The matrix of shifted taps is banded, and all of its block rows are alike."""
    rows, depth = -(-count // BLOCK), -(-(len(taps) - 1) // BLOCK) + 1
    blocks = pad(signal, (0, (rows + depth - 1) * BLOCK - len(signal))).reshape(-1, BLOCK)
    band = windows(pad(taps, (BLOCK - 1, depth * BLOCK - len(taps))), BLOCK, 0)[:, ::-1]
    total = blocks[:rows] @ band[:BLOCK]
    for j in range(1, depth):
        total = total + blocks[j : j + rows] @ band[j * BLOCK : (j + 1) * BLOCK]
    return +total.reshape(-1)[:count]


def _slide(signal: Tensor, taps: Tensor, mode: Any) -> Tensor:
    """sum(signal[i + k] * taps[k]) over k. The signal is the longer of the two."""
    if signal.ndim != 1 or taps.ndim != 1 or not len(taps):
        raise ShapeError(f"Convolution needs two vectors, not {signal.shape} and {taps.shape}.")
    reach = len(taps) - 1
    widths = {"valid": (0, 0), "same": (len(taps) // 2, reach // 2), "full": (reach, reach)}
    mode = dict(enumerate(widths)).get(mode, mode)
    if mode not in widths:
        raise ValueError(f'mode must be "valid", "same" or "full", not {mode!r}.')
    count = len(signal) + sum(widths[mode]) - reach
    # The quick ways multiply by zeros, which would carry a NaN further than NumPy does.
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
def convolve(a: Any, v: Any, mode: Any = "full") -> Tensor:
    signal, taps = sorted(atleast_1d(a, v), key=len, reverse=True)
    return _slide(signal, taps[::-1], mode)


@implements(np.correlate)
def correlate(a: Any, v: Any, mode: Any = "valid") -> Tensor:
    a, v = array_of(a), array_of(v).conj()
    return _slide(a, v, mode) if a.size >= v.size else +_slide(v, a, mode)[::-1]
