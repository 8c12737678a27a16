"""Adafactor and Muon, which treat a weight as a matrix, and not element by element."""

import math
from typing import Any

from xpgrad.core.boxes import Shape
from xpgrad.optim.composed import Composed
from xpgrad.optim.lr_scheduler.base import require
from xpgrad.optim.optimizer import State
from xpgrad.optim.settings import Group, Params, check_not_negative
from xpgrad.tensors.functions.elementwise import maximum, sqrt
from xpgrad.tensors.functions.inspection import finfo
from xpgrad.tensors.tensor import Tensor


class Adafactor(Composed):
    """Like RMSprop, but for a matrix it stores only the row means and the column means of g^2.

    A step's root mean square is at most `lr` * `d` times the parameter's.
    """

    _mixes_rows = True
    _tunable = ("lr", "beta2_decay", "d", "weight_decay")

    def __init__(
        self, params: Params, lr: float = 1e-2, beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3), d: float = 1.0, weight_decay: float = 0.0,
        *, foreach: bool | None = None, maximize: bool = False,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d}
        super().__init__(params, defaults | {"weight_decay": weight_decay, "maximize": maximize})

    def _check(self, group: Group) -> None:
        check_not_negative(group, "lr", "weight_decay")
        require(group["beta2_decay"] <= 0, "beta2_decay", "at most 0", group["beta2_decay"])
        require(group["d"] >= 1, "d", "at least 1", group["d"])
        is_pair = isinstance(eps := group["eps"], list | tuple) and len(eps) == 2
        require(is_pair and min(eps[0] or 0, eps[1]) >= 0, "eps", "two numbers from 0 up", eps)

    def _shapes(self, shape: Shape) -> dict[str, Shape]:
        if len(shape) < 2:
            return {"variance": shape}
        return {"row_var": (*shape[:-1], 1), "col_var": (*shape[:-2], 1, shape[-1])}

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        lr, beta2_decay, d, weight_decay = super()._numbers(group, step)
        return min(lr, step**-0.5), step**beta2_decay, d, 1 - lr * weight_decay

    def _formula(self, p: Tensor, g: Tensor, state: State, group: Group, *numbers: Any) -> Tensor:
        size, rate, d, shrink = numbers
        eps1, eps2 = group["eps"]
        eps1, square = float(finfo(p.dtype).eps if eps1 is None else eps1), g * g
        if p.ndim < 2:
            variance = state["variance"]
            variance += rate * (square - variance)
        else:
            rows, columns = state["row_var"], state["col_var"]
            rows += rate * (square.mean(-1, keepdims=True) - rows)
            columns += rate * (square.mean(-2, keepdims=True) - columns)
            variance = rows / maximum(rows.mean(-2, keepdims=True), eps1) * columns
        step = g / sqrt(maximum(variance, eps1 * eps1))
        size = size * maximum(sqrt((p * p).mean()), float(eps2))
        return shrink * p - size / maximum(sqrt((step * step).mean()) / d, 1) * step


class Muon(Composed):
    """Momentum whose singular values are all moved close to 1. It takes matrices only."""

    _mixes_rows = True
    _tunable = ("lr", "momentum", "eps", "weight_decay")
    _counts_steps = False

    def __init__(
        self, params: Params, lr: float = 1e-3, weight_decay: float = 0.1, momentum: float = 0.95,
        nesterov: bool = True, ns_coefficients: tuple[float, ...] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7, ns_steps: int = 5, adjust_lr_fn: str | None = None,
    ) -> None:  # fmt: skip
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        defaults |= {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "eps": eps}
        super().__init__(params, defaults | {"ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn})

    def _check(self, group: Group) -> None:
        check_not_negative(group, "lr", "momentum", "eps", "weight_decay", "ns_steps")
        rule, known = group["adjust_lr_fn"], (None, "original", "match_rms_adamw")
        require(rule in known, "adjust_lr_fn", f"in {known}", rule)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if shapes := [p.shape for p in self.param_groups[-1]["params"] if p.ndim != 2]:
            self.param_groups.pop()
            raise ValueError(f"Muon takes matrices, not shape {shapes[0]}: give that to AdamW.")

    def _shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"momentum_buffer": shape}

    def _formula(self, p: Tensor, g: Tensor, state: State, group: Group, *numbers: Any) -> Tensor:
        lr, momentum, eps, weight_decay = numbers
        velocity, (rows, columns) = state["momentum_buffer"], p.shape
        velocity += (1 - momentum) * (g - velocity)
        x = g + momentum * (velocity - g) if group["nesterov"] else velocity
        x = (x.T if rows > columns else x) / maximum(sqrt((x * x).sum()), eps)
        a, b, c = map(float, group["ns_coefficients"])
        for _ in range(group["ns_steps"]):  # Newton-Schulz: a singular value s -> as + bs^3 + cs^5
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        rms = 0.2 if group["adjust_lr_fn"] == "match_rms_adamw" else columns**-0.5  # of the step
        gain = rms * math.sqrt(max(rows, columns))
        return (1 - lr * weight_decay) * p - lr * gain * (x.T if rows > columns else x)
