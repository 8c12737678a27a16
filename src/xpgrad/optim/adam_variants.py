"""RAdam, NAdam and Adamax. Their `options` are the keywords of `Adam`, such as `maximize`."""

import math
from typing import Any

from xpgrad.core.boxes import Shape
from xpgrad.ops.optimizer_steps import adamax_update
from xpgrad.optim.adam import Adam
from xpgrad.optim.composed import Composed
from xpgrad.optim.optimizer import Optimizer, State
from xpgrad.optim.settings import Group, Params, check_not_negative, reject_options
from xpgrad.tensors.functions.elementwise import sqrt
from xpgrad.tensors.tensor import Tensor


class _AdamSettings(Optimizer):
    _tunable: tuple[str, ...] = Adam._tunable
    _later_settings = Adam._later_settings
    _check = Adam._check

    def __init__(
        self, params: Params, defaults: Group, *, foreach: bool | None = None,
        maximize: bool = False, capturable: bool = False, differentiable: bool = False,
    ) -> None:  # fmt: skip
        reject_options(capturable=capturable, differentiable=differentiable)
        super().__init__(params, defaults | {"maximize": maximize})

    def _decays(self, group: Group) -> tuple[float, float]:
        """The share of the parameter that joins its gradient, and the factor that shrinks it."""
        lr, decay = float(group["lr"]), float(group["weight_decay"])
        return (0.0, 1 - lr * decay) if group.get("decoupled_weight_decay") else (decay, 1.0)


class RAdam(_AdamSettings):
    """Adam, with shorter steps while the estimate of v is noisy. The first few ignore v."""

    _op, _moments, _call = Adam._op, Adam._moments, Adam._call

    def __init__(
        self, params: Params, lr: float = 1e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, decoupled_weight_decay: bool = False,
        **options: Any,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults["decoupled_weight_decay"] = decoupled_weight_decay
        super().__init__(params, defaults, **options)

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        beta1, beta2 = map(float, group["betas"])
        size, correction = float(group["lr"]) / (1 - beta1**step), 1 - beta2**step
        limit = 2 / (1 - beta2) - 1
        rho = limit - 2 * step * beta2**step / correction  # about how many gradients v averages
        if rho <= 5:  # Adam's kernel then divides by sqrt(v) / inf + 1, which is 1
            return size, math.inf, beta1, beta2, 1.0, *self._decays(group)
        size *= math.sqrt(correction * (rho - 4) * (rho - 2) / rho)
        size *= math.sqrt(limit / ((limit - 4) * (limit - 2)))
        return size, 1.0, beta1, beta2, float(group["eps"]), *self._decays(group)


class NAdam(_AdamSettings, Composed):
    """Adam with Nesterov momentum: the step mixes the gradient with its running mean."""

    def __init__(
        self, params: Params, lr: float = 2e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults["momentum_decay"] = momentum_decay
        defaults["decoupled_weight_decay"] = decoupled_weight_decay
        check_not_negative(defaults, "momentum_decay")
        super().__init__(params, defaults, **options)

    def _shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"mu_product": (), "exp_avg": shape, "exp_avg_sq": shape}

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        lr, eps, beta1, beta2 = map(float, (group["lr"], group["eps"], *group["betas"]))
        mus = [beta1 * (1 - 0.96 ** (t * group["momentum_decay"]) / 2) for t in (step, step + 1)]
        return lr, eps, 1 - beta1, 1 - beta2, 1 - beta2**step, *mus, *self._decays(group)

    def _formula(self, p: Tensor, g: Tensor, state: State, group: Group, *numbers: Any) -> Tensor:
        lr, eps, rate1, rate2, correction, mu, next_mu, decay, shrink = numbers
        mean, square, product = state["exp_avg"], state["exp_avg_sq"], state["mu_product"]
        g = g + decay * p
        mean += rate1 * (g - mean)
        square += rate2 * (g * g - square)
        product *= mu
        step = lr * (1 - mu) / (1 - product) * g + lr * next_mu / (1 - product * next_mu) * mean
        return shrink * p - step / (sqrt(square / correction) + eps)


class Adamax(_AdamSettings):
    """p -= lr * m / u, with the gradient's running mean m and a decaying maximum u of its size."""

    _op = adamax_update
    _moments = ("exp_avg", "exp_inf")

    def __init__(
        self, params: Params, lr: float = 2e-3, betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8, weight_decay: float = 0, foreach: bool | None = None, **options: Any,
    ) -> None:  # fmt: skip
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults, **options)

    def _numbers(self, group: Group, step: int) -> tuple[float, ...]:
        lr, eps, beta1, beta2 = map(float, (group["lr"], group["eps"], *group["betas"]))
        return lr / (1 - beta1**step), beta1, beta2, eps, float(group["weight_decay"])
