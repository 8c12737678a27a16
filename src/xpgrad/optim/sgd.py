"""Stochastic gradient descent."""

from collections.abc import Iterable
from typing import Any

from xpgrad.core.boxes import Value
from xpgrad.ops.updates import sgd_update
from xpgrad.optim.optimizer import (
    Call,
    Group,
    Optimizer,
    State,
    check_not_negative,
    claim_state,
    refuse_options,
)


class SGD(Optimizer):
    """v = momentum * v + (1 - dampening) * gradient, then p -= lr * v.

    `foreach` and `fused` choose among PyTorch's implementations, and change nothing here.
    """

    _op = sgd_update
    _moments = ("momentum_buffer",)

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        refuse_options(differentiable=differentiable)
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        check_not_negative(group, "lr", "momentum", "weight_decay")
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov=True needs a momentum above 0, and no dampening.")

    def _call(self, state: State, value: Value, group: Group) -> Call:
        velocity, intake = None, 1.0
        if group["momentum"]:
            if state.get("momentum_buffer") is not None:
                intake -= float(group["dampening"])  # the first gradient enters whole
            velocity = claim_state(state, "momentum_buffer", value)
        lr, momentum, decay = group["lr"], group["momentum"], group["weight_decay"]
        arguments = velocity, float(lr), float(momentum), intake, float(decay)
        return arguments, {"nesterov": bool(group["nesterov"])}
