"""Linear layers and embeddings with quantized weights."""

from xpgrad.adapters.cupy import products
from xpgrad.adapters.cupy.launch import THREADS, Kernel, bfloat16, blocks_for
from xpgrad.adapters.cupy.operands import Needs, accepts, aligned, dense, empty
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array, Shape
from xpgrad.core.dtypes import DType, float16, float32
from xpgrad.ops import quantized

DTYPES, BITS = (float32, float16, bfloat16), (4, 8, 16)
TILE_ROWS = 4  # as in quantized.cu
FEW_ROWS = 16  # with more, arithmetic is the limit, so the weight is dequantized for cuBLAS

LINEAR = Kernel("quantized.cu", "quantized_linear", BITS, DTYPES)
DEQUANTIZE = Kernel("quantized.cu", "dequantize", BITS, DTYPES)


def _steps_and_groups(codes: Array, scales: Array, bits: int) -> tuple[int, int]:
    return codes.shape[1], scales.shape[1] if bits == 4 else 1


def dequantize(
    codes: Array, scales: Array, rows: Array, *, bits: int, shape: Shape, dtype: DType = float32
) -> Array:
    out = empty(codes, shape if rows is None else (*rows.shape, shape[1]), dtype)
    if count := out.size // shape[1]:
        arrays = out, aligned(codes), dense(scales), dense(rows)
        args = (*arrays, count, shape[1], *_steps_and_groups(codes, scales, bits))
        DEQUANTIZE[bits, dtype]((blocks_for(count * codes.shape[1]),), (THREADS,), args)
    return out


def linear(x: Array, codes: Array, scales: Array, bias: Array, *, bits: int, outputs: int) -> Array:
    if not accepts(x, bias) or x.dtype not in DTYPES:
        return NotImplemented
    inputs, rows = x.shape[-1], x.size // x.shape[-1]
    if rows > FEW_ROWS:
        weight = dequantize(codes, scales, None, bits=bits, shape=(outputs, inputs), dtype=x.dtype)
        return products.affine(x, weight, bias)
    out = empty(x, (*x.shape[:-1], outputs))
    arrays = out, dense(x), aligned(codes), dense(scales), dense(bias)
    args = (*arrays, rows, inputs, outputs, *_steps_and_groups(codes, scales, bits))
    LINEAR[bits, x.dtype]((len(codes), -(-rows // TILE_ROWS)), (THREADS,), args)
    return out


def linear_backward(
    g: Array, x: Array, codes: Array, scales: Array, bias: Array, *, bits: int, outputs: int,
    needs: Needs,
) -> list[Array]:  # fmt: skip
    if not accepts(x, g, bias) or x.dtype not in DTYPES:
        return NotImplemented
    weight = dequantize(codes, scales, None, bits=bits, shape=(outputs, x.shape[-1]), dtype=x.dtype)
    dx, _, db = products.affine_backward(g, x, weight, bias, needs=(needs[0], False, needs[3]))
    return [dx, None, None, db]


KERNELS: Kernels = {
    quantized.dequantize: dequantize,
    quantized.quantized_linear: linear,
    quantized.quantized_linear.backward: linear_backward,
}
