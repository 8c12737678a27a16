"""The transforms `grad`, `value_and_grad`, `vjp`, `jvp` and `vmap`, over trees of arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from xpgrad.autodiff.batching import BatchBox, BatchTrace
from xpgrad.autodiff.reverse import TAPE, next_order
from xpgrad.core.boxes import ArrayLike, Value
from xpgrad.core.dtypes import dtype_of, is_floating, is_numeric
from xpgrad.core.errors import GradientError, ShapeError
from xpgrad.core.shapes import as_axis
from xpgrad.core.trees import Tree, tree_map
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import moveaxis
from xpgrad.ops.linear import broadcast_to
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.memory_order import strides_of
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap
from xpgrad.tensors.views import c_layout
from xpgrad.transforms.common import (
    Argnums,
    Function,
    TransformCall,
    as_chosen,
    choose,
    is_captured_array,
    is_numbers,
    lifted_for,
    marked_like,
    push_forward,
    record,
    untraced,
)
from xpgrad.transforms.tape_mixups import check_ignored_input, takes_function

__all__ = ["grad", "jvp", "stop_gradient", "value_and_grad", "vjp", "vmap"]


def vjp(
    function: Function, *primals: Tree, has_aux: bool = False, lift: bool = True
) -> tuple[Any, ...]:
    """The result, and a function from its cotangent to a tuple of the inputs' cotangents.

    >>> out, pull_back = vjp(lambda x: x * x, np.array([1.0, 2.0]))
    >>> pull_back(np.array([1.0, 10.0]))
    (array([ 2., 40.]),)
    """
    call = TransformCall(primals)
    out, aux, pull_back = record(call, lifted_for(function, lift, primals), primals, has_aux)

    def vjp_function(cotangents: Tree) -> Any:
        later = TransformCall(cotangents)
        later.wants_tensors |= call.wants_tensors
        seeds = tree_map(lambda y, g: later.direction(g, y, "cotangent"), out, cotangents)
        return later.results(pull_back(seeds, True))

    results = call.results(out), vjp_function
    return (*results, call.aux(aux)) if has_aux else results


@takes_function
def value_and_grad(
    function: Function, argnums: Argnums = 0, has_aux: bool = False, *, lift: bool = True
) -> Function:
    """A function that gives the result of `function`, which is one real number, and its gradient.

    With `has_aux`, `function` returns (result, aux), and the new one ((result, aux), gradient).
    """

    @functools.wraps(function, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        lifted = lifted_for(function, lift, (args, kwargs))
        of_chosen, primals = choose(lifted, argnums, args, kwargs)
        call, start = TransformCall((primals, args, kwargs)), next_order()
        out, aux, pull_back = record(call, of_chosen, primals, has_aux)
        _check_scalar(out)
        if TAPE.owns(out):
            check_ignored_input(out, primals, (args, kwargs), start)
        gradients = call.results(pull_back(full_like(out, 1), False))
        value = (call.result(out), call.aux(aux)) if has_aux else call.result(out)
        return value, as_chosen(gradients, argnums)

    return differentiated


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


@takes_function
def grad(
    function: Function, argnums: Argnums = 0, has_aux: bool = False, *, lift: bool = True
) -> Function:
    """The gradient of a function that returns one real number, by the arguments in `argnums`.

    If no argument is a tensor, `function` may be plain NumPy code: see `xg.lift`.

    >>> grad(lambda x: (x**3).sum())(np.array([1.0, 2.0]))
    array([ 3., 12.])
    """
    both = value_and_grad(function, argnums, has_aux, lift=lift)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, gradients = both(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return gradient


def jvp(
    function: Function,
    primals: Sequence[Any],
    tangents: Sequence[Any],
    has_aux: bool = False,
    *,
    lift: bool = True,
) -> tuple[Any, ...]:
    """The result at `primals`, and its derivative in the direction `tangents`.

    >>> jvp(lambda x, y: x * y, (2.0, 5.0), (1.0, 0.0))
    (array(10.), array(5.))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("jvp takes tuples, with an entry for each argument: jvp(f, (x,), (v,)).")
    call, function = TransformCall((primals, tangents)), lifted_for(function, lift, primals)
    out, out_tangents, aux = push_forward(call, function, primals, tangents, has_aux)
    results = call.results(out), call.results(out_tangents)
    return (*results, call.aux(aux)) if has_aux else results


def vmap(
    function: Function, in_axes: Tree = 0, out_axes: Tree = 0, *, lift: bool = True
) -> Function:
    """Map a function over an axis of its arguments, as a loop would, but all at once.

    `in_axes` and `out_axes` give one axis for all, or one for each argument or branch of a tree.
    None marks what is not mapped. Keyword arguments are mapped over axis 0. Each example draws
    its own random numbers.

    >>> vmap(lambda row, w: row @ w, in_axes=(0, None))(np.eye(2), np.array([3.0, 4.0]))
    array([3., 4.])
    """

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        call, trace, sizes = TransformCall((args, kwargs)), BatchTrace(0), []

        def argument(axis: int | None, leaf: ArrayLike) -> Any:
            if axis is None:
                if not (is_numeric(leaf.dtype) if isinstance(leaf, np.ndarray) else is_array(leaf)):
                    return untraced(leaf)
                is_numpy = isinstance(leaf, np.ndarray | np.generic) or is_captured_array(leaf)
                table = as_tensor(untraced(leaf) if is_numpy else leaf)  # so a batch can index it
                table._is_real = not is_numpy
                return table
            value = call.value(leaf)
            axis = as_axis(axis, value.ndim)
            sizes.append(value.shape[axis])
            example = wrap(BatchBox(moveaxis(value, axis, 0), trace))
            if example.ndim and ((strides := strides_of(leaf)) or axis):  # NumPy's slice is strided
                strides = strides or tuple([stride for _, stride in c_layout(value.shape)])
                example._strides = strides[:axis] + strides[axis + 1 :]
            return marked_like(leaf, example)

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
        if not sizes or sizes.count(sizes[0]) < len(sizes):
            raise ShapeError(
                f"vmap needs mapped axes of one length, but their lengths are {sizes}."
            )
        trace.size = sizes[0]
        lifted = lifted_for(function, lift, (args, kwargs))
        out, _ = call.run(trace, lifted, positional, named, has_aux=False)
        return _map_with_axes(result, out_axes, out, "out_axes")

    return mapped


def _map_with_axes(function: Function, axes: Tree, tree: Tree, name: str) -> Any:
    """Call `function(axis, leaf)` over a tree. One axis may stand for a whole branch."""
    if not isinstance(axes, tuple | list | dict):
        return tree_map(functools.partial(function, axes), tree, is_leaf=is_numbers)
    try:
        branches = tree_map(_Subtree, tree, axes, is_leaf=lambda node: node is not tree)
        if isinstance(branches, _Subtree) or branches is None:
            raise ValueError("There is a single array.")
    except ValueError as error:
        raise ValueError(f"{name}={axes} does not fit the structure. {error}") from None
    return tree_map(lambda pair: _map_with_axes(function, pair.axes, pair.tree, name), branches)


class _Subtree:
    def __init__(self, tree: Tree, axes: Tree) -> None:
        self.tree, self.axes = tree, axes


def stop_gradient(tree: Tree) -> Any:
    """The same values, as constants for the tape and for every transform."""
    return tree_map(lambda x: x._constant() if isinstance(x, Tensor) else x, tree)
