"""Optimizers and schedules, with PyTorch's arguments and saved state. Start with `sgd.py`."""

from xpgrad.optim import lr_scheduler
from xpgrad.optim.adam import Adam, AdamW
from xpgrad.optim.adaptive import Adadelta, Adagrad, RMSprop
from xpgrad.optim.lbfgs import LBFGS
from xpgrad.optim.optimizer import Optimizer
from xpgrad.optim.sgd import SGD

__all__ = [
    "LBFGS", "SGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Optimizer", "RMSprop", "lr_scheduler",
]  # fmt: skip

for _name in __all__[:-1]:  # so that pickles survive a move of the file
    globals()[_name].__module__ = __name__
