"""`ReduceLROnPlateau`, which lowers the learning rate when a metric stops improving."""

import math
from typing import Any

from xpgrad.core.capture_api import repeated_on_replay
from xpgrad.optim.lr_scheduler.base import LRScheduler, checked, per_group, require
from xpgrad.optim.optimizer import Optimizer


class ReduceLROnPlateau(LRScheduler):
    """Multiply by `factor` once `step(metric)` has seen no progress for over `patience` epochs."""

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: Any = 0,
        eps: float = 1e-8,
    ) -> None:
        require(0 <= factor < 1, "factor", "from 0 to below 1", factor)
        require(mode in ("min", "max"), "mode", '"min" or "max"', mode)
        require(
            threshold_mode in ("rel", "abs"), "threshold_mode", '"rel" or "abs"', threshold_mode
        )
        self.optimizer = checked(optimizer)
        per_group("min_lr", min_lr, optimizer)
        self.mode, self.factor, self.patience, self.min_lr = mode, factor, patience, min_lr
        self.threshold, self.threshold_mode = threshold, threshold_mode
        self.cooldown, self.eps = cooldown, eps
        self.best = math.inf if mode == "min" else -math.inf
        self.last_epoch = self.num_bad_epochs = self.cooldown_counter = 0
        self._last_lr = self._rates()

    @property
    def in_cooldown(self) -> bool:
        return self.cooldown_counter > 0

    def _is_progress(self, metric: float) -> bool:
        gain = self.best - metric if self.mode == "min" else metric - self.best
        is_relative = self.threshold_mode == "rel" and math.isfinite(self.best)
        return gain > self.threshold * (abs(self.best) if is_relative else 1)

    @repeated_on_replay
    def step(self, metrics: Any, epoch: int | None = None) -> None:  # type: ignore[override]
        metric = float(metrics.item() if hasattr(metrics, "item") else metrics)
        floors, rates = per_group("min_lr", self.min_lr, self.optimizer), self._rates()
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        self.num_bad_epochs += 1
        if self._is_progress(metric):
            self.best, self.num_bad_epochs = metric, 0
        if self.in_cooldown:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        elif self.num_bad_epochs > self.patience:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0
            for number, floor in enumerate(floors):
                lower = max(rates[number] * self.factor, floor)
                if rates[number] - lower > self.eps:
                    rates[number] = lower
        self._set_rates(rates)
