"""Batch norm over the batches of all ranks together."""

import math
from typing import Any

from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.nn.functional.operands import cast_like, wide_dtype
from xpgrad.nn.module import Module
from xpgrad.nn.norms import _BatchNorm
from xpgrad.tensors import registry
from xpgrad.tensors.functions.creation import full
from xpgrad.tensors.functions.elementwise import maximum, rsqrt
from xpgrad.tensors.functions.manipulation import concat
from xpgrad.tensors.tensor import Tensor, wrap

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(_BatchNorm):
    """In training, it takes the mean and variance over all ranks, so all must call it together."""

    _dims = None

    def __init__(
        self, num_features: int, eps: float = 1e-5, momentum: float | None = 0.1,
        affine: bool = True, track_running_stats: bool = True, process_group: None = None,
        device: DeviceLike = None, dtype: DTypeLike = None, *, bias: bool = True,
    ) -> None:  # fmt: skip
        _check_group(process_group)
        options = eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(num_features, *options, bias=bias)

    def _normalize(self, x: Tensor, running: Any, from_batch: bool, momentum: Any) -> Tensor:
        ranks = registry.distributed()
        if not self.training or ranks.world_size() == 1:
            return super()._normalize(x, running, from_batch, momentum)
        anchor = next((t for t in (self.weight, self.running_mean) if t is not None), x)
        x = wrap(cast_like(x, anchor._borrow()))
        axes, column = (0, *range(2, x.ndim)), (-1, *[1] * (x.ndim - 2))
        dtype, x = x.dtype, x.astype(wide_dtype(x.dtype), copy=False)
        own_count = full(1, x.shape[0] * math.prod(x.shape[2:]), x.dtype, device=x.device)
        totals = ranks.all_reduce(concat([x.sum(axes), own_count]))
        count = totals[-1].detach()
        mean = totals[:-1] / count
        centred = x - mean.reshape(column)
        squares = ranks.all_reduce((centred * centred).sum(axes))
        for buffer, moment in zip(running, (mean, squares / maximum(count - 1, 1)), strict=True):
            if buffer is not None:
                buffer[...] = (1 - momentum) * buffer + momentum * moment.detach()
        scale = rsqrt(squares / count + self.eps)
        out = centred * (scale if self.weight is None else scale * self.weight).reshape(column)
        return (out if self.bias is None else out + self.bias.reshape(column)).astype(dtype)

    @classmethod
    def convert_sync_batchnorm(cls, module: Module, process_group: None = None) -> Module:
        """The model, with each batch norm replaced by one of these that shares its tensors."""
        _check_group(process_group)
        if isinstance(module, _BatchNorm):
            old, module = module, cls.__new__(cls)
            module.__setstate__(vars(old))
        for name, child in module._own(Module):
            setattr(module, name, cls.convert_sync_batchnorm(child))
        return module


def _check_group(process_group: object) -> None:
    if process_group is not None:
        raise NotImplementedError("SyncBatchNorm spans all ranks, and takes no process_group.")
