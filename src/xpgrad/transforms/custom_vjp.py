"""`custom_vjp`: a function whose derivative the user states, such as a call of compiled code."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.autodiff.backward import backward
from xpgrad.autodiff.batching import BatchBox
from xpgrad.autodiff.modes import tracing
from xpgrad.autodiff.reverse import ReverseTrace
from xpgrad.core.adapters import Device, device_of
from xpgrad.core.boxes import ArrayLike, Box, Namespace, Value
from xpgrad.core.dtypes import dtype_of, is_inexact
from xpgrad.core.errors import GradientError, ShapeError
from xpgrad.core.op import Op
from xpgrad.core.trees import Tree, tree_fill, tree_leaves, tree_map
from xpgrad.ops.creation import full_like
from xpgrad.ops.elementary import conjugate
from xpgrad.ops.linear import batch_all, stack
from xpgrad.ops.pointwise import cast
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap, wrap_mutable
from xpgrad.transforms.checkpoint import checkpoint
from xpgrad.transforms.common import Function
from xpgrad.transforms.gradcheck import gradcheck

__all__ = ["checkpoint", "custom_vjp", "gradcheck"]


class custom_vjp:
    """A function that is differentiated by the rules given to `defvjp`, and not by its code.

    The rules get plain arrays, so they may call anything. Only for a second derivative or forward
    mode do they get tensors. Arguments in `nondiff_argnums` are constants.

    >>> import math, xpgrad as xg
    >>> erf = custom_vjp(math.erf)
    >>> slope = lambda x: 2 / math.sqrt(math.pi) * math.exp(-x * x)
    >>> erf.defvjp(lambda x: (erf(x), x), lambda x, g: (g * slope(x),))
    >>> print(f"{xg.grad(erf)(0.0):.3f}")
    1.128
    """

    def __init__(self, function: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._constants = function, sorted(nondiff_argnums)
        self._name = getattr(function, "__name__", repr(function))
        self._rules: tuple[Function, Function] | None = None

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """`fwd(*args)` returns (result, residuals), and `bwd(*constants, residuals, cotangent)`
        a tuple with a cotangent, or None for zero, for each argument that is no constant."""
        self._rules = fwd, bwd

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs:
            import inspect

            bound = inspect.signature(self._function).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        if not any(map(_is_traced, tree_leaves((args, kwargs)))):
            if not any(isinstance(x, Tensor) for x in tree_leaves(args)):
                return self._function(*args, **kwargs)
            plain = tree_map(lambda x: _for_rule(x._share()) if isinstance(x, Tensor) else x, args)
            return tree_map(as_tensor, self._function(*plain, **kwargs))
        if self._rules is None:
            raise GradientError(f"{self._name} has no derivative yet: call its defvjp(fwd, bwd).")
        if kwargs:
            raise TypeError(f"custom_vjp cannot pass {list(kwargs)} to the rules by position.")
        call = _CustomCall(self, args)
        results = tree_leaves(_CustomOp(call)(*call.values))
        call.values = []
        return tree_fill(call.result_tree, map(wrap, results))


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and _newest_level([strip_finished_traces(leaf._borrow())]) >= 0


def _for_rule(value: Value) -> Any:
    """A value as the user's rule receives it: a copy, since C or Fortran code may overwrite it."""
    value = strip_finished_traces(value)
    return wrap_mutable(value) if isinstance(value, Box) else duplicate(value)


def _is_numeric_array(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) or (is_array(leaf) and str(leaf.dtype) != "object")


class _CustomCall:
    """Translates one call between the user's trees and the flat lists of values that an op has."""

    _VALUE = object()
    result_tree: Tree

    def __init__(self, custom: custom_vjp, args: tuple[Any, ...]) -> None:
        assert custom._rules is not None
        self.name, self.constants = custom._name, custom._constants
        self.fwd, self.bwd = custom._rules
        if any(map(_is_traced, tree_leaves([args[i] for i in self.constants]))):
            raise GradientError(
                f"An argument of {self.name} in nondiff_argnums is being traced, and its "
                "derivative would be lost. Give it a cotangent, or .detach() it."
            )
        leaves = tree_leaves(args)
        self.values = [
            strip_finished_traces(as_tensor(x)._share()) for x in leaves if _is_numeric_array(x)
        ]
        self.device: Device = device_of(self.values[0])
        self.args = tree_fill(args, (self._VALUE if _is_numeric_array(x) else x for x in leaves))

    def arguments(self, values: Sequence[Value]) -> tuple[Any, ...]:
        converted = map(_for_rule, values)
        return tree_map(lambda x: next(converted) if x is self._VALUE else x, self.args)

    def forward(self, values: Sequence[Value]) -> tuple[list[Value], Any]:
        """Run the fwd rule. Returns the values of its results, and its residuals."""
        pair = self.fwd(*self.arguments(values))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"The fwd rule of {self.name} must return a pair: (result, residuals).")
        results = [self.from_rule(y, values) for y in tree_leaves(pair[0])]
        self.result_tree = tree_map(lambda _: self._VALUE, pair[0])
        return results, tree_map(_copy_residual, pair[1])

    def backward(self, g: Sequence[Value], values: Sequence[Value], residuals: Tree) -> list[Value]:
        """Run the bwd rule. Returns a cotangent for each of the argument values."""
        cotangent = tree_fill(self.result_tree, map(_for_rule, g))
        args = self.arguments(values) if self.constants else self.args
        constants = [args[i] for i in self.constants]
        given = self.bwd(*constants, tree_map(_copy_residual, residuals), cotangent)
        count = len(self.args) - len(constants)
        if not isinstance(given, tuple | list) or len(given) != count:
            raise TypeError(
                f"The bwd rule of {self.name} must return a tuple with a cotangent for each of "
                f"its {count} arguments, as in `return (gradient,)`."
            )
        given = list(given)
        for position in self.constants:
            given.insert(position, None)
        found = [part for leaf, part in _paired(self.args, given) if leaf is self._VALUE]
        return [
            self.checked_cotangent(part, x, [*g, *values])
            for part, x in zip(found, values, strict=True)
        ]

    def checked_cotangent(
        self, cotangent: ArrayLike, value: Value, sources: Sequence[Value]
    ) -> Value:
        if cotangent is None or not is_inexact(dtype_of(value)):
            return full_like(value, 0)
        cotangent = self.from_rule(cotangent, sources)
        if cotangent.shape != value.shape:
            raise ShapeError(
                f"The bwd rule of {self.name} gave a cotangent of shape {cotangent.shape} for an "
                f"argument of shape {value.shape}."
            )
        return cast(cotangent, dtype_of(value))

    def from_rule(self, leaf: Any, sources: Sequence[Value]) -> Value:
        """The value of a rule's result. Raises if it uses a traced tensor outside `sources`."""
        value = strip_finished_traces(as_tensor(leaf, self.device)._share())
        if isinstance(value, Box) and value.trace.level > _newest_level(sources):
            raise GradientError(
                f"{self.name} uses a tensor that {value.trace.name} is following, but that is not "
                "among its arguments, so its rules cannot give that derivative. Pass it in."
            )
        return value


