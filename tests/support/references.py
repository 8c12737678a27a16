"""The heavy ops as plain NumPy formulas, written for clarity alone."""

import math

import numpy as np


def erfc(x):
    return np.vectorize(math.erfc, otypes=[float])(x).astype(x.dtype)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(x, axis=-1):
    return x - np.logaddexp.reduce(x, axis, keepdims=True)


def gelu(x):
    return x * erfc(-x / math.sqrt(2)) / 2


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def class_loss(logits, labels, ignored=-100):
    chosen = log_softmax(logits)[np.arange(len(labels)), np.where(labels == ignored, 0, labels)]
    return np.where(labels == ignored, 0, -chosen)


def normalize(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def attention(q, k, v, mask=None, causal=False):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if mask is not None and mask.dtype != bool:
        scores, mask = scores + mask, None
    weights = np.exp(scores) * (True if mask is None else mask)
    weights = np.tril(weights) if causal else weights
    totals = weights.sum(-1, keepdims=True)
    return weights / np.where(totals == 0, 1, totals) @ v


def windows(x, size, stride, padding, dilation, fill):
    """(batch, channels, rows, columns, window height, window width)."""
    x = np.pad(x, [(0, 0), (0, 0), (padding, padding), (padding, padding)], constant_values=fill)
    extent = [(length - 1) * dilation + 1 for length in size]
    every = np.lib.stride_tricks.sliding_window_view(x, extent, axis=(2, 3))
    return every[:, :, ::stride, ::stride, ::dilation, ::dilation]


def conv2d(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    seen = windows(x, weight.shape[2:], stride, padding, dilation, 0)
    pairs = zip(np.split(seen, groups, 1), np.split(weight, groups), strict=True)
    out = np.concatenate([np.einsum("ncyxij,fcij->nfyx", *pair) for pair in pairs], 1)
    return out if bias is None else out + bias[:, None, None]


def max_pool2d(x, size, stride, padding=0, dilation=1):
    return windows(x, (size, size), stride, padding, dilation, -np.inf).max((4, 5))
