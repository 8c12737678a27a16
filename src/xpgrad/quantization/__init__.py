"""Models with smaller weights: bfloat16, int8, or 4 bits in groups. Start at `convert.py`."""

from xpgrad.quantization.convert import load_quantized, prepare_qat, quantize
from xpgrad.quantization.layers import QuantizedConv, QuantizedEmbedding, QuantizedLinear
from xpgrad.quantization.rounding import fake_quantize

__all__ = [
    "QuantizedConv", "QuantizedEmbedding", "QuantizedLinear", "fake_quantize", "load_quantized",
    "prepare_qat", "quantize",
]  # fmt: skip
