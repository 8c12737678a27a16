"""A program that is launched as one CUDA graph.

A CUDA graph holds fixed addresses. Inputs whose address stays the same, such as parameters, are
used in place. Inputs whose address changes, such as batches, are copied into the graph's buffers.
"""

import threading
from dataclasses import replace

from xpgrad.adapters.cupy import libraries
from xpgrad.adapters.cupy.copies import copy_all
from xpgrad.adapters.cupy.graphs import CapturedGraph, is_capturing
from xpgrad.adapters.cupy.layouts import empty_in, order_of
from xpgrad.compiler.cuda.launches import LaunchSequence, can_hold, is_update, may_raise
from xpgrad.compiler.cuda.passes import for_gpu
from xpgrad.compiler.cuda.printer import launches_in_c_order, source_of
from xpgrad.compiler.interpreter import Description, Program
from xpgrad.compiler.passes.effects import communicates, is_view
from xpgrad.compiler.passes.fusion import fused
from xpgrad.core.adapters import Device
from xpgrad.core.boxes import Array, Value
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.graph import Graph, Instruction, ScalarInput
from xpgrad.core.trees import Tree, tree_fill, tree_leaves
from xpgrad.ops.threefry import random_bits

MOVING_CALLS = 16  # an input whose address changes twice within this many calls gets a buffer
STABLE_CALLS = 64  # an input loses its buffer after this many calls at one address
# Thrust waits for the GPU, and cuFFT's plans have memory that a graph would not keep.
UNCAPTURABLE = ("argsort", "fft")


class CudaProgram(Program):
    """The first call launches kernels one by one, which compiles them. The second is captured."""

    def __init__(
        self, graph: Graph, donated: dict[int, int], gpu: Device, any_size: bool = False
    ) -> None:
        super().__init__(graph, donated)
        self.gpu, self._lock, self._any_size = gpu, threading.Lock(), any_size
        first, rest = _split(graph, gpu)
        self._first = Program(first, {}) if first.outputs else None
        self._rest = for_gpu(rest, {graph.inputs[i] for i in donated}, gpu)
        made = dict(zip(first.outputs, range(len(graph.inputs), 1 << 62), strict=False))
        leaves = tree_leaves(graph.outputs)
        self._elsewhere = {
            k: made[x] for k, x in enumerate(leaves) if x.device is not gpu and x in made
        }
        self._places = [k for k in range(len(leaves)) if k not in self._elsewhere]
        self._rest.outputs = [leaves[k] for k in self._places]
        self._donations = {j: i for i, k in donated.items() for j in _found(self._places, k)}
        self._replay: _Replay | None = None

    def __call__(self, *inputs: Value) -> Tree:
        import cupy

        with self._lock, cupy.cuda.Device(int(self.gpu.handle)), ignore_fp_errors():
            if self._replay is None:
                self.graph.check(inputs)
                self._replay = _Replay(
                    LaunchSequence(self._rest, self._donations, self.gpu, self._any_size)
                )
            values = [*inputs, *(self._first(*inputs) if self._first else ())]
            outputs = dict(zip(self._places, self._replay(values), strict=True))
        for k, place in self._elsewhere.items():
            outputs[k] = values[place].copy()
        return tree_fill(self.graph.outputs, [outputs[k] for k in range(len(outputs))])

    def describe(self) -> Description:
        replay, graph = self._replay, self._rest
        reason = replay.fallback_reason if replay else _fallback_reason(graph, self.gpu)
        printed = [launch for launch, _ in replay.launches.printed.values()] if replay else []
        return Description(
            graph,
            f"plain CUDA launches, since {reason}" if reason else "one CUDA graph",
            source_of(printed or launches_in_c_order(graph)),
            replay.captured.size if replay and replay.captured else 0,
            [step for step in graph.steps if step.op is not fused and not is_view(step)],
        )


def _found(places: list[int], place: int) -> list[int]:
    return [places.index(place)] if place in places else []


def _split(graph: Graph, gpu: Device) -> tuple[Graph, Graph]:
    """Split off the steps that run before the CUDA graph, such as uploads, from the rest."""
    known, first, rest = {*graph.inputs, *graph.constants}, [], []
    for step in graph.steps:
        if (
            _uses_other_device(step, gpu)
            and known.issuperset(step.reads)
            and not communicates(step)
        ):
            known.update(step.results)
            first.append(step)
        else:
            rest.append(step)
    leaves = tree_leaves(graph.outputs)
    needed = {*leaves, *(x for step in rest for x in step.reads)}
    passed = [x for step in first for x in step.results if x in needed]
    return (
        replace(graph, steps=first, outputs=passed),
        Graph([*graph.inputs, *passed], graph.constants, rest, leaves),
    )


def _uses_other_device(step: Instruction, gpu: Device) -> bool:
    arrays = [x for x in (*step.reads, *step.results) if not isinstance(x, ScalarInput)]
    return any(x.device is not gpu for x in arrays)


