"""Layers and losses as functions, with PyTorch's arguments."""

from xpgrad.nn.functional._activations import (
    dropout,
    gelu,
    log_softmax,
    relu,
    sigmoid,
    softmax,
    tanh,
)
from xpgrad.nn.functional._dense import embedding, linear, scaled_dot_product_attention
from xpgrad.nn.functional._images import adaptive_avg_pool2d, conv2d, max_pool2d
from xpgrad.nn.functional._losses import cross_entropy, mse_loss
from xpgrad.nn.functional._norms import batch_norm, layer_norm

__all__ = [
    "adaptive_avg_pool2d", "batch_norm", "conv2d", "cross_entropy", "dropout", "embedding", "gelu",
    "layer_norm", "linear", "log_softmax", "max_pool2d", "mse_loss", "relu",
    "scaled_dot_product_attention", "sigmoid", "softmax", "tanh",
]  # fmt: skip
