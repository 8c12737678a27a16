"""`checkpoint`: keep a function's ops in place of its intermediate values."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

from xpgrad.autodiff.modes import paused_below
from xpgrad.autodiff.reverse import ReverseBox
from xpgrad.core.boxes import Box, Trace, Value
from xpgrad.core.dtypes import dtype_of, is_inexact
from xpgrad.core.op import Op
from xpgrad.core.trees import tree_fill, tree_leaves
from xpgrad.ops.indexing import write
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap
from xpgrad.transforms.common import Function, as_argument
from xpgrad.transforms.packing import Packing


@dataclass
class _Step:
    op: Op
    places: list[int]  # of its arguments: from 0 up among the steps, from -1 down among the inputs
    params: dict[str, Any]


class _Logged(Box):
    __slots__ = ("place",)

    def __init__(self, value: Value, trace: Trace, place: int) -> None:
        self.value, self.trace, self.place = value, trace, place


class _Log(Trace):
    """Lists the ops that depend on the arguments. What else they take, it keeps as inputs."""

    name = "xg.checkpoint"

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Value] = []
        self.steps: list[_Step] = []

    def keep(self, value: Value) -> _Logged:
        self.inputs.append(value)
        return _Logged(value, self, -len(self.inputs))

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        values = [arg.value if self.owns(arg) else arg for arg in args]
        if self.finished or not op.differentiable or self.level < paused_below.get():
            return op(*values, **params)
        places = [(arg if self.owns(arg) else self.keep(arg)).place for arg in args]
        if op is write and places[0] < 0:  # an input must stay as it is
            params = {**params, "reuse": False}
        self.steps.append(_Step(op, places, params))
        return _Logged(op(*values, **params), self, len(self.steps) - 1)


class _Replay(Op):
    """The logged ops as one, of which reverse mode saves only the inputs. It is not registered."""

    def __init__(self, steps: list[_Step], result: Value) -> None:
        self.name, self.steps, self.result = "checkpoint", steps, result
        self.formula = self.replay

    def replay(self, *inputs: Value) -> Value:
        values: list[Value] = [None] * len(self.steps) + list(inputs[::-1])
        for place, step in enumerate(self.steps):
            values[place] = step.op(*(values[i] for i in step.places), **step.params)
        return values[len(self.steps) - 1]

    def fused_forward(self, values: list[Value], params: dict[str, Any]) -> Value:
        result, self.result = self.result, None
        return result

    def fused_backward(self, values: list[Value], params: dict[str, Any]) -> Any:
        return NotImplemented

    def save(self, values: list[Value], parents: Any) -> list[Value]:
        return values[:-1]


def _as_one_node(log: _Log, result: _Logged) -> Value:
    """The result, on a node that stands for the whole graph which the logged ops have made."""
    box = result.value
    if not isinstance(box, ReverseBox) or result.place < 0:
        return box
    inputs = tuple(map(strip_finished_traces, log.inputs))
    if any(isinstance(x, Box) and x.trace.level > box.trace.level for x in inputs):
        return box
    return box.trace.process(_Replay(log.steps[: result.place + 1], box.value), inputs, {})


def checkpoint(function: Function) -> Function:
    """The same function, whose intermediate values reverse mode computes again, and does not keep.

    The ops are replayed and not the Python code, so random draws and running statistics happen
    once, and a model's parameters need not be arguments.

    >>> import xpgrad as xg
    >>> xg.grad(checkpoint(lambda x: xg.sin(xg.sin(x))))(0.0)
    array(1.)
    """

    @functools.wraps(function, updated=())
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        log, given = _Log(), tree_leaves((args, kwargs))
        # Beside a tensor, a bare array is data. Alone, it is the input of a model.
        is_bare = not any(isinstance(x, Tensor) for x in given)

        def logged(leaf: Any) -> Any:
            if not (is_array(leaf) if is_bare else isinstance(leaf, Tensor)):
                return leaf
            if not is_inexact(leaf.dtype if isinstance(leaf, Tensor) else dtype_of(leaf)):
                return leaf
            return as_argument(leaf, log.keep(strip_finished_traces(as_tensor(leaf)._share())))

        args, kwargs = tree_fill((args, kwargs), map(logged, given))
        try:
            out = function(*args, **kwargs)
            leaves = tree_leaves(out)
            places = [
                i for i, y in enumerate(leaves) if isinstance(y, Tensor) and log.owns(y._borrow())
            ]
            if not places:
                return out
            values = [leaves[i]._share() for i in places]
            packing = Packing(values)
            packed = packing.pack(values)
        finally:
            log.finish(failed=sys.exception() is not None)
        for i, value in zip(places, packing.unpack(_as_one_node(log, packed)), strict=True):
            leaves[i] = duplicate(value) if is_bare and not isinstance(value, Box) else wrap(value)
        return tree_fill(out, leaves)

    return checkpointed
