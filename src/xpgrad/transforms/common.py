"""What all transforms share: boxing the arguments, running the function, unboxing the results."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeGuard

import numpy as np

from xpgrad.autodiff.backward import backward
from xpgrad.autodiff.borrowed import unborrowed
from xpgrad.autodiff.forward import ForwardBox, ForwardTrace
from xpgrad.autodiff.modes import running, tracing
from xpgrad.autodiff.reverse import TAPE, ReverseTrace
from xpgrad.core.adapters import Device, device_of, mixed_devices
from xpgrad.core.boxes import CAPTURE_LEVEL, ArrayLike, Box, Trace, Value, is_number
from xpgrad.core.capture_api import capturing
from xpgrad.core.devices import block_device, default_device, host
from xpgrad.core.dtypes import dtype_of, is_inexact
from xpgrad.core.errors import ShapeError
from xpgrad.core.sticky_errors import nan_explanations, reraise_sticky, sticky
from xpgrad.core.trees import Tree, tree_leaves, tree_map
from xpgrad.ops.checks import anywhere
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import identity
from xpgrad.ops.pointwise import cast, isnan
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors import memory_order, registry
from xpgrad.tensors.from_python import NotAnArrayError, is_array
from xpgrad.tensors.numpy_bridge import NumpyCall, is_real_tensor, lifted_call, numpy_call
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap, wrap_mutable

Function = Callable[..., Any]
Argnums = int | Sequence[int]


def is_numbers(node: Any) -> bool:
    """Whether this is a rectangular nested list of numbers: one array, and not a tree."""
    if not isinstance(node, list) or not node:
        return False
    if all(is_number(item) or isinstance(item, np.generic) for item in node):
        return True
    return all(map(is_numbers, node)) and len({len(item) for item in node}) == 1


def lifted_for(function: Function, lift: bool, arguments: Tree) -> Function:
    """The function as a transform runs it: lifted, unless the caller's own code gave a tensor."""
    if lift and lifted_call.get() is None:
        for leaf in tree_leaves(arguments):
            lift = lift and not isinstance(leaf, Tensor)
    return registry.lifted(function) if lift else function


def _replaces_array(x: Tensor) -> bool:
    """Whether lifted code has `x` in place of a NumPy value, and so expects NumPy's results."""
    value = x._cell.value
    is_traced = isinstance(value, Box) and value.trace is not TAPE
    return x._is_real is False or (is_traced and not is_real_tensor(x))


