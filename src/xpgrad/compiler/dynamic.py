"""Programs for graphs with symbols: numbers and lengths that are known only at run time."""

import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from xpgrad.compiler.expressions import operand_dtypes
from xpgrad.compiler.interpreter import Description, Program
from xpgrad.compiler.passes.basic import prune
from xpgrad.compiler.passes.effects import must_run, updates_last
from xpgrad.core.boxes import Value
from xpgrad.core.devices import host
from xpgrad.core.dtypes import DType, ignore_fp_errors
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.symbols import SYMBOLS, Scope, Symbol
from xpgrad.ops.creation import full, to_device
from xpgrad.ops.linear import broadcast

MAX_PLANS = 8  # symbolic C programs, each valid for some range of lengths
MAX_COUNTED = 4096  # calls, of which `DynamicProgram.calls` keeps a tally by their values
# Lengths that keep coming get a program of their own. On a GPU that is the only way to a CUDA
# graph. On the CPU it gains little, so it takes more calls, and a quarter of all calls.
MAX_FIXED, CPU_CALLS, GPU_CALLS = 32, 64, 2

Values = tuple[Any, ...]


class DynamicProgram(Program):
    """Takes the graph's inputs, followed by the values of `graph.symbols`.

    `build` makes a program of a graph without symbols. `plan` makes one that takes symbols, if the
    device has such programs.
    """

    def __init__(
        self, graph: Graph, donated: dict[int, int], build: Callable[..., Program], plan: Any
    ) -> None:
        self.names, self.count = graph.symbols, len(graph.inputs)
        graph, self.operands = _operands_as_inputs(updates_last(prune(graph, must_run)))
        super().__init__(graph.with_symbols(), donated)
        self.build, self.plan = build, plan
        self.places = list(map(self.names.index, self.graph.symbols))
        self.calls: Counter[Values] = Counter()
        self.total = 0
        self.fixed: dict[Values, Program] = {}
        self.plans: list[Any] = []
        self.latest: Program | None = None
        self._lock = threading.Lock()

    def __call__(self, *inputs: Value) -> Any:
        given, arrays = inputs[self.count :], inputs[: self.count]
        if self.operands:
            known = dict(zip(self.names, given, strict=True))
            with ignore_fp_errors():
                arrays += tuple([_as_array(x.at(known), var) for x, var in self.operands])
        values = tuple([given[i] for i in self.places])
        key = tuple([x if type(x) is int else repr(x) for x in values])
        if (program := self.fixed.get(key)) is None:
            with self._lock:
                program = self._choose(key, values)
        self.calls[key] += 1
        self.total += 1
        self.latest = program
        if program is None:
            return super().__call__(*arrays, *values)
        return program(*arrays, *values) if program.graph.symbols else program(*arrays)

    def _choose(self, key: Values, values: Values) -> Program | None:
        """The program for these values, or None to run the graph op by op."""
        if self.total > MAX_COUNTED:  # halve the counts, so that recent calls weigh more
            halved = {old: count // 2 for old, count in self.calls.items() if count > 1}
            self.calls, self.total = Counter(halved), self.total // 2
        if not values or self._is_frequent(self.calls[key]):
            graph = self.graph.at(dict(zip(self.graph.symbols, values, strict=True)))
            self.fixed[key] = self.build(graph, self.donated, bool(values))
            return self.fixed[key]
        for plan in self.plans:
            if plan.accepts(values):
                return plan
        if self.plan is None or len(self.plans) >= MAX_PLANS:
            return None
        self.plans.append(self.plan(*self._with_new_symbols(values), self.donated))
        return self.plans[-1]

    def _is_frequent(self, calls: int) -> bool:
        """Whether values that came so often deserve a program. If so, make room for it."""
        if calls < (max(CPU_CALLS, self.total / 4) if self.plan else GPU_CALLS):
            return False
        if len(self.fixed) >= (4 if self.plan else MAX_FIXED):
            rarest = min(self.fixed, key=self.calls.__getitem__)
            if calls <= 2 * self.calls[rarest] + MAX_FIXED:
                return False
            del self.fixed[rarest]
        return True

    def _with_new_symbols(self, values: Sequence[Any]) -> tuple[Graph, Scope]:
        """The graph in a scope of its own, which gathers the guards of the compiler's choices."""
        scope, least = Scope(is_recording=False), self.graph.least
        pairs = zip(self.graph.symbols, values, strict=True)
        graph = self.graph.at({name: scope.input(x, least.get(name)) for name, x in pairs})
        return replace(graph, symbols=scope.inputs), scope

    def describe(self) -> Description:
        return super().describe() if self.latest is None else self.latest.describe()


def _as_array(number: Any, var: Var) -> Value:
    array = np.asarray(number, var.dtype)  # as in an op, an int that does not fit raises
    return array if var.device is host() else to_device(array, var.device)


def _operands_as_inputs(graph: Graph) -> tuple[Graph, list[tuple[Symbol, Var]]]:
    """Turn symbols that are operands, such as a loss's weight, into inputs of no dimensions.

    If no other symbol is left, one ordinary program or CUDA graph serves all their values.
    """
    added: dict[Any, tuple[Symbol, Var]] = {}

    def as_input(x: Any, dtype: DType, like: Var) -> Any:
        if type(x) not in SYMBOLS:
            return x
        new = x, Var((), dtype, like.device)
        return added.setdefault((x.text, dtype, like.device), new)[1]

    def rewritten(step: Instruction) -> Instruction:
        out = step.out
        if step.op is full and type(step.params["fill"]) in SYMBOLS:
            fill = as_input(step.params["fill"], out.dtype, out)
            return Instruction(broadcast, (fill,), {"shape": out.shape}, out, step.origin)
        if not SYMBOLS.isdisjoint(map(type, step.args)) and (takes := operand_dtypes(step)):
            pairs = zip(step.args, takes, strict=True)
            return replace(step, args=tuple([as_input(x, dtype, out) for x, dtype in pairs]))
        return step

    steps = list(map(rewritten, graph.steps))
    inputs = [*graph.inputs, *(var for _, var in added.values())]
    return replace(graph, inputs=inputs, steps=steps), list(added.values())
