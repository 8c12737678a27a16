"""Adam, AdamW and SparseAdam."""

import math
from collections.abc import Mapping
from typing import Any

from xpgrad.core.boxes import Value
from xpgrad.ops.optimizer_steps import adam_update
from xpgrad.ops.sparse import sparse_adam_update
from xpgrad.optim.optimizer import OpArguments, Optimizer, State, state_array
from xpgrad.optim.settings import Group, Params, check_not_negative, reject_options
from xpgrad.tensors.tensor import Tensor


class Adam(Optimizer):
    """p -= lr * m / (sqrt(v) + eps), with running means m of the gradient and v of its square.

    `foreach` and `fused` choose among PyTorch's implementations, and change nothing here.
    """

    _op = adam_update
    _moments = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
    _tunable = ("lr", "betas", "eps", "weight_decay")
    _later_settings = ("maximize", "decoupled_weight_decay")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        reject_options(capturable=capturable, differentiable=differentiable)
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        check_not_negative(group, "lr", "eps", "weight_decay")
        _check_betas(group)

    def _call(self, state: State, value: Value, group: Group) -> OpArguments:
        step = state["step"] = state.get("step", 0) + 1
        return (
            state_array(state, "exp_avg", value),
            state_array(state, "exp_avg_sq", value),
            state_array(state, "max_exp_avg_sq", value) if group.get("amsgrad") else None,
            *self._numbers(group, step),
        ), {}

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        lr, decay = float(group["lr"]), float(group["weight_decay"])
        beta1, beta2 = map(float, group["betas"])
        decoupled = group["decoupled_weight_decay"]
        return (
            lr / (1 - beta1**step),  # bias correction, as both running means start at zero
            math.sqrt(1 - beta2**step),
            beta1,
            beta2,
            float(group["eps"]),
            0.0 if decoupled else decay,
            1 - lr * decay if decoupled else 1.0,
        )


class AdamW(Adam):
    """Adam, with a weight decay that shrinks the parameters directly: p *= 1 - lr * decay."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=True, **options
        )

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for group in self.param_groups:  # keep AdamW's decay even if an Adam saved the state
            group["decoupled_weight_decay"] = True


class SparseAdam(Optimizer):
    """Adam for sparse gradients. Only the rows in a gradient change, in the table and its means."""

    _sparse_op = sparse_adam_update
    _moments = Adam._moments
    _tunable = ("lr", "betas", "eps")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize})

    def _check(self, group: Group) -> None:
        check_not_negative(group, "lr", "eps")
        _check_betas(group)

    def _operands(self, parameter: Tensor, grad: Any, states: Any) -> tuple[Value, Value]:
        if not grad.is_sparse:
            raise TypeError(
                f"SparseAdam got a dense gradient of shape {grad.shape}. Give it only tables that "
                "are read by lookups with sparse=True alone, and give the rest to Adam."
            )
        return super()._operands(parameter, grad, states)

    def _call(self, state: State, value: Value, group: Group) -> OpArguments:
        step = state["step"] = state.get("step", 0) + 1
        means = [state_array(state, name, value) for name in self._moments[:2]]
        return (*means, None, *self._numbers(group, step)), {}

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        """As in PyTorch, both bias corrections go into the step size, so they leave out eps."""
        beta1, beta2 = map(float, group["betas"])
        step_size = float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        return step_size, 1.0, beta1, beta2, float(group["eps"]), 0.0, 1.0


def _check_betas(group: Group) -> None:
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers in [0, 1), not {group['betas']}.")
