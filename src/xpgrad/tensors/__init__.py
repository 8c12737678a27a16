"""Tensors, with their views and writes; the Array API functions; and the public transforms."""

from xpgrad.tensors.tensor import Tensor  # first, as its methods call the other modules

__all__ = ["Tensor"]
