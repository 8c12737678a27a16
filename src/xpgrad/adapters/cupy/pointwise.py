"""Activations, dropout, casts and the commonest arithmetic. Results keep their operand's layout."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from xpgrad.adapters.cupy.launch import (
    PACK_BYTES,
    THREADS,
    WHOLE_PACKS,
    Kernel,
    RawKernel,
    bfloat16,
    blocks_for,
)
from xpgrad.adapters.cupy.layouts import arranged, empty_in, is_in, order_of
from xpgrad.adapters.cupy.operands import Needs, accepts, packs
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array
from xpgrad.core.dtypes import DType, bool_, float16, float32
from xpgrad.ops import activations, elementary, pointwise, relu_family
from xpgrad.ops.composite import FusedOp

WITH_BACKWARD = (
    "Relu", "Tanh", "Gelu", "GeluTanh", "LeakyRelu", "Hardtanh", "Hardsigmoid", "Hardswish", "Elu",
    "Softplus", "Silu", "Mish",
)  # fmt: skip
HALVES = (float16, bfloat16)
CASTS = ((float16, float32), (bfloat16, float32), (float32, float16), (float32, bfloat16))

# Maps an op's parameters to the name of a struct in pointwise.cu, and its settings p and q.
Chooser = Callable[..., tuple[Any, ...]]

ACTIVATE = Kernel("pointwise.cu", "activate", ("Sigmoid", *WITH_BACKWARD), WHOLE_PACKS)
ACTIVATE_BACKWARD = Kernel("pointwise.cu", "activate_backward", WITH_BACKWARD, WHOLE_PACKS)
COMBINE = Kernel("pointwise.cu", "combine", ("Add", "Multiply", "Chain"), WHOLE_PACKS)
ADD_HALF = Kernel("pointwise.cu", "add_half", HALVES, (4,))
MASKED_SCALE = Kernel("pointwise.cu", "masked_scale", WHOLE_PACKS)
CONVERT = Kernel("pointwise.cu", "convert", CASTS, (8,))


def _elementwise(
    kernel: RawKernel, model: Array, operands: Sequence[Array], *numbers: float,
    dtype: DType | None = None,
) -> Array:  # fmt: skip
    """Run a kernel over operands of one shape, all in the memory layout of `model`."""
    order = order_of(model)
    out = empty_in(order, model, dtype=dtype)
    grid = blocks_for(out.size, THREADS * PACK_BYTES // min(model.itemsize, out.itemsize))
    kernel((grid,), (THREADS,), (out, *[arranged(order, x) for x in operands], out.size, *numbers))
    return out


def activate(name: str, x: Array, p: float = 0.0, q: float = 0.0) -> Array:
    if not accepts(x):
        return NotImplemented
    return _elementwise(ACTIVATE[name, *packs(x)], x, (x,), float(p), float(q))


def activate_backward(name: str, g: Array, x: Array, p: float = 0.0, q: float = 0.0) -> Array:
    if g is None or not accepts(x, g) or g.shape != x.shape:
        return NotImplemented
    return _elementwise(ACTIVATE_BACKWARD[name, *packs(x)], x, (g, x), float(p), float(q))


def _activation(op: FusedOp, chosen: Chooser) -> Kernels:
    """The forward and backward kernel wrappers of an activation."""

    def forward(x: Array, **params: Any) -> Array:
        name, *settings = chosen(**params)
        return activate(name, x, *settings)

    def backward(g: Array, x: Array, *, needs: Needs, **params: Any) -> Array:
        name, *settings = chosen(**params)
        dx = activate_backward(name, g, x, *settings)
        return dx if dx is NotImplemented else [dx]

    return {op: forward, op.backward: backward}


def _gelu(approximate: bool) -> tuple[Any, ...]:
    scale = activations.TANH_SCALE
    return ("GeluTanh", scale, scale * activations.TANH_CUBIC) if approximate else ("Gelu",)


def combine(name: str, a: Array, b: Array) -> Array:
    """Add or multiply two arrays. Operands that broadcast or need a copy are left to CuPy."""
    if not (accepts(a) and accepts(b)) or a.shape != b.shape:
        return NotImplemented
    order = order_of(a)
    if not (is_in(order, a) and is_in(order, b)):
        return NotImplemented
    if a.dtype == b.dtype:
        return _elementwise(COMBINE[name, *packs(a)], a, (a, b))
    a, b = (a, b) if a.itemsize > b.itemsize else (b, a)
    if name == "Add" and a.dtype == float32 and b.dtype in HALVES:
        return _elementwise(ADD_HALF[b.dtype, 4], a, (a, b))
    return NotImplemented


def masked_scale(x: Array, keep: Array, *, scale: float) -> Array:
    if not accepts(x) or keep.shape != x.shape or keep.dtype != bool_:
        return NotImplemented
    return _elementwise(MASKED_SCALE[packs(x)], x, (x, keep), float(scale))


def masked_scale_backward(g: Array, x: Array, keep: Array, *, scale: float, needs: Needs) -> Array:
    dx = masked_scale(g, keep, scale=scale)
    return dx if dx is NotImplemented else [dx, None]


def convert(x: Array, *, dtype: DType) -> Array:
    if not accepts(x) or (dtype, x.dtype) not in CASTS or not is_in(order_of(x), x):
        return NotImplemented
    return _elementwise(CONVERT[dtype, x.dtype, 8], x, (x,), dtype=dtype)


ACTIVATIONS: dict[FusedOp, Chooser] = {
    activations.gelu: _gelu,
    relu_family.leaky_relu: lambda slope: ("LeakyRelu", slope),
    relu_family.hardtanh: lambda low, high: ("Hardtanh", low, high),
    relu_family.hardsigmoid: lambda: ("Hardsigmoid",),
    relu_family.hardswish: lambda: ("Hardswish",),
    relu_family.elu: lambda alpha: ("Elu", alpha),
    relu_family.softplus: lambda threshold: ("Softplus", threshold),
    relu_family.silu: lambda: ("Silu",),
    relu_family.mish: lambda: ("Mish",),
}
KERNELS: Kernels = {
    pointwise.add: partial(combine, "Add"),
    pointwise.multiply: partial(combine, "Multiply"),
    pointwise.chain: partial(combine, "Chain"),
    pointwise.convert: convert,
    elementary.sigmoid: partial(activate, "Sigmoid"),
    elementary.tanh: partial(activate, "Tanh"),
    elementary.tanh_backward: partial(activate_backward, "Tanh"),
    activations.relu: partial(activate, "Relu"),
    activations.relu_backward: partial(activate_backward, "Relu"),
    activations.masked_scale: masked_scale,
    activations.masked_scale.backward: masked_scale_backward,
    **{key: kernel for pair in ACTIVATIONS.items() for key, kernel in _activation(*pair).items()},
}
