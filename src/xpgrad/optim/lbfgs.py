"""Limited-memory BFGS (Nocedal and Wright, Numerical Optimization, 7.2)."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from xpgrad.core.trees import tree_map
from xpgrad.nn.functional.operands import wide_dtype
from xpgrad.nn.module import copy_for
from xpgrad.optim.line_search import Trial, strong_wolfe
from xpgrad.optim.optimizer import Optimizer, State
from xpgrad.optim.settings import Group, Params, check_not_negative
from xpgrad.tensors.functions.creation import zeros_like
from xpgrad.tensors.functions.manipulation import concat
from xpgrad.tensors.tape import enable_grad
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap
from xpgrad.tensors.writes import overwrite

LEAST_CURVATURE = 1e-10  # a step with s . y below this would spoil the Hessian estimate
HALF_SPACING = {"bfloat16": 2.0**-7, "float16": 2.0**-10}  # the relative gap between numbers
HISTORY = ("old_stps", "old_dirs", "ro")  # steps s, changes y of the gradient, and 1 / (s . y)


class LBFGS(Optimizer):
    """A quasi-Newton method for smooth losses. One `step(closure)` makes `max_iter` iterations.

    >>> import xpgrad as xg
    >>> x = xg.tensor([3.0, -1.0], requires_grad=True)
    >>> optimizer = LBFGS([x], line_search_fn="strong_wolfe")
    >>> def closure():
    ...     optimizer.zero_grad()
    ...     loss = ((x - 2) ** 2).sum()
    ...     loss.backward()
    ...     return loss
    >>> optimizer.step(closure).item(), x.tolist()
    (10.0, [2.0, 2.0])
    """

    _mixes_rows = True

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": max_iter * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups:
            raise ValueError("LBFGS sees all parameters as one vector, so it takes one group.")
        super().add_param_group(param_group)

    def _check(self, group: Group) -> None:
        check_not_negative(group, "lr", "max_iter", "max_eval", "history_size")
        if (search := group["line_search_fn"]) not in (None, "strong_wolfe"):
            raise ValueError(f'line_search_fn must be None or "strong_wolfe", not {search!r}.')

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """`closure` clears the gradients, calls backward() on the loss, and returns the loss."""
        if closure is None:
            raise TypeError("LBFGS evaluates the loss many times, so it needs step(closure).")
        group, state = self.param_groups[0], self.state[self._parameters()[0]]
        self._check(group)
        evaluations, tolerance = 0, group["tolerance_change"]

        def evaluate() -> tuple[Any, float, Tensor]:
            nonlocal evaluations
            with enable_grad():
                loss = closure()
            if loss is None:
                raise TypeError("The closure of LBFGS must return the loss.")
            evaluations, state["func_evals"] = evaluations + 1, state.get("func_evals", 0) + 1
            return loss, as_tensor(loss).item(), self._gradient()

        def probe(length: float) -> Trial:
            try:
                self._move_to(origin + length * direction)
                _, loss, gradient = evaluate()
            finally:  # so that an error or Ctrl-C leaves no trial point behind
                self._move_to(origin)
            return Trial(length, loss, (gradient @ direction).item(), gradient)

        first, loss, gradient = evaluate()
        for iteration in range(1, group["max_iter"] + 1):
            if _largest(gradient) <= group["tolerance_grad"]:
                break
            direction, length = _next_step(state, gradient, group)
            state.update(d=direction, t=0.0, prev_flat_grad=gradient, prev_loss=loss)
            slope, origin = (gradient @ direction).item(), _flattened(self._parameters())
            if slope > -tolerance:
                break
            length = max(length, self._least_first_length(origin, direction, state))
            if group["line_search_fn"]:
                length, loss, _, gradient = strong_wolfe(
                    probe,
                    Trial(0.0, loss, slope, gradient),
                    length,
                    budget=group["max_eval"] - evaluations,
                    must_move=iteration == 1,
                    resolution=1e-9 / (_largest(direction) or 1),
                )
            self._move_to(origin + length * direction)
            state["t"] = length
            if not group["line_search_fn"] and iteration < group["max_iter"]:
                _, loss, gradient = evaluate()
            has_converged = abs(loss - state["prev_loss"]) < tolerance
            if has_converged or length * _largest(direction) <= tolerance:
                break
            if evaluations >= group["max_eval"]:
                break
        return first

    def _least_first_length(self, origin: Tensor, direction: Tensor, state: State) -> float:
        """The first step is only a guess, and must be long enough to change 16-bit weights."""
        if state["n_iter"] > 1:
            return 0.0
        spacing = max(HALF_SPACING.get(p.dtype.name, 0.0) for p in self._parameters())
        return spacing and spacing * _largest(origin) / _largest(direction)

    def _gradient(self) -> Tensor:
        return _flattened(
            zeros_like(p) if p.grad is None else wrap(self._operands(p, p.grad, {})[1])
            for p in self._parameters()
        )

    def _move_to(self, vector: Tensor) -> None:
        start = 0
        for parameter in self._parameters():
            piece = vector[start : start + parameter.size].reshape(parameter.shape)
            overwrite(parameter, piece.astype(parameter.dtype, copy=False)._share())
            start += parameter.size

    def _restored(self, name: str, item: Any, parameter: Tensor) -> Any:
        def restored(leaf: Any) -> Any:
            if not hasattr(leaf, "shape"):
                return leaf
            return copy_for(leaf, vector, name, "the optimizer") if leaf.shape else leaf.item()

        vector = _flattened(self._parameters())
        return tree_map(restored, item)


def _flattened(tensors: Iterable[Tensor]) -> Tensor:
    return concat([x.detach().reshape(-1).astype(wide_dtype(x.dtype), copy=False) for x in tensors])


def _largest(vector: Tensor) -> float:
    return abs(vector).max().item() if vector.size else 0.0


def _next_step(state: State, gradient: Tensor, group: Group) -> tuple[Tensor, float]:
    """The direction -H g, by the two-loop recursion, and the first length to try along it."""
    state["n_iter"], lr = state.get("n_iter", 0) + 1, float(group["lr"])
    if state["n_iter"] == 1:
        state.update({name: [] for name in HISTORY}, H_diag=1.0)
        return -gradient, lr / max(1.0, abs(gradient).sum().item())
    s, y = state["t"] * state["d"], gradient - state["prev_flat_grad"]
    if LEAST_CURVATURE < (curvature := (s @ y).item()) < math.inf:
        for name, newest in zip(HISTORY, (s, y, 1 / curvature), strict=True):
            state[name].append(newest)
            del state[name][: max(0, len(state[name]) - group["history_size"])]
        state["H_diag"] = curvature / (y @ y).item()
    history = list(zip(*(state[name] for name in HISTORY), strict=True))
    direction, shares = -gradient, []
    for s, y, rho in reversed(history):
        shares.append(rho * (s @ direction))
        direction = direction - shares[-1] * y
    direction = state["H_diag"] * direction
    for s, y, rho in history:
        direction = direction + (shares.pop() - rho * (y @ direction)) * s
    return direction, lr
