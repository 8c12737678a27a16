"""Optimizers and schedules, with PyTorch's arguments and saved state. Start with `sgd.py`."""

from xpgrad.optim import lr_scheduler, swa_utils
from xpgrad.optim.adam import Adam, AdamW, SparseAdam
from xpgrad.optim.adam_variants import Adamax, NAdam, RAdam
from xpgrad.optim.adaptive import Adadelta, Adagrad, RMSprop
from xpgrad.optim.lbfgs import LBFGS
from xpgrad.optim.matrices import Adafactor, Muon
from xpgrad.optim.optimizer import Optimizer
from xpgrad.optim.sgd import SGD

__all__ = [
    "LBFGS", "SGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam",
    "Optimizer", "RAdam", "RMSprop", "SparseAdam", "lr_scheduler", "swa_utils",
]  # fmt: skip

for _name in __all__[:-2]:  # so that pickles survive a move of the file
    globals()[_name].__module__ = __name__
