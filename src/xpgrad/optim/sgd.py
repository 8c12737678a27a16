"""Stochastic gradient descent."""

from collections.abc import Iterable
from typing import Any

from xpgrad.core.boxes import Value
from xpgrad.ops.updates import sgd_update
from xpgrad.optim.optimizer import Group, Optimizer, check_not_negative, claim_state, refuse_options
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.writes import overwrite


class SGD(Optimizer):
    """v = momentum * v + (1 - dampening) * gradient, then p -= lr * v.

    `foreach` and `fused` choose among PyTorch's implementations, and change nothing here.
    """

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

    def _update(self, parameter: Tensor, value: Value, gradient: Value, group: Group) -> None:
        velocity, intake = None, 1.0
        if group["momentum"]:
            state = self.state[parameter]
            if state.get("momentum_buffer") is not None:
                intake -= float(group["dampening"])  # the first gradient enters whole
            velocity = claim_state(state, "momentum_buffer", value)
        value, velocity = sgd_update(
            value,
            gradient,
            velocity,
            float(group["lr"]),
            float(group["momentum"]),
            intake,
            float(group["weight_decay"]),
            nesterov=bool(group["nesterov"]),
        )
        overwrite(parameter, value)
        if velocity is not None:
            overwrite(state["momentum_buffer"], velocity, private=True)
