"""Schedules that scale the initial learning rate by a function of the epoch."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from xpgrad.optim.lr_scheduler.base import LRScheduler, per_group, require
from xpgrad.optim.optimizer import Optimizer


class _Scaling(LRScheduler):
    """lr = eta_min + (first lr - eta_min) * factor(epoch).

    A step scales the present rate by the change in the factor. So schedules that step together
    multiply, and a rate that was changed by hand stays changed.
    """

    eta_min = 0.0
    _takes_new_groups = True

    def _factor(self, epoch: float) -> float:
        raise NotImplementedError

    def _ratio(self, epoch: int) -> float | None:
        """factor(epoch) / factor(epoch - 1), or None if that divides by zero."""
        before = self._factor(epoch - 1) if epoch else 1.0
        return self._factor(epoch) / before if before else None

    def _closed_form(self, base: float, epoch: float) -> float:
        return self.eta_min + (base - self.eta_min) * self._factor(epoch)

    def _next(self, rate: float, base: float) -> float:
        epoch, ratio = self.last_epoch, self._ratio(self.last_epoch)
        # On resuming, the optimizer's rate may already be this epoch's.
        if (
            self._is_initial
            and epoch
            and not math.isclose(rate, self._closed_form(base, epoch - 1))
        ):
            return rate
        if ratio is None:
            return rate + self._closed_form(base, epoch) - self.eta_min
        return rate if ratio == 1 else self.eta_min + (rate - self.eta_min) * ratio

    def get_lr(self) -> list[float]:
        return list(map(self._next, self._rates(), self.base_lrs))

    def _get_closed_form_lr(self) -> list[float]:
        return [self._closed_form(base, self.last_epoch) for base in self.base_lrs]


class _Geometric(_Scaling):
    gamma: float

    def _decays(self, epoch: float) -> float:
        raise NotImplementedError

    def _factor(self, epoch: float) -> float:
        return self.gamma ** self._decays(epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma ** (self._decays(epoch) - (self._decays(epoch - 1) if epoch else 0))


class StepLR(_Geometric):
    """Multiply by `gamma` every `step_size` epochs.

    >>> from xpgrad import nn, optim
    >>> schedule = StepLR(optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0), 2, gamma=0.5)
    >>> [schedule.step() or schedule.get_last_lr()[0] for _ in range(4)]
    [1.0, 0.5, 0.5, 0.25]
    """

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        require(step_size > 0, "step_size", "above zero", step_size)
        self.step_size, self.gamma = step_size, gamma
        super().__init__(optimizer, last_epoch)

    def _decays(self, epoch: float) -> float:
        return epoch // self.step_size


class MultiStepLR(_Geometric):
    """Multiply by `gamma` at each of the milestones."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones, self.gamma = _whole_epochs(Counter(milestones)), gamma
        super().__init__(optimizer, last_epoch)

    def _decays(self, epoch: float) -> float:
        return sum(count for milestone, count in self.milestones.items() if milestone <= epoch)

    def _ratio(self, epoch: int) -> float:
        return self.gamma ** self.milestones.get(epoch // 1, 0) if epoch else self._factor(0)

    def _load(self, state: Mapping[str, Any]) -> None:
        super()._load({**state, "milestones": _whole_epochs(state["milestones"])})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, milestones=_whole_epochs(state["milestones"]))


def _whole_epochs(milestones: Mapping[Any, int]) -> Counter[float]:
    """A milestone such as 0.75 * epochs takes effect at the next whole epoch."""
    return Counter(math.ceil(x) if x % 1 > 0 else x for x in Counter(milestones).elements())


class ExponentialLR(_Geometric):
    """Multiply by `gamma` every epoch."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = gamma
        super().__init__(optimizer, last_epoch)

    def _decays(self, epoch: float) -> float:
        return epoch


class ConstantLR(_Scaling):
    """Scale by `factor` for the first `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        require(0 <= factor <= 1, "factor", "from 0 to 1", factor)
        self.factor, self.total_iters = factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return self.factor if epoch < self.total_iters else 1.0


def _progress(epoch: float, total: float) -> float:
    return epoch / total if epoch < total else 1.0


class LinearLR(_Scaling):
    """Scale by a factor that goes from `start_factor` to `end_factor` in `total_iters` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        require(0 <= start_factor <= 1, "start_factor", "from 0 to 1", start_factor)
        require(0 <= end_factor <= 1, "end_factor", "from 0 to 1", end_factor)
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        done = _progress(epoch, self.total_iters)
        return (1 - done) * self.start_factor + done * self.end_factor


class PolynomialLR(_Scaling):
    """Scale by (1 - epoch / total_iters) ** power, down to zero."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        require(total_iters > 0, "total_iters", "above zero", total_iters)
        self.total_iters, self.power = total_iters, power
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return (1 - _progress(epoch, self.total_iters)) ** self.power


class CosineAnnealingLR(_Scaling):
    """Fall to `eta_min` along half a cosine of `T_max` epochs, and then rise along the other."""

    _takes_fractions = True

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        require(T_max > 0, "T_max", "above zero", T_max)
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def _factor(self, epoch: float) -> float:
        return (1 + math.cos(math.pi * epoch / self.T_max)) / 2


class _ByFunction(LRScheduler):
    def __init__(self, optimizer: Optimizer, lr_lambda: Any, last_epoch: int = -1) -> None:
        self.lr_lambdas = per_group("lr_lambda", lr_lambda, optimizer)
        if not all(map(callable, self.lr_lambdas)):
            raise TypeError(f"lr_lambda must be a function of the epoch, not {lr_lambda!r}.")
        super().__init__(optimizer, last_epoch)

    def _scaled(self, rates: list[float]) -> list[float]:
        return [rate * f(self.last_epoch) for rate, f in zip(rates, self.lr_lambdas, strict=True)]


class LambdaLR(_ByFunction):
    """The first rate times `lr_lambda(epoch)`. Each group may have a function of its own."""

    def get_lr(self) -> list[float]:
        return self._scaled(self.base_lrs)


class MultiplicativeLR(_ByFunction):
    """The present rate times `lr_lambda(epoch)`."""

    def get_lr(self) -> list[float]:
        return self._rates() if self._is_initial else self._scaled(self._rates())
