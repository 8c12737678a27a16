"""A program that is launched as one CUDA graph.

A CUDA graph holds addresses. So it works in place on the inputs that stay where they are, as
parameters do, and has buffers of its own for those that move, as batches do.
"""

import threading
from dataclasses import replace
from typing import Any

from xpgrad.adapters.cupy import libraries
from xpgrad.adapters.cupy.copies import copy_all
from xpgrad.adapters.cupy.graphs import Recording, is_capturing
from xpgrad.adapters.cupy.layouts import empty_in, order_of
from xpgrad.compiler.cuda.launches import Launches, can_hold, is_update, may_raise
from xpgrad.compiler.cuda.passes import for_card
from xpgrad.compiler.cuda.printer import launches_in_c_order, source_of
from xpgrad.compiler.interpreter import Description, Program
from xpgrad.compiler.passes.effects import communicates, is_view
from xpgrad.compiler.passes.fusion import fused
from xpgrad.core.adapters import Device
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.graph import Graph, Instruction, ScalarInput
from xpgrad.core.trees import tree_fill, tree_leaves
from xpgrad.ops.threefry import random_bits

RESTLESS = 16  # an input that moves twice within this many calls gets a buffer
SETTLED = 64  # and loses it after this many calls in one place
# Thrust waits for the card, and cuFFT's plans have memory that a graph would not keep.
UNCAPTURABLE = ("argsort", "fft")


class CudaProgram(Program):
    """Its first call makes plain launches, which compile the kernels. The second is captured."""

    def __init__(self, graph: Graph, donated: dict[int, int], card: Device) -> None:
        super().__init__(graph, donated)
        self.card, self._lock = card, threading.Lock()
        first, rest = _split(graph, card)
        self._first = Program(first, {}) if first.outputs else None
        self._rest = for_card(rest, {graph.inputs[i] for i in donated}, card)
        made = dict(zip(first.outputs, range(len(graph.inputs), 1 << 62), strict=False))
        leaves = tree_leaves(graph.outputs)
        self._elsewhere = {
            k: made[x] for k, x in enumerate(leaves) if x.device is not card and x in made
        }
        self._places = [k for k in range(len(leaves)) if k not in self._elsewhere]
        self._rest.outputs = [leaves[k] for k in self._places]
        self._partners = {j: i for i, k in donated.items() for j in _found(self._places, k)}
        self._replay: _Replay | None = None

    def __call__(self, *inputs: Value) -> Any:
        import cupy

        with self._lock, cupy.cuda.Device(int(self.card.handle)), ignore_fp_errors():
            if self._replay is None:
                self.graph.check(inputs)
                self._replay = _Replay(Launches(self._rest, self._partners, self.card))
            values = [*inputs, *(self._first(*inputs) if self._first else ())]
            outputs = dict(zip(self._places, self._replay(values), strict=True))
        for k, place in self._elsewhere.items():
            outputs[k] = values[place].copy()
        return tree_fill(self.graph.outputs, [outputs[k] for k in range(len(outputs))])

    def describe(self) -> Description:
        replay, graph = self._replay, self._rest
        fallback_reason = replay.fallback_reason if replay else _obstacle(graph, self.card)
        printed = [launch for launch, _ in replay.launches.printed.values()] if replay else []
        return Description(
            graph,
            f"plain CUDA launches, since {fallback_reason}"
            if fallback_reason
            else "one CUDA graph",
            source_of(printed or launches_in_c_order(graph)),
            replay.recording.size if replay and replay.recording else 0,
            [step for step in graph.steps if step.op is not fused and not is_view(step)],
        )


def _found(places: list[int], place: int) -> list[int]:
    return [places.index(place)] if place in places else []


def _split(graph: Graph, card: Device) -> tuple[Graph, Graph]:
    """What the host can do first, such as uploads, and the rest, which gets its results."""
    known, first, rest = {*graph.inputs, *graph.constants}, [], []
    for step in graph.steps:
        if _leaves(step, card) and known.issuperset(step.reads) and not communicates(step):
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


def _leaves(step: Instruction, card: Device) -> bool:
    arrays = [x for x in (*step.reads, *step.results) if not isinstance(x, ScalarInput)]
    return any(x.device is not card for x in arrays)


