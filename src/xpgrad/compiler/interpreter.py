"""`Program` runs a graph op by op. It is the base class of the programs in C and CUDA."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from xpgrad.compiler.passes.effects import (
    claim_memory,
    has_own_memory,
)
from xpgrad.compiler.passes.fusion import Loop
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.trees import tree_fill, tree_leaves
from xpgrad.ops.scatter import duplicate


@dataclass
class Description:
    """What a program does, for `explain`."""

    graph: Graph
    runs_on: str = "array calls"
    source: str = ""
    arena_bytes: int = 0
    adapter_steps: list[Instruction] = field(default_factory=list)  # instructions run from Python

    @property
    def groups(self) -> list[Loop]:
        return [step.params["loop"] for step in self.graph.steps if step.name == "fused"]


class Program:
    """A callable from the graph's inputs (raw arrays, and numbers for `ScalarInput`) to outputs.

    - No output shares memory with another, with a constant, or with an input that is not its
      donated partner. The program keeps none of them.
    - A donated input must be writeable and share memory with no other input. The call may
      overwrite that input, and may return it as its partner.
    - If a step raises for a bad value, such as a label, no input has changed.

    This class replays the graph on array calls. Subclasses generate code.
    """

    def __init__(self, graph: Graph, donated: dict[int, int]) -> None:
        self.graph, self.donated = graph, donated

    def __call__(self, *inputs: Value) -> Any:
        with ignore_fp_errors():
            return self._on_arrays(*inputs)

    def describe(self) -> Description:
        return Description(self._in_place)

    @cached_property
    def _in_place(self) -> Graph:
        donated = {self.graph.inputs[i] for i in self.donated}
        return claim_memory(_with_own_outputs(self.graph), donated)

    @cached_property
    def _on_arrays(self) -> Callable[..., Any]:
        return self._in_place.runner()


def _with_own_outputs(graph: Graph) -> Graph:
    """Copy each output that may share memory: a view, an input, a constant or a repeated output."""
    fresh = {x for step in graph.steps if has_own_memory(step) for x in step.results if x.shape}
    steps, leaves = list(graph.steps), tree_leaves(graph.outputs)
    for place, x in enumerate(leaves):
        if x not in fresh:
            leaves[place] = Var(x.shape, x.dtype, x.device)
            steps.append(Instruction(duplicate, (x,), {}, leaves[place]))
        fresh.discard(x)
    return replace(graph, steps=steps, outputs=tree_fill(graph.outputs, leaves))
