"""PyTorch's `autograd.grad`, for tensors on the tape. `xg.grad` takes a function instead."""

from xpgrad.tensors.autograd import grad

__all__ = ["grad"]