class TransformCall:
    """One call of a transform. Converts arguments to values, and results back again."""

    def __init__(self, arguments: Tree) -> None:
        leaves = tree_leaves(arguments)
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        self.wants_tensors = not all(map(_replaces_array, tensors))
        if lifted_call.get() is None:  # inside another transform, whose code has tensors
            self.wants_tensors |= any(trace.level != CAPTURE_LEVEL for trace in running.get())
        anchor = next((x for x in leaves if isinstance(x, Tensor) or is_array(x)), None)
        self.device: Device = default_device()
        if isinstance(anchor, np.ndarray):  # of any dtype, even one that tensors do not support
            self.device = host()
        elif anchor is not None:
            self.device = anchor.device if isinstance(anchor, Tensor) else device_of(anchor)
        is_numpy = not self.wants_tensors and self.device == host()
        self.numpy_call = numpy_call.get() or (NumpyCall() if is_numpy else None)

    def value(self, leaf: ArrayLike) -> Value:
        if self.numpy_call is not None and hasattr(leaf, "iloc"):
            self.numpy_call.note(leaf)
        if hasattr(type(leaf), "as_tensor"):  # a traced masked array, matrix or DataArray
            leaf = leaf.as_tensor()
        return unborrowed(strip_finished_traces(as_tensor(leaf, self.device)._share()))

    def differentiable(self, leaf: ArrayLike) -> Value:
        value = self.value(leaf)
        if not is_inexact(dtype_of(value)):
            raise TypeError(
                f"Only floating-point inputs have derivatives, and this one is {dtype_of(value)}. "
                "Write 1.0 for 1, or convert with .astype(float)."
            )
        return value

    def direction(self, leaf: ArrayLike, like: Value, name: str) -> Value:
        """Convert the user's tangent or cotangent, and check it against the value `like`."""
        value = unborrowed(strip_finished_traces(as_tensor(leaf, device_of(like))._share()))
        if value.shape != like.shape:
            raise ShapeError(f"A {name} has shape {value.shape}, but its value has {like.shape}.")
        if device_of(value) != device_of(like):
            raise mixed_devices(f"A {name}", (like, value))
        if dtype_of(value).kind == "c" and dtype_of(like).kind != "c":
            raise TypeError(f"A {name} is complex, but its value is {dtype_of(like)}.")
        return cast(value, dtype_of(like))

    def run(self, trace: Trace, function: Function, args: Any, kwargs: Any, has_aux: bool) -> Any:
        """Run the function under `trace`. Returns its result as a tree of values, and its aux."""
        before = copy_context()
        try:
            return self._run(trace, function, args, kwargs, has_aux)
        except KeyboardInterrupt:  # Ctrl-C can fall between setting a mode and its `try`
            for variable in copy_context():
                with suppress(LookupError):
                    variable.set(before.run(variable.get))
            raise

    def _run(self, trace: Trace, function: Function, args: Any, kwargs: Any, has_aux: bool) -> Any:
        device_token, call_token = block_device.set(self.device), numpy_call.set(self.numpy_call)
        try:
            with tracing(trace), reraise_sticky(trace):
                out, aux = function(*args, **kwargs), None
                if has_aux:
                    if not isinstance(out, tuple | list) or len(out) != 2:
                        raise TypeError("With has_aux=True, return a pair: (result, aux).")
                    out, aux = out
                aux = tree_map(lambda x: +x if isinstance(x, Tensor) else x, aux)
                return tree_map(self._output, out), aux
        finally:
            block_device.reset(device_token)
            numpy_call.reset(call_token)

    def _output(self, leaf: ArrayLike) -> Value:
        try:
            return self.value(leaf)
        except NotAnArrayError:
            raise TypeError(f"A transformed function must return arrays, not {leaf!r}.") from None

    def result(self, value: Value) -> Any:
        value = strip_finished_traces(value)
        if isinstance(value, Box):
            value = identity(value)
            if value.trace.level == CAPTURE_LEVEL and not self.wants_tensors:
                value.is_real = False  # without xg.compile, this would be an array
                return wrap_mutable(value)
        return wrap(value) if self.wants_tensors or isinstance(value, Box) else duplicate(value)

    def results(self, values: Tree) -> Any:
        return tree_map(self.result, values)

    def aux(self, aux: Tree) -> Any:
        return tree_map(lambda x: self.result(x._share()) if isinstance(x, Tensor) else x, aux)


def as_argument(leaf: ArrayLike, box: Box) -> Tensor:
    """The tensor that the function gets for an input. If that is a scalar, `+=` rebinds it."""
    is_storage = leaf._is_mutable if isinstance(leaf, Tensor) else is_array(leaf)
    argument = wrap_mutable(box) if is_storage else wrap(box)
    argument._is_weak_scalar = leaf._is_weak_scalar if isinstance(leaf, Tensor) else is_number(leaf)
    argument = marked_like(leaf, memory_order.keep(argument, leaf))
    return registry.with_labels(argument, leaf) if hasattr(leaf, "dims") else argument


def marked_like(leaf: ArrayLike, argument: Tensor) -> Tensor:
    """Only what replaces a NumPy value acts as one in lifted code: see `is_real_tensor`."""
    if isinstance(leaf, Tensor):
        argument._is_real = is_real_tensor(leaf) or None
    elif not isinstance(leaf, np.ndarray | np.generic) and is_array(leaf):
        argument._is_real = True
    return argument


