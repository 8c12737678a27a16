"""A variant: one recording's guards, and the generated function that replays it if they hold."""

import copy
import re
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpgrad.autodiff.modes import paused_below
from xpgrad.autodiff.reverse import TAPE, Node, ReverseBox
from xpgrad.compiler.frontend.array_arguments import ArrayArguments, as_type, needs_arrays
from xpgrad.compiler.frontend.call_watcher import CallWatcher
from xpgrad.compiler.frontend.donation import plan_donations
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.overlap import overlaps
from xpgrad.compiler.frontend.guards.snapshots import (
    ABSENT,
    Attributes,
    cache_entries,
    cached_results,
    context_value,
    fingerprint,
    has_contents,
    host_copy,
)
from xpgrad.compiler.frontend.guards.table import HAS_GIL, GuardTable
from xpgrad.compiler.frontend.inputs import tape_node, unbox_cell, view_steps, with_node
from xpgrad.compiler.frontend.policy import Stage
from xpgrad.compiler.frontend.python_source import (
    are_distinct,
    define,
    has_keys,
    same,
    same_items,
    tuple_of,
)
from xpgrad.compiler.frontend.recording import (
    GuardFailed,
    StepCapture,
    ValidHyperparameters,
    box_inputs,
    capturing_into,
    finish_graph,
    missed_tensor,
    watch_outer_graph,
)
from xpgrad.compiler.frontend.results import link_detached
from xpgrad.compiler.frontend.side_effects import SideEffects
from xpgrad.compiler.interpreter import Program
from xpgrad.compiler.program import runs_in_c
from xpgrad.compiler.symbolic_builtins import symbolic_builtins
from xpgrad.core.autocast import caster
from xpgrad.core.boxes import innermost
from xpgrad.core.devices import default_device
from xpgrad.core.graph import Graph, Instruction
from xpgrad.core.sticky_errors import reraise_sticky
from xpgrad.core.symbols import evaluated
from xpgrad.core.user_code import UNKNOWN_LINE, user_line
from xpgrad.ops.indexing import Cell, read
from xpgrad.ops.scatter import duplicate
from xpgrad.ops.view_steps import ViewStep
from xpgrad.tensors import gradient_lock
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.generator import current_generator
from xpgrad.tensors.registry import lifted
from xpgrad.tensors.tensor import wrap_mutable
from xpgrad.tensors.views import ReadOnlyStep, View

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


# The names that generated code uses.
HELPERS = {
    "ABSENT": ABSENT, "MISSED": MISSED, "ReplayFailure": ReplayFailure, "TAPE": TAPE,
    "deepcopy": copy.deepcopy, "paused_below": paused_below, "caster": caster,
    "current_generator": current_generator, "duplicate": duplicate, "read": read,
    "ndarray": np.ndarray,
} | {
    helper.__name__: helper
    for helper in (
        Attributes, Cell, GuardFailed, ReverseBox, View, as_type, cache_entries, cached_results,
        context_value, default_device, fingerprint, sys.getrefcount, has_contents, innermost,
        link_detached, overlaps, restore_dicts, same, same_items, tape_node, view_steps,
        evaluated, with_node, wrap_mutable, are_distinct, has_keys,
    )
}  # fmt: skip


