"""SciPy's minimizers and least squares, each stated as an objective with constraints."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.dropin.scipy.registry import Function
from xpgrad.dropin.scipy.solvers.calls import (
    SolverCall,
    numbers_of,
    rule,
    tensor_of,
    undefined,
    with_fields,
    with_items,
)
from xpgrad.dropin.scipy.solvers.kkt import Constraint, implicit_minimum
from xpgrad.dropin.scipy.solvers.linear_maps import times
from xpgrad.dropin.shadows import find_tensors
from xpgrad.tensors import registry
from xpgrad.tensors.functions import linalg
from xpgrad.tensors.tensor import Tensor
from xpgrad.transforms.custom_root import perturbation
from xpgrad.transforms.jacobians import jacobian

Rule = Callable[[SolverCall, Any], Any]  # from the call and SciPy's answer to the traced answer


def _minimizer(*names: str) -> Callable[[Rule], Rule]:
    """Register a rule that is needed only if the solver has met a traced value."""

    def register(differentiate: Rule) -> Rule:
        @rule("optimize", *names or [differentiate.__name__])
        def run(call: SolverCall) -> Any:
            found = call.solve()
            return found if call.source is None else differentiate(call, found)

        return differentiate

    return register


def _bounds(bounds: Any, are_pairs: bool = True) -> list[Constraint]:
    """From a `Bounds`, a (low, high) pair for each variable, or else (all lows, all highs)."""
    if bounds is None or (not hasattr(bounds, "lb") and not len(bounds)):
        return []
    if hasattr(bounds, "lb"):
        bounds = bounds.lb, bounds.ub
    elif are_pairs:
        bounds = (
            [-np.inf if low is None else low for low, _ in bounds],
            [np.inf if high is None else high for _, high in bounds],
        )
    return [Constraint(lambda x: x, *bounds)]


def _constraint(call: SolverCall, given: Any) -> Constraint:
    if isinstance(given, dict):
        function = call.callback(given["fun"], tuple(given.get("args", ())))
        return Constraint(function, 0.0, 0.0 if given["type"].lower() == "eq" else np.inf)
    if hasattr(given, "A"):
        return Constraint(lambda x: times(given.A, x), given.lb, given.ub)
    return Constraint(registry.lifted(getattr(given, "fun", lambda x: x)), given.lb, given.ub)


def _value_at(function: Function, x: Tensor, found: Any) -> Tensor:
    """SciPy's own value of the function, with the derivatives that it has at the traced x."""
    return found + perturbation(tensor_of(function(x.copy()))).reshape(np.shape(found))


@_minimizer(
    "minimize", "minimize_scalar", "basinhopping", "differential_evolution", "direct",
    "dual_annealing", "shgo",
)  # fmt: skip
def _minimize(call: SolverCall, found: Any) -> Any:
    if np.any(call.get("integrality")):
        raise call.no_derivative_error("some of its variables are integers")
    options = call.get("minimizer_kwargs", {})
    jac, bounds, given = (call.get(k, options.get(k)) for k in ("jac", "bounds", "constraints"))
    f = call.callback(args=options.get("args") if call.name == "basinhopping" else None)
    objective = (lambda x: f(x)[0]) if jac is True else f
    given = given if isinstance(given, list | tuple) else [] if given is None else [given]
    constraints = _bounds(bounds, are_pairs=call.name != "minimize_scalar")
    constraints += [_constraint(call, item) for item in given]
    x = implicit_minimum(objective, found.x, constraints, found.get("success", True))
    return with_fields(found, x, x=x, fun=_value_at(objective, x, found.fun))


@_minimizer(
    "brent", "brute", "fmin", "fmin_bfgs", "fmin_cg", "fmin_l_bfgs_b", "fmin_ncg",
    "fmin_powell", "fmin_tnc", "fminbound", "golden",
)  # fmt: skip
def _older_minimizer(call: SolverCall, found: Any) -> Any:
    f = call.callback()
    returns_gradient = call.get("fprime") is None and not call.get("approx_grad", True)
    objective = (lambda x: f(x)[0]) if returns_gradient else f
    bounds = [(call["x1"], call["x2"])] if call.name == "fminbound" else call.get("bounds")
    x = implicit_minimum(objective, found[0] if type(found) is tuple else found, _bounds(bounds))
    if call.get("full_output") or call.name == "fmin_l_bfgs_b":
        return with_items(found, x, _value_at(objective, x, found[1]))
    return with_items(found, x)