def _copy_residual(residual: Any) -> Any:
    """A copy, so that neither a reused buffer nor the bwd rule can change a residual."""
    if isinstance(residual, Tensor):
        return residual.copy()
    return duplicate(residual) if _is_numeric_array(residual) else residual


def _paired(tree: Tree, cotangents: Tree) -> list[tuple[Any, Any]]:
    """Each leaf with its cotangent. One None may stand for a whole branch."""
    if cotangents is None or not isinstance(tree, tuple | list | dict):
        return [(leaf, cotangents) for leaf in tree_leaves(tree)]
    pairs: list[tuple[Any, Any]] = []
    tree_map(
        lambda branch, part: pairs.extend(_paired(branch, part)),
        tree,
        cotangents,
        is_leaf=lambda node: node is not tree,
    )
    return pairs


def _newest_level(values: Sequence[Value]) -> int:
    return max((x.trace.level for x in values if isinstance(x, Box)), default=-1)


def _one_by_one(function: Callable[..., list[Value]], batches: list[Value]) -> list[Value]:
    """Loop over a batch, because the rules may call code that vmap cannot trace."""
    examples = zip(*(wrap(batch) for batch in batches), strict=True)
    results = [function(*(x._share() for x in example)) for example in examples]
    return [stack(column, 0) for column in zip(*results, strict=True)]


class _CustomOp(Op):
    """One call of a `custom_vjp` function, as an unregistered op."""

    is_users = True

    def __init__(self, call: _CustomCall) -> None:
        self.name, self.call = call.name, call
        self.has_run, self.residuals = False, None

    def portable(self, xp: Namespace, /, *values: Value) -> Value:
        results, self.residuals = self.call.forward(values)
        self.has_run = True
        return _as_result(results)

    def vjp(self, g: Value, saved: list[Value], parents: Sequence[object], /) -> list[Value]:
        values, results = saved[: len(parents)], saved[len(parents) :]
        pairs = zip(g if isinstance(g, list) else [g], results, strict=True)
        filled = [full_like(y, 0) if gy is None else conjugate(gy) for gy, y in pairs]
        return [conjugate(x) for x in self.adjoint(len(values), *values, *filled)]

    def adjoint(self, count: int, *operands: Value) -> list[Value]:
        """The bwd rule, given `count` argument values and then the results' cotangents."""
        given = list(map(strip_finished_traces, operands))
        level = _newest_level(given)
        batched = [isinstance(x, BatchBox) and x.trace.level == level for x in given]
        if any(batched):
            trace = given[batched.index(True)].trace
            inside = [x.value if flag else x for x, flag in zip(given, batched, strict=True)]
            found = _one_by_one(functools.partial(self.adjoint, count), batch_all(inside, batched))
            return [BatchBox(x, trace) for x in found]
        values, g = given[:count], given[count:]
        is_current = self.has_run and _newest_level(values) < 0
        residuals = self.residuals if is_current else self.call.forward(values)[1]
        return self.call.backward(g, values, residuals)

    def jvp(self, tangents: list[Value], values: list[Value], /) -> Value:
        """The bwd rule is linear in the cotangents, so differentiating it gives its transpose."""
        trace, count = ReverseTrace(), len(tangents)
        zeros = [full_like(y, 0) for y in values[count:]]
        g = [trace.leaf(x) if is_inexact(dtype_of(x)) else x for x in zeros]
        with tracing(trace):
            pairs = zip(self.adjoint(count, *values[:count], *g), tangents, strict=True)
        seeds = [(x.node, tangent) for x, tangent in pairs if tangent is not None and trace.owns(x)]
        found = backward(seeds, retain=False)
        results = tuple([found.get(x.node) if trace.owns(x) else None for x in g])
        return results if type(_as_result(zeros)) is tuple else results[0]

    def batch(self, values: list[Value], batched: list[bool], /) -> Value:
        def example(*args: Value) -> list[Value]:
            return tree_leaves(_CustomOp(self.call)(*args))

        return _as_result(_one_by_one(example, batch_all(values, batched)))


def _as_result(values: list[Value]) -> Value:
    """What the op returns: a tuple, unless there is just one result and it has a derivative."""
    return values[0] if len(values) == 1 and is_inexact(dtype_of(values[0])) else tuple(values)
