"""Minimizers and least squares. A minimum is a root of the gradient of the Lagrangian.

Bounds and constraints that are active at the minimum count as equations (the KKT conditions).
The others have no effect on the derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
from xpgrad.dropin.scipy.solvers.linear_maps import times
from xpgrad.dropin.scipy.solvers.roots import tolerance_for
from xpgrad.dropin.scipy.solvers.watching import tracking_tangents
from xpgrad.dropin.shadows import find_tensors
from xpgrad.dropin.unwrapping import as_number
from xpgrad.tensors import registry
from xpgrad.tensors.functions import linalg
from xpgrad.tensors.functions.manipulation import broadcast_to, concat
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor
from xpgrad.transforms.custom_root import (
    NOT_SIMPLE,
    VectorMap,
    implicit_vector,
    no_derivative,
    perturbation,
)
from xpgrad.transforms.grad import grad
from xpgrad.transforms.jacobians import jacobian

NEAR = 1e-3  # interior-point methods stop about this far short of an active bound


class Constraint(NamedTuple):
    """lower <= function(x) <= upper. Equal limits make an equation."""

    function: Function
    lower: Any
    upper: Any


def _slacks(constraints: Sequence[Constraint], x: Tensor) -> tuple[VectorMap, np.ndarray]:
    """The constraints as one function that must be >= 0, and a mask of where it must be 0."""
    parts, is_equation = [], [np.zeros(0, bool)]
    for function, *limits in constraints:
        shape = tensor_of(function(x.copy())).reshape(-1).shape
        lower, upper = (broadcast_to(tensor_of(limit).reshape(-1), shape) for limit in limits)
        low, high = numbers_of(lower), numbers_of(upper)
        above, below = np.isfinite(low), np.isfinite(high) & (low != high)
        parts.append((function, above, lower[above], below, upper[below]))
        is_equation += [(low == high)[above], np.zeros(below.sum(), bool)]

    def slacks(x: Tensor) -> Tensor:
        rows = [x[:0]]
        for function, above, lower, below, upper in parts:
            values = tensor_of(function(x.copy())).reshape(-1)
            rows += [values[above] - lower, upper - values[below]]
        return concat(rows)

    return slacks, np.concatenate(is_equation)


def _independent(normals: np.ndarray, candidates: Sequence[int]) -> list[int]:
    """The candidates, without each one whose normal is a combination of earlier normals."""
    basis, kept = np.zeros((0, normals.shape[1])), []
    for i in candidates:
        rest = normals[i] - basis.T @ (basis @ normals[i])
        if (length := np.linalg.norm(rest)) > 1e-8 * np.linalg.norm(normals[i]):
            basis = np.vstack([basis, rest / length])
            kept.append(i)
    return kept


def _active_set(
    objective: VectorMap, slacks: VectorMap, is_equation: np.ndarray, x: Tensor
) -> tuple[list[int], np.ndarray, np.ndarray]:
    """The active constraints, their multipliers, and the idle ones that touch x all the same.

    Closeness is only a first guess, as solvers stop short of a bound or just beside an idle one.
    A quadratic model of the problem at x decides.
    """
    gradient, slack, n = numbers_of(grad(objective)(x)), numbers_of(slacks(x)), x.size
    normals = numbers_of(jacobian(slacks)(x)) if len(slack) else np.zeros((0, n))
    size = abs(normals) @ (1 + abs(numbers_of(x))) + 1e-300
    distance = np.where(is_equation, -np.inf, slack / size)
    active = _independent(normals, [i for i in np.argsort(distance) if distance[i] < NEAR])
    multipliers = np.linalg.lstsq(normals[active].T, gradient)[0]
    hessian = numbers_of(
        jacobian(grad(lambda x: objective(x) - slacks(x)[active] @ multipliers))(x)
    )
    reach = 1 + abs(numbers_of(x)).max()
    height = (
        abs(gradient).max() * reach + abs(hessian).max() * reach**2 + 1e-300
    )  # of the objective
    for _ in range(2 * len(slack) + 1):
        rows, m = normals[active], len(active)
        system = np.block([[hessian, rows.T], [rows, np.zeros((m, m))]])
        solution = np.linalg.solve(system, -np.r_[gradient, slack[active]])
        multipliers, after = -solution[n:], (slack + normals @ solution[:n]) / size
        push = np.where(is_equation[active], np.inf, multipliers * size[active] / height)
        after[active] = np.inf
        if push.min(initial=1) < 1e-13:
            del active[push.argmin()]
        elif after[~is_equation].min(initial=0) < -1e-12:
            violated = int(np.where(is_equation, 0, after).argmin())
            active = _independent(normals, [violated, *active])
        else:
            free = np.linalg.qr(rows.T, "complete")[0][:, m:]
            np.linalg.cholesky(free.T @ hessian @ free)  # it raises at a saddle point or a maximum
            return active, multipliers, np.flatnonzero(after < 1e-12)
    raise np.linalg.LinAlgError


def _minimum(
    function: Function, found: Any, constraints: Sequence[Constraint], has_converged: Any = True
) -> Tensor:
    """The minimum `found` of the function, with its derivatives."""
    start, n = tensor_of(found).reshape(-1).astype(np.float64), np.size(found)

    def shaped(x: Tensor) -> Tensor:
        return +x.reshape(np.shape(found)) if np.ndim(found) else as_number(x)

    def objective(x: Tensor) -> Tensor:
        return tensor_of(function(shaped(x))).sum()

    slacks, is_equation = _slacks(constraints, start)
    try:
        with no_grad(), np.errstate(all="ignore"):
            active, multipliers, touching = _active_set(objective, slacks, is_equation, start)
    except np.linalg.LinAlgError:
        raise no_derivative(f"the solver did not converge, or {NOT_SIMPLE}") from None

    def conditions(unknowns: Tensor) -> Tensor:
        if not active:
            return grad(objective)(unknowns)
        return grad(lambda z: objective(z[:n]) - slacks(z[:n])[active] @ z[n:])(unknowns)

    unknowns = concat([start, tensor_of(multipliers)])
    if not len(touching):
        return shaped(implicit_vector(conditions, unknowns, tolerance_for(has_converged))[:n])
    with tracking_tangents() as tangents:
        x = implicit_vector(conditions, unknowns, tolerance_for(has_converged))[:n]
        if (abs(tangents.derivatives(slacks(x)[touching])[1:]) > 1e-9).any():
            raise no_derivative("it is at a kink, where a bound or constraint starts to act")
    return shaped(x)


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


@rule(
    "optimize", "minimize", "minimize_scalar", "basinhopping", "differential_evolution", "direct",
    "dual_annealing", "shgo",
)  # fmt: skip
def _minimize(call: SolverCall) -> Any:
    found = call.solve()
    if call.source is None:
        return found
    if np.any(call.get("integrality")):
        raise call.no_derivative_error("some of its variables are integers")
    options = call.get("minimizer_kwargs", {})
    jac, bounds, given = (call.get(k, options.get(k)) for k in ("jac", "bounds", "constraints"))
    f = call.callback(args=options.get("args") if call.name == "basinhopping" else None)
    objective = (lambda x: f(x)[0]) if jac is True else f
    given = given if isinstance(given, list | tuple) else [] if given is None else [given]
    constraints = _bounds(bounds, are_pairs=call.name != "minimize_scalar")
    constraints += [_constraint(call, item) for item in given]
    x = _minimum(objective, found.x, constraints, found.get("success", True))
    return with_fields(found, x, x=x, fun=_value_at(objective, x, found.fun))


@rule(
    "optimize", "brent", "brute", "fmin", "fmin_bfgs", "fmin_cg", "fmin_l_bfgs_b", "fmin_ncg",
    "fmin_powell", "fmin_tnc", "fminbound", "golden",
)  # fmt: skip
def _older_minimizer(call: SolverCall) -> Any:
    found, f = call.solve(), call.callback()
    if call.source is None:
        return found
    returns_gradient = call.get("fprime") is None and not call.get("approx_grad", True)
    objective = (lambda x: f(x)[0]) if returns_gradient else f
    bounds = [(call["x1"], call["x2"])] if call.name == "fminbound" else call.get("bounds")
    x = _minimum(objective, found[0] if type(found) is tuple else found, _bounds(bounds))
    if call.get("full_output") or call.name == "fmin_l_bfgs_b":
        return with_items(found, x, _value_at(objective, x, found[1]))
    return with_items(found, x)


@rule("optimize")
def linprog(call: SolverCall) -> Any:
    found = call.solve()
    if call.source is None:
        return found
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
    x = _minimum(cost, found.x, constraints)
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
    matrix = jacobian(lambda x: tensor_of(residuals(x)).reshape(-1), mode="forward")(x)
    if call.get("loss", "linear") == "linear":
        return matrix
    return undefined(matrix, x, "With a robust loss, a fit's covariance has no derivative.")


def _linear_residuals(call: SolverCall) -> Function:
    return lambda x: times(call["A"], x) - tensor_of(call["b"]).reshape(-1)


@rule("optimize", "least_squares", "lsq_linear")
def _least_squares(call: SolverCall) -> Any:
    found = call.solve()
    if call.source is None:
        return found
    if call.name == "lsq_linear":
        residuals = _linear_residuals(call)
    else:
        residuals = lambda x: call.callback()(x, **call.get("kwargs", {}))  # noqa: E731
    cost = _cost(call, residuals)
    x = _minimum(cost, found.x, _bounds(call["bounds"], are_pairs=False), found.success)
    fields = {"cost": _value_at(cost, x, found.cost), "fun": _value_at(residuals, x, found.fun)}
    if isinstance(found.get("jac"), np.ndarray):
        fields["jac"] = found.jac + perturbation(_jacobian(call, residuals, x))
    return with_fields(found, x, x=x, **fields)


@rule("optimize")
def leastsq(call: SolverCall) -> Any:
    found = call.solve()
    if call.source is None:
        return found
    cost = _cost(call, call.callback())
    return with_items(found, _minimum(cost, found[0], [], found[-1] in (1, 2, 3, 4)))


@rule("optimize")
def nnls(call: SolverCall) -> Any:
    found = call.solve()
    if call.source is None:
        return found
    residuals = _linear_residuals(call)
    x = _minimum(_cost(call, residuals), found[0], _bounds([(0.0, None)]))
    return x, _value_at(lambda x: np.linalg.norm(residuals(x)), x, found[1])


@rule("optimize")
def curve_fit(call: SolverCall) -> Any:
    found, model, xdata = call.solve(), call.callback(), call["xdata"]
    if call.source is None:
        return found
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
    x = _minimum(cost, found[0], _bounds(call["bounds"], are_pairs=False))
    if not np.isfinite(found[1]).all():
        return with_items(found, x)
    slopes = _jacobian(call, residuals, x)
    variance = 1 if call["absolute_sigma"] else 2 * cost(x) / (ydata.size - x.size)
    return with_items(found, x, found[1] + perturbation(linalg.inv(slopes.T @ slopes) * variance))
