"""Small test calls, which together reach every fast kernel."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.core.adapters import KernelKey
from xpgrad.core.boxes import Array
from xpgrad.nn import functional as F
from xpgrad.ops import quantized, recurrent
from xpgrad.ops.pointwise import Pointwise
from xpgrad.quantization import quantize
from xpgrad.tensors.generator import Generator, drawing_from
from xpgrad.tensors.tensor import Tensor, apply, values_of, wrap

LARGE = (130, 264)  # some kernels leave smaller arrays to NumPy or CuPy
ACTIVATIONS = (
    "relu sigmoid tanh gelu silu mish elu softplus leaky_relu hardtanh hardswish hardsigmoid"
)
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.9},
    "Adam": {"eps": 0.1, "weight_decay": 0.1},
    "RMSprop": {"eps": 0.1},
    "Adagrad": {"eps": 0.1},
    "Adadelta": {"eps": 0.5},
    "Adamax": {"eps": 0.5},
}


class Case(NamedTuple):
    name: str
    function: Callable[..., Tensor]
    arrays: tuple[np.ndarray, ...]
    has_gradient: bool = True


def _case(
    name: str, function: Callable[..., Tensor], *inputs: Array, has_gradient: bool = True
) -> Case:
    """Each input is an array, or a shape, which is filled with standard normal samples."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(x) if isinstance(x, tuple) else x for x in inputs]
    return Case(name, function, tuple(arrays), has_gradient)


def _ufuncs(kernels: Iterable[KernelKey]) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for op in kernels:
        if isinstance(op, Pointwise) and op.kernel is None and op.name != "where":
            arrays: Array = rng.uniform(0.2, 0.9, (getattr(np, op.name).nin, *LARGE))
            if op.name.startswith("bitwise_"):
                arrays = (8 * arrays).astype(np.int64)
            yield Case(op.name, partial(apply, op), tuple(arrays + (op.name == "acosh")), False)


