"""The transforms `grad`, `value_and_grad`, `vjp`, `jvp` and `vmap`, over trees of arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpgrad.autodiff.backward import backward
from xpgrad.autodiff.batching import BatchBox, BatchTrace
from xpgrad.autodiff.forward import ForwardBox, ForwardTrace
from xpgrad.autodiff.modes import running, tracing
from xpgrad.autodiff.reverse import ReverseTrace
from xpgrad.core.adapters import Device, device_of, mixed_devices
from xpgrad.core.boxes import Box, Trace, Value, is_number
from xpgrad.core.devices import block_device, default_device, host
from xpgrad.core.dtypes import dtype_of, is_floating, is_inexact, is_numeric
from xpgrad.core.errors import GradientError, ShapeError
from xpgrad.core.refusals import unswallowed
from xpgrad.core.shapes import as_axis
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import identity, moveaxis
from xpgrad.ops.linear import broadcast_to
from xpgrad.ops.pointwise import cast
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.inputs import NotAnArrayError, is_array
from xpgrad.tensors.tape import settled
from xpgrad.tensors.tensor import Tensor, as_tensor, stored, wrap

__all__ = ["grad", "jvp", "stop_gradient", "value_and_grad", "vjp", "vmap"]

Function = Callable[..., Any]


def _is_numbers(node: Any) -> bool:
    """A list of numbers, or of equally long such lists, is an array and not a tree."""
    if not isinstance(node, list) or not node:
        return False
    if all(is_number(item) or isinstance(item, np.generic) for item in node):
        return True
    return all(map(_is_numbers, node)) and len({len(item) for item in node}) == 1


class _Call:
    """One call of a transform: it takes arrays in, runs the function, and hands results back."""

    def __init__(self, arguments: Any) -> None:
        leaves = tree_leaves(arguments)
        self.wants_tensors = bool(running.get()) or any(isinstance(x, Tensor) for x in leaves)
        anchor = next((x for x in leaves if isinstance(x, Tensor) or is_array(x)), None)
        self.device: Device = default_device()
        if isinstance(anchor, np.ndarray):  # which may hold anything, if it is only passed on
            self.device = host()
        elif anchor is not None:
            self.device = anchor.device if isinstance(anchor, Tensor) else device_of(anchor)

    def value(self, leaf: Any) -> Value:
        return settled(as_tensor(leaf, self.device)._read())

    def differentiable(self, leaf: Any) -> Value:
        value = self.value(leaf)
        if not is_inexact(dtype_of(value)):
            raise TypeError(
                f"Only floating-point inputs have derivatives, and this one is {dtype_of(value)}. "
                "Write 1.0 for 1, or convert with .astype(float)."
            )
        return value

    def direction(self, leaf: Any, like: Value, name: str) -> Value:
        """A tangent or a cotangent for the value `like`."""
        value = settled(as_tensor(leaf, device_of(like))._read())
        if value.shape != like.shape:
            raise ShapeError(f"A {name} has shape {value.shape}, but its value has {like.shape}.")
        if device_of(value) != device_of(like):
            raise mixed_devices(f"A {name}", (like, value))
        if dtype_of(value).kind == "c" and dtype_of(like).kind != "c":
            raise TypeError(f"A {name} is complex, but its value is {dtype_of(like)}.")
        return cast(value, dtype_of(like))

    def run(self, trace: Trace, function: Function, args: Any, kwargs: Any, has_aux: bool) -> Any:
        """The function's result as a tree of values, and its aux with tensors read out."""
        token = block_device.set(self.device)
        try:
            with tracing(trace), unswallowed():
                out, aux = function(*args, **kwargs), None
                if has_aux:
                    if not isinstance(out, tuple | list) or len(out) != 2:
                        raise TypeError("With has_aux=True, return a pair: (result, aux).")
                    out, aux = out
                aux = tree_map(lambda x: +x if isinstance(x, Tensor) else x, aux)
                return tree_map(self._output, out), aux
        finally:
            block_device.reset(token)

    def _output(self, leaf: Any) -> Value:
        try:
            return self.value(leaf)
        except NotAnArrayError:
            raise TypeError(f"A transformed function must return arrays, not {leaf!r}.") from None

    def result(self, value: Value) -> Any:
        value = settled(value)
        if isinstance(value, Box):
            value = identity(value)
        return wrap(value) if self.wants_tensors or isinstance(value, Box) else duplicate(value)

    def results(self, values: Any) -> Any:
        return tree_map(self.result, values)

    def aux(self, aux: Any) -> Any:
        return tree_map(lambda x: self.result(x._read()) if isinstance(x, Tensor) else x, aux)


