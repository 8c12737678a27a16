"""A compiled program that runs in C, and returns to Python only for ops that have no C version."""

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from operator import call as called
from typing import Any

import numpy as np

from xpgrad.adapters.numpy import buffer_pool
from xpgrad.adapters.numpy.build import BuildError
from xpgrad.adapters.numpy.native import builtin
from xpgrad.adapters.numpy.products import SMALL_WEIGHT
from xpgrad.compiler.cpu.bfloat16 import widen_bfloat16
from xpgrad.compiler.cpu.buffer_assignment import Placement
from xpgrad.compiler.cpu.call_table import PYTHON_FLOAT, PYTHON_INT, READ, WRITTEN, CallTable
from xpgrad.compiler.cpu.calls import CCall
from xpgrad.compiler.cpu.epilogues import with_epilogues
from xpgrad.compiler.cpu.expressions import fits
from xpgrad.compiler.cpu.lowering import Lowering
from xpgrad.compiler.cpu.views import StridedView, allocated, like
from xpgrad.compiler.interpreter import Description, Program
from xpgrad.compiler.passes.basic import prune
from xpgrad.compiler.passes.decompose import expand
from xpgrad.compiler.passes.effects import claim_memory, is_view, must_run, read_in_place
from xpgrad.compiler.passes.fusion import MAX_STEPS, fuse, fused
from xpgrad.compiler.passes.simplify import simplify
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import float32, float64, ignore_fp_errors, is_bfloat16
from xpgrad.core.graph import Graph, Instruction, ScalarInput, Var
from xpgrad.core.symbols import Scope
from xpgrad.core.trees import tree_fill, tree_leaves

MAX_LINES = 1500  # lines of distinct loops, which take the C compiler a second or two
ALWAYS_EXPANDED = (
    "relu_backward", "tanh_backward", "masked_scale", "batch_norm", "channel_moments",
    "squared_distance", "prelu", "tanh_double_backward",
)  # fmt: skip


class CpuProgram(Program):
    """A graph's C program. It is generated at the first call, for those inputs' memory layouts.

    If the graph has symbols, the table of calls is computed from their values. The compiler's own
    tests of a symbol become guards in `scope`, and `accepts` says whether those hold.
    """

    def __init__(self, graph: Graph, donated: dict[int, int], scope: Scope | None = None) -> None:
        super().__init__(graph, donated)
        self._scope = scope
        self._evaluate: Any = scope and scope.function([])  # the guards of the passes so far
        self._native: Any = None  # False if the graph runs as NumPy calls instead
        self._busy = threading.Lock()

    def __call__(self, *inputs: Value) -> Any:
        if self._busy.acquire(False):  # there is one arena, so a second thread uses array calls
            try:
                if native := self._native or self._generate(inputs):
                    return native.run(inputs)
            finally:
                self._busy.release()
        return super().__call__(*inputs)

    def accepts(self, values: Sequence[Any]) -> bool:
        if self._native:
            return self._native.evaluate(*values) is not None
        return self._evaluate(*values) is not None

    def describe(self) -> Description:
        if not (native := self._native or self._generate(None)):
            return super().describe()
        source = f"{native.table.source}\n{native.table.listing()}"
        instrs = [call.instr for _, call in native.in_python]
        return Description(native.graph, "generated C", source, native.arena_bytes, instrs)

    def _generate(self, inputs: Sequence[Value] | None) -> Any:
        if self._native is not None:
            return self._native
        views = [allocated(x.shape, x.dtype) for x in self.graph.inputs]
        if inputs is not None:
            self.graph.check(inputs)
            for i, x in enumerate(inputs):
                if type(x) is np.ndarray:
                    views[i] = allocated(views[i].shape, views[i].dtype, like(x).order)
        with ignore_fp_errors():
            graph = _fused(self.graph, self.donated)
            lowered = Lowering(graph, views)
        in_python = sum(call.is_python for call in lowered.calls)
        if 2 * in_python > sum(not is_view(instr) for instr in self.graph.steps):
            self._native = False  # copying all those results into the arena would be a net loss
            return False
        outputs = [lowered.views[x] for x in tree_leaves(graph.outputs)]
        placement = Placement(with_epilogues(lowered.calls), views, outputs, self.donated)
        try:
            self._native = (
                _Native(graph, placement, self.donated)
                if self._scope is None
                else _SymbolicNative(graph, placement, self.donated, self._scope)
            )
        except BuildError as error:
            self._native = False
            message = f"A compiled function runs on NumPy calls, which is slower: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        return self._native


