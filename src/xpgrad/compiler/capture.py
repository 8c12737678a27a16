"""Capture: run a function once, and record each op that reaches a kernel.

The capture is a trace beneath the tape, so it sees plain ops, whichever transforms made them. It
boxes only the values that differ from call to call. Ops on all other values are recorded too, but
their results stay raw arrays, so that Python may branch on them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from xpgrad.compiler.shape_rules import result_shapes
from xpgrad.compiler.symbolic_builtins import symbolic_builtins
from xpgrad.core.adapters import ExtraKernel
from xpgrad.core.boxes import CAPTURE_LEVEL, Box, Shape, Trace, Value, is_number
from xpgrad.core.capture_api import capturing
from xpgrad.core.errors import CaptureError
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.op import Op
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.symbols import Scope, at_hints, computed, hint, map_symbols, pin, symbols_in
from xpgrad.core.trees import tree_map
from xpgrad.core.user_code import user_line
from xpgrad.ops.creation import transfer
from xpgrad.ops.indexing import write
from xpgrad.ops.pointwise import convert
from xpgrad.ops.scatter import duplicate
from xpgrad.ops.searching import DataShaped
from xpgrad.ops.threefry import random_bits
from xpgrad.tensors.tape import off_tape
from xpgrad.tensors.tensor import wrap_mutable
from xpgrad.transforms.common import TransformCall

COPYING = (duplicate, convert, transfer)  # the ops by which users' arrays become tensors

Expands = Callable[[Op, Sequence[Value], dict[str, Any]], bool]


def capture(
    function: Callable[..., Any],
    *inputs: Value,
    name: str = "capture",
    expands: Expands | None = None,
    scope: Scope | None = None,
    shapes: Sequence[Shape] = (),
) -> Graph:
    """The graph of a function of tensors, from one call on these raw arrays.

    Any other array that the function uses becomes a constant, so state that is to change between
    replays must be among the inputs. Where `expands(op, args, params)` is true of an op that has a
    formula, the graph gets the formula's steps. Errors call the capture `name`. With a `scope`,
    `shapes` gives each input's shape with symbols for the lengths that may change.

    >>> import numpy as np, xpgrad as xg
    >>> print(capture(xg.grad(lambda x: xg.sin(x) * 3), np.array(1.0)))  # doctest: +ELLIPSIS
    x0: float64[] = input
    v0: float64[] = sin(x0)
    ...
    """
    if (outer := capturing.get()) is not None:
        raise CaptureError(f"{name} cannot start while {outer.name} is recording.")
    trace = Capture(name, expands)
    graph = trace.graph
    graph.inputs = list(map(Var.like, inputs))
    if scope is not None:
        trace.scope, function = scope, symbolic_builtins(scope.is_exported)(function)
        for var, shape in zip(graph.inputs, shapes, strict=True):
            var.shape = shape
    arguments = [
        wrap_mutable(CaptureBox(x, trace, var)) for x, var in zip(inputs, graph.inputs, strict=True)
    ]
    token = capturing.set(trace)

    def with_variables_out() -> None:
        graph.outputs = tree_map(output, function(*arguments))

    def output(leaf: object) -> Var:
        return trace.operand(off_tape(call._output(leaf), name))

    try:
        call = TransformCall(inputs)
        call.run(trace, with_variables_out, (), {}, has_aux=False)
    finally:
        capturing.reset(token)
        trace.close()
        if scope is not None:
            scope.is_recording = False
    return graph if scope is None else graph.with_symbols()


class CaptureBox(Box):
    """A value that depends on the inputs, or on the random stream."""

    __slots__ = ("__weakref__", "is_real", "var")

    def __init__(self, value: Value, trace: Trace, var: Var) -> None:
        self.value, self.trace, self.var, self.is_real = value, trace, var, True

    @property
    def shape(self) -> Shape:
        """Symbolic lengths, as long as the capture records."""
        return tuple(self.value.shape) if self.trace.finished else self.var.shape


class Capture(Trace):
    """The trace that appends each op to `graph`."""

    communicates = False

    def __init__(self, name: str, expands: Expands | None) -> None:
        super().__init__()
        self.name, self.level, self.expands = name, CAPTURE_LEVEL, expands
        self.graph = Graph()
        self.scope: Scope | None = None  # if numbers and lengths may be symbols
        self.known: dict[int, tuple[Var, Value]] = {}  # raw arrays by id, kept alive here

    def close(self) -> None:
        """Drop the graph, which a box that the function has stored would otherwise keep alive."""
        self.graph, self.known = Graph(), {}

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        if self.finished:
            return op(*map(self._unboxed, args), **params)
        if op.formula is not None and self.expands and self.expands(op, args, params):
            return op.formula(*args, **params)
        if isinstance(op, DataShaped) and any(map(self.owns, args)):
            message = (
                f"The shape of the result of {op.name} depends on the data, as in x[mask], so "
                f"{self.name} cannot record it. Use xg.where(mask, x, 0) instead."
            )
            raise sticky(CaptureError(message))
        if op is write:
            params = params | {"reuse": False}  # a later pass decides what works in place
        if op in COPYING and not isinstance(args[0], Box) and id(args[0]) not in self.known:
            args = (unrecorded(duplicate, args[0]),)  # the user may refill this array later
        return self._record(op, op, *args, **params)

    def recording(self, find: Callable[[list[Value]], Any], values: list[Value]) -> Any:
        """The fused kernels that `find` gives for the raw values, wrapped to record their calls."""
        return _RecordingKernels(self, unrecorded(find, [self._unboxed(x) for x in values]))

    def _record(
        self, op: Op | ExtraKernel, function: Callable[..., Any], /, *args: Value, **params: Any
    ) -> Any:
        if any(isinstance(x, Box) and x.trace is not self for x in args):  # of an earlier capture
            args = tuple([x.value if isinstance(x, Box) and x.trace.finished else x for x in args])
        symbols = self.scope and symbols_in((args, params))
        run = partial(at_hints, function) if symbols else function
        out = unrecorded(run, *map(self._unboxed, args), **params)
        if symbols and is_number(out):
            return unrecorded(computed, partial(function, **map_symbols(pin, params)), *args)
        if out is NotImplemented or is_number(out):
            return out
        if isinstance(op, ExtraKernel) and op.role == "backward":
            # A kernel may return a gradient for an absent bias, whose shape no rule could infer.
            out = [None if x is None else dx for x, dx in zip(args[1:], out, strict=False)]
        variables = tree_map(Var.like, out)
        operands = tuple(map(self.operand, args))
        if self.scope is not None:
            _infer_shapes(Instruction(op, operands, params, variables))
        self.graph.steps.append(
            Instruction(op, operands, params, variables, str(user_line() or ""))
        )
        if op is random_bits or symbols or any(map(self.owns, args)):
            return tree_map(self.box, out, variables)
        tree_map(lambda x, var: self.known.update({id(x): (var, x)}), out, variables)
        return out

    def box(self, value: Value, var: Var) -> CaptureBox:
        return CaptureBox(value, self, var)

    def _unboxed(self, value: Value) -> Value:
        return value.value if self.owns(value) else value

    def operand(self, value: Value) -> Any:
        """The graph's variable for an array. An array that no step has made becomes a constant."""
        if value is None or is_number(value):
            return value
        if self.owns(value):
            return value.var
        if id(value) not in self.known:
            var = Var.like(value)
            self.known[id(value)], self.graph.constants[var] = (var, value), value
        return self.known[id(value)][0]

    # The rest of `core.capture_api.ActiveCapture`. `frontend/recording.py` overrides these.

    def guard_bool(self, flag: CaptureBox, only_to_refuse: bool) -> bool:
        if not only_to_refuse:
            message = (
                "This linear algebra or SciPy routine chooses its steps by the values, so "
                f"{self.name} cannot record it as one graph."
            )
            raise sticky(CaptureError(message))
        return bool(flag.value)

    def guard_finite(self, value: CaptureBox) -> bool:
        return True

    def draw(self, generator: Any, blocks: int) -> tuple[Value, ...]:
        return unrecorded(generator._advance, blocks)

    def repeat(self, method: Callable[..., Any], owner: Any, args: Any, kwargs: Any) -> Any:
        return method(owner, *args, **kwargs)

    def hyperparameter_inputs(self, optimizer: Any, group: Any, state: Any, args: Any) -> Any:
        return args

    def scalar_input(self, owner: Any, attribute: str, power: int, like: Any) -> Any:
        return getattr(owner, attribute) if power > 0 else 1 / getattr(owner, attribute)

    def fall_back(self, reason: str) -> None:
        pass

    def is_unguarded(self, owner: object) -> bool:
        return False

    def lets_branch(self) -> bool:
        return False

    def lets_read(self) -> bool:
        """Whether this thread may read the value in one of the boxes."""
        return False


