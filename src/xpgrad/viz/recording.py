"""`record`: attach values, gradients and module names to the tape's nodes, for the pictures."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Self

import numpy as np

from xpgrad.autodiff.backward import backward
from xpgrad.autodiff.borrowed import unborrowed
from xpgrad.autodiff.modes import TAPE_PAUSED, run_paused
from xpgrad.autodiff.multiple_results import ResultCotangents, ResultOf
from xpgrad.autodiff.reverse import TAPE, Node, ReverseTrace
from xpgrad.core.autocast import caster
from xpgrad.core.boxes import Box, Value, innermost
from xpgrad.core.dtypes import dtype_of
from xpgrad.core.errors import GradientError
from xpgrad.core.op import Op
from xpgrad.dropin.shadows import SHADOWS
from xpgrad.ops.composite import Composite
from xpgrad.ops.creation import full_like
from xpgrad.ops.elementary import conjugate
from xpgrad.ops.indexing import Cell, SparseCotangent, read, write
from xpgrad.ops.linear import unbroadcast
from xpgrad.ops.pointwise import cast
from xpgrad.tensors.tape import node_of
from xpgrad.tensors.tensor import Tensor
from xpgrad.viz.array_preview import MAX_LISTED, Preview
from xpgrad.viz.observers import (
    Call,
    ModuleNames,
    Observer,
    name_of,
    note_on,
    tensors_in,
    unwrapped,
    watching_rules,
)
from xpgrad.viz.scopes import Enclosure, LoopTracker, user_frames

MAX_OPS = 100_000


@dataclass(eq=False)
class Constant:
    """An array that no gradient goes to. `scope` is where it first showed up."""

    array: Value
    preview: Preview
    scope: Enclosure | None
    variable: str = ""


@dataclass(eq=False)
class Record:
    """One op as it ran. An argument is a `Preview`, a `Constant`, a Python number or None."""

    args: list[Any]
    out: Preview
    saved: list[Value]
    scope: Enclosure | None
    seed: Value = None  # the result, if it is a scalar, from which a backward pass can start
    backward: BackwardRecord | None = None  # the latest backward pass that started at this op

    @property
    def values(self) -> list[Any]:
        return [x.preview if isinstance(x, Constant) else x for x in self.args]


@dataclass
class BackwardRecord:
    """The gradients of one backward pass. Keys are `node.order`, as nodes would form a cycle."""

    gradients: dict[int, Preview] = field(default_factory=dict)
    passed: dict[int, list[Any]] = field(default_factory=dict)

    def on_rule(self, rule: Call, node: Node, g: Value, saved: Any, parents: Any) -> Any:
        self.gradients[node.order], note_on(node).parents = _gradient(g), parents
        cotangents = list(rule(node, g, saved, parents))
        self.passed[node.order] = [
            _gradient(x) if type(x) in (Cell, ResultCotangents) else _raw(x) for x in cotangents
        ]
        return cotangents

    def passed_by(self, node: Node) -> list[Preview | None]:
        """What the node's rule gave each argument, in that argument's shape."""
        pairs = zip_longest(self.passed[node.order], parents_of(node))
        return [None if x is None or to is None else _in_full(x, to) for x, to in pairs]


def _gradient(cotangent: Any) -> Preview:
    """A cotangent as `.grad` would hold it."""
    return Preview(conjugate(innermost(unwrapped(cotangent))), now=type(cotangent) is Cell)


def _raw(cotangent: Any) -> Any:
    """The cotangent as raw arrays. Under `create_graph`, its boxes would keep the graph alive."""
    if type(cotangent) is SparseCotangent:
        value, path, indices = cotangent
        return SparseCotangent(innermost(value), path, list(map(innermost, indices)))
    return innermost(unwrapped(cotangent))


def _in_full(cotangent: Any, parent: Node) -> Preview:
    if isinstance(cotangent, Preview):
        return cotangent
    if type(cotangent) is SparseCotangent:
        cell = Cell(full_like(cotangent.value, 0, tuple(parent.shape)), exclusive=True)
        cell.write(*cotangent, add=True)
        return _gradient(cell)
    return _gradient(cast(unbroadcast(cotangent, tuple(parent.shape)), dtype_of(parent)))


class OneOp(Composite):
    """A function such as `mean` as one node of the tape. Backward differentiates its formula."""

    def __init__(self, name: str, formula: Call) -> None:
        self.name, self.formula, self.__doc__ = name, formula, None

    def save(self, values: list[Value], parents: Any) -> list[Value]:
        return values[:-1]

    def fused_forward(self, values: list[Value], params: dict[str, Any]) -> Value:
        return self.formula(*values, **params)

    def fused_backward(self, values: list[Value], params: dict[str, Any]) -> Any:
        return NotImplemented


def _as_one_op(name: str, call: Call, *args: Value, **params: Any) -> Value:
    """Under autocast the parts stay apart, as backward would rerun them in another precision."""
    if caster.get() is None and {x.trace for x in args if isinstance(x, Box)} == {TAPE}:
        return OneOp(name, call)(*args, **params)
    return call(*args, **params)


class record(Observer):
    """Keep what `graph`, `steps` and `layers` show. It lives as long as the loss does.

    >>> import xpgrad as xg
    >>> x = xg.tensor(3.0, requires_grad=True)
    >>> with xg.viz.record():
    ...     loss = xg.sin(x) * x
    >>> len(xg.viz.steps(loss))
    2
    """

    def __init__(self) -> None:
        self._names = ModuleNames()
        self._constants: dict[object, Constant] = {}
        self._leaves: dict[Value, Preview] = {}

    def __enter__(self) -> Self:
        self._loops = LoopTracker(None, sys._getframe(1))
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._names, self._constants, self._leaves = ModuleNames(), {}, {}

    @contextmanager
    def _within(self, scope: Enclosure) -> Iterator[None]:
        outer, self._loops = self._loops, LoopTracker(scope, sys._getframe(2))  # the `with` frame
        try:
            yield
        finally:
            self._loops = outer

    def _locate(self, args: Sequence[Value]) -> Enclosure | None:
        """The box in which the next op runs. Also names values after the user's variables."""
        frames = list(user_frames(self._loops.frame_id))[::-1]
        variables = [
            (name, SHADOWS[id(x)].tensor if id(x) in SHADOWS else x)
            for _, found in frames
            for name, x in found.items()
            if issubclass(type(x), Tensor | np.ndarray | np.floating) and name[0] not in "_."
        ]
        keys = {identity(x): name for name, x in reversed(variables)}
        for key, name in keys.items():
            if isinstance(key, Node) and not note_on(key).variable:
                key.note.variable = name
        for x in [x for x in args if hasattr(x, "dtype") and not TAPE.owns(x)]:
            if not (constant := self._constant(x)).variable:
                equal = (name for name, array in variables if _is_copy(x, array))
                constant.variable = keys.get(identity(x)) or next(equal, "")
        return self._loops.current(frames)

    def _constant(self, x: Value) -> Constant:
        """A small array is compared with its earlier value, as NumPy code may have refilled it."""
        array, known = innermost(x), self._constants.get(key := identity(x))
        if known is None or known.preview.size <= MAX_LISTED:
            preview = Preview(unborrowed(array), now=array.size <= MAX_LISTED)
            if known is None or known.preview.numbers.tobytes() != preview.numbers.tobytes():
                self._constants[key] = Constant(array, preview, self._loops.scope)
        return self._constants[key]

    def _argument(self, x: Value, now: bool) -> Any:
        if not hasattr(x, "dtype"):
            return x
        if not TAPE.owns(x):
            return Constant(x, Preview(x, now), self._loops.scope) if now else self._constant(x)
        if kept := record_of(x.node):
            return kept.out
        if x not in self._leaves:
            self._leaves[x] = Preview(x, now)
        return self._leaves[x]

    def on_module(self, call: Call, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._names.learn(module):
            for name, parameter in module._named(type(module)._own_parameters, ""):
                if (node := node_of(parameter)) is not None and node.op is None:
                    note_on(node).name = name
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        around = self._locate([x._share() for x in tensors if not x.requires_grad])
        scope = Enclosure(self._names.of(module), "module", around, type(module).__name__)
        if around and (outer := around.module()):
            outer.has_modules = True
        with self._within(scope):
            out = call(module, *args, **kwargs)
            nodes = list(map(node_of, tensors_in(out)))
        scope.order = next((node.order for node in nodes if node is not None), None)
        return out

    def on_scipy(self, call: Call, function: Any, args: Any, kwargs: Any) -> Any:
        """The user wrote none of the ops inside a call of SciPy, so they share one closed box."""
        if self._loops.scope and self._loops.scope.kind == "call":
            return call(function, args, kwargs)
        named = type(args[0]) if function.__name__.startswith("__") else function  # as in __init__
        with self._within(Enclosure(named.__name__, "call", self._locate([]))):
            return call(function, args, kwargs)

    def on_hot_loop(self, call: Call, *args: Any) -> None:
        """A native loop would be one node, so the loop stays in Python, where its ops show."""

    def on_matmul(self, call: Call, a: Value, b: Value) -> Value:
        return _as_one_op("matmul", call, a, b)

    def on_mean(self, call: Call, x: Value, axes: tuple[int, ...]) -> Value:
        return _as_one_op("mean", call, x, axes=axes)

    def on_stack(self, call: Call, arrays: Sequence[Value], axis: int) -> Value:
        axis %= len(arrays[0].shape) + 1
        return _as_one_op("stack", lambda *parts, axis: call(parts, axis), *arrays, axis=axis)

    def on_node(
        self, call: Call, trace: ReverseTrace, op: Op, args: Sequence[Value], params: Any
    ) -> Value:
        if trace is not TAPE:
            return call(trace, op, args, params)
        now = op is read or op is write  # a later write may reuse these two ops' memory
        scope = self._locate(args[now:])
        preview = [self._argument(x, now and not place) for place, x in enumerate(args)]
        with (
            self._within(Enclosure(name_of(op), "formula", scope)) if op.formula else nullcontext()
        ):
            out = call(trace, op, args, params)
        results = [y for y in (out if type(out) is tuple else [out]) if TAPE.owns(y)]
        if type(out) is tuple and results and type(results[0].node.op) is ResultOf:
            shared = results[0].node.parents[0]
            _keep(shared, preview, Preview(results[0]), scope)
            for y in results:
                _keep(y.node, [shared.note.record.out], Preview(y), scope, y)
        elif results and results[0].node.op is op and record_of(out.node) is None:
            _keep(out.node, preview, Preview(out, now), scope, out)
            if op is read:
                out.node.watched()  # otherwise backward skips views, and adds to the base
        return out

    def on_backward(self, call: Call, seeds: Any, /, *args: Any, **options: Any) -> Any:
        starts = [kept for node, _ in seeds if (kept := record_of(node)) is not None]
        if not starts or options.get("probing"):
            return call(seeds, *args, **options)
        watched = BackwardRecord()
        self._constants, self._leaves = {}, {}  # free the last step's values
        gradients = call(seeds, *args, **watching_rules(watched.on_rule, options))
        watched.gradients |= {node.order: Preview(unwrapped(g)) for node, g in gradients.items()}
        for kept in starts:
            kept.backward = watched
        return gradients


def _is_copy(x: Value, array: Value) -> bool:
    """Ops get copies of the user's NumPy arrays, so only the numbers show where they came from."""
    are_alike = isinstance(x, np.ndarray) and not isinstance(array, Tensor)
    return are_alike and x.dtype == array.dtype and np.array_equal(x, array)


def identity(x: Value) -> object:
    """What a value is known by: its node on the tape, or for a constant its place in memory."""
    if isinstance(x, Tensor):  # `_borrow` would run an op for a view
        x = x._cell.value if x._view is None else x._view.alias
    if TAPE.owns(x):
        return x.node
    x = innermost(x)
    return (x.ctypes.data, x.shape, x.strides) if isinstance(x, np.ndarray) else id(x)


def _keep(
    node: Any, args: list[Any], out: Preview, scope: Enclosure | None, box: Value = None
) -> None:
    seed = innermost(box) if all(n == 1 for n in node.shape) else None
    note_on(node).record = Record(args, out, node.saved, scope, seed)
    node.note.parents = node.parents


def record_of(node: Node) -> Record | None:
    return node.note.record if hasattr(node, "note") else None


def parents_of(node: Node) -> list[Any]:
    """The nodes of the op's arguments, which backward drops unless they were recorded."""
    return (hasattr(node, "note") and node.note.parents) or node.parents or []


def history(result: Node, call: str) -> list[Node]:
    """The node and all that it depends on, in the order in which they were made."""
    found, waiting = {result}, [result]
    while waiting:
        new = set(parents_of(waiting.pop())) - {None}
        waiting += [node for node in new if node not in found]
        found |= new
        if len(found) > MAX_OPS:
            raise ValueError(f"{call} shows at most {MAX_OPS:,} ops. Record a smaller computation.")
    return sorted(found, key=lambda node: -node.order)


def result_node(loss: Any, call: str, recorded: bool) -> Node:
    if not isinstance(loss, Tensor):
        raise TypeError(
            f"{call} takes a tensor, not a {type(loss).__name__}. For NumPy code, give the "
            f"function and its arguments: {call}(f, x)."
        )
    node = node_of(loss)
    if node is None:
        raise ValueError(
            f"{call} needs a tensor that requires grad. Set requires_grad=True on an input, and "
            "compute inside `with xg.viz.record():` and outside no_grad()."
        )
    if recorded and record_of(node) is None:
        raise NotRecordedError(
            f"{call} needs values that the tape drops. "
            "Compute the loss inside `with xg.viz.record():`."
        )
    return node


class NotRecordedError(GradientError, ValueError):
    """The loss, or its backward pass, was computed outside `record`."""


def backward_pass(nodes: list[Node], call: str) -> BackwardRecord:
    """The recorded pass from the last node. If there is none, run one that fills in no `.grad`."""
    kept = record_of(nodes[-1])
    assert kept is not None
    if kept.backward is None:
        is_real_number = kept.seed is not None and kept.out.dtype.kind != "c"
        if not is_real_number or any(node.op and node.op.communicates for node in nodes):
            raise NotRecordedError(
                f"{call} cannot start a backward pass from this {kept.out.type_text} by itself. "
                "Reduce it to one number, or call its backward() inside `with xg.viz.record():`."
            )
        freed = [(node, it) for node in nodes if (it := record_of(node)) and node.saved is None]
        for node, it in freed:
            node.saved, node.parents = it.saved, node.note.parents
        try:
            with record():
                seeds = [(nodes[-1], full_like(kept.seed, 1))]
                run_paused(TAPE_PAUSED, lambda: backward(seeds, retain=True))
        finally:
            for node, _ in freed:
                node.saved = node.parents = None
    assert kept.backward is not None
    return kept.backward
