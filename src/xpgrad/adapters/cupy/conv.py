"""Convolution and its transpose: cuDNN where it is installed and has a plan, else `conv_im2col`."""

import math
from collections.abc import Callable
from functools import partial

from xpgrad.adapters.cupy import conv_im2col, dnn, libraries
from xpgrad.adapters.cupy.operands import Needs, accepts, dense, empty
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array, Shape
from xpgrad.ops import conv_pool
from xpgrad.ops.conv_pool import Window
from xpgrad.ops.linear import total

LIMIT = 1 << 30  # for sizes that the kernels hold in 32 bits


def _last(x: Array) -> Array:
    """A view with the channel axis last. `_first` moves it back to axis 1."""
    return x.transpose(0, *range(2, x.ndim), 1)


def _first(x: Array) -> Array:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def _laid_out(x: Array, channels_last: bool) -> Array:
    """`x` with the same shape, dense in one of the two layouts."""
    return _first(dense(_last(x))) if channels_last else dense(x)


def _prefers_channels_last(x: Array) -> bool:
    """Our kernels and the tensor cores need channels last. In plain float32, keep the layout."""
    if x.itemsize == 2 or libraries.allow_tf32 or not dnn.is_usable(x):
        return True
    return not x.flags.c_contiguous and _last(x).flags.c_contiguous


def _dense_strides(channels_last: bool, x: Array) -> Shape:
    shape = x.shape
    strides = [x.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    if channels_last:
        strides = [strides[0], x.itemsize, *(shape[1] * stride for stride in strides[2:])]
    return tuple(strides)


def _through_cudnn(
    operation: dnn.Operation, shape: Shape, a: Array, b: Array, window: Window
) -> Array:
    """Run a cuDNN operation, and return its result, or None if cuDNN cannot."""
    if not dnn.is_usable(a):
        return None
    last = _prefers_channels_last(a)
    out = _first(empty(a, (shape[0], *shape[2:], shape[1]))) if last else empty(a, shape)
    arrays = [_laid_out(a, last), _laid_out(b, last), out]
    if len(shape) == 3:  # cuDNN knows only images and volumes
        arrays = [x[:, :, None] for x in arrays]
        size, stride, padding, dilation = window
        window = Window((1, *size), (1, *stride), ((0, 0), *padding), (1, *dilation))
    done = dnn.run(operation, arrays[:2], arrays[2:], (window,), partial(_dense_strides, last))
    return out if done else None


def _through_im2col(
    function: Callable[..., None], shape: Shape, a: Array, b: Array, *rest: object
) -> Array:
    out = empty(a, (shape[0], *shape[2:], shape[1]))
    function(out, dense(_last(a)), dense(_last(b)), *rest)
    return _first(out)


def _convolve(
    transposed: bool, shape: Shape, x: Array, weight: Array, bias: Array, window: Window,
    groups: int,
) -> Array:  # fmt: skip
    """The convolution of `x`, or its transpose, plus the bias."""
    operation = dnn.input_gradient if transposed else dnn.convolve
    out = _through_cudnn(operation, shape, x, weight, window)
    if out is None:
        own = conv_im2col.input_gradient if transposed else conv_im2col.convolve
        return _through_im2col(own, shape, x, weight, dense(bias), window, groups)
    if bias is not None:  # add through a C-ordered view, which CuPy traverses fastest
        view = out if out.flags.c_contiguous else _last(out)
        view += bias.reshape(-1, *[1] * (out.ndim - 2)) if view is out else bias
    return out


def _weight_gradient(shape: Shape, x: Array, g: Array, window: Window, groups: int) -> Array:
    out = _through_cudnn(dnn.weight_gradient, shape, x, g, window)
    if out is None:
        out = _through_im2col(conv_im2col.weight_gradient, shape, x, g, window, groups)
    return dense(out)


def _bias_gradient(g: Array) -> Array:
    if g.flags.c_contiguous:
        return total(g, axes=(0, *range(2, g.ndim))).reshape(-1)
    return total(_last(g).reshape(-1, g.shape[1]), axes=(0,)).reshape(-1)


def _fits(image: Shape, x: Array, weight: Array, bias: Array, window: Window) -> bool:
    padded = math.prod(n + sum(border) for n, border in zip(image, window.padding, strict=True))
    largest = max(padded, weight.size, *window.stride, *window.dilation)
    return accepts(x, weight, bias) and 1 <= len(image) <= 3 and weight.size and largest < LIMIT


def convolution(x: Array, weight: Array, bias: Array, *, window: Window, groups: int) -> Array:
    if not _fits(x.shape[2:], x, weight, bias, window):
        return NotImplemented
    shape = (len(x), len(weight), *window.positions(x.shape[2:]))
    return _convolve(False, shape, x, weight, bias, window, groups)


def convolution_backward(
    g: Array, x: Array, weight: Array, bias: Array, *, window: Window, groups: int, needs: Needs
) -> list[Array]:
    if not accepts(g, x):
        return NotImplemented
    g = _laid_out(g, _prefers_channels_last(x))  # copy at most once for all three gradients
    return [
        _convolve(True, x.shape, g, weight, None, window, groups) if needs[0] else None,
        _weight_gradient(weight.shape, x, g, window, groups) if needs[1] else None,
        _bias_gradient(g) if needs[2] else None,
    ]


def transposed_convolution(
    x: Array, weight: Array, bias: Array, *, window: Window, groups: int, size: Shape
) -> Array:
    if not _fits(size, x, weight, bias, window) or window.positions(size) != x.shape[2:]:
        return NotImplemented
    shape = (len(x), weight.shape[1] * groups, *size)
    return _convolve(True, shape, x, weight, bias, window, groups)


def transposed_convolution_backward(
    g: Array, x: Array, weight: Array, bias: Array,
    *, window: Window, groups: int, size: Shape, needs: Needs,
) -> list[Array]:  # fmt: skip
    if not accepts(g, x):
        return NotImplemented
    g = _laid_out(g, _prefers_channels_last(x))
    return [
        _convolve(False, x.shape, g, weight, None, window, groups) if needs[0] else None,
        _weight_gradient(weight.shape, g, x, window, groups) if needs[1] else None,
        _bias_gradient(g) if needs[2] else None,
    ]


KERNELS: Kernels = {
    conv_pool.convolution: convolution,
    conv_pool.convolution.backward: convolution_backward,
    conv_pool.transposed_convolution: transposed_convolution,
    conv_pool.transposed_convolution.backward: transposed_convolution_backward,
}
