"""The back end's door: `build` turns a captured graph into a program that can be called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from xpgrad.adapters.numpy.native import library
from xpgrad.compiler.passes.basic import fold_constants, prune
from xpgrad.compiler.passes.cse import share_repeats
from xpgrad.compiler.passes.effects import (
    claim_memory,
    communicates,
    has_own_memory,
    must_run,
    overwritten,
    updates_last,
)
from xpgrad.compiler.passes.fusion import Loop
from xpgrad.compiler.passes.simplify import simplify
from xpgrad.core.boxes import Value
from xpgrad.core.devices import host
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.trees import tree_fill, tree_leaves
from xpgrad.ops.indexing import write
from xpgrad.ops.scatter import duplicate

SMALL_CONSTANT = 4096  # elements


def build(graph: Graph, donated: Mapping[int, int] | None = None) -> "Program":
    """The fastest program for the graph's device. `Program` says what it promises.

    `donated` maps the place of an input to the place, among the leaves of the outputs, of the
    value that takes over from it, such as a parameter's next value.
    """
    graph, donated = optimize(graph), dict(donated or {})
    if all(x.device is host() for x in graph.variables()) and library():
        from xpgrad.compiler.cpu.program import CpuProgram

        return CpuProgram(graph, donated)
    if cards := [x.device for x in graph.variables() if x.device.adapter.name == "cupy"]:
        from xpgrad.compiler.cuda.program import CudaProgram

        return CudaProgram(graph, donated, cards[-1])
    return Program(graph, donated)


def optimize(graph: Graph) -> Graph:
    """The passes that serve every device. The result is still a pure function."""
    graph = simplify(prune(graph, must_run))
    graph = fold_constants(graph, _is_worth_folding, must_run)
    return updates_last(prune(share_repeats(graph), must_run))


def _is_worth_folding(step: Instruction) -> bool:
    """Not if the result would take more memory than what it is made from."""
    if overwritten(step) or communicates(step):
        return step.op is write and step.out.size <= 64
    return sum(x.size for x in step.results) <= max([SMALL_CONSTANT, *(x.size for x in step.reads)])


@dataclass
class Description:
    """What a program does, for `explain`."""

    graph: Graph
    runs_on: str = "array calls"
    source: str = ""
    arena_bytes: int = 0
    adapter_steps: list[Instruction] = field(default_factory=list)  # of a program that is generated

    @property
    def groups(self) -> list[Loop]:
        return [step.params["loop"] for step in self.graph.steps if step.name == "fused"]


class Program:
    """Call it with raw arrays, and a Python number for each `Number`, to get the graph's outputs.

    - No output shares memory with another, with a constant, or with an input that is not its
      donated partner. The program keeps none of them.
    - A donated input must be writeable and share memory with no other input. After the call it is
      spent: it may hold anything, and it may be returned as its partner.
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
    """Copy each output that may be a view, or is also something else."""
    fresh = {x for step in graph.steps if has_own_memory(step) for x in step.results if x.shape}
    steps, leaves = list(graph.steps), tree_leaves(graph.outputs)
    for place, x in enumerate(leaves):
        if x not in fresh:
            leaves[place] = Var(x.shape, x.dtype, x.device)
            steps.append(Instruction(duplicate, (x,), {}, leaves[place]))
        fresh.discard(x)
    return replace(graph, steps=steps, outputs=tree_fill(graph.outputs, leaves))