class Variant:
    replay: Callable[..., Any]
    program: Program
    needs_lock = False

    def __init__(self, guards: Guards, is_known_pure: bool) -> None:
        self._is_known_pure = is_known_pure  # then recording need not watch calls, which is slow
        self.guards, self.stage = guards.script, Stage.RECORDED_ONCE
        self.fallback_reason = ""  # why this variant cannot be replayed
        self.was_disturbed = False  # by another thread
        self.communicates = False
        self.is_symbolic = guards.scope is not None
        self._check: Function | None = None

    def probe(self, guards: Guards, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """Make a plain call, and only watch whether it is pure."""
        watcher, self.stage = CallWatcher(guards), Stage.PROBED
        result = watcher.run(function, args, kwargs)
        impurity = watcher.impurity or guards.violation()
        self.fallback_reason = impurity or needs_arrays(result, guards)
        return result

    def record(
        self, guards: Guards, function: Function, args: Args, kwargs: Kwargs, lift: bool
    ) -> Any:
        """Record a call, and return its result. If only the swap of arrays made it fail, before
        it changed anything, the plain function answers."""
        capture, watcher = StepCapture(guards), CallWatcher(guards, not self._is_known_pure)
        try:
            called = lifted(function) if lift and guards.arguments else function
            if self.is_symbolic:
                called = symbolic_builtins()(called)
            result = self._call(guards, capture, watcher, called, args, kwargs)
            if not capture.fallback_reason and capture.has_leaked():
                capture.fall_back("it keeps a tensor in a place that xg.compile cannot follow")
            if capture.was_disturbed:
                capture.fall_back("another thread uses its tensors while it runs")
            self.fallback_reason, self.borrowed = capture.fallback_reason, capture.borrowed
            self.was_disturbed, self.communicates = capture.was_disturbed, capture.communicates
            return result
        except Exception as error:
            has_effects = watcher.impurity or capture.script.lines or capture.communicates
            if self.is_symbolic or not guards.arguments or has_effects or guards.has_changes():
                raise
            where = user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
            self.fallback_reason = f"it needs real arrays at {where or UNKNOWN_LINE} ({error})"
        finally:
            capture.close()
        return function(*args, **kwargs)  # the failed attempt has left no trace

    def _call(
        self,
        guards: Guards,
        capture: StepCapture,
        watcher: CallWatcher,
        function: Function,
        args: Args,
        kwargs: Kwargs,
    ) -> Any:
        arguments, effects = ArrayArguments(guards, capture), None
        try:
            with box_inputs(guards, capture), capturing_into(capture):
                swapping = arguments.swapped(args, kwargs)
                with swapping as replaced, watch_outer_graph(guards, capture), reraise_sticky():
                    result = watcher.run(function, *replaced)
                capture.fall_back(watcher.impurity or guards.violation())
                capture.add_final_checks()
                if guards.scope:
                    guards.scope.is_recording = False
                effects = SideEffects(guards, capture, arguments, result)
            self._plan(guards, capture, effects)
            return arguments.restored(result)
        finally:
            arguments.restore_stored()
            for x in effects.tensors if effects else ():
                unbox_cell(x._cell, x._view)
            arguments.write_back()

    def _plan(self, guards: Guards, capture: StepCapture, effects: SideEffects) -> None:
        """Make the graph, and the lines of `replay` that follow the guards."""
        slots, host = effects.slots, capture.script
        outputs = [*effects.outputs, *capture.checks]
        graph = self.graph = finish_graph(capture, [*slots, *capture.sources], outputs)
        sources = dict(capture.sources)
        for var in graph.inputs:
            if var in slots:
                slots[var].guard(guards.script)
                sources[var] = slots[var].array_name
        donations = plan_donations(guards, effects, graph)
        if guards.scope:
            guards.add_symbol_guards()
            graph = self.graph = replace(graph.with_symbols(), least=guards.scope.least)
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
        given = tuple_of([*(sources[x] for x in graph.inputs), *graph.symbols])
        call = f"[{', '.join(names)}] = program{given}"
        failed = " raise" if capture.communicates else " return ReplayFailure(error)"
        self.lines = [
            *before,
            "try:",
            *(f" {line}" for line in (*early, call)),
            *("except GuardFailed:", *undo, " return MISSED"),
            *("except Exception as error:", *undo, failed),
            *donations.lines,
            *effects.first.lines,
            *effects.values.lines,
            *effects.script.lines,
            *late,
            f"return {effects.result}",
        ]
        scripts = host, effects.first, effects.values, effects.script
        self.constants = {name: x for script in scripts for name, x in script.constants.items()}
        self.tapes = effects.tapes
        # Threads may share a step that only adds to `.grad`. One with an optimizer needs no lock.
        is_whole_step = guards.runtime.groups or capture.communicates
        self.needs_lock = effects.changes_gradients and not is_whole_step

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
        if not same_graph(self.graph, earlier.graph) or repr(self.tapes) != repr(earlier.tapes):
            where = _first_difference(self.graph, earlier.graph)
            return f"two like calls compute different things{where}"
        pairs = zip(self.constants.values(), earlier.constants.values(), strict=False)
        if self.lines != earlier.lines or not all(_same_constant(*pair) for pair in pairs):
            return "two calls with the same inputs return or keep different Python values"
        return ""

    def link(self, program: Program) -> None:
        """Generate `replay`: the guards, the program's call and the side effects."""
        self.program, self.borrowed, self.stage = program, [], Stage.COMPILED
        call = program if caster.get() is None else partial(without_autocast, program)
        linked = {"program": call, "open_tapes": self.tapes}
        constants = HELPERS | self.guards.constants | self.constants | linked
        if HAS_GIL and runs_in_c(self.graph):
            table = GuardTable(self.guards, self.skipped, constants)
            used = sorted(table.variables.keys() & set(re.findall(r"\w+", " ".join(self.lines))))
            constants["check"] = table.function(used)
            # `found` is deleted since donation counts the references to a gradient.
            tests = [
                "if (found := check(function, args, kwargs)) is None: return MISSED",
                f"[{', '.join(used)}] = found; del found",
            ]
        else:
            tests = [x for i, x in enumerate(self.guards.lines) if i not in self.skipped]
        guards = ["try:", *(f" {line}" for line in tests), "except Exception: return MISSED"]
        self.replay = define([*guards, *self.lines], constants)
        if self.needs_lock:
            self.replay = partial(gradient_lock.call, self.replay)


def same_graph(a: Graph, b: Graph) -> bool:
    pairs = zip(a.constants.values(), b.constants.values(), strict=False)
    devices = ([x.device for x in graph.inputs] for graph in (a, b))
    if len(a.steps) != len(b.steps) or next(devices) != next(devices) or str(a) != str(b):
        return False
    if a.least != b.least:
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
    if isinstance(a, ReadOnlyStep):
        return isinstance(b, ReadOnlyStep) and a.name == b.name
    if isinstance(a, dict | Node | tuple | ViewStep):
        return repr(a) == repr(b)
    return has_contents(a, host_copy(b)) if is_array(a) and is_array(b) else same(a, b)
