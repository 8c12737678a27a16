"""Probability distributions, with PyTorch's interface. Start with `base.py`.

>>> q = Normal([0.0, 1.0], 1.0)
>>> q.rsample((3,)).shape, kl_divergence(q, Normal(0.0, 1.0)).tolist()
((3, 2), [0.0, 0.5])
"""

from xpgrad.distributions.base import Distribution, Independent, kl_divergence, register_kl
from xpgrad.distributions.continuous import *
from xpgrad.distributions.discrete import *
from xpgrad.distributions.transforms import *

__all__ = ["Distribution", "Independent", "kl_divergence", "register_kl"]
for _name, _public in list(globals().items()):
    if isinstance(_public, type):
        _public.__module__ = __name__  # so that pickles survive a move of the file
        __all__ += [_name] * (_name not in __all__)


def __getattr__(name: str) -> None:
    if name == "constraints":  # `from ... import` would hide the message of an AttributeError
        raise ImportError("xg.distributions has no constraints: check parameters in __init__.")
    raise AttributeError(f"xg.distributions has no {name!r}. It has {', '.join(sorted(__all__))}.")
