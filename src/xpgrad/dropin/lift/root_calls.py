"""SciPy's compiled root finders. They run on plain numbers, and the root then gets its derivative
from the implicit function theorem."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.autodiff.reverse import TAPE
from xpgrad.core.boxes import Box
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.dropin.lift.entry import lifted
from xpgrad.dropin.lift.inlining import lifted_line
from xpgrad.dropin.numpy.operands import map_tensors
from xpgrad.dropin.shadows import find_tensors
from xpgrad.dropin.unwrapping import as_number, concrete_value, is_traced
from xpgrad.tensors.tensor import Tensor, as_tensor
from xpgrad.transforms.jacobians import jacobian

SCALAR_FINDERS = ("bisect", "brenth", "brentq", "ridder")
FINDERS = (*SCALAR_FINDERS, "fsolve", "root")

ORDERS_ON_THE_TAPE = 7  # it cannot tell how often backward() will be differentiated again
LARGEST_MISS = 1e-4  # the Newton step that may remain, relative to 1 + |root|


def is_root_finder(function: Any) -> bool:
    name = function.__qualname__
    return name in FINDERS and function.__module__.startswith("scipy.optimize.")


def find_root(finder: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(finder).bind(*args, **kwargs)
    given, traced = call.arguments, list[Tensor]()
    name = next(iter(given))
    function, extra = lifted(given[name]), given.pop("args", ())
    extra = extra if isinstance(extra, tuple) else (extra,)

    def on_numbers(callback: Callable[..., Any]) -> Callable[..., Any]:
        def run(x: Any) -> Any:
            result, tensors = find_tensors(callback(x, *extra))
            traced[:] = [*filter(is_traced, tensors)] or traced
            return map_tensors(concrete_value, result)

        return run

    for key, item in given.items():  # neither the bracket nor the first guess moves the root
        is_called = key in (name, "fprime", "jac") and callable(item)
        given[key] = (
            on_numbers(lifted(item))
            if is_called
            else map_tensors(concrete_value, find_tensors(item)[0])
        )
    found = finder(*call.args, **call.kwargs)
    if not traced:
        return found
    is_scalar, has_jacobian = finder.__name__ in SCALAR_FINDERS, given.get("jac") is True
    root = found.x if finder.__name__ == "root" else found[0] if type(found) is tuple else found

    def residuals(x: Tensor) -> Tensor:
        result = function(as_number(x) if is_scalar else x.reshape(np.shape(root)), *extra)
        return as_tensor(result[0] if has_jacobian else result).reshape(-1)

    moving = _moving(residuals, as_tensor(np.ravel(root)))
    moving = as_number(moving) if is_scalar else moving.reshape(np.shape(root))
    if finder.__name__ == "root":
        found = copy.copy(found)
        found.x = moving
        return found
    if type(found) is not tuple:
        return moving
    if is_scalar:
        found[1].root = moving
    return (moving, *found[1:])


def _moving(residuals: Callable[[Tensor], Tensor], root: Tensor) -> Tensor:
    """The same root, with derivatives. A Newton step doubles the orders that are right."""
    first = residuals(root)
    miss, orders, value = first.detach(), 0, first._share()
    while isinstance(value, Box):
        orders, value = orders + (ORDERS_ON_THE_TAPE if value.trace is TAPE else 1), value.value
    for step in range(orders.bit_length()):
        slopes = as_tensor(jacobian(residuals)(root))
        if not step:
            _check_root(*map(concrete_value, (root, miss, slopes)))
        # The miss is taken off, so that the step is zero and only its derivatives are not.
        root = root - np.linalg.solve(slopes, (residuals(root) if step else first) - miss)
    return root


def _check_root(root: np.ndarray, miss: np.ndarray, slopes: np.ndarray) -> None:
    is_square = slopes.shape[0] == slopes.shape[1] and np.isfinite(slopes).all()
    is_simple = is_square and np.linalg.slogdet(slopes).sign
    if is_simple and (abs(np.linalg.solve(slopes, miss)) <= LARGEST_MISS * (1 + abs(root))).all():
        return
    message = (
        f"At {lifted_line()}: the solver's answer has no derivative, as it is not a simple root. "
        "The search may have failed, or stopped early, or found a jump or a flat point."
    )
    raise sticky(GradientError(message))
