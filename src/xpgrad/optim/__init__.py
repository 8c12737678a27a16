"""Optimizers, with PyTorch's arguments and saved state."""

from xpgrad.optim.adam import Adam, AdamW
from xpgrad.optim.optimizer import Optimizer
from xpgrad.optim.sgd import SGD

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]

for _name in __all__:  # pickles then name the public place, which lasts
    globals()[_name].__module__ = __name__
