"""RMSprop, Adagrad and Adadelta, which divide each step by a root of past squared gradients.

`foreach` and `fused` choose among PyTorch's implementations, and change nothing here.
"""

from xpgrad.core.boxes import Value
from xpgrad.ops.optimizer_steps import adadelta_update, adagrad_update, rmsprop_update
from xpgrad.ops.sparse import sparse_adagrad_update
from xpgrad.optim.optimizer import OpArguments, Optimizer, State, state_array
from xpgrad.optim.settings import (
    Group,
    Params,
    check_no_sparse_decay,
    check_not_negative,
    reject_options,
)


class RMSprop(Optimizer):
    """p -= lr * g / (sqrt(v) + eps), with a running mean v of g^2, or if `centered` a variance."""

    _op = rmsprop_update
    _moments = ("square_avg", "grad_avg", "momentum_buffer")
    _tunable = ("lr", "alpha", "eps", "weight_decay", "momentum")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        reject_options(capturable=capturable, differentiable=differentiable)
        defaults = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"momentum": momentum, "centered": centered, "maximize": maximize}
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        check_not_negative(group, "lr", "eps", "weight_decay", "momentum")
        _check_fraction(group, "alpha")

    def _call(self, state: State, value: Value, group: Group) -> OpArguments:
        state["step"] = state.get("step", 0) + 1
        return (
            state_array(state, "square_avg", value),
            state_array(state, "grad_avg", value) if group["centered"] else None,
            state_array(state, "momentum_buffer", value) if group["momentum"] else None,
            *self._numbers(group, state["step"]),
        ), {}


class Adagrad(Optimizer):
    """p -= lr * g / (sqrt(s) + eps), with the sum s of all g^2 so far."""

    _op, _sparse_op = adagrad_update, sparse_adagrad_update
    _moments = ("sum",)
    _tunable = ("lr", "lr_decay", "eps", "weight_decay")

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        reject_options(differentiable=differentiable)
        defaults = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"initial_accumulator_value": initial_accumulator_value, "maximize": maximize}
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        check_not_negative(
            group, "lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps"
        )
        check_no_sparse_decay(group)

    def _call(self, state: State, value: Value, group: Group) -> OpArguments:
        state["step"] = state.get("step", 0) + 1
        return (
            state_array(state, "sum", value, group["initial_accumulator_value"]),
            *self._numbers(group, state["step"]),
        ), {}

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        lr = group["lr"] / (1 + (step - 1) * group["lr_decay"])
        return float(lr), float(group["eps"]), float(group["weight_decay"])


class Adadelta(Optimizer):
    """p -= lr * g * sqrt((u + eps) / (v + eps)), with running means u of step^2 and v of g^2."""

    _op = adadelta_update
    _moments = ("square_avg", "acc_delta")
    _tunable = ("lr", "rho", "eps", "weight_decay")

    def __init__(
        self,
        params: Params,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        reject_options(capturable=capturable, differentiable=differentiable)
        defaults = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"maximize": maximize})

    def _check(self, group: Group) -> None:
        check_not_negative(group, "lr", "eps", "weight_decay")
        _check_fraction(group, "rho")


def _check_fraction(group: Group, name: str) -> None:
    check_not_negative(group, name)
    if group[name] > 1:
        raise ValueError(f"{name} must be from 0 to 1, not {group[name]}.")
