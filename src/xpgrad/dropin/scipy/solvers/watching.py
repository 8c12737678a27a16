"""Watch the ops that a callback runs on traced values, which may reach it by closure.

A solver needs two things that the callback's result does not show: which way each comparison went,
to find where the callback switches, and the size of derivatives that reverse mode has not yet
computed, to control their error.
"""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from xpgrad.autodiff.forward import ForwardBox, ForwardTrace
from xpgrad.autodiff.modes import paused_below, running
from xpgrad.autodiff.reverse import TAPE, Node, ReverseBox, ReverseTrace
from xpgrad.core.boxes import Box, Trace, Value, innermost
from xpgrad.core.op import Op
from xpgrad.ops.indexing import write
from xpgrad.ops.linear import broadcast_to
from xpgrad.ops.pointwise import cast
from xpgrad.tensors.tensor import Tensor


class Branch(NamedTuple):
    """An op on traced values that is not smooth, and which of its smooth pieces was taken."""

    name: str
    args: Sequence[Value]
    piece: Any


INNER_SOLVER = "an inner solver"


def _side(a: Any, b: Any = 0) -> Any:
    return np.sign(np.real(a - b))


# Ops that jump are known by their result. These others are known by a function of their arguments.
_JUMPS = {
    "argmax", "argmin", "argsort", "ceil", "equal", "floor", "floor_divide", "greater",
    "greater_equal", "less", "less_equal", "not_equal", "round", "searchsorted", "sign", "signbit",
    "trunc",
}  # fmt: skip
_HIDDEN_JUMPS: dict[str, Callable[..., Any]] = {
    "remainder": np.floor_divide,
    "copysign": lambda a, b: _side(a) + 3 * _side(b),
    "atan2": lambda a, b: _side(a),
}
_KINKS: dict[str, Callable[..., Any]] = {
    "abs": _side,
    "relu": _side,
    "maximum": _side,
    "minimum": _side,
    "max": lambda a, axes: a == np.max(a, axes, keepdims=True),
    "min": lambda a, axes: a == np.min(a, axes, keepdims=True),
}


class BranchLog(list[Branch]):
    def __init__(self, with_kinks: bool) -> None:
        self.pieces = _HIDDEN_JUMPS | _KINKS if with_kinks else _HIDDEN_JUMPS
        self.names = {*_JUMPS, *self.pieces}

    def note(self, op: Op, args: Sequence[Value], params: dict[str, Any], out: Value) -> None:
        if op.name in self.pieces:
            with np.errstate(all="ignore"):
                out = self.pieces[op.name](*map(innermost, args), **params)
        self.append(Branch(op.name, args, np.array(innermost(out))))


class Tangents:
    """Forward mode beside reverse mode, in one random direction of the callback's parameters."""

    def __init__(self) -> None:
        self.by_node, self.random = dict[Node, Value](), np.random.default_rng(0)

    def of(self, box: ReverseBox) -> Value:
        """The box's tangent. A value from before the solver's call is a parameter, and gets one."""
        if box.node not in self.by_node:
            shape, size = box.shape, np.maximum(1, abs(innermost(box)))
            direction = (
                size * self.random.uniform(0.5, 1, shape) * self.random.choice([-1, 1], shape)
            )
            self.by_node[box.node] = np.asarray(direction, box.dtype)
        return self.by_node[box.node]

    def run(self, trace: Trace, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        """Record the op as usual, and note the tangent of its result."""
        tangents = [self.of(x) if trace.owns(x) else None for x in args]
        values = [x if dx is None else x.value for x, dx in zip(args, tangents, strict=True)]
        out = ReverseTrace.process(trace, op, args, params)  # type: ignore[arg-type]
        results = out if type(out) is tuple else (out,)
        values += [y.value if trace.owns(y) else y for y in results]
        found = op.jvp(tangents, values, **(params | {"reuse": False} if op is write else params))
        for y, dy in zip(results, found if type(out) is tuple else (found,), strict=True):
            if trace.owns(y):
                if dy is None or dy.shape != y.node.shape or dy.dtype is not y.node.dtype:
                    dy = broadcast_to(cast(np.zeros(()) if dy is None else dy, y.dtype), y.shape)
                self.by_node[y.node] = dy
        return out

    def derivatives(self, x: Tensor, below_order: float = np.inf) -> np.ndarray:
        """The value of x and its directional derivatives, stacked along a new first axis."""
        rows = self._rows(x._borrow(), below_order)
        return np.concatenate([np.reshape(row, (-1, *x.shape)) for row in rows])

    def _rows(self, value: Value, below_order: float) -> Iterator[Value]:
        if not isinstance(value, Box):
            yield value
            return
        yield from self._rows(value.value, below_order)
        if below_order > 1 and isinstance(value, ForwardBox | ReverseBox):
            tangent = value.tangent if isinstance(value, ForwardBox) else self.of(value)
            yield from self._rows(tangent, below_order - 1)


_log: ContextVar[BranchLog | None] = ContextVar("branch_log", default=None)
_tangents: ContextVar[Tangents | None] = ContextVar("tangents", default=None)
_watchers, _lock = Counter[Trace](), threading.Lock()


def _process(trace: Trace, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
    """What `trace.process` is while a solver watches."""
    log, tangents, process = _log.get(), _tangents.get(), type(trace).process
    if (log is None and tangents is None) or trace.finished or trace.level < paused_below.get():
        return process(trace, op, args, params)
    if op.formula is not None:
        return op.formula(*args, **params)
    token = _log.set(None)  # the op goes on to the traces further out, and is logged only once
    try:
        if tangents is not None and op.differentiable and isinstance(trace, ReverseTrace):
            out = tangents.run(trace, op, args, params)
        else:
            out = process(trace, op, args, params)
    finally:
        _log.reset(token)
    if log is not None and op.name in log.names:
        log.note(op, args, params, out)
    return out


@contextmanager
def _watching(variable: ContextVar[Any], watcher: Any) -> Iterator[Any]:
    """Override `process` on the running traces for a block, so other code pays nothing for it."""
    traces = [x for x in (TAPE, *running.get()) if isinstance(x, ReverseTrace | ForwardTrace)]
    traces, token = traces if watcher is not None else [], variable.set(watcher)
    with _lock:  # all threads share the tape
        for trace in traces:
            _watchers[trace] += 1
            vars(trace)["process"] = functools.partial(_process, trace)
    try:
        yield watcher
    finally:
        variable.reset(token)
        with _lock:
            for trace in traces:
                _watchers[trace] -= 1
                if not _watchers[trace]:
                    del _watchers[trace], vars(trace)["process"]


def count_transforms() -> int:
    """How many derivatives the running transforms are taking."""
    traces = [x for x in running.get() if isinstance(x, ReverseTrace | ForwardTrace)]
    return sum(trace.level >= paused_below.get() for trace in traces)


def logging_branches(log: BranchLog | None) -> Any:
    """A block whose branches go to `log`, and not to that of a solver further out."""
    return _watching(_log, log)


@contextmanager
def tracking_tangents() -> Iterator[Tangents]:
    """A block that yields the `Tangents` of its ops. Nested solvers share one direction."""
    with _watching(_tangents, _tangents.get() or Tangents()) as found, np.errstate(all="ignore"):
        yield found


def log_inner_solve(pieces: frozenset[Any], examples: Sequence[Branch]) -> None:
    """Tell a solver further out which combinations of branches an inner solver has met."""
    if (log := _log.get()) is not None:
        traced = [x for branch in examples for x in branch.args if isinstance(x, Box)]
        log.append(Branch(INNER_SOLVER, traced, np.array(hash(pieces))))
