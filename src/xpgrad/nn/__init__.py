"""Neural-network layers, with PyTorch's arguments, initialisation and `state_dict` keys.

Start with `module.py`. Most layers only hold parameters and call a function in `functional/`.
"""

from xpgrad.nn import functional, init, utils
from xpgrad.nn.activations import *
from xpgrad.nn.attention import *
from xpgrad.nn.containers import *
from xpgrad.nn.convolution import *
from xpgrad.nn.dense import *
from xpgrad.nn.dropout import *
from xpgrad.nn.functional_calls import *
from xpgrad.nn.losses import *
from xpgrad.nn.module import *
from xpgrad.nn.norms import *
from xpgrad.nn.parameter import *
from xpgrad.nn.pooling import *
from xpgrad.nn.recurrent import *
from xpgrad.nn.shapes import *
from xpgrad.nn.sync_batch_norm import *
from xpgrad.nn.transformer import *

__all__ = ["functional", "init", "utils"]
for _name, _public in list(globals().items()):
    if callable(_public) and not _name.startswith("_"):
        __all__.append(_name)
        if isinstance(_public, type):  # so that pickles survive a move of the file
            _public.__module__ = __name__
