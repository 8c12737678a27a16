"""Elementwise kernels and copies: in C for large float32 arrays, and otherwise NumPy's own."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from xpgrad.adapters.numpy import numpy_kernels
from xpgrad.adapters.numpy.buffer_pool import empty, empty_in_order
from xpgrad.adapters.numpy.copies import copied
from xpgrad.adapters.numpy.layouts import Grads
from xpgrad.adapters.numpy.native import FLOAT32, accepts, are_dense, call
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import DType, float64, is_bfloat16
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.ops import activations, creation, elementary, pointwise, scatter
from xpgrad.ops.composite import Needs

LARGE = 1 << 15  # below this many elements, NumPy's single pass is as quick as threads
IN_FLOAT64 = ("add", "chain", "tanh_backward", "tanh_double_backward")  # for dense arrays only


def mapped(name: str, *operands: Value) -> ndarray:
    """Run the C function `map_<name>`. The result is laid out like an operand of its shape."""
    if are_dense(FLOAT32, operands):
        return map_into(empty(operands[0].shape), name, *operands)
    if name in IN_FLOAT64 and are_dense(float64, operands):
        return map_into(empty(operands[0].shape, float64), f"{name}_float64", *operands)
    if not accepts(*[x for x in operands if type(x) not in (int, float, np.float32)]):
        return NotImplemented
    arrays = list(map(_as_float32, operands))
    shapes = {x.shape for x in arrays}
    shape = shapes.pop() if len(shapes) == 1 else broadcast_shapes(*shapes)
    for model in arrays:
        if model.shape == shape and 0 not in model.strides:
            out = empty(shape) if model.flags.c_contiguous else empty_in_order(shape, model.strides)
            break
    else:
        out = empty(shape)
    return map_into(out, name, *arrays)


def _as_float32(x: Value) -> ndarray:
    return x if isinstance(x, ndarray) and x.dtype == FLOAT32 else np.asarray(x, FLOAT32)


def map_into(out: ndarray, name: str, *operands: ndarray) -> ndarray:
    call(f"map_{name}", out, *operands, *operands[:1] * (3 - len(operands)))
    return out


def copy_into(out: ndarray, x: ndarray | float) -> ndarray:
    """`out[...] = x`, in C, so that a compiled program can replay it."""
    return map_into(out, "copy", _as_float32(x))


def dense(x: ndarray) -> ndarray:
    """The float32 array `x` in C order ("dense"), copied only if needed."""
    return x if x.flags.c_contiguous else map_into(empty(x.shape), "copy", x)


def as_rows(x: ndarray) -> ndarray:
    """A dense matrix with all axes but the last as its rows."""
    return dense(x).reshape(-1, x.shape[-1])


def convert(x: Value, *, dtype: DType) -> ndarray:
    """Large casts between float32 and bfloat16, of which autocast makes many."""
    if type(x) is not ndarray or x.size < LARGE or not (x.flags.aligned and accepts()):
        return NotImplemented
    widens = dtype == FLOAT32 and is_bfloat16(x.dtype)
    if not (widens or (x.dtype == FLOAT32 and is_bfloat16(dtype))):
        return NotImplemented
    out = empty_in_order(x.shape, x.strides, dtype)
    if any(a * x.itemsize != b * out.itemsize for a, b in zip(out.strides, x.strides, strict=True)):
        source, x = x, empty_in_order(x.shape, x.strides, x.dtype)
        x[...] = source
    call("cast_bfloat16", out, x, widens)
    return out


def _promoted_map(name: str, *operands: Value) -> ndarray:
    """`mapped`, also for large bfloat16 arrays. As in NumPy, they are computed in float32."""
    if (out := mapped(name, *operands)) is not NotImplemented:
        return out
    halves = [type(x) is ndarray and is_bfloat16(x.dtype) for x in operands]
    if not any(halves) or any(np.size(x) < LARGE for x in operands):
        return NotImplemented
    pairs = zip(operands, halves, strict=True)
    out = mapped(name, *[convert(x, dtype=FLOAT32) if is_half else x for x, is_half in pairs])
    return convert(out, dtype=operands[0].dtype) if all(halves) else out


def _binary(name: str, otherwise: Callable[..., ndarray]) -> Callable[..., ndarray]:
    def kernel(a: Value, b: Value) -> ndarray:
        if (type(a) is ndarray and a.size >= LARGE) or (type(b) is ndarray and b.size >= LARGE):
            out = _promoted_map(name, a, b)
            return otherwise(a, b) if out is NotImplemented else out
        return otherwise(a, b)

    return kernel


def _unary(name: str, otherwise: Callable[..., ndarray]) -> Callable[..., ndarray]:
    def kernel(x: ndarray) -> ndarray:
        out = _promoted_map(name, x) if x.size >= LARGE else NotImplemented
        return otherwise(x) if out is NotImplemented else out

    return kernel


def where(condition: Value, a: Value, b: Value) -> ndarray:
    """A branch-free select in C. `np.where` is slow on random masks, as its branches mispredict."""
    branches = [x for x in (a, b) if type(x) not in (int, float)]
    if (
        not branches
        or max(np.size(condition), *map(np.size, branches)) < LARGE
        or not accepts(*branches)
    ):
        return NotImplemented
    return mapped("where", a, b, np.asarray(np.asarray(condition, bool), FLOAT32))


def power(a: Value, b: Value) -> ndarray:
    """Squares and cubes by multiplication, since `np.power` is very slow for negative bases."""
    if type(b) in (int, float) and b in (2, 3) and a.size >= LARGE and accepts(a):
        return mapped("square" if b == 2 else "cube", a)
    return np.power(a, b)


def gelu(x: ndarray, *, approximate: bool) -> ndarray:
    return mapped("gelu_tanh" if approximate else "gelu", x)


def gelu_backward(g: ndarray, x: ndarray, *, approximate: bool, needs: Needs) -> Grads:
    dx = mapped("gelu_tanh_backward" if approximate else "gelu_backward", g, x)
    return dx if dx is NotImplemented else [dx]


def masked_scale(x: ndarray, keep: ndarray, *, scale: float) -> ndarray:
    if not accepts(x) or keep.dtype != bool:
        return NotImplemented
    axes = max((axis + 1 for axis, length in enumerate(keep.shape) if length != 1), default=0)
    is_by_rows = (
        keep.ndim == x.ndim and keep.shape[:axes] == x.shape[:axes] and x.flags.c_contiguous
    )
    if keep.shape != x.shape and not is_by_rows:  # dropout of channels that come last in memory
        return mapped("chain", x, np.asarray(keep * scale, FLOAT32))
    out = empty(x.shape)
    call("masked_scale", out, dense(x), np.ascontiguousarray(keep), scale)
    return out


def masked_scale_backward(
    g: ndarray, x: ndarray, keep: ndarray, *, scale: float, needs: Needs
) -> Grads:
    dx = masked_scale(g, keep, scale=scale)
    return dx if dx is NotImplemented else [dx, None]


def full(*, shape: tuple[int, ...], fill: Value, dtype: object, device: object) -> ndarray:
    if dtype != FLOAT32 or len(shape) > 8 or math.prod(shape) < LARGE or not accepts():
        return NotImplemented
    return map_into(empty(shape), "copy", np.asarray(fill, FLOAT32))


def assign(x: ndarray, update: Value, *, key: tuple[Any, ...], add: bool) -> ndarray:
    if (
        type(update) is ndarray
        and update.size >= LARGE
        and accepts(part := x[key], update)
        and part.shape == update.shape
        and not np.may_share_memory(part, update)
    ):
        map_into(part, *(("add", update, part) if add else ("copy", update)))
        return x
    return numpy_kernels.assign(x, update, key=key, add=add)


KERNELS: Kernels = {
    pointwise.add: _binary("add", np.add),
    pointwise.subtract: _binary("subtract", np.subtract),
    pointwise.multiply: _binary("multiply", np.multiply),
    pointwise.divide: _binary("divide", np.divide),
    pointwise.chain: _binary("chain", numpy_kernels.chain),
    pointwise.negative: _unary("negative", np.negative),
    pointwise.where: where,
    pointwise.convert: convert,
    elementary.power: power,
    elementary.absolute: _unary("abs", np.abs),
    pointwise.sign: _unary("sign", np.sign),
    elementary.square: _unary("square", np.square),
    elementary.tanh: _unary("tanh", np.tanh),
    elementary.tanh_backward: partial(mapped, "tanh_backward"),
    elementary.tanh_double_backward: partial(mapped, "tanh_double_backward"),
    elementary.sigmoid: partial(mapped, "sigmoid"),
    activations.relu: _unary("relu", lambda x: np.maximum(x, 0)),
    activations.relu_backward: partial(_promoted_map, "relu_backward"),
    activations.gelu: gelu,
    activations.gelu.backward: gelu_backward,
    activations.masked_scale: masked_scale,
    activations.masked_scale.backward: masked_scale_backward,
    creation.full: full,
    scatter.duplicate: _unary("copy", copied),
    scatter.assign: assign,
}
