"""Averages of a model's weights over training: equal (SWA) or exponential (EMA)."""

import copy
import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from xpgrad.core.capture_api import capturing
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import float32, is_half
from xpgrad.nn.functional.operands import wide_dtype
from xpgrad.nn.module import Module
from xpgrad.nn.norms import _BatchNorm
from xpgrad.optim.lr_scheduler.base import LRScheduler, per_group, require
from xpgrad.optim.optimizer import Optimizer
from xpgrad.tensors.functions.creation import asarray, tensor
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor

__all__ = [
    "SWALR", "AveragedModel", "get_ema_avg_fn", "get_ema_multi_avg_fn", "get_swa_avg_fn",
    "get_swa_multi_avg_fn", "update_bn",
]  # fmt: skip

Average = Callable[[Tensor, Tensor, Any], Tensor]  # (average, current, count) -> new average
MultiAverage = Callable[[list[Tensor], list[Tensor], Any], None]  # the same on lists, in place


def _equal(average: Tensor, current: Tensor, count: Any) -> Tensor:
    count = asarray(count, wide_dtype(average.dtype), device=average.device)
    return average + (current - average) / (count + 1)


def _exponential(decay: float, average: Tensor, current: Tensor, count: Any) -> Tensor:
    return average + (1 - decay) * (current - average)


def _each(function: Average, averages: list[Tensor], currents: list[Tensor], count: Any) -> None:
    for average, current in zip(averages, currents, strict=True):
        is_flag = average.dtype.kind == "b"  # a mask has no average
        average.data[...] = current if is_flag else function(average, current, count)


def get_swa_avg_fn() -> Average:
    """An `avg_fn` that weighs all updates equally."""
    return _equal


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    """An `avg_fn` that gives decay * average + (1 - decay) * current."""
    require(0 <= decay <= 1, "decay", "from 0 to 1", decay)
    return partial(_exponential, float(decay))


def get_swa_multi_avg_fn() -> MultiAverage:
    """`get_swa_avg_fn`, as a `multi_avg_fn`."""
    return partial(_each, _equal)


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    """`get_ema_avg_fn`, as a `multi_avg_fn`."""
    return partial(_each, get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of a model, whose parameters are averages. By default, all updates weigh the same."""

    def __init__(
        self, model: Module, device: DeviceLike = None, avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None, use_buffers: bool = False,
    ) -> None:  # fmt: skip
        require(None in (avg_fn, multi_avg_fn), "Beside avg_fn, multi_avg_fn", "None", multi_avg_fn)
        self.module = copy.deepcopy(model) if device is None else copy.deepcopy(model).to(device)
        for x in [*self.module.parameters(), *(self.module.buffers() if use_buffers else ())]:
            if is_half(x.dtype):  # in 16 bits, an update of a thousandth would round away
                x.data = x.detach().astype(float32)
        device = next((p.device for p in self.module.parameters()), device)
        self.register_buffer("n_averaged", tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def update_parameters(self, model: Module) -> None:
        """Add the model's weights to the average. Buffers are copied, unless `use_buffers`."""
        ours, theirs = ([*m.parameters(), *m.buffers()] for m in (self.module, model))
        if [x.shape for x in ours] != [x.shape for x in theirs]:
            raise ValueError("The model's parameters and buffers differ from the averaged model's.")
        averaged = len(ours) if self.use_buffers else len([*model.parameters()])
        update = self.multi_avg_fn or partial(_each, self.avg_fn or _equal)
        # A compiled step cannot branch on the count, so it does both and lets `where` choose.
        is_first, is_compiled = self.n_averaged == 0, capturing.get() is not None
        with no_grad():
            theirs = [x.to(own.device) for own, x in zip(ours, theirs, strict=True)]
            if is_compiled or not is_first:
                update(ours[:averaged], theirs[:averaged], self.n_averaged)
            for number, (own, current) in enumerate(zip(ours, theirs, strict=True)):
                if number >= averaged:
                    own[...] = current
                elif is_compiled or is_first:
                    own[...] = where(is_first, current, own)
        self.n_averaged += 1


def update_bn(loader: Iterable[Any], model: Module, device: DeviceLike = None) -> None:
    """Recompute the running statistics of batch norm, as the mean over the loader's batches."""
    norms = [(m, m.momentum) for m in model.modules() if isinstance(m, _BatchNorm)]
    kept = [(x, x.copy()) for norm, _ in norms for x in norm.buffers()]
    was_training, batch = model.training, None
    for norm, _ in norms:
        norm.reset_running_stats()
        norm.momentum = None
    try:
        model.train()
        for batch in loader if norms else ():
            x = batch[0] if isinstance(batch, list | tuple) else batch
            with no_grad():
                model(x if device is None else asarray(x, device=device))
        if norms and batch is None:
            raise ValueError("The loader gave no batches. It may be an iterator that is used up.")
    except BaseException:
        for buffer, before in kept:
            buffer[...] = before
        raise
    finally:
        model.train(was_training)
        for norm, momentum in norms:
            norm.momentum = momentum


class SWALR(LRScheduler):
    """Move the rate to `swa_lr` in `anneal_epochs` steps, by a cosine or a line, and keep it."""

    def __init__(
        self, optimizer: Optimizer, swa_lr: float | list[float], anneal_epochs: int = 10,
        anneal_strategy: str = "cos", last_epoch: int = -1,
    ) -> None:  # fmt: skip
        known = "cos", "linear"
        require(anneal_strategy in known, "anneal_strategy", f"in {known}", anneal_strategy)
        require(anneal_epochs >= 0, "anneal_epochs", "at least 0", anneal_epochs)
        for i, rate in enumerate(per_group("swa_lr", swa_lr, optimizer)):
            optimizer.param_groups[i]["swa_lr"] = rate
        self._anneal_strategy, self.anneal_epochs = anneal_strategy, anneal_epochs
        super().__init__(optimizer, last_epoch)

    def _gap(self, step: int) -> float:
        """The share of the distance to `swa_lr` that is left after this many steps."""
        t = min(max(step / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return (1 + math.cos(math.pi * t)) / 2 if self._anneal_strategy == "cos" else 1 - t

    def get_lr(self) -> list[float]:
        before, now = self._gap(self._step_count - 2), self._gap(self._step_count - 1)
        ratio, groups = now / before if before else 0, self.optimizer.param_groups
        return [group["swa_lr"] + ratio * (group["lr"] - group["swa_lr"]) for group in groups]