def _fused(graph: Graph, donated: dict[int, int]) -> Graph:
    """Decompose and fuse. If that gives too much C, retry with shorter loops, which repeat more."""
    graph = widen_bfloat16(expand(graph, _is_better_expanded))
    graph = prune(simplify(read_in_place(graph)), must_run)
    for most_steps in (MAX_STEPS, 6, 2, 1):
        found = fuse(graph, fits, most_steps)
        bodies = {
            _structure(instr.params["loop"].body) for instr in found.steps if instr.op is fused
        }
        if sum(len(body) + 8 for body in bodies) <= MAX_LINES:
            break
    return claim_memory(found, {graph.inputs[i] for i in donated})


def _structure(body: Graph) -> tuple[Any, ...]:
    numbers = {x: i for i, x in enumerate(body.variables())}
    return tuple(
        (s.op, s.results[0] in body.outputs, *map(numbers.get, s.reads)) for s in body.steps
    )


def _is_better_expanded(instr: Instruction) -> bool:
    """Whether decomposing pays. It does not where a C kernel does the whole op in one pass."""
    x = instr.args[0]
    if not isinstance(x, Var):
        return False
    if is_bfloat16(x.dtype):
        return instr.name in ("relu_backward", "tanh_backward", "sigmoid", "channel_moments")
    if {var.dtype for var in instr.reads if var.dtype.kind != "b"} not in ({float32}, {float64}):
        return False
    if x.dtype == float64:
        return instr.name not in ("batch_norm", "channel_moments")  # no wider dtype to sum in
    return instr.name.startswith(ALWAYS_EXPANDED) or (
        instr.name == "affine" and instr.args[1].size < SMALL_WEIGHT and x.size == x.shape[-1]
    )


