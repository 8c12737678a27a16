"""`SequentialLR` and `ChainedScheduler`, which combine other schedulers."""

import bisect
from collections.abc import Iterable
from typing import Any

from xpgrad.core.capture_api import repeated_on_replay
from xpgrad.optim.lr_scheduler.base import LRScheduler, checked, require
from xpgrad.optim.lr_scheduler.plateau import ReduceLROnPlateau
from xpgrad.optim.optimizer import Optimizer


class _Combined(LRScheduler):
    def __init__(self, optimizer: Optimizer | None, schedulers: Iterable[LRScheduler]) -> None:
        name, self._schedulers = type(self).__name__, list(schedulers)
        if not self._schedulers:
            raise ValueError(f"{name} needs at least one scheduler.")
        for part in self._schedulers:
            if not isinstance(part, LRScheduler):
                raise TypeError(f"{name} combines schedulers, not a {type(part).__name__}.")
            if isinstance(part, ReduceLROnPlateau):
                raise ValueError(f"{name} has no metric for a ReduceLROnPlateau: step that apart.")
        self.optimizer = checked(optimizer or self._schedulers[0].optimizer)
        if any(part.optimizer is not self.optimizer for part in self._schedulers):
            raise ValueError(f"The schedulers of a {name} must all have its optimizer.")
        self._replaced_rates = any(part._replaced_rates for part in self._schedulers)

    @repeated_on_replay
    def step(self, epoch: Any = None) -> None:
        if epoch is None:
            self.last_epoch += 1
            self._step_parts()
        elif epoch == vars(self).get("last_epoch", epoch) + 1 and self._rates() == self._last_lr:
            self.step()  # step(epoch) in a loop must not replay the schedule each time
        else:
            self._set_rates(group["initial_lr"] for group in self.optimizer.param_groups)
            self._begin(epoch - 1)
        self._last_lr = self._rates()

    def _begin(self, last_epoch: int = -1) -> None:
        self.last_epoch = 0
        self._begin_parts()
        for _ in range(last_epoch + 1):
            self.step()

    def _begin_parts(self) -> None:
        raise NotImplementedError

    def _step_parts(self) -> None:
        raise NotImplementedError

    def _check_state(self, state: Any) -> None:
        super()._check_state(state)
        saved, present = len(state["_schedulers"]), len(self._schedulers)
        if saved != present:
            raise ValueError(f"The state is for {saved} schedulers, but there are {present}.")
        for part, its_state in zip(self._schedulers, state["_schedulers"], strict=True):
            part._check_state(its_state)


class SequentialLR(_Combined):
    """One schedule after another. At each milestone the next one begins, from `initial_lr`."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Iterable[LRScheduler],
        milestones: Iterable[int],
        last_epoch: int = -1,
    ) -> None:
        super().__init__(optimizer, schedulers)
        self._milestones, count = list(milestones), len(self._schedulers) - 1
        fits = len(self._milestones) == count and self._milestones == sorted(self._milestones)
        require(fits, "milestones", f"{count} epochs in order", self._milestones)
        found = self._rates()
        self.step(last_epoch + 1)
        self._replaced_rates |= self._rates() != found

    def _active(self) -> LRScheduler:
        return self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]

    def _begin_parts(self) -> None:
        self._active()._begin()

    def _step_parts(self) -> None:
        passed = bisect.bisect_right(self._milestones, self.last_epoch)
        if passed and self._milestones[passed - 1] == self.last_epoch:
            self._active().step(0)
        else:
            self._active().step()

    def _reapply(self) -> None:
        self._active()._reapply()


class ChainedScheduler(_Combined):
    """Several schedules at once: a step is a step of each."""

    def __init__(
        self, schedulers: Iterable[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        super().__init__(optimizer, schedulers)
        self.last_epoch, self._last_lr = 0, self._rates()

    def _begin_parts(self) -> None:
        for part in self._schedulers:
            part._begin()

    def _step_parts(self) -> None:
        for part in self._schedulers:
            part.step()
