"""Schedules that rise and fall. Two of them move the momentum the opposite way."""

import math
from collections.abc import Callable
from typing import Any

from xpgrad.core.capture_api import repeated_on_replay
from xpgrad.optim.lr_scheduler.base import LRScheduler, per_group, require
from xpgrad.optim.optimizer import Optimizer
from xpgrad.optim.settings import Group


def _cosine(done: float) -> float:
    """Half a cosine wave, which rises from 0 to 1 as `done` does."""
    return (1 - math.cos(math.pi * done)) / 2


def _between(start: float, end: float, share: float) -> float:
    return (1 - share) * start + share * end


class CosineAnnealingWarmRestarts(LRScheduler):
    """Fall to `eta_min` along half a cosine of `T_0` epochs, then again in `T_mult` times as many.

    `step(epoch + batch / batches)` moves along the curve within an epoch.
    """

    _takes_fractions = _takes_new_groups = True

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        require(T_0 > 0 and T_0 % 1 == 0, "T_0", "a whole number above zero", T_0)
        require(T_mult > 0 and T_mult % 1 == 0, "T_mult", "a whole number above zero", T_mult)
        self.T_0, self.T_mult, self.eta_min = T_0, T_mult, eta_min
        super().__init__(optimizer, last_epoch)

    @repeated_on_replay
    def step(self, epoch: Any = None) -> None:
        require(epoch is None or 0 <= epoch < math.inf, "epoch", "from 0 up", epoch)
        super().step(epoch)
        self.last_epoch = math.floor(self.last_epoch)

    def get_lr(self) -> list[float]:
        self.T_i = self.T_0  # T_i is the length of the current cycle, and T_cur the epoch within it
        self.T_cur = self.last_epoch % self.T_0 if self.T_mult == 1 else self.last_epoch
        while self.T_cur >= self.T_i:
            self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        share = _cosine(self.T_cur / self.T_i)
        return [_between(base, self.eta_min, share) for base in self.base_lrs]


class _WithMomentum(LRScheduler):
    def _prepare(self, optimizer: Optimizer, cycle_momentum: bool, **settings: Any) -> None:
        """Store these settings in the parameter groups, so that the optimizer saves them."""
        lists = {name: per_group(name, setting, optimizer) for name, setting in settings.items()}
        if cycle_momentum and not {"momentum", "betas"} & optimizer.defaults.keys():
            raise ValueError(
                f"{type(optimizer).__name__} has no momentum to cycle: pass cycle_momentum=False."
            )
        self.cycle_momentum = cycle_momentum
        for name, values in lists.items():
            for group, value in zip(optimizer.param_groups, values, strict=True):
                group[name] = float(value)

    def _lower_momentum(self, group: Group, share: float) -> None:
        if self.cycle_momentum:
            momentum = _between(group["max_momentum"], group["base_momentum"], share)
            if "betas" in group:
                group["betas"] = (momentum, *group["betas"][1:])
            else:
                group["momentum"] = momentum

    def _reapply(self) -> None:
        self.get_lr()  # called for its side effect: it sets the momentum
        super()._reapply()


class OneCycleLR(_WithMomentum):
    """Rise from `max_lr / div_factor` to `max_lr`, then fall to start / `final_div_factor`.

    Step it after each batch. With `three_phase`, the fall first mirrors the rise.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: Any,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.85,
        max_momentum: Any = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            if epochs is None or steps_per_epoch is None:
                raise ValueError("OneCycleLR needs total_steps, or epochs and steps_per_epoch.")
            total_steps = epochs * steps_per_epoch
        require(total_steps > 0, "The number of steps", "above zero", total_steps)
        require(0 <= pct_start <= 1, "pct_start", "from 0 to 1", pct_start)
        known = anneal_strategy in ("cos", "linear")
        require(known, "anneal_strategy", '"cos" or "linear"', anneal_strategy)
        self.total_steps, self.pct_start = total_steps, pct_start
        self.anneal_strategy, self.three_phase = anneal_strategy, three_phase
        first = [peak / div_factor for peak in per_group("max_lr", max_lr, optimizer)]
        self._prepare(
            optimizer,
            cycle_momentum,
            initial_lr=first,
            max_lr=max_lr,
            min_lr=[rate / final_div_factor for rate in first],
            base_momentum=base_momentum,
            max_momentum=max_momentum,
        )
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch > self.total_steps:
            raise ValueError(
                f"OneCycleLR has {self.total_steps} steps, and cannot take step {self.last_epoch}."
            )
        peak = self.pct_start * self.total_steps - 1
        # The corners of the curve: a step, its rate, and how far the momentum is lowered.
        corners = [(0.0, "initial_lr", 0), (peak, "max_lr", 1)]
        corners += [(2 * peak, "initial_lr", 0)] * self.three_phase
        corners += [(self.total_steps - 1, "min_lr", 0)]
        while len(corners) > 2 and self.last_epoch > corners[1][0]:
            del corners[0]
        (start, origin, before), (stop, target, after) = corners[:2]
        done = (self.last_epoch - start) / (stop - start) if stop != start else 1.0
        share = _cosine(done) if self.anneal_strategy == "cos" else done
        for group in self.optimizer.param_groups:
            self._lower_momentum(group, _between(before, after, share))
        return [_between(g[origin], g[target], share) for g in self.optimizer.param_groups]


class CyclicLR(_WithMomentum):
    """Go up to `max_lr` and back to `base_lr` in triangles, which `mode` or `scale_fn` shrinks."""

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: Any,
        max_lr: Any,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.8,
        max_momentum: Any = 0.9,
        last_epoch: int = -1,
    ) -> None:
        modes, scale_modes = ("triangular", "triangular2", "exp_range"), ("cycle", "iterations")
        require(scale_fn or mode in modes, "mode", f"one of {modes}", mode)
        require(scale_mode in scale_modes, "scale_mode", f"one of {scale_modes}", scale_mode)
        self.up = step_size_up
        self.down = step_size_up if step_size_down is None else step_size_down
        require(self.up > 0 <= self.down, "The step sizes", "above zero", (self.up, self.down))
        self.mode, self.gamma, self.scale_fn, self.scale_mode = mode, gamma, scale_fn, scale_mode
        momenta = {"base_momentum": base_momentum, "max_momentum": max_momentum}
        self._prepare(optimizer, cycle_momentum, initial_lr=base_lr, max_lr=max_lr, **momenta)
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        cycle, place = divmod(self.last_epoch, self.up + self.down)
        height = place / self.up if place <= self.up else 1 - (place - self.up) / self.down
        if self.scale_fn is not None:
            height *= self.scale_fn(cycle + 1 if self.scale_mode == "cycle" else self.last_epoch)
        elif self.mode != "triangular":
            height *= 0.5**cycle if self.mode == "triangular2" else self.gamma**self.last_epoch
        for group in self.optimizer.param_groups:
            self._lower_momentum(group, height)
        return [_between(g["initial_lr"], g["max_lr"], height) for g in self.optimizer.param_groups]