def _trained(name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
    optimizer = getattr(optim, name)([parameter.requires_grad_()], lr=0.5, **OPTIMIZERS[name])
    for factor in (1, -0.5):
        parameter.grad = factor * gradient
        optimizer.step()
    return parameter


def _trained_rows(name: str, table: Tensor, rows: Tensor) -> Tensor:
    optimizer = getattr(optim, name)([table.requires_grad_()], lr=0.5)
    for _ in range(2):
        xg.exp(F.embedding(rows, table, sparse=True) / 4).sum().backward()
        optimizer.step()
    return table


def _written(x: Tensor, rows: Tensor, update: Tensor) -> Tensor:
    x = x.copy()
    x[:] = x[::-1] * x
    x[rows] = update
    return x


def _layers() -> Iterator[Case]:
    images, rows, labels = (3, 8, 9, 7), (37, 24), np.arange(37) * 5 % 24
    for name in ACTIVATIONS.split():
        yield _case(name, getattr(F, name), LARGE)
    for name in ("softmax", "log_softmax"):
        yield _case(name, partial(getattr(F, name), dim=-1), rows)
    for name in ("mse_loss", "huber_loss", "l1_loss"):
        yield _case(name, getattr(F, name), rows, rows)
    targets = np.arange(37) % 2
    yield _case("logistic loss", F.binary_cross_entropy_with_logits, (37,), targets)
    yield _case("huber", partial(F.huber_loss, reduction="none"), rows, rows)
    yield _case("nll_loss", F.nll_loss, rows, labels)
    yield _case("prelu", F.prelu, images, (8,))
    yield _case("reflection", partial(F.pad, pad=(2, 1, 1, 3), mode="reflect"), images)
    yield _case("normal", lambda x: xg.random.normal(x, 2, (99,), dtype=xg.float32), ())
    yield _case("cross_entropy", F.cross_entropy, rows, labels)
    yield _case("label smoothing", partial(F.cross_entropy, label_smoothing=0.2), rows, labels)
    yield _case("dropout", F.dropout, rows)
    yield _case("embedding", F.embedding, labels, (24, 40))
    yield _case("layer_norm", lambda x, *p: F.layer_norm(x, 24, *p), rows, (24,), (24,))
    yield _case("rms_norm", lambda x, w: F.rms_norm(x, 24, w, 1e-5), rows, (24,))
    yield _case("group_norm", lambda x, *p: F.group_norm(x, 2, *p), images, (8,), (8,))
    yield _case(
        "batch_norm", lambda x, w, b: F.batch_norm(x, None, None, w, b, True), images, (8,), (8,)
    )
    yield _case("max_pool2d", partial(F.max_pool2d, kernel_size=3, stride=2), images)
    yield _case("avg_pool2d", partial(F.avg_pool2d, kernel_size=3, stride=2), images)
    yield _case("interpolate", partial(F.interpolate, scale_factor=2, mode="bilinear"), images)
    yield _case("linear", F.linear, (2, *rows), (16, 24), (16,))
    yield _case("wide linear", F.linear, (140, 24), (260, 24), (260,))
    yield _case("conv2d", partial(F.conv2d, padding=1), images, (16, 8, 3, 3), (16,))
    yield _case("grouped conv1d", partial(F.conv1d, stride=2, groups=2), images[:3], (6, 4, 3))
    yield _case("depthwise conv2d", partial(F.conv2d, groups=8), images, (8, 1, 3, 3), (8,))
    yield _case(
        "conv_transpose2d", partial(F.conv_transpose2d, stride=2), images, (8, 4, 3, 3), (4,)
    )
    heads, attention = [(2, 2, 33, 16)] * 3, F.scaled_dot_product_attention
    yield _case("causal attention", partial(attention, is_causal=True), *heads)
    yield _case("masked attention", attention, *heads, np.arange(33) % 3 > 0)
    yield _case("attention with dropout", partial(attention, dropout_p=0.2), *heads)


def _recurrent() -> Iterator[Case]:
    for cell, gates in [(recurrent.gru_cell, 3), (recurrent.lstm_cell, 4)]:
        yield _case(cell.name, partial(apply, cell), (5, 8 * gates), (5, 8 * gates), (5, 8))
    for op, gates, states, params in [
        (recurrent.rnn, 1, 1, {"rectify": False}),
        (recurrent.gru, 3, 1, {}),
        (recurrent.lstm, 4, 2, {}),
    ]:
        weights = [(8 * gates, 8)] * 2 + [(8 * gates,)] * 2
        case = _case(op.name, partial(apply, op, **params), (3, 5, 8), *[(5, 8)] * states, *weights)
        yield case._replace(arrays=tuple(x / 3 for x in case.arrays))


def _quantized_linear(bits: int, x: Tensor, bias: Tensor, *weight: Tensor) -> Tensor:
    stored = [*values_of(*weight), None][:2]  # bfloat16 codes have no scales
    inputs, biases = values_of(x, bias)
    return wrap(quantized.quantized_linear(inputs, *stored, biases, bits=bits, outputs=len(bias)))


def _quantized_layers() -> Iterator[Case]:
    """The inputs are whole numbers that span a byte, so that rounding them loses nothing."""
    x = np.random.default_rng(0).integers(-127, 128, (19, 64)).astype(float)
    x[:, ::32] = 127
    images, ends = x.reshape(-1)[:600].reshape(2, 3, 10, 10), np.resize([-128, 127], (3, 3, 3))
    with drawing_from(Generator().manual_seed(0)), xg.use("cpu"):
        layers = [quantize(nn.Linear(64, 40, bias=False), bits) for bits in (4, 8, 16)]
        conv = quantize(nn.Conv2d(3, 20, 3, padding=1), calibration=[ends])
    for layer in layers:
        weight = [part.numpy() for part in (layer.codes, layer.scales) if part is not None]
        for rows in (3, 19):
            name, linear = (
                f"{rows} rows in {layer.bits} bits",
                partial(_quantized_linear, layer.bits),
            )
            yield _case(name, linear, x[:rows], (40,), *weight)
    parts = [getattr(conv, name).numpy() for name in ("grid", "codes", "scales", "sums")]
    lookup = partial(apply, quantized.dequantize, bits=8, shape=conv.shape)
    yield _case("int8 embedding", lookup, *parts[1:3], np.arange(20), has_gradient=False)
    convolve = partial(apply, quantized.quantized_convolution, window=conv.window)
    yield _case("int8 conv2d", convolve, images, *parts, (20,), has_gradient=False)


def cases_for(kernels: Iterable[KernelKey]) -> Iterator[Case]:
    """All cases. An elementwise op gets one only if it is among `kernels`."""
    yield from _ufuncs(kernels)
    yield from _layers()
    yield from _recurrent()
    yield from _quantized_layers()
    for name in OPTIMIZERS:
        yield _case(name, partial(_trained, name), LARGE, LARGE, has_gradient=False)
    for name in ("SGD", "SparseAdam", "Adagrad"):
        step, rows = partial(_trained_rows, name), np.array([3, 1, 3])
        yield _case(f"{name} on rows", step, (5, 19), rows, has_gradient=False)
    yield _case("matmul", xg.matmul, (3, 70, 64), (3, 64, 80))
    yield _case("stack", lambda *rows: xg.stack(rows, axis=1), *[(5, 7)] * 9)
    yield _case("concat", lambda *parts: xg.concat(parts, axis=1), LARGE, LARGE)
    yield _case("sum", partial(xg.sum, axis=0), LARGE)
    yield _case("where", lambda x, y: xg.where(x > 0, x * y, xg.full_like(x, 2)), LARGE, LARGE)
    yield _case("root of zero", lambda x: xg.sqrt(xg.where(x > 0, 1 + x * x, 0)), LARGE)
    yield _case("searchsorted", xg.searchsorted, np.linspace(-1, 1, 9), LARGE, has_gradient=False)
    yield _case("tanh's derivative", lambda x: xg.grad(lambda y: (x * xg.tanh(y)).sum())(x), LARGE)
    yield _case("writes", _written, LARGE, np.array([3, 1, 3]), (3, LARGE[1]))
    yield _case("casts", lambda x: x.astype("bfloat16").astype(x.dtype), LARGE, has_gradient=False)
    yield _case("erf", xg.special.erf, (5, 7))
    yield _case("eigh", _upper_eigenvalues, (4, 4), has_gradient=False)


def _upper_eigenvalues(x: Array) -> Array:
    return np.linalg.eigh(x.astype(xg.float64), UPLO="U")[0]
