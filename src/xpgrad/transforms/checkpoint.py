"""`checkpoint`: save a function's ops instead of its intermediate values, and rerun them."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

from xpgrad.autodiff.modes import paused_below
from xpgrad.autodiff.reverse import ReverseTrace
from xpgrad.core.boxes import ArrayLike, Box, Trace, Value, is_number
from xpgrad.core.dtypes import dtype_of, is_inexact
from xpgrad.core.graph import Graph, Instruction, Var, VarBox
from xpgrad.core.op import Op
from xpgrad.core.trees import tree_fill, tree_leaves, tree_map
from xpgrad.ops.indexing import write
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.memory_order import keep
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap
from xpgrad.transforms.common import Function, as_argument, lifted_for


class _GraphTrace(Trace):
    """Lists the ops that depend on the function's arguments. Their other operands become inputs."""

    name = "xg.checkpoint"

    def __init__(self) -> None:
        super().__init__()
        self.inputs: dict[Var, Value] = {}
        self.steps: list[Instruction] = []

    def new_input(self, value: Value) -> VarBox:
        box = VarBox(value, self)
        self.inputs[box.var] = value
        return box

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        values = [arg.value if self.owns(arg) else arg for arg in args]
        if self.finished or not op.differentiable or self.level < paused_below.get():
            return op(*values, **params)
        operands = tuple(
            x if x is None or is_number(x) else (x if self.owns(x) else self.new_input(x)).var
            for x in args
        )
        if op is write and operands[0] in self.inputs:  # the rerun needs that input unchanged
            params = {**params, "reuse": False}
        out = tree_map(lambda y: VarBox(y, self), op(*values, **params))
        self.steps.append(Instruction(op, operands, params, tree_map(lambda y: y.var, out)))
        return out

    def collapse(self, results: list[VarBox]) -> list[Value]:
        """The results' values, with one reverse-mode node in place of all the ops' nodes."""
        inputs = tuple(map(strip_finished_traces, self.inputs.values()))
        traces = [x.trace for x in inputs if isinstance(x, Box)]
        newest = max(traces, key=lambda trace: trace.level, default=None)
        values = {y.var: y.value for y in results}
        if isinstance(newest, ReverseTrace):
            made = [var for var, y in values.items() if newest.owns(y) and var not in self.inputs]
            if made:
                end = max(i for i, step in enumerate(self.steps) if set(step.results) & set(made))
                outputs = tuple(made) if len(made) > 1 else made[0]
                graph = Graph(list(self.inputs), {}, self.steps[: end + 1], outputs)
                op = _Rerun(graph, tree_map(lambda var: values[var].value, outputs))
                values.update(zip(made, tree_leaves(newest.process(op, inputs, {})), strict=True))
        return [values[y.var] for y in results]


class _Rerun(Op):
    """A graph as one unregistered op. Backward saves only its inputs, and runs it again."""

    def __init__(self, graph: Graph, result: Value) -> None:
        self.name, self.formula, self.result = "checkpoint", graph.run, result

    def fused_forward(self, values: list[Value], params: dict[str, Any]) -> Value:
        result, self.result = self.result, None  # the function has run already
        return result

    def fused_backward(self, values: list[Value], params: dict[str, Any]) -> Any:
        return NotImplemented

    def save(self, values: list[Value], parents: Sequence[object]) -> list[Value]:
        return values[: len(parents)]


def checkpoint(function: Function, *, lift: bool = True) -> Function:
    """The same function, whose intermediate values reverse mode computes again, and does not keep.

    Backward reruns the ops, not the Python code. So random draws and updates of running statistics
    happen once, and a model's parameters need not be arguments.

    >>> import xpgrad as xg
    >>> xg.grad(checkpoint(lambda x: xg.sin(xg.sin(x))))(0.0)
    array(1.)
    """

    @functools.wraps(function, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        trace, given = _GraphTrace(), tree_leaves((args, kwargs))
        # Raw arrays beside a tensor are constants. If there is no tensor, they are a model's input.
        is_raw = not any(isinstance(x, Tensor) for x in given)

        def traced(leaf: ArrayLike) -> Any:
            if not (is_array(leaf) if is_raw else isinstance(leaf, Tensor)):
                return leaf
            if not is_inexact(dtype_of(leaf)):
                return leaf
            value = strip_finished_traces(as_tensor(leaf)._share())
            return as_argument(leaf, trace.new_input(value))

        args, kwargs = tree_fill((args, kwargs), map(traced, given))
        try:
            out = lifted_for(function, lift, given)(*args, **kwargs)
            leaves = tree_leaves(out)
            tensors = {i: y for i, y in enumerate(leaves) if isinstance(y, Tensor)}
            results = {i: y._share() for i, y in tensors.items() if trace.owns(y._borrow())}
        finally:
            trace.finish(failed=sys.exception() is not None)
        if not results:
            return out
        for i, value in zip(results, trace.collapse(list(results.values())), strict=True):
            is_array_result = is_raw and not isinstance(value, Box)
            leaves[i] = duplicate(value) if is_array_result else keep(wrap(value), leaves[i])
        return tree_fill(out, leaves)

    return checkpointed
