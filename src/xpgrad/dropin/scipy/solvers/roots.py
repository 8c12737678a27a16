"""Root finders and `fixed_point`: the answer x satisfies f(x) = 0."""

import copy
from typing import Any

import numpy as np

from xpgrad.dropin.scipy.registry import Function
from xpgrad.dropin.scipy.solvers.calls import SolverCall, rule, tensor_of, with_fields, with_items
from xpgrad.tensors.tensor import Tensor
from xpgrad.transforms.custom_root import TOLERANCE, count_orders, implicit_root

FAILED_TOLERANCE = 1e-6  # solvers often report failure at an answer that rounding cannot improve


def tolerance_for(has_converged: Any) -> float:
    return TOLERANCE if np.all(has_converged) else FAILED_TOLERANCE


def _root(call: SolverCall, f: Function, x: Any, has_converged: Any = True) -> Any:
    """The root with its derivatives, or as it is if f depends on nothing traced."""
    if call.source is None or not (
        call.has_traced_callback or count_orders(tensor_of(f(copy.copy(x))))
    ):
        return x
    return implicit_root(lambda x: tensor_of(f(x)), x, tolerance=tolerance_for(has_converged))


def _without_derivatives(call: SolverCall, *flags: str) -> Function:
    """The user's function. Where a flag is True, it returns its derivatives after its value."""
    f = call.callback()
    has_more = any(call.get(flag) and not callable(call.get(flag)) for flag in flags)
    return (lambda x: f(x)[0]) if has_more else f


@rule("optimize", "bisect", "brenth", "brentq", "ridder", "toms748", "newton")
def _scalar_root(call: SolverCall) -> Any:
    found = call.solve()
    if not isinstance(found, tuple):
        return _root(call, call.callback(), found)
    if hasattr(found, "_replace"):  # `newton` on an array gives (root, converged, ...)
        return found._replace(root=_root(call, call.callback(), found[0], found[1]))
    found[1].root = _root(call, call.callback(), found[0], found[1].converged)
    return found[1].root, found[1]


@rule("optimize")
def root_scalar(call: SolverCall) -> Any:
    found, f = call.solve(), _without_derivatives(call, "fprime", "fprime2")
    found.root = _root(call, f, found.root, found.converged)
    return found


@rule("optimize")
def root(call: SolverCall) -> Any:
    found = call.solve()
    x = _root(call, _without_derivatives(call, "jac"), found.x, found.success)
    return with_fields(found, x, x=x, fun=found.fun) if isinstance(x, Tensor) else found


@rule(
    "optimize", "fsolve", "anderson", "broyden1", "broyden2", "diagbroyden", "excitingmixing",
    "linearmixing", "newton_krylov",
)  # fmt: skip
def _vector_root(call: SolverCall) -> Any:
    found = call.solve()
    answer, has_converged = (found[0], found[2] == 1) if type(found) is tuple else (found, True)
    x = _root(call, call.callback(), answer, has_converged)
    return with_items(found, x) if isinstance(x, Tensor) else found


@rule("optimize")
def fixed_point(call: SolverCall) -> Any:
    found, f = call.solve(), call.callback()
    return _root(call, lambda x: tensor_of(f(x.copy())) - x, found)


@rule("optimize", "bracket_root", "_bracket_root")
def _bracket(call: SolverCall) -> Any:
    """A bracket serves to find a root, and does not move it."""
    found = call.solve(args=call.plain(call["args"]))
    return found if call.source is None else with_fields(found, call.source)


@rule("optimize", "find_root", "_chandrupatla")  # the distributions call the private name
def _elementwise_root(call: SolverCall) -> Any:
    """SciPy cuts `args` down to the unfinished elements, so they are plain."""
    found = call.solve(args=call.plain(call["args"]))
    x = _root(call, call.callback(args=tuple(call["args"])), found.x, found.success)
    return with_fields(found, x, x=x) if isinstance(x, Tensor) else found
