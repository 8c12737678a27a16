"""Elementwise kernels and copies: in C for large float32 arrays, and otherwise NumPy's own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy import routines
from xpgrad.adapters.numpy.buffers import empty, empty_in_order
from xpgrad.adapters.numpy.native import FLOAT32, accepts, call
from xpgrad.core.op import Op
from xpgrad.ops import activations, creation, elementary, pointwise, scatter

LARGE = 1 << 15  # below this many elements, NumPy's single pass is as quick as threads


def mapped(name: str, a: Any, b: Any = None) -> Any:
    """Run the C function `map_<name>`. The result is laid out like an operand of its shape."""
    b = a if b is None else b
    if not accepts(*[x for x in (a, b) if type(x) not in (int, float)]):
        return NotImplemented
    a, b = np.asarray(a, FLOAT32), np.asarray(b, FLOAT32)
    shape = a.shape if a.shape == b.shape else np.broadcast_shapes(a.shape, b.shape)
    model = a if a.shape == shape and 0 not in a.strides else b
    if model.flags.c_contiguous or model.shape != shape or 0 in model.strides:
        out = empty(shape)
    else:
        out = empty_in_order(shape, model.strides)
    call(f"map_{name}", out, a, b)
    return out


def copy_into(out: ndarray, x: Any) -> ndarray:
    call("map_copy", out, x, x)
    return out


def dense(x: ndarray) -> ndarray:
    """A float32 array in C order: itself, or a copy."""
    return x if x.flags.c_contiguous else copy_into(empty(x.shape), x)


def as_rows(x: ndarray) -> ndarray:
    """A dense matrix with all axes but the last as its rows."""
    return dense(x).reshape(-1, x.shape[-1])


def _binary(name: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(a: Any, b: Any) -> Any:
        if (type(a) is ndarray and a.size >= LARGE) or (type(b) is ndarray and b.size >= LARGE):
            out = mapped(name, a, b)
            return otherwise(a, b) if out is NotImplemented else out
        return otherwise(a, b)

    return kernel


def _unary(name: str, otherwise: Callable[..., Any]) -> Callable[..., Any]:
    def kernel(x: Any) -> Any:
        out = mapped(name, x) if x.size >= LARGE else NotImplemented
        return otherwise(x) if out is NotImplemented else out

    return kernel


def gelu(x: Any, *, approximate: bool) -> Any:
    return mapped("gelu_tanh" if approximate else "gelu", x)


def gelu_backward(g: Any, x: Any, *, approximate: bool, needs: Any) -> Any:
    slope = mapped("gelu_tanh_backward" if approximate else "gelu_backward", g, x)
    return slope if slope is NotImplemented else [slope]


def masked_scale(x: Any, keep: Any, *, scale: float) -> Any:
    if not accepts(x) or keep.shape != x.shape or keep.dtype != bool:
        return NotImplemented
    out = empty(x.shape)
    call("masked_scale", out, dense(x), np.ascontiguousarray(keep), scale)
    return out


def masked_scale_backward(g: Any, x: Any, keep: Any, *, scale: float, needs: Any) -> Any:
    slope = masked_scale(g, keep, scale=scale)
    return slope if slope is NotImplemented else [slope, None]


def full(*, shape: tuple[int, ...], fill: Any, dtype: Any, device: Any) -> Any:
    if dtype != FLOAT32 or len(shape) > 8 or math.prod(shape) < LARGE or not accepts():
        return NotImplemented
    return copy_into(empty(shape), np.asarray(fill, FLOAT32))


def assign(x: Any, update: Any, *, key: tuple[Any, ...], add: bool) -> Any:
    if (
        type(update) is ndarray
        and update.size >= LARGE
        and accepts(part := x[key], update)
        and part.shape == update.shape
        and not np.may_share_memory(part, update)
    ):
        call("map_add" if add else "map_copy", part, update, part if add else update)
        return x
    return routines.assign(x, update, key=key, add=add)


KERNELS: dict[Op | str, Callable[..., Any]] = {
    pointwise.add: _binary("add", np.add),
    pointwise.subtract: _binary("subtract", np.subtract),
    pointwise.multiply: _binary("multiply", np.multiply),
    pointwise.divide: _binary("divide", np.divide),
    pointwise.chain: _binary("chain", routines.chain),
    elementary.tanh: _unary("tanh", np.tanh),
    elementary.tanh_backward: partial(mapped, "tanh_backward"),
    elementary.sigmoid: partial(mapped, "sigmoid"),
    activations.relu: _unary("relu", lambda x: np.maximum(x, 0)),
    activations.relu_backward: partial(mapped, "relu_backward"),
    activations.gelu: gelu,
    activations.gelu.backward: gelu_backward,
    activations.masked_scale: masked_scale,
    activations.masked_scale.backward: masked_scale_backward,
    creation.full: full,
    scatter.duplicate: _unary("copy", np.array),
    scatter.assign: assign,
}
