"""Random tensors, with the arguments of NumPy's Generator. `xg.manual_seed` sets the seed."""

from xpgrad.tensors.functions import random as _draws
from xpgrad.tensors.functions.public_creation import with_default_dtype
from xpgrad.tensors.functions.random import categorical, choice, integers, permutation

__all__ = ["categorical", "choice", "integers", "normal", "permutation", "random", "uniform"]

normal = with_default_dtype(_draws.normal, module=__name__)
random = with_default_dtype(_draws.random, module=__name__)
uniform = with_default_dtype(_draws.uniform, module=__name__)