def _fallback_reason(graph: Graph, gpu: Device) -> str:
    """Why the graph cannot be captured, as far as can be told without trying."""
    for step in graph.steps:
        reads_from_gpu = step.op in (fused, random_bits) or is_update(step)
        if communicates(step):
            return f"{step.name} waits for other processes"
        if _uses_other_device(step, gpu):
            return f"{step.name} uses another device"
        if any(isinstance(x, ScalarInput) for x in step.reads) and not reads_from_gpu:
            return f"{step.name} takes a number that changes"
        if may_raise(step) or any(word in step.name for word in UNCAPTURABLE):
            return f"{step.name} may wait for the GPU"
    if any(x.device is not gpu for x in tree_leaves(graph.outputs)):
        return "a result is on another device"
    return ""


class _Replay:
    def __init__(self, launches: LaunchSequence) -> None:
        self.launches, graph = launches, launches.graph
        self.fallback_reason = _fallback_reason(graph, launches.gpu)
        self.read = {x for step in graph.steps for x in step.reads} | set(launches.outputs)
        self.watched = [
            i
            for i, x in enumerate(graph.inputs)
            if x.device is launches.gpu and not isinstance(x, ScalarInput)
            if x in self.read or x in launches.donated
        ]
        self.calls, self.tf32, self.stream = 0, libraries.allow_tf32, None
        self.layouts: dict[int, tuple[object, ...]] = {}  # each input's latest layout and address
        self.moved_at: dict[int, int] = {}
        self.moving: set[int] = set()
        self.buffers: dict[int, Array] = {}
        self.captured: CapturedGraph | None = None
        self.results: list[Array | int] = []  # an int is the input that the graph updates in place

    def __call__(self, inputs: list[Value]) -> list[Value]:
        self._follow_stream()
        is_new = self._has_changed(inputs)
        self.launches.set_numbers(inputs)
        if is_new or self.fallback_reason or is_capturing():
            self.captured, self.buffers, self.results = None, {}, []
            return self.launches.run(inputs)
        if self.captured is None and not self._capture(inputs):
            return self.launches.run(inputs)
        assert self.captured is not None
        variables = self.launches.graph.inputs
        copy_all((x, inputs[i]) for i, x in self.buffers.items() if variables[i] in self.read)
        self.captured.launch()
        outputs = [self._destination(k, x, inputs) for k, x in enumerate(self.results)]
        copy_all(
            pair for pair in zip(outputs, self.results, strict=True) if type(pair[1]) is not int
        )
        return outputs

    def _destination(self, place: int, result: Array | int, inputs: list[Value]) -> Value:
        """Where to copy a result for the caller, since the next launch overwrites the graph's."""
        if isinstance(result, int):
            return inputs[result]
        donated_input = self.launches.donations.get(place)
        if donated_input is not None and can_hold(inputs[donated_input], result):
            return inputs[donated_input]  # a stable address lets the graph use this input in place
        return empty_in(order_of(result), result)

    def _follow_stream(self) -> None:
        """Make the current stream wait for the previous call's, since calls share buffers."""
        import cupy

        stream = cupy.cuda.get_current_stream()
        if self.stream is not None and self.stream.ptr != stream.ptr and not is_capturing():
            stream.wait_event(self.stream.record())
        self.stream = stream

    def _has_changed(self, inputs: list[Value]) -> bool:
        """Track the inputs' addresses. True if kernels or plans must be made before a capture."""
        self.calls += 1
        is_new = self.calls == 1 or self.tf32 != libraries.allow_tf32
        self.tf32 = libraries.allow_tf32
        for i in self.watched:
            x = inputs[i]
            layout = x.shape, x.dtype, x.data.device_id, x.strides, x.data.ptr
            before = self.layouts.get(i, ())
            if layout == before:
                if i in self.moving and self.calls - self.moved_at[i] > STABLE_CALLS:
                    self.moving.remove(i)
                    self.captured = None
                continue
            if layout[:3] != before[:3]:
                self.launches.graph.check(inputs)
            self.layouts[i] = layout
            if i not in self.moving:
                if self.calls - self.moved_at.get(i, -MOVING_CALLS) < MOVING_CALLS:
                    self.moving.add(i)
                self.captured = None
            self.moved_at[i] = self.calls
        return is_new

    def _capture(self, inputs: list[Value]) -> bool:
        self.results, self.buffers = [], {}
        buffers = {i: empty_in(order_of(inputs[i]), inputs[i]) for i in self.moving}
        static = [buffers.get(i, x) for i, x in enumerate(inputs)]
        try:
            self.captured = CapturedGraph(lambda: self.launches.run(static))
        except (RuntimeError, MemoryError) as error:  # nothing has run, so nothing has changed
            self.fallback_reason = f"the capture failed ({error})"
            return False
        bound = {id(inputs[i]): i for i in self.watched if i not in buffers}
        self.buffers = buffers
        self.results = [bound.get(id(x), x) for x in self.captured.take_result()]
        return True
