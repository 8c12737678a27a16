"""A variant: the guards of one recording, and the flat function that replays it where they hold."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpgrad.autodiff.modes import paused_below
from xpgrad.autodiff.reverse import TAPE, Node, ReverseBox
from xpgrad.compiler.frontend.donation import plan_donations
from xpgrad.compiler.frontend.guards.builder import GuardBuilder
from xpgrad.compiler.frontend.guards.snapshots import (
    ABSENT,
    Attributes,
    cached_results,
    fingerprint,
    has_contents,
    host_copy,
)
from xpgrad.compiler.frontend.inputs import steps_of, tape_node, with_node
from xpgrad.compiler.frontend.python_source import define, same, same_items, tuple_of
from xpgrad.compiler.frontend.recording import (
    Checked,
    GuardFailed,
    StepCapture,
    box_inputs,
    capturing_into,
    finish_graph,
    missed_tensor,
    overlap,
    watch_outer_graph,
    write_back_arguments,
)
from xpgrad.compiler.frontend.side_effects import SideEffects
from xpgrad.compiler.program import Program
from xpgrad.core.autocast import caster
from xpgrad.core.devices import default_device
from xpgrad.core.graph import Graph
from xpgrad.ops.indexing import Cell
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.generator import current_generator
from xpgrad.tensors.numpy_bridge import NumpyCall, array_arguments, numpy_call
from xpgrad.tensors.tensor import wrap, wrap_mutable

MISSED: Any = object()  # the guards do not hold, or the values call for other steps


class ReplayFailure(NamedTuple):
    """A step has raised, and nothing has changed."""

    error: Exception


def without_autocast(function: Callable[..., Any], *args: Any) -> Any:
    """Call outside any autocast block: a graph has its casts as steps, and needs no others."""
    token = caster.set(None)
    try:
        return function(*args)
    finally:
        caster.reset(token)


def put_back(saved: Any) -> None:
    for entries, before in saved:
        entries.update(before)


HELPERS = {
    "ABSENT": ABSENT, "MISSED": MISSED, "ReplayFailure": ReplayFailure, "TAPE": TAPE,
    "deepcopy": copy.deepcopy, "paused_below": paused_below, "caster": caster,
    "current_generator": current_generator, "duplicate": duplicate,
} | {
    helper.__name__: helper
    for helper in (
        Attributes, Cell, ReverseBox, GuardFailed, cached_results, default_device, fingerprint,
        has_contents, overlap, put_back, same, same_items, steps_of, wrap_mutable, sys.getrefcount,
        tape_node, with_node, wrap,
    )
}  # fmt: skip


class Variant:
    replay: Callable[..., Any]
    program: Program

    def __init__(self) -> None:
        self.kinds: list[Any] | None = None  # of the plain function's results: see `results.py`
        self.needs_kinds = self.has_disagreed = False
        self.fallback_reason = ""  # why it cannot be replayed

    def record(self, walk: GuardBuilder, function: Any, args: Any, kwargs: Any) -> Any:
        """Call the function, and return its result."""
        capture = StepCapture(walk)
        try:
            result, outcome = _call(walk, capture, function, args, kwargs)
            write_back_arguments(walk)
            self._plan(walk, capture, outcome)
            if not capture.fallback_reason and capture.has_leaked():
                capture.fall_back("it keeps a tensor in a place that xg.compile cannot follow")
            if capture.was_disturbed:
                capture.fall_back("another thread uses its tensors while it runs")
            self.fallback_reason, self.was_disturbed = (
                capture.fallback_reason,
                capture.was_disturbed,
            )
            self.borrowed = capture.borrowed
            return outcome.bare[id(result)][0] if id(result) in outcome.bare else result
        finally:
            capture.close()

    def _plan(self, walk: GuardBuilder, capture: StepCapture, outcome: SideEffects) -> None:
        slots, host = outcome.slots, capture.script
        outputs = [*outcome.outputs, *capture.checks]
        graph = self.graph = finish_graph(capture, [*slots, *capture.sources], outputs)
        sources = dict(capture.sources)
        for var in graph.inputs:
            if var in slots:
                slots[var].guard(walk.script)
                sources[var] = slots[var].array_name
        donations = plan_donations(walk, outcome, graph)
        sources |= donations.sources
        places = {
            var: i for variables in (graph.inputs, outputs) for i, var in enumerate(variables)
        }
        self.donated = {places[slot.var]: places[var] for slot, var in donations.slots.items()}
        # A program on the host checks the forms of the arrays that it updates, and is quicker.
        updated = () if capture.communicates else donations.slots
        self.skipped = {i for x in updated if type(x.array) is np.ndarray for i in x.form_guards}
        early, late = host.lines[: capture.reads_until], host.lines[capture.reads_until :]
        before, undo = [], []
        if any(line < capture.reads_until for line in capture.changes_at):
            before.append(f"saved = {tuple_of(f'({x}, {x}.copy())' for x in walk.live.changing)}")
            undo = [" put_back(saved)"]
        names = [*outcome.outputs.values(), *"_" * len(capture.checks)]
        call = f"[{', '.join(names)}] = program{tuple_of(map(sources.get, graph.inputs))}"
        failed = " raise" if capture.communicates else " return ReplayFailure(error)"
        self.lines = [
            *before,
            "try:",
            *(f" {line}" for line in (*early, call)),
            *("except GuardFailed:", *undo, " return MISSED"),
            *("except Exception as error:", *undo, failed),
            *donations.lines,
            *outcome.first.lines,
            *outcome.script.lines,
            *late,
            f"return {outcome.result}",
        ]
        self.constants = host.constants | outcome.first.constants | outcome.script.constants
        self.guards, self.tape = walk.script, outcome.tape
        self.is_pure = outcome.is_pure and not host.lines and not capture.communicates
        self.has_tensors, self.has_arrays = bool(walk.tensors), bool(walk.bare)
        self._check: Callable[..., Any] | None = None

    def broken_guard(self, function: Any, args: Any, kwargs: Any) -> tuple[int, str] | None:
        """The number and the label of the first guard that does not hold."""
        if self._check is None:
            self._check = define(self.guards.lines, HELPERS | self.guards.constants)
        try:
            self._check(function, args, kwargs)
        except Exception as error:
            line = error.__traceback__.tb_next.tb_lineno - 2  # type: ignore[union-attr]
            return line, self.guards.labels[line]
        return None

    def difference_from(self, earlier: "Variant", walk: GuardBuilder) -> str:
        """Why these two recordings, under the same guards, do not make a program."""
        if missed_tensor(earlier.borrowed, self.borrowed, walk):
            self.fallback_reason = (
                "it uses a tensor that cannot be reached by way of names: pass it in"
            )
        if not same_graph(self.graph, earlier.graph) or str(self.tape) != str(earlier.tape):
            return f"two like calls compute different things{_where(self.graph, earlier.graph)}"
        pairs = zip(self.constants.values(), earlier.constants.values(), strict=False)
        if self.lines != earlier.lines or not all(_alike(*pair) for pair in pairs):
            return "two calls with the same inputs return or keep different Python values"
        return ""

    def link(self, program: Program) -> None:
        self.program, self.borrowed = program, []
        tests = self.guards.compact("return MISSED", self.skipped)
        guards = ["try:", *(f" {line}" for line in tests), "except Exception: return MISSED"]
        call = program if caster.get() is None else partial(without_autocast, program)
        linked = {"program": call, "open_tape": self.tape}
        constants = HELPERS | self.guards.constants | self.constants | linked
        self.replay = define([*guards, *self.lines], constants)


def _call(walk: GuardBuilder, capture: StepCapture, function: Any, args: Any, kwargs: Any) -> Any:
    with box_inputs(walk, capture) as stand_ins:
        token = numpy_call.set(NumpyCall() if walk.bare and not walk.tensors else None)
        arrays_token = array_arguments.set(frozenset(map(id, stand_ins.tensors.values())))
        try:
            args, kwargs = stand_ins.put_in((args, dict(kwargs)))
            with watch_outer_graph(walk, capture), capturing_into(capture):
                result = function(*args, **kwargs)
        finally:
            numpy_call.reset(token)
            array_arguments.reset(arrays_token)
            stand_ins.take_out()
        return result, SideEffects(walk, capture, stand_ins, result)


def same_graph(a: Graph, b: Graph) -> bool:
    pairs = zip(a.constants.values(), b.constants.values(), strict=False)
    devices = ([x.device for x in graph.inputs] for graph in (a, b))
    if len(a.steps) != len(b.steps) or next(devices) != next(devices) or str(a) != str(b):
        return False
    return all(
        has_contents(np.asarray(x) if isinstance(x, np.generic) else x, np.asarray(host_copy(y)))
        for x, y in pairs
    )


def _where(a: Graph, b: Graph) -> str:
    def told(step: Any) -> str:
        return repr((step.name, step.args, step.params))

    steps = (x for x, y in zip(a.steps, b.steps, strict=False) if told(x) != told(y))
    return f", from {step.origin} on" if (step := next(steps, None)) else ""


def _alike(a: Any, b: Any) -> bool:
    if isinstance(a, Checked):
        return True
    if isinstance(a, dict | Node):
        return repr(a) == repr(b)
    return has_contents(a, host_copy(b)) if is_array(a) and is_array(b) else same(a, b)
