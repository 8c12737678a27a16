"""The derivatives of a minimum, which is a root of the gradient of the Lagrangian.

Bounds and constraints that are active at the minimum count as equations (the KKT conditions).
The others have no effect on the derivative.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xpgrad.dropin.scipy.registry import Function
from xpgrad.dropin.scipy.solvers.calls import numbers_of, tensor_of
from xpgrad.dropin.scipy.solvers.roots import tolerance_for
from xpgrad.dropin.scipy.solvers.watching import tracking_tangents
from xpgrad.dropin.unwrapping import as_number
from xpgrad.tensors.functions.manipulation import broadcast_to, concat
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor
from xpgrad.transforms.custom_root import NOT_SIMPLE, VectorMap, implicit_vector, no_derivative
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
    objective_scale = abs(gradient).max() * reach + abs(hessian).max() * reach**2 + 1e-300
    for _ in range(2 * len(slack) + 1):
        rows, m = normals[active], len(active)
        system = np.block([[hessian, rows.T], [rows, np.zeros((m, m))]])
        solution = np.linalg.solve(system, -np.r_[gradient, slack[active]])
        multipliers, after = -solution[n:], (slack + normals @ solution[:n]) / size
        push = np.where(is_equation[active], np.inf, multipliers * size[active] / objective_scale)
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


def implicit_minimum(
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