def _obstacle(graph: Graph, card: Device) -> str:
    """Why the graph cannot be captured, as far as can be told without trying."""
    for step in graph.steps:
        reads_from_card = step.op in (fused, random_bits) or is_update(step)
        if communicates(step):
            return f"{step.name} waits for other processes"
        if _leaves(step, card):
            return f"{step.name} uses another device"
        if any(isinstance(x, ScalarInput) for x in step.reads) and not reads_from_card:
            return f"{step.name} takes a number that changes"
        if may_raise(step) or any(word in step.name for word in UNCAPTURABLE):
            return f"{step.name} may wait for the card"
    if any(x.device is not card for x in tree_leaves(graph.outputs)):
        return "a result is on another device"
    return ""


class _Replay:
    def __init__(self, launches: Launches) -> None:
        self.launches, graph = launches, launches.graph
        self.fallback_reason = _obstacle(graph, launches.card)
        self.read = {x for step in graph.steps for x in step.reads} | set(launches.outputs)
        self.watched = [
            i
            for i, x in enumerate(graph.inputs)
            if x.device is launches.card and not isinstance(x, ScalarInput)
            if x in self.read or x in launches.donated
        ]
        self.calls, self.tf32, self.stream = 0, libraries.allow_tf32, None
        self.forms: dict[int, Any] = {}  # where and how each input lay at the latest call
        self.moved_at: dict[int, int] = {}
        self.restless: set[int] = set()
        self.buffers: dict[int, Any] = {}
        self.recording: Recording | None = None
        self.results: list[Any] = []

    def __call__(self, inputs: list[Value]) -> list[Value]:
        self._follow_stream()
        is_new = self._has_changed(inputs)
        self.launches.set_numbers(inputs)
        if is_new or self.fallback_reason or is_capturing():
            self.recording, self.buffers, self.results = None, {}, []
            return self.launches.run(inputs)
        if self.recording is None and not self._record(inputs):
            return self.launches.run(inputs)
        assert self.recording is not None
        variables = self.launches.graph.inputs
        copy_all((x, inputs[i]) for i, x in self.buffers.items() if variables[i] in self.read)
        self.recording.launch()
        outputs = [self._home(k, x, inputs) for k, x in enumerate(self.results)]
        copy_all(
            pair for pair in zip(outputs, self.results, strict=True) if type(pair[1]) is not int
        )
        return outputs

    def _home(self, place: int, result: Any, inputs: list[Value]) -> Value:
        """The array that the caller gets for a result, which the next launch will overwrite."""
        if type(result) is int:  # the graph has written it to this input
            return inputs[result]
        partner = self.launches.partners.get(place)
        if partner is not None and can_hold(inputs[partner], result):
            return inputs[partner]  # so that it stays in one place, and can lose its buffer
        return empty_in(order_of(result), result)

    def _follow_stream(self) -> None:
        """Calls share buffers, so one on another stream has to wait its turn."""
        import cupy

        stream = cupy.cuda.get_current_stream()
        if self.stream is not None and self.stream.ptr != stream.ptr and not is_capturing():
            stream.wait_event(self.stream.record())
        self.stream = stream

    def _has_changed(self, inputs: list[Value]) -> bool:
        """Whether kernels or plans may be missing, which a capture could not make."""
        self.calls += 1
        is_new, self.tf32 = (
            self.calls == 1 or self.tf32 != libraries.allow_tf32,
            libraries.allow_tf32,
        )
        for i in self.watched:
            x = inputs[i]
            form = x.shape, x.dtype, x.data.device_id, x.strides, x.data.ptr
            before = self.forms.get(i, ())
            if form == before:
                if i in self.restless and self.calls - self.moved_at[i] > SETTLED:
                    self.restless.remove(i)
                    self.recording = None
                continue
            if form[:3] != before[:3]:
                self.launches.graph.check(inputs)
            self.forms[i] = form
            if i not in self.restless:
                if self.calls - self.moved_at.get(i, -RESTLESS) < RESTLESS:
                    self.restless.add(i)
                self.recording = None
            self.moved_at[i] = self.calls
        return is_new

    def _record(self, inputs: list[Value]) -> bool:
        self.results, self.buffers = [], {}
        buffers = {i: empty_in(order_of(inputs[i]), inputs[i]) for i in self.restless}
        static = [buffers.get(i, x) for i, x in enumerate(inputs)]
        try:
            self.recording = Recording(lambda: self.launches.run(static))
        except (RuntimeError, MemoryError) as error:  # nothing has run, so nothing has changed
            self.fallback_reason = f"the capture failed ({error})"
            return False
        bound = {id(inputs[i]): i for i in self.watched if i not in buffers}
        self.buffers = buffers
        self.results = [bound.get(id(x), x) for x in self.recording.take_result()]
        return True
