"""Run one of SciPy's solvers on plain numbers, and find the rule that differentiates its answer."""

import copy
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpgrad.autodiff.batching import BatchBox
from xpgrad.core.boxes import Box, Value
from xpgrad.core.dtypes import is_inexact
from xpgrad.core.errors import GradientError
from xpgrad.core.op import Op
from xpgrad.core.sticky_errors import explain_nan, sticky
from xpgrad.dropin.numpy.operands import array_of, concrete
from xpgrad.dropin.scipy.registry import Function, original, substitute_for
from xpgrad.dropin.scipy.solvers.watching import Branch, BranchLog, logging_branches
from xpgrad.dropin.scipy.traced_sparse import as_traced, holds_traced_sparse, is_any_sparse
from xpgrad.dropin.shadows import find_tensors, shadow_or_self
from xpgrad.dropin.unwrapping import ATOMS, concrete_value, has_numbers
from xpgrad.ops.checks import refuse_where
from xpgrad.ops.pointwise import not_equal, where
from xpgrad.tensors import registry
from xpgrad.tensors.tensor import Tensor, apply, wrap
from xpgrad.tensors.to_python import is_followed
from xpgrad.transforms.custom_root import count_orders

Rule = Callable[["SolverCall"], Any]

RULES: dict[str, tuple[str, Rule]] = {}  # by the solver's name: its package, and its rule

# A function of SciPy's that has one of these parameters iterates until it meets a tolerance.
_ITERATION_LIMITS = {
    "max_iter", "max_nfev", "max_nodes", "max_subdivisions", "maxcount", "maxfev", "maxfun",
    "maxiter", "maxlevel", "maxterms",
}  # fmt: skip
_OTHER_ITERATIONS = {"OdeSolver.__init__", "fmin_slsqp", "kmeans", "quadratic_assignment"}
_PASSED_ON = ("args", "kwargs")  # SciPy only hands these to the callbacks
# These solvers pass an `args` that is no tuple on as one argument. The others unpack it.
_WRAP_ARGS = {
    "basinhopping", "bisect", "brenth", "brentq", "fsolve", "leastsq", "minimize",
    "minimize_scalar", "quad", "quad_vec", "ridder", "root", "root_scalar", "toms748",
}  # fmt: skip
_CONSTRAINTS = ("Bounds", "LinearConstraint", "NonlinearConstraint")


def rule(package: str, *names: str) -> Callable[[Rule], Rule]:
    """Register the rule for its namesake, or for these names, in a package of SciPy."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names or [function.__name__], (f"scipy.{package}", function)))
        return function

    return register


def solver_for(function: Function) -> Function | None:
    """What lifted code calls in place of a Python function of SciPy's, if that is a solver."""
    if hasattr(function, "__wrapped__"):  # lift follows the decorator, which may rename arguments
        return None
    package, found = RULES.get(function.__qualname__, ("", None))
    if found is not None and str(function.__module__).startswith(package):
        return lambda *args, **kwargs: found(SolverCall(function, args, kwargs, has_rule=True))
    code = function.__code__
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    if _ITERATION_LIMITS.isdisjoint(parameters) and function.__qualname__ not in _OTHER_ITERATIONS:
        return None
    if substitute_for(function) is not None:
        return None
    return lambda *args, **kwargs: SolverCall(function, args, kwargs, has_rule=False).solve()


