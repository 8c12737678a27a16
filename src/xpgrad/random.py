"""Random tensors, with the arguments of NumPy's Generator. `xg.manual_seed` sets the seed."""

from xpgrad.tensors.functions.random import (
    categorical, choice, integers, normal, permutation, random, uniform,
)  # fmt: skip

__all__ = ["categorical", "choice", "integers", "normal", "permutation", "random", "uniform"]
