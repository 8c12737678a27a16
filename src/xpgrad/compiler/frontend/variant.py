"""A variant: one recording's guards, and the generated function that replays it if they hold."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpgrad.autodiff.modes import paused_below
from xpgrad.autodiff.reverse import TAPE, Node, ReverseBox
from xpgrad.compiler.frontend.call_watcher import CallWatcher
from xpgrad.compiler.frontend.donation import plan_donations
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.snapshots import (
    ABSENT,
    Attributes,
    cache_entries,
    cached_results,
    fingerprint,
    has_contents,
    host_copy,
)
from xpgrad.compiler.frontend.inputs import tape_node, view_steps, with_node
from xpgrad.compiler.frontend.policy import Stage
from xpgrad.compiler.frontend.python_source import define, same, same_items, tuple_of
from xpgrad.compiler.frontend.recording import (
    GuardFailed,
    StepCapture,
    ValidHyperparameters,
    box_inputs,
    capturing_into,
    finish_graph,
    missed_tensor,
    overlap,
    watch_outer_graph,
    write_back_arguments,
)
from xpgrad.compiler.frontend.result_types import result_types_of
from xpgrad.compiler.frontend.side_effects import SideEffects
from xpgrad.compiler.interpreter import Program
from xpgrad.core.autocast import caster
from xpgrad.core.devices import default_device
from xpgrad.core.graph import Graph, Instruction
from xpgrad.ops.indexing import Cell
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.generator import current_generator
from xpgrad.tensors.numpy_bridge import NumpyCall, array_arguments, numpy_call
from xpgrad.tensors.tensor import wrap, wrap_mutable

Function = Callable[..., Any]
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

MISSED: Any = object()  # what a replay returns if a guard fails


class ReplayFailure(NamedTuple):
    """What a replay returns if its program raised. No state has changed."""

    error: Exception


def without_autocast(function: Callable[..., Any], *args: Any) -> Any:
    """Call outside any autocast block: a graph already has its casts as steps."""
    token = caster.set(None)
    try:
        return function(*args)
    finally:
        caster.reset(token)


def restore_dicts(saved: Any) -> None:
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
        has_contents, overlap, restore_dicts, same, same_items, view_steps, wrap_mutable,
        sys.getrefcount, cache_entries, tape_node, with_node, wrap,
    )
}  # fmt: skip


class Variant:
    replay: Callable[..., Any]
    program: Program

    def __init__(self) -> None:
        self.result_types: list[Any] | None = None  # of the plain function
        self.needs_result_types, self.stage = False, Stage.RECORDED_ONCE
        self.fallback_reason = ""  # why it cannot be replayed

    def record(self, guards: Guards, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Call the function, and return its result."""
        capture = StepCapture(guards)
        try:
            result, effects = _call(guards, capture, function, args, kwargs)
            write_back_arguments(guards)
            self._plan(guards, capture, effects)
            if not capture.fallback_reason and capture.has_leaked():
                capture.fall_back("it keeps a tensor in a place that xg.compile cannot follow")
            if capture.was_disturbed:
                capture.fall_back("another thread uses its tensors while it runs")
            self.fallback_reason, self.borrowed = capture.fallback_reason, capture.borrowed
            self.was_disturbed = capture.was_disturbed
            return effects.arguments[id(result)][0] if id(result) in effects.arguments else result
        finally:
            capture.close()

    def learn_result_types(self, result: Any) -> Any:
        self.result_types, self.needs_result_types = result_types_of(result), False
        return result

    def _plan(self, guards: Guards, capture: StepCapture, effects: SideEffects) -> None:
        slots, host = effects.slots, capture.script
        outputs = [*effects.outputs, *capture.checks]
        graph = self.graph = finish_graph(capture, [*slots, *capture.sources], outputs)
        sources = dict(capture.sources)
        for var in graph.inputs:
            if var in slots:
                slots[var].guard(guards.script)
                sources[var] = slots[var].array_name
        donations = plan_donations(guards, effects, graph)
        sources |= donations.sources
        index = {var: i for variables in (graph.inputs, outputs) for i, var in enumerate(variables)}
        self.donated = {index[slot.var]: index[var] for slot, var in donations.slots.items()}
        # A CPU program checks the shapes and dtypes of the arrays that it updates, and faster.
        updated = () if capture.communicates else donations.slots
        self.skipped = {
            i for x in updated if type(x.array) is np.ndarray for i in x.shape_and_dtype_guards
        }
        early, late = host.lines[: capture.reads_until], host.lines[capture.reads_until :]
        before, undo = [], []
        if any(line < capture.reads_until for line in capture.changes_at):
            before.append(
                f"saved = {tuple_of(f'({x}, {x}.copy())' for x in guards.runtime.changing)}"
            )
            undo = [" restore_dicts(saved)"]
        names = [*effects.outputs.values(), *"_" * len(capture.checks)]
        call = f"[{', '.join(names)}] = program{tuple_of(sources[x] for x in graph.inputs)}"
        failed = " raise" if capture.communicates else " return ReplayFailure(error)"
        self.lines = [
            *before,
            "try:",
            *(f" {line}" for line in (*early, call)),
            *("except GuardFailed:", *undo, " return MISSED"),
            *("except Exception as error:", *undo, failed),
            *donations.lines,
            *effects.first.lines,
            *effects.script.lines,
            *late,
            f"return {effects.result}",
        ]
        self.constants = host.constants | effects.first.constants | effects.script.constants
        self.guards, self.tape = guards.script, effects.tape
        self.is_pure = effects.is_pure and not host.lines and not capture.communicates
        self.has_tensors, self.has_arrays = bool(guards.tensors), bool(guards.arguments)
        self._check: Callable[..., Any] | None = None

    def broken_guard(
        self, function: Function, args: Args, kwargs: Kwargs
    ) -> tuple[int, str] | None:
        """The number and the label of the first guard that does not hold."""
        if self._check is None:
            self._check = define(self.guards.lines, HELPERS | self.guards.constants)
        try:
            self._check(function, args, kwargs)
        except Exception as error:
            line = error.__traceback__.tb_next.tb_lineno - 2  # type: ignore[union-attr]
            return line, self.guards.labels[line]
        return None

    def difference_from(self, earlier: "Variant", guards: Guards) -> str:
        """How this recording differs from an earlier one under the same guards, or ""."""
        if missed_tensor(earlier.borrowed, self.borrowed, guards):
            self.fallback_reason = "it uses a tensor that cannot be reached by name: pass it in"
            return self.fallback_reason
        if not same_graph(self.graph, earlier.graph) or str(self.tape) != str(earlier.tape):
            where = _first_difference(self.graph, earlier.graph)
            return f"two like calls compute different things{where}"
        pairs = zip(self.constants.values(), earlier.constants.values(), strict=False)
        if self.lines != earlier.lines or not all(_same_constant(*pair) for pair in pairs):
            return "two calls with the same inputs return or keep different Python values"
        return ""

    def link(self, program: Program) -> None:
        """Generate `replay`: the guards, the program's call and the side effects."""
        self.program, self.borrowed, self.stage = program, [], Stage.COMPILED
        tests = self.guards.compact("return MISSED", self.skipped)
        guards = ["try:", *(f" {line}" for line in tests), "except Exception: return MISSED"]
        call = program if caster.get() is None else partial(without_autocast, program)
        linked = {"program": call, "open_tape": self.tape}
        constants = HELPERS | self.guards.constants | self.constants | linked
        self.replay = define([*guards, *self.lines], constants)