class SolverCall:
    """One call of a solver. `call[name]` is an argument as the user gave it, or its default."""

    def __init__(self, solver: Function, args: Any, kwargs: dict[str, Any], has_rule: bool) -> None:
        self.solver, self.name, self.has_rule = solver, solver.__qualname__, has_rule
        self.bound = inspect.signature(solver).bind(*args, **kwargs)
        extra = shadow_or_self(self.bound.arguments.get("args"))
        if has_rule and self.name not in _WRAP_ARGS and np.iterable(extra):
            self.bound.arguments["args"] = tuple(extra)
        self.source: Tensor | None = None  # a traced value that SciPy was to get, if there is one
        self.has_traced_callback = False  # whether a callback returned or compared a traced value

    def __getitem__(self, key: str | int) -> Any:
        return self.get(list(self.bound.signature.parameters)[key] if type(key) is int else key)

    def get(self, name: Any, default: Any = None) -> Any:
        """The argument, also from `**options`. This solver need not have such a parameter."""
        given, parameters = self.bound.arguments, self.bound.signature.parameters
        if name in parameters and parameters[name].kind is not inspect.Parameter.VAR_KEYWORD:
            item = given.get(name, parameters[name].default)
        else:
            item = self.bound.kwargs.get(name)
        return default if item is None else find_tensors(item)[0]

    def callback(self, function: Function | None = None, args: Any = None) -> Function:
        """The first argument, or `function`, lifted and with the call's `args` filled in."""
        lifted = registry.lifted(self[0] if function is None else function)
        args = self.bound.arguments.get("args", ()) if args is None else args
        args = args if isinstance(args, tuple) else () if args is None else (args,)
        return lambda *first, **kwargs: lifted(*first, *args, **kwargs)

    def solve(self, ready: str = "", /, **changes: Any) -> Any:
        """SciPy's own answer, from the plain numbers of every argument and callback result.

        The argument whose name is `ready` is plain already.
        """
        arguments = self.bound.arguments | changes
        for name, item in arguments.items():
            is_options = self.bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            if name != ready and (is_options or name not in _PASSED_ON or not self.has_rule):
                arguments[name] = self.plain(item)
        bound = inspect.BoundArguments(self.bound.signature, arguments)
        return self.solver(*bound.args, **bound.kwargs)

    def plain(self, item: Any) -> Any:
        """The argument with plain numbers in place of tensors. Sets `source` on finding one."""
        if type(item) in ATOMS or isinstance(item, type):
            return item
        if isinstance(item := shadow_or_self(_unlabelled(item)), Tensor):
            return self._numbers(item)
        if type(item) in (tuple, list):
            return type(item)(map(self.plain, item))
        if type(item) is dict:
            return {k: x if k in _PASSED_ON else self.plain(x) for k, x in item.items()}
        if type(item) is np.ndarray and item.dtype == object:
            return self.plain(item.tolist())
        if type(item) is np.ndarray:
            return np.require(item, requirements="W")  # some solvers write to a callback's result
        return self._plain_object(item)

    def _plain_object(self, item: Any) -> Any:
        if is_any_sparse(item) and holds_traced_sparse(item):
            matrix = as_traced(item)
            return matrix.kind(matrix.holding(self.plain(matrix.values)))
        if is_operator(item):
            there, back = self.plain(item.matvec), self.plain(item.rmatvec)
            return original("sparse.linalg", "LinearOperator")(
                item.shape, there, back, dtype=item.dtype
            )
        if type(item).__name__ in _CONSTRAINTS:
            item = copy.copy(item)
            vars(item).update(self.plain(vars(item)))
        return _PlainCallback(item, self) if callable(item) else item

    def _numbers(self, x: Tensor) -> Any:
        if not has_numbers(x) and isinstance(x._constant()._borrow(), BatchBox):
            message = f"SciPy's {self.name} cannot run under xg.vmap: use a loop."
            raise sticky(GradientError(message))
        self._note(x)
        return concrete_value(x)

    def _note(self, x: Tensor) -> None:
        if is_followed(x) and count_orders(x):
            if not self.has_rule:
                raise self.no_derivative_error("it iterates until traced values meet a tolerance")
            self.source = x.copy()

    def note_branches(self, branches: Sequence[Branch]) -> None:
        """A callback that returns plain numbers may still have switched on a traced value."""
        for x in (x for branch in branches for x in branch.args if isinstance(x, Box)):
            if not self.has_traced_callback:
                self._note(wrap(x))
                self.has_traced_callback = self.source is not None

    def no_derivative_error(self, reason: str) -> GradientError:
        message = (
            f"SciPy's {self.name} cannot be differentiated: {reason}. Use a solver that has a rule "
            "(docs/solvers.md lists them), or state the derivative with xg.custom_root or "
            "xg.custom_vjp."
        )
        return sticky(GradientError(message))