def _infer_shapes(step: Instruction) -> None:
    """Give the results symbolic shapes. Where no rule can, fix the operands' lengths instead."""
    symbols = symbols_in([step.args, step.params, [x.shape for x in step.reads]])
    if not symbols:
        return
    shapes = result_shapes(step.op, step.args, step.params, step.out)
    if map_symbols(hint, shapes) != [x.shape for x in step.results]:
        for symbol in symbols:
            pin(symbol)
        return
    for x, shape in zip(step.results, shapes, strict=True):
        # Lengths 0 and 1 change what broadcasts and what is empty, so they are never symbols.
        x.shape = tuple([n if n > 1 else 1 if n == 1 else 0 for n in shape])


class _RecordingKernels(Mapping[Op | ExtraKernel, Callable[..., Any]]):
    def __init__(self, trace: Capture, kernels: dict[Op | ExtraKernel, Callable[..., Any]]) -> None:
        self.trace, self.kernels = trace, {} if trace.expands else kernels

    def __getitem__(self, key: Op | ExtraKernel) -> Callable[..., Any]:
        return partial(self.trace._record, key, self.kernels[key])

    def __iter__(self) -> Iterator[Op | ExtraKernel]:
        return iter(self.kernels)

    def __len__(self) -> int:
        return len(self.kernels)


def unrecorded(function: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
    """Call with recording off, so that the ops inside a kernel do not become steps too."""
    token = capturing.set(None)
    try:
        return function(*args, **params)
    finally:
        capturing.reset(token)