@_minimizer()
def linprog(call: SolverCall, found: Any) -> Any:
    if np.any(call.get("integrality")) or not found.success:
        raise call.no_derivative_error(
            "it found no solution, or some of its variables are integers"
        )
    bounds = call.get("bounds", (0, None))
    constraints = _bounds(bounds if np.ndim(bounds[0]) else [bounds])
    if call["A_ub"] is not None:
        constraints.append(Constraint(lambda x: times(call["A_ub"], x), -np.inf, call["b_ub"]))
    if call["A_eq"] is not None:
        constraints.append(Constraint(lambda x: times(call["A_eq"], x), call["b_eq"], call["b_eq"]))
    cost = tensor_of(call["c"]).reshape(-1).dot
    x = implicit_minimum(cost, found.x, constraints)
    found = with_fields(found, x, x=x, fun=_value_at(cost, x, found.fun))
    found.update(
        {key: with_fields(item, x) for key, item in found.items() if hasattr(item, "keys")}
    )
    return found


# Least squares

_LOSSES: dict[str, Callable[[Any], Any]] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(np.maximum(z, 1)) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


def _cost(call: SolverCall, residuals: Function) -> Function:
    """Half the sum of the squared residuals, after the call's robust loss if it has one."""
    given, scale = call.get("loss", "linear"), tensor_of(call.get("f_scale", 1.0))
    loss = (lambda z: registry.lifted(given)(z)[0]) if callable(given) else _LOSSES[given]
    return lambda x: loss((tensor_of(residuals(x)).reshape(-1) / scale) ** 2).sum() * scale**2 / 2


def _jacobian(call: SolverCall, residuals: Function, x: Tensor) -> Tensor:
    matrix = tensor_of(jacobian(lambda x: tensor_of(residuals(x)).reshape(-1), mode="forward")(x))
    if call.get("loss", "linear") == "linear":
        return matrix
    return undefined(matrix, x, "With a robust loss, a fit's covariance has no derivative.")


def _linear_residuals(call: SolverCall) -> Function:
    return lambda x: times(call["A"], x) - tensor_of(call["b"]).reshape(-1)


@_minimizer("least_squares", "lsq_linear")
def _least_squares(call: SolverCall, found: Any) -> Any:
    if call.name == "lsq_linear":
        residuals = _linear_residuals(call)
    else:
        residuals = lambda x: call.callback()(x, **call.get("kwargs", {}))  # noqa: E731
    cost = _cost(call, residuals)
    x = implicit_minimum(cost, found.x, _bounds(call["bounds"], are_pairs=False), found.success)
    fields = {"cost": _value_at(cost, x, found.cost), "fun": _value_at(residuals, x, found.fun)}
    if isinstance(found.get("jac"), np.ndarray):
        fields["jac"] = found.jac + perturbation(_jacobian(call, residuals, x))
    return with_fields(found, x, x=x, **fields)


@_minimizer()
def leastsq(call: SolverCall, found: Any) -> Any:
    cost = _cost(call, call.callback())
    return with_items(found, implicit_minimum(cost, found[0], [], found[-1] in (1, 2, 3, 4)))


@_minimizer()
def nnls(call: SolverCall, found: Any) -> Any:
    residuals = _linear_residuals(call)
    x = implicit_minimum(_cost(call, residuals), found[0], _bounds([(0.0, None)]))
    return x, _value_at(lambda x: np.linalg.norm(residuals(x)), x, found[1])


@_minimizer()
def curve_fit(call: SolverCall, found: Any) -> Any:
    model, xdata = call.callback(), call["xdata"]
    if isinstance(xdata, list | tuple | np.ndarray):  # as in SciPy, all else goes to f as it is
        xdata = tensor_of(xdata) if find_tensors(xdata)[1] else np.asarray(xdata, float)
    ydata, sigma = tensor_of(call["ydata"]), tensor_of(call.get("sigma", 1.0))
    if call["nan_policy"] == "omit":
        is_missing = np.isnan(numbers_of(xdata)).reshape(-1, len(ydata)).any(0)
        kept = ~(is_missing | np.isnan(numbers_of(ydata)))
        xdata, ydata = xdata[..., kept], ydata[kept]
        sigma = sigma[np.ix_(*[kept] * sigma.ndim)] if sigma.size > 1 else sigma
    factor = linalg.cholesky(sigma) if sigma.ndim == 2 else None

    def residuals(x: Tensor) -> Tensor:
        errors = tensor_of(model(xdata, *x)) - ydata
        return errors / sigma if factor is None else linalg.solve(factor, errors)

    cost = _cost(call, residuals)
    x = implicit_minimum(cost, found[0], _bounds(call["bounds"], are_pairs=False))
    if not np.isfinite(found[1]).all():
        return with_items(found, x)
    sensitivity = _jacobian(call, residuals, x)
    variance = 1 if call["absolute_sigma"] else 2 * cost(x) / (ydata.size - x.size)
    covariance = linalg.inv(sensitivity.T @ sensitivity) * variance
    return with_items(found, x, found[1] + perturbation(covariance))
