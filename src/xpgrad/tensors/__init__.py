"""`Tensor`, its views and writes, the tape, and the array functions. Start with `tensor.py`."""

from xpgrad.tensors.tensor import Tensor  # must load first: the modules import each other

__all__ = ["Tensor"]
