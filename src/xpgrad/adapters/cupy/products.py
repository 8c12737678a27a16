"""Matrix products and linear layers: on cuBLAS where nvmath is installed, else on CuPy's matmul."""

import numpy as np

from xpgrad.adapters.cupy import blas, epilogues, libraries
from xpgrad.adapters.cupy.operands import Needs, accepts, empty, wide
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array, Shape
from xpgrad.ops import activations, dense, linear


def multiply_into(out: Array, a: Array, b: Array, alpha: float = 1.0, add: bool = False) -> Array:
    """out = alpha a b, or out += alpha a b, as in `blas.gemm`. It returns `out`."""
    if libraries.nvmath():
        blas.gemm(out, a, b, alpha, add)
        return out
    import cupy

    if a.ndim > 2 or out.dtype != a.dtype or add:  # CuPy has no batches in half precision
        a, b = (x.astype(wide(x.dtype), copy=False) for x in (a, b))
    is_direct = out.dtype == a.dtype and out.flags.c_contiguous and not add
    product = (cupy.dot if a.ndim == 2 else cupy.matmul)(a, b, out=out if is_direct else None)
    if alpha != 1:
        product *= alpha
    if not is_direct:
        out[...] = out + product if add else product
    return out


def affine_into(out: Array, a: Array, b: Array, bias: Array) -> Array:
    """out = a b + bias, which cuBLAS rounds only once. It returns `out`."""
    if bias is None or not libraries.nvmath():
        multiply_into(out, a, b)
        if bias is not None:
            out += bias
    elif out.ndim > 2 or not epilogues.gemm(out, a, b, bias):
        out[...] = bias
        multiply_into(out, a, b, add=True)
    return out


def on_stack(x: Array, stack: Shape) -> Array:
    """Broadcast the leading axes of `x`, a stack of matrices, to the shape `stack`."""
    if x.shape[:-2] == stack:
        return x
    import cupy

    return cupy.broadcast_to(x, (*stack, *x.shape[-2:]))


def matrix_product(a: Array, b: Array) -> Array:
    if not (accepts(a, b) and b.size):
        return NotImplemented
    stack = a.shape[:-2]
    if stack != b.shape[:-2]:
        stack = np.broadcast_shapes(stack, b.shape[:-2])
    out = empty(a, (*stack, a.shape[-2], b.shape[-1]))
    return multiply_into(out, on_stack(a, stack), on_stack(b, stack))


def _rows(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def affine(x: Array, weight: Array, bias: Array) -> Array:
    if not (accepts(x, weight, bias) and weight.size):
        return NotImplemented
    out = empty(x, (*x.shape[:-1], len(weight)))
    affine_into(_rows(out), _rows(x), weight.T, bias)
    return out


def activated_affine(x: Array, weight: Array, bias: Array, activation: str) -> Array:
    """A linear layer followed by ReLU or tanh GELU, in one launch where cuBLASLt allows it."""
    if libraries.nvmath() and accepts(x, weight, bias) and weight.size:
        out = empty(x, (*x.shape[:-1], len(weight)))
        if epilogues.gemm(_rows(out), _rows(x), weight.T, bias, activation):
            return out
    out = dense.affine(x, weight, bias)
    return (
        activations.gelu(out, approximate=True) if activation == "gelu" else activations.relu(out)
    )


def affine_backward(g: Array, x: Array, weight: Array, bias: Array, *, needs: Needs) -> list[Array]:
    if not (accepts(g, x, weight) and weight.size):
        return NotImplemented
    g = blas.multipliable(_rows(g))  # copy at most once for both products
    return [
        matrix_product(g, weight).reshape(x.shape) if needs[0] else None,
        matrix_product(g.T, _rows(x)) if needs[1] else None,
        linear.total(g, axes=(0,)).reshape(-1) if needs[2] else None,
    ]


KERNELS: Kernels = {
    linear.matrix_product: matrix_product,
    dense.affine: affine,
    dense.affine.backward: affine_backward,
}
