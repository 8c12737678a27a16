"""Neural-network layers, with PyTorch's arguments, initialisation and `state_dict` keys."""

from xpgrad.nn import functional
from xpgrad.nn.containers import ModuleList, Sequential
from xpgrad.nn.dense import Embedding, Linear
from xpgrad.nn.images import AdaptiveAvgPool2d, Conv2d, MaxPool2d
from xpgrad.nn.module import Module, Parameter
from xpgrad.nn.norms import BatchNorm2d, LayerNorm
from xpgrad.nn.stateless import (
    GELU,
    CrossEntropyLoss,
    Dropout,
    Flatten,
    Identity,
    MSELoss,
    ReLU,
    Sigmoid,
    Tanh,
)

__all__ = [
    "GELU", "AdaptiveAvgPool2d", "BatchNorm2d", "Conv2d", "CrossEntropyLoss", "Dropout",
    "Embedding", "Flatten", "Identity", "LayerNorm", "Linear", "MSELoss", "MaxPool2d", "Module",
    "ModuleList", "Parameter", "ReLU", "Sequential", "Sigmoid", "Tanh", "functional",
]  # fmt: skip

for _name in __all__[:-1]:  # pickles then name the public place, which lasts
    globals()[_name].__module__ = __name__