class _Native:
    def __init__(self, graph: Graph, placement: Placement, donated: dict[int, int]) -> None:
        self.graph, self.placement = graph, placement
        self.kinds = [_kind(x, i in donated) for i, x in enumerate(graph.inputs)]
        self.results = placement.slots[len(graph.inputs) :]
        self.table = CallTable(placement, self.kinds + [WRITTEN] * len(self.results))
        self.arena, self.arena_bytes = np.empty(0, np.uint8), 0
        self.in_python = [(i, x) for i, x in enumerate(self.placement.calls) if x.is_python]
        self.is_flat = graph.outputs == tree_leaves(graph.outputs)
        self.replay, self.bind = builtin("replay"), builtin("bind_values")
        if not graph.symbols:
            self.allocate(placement.arena_size, [])

    def allocate(self, arena_bytes: int, words: list[int]) -> None:
        """Provide the arena, complete the table, and prepare to make the results."""
        if arena_bytes > self.arena.size:  # growing by half at least makes growth rare
            self.arena = buffer_pool.pool.lasting(max(arena_bytes, self.arena.size * 3 // 2))
        self.arena_bytes = arena_bytes
        self.table.fill(words, self.arena)
        self.makers = [_maker(self.sized(x)) for x in self.results]

    def sized(self, x: Any) -> Any:
        """A view, an offset or an instruction, with numbers in place of its symbols."""
        return x

    def run(self, inputs: Sequence[Value]) -> Any:
        if len(inputs) != len(self.kinds):
            self.graph.check(inputs)
        values, table, start = [*inputs, *map(called, self.makers)], self.table.address, 0
        while misfit := self.bind(values, table):
            values[misfit - 1] = self.fitted(misfit - 1, values[misfit - 1], inputs)
        if self.in_python:
            with ignore_fp_errors():
                for stop, call in self.in_python:
                    if start < stop and (failed := self.replay(table, start, stop)):
                        self.fail(failed - 1, values)
                    for view, result in zip(call.args, self.by_adapter(call, values), strict=True):
                        self.array(view, values)[...] = result
                    start = stop + 1
        if failed := self.replay(table, start, len(self.placement.calls)):
            self.fail(failed - 1, values)
        outputs = [values[slot] for slot in self.placement.outputs]
        return outputs if self.is_flat else tree_fill(self.graph.outputs, outputs)

    def fitted(self, slot: int, value: Value, inputs: Sequence[Value]) -> Value:
        """Convert an input to the type and memory layout that the program was generated for."""
        view, is_number = self.sized(self.placement.slots[slot]), self.kinds[slot] >= PYTHON_FLOAT
        if is_number and isinstance(value, int | float):
            return float(value) if self.kinds[slot] == PYTHON_FLOAT else int(value)
        given = (value.shape, value.dtype) if isinstance(value, np.ndarray | np.generic) else None
        if is_number or given != (view.shape, view.dtype):
            self.graph.check(inputs)
            raise ValueError(f"This program takes NumPy's arrays, not {type(value).__name__}.")
        copy = _maker(view)()
        copy[...] = value
        return copy

    def array(self, view: StridedView, values: list[Value]) -> Value:
        buffer, view = view.buffer, self.sized(view)
        if buffer.contents is not None:
            return view.on(buffer.contents)
        if buffer in self.placement.offsets:
            return view.on(self.arena, self.sized(self.placement.offsets[buffer]))
        slot = self.placement.slot_of[buffer]
        whole, value = self.sized(self.placement.slots[slot]), values[slot]
        return value if view[1:] == whole[1:] else view.on(value.transpose(whole.order))

    def by_adapter(self, call: CCall, values: list[Value]) -> list[Value]:
        assert call.instr is not None
        pairs = zip(call.instr.args, call.operands, strict=True)
        known = {x: self.array(view, values) for x, view in pairs if isinstance(x, Var)}
        self.sized(call.instr).run(known)
        return [known[x] for x in call.instr.results]

    def fail(self, number: int, values: list[Value]) -> None:
        """Raise the error of a failed call. Rerunning it in Python gives eager code's message."""
        call = self.placement.calls[number]
        if call.can_fail:
            self.by_adapter(call, values)
        raise MemoryError(f"The kernel {call.function} could not get its working memory.")


class _SymbolicNative(_Native):
    """Before a call with other values than the last, this computes the table's words anew."""

    def __init__(
        self, graph: Graph, placement: Placement, donated: dict[int, int], scope: Scope
    ) -> None:
        super().__init__(graph, placement, donated)
        self.scalars = [x for x in self.table.constants if x.symbol is not None]
        self.names = list(scope.variables)
        self.values: Sequence[Any] | None = None  # the symbols' values in the table now
        wanted = [*scope.variables.values(), *(x.symbol for x in self.scalars), *self.table.symbols]
        self.evaluate = lru_cache(64, typed=True)(scope.function([*wanted, placement.arena_size]))

    def sized(self, x: Any) -> Any:
        if type(x) is not StridedView:
            return x if type(x) is int else x.at(self.numbers)
        numbers: Any = (x.offset, *x.shape, *x.strides)
        offset, *both = [n if type(n) is int else n.at(self.numbers) for n in numbers]
        ndim = len(x.shape)
        return StridedView(x.buffer, offset, tuple(both[:ndim]), tuple(both[ndim:]), x.dtype)

    def run(self, inputs: Sequence[Value]) -> Any:
        values = inputs[len(self.kinds) :]
        if self.scalars or values != self.values:  # 0.0 == -0.0, so scalars are always entered
            self.values, find = None, self.evaluate.__wrapped__ if self.scalars else self.evaluate
            *found, arena_bytes = find(*values)
            rest = iter(found)
            self.numbers = dict(zip(self.names, rest, strict=False))
            for buffer, number in zip(self.scalars, rest, strict=False):
                with ignore_fp_errors():
                    buffer.contents[0] = number
            self.allocate(arena_bytes, list(rest))
            self.values = values
        return super().run(inputs[: len(self.kinds)])


def _kind(x: Var, is_donated: bool) -> int:
    if isinstance(x, ScalarInput):
        return PYTHON_FLOAT if x.dtype == float64 else PYTHON_INT
    return WRITTEN if is_donated else READ


def _maker(view: StridedView) -> Callable[[], np.ndarray]:
    """A function that gives a new array, laid out as this view is."""
    if view.size * view.dtype.itemsize >= buffer_pool.SMALLEST:
        return lambda: view.on(buffer_pool.empty((view.size,), view.dtype))
    if len(view.shape) < 2 or view.is_dense:
        return partial(np.empty, view.shape, view.dtype)
    return lambda: np.ndarray(view.shape, view.dtype, None, 0, view.strides)