def _argument(leaf: Any, box: Box) -> Tensor:
    """The function's own tensor for an input. Like a number, a scalar is rebound by `+=`."""
    is_storage = leaf._is_storage if isinstance(leaf, Tensor) else is_array(leaf)
    return stored(box) if is_storage else wrap(box)


def _own(argument: Any) -> Any:
    """An argument that is only passed on. A write to a tensor must not reach the caller's."""
    return argument.copy() if isinstance(argument, Tensor) else argument


def _record(
    call: _Call, function: Function, primals: Any, has_aux: bool
) -> tuple[Any, Any, Callable[[Any, bool], Any]]:
    """Run in reverse mode. Returns the result, the aux, and a map from cotangents to gradients."""
    trace = ReverseTrace()
    leaves = tree_map(lambda x: trace.leaf(call.differentiable(x)), primals, is_leaf=_is_numbers)
    arguments = tree_map(_argument, primals, leaves, is_leaf=_is_numbers)
    out, aux = call.run(trace, function, arguments, {}, has_aux)

    def pull_back(cotangents: Any, retain: bool) -> Any:
        pairs = zip(tree_leaves(out), tree_leaves(cotangents), strict=True)
        found = backward([(y.node, g) for y, g in pairs if trace.owns(y)], retain=retain)
        return tree_map(lambda x: found[x.node] if x.node in found else full_like(x, 0), leaves)

    return out, aux, pull_back


