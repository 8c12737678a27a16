"""Stochastic gradient descent."""

from xpgrad.core.boxes import Value
from xpgrad.ops.optimizer_steps import sgd_update
from xpgrad.ops.sparse import sparse_sgd_update
from xpgrad.optim.optimizer import OpArguments, Optimizer, State, state_array
from xpgrad.optim.settings import (
    Group,
    Params,
    check_no_sparse_decay,
    check_not_negative,
    reject_options,
)


class SGD(Optimizer):
    """v = momentum * v + (1 - dampening) * gradient, then p -= lr * v.

    `foreach` and `fused` choose among PyTorch's implementations, and change nothing here.
    """

    _op, _sparse_op = sgd_update, sparse_sgd_update
    _moments = ("momentum_buffer",)
    _tunable = ("lr", "momentum", "dampening", "weight_decay")

    def __init__(
        self,
        params: Params,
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
        reject_options(differentiable=differentiable)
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
        check_no_sparse_decay(group)
        if group["nesterov"] and (not group["momentum"] or group["dampening"]):
            raise ValueError("nesterov=True needs a momentum above 0, and no dampening.")

    def _moves_all_rows(self, group: Group) -> bool:
        return bool(group["momentum"])

    def _call(self, state: State, value: Value, group: Group) -> OpArguments:
        is_first = state.get("momentum_buffer") is None
        velocity = state_array(state, "momentum_buffer", value) if group["momentum"] else None
        numbers = self._numbers(group, 1 if is_first else 0)
        return (velocity, *numbers), {"nesterov": bool(group["nesterov"])}

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        """As in PyTorch, step 1 ignores dampening. SGD keeps no count, so all others are step 0."""
        intake = 1.0 if step == 1 or not group["momentum"] else 1.0 - float(group["dampening"])
        return float(group["lr"]), float(group["momentum"]), intake, float(group["weight_decay"])