def untraced(argument: Any) -> Any:
    """Copy an untraced tensor argument, so that the function's writes do not reach the caller."""
    is_tensor = isinstance(argument, Tensor)
    return memory_order.keep(argument.copy(), argument) if is_tensor else argument


def is_captured_array(x: Any) -> bool:
    """Whether `x` is a tensor only because `xg.compile` is recording, and else a plain array."""
    if not isinstance(x, Tensor) or capturing.get() is None or is_real_tensor(x):
        return False
    value = strip_finished_traces(x._cell.value)
    return not isinstance(value, Box) or value.trace.level == CAPTURE_LEVEL


def _unchosen(x: Any) -> Any:
    """An argument that is not differentiated. Writes to an array reach the caller."""
    return x if is_captured_array(x) else untraced(x)


def record(
    call: TransformCall, function: Function, primals: Tree, has_aux: bool
) -> tuple[Any, Any, Callable[[Any, bool], Any]]:
    """Run in reverse mode. Returns the result, the aux, and a map from cotangents to gradients."""
    trace = ReverseTrace()
    leaves = tree_map(lambda x: trace.leaf(call.differentiable(x)), primals, is_leaf=is_numbers)
    arguments = tree_map(as_argument, primals, leaves, is_leaf=is_numbers)
    out, aux = call.run(trace, function, arguments, {}, has_aux)

    def pull_back(cotangents: Tree, retain: bool) -> Any:
        pairs = zip(tree_leaves(out), tree_leaves(cotangents), strict=True)
        found = backward([(y.node, g) for y, g in pairs if trace.owns(y)], retain=retain)
        return tree_map(lambda x: found[x.node] if x.node in found else full_like(x, 0), leaves)

    return out, aux, pull_back


def choose(
    function: Function, argnums: Argnums, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Function, tuple[Any, ...]]:
    """The call as a function of the arguments in `argnums` alone, and those arguments."""
    wanted: Sequence[Any] = argnums if _is_several(argnums) else [argnums]
    count = len(args)
    chosen = [i % count for i in wanted if -count <= i < count]
    if len(set(chosen)) < len(wanted):
        raise TypeError(f"argnums={argnums} does not pick from {count} positional arguments.")

    def of_chosen(*traced: Any) -> Any:
        if len(args) == len(traced) == 1 and not kwargs:
            return function(*traced)
        replaced = dict(zip(chosen, traced, strict=True))
        positional = (replaced[i] if i in replaced else _unchosen(x) for i, x in enumerate(args))
        return function(*positional, **{name: _unchosen(x) for name, x in kwargs.items()})

    return of_chosen, tuple(args[i] for i in chosen)


def _is_several(argnums: Argnums) -> TypeGuard[Sequence[int]]:
    return type(argnums) is not int and isinstance(argnums, Sequence)


def as_chosen(results: tuple[Any, ...], argnums: Argnums) -> Any:
    """One result for each chosen argument, without the tuple if `argnums` is one number."""
    return results if _is_several(argnums) else results[0]


def push_forward(
    call: TransformCall, function: Function, primals: Tree, tangents: Tree, has_aux: bool
) -> tuple[Any, Any, Any]:
    """Run in forward mode. Returns the result, its tangent and the aux."""
    trace = ForwardTrace()

    def boxed(primal: ArrayLike, tangent: ArrayLike) -> Tensor:
        value = call.differentiable(primal)
        tangent = call.direction(tangent, value, "tangent")
        return as_argument(primal, ForwardBox(value, trace, tangent))

    arguments = tree_map(boxed, tuple(primals), tangents, is_leaf=is_numbers)
    with nan_explanations() as reasons:
        out, aux = call.run(trace, function, arguments, {}, has_aux)
    out_tangents = tree_map(lambda y: y.tangent if trace.owns(y) else full_like(y, 0), out)
    if reasons and any(anywhere(isnan(tangent)) for tangent in tree_leaves(out_tangents)):
        raise sticky(reasons[0])
    return out, out_tangents, aux
