"""Rows for the layers' ops. The references are their textbook formulas."""

import numpy as np
from scipy.special import expit, huber, log_softmax
from support import references

from op_cases.table import integers, real, row
from xpgrad.nn import functional as F
from xpgrad.ops import conv_pool
from xpgrad.tensors.tensor import apply

GATES = {
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "hardtanh": lambda x: np.clip(x, -1, 1),
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "hardswish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "softplus": lambda x: np.log1p(np.exp(x)),
    "silu": lambda x: x * expit(x),
    "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
}
for name, formula in GATES.items():
    row(name, getattr(F, name), formula, real(5, low=-4, high=4))


def _stamped(x, w, b):
    """With stride 2, padding 1 and a kernel of 3."""
    spread = np.zeros((2, 5), x.dtype)
    spread[:, ::2] = x
    out = [sum(np.convolve(spread[i], w[i, o])[1:-1] for i in range(2)) for o in range(len(b))]
    return np.stack(out) + b[:, None]


row(
    "conv_transpose1d",
    lambda x, w, b: F.conv_transpose1d(x, w, b, stride=2, padding=1),
    _stamped,
    real(2, 3),
    real(2, 1, 3),
    real(1),
)
row(
    "avg_pool1d",
    lambda x: F.avg_pool1d(x, 2, ceil_mode=True),
    lambda x: np.stack([x[:, :2].mean(1), x[:, 2]], 1),
    real(2, 3),
)
row(
    "interpolate",
    lambda x: F.interpolate(x, 5, mode="linear", align_corners=True),
    lambda x: np.interp(np.arange(5) / 2, np.arange(3), x[0, 0]).astype(x.dtype)[None, None],
    real(1, 1, 3),
)
row(
    "rms_norm",
    lambda x, w: F.rms_norm(x, 3, w, 0.1),
    lambda x, w: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.1) * w,
    real(2, 3),
    real(3),
)
row(
    "group_norm",
    lambda x, w, b: F.group_norm(x, 2, w, b),
    lambda x, w, b: references.normalize(x.reshape(2, 3), 1).reshape(x.shape) * w + b,
    real(1, 6),
    real(6),
    real(6),
)


def _surprise(p, y):
    return -(y * np.log(p) + (1 - y) * np.log(1 - p)).mean()


def _smoothed(logits, labels):
    chances = 0.75 * np.eye(3, dtype=logits.dtype)[labels] + 0.25 / 3
    return -(chances * log_softmax(logits, 1)).sum(1).mean()


chances = real(3, low=0.1, high=0.9)
row("squared_distance", F.mse_loss, lambda x, y: ((x - y) ** 2).mean(), real(2, 2), real(2, 2))
row(
    "huber",
    lambda x: F.huber_loss(x, 0 * x, "none"),
    lambda x: huber(1, x).astype(x.dtype),
    real(4),
)
row(
    "label_loss",
    lambda x: F.nll_loss(x, [2, -100, 0]),
    lambda x: -(x[0, 2] + x[2, 0]) / 2,
    real(3, 3),
)
row("prelu", F.prelu, lambda x, w: np.where(x > 0, x, w * x), real(2, 3), real(3))
row(
    "pad_from_edges",
    lambda x: apply(conv_pool.pad_from_edges, x, widths=((2, 1),), mode="reflect"),
    lambda x: np.pad(x, (2, 1), "reflect"),
    real(3),
)
row(
    "huber_distance",
    F.huber_loss,
    lambda x, y: huber(1, x - y).astype(x.dtype).mean(),
    real(4),
    real(4),
)
row("binary_surprise", F.binary_cross_entropy, _surprise, chances, chances)
row(
    "logistic_loss",
    F.binary_cross_entropy_with_logits,
    lambda x, y: _surprise(expit(x), y),
    real(3),
    chances,
)
row(
    "smoothed_class_loss",
    lambda x, labels: F.cross_entropy(x, labels, label_smoothing=0.25),
    _smoothed,
    real(2, 3),
    integers(2, low=0),
)