def _call(
    guards: Guards, capture: StepCapture, function: Function, args: Args, kwargs: Kwargs
) -> Any:
    with box_inputs(guards, capture) as replaced:
        token = numpy_call.set(NumpyCall() if guards.arguments and not guards.tensors else None)
        arrays_token = array_arguments.set(frozenset(map(id, replaced.tensors.values())))
        try:
            args, kwargs = replaced.put_in((args, dict(kwargs)))
            with watch_outer_graph(guards, capture), capturing_into(capture):
                watcher = CallWatcher(guards)
                result = watcher.run(function, args, kwargs)
            capture.fall_back(watcher.impurity or guards.violation())
        finally:
            numpy_call.reset(token)
            array_arguments.reset(arrays_token)
            replaced.take_out()
        return result, SideEffects(guards, capture, replaced, result)


def same_graph(a: Graph, b: Graph) -> bool:
    pairs = zip(a.constants.values(), b.constants.values(), strict=False)
    devices = ([x.device for x in graph.inputs] for graph in (a, b))
    if len(a.steps) != len(b.steps) or next(devices) != next(devices) or str(a) != str(b):
        return False
    return all(
        has_contents(np.asarray(x) if isinstance(x, np.generic) else x, np.asarray(host_copy(y)))
        for x, y in pairs
    )


def _first_difference(a: Graph, b: Graph) -> str:
    def signature(step: Instruction) -> str:
        return repr((step.name, step.args, step.params))

    steps = (x for x, y in zip(a.steps, b.steps, strict=False) if signature(x) != signature(y))
    return f", from {step.origin} on" if (step := next(steps, None)) else ""


def _same_constant(a: Any, b: Any) -> bool:
    if isinstance(a, ValidHyperparameters):
        return True
    if isinstance(a, dict | Node):
        return repr(a) == repr(b)
    return has_contents(a, host_copy(b)) if is_array(a) and is_array(b) else same(a, b)