def vjp(function: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """The result, and a function from its cotangent to a tuple of the inputs' cotangents.

    >>> out, pull_back = vjp(lambda x: x * x, np.array([1.0, 2.0]))
    >>> pull_back(np.array([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    call = _Call(primals)
    out, aux, pull_back = _record(call, function, primals, has_aux)

    def vjp_function(cotangents: Any) -> Any:
        later = _Call(cotangents)
        later.wants_tensors |= call.wants_tensors
        seeds = tree_map(lambda y, g: later.direction(g, y, "cotangent"), out, cotangents)
        return later.results(pull_back(seeds, True))

    results = call.results(out), vjp_function
    return (*results, call.aux(aux)) if has_aux else results


def value_and_grad(
    function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """A function that gives the result of `function`, which is one real number, and its gradient.

    With `has_aux`, `function` returns (result, aux), and the new one ((result, aux), gradient).
    """

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        chosen = _chosen_arguments(argnums, len(args))

        def of_chosen(*traced: Any) -> Any:
            replaced = dict(zip(chosen, traced, strict=True))
            positional = (replaced.get(i) if i in replaced else _own(x) for i, x in enumerate(args))
            return function(*positional, **{name: _own(x) for name, x in kwargs.items()})

        primals = tuple(args[i] for i in chosen)
        call = _Call((primals, args, kwargs))
        out, aux, pull_back = _record(call, of_chosen, primals, has_aux)
        _check_scalar(out)
        gradients = call.results(pull_back(full_like(out, 1), False))
        value = (call.result(out), call.aux(aux)) if has_aux else call.result(out)
        return value, gradients if isinstance(argnums, Sequence) else gradients[0]

    return differentiated


def _chosen_arguments(argnums: int | Sequence[int], count: int) -> list[int]:
    wanted = list(argnums) if isinstance(argnums, Sequence) else [argnums]
    chosen = [i % count for i in wanted if -count <= i < count]
    if len(set(chosen)) < len(wanted):
        raise TypeError(f"argnums={argnums} does not pick from {count} positional arguments.")
    return chosen


def _check_scalar(out: Any) -> None:
    if out is None or isinstance(out, tuple | list | dict):
        got = f"a {type(out).__name__}. To return more, pass has_aux=True"
    elif any(length != 1 for length in out.shape):
        got = f"shape {tuple(out.shape)}. Reduce it with .sum(), or use xg.vjp"
    elif not is_floating(dtype_of(out)) and dtype_of(out).kind not in "iu":
        got = str(dtype_of(out))
    else:
        return
    raise GradientError(f"grad needs a function that returns one real number, but got {got}.")


def grad(function: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """The gradient of a function that returns one real number, by the arguments in `argnums`.

    >>> grad(lambda x: (x**3).sum())(np.array([1.0, 2.0]))
    array([ 3., 12.])
    """
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def jvp(
    function: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """The result at `primals`, and its derivative in the direction `tangents`.

    >>> jvp(lambda x, y: x * y, (2.0, 5.0), (1.0, 0.0))
    (array(10.), array(5.))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes tuples, with an entry for each argument: jvp(f, (x,), (v,)).")
    call, trace = _Call((primals, tangents)), ForwardTrace()

    def argument(primal: Any, tangent: Any) -> Tensor:
        value = call.differentiable(primal)
        return _argument(
            primal, ForwardBox(value, trace, call.direction(tangent, value, "tangent"))
        )

    arguments = tree_map(argument, tuple(primals), tangents, is_leaf=_is_numbers)
    out, aux = call.run(trace, function, arguments, {}, has_aux)
    slopes = tree_map(lambda y: y.tangent if trace.owns(y) else full_like(y, 0), out)
    results = call.results(out), call.results(slopes)
    return (*results, call.aux(aux)) if has_aux else results


def vmap(function: Function, in_axes: Any = 0, out_axes: Any = 0) -> Function:
    """Map a function over an axis of its arguments, as a loop would, but all at once.

    `in_axes` and `out_axes` give one axis for all, or one for each argument or branch of a tree.
    None marks what is not mapped. Keyword arguments are mapped over axis 0. Each example draws
    its own random numbers.

    >>> vmap(lambda row, w: row @ w, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
    array([3., 4.])
    """

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        call, trace, sizes = _Call((args, kwargs)), BatchTrace(0), []

        def argument(axis: int | None, leaf: Any) -> Any:
            if axis is None:
                is_numbers = is_array(leaf) and (
                    not isinstance(leaf, np.ndarray) or is_numeric(leaf.dtype)
                )
                return as_tensor(leaf) if is_numbers else _own(leaf)  # so a batch can index it
            value = call.value(leaf)
            value = moveaxis(value, as_axis(axis, value.ndim), 0)
            sizes.append(value.shape[0])
            return wrap(BatchBox(value, trace))

        def result(axis: int | None, value: Value) -> Any:
            if axis is None:
                if trace.owns(value):
                    raise ShapeError("out_axes is None for a result that differs between examples.")
                return call.result(value)
            shape = (trace.size, *value.shape)
            batch = value.value if trace.owns(value) else broadcast_to(value, shape)
            return call.result(moveaxis(batch, 0, as_axis(axis, len(shape))))

        positional = _map_with_axes(argument, in_axes, args, "in_axes")
        named = _map_with_axes(argument, 0, kwargs, "in_axes")
        if len(set(sizes)) != 1:
            raise ShapeError(
                f"vmap needs mapped axes of one length, but their lengths are {sizes}."
            )
        trace.size = sizes[0]
        out, _ = call.run(trace, function, positional, named, False)
        return _map_with_axes(result, out_axes, out, "out_axes")

    return mapped


def _map_with_axes(function: Function, axes: Any, tree: Any, name: str) -> Any:
    """Call `function(axis, leaf)` over a tree. One axis may stand for a whole branch."""
    if not isinstance(axes, tuple | list | dict):
        return tree_map(functools.partial(function, axes), tree, is_leaf=_is_numbers)
    try:
        branches = tree_map(_Branch, tree, axes, is_leaf=lambda node: node is not tree)
        if isinstance(branches, _Branch) or branches is None:
            raise ValueError("There is a single array.")
    except ValueError as error:
        raise ValueError(f"{name}={axes} does not fit the structure. {error}") from None
    return tree_map(lambda pair: _map_with_axes(function, pair.axes, pair.tree, name), branches)


class _Branch:
    def __init__(self, tree: Any, axes: Any) -> None:
        self.tree, self.axes = tree, axes


def stop_gradient(tree: Any) -> Any:
    """The same values, as constants for the tape and for every transform."""
    return tree_map(lambda x: x.detach() if isinstance(x, Tensor) else x, tree)