class _PlainCallback:
    """A user's function that returns plain numbers. It has the function's other attributes."""

    def __init__(self, function: Function, call: SolverCall) -> None:
        self.__wrapped__, self._lifted, self._call = function, registry.lifted(function), call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, before = self._call, self._call.source
        with logging_branches(None if call.has_traced_callback else BranchLog(False)) as log:
            result = self._lifted(*args, **kwargs)
        call.note_branches(log or ())
        result = call.plain(result)
        call.has_traced_callback |= call.source is not before
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process gets the unwrapped function. A traced value in it cannot be pickled."""
        return copy.copy, (self.__wrapped__,)


def is_operator(item: Any) -> bool:
    return any(kind.__name__ == "LinearOperator" for kind in type(item).__mro__)


def _unlabelled(item: Any) -> Any:
    """The tensor inside a traced DataArray or matrix. A solver ignores labels, as SciPy does."""
    return item.as_tensor() if hasattr(type(item), "as_tensor") else item


def tensor_of(item: Any) -> Tensor:
    """An argument or a callback's result as a floating-point tensor of its own."""
    x = item if type(item) is Tensor else array_of(find_tensors(_unlabelled(item))[0])
    return wrap(x._share()) if is_inexact(x.dtype) else x.astype(np.float64)


def numbers_of(item: Any) -> np.ndarray:
    return np.array(concrete(tensor_of(item), "A solver"))


def traced_like(value: Any, source: Tensor) -> Tensor:
    """The value as a tensor that the traces of `source` follow, with a derivative of zero."""
    value, source = tensor_of(value), source.real.reshape(-1)[:1].sum()
    return apply(where, True, value, source.astype(value.real.dtype))


class _Undefined(Op):
    """The identity, with a derivative that raises if it is needed. It is not registered."""

    def __init__(self, reason: str) -> None:
        self.name, self.reason = "undefined_derivative", reason

    def portable(self, xp: Any, /, x: Any) -> Any:
        return x

    def batch(self, values: list[Value], batched: list[bool], /) -> Value:
        return self(values[0])

    def vjp(self, g: Value, saved: Any, parents: Any, /) -> list[Value]:
        refuse_where(not_equal(g, 0), self.reason)
        return [None]

    def jvp(self, tangents: list[Value], values: Any, /) -> Value:
        explain_nan(GradientError(self.reason))
        return np.array(np.nan)


def undefined(value: Any, source: Tensor, reason: str) -> Any:
    """A by-product that depends on `source` in an unknown way, and must not pass as a constant."""
    if not isinstance(value, Tensor | np.ndarray | float) or np.result_type(value).kind not in "fc":
        return value
    return apply(_Undefined(reason), traced_like(value, source))


def with_fields(found: Any, source: Tensor, **fields: Any) -> Any:
    """SciPy's result object with these fields traced, and its other floats `undefined`."""
    found = copy.copy(found)
    items = found if isinstance(found, dict) else vars(found)
    for name, item in items.items():
        reason = f"The field `{name}` of a solver's result has no derivative. Compute it from `x`."
        items[name] = fields[name] if name in fields else undefined(item, source, reason)
    return found


def with_items(found: Any, *leading: Any) -> Any:
    """`with_fields` for a solver that returns its answer alone, or first in a tuple."""
    if type(found) is not tuple:
        return leading[0]
    source, reason = leading[0], "This part of a solver's full output has no derivative."
    rest = [
        with_fields(item, source) if isinstance(item, dict) else undefined(item, source, reason)
        for item in found[len(leading) :]
    ]
    return (*leading, *rest)
