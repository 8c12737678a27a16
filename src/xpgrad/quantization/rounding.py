"""Rounding a weight to few bits, and packing the result in the format of `ops/quantized.py`."""

from typing import NamedTuple

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.dtypes import as_dtype, float32
from xpgrad.core.errors import ShapeError
from xpgrad.nn.functional.operands import as_float, narrowed, widened
from xpgrad.ops.linear import pad
from xpgrad.ops.pointwise import stop_gradient
from xpgrad.ops.quantized import STRIP, straight_through
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.tensor import Tensor, wrap

SMALLEST_NORMAL, LARGEST_BFLOAT16 = 2.0**-126, 255 * 2.0**120
LARGEST_GROUP = 4096


class Packed(NamedTuple):
    """A quantized weight. Layers with tied weights share these tensors."""

    codes: Tensor
    scales: Tensor | None
    bits: int


def check_format(bits: int, group_size: int) -> None:
    if bits not in (4, 8, 16):
        raise ValueError(f"bits must be 16 (bfloat16), 8 or 4, not {bits!r}.")
    if group_size not in range(16, LARGEST_GROUP + 1, 16):
        raise ValueError(
            f"group_size must be a multiple of 16 up to {LARGEST_GROUP}, not {group_size!r}."
        )


def _to_bfloat16(x: Tensor) -> Tensor:
    """Round to 8 significant bits, in arithmetic that any array library has."""
    x = fn.clip(x, -LARGEST_BFLOAT16, LARGEST_BFLOAT16)
    step = 2.0 ** (fn.floor(fn.log2(fn.maximum(abs(x), SMALLEST_NORMAL))) - 7)
    return fn.round(x / step) * step


def _integers_and_scales(weight: Tensor, bits: int, group_size: int) -> tuple[Tensor, Tensor]:
    """Round to nearest. The results have the shapes (rows, groups, size) and (rows, groups, 1)."""
    rows, width = weight.shape
    if bits == 8:
        groups, least, most = weight[:, None], -127, 127
        scales = abs(groups).max(-1, keepdims=True) / 127
    else:  # The weight of the largest size becomes -8, so that all 16 codes are of use.
        padded = wrap(pad(weight._share(), [(0, -width % group_size)], 0))
        groups, least, most = padded.reshape(rows, -1, group_size), -8, 7
        low, high = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
        scales = fn.where(high > -low, high, low) / -8
    scales = _to_bfloat16(scales)
    return fn.clip(fn.round(groups / fn.where(scales == 0, 1, scales)), least, most), scales


def fake_quantize(weight: ArrayLike, bits: int = 8, group_size: int = 32) -> Tensor:
    """The values that `quantize` would give this weight, with a straight-through gradient.

    The first axis is the outputs. Rounding has no useful derivative, so it counts as the identity.

    >>> fake_quantize([[-8.0, 2.7, 0.4]], bits=4)
    Tensor([[-8.,  3.,  0.]])
    """
    check_format(bits, group_size)
    x, half = widened(as_float(weight), always_returns=True)
    if x.ndim < 2 or 0 in x.shape:
        raise ShapeError(f"fake_quantize needs a weight of (outputs, inputs, ...), not {x.shape}.")
    rounded = wrap(stop_gradient(x)).reshape(x.shape[0], -1)
    if bits == 16:
        rounded = _to_bfloat16(rounded)
    else:
        integers, scales = _integers_and_scales(rounded, bits, int(group_size))
        rounded = (integers * scales).reshape(x.shape[0], -1)[:, : rounded.shape[1]]
    return narrowed(wrap(straight_through(rounded.reshape(x.shape)._share(), x)), half)


def finite_on_host(weight: Tensor, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        matrix = weight.detach().to("cpu").numpy().astype(float32, copy=False)
    if not np.isfinite(matrix).all():
        raise ValueError(
            f"{name} cannot be quantized: {np.count_nonzero(~np.isfinite(matrix))} of its "
            f"{matrix.size} values are NaN or infinite in float32."
        )
    return matrix


def pack(weight: Tensor, bits: int, group_size: int, name: str) -> Packed:
    """Quantize a matrix on the host, and put the result on the matrix's device."""
    matrix, scales = finite_on_host(weight, name), None
    if bits == 16:
        codes = _in_steps(_bfloat16_bits(matrix.clip(-LARGEST_BFLOAT16, LARGEST_BFLOAT16)), 2, 0)
    else:
        integers, factors = _integers_and_scales(wrap(matrix), bits, group_size)
        zero = 2 ** (bits - 1)
        unsigned = (integers.numpy().reshape(len(matrix), -1) + zero).astype(np.uint8)
        codes = _in_steps(unsigned, 32 // bits, zero)
        if bits == 4:
            codes = codes[..., :4] | codes[..., 4:] << 4
        words = _in_steps(_bfloat16_bits(factors.numpy()[..., 0]), 1, 0)[..., 0]
        scales = wrap(aligned(words if bits == 4 else words[:, 0])).to(weight.device)
    return Packed(wrap(aligned(codes)).to(weight.device), scales, bits)


def _bfloat16_bits(x: np.ndarray) -> np.ndarray:
    return x.astype(as_dtype("bfloat16")).view(np.uint16)


def _in_steps(matrix: np.ndarray, per_step: int, zero: int) -> np.ndarray:
    """(outputs, inputs) as (strips, steps, 16, per_step), padded with the code of zero."""
    rows, width = matrix.shape
    padded = np.pad(matrix, [(0, -rows % STRIP), (0, -width % per_step)], constant_values=zero)
    return padded.reshape(len(padded) // STRIP, STRIP, -1, per_step).swapaxes(1, 2)


def aligned(x: np.ndarray) -> np.ndarray:
    """A C-ordered copy that starts at a cache line, so that no SIMD load spans two lines."""
    memory = np.empty(x.nbytes + 64, np.uint8)
    out = np.ndarray(x.shape, x.dtype, memory, -memory.ctypes.data % 64)
    out[...] = x
    return out
