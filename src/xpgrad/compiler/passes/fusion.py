"""Fusion: elementwise instructions of one shape, and reductions of them, become one loop.

A group stays open, and grows, until an outside instruction needs one of its results. So an open
group depends only on instructions already scheduled, and merging two groups never makes a cycle.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from xpgrad.compiler.passes.effects import is_view, overwritten
from xpgrad.core.boxes import Shape
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.op import Op
from xpgrad.core.trees import tree_leaves

MAX_STEPS = 48


@dataclass(frozen=True, eq=False)
class Loop:
    """One loop over `shape`, for any device. It is the parameter of a `fused` instruction.

    The body's inputs are that instruction's arguments, which broadcast to `shape`, and its outputs
    are the results. Each instruction of the body is either elementwise with that shape, or a
    reduction over `axes` whose result the rest of the body does not read.
    """

    shape: Shape
    axes: tuple[int, ...] | None
    body: Graph

    def __repr__(self) -> str:
        return f"<{' '.join(step.name for step in self.body.steps)}>"


class Fused(Op):
    differentiable = False

    def __init__(self) -> None:
        self.name = "fused"  # unregistered, as no transform ever sees this op

    def portable(self, xp: Any, /, *args: Any, loop: Loop) -> Any:
        return loop.body.run(*args)


fused = Fused()


def reduces(instr: Instruction) -> bool:
    """Whether an instruction of a loop's body is a reduction."""
    return "axes" in instr.params


@dataclass(eq=False)
class _Group:
    shape: Shape | None  # None for a view, which is deferred so that its base's group stays open
    axes: tuple[int, ...] | None = None
    steps: list[Instruction] = field(default_factory=list)


class _Scheduler:
    """Orders a graph's instructions, and gathers the fusable ones into groups."""

    def __init__(self, max_size: int) -> None:
        self.max_size = max_size
        self.order: list[Instruction | _Group] = []
        self.open: dict[Var, _Group] = {}  # the results of the open groups
        self.reader: dict[Var, Var] = {}  # for an array in memory, the latest result made from it
        self.reduced: set[Var] = set()

    def close(self, variables: Iterable[Var]) -> None:
        """Schedule the open groups, and deferred views, that compute these variables."""
        for x in variables:
            chain = []
            while x in self.open:
                chain.append(group := self.open[x])
                for instr in group.steps:
                    del self.open[instr.results[0]]
                x = group.steps[0].args[0] if group.shape is None else x
            self.order.extend(g.steps[0] if g.shape is None else g for g in reversed(chain))

    def join(self, instr: Instruction) -> None:
        """Merge the instruction with the open groups that make, or also read, its operands."""
        (out,), reads = instr.results, instr.reads
        shape = (instr.args[0] if reduces(instr) else out).shape
        group = _Group(shape, instr.params.get("axes"))
        pending = [x for x in reads if x in self.open]
        self.close([x for x in pending if x in self.reduced or self.open[x].shape != shape])
        siblings = [self.reader.get(x, x) for x in reads if x.shape == shape and x.size > 1]
        for x in (*reads, *siblings):
            other = self.open.get(x)
            if other is None or other is group:
                continue
            agree = None in (group.axes, other.axes) or group.axes == other.axes
            if other.shape == shape and agree and len(group.steps + other.steps) < self.max_size:
                other.steps += group.steps
                other.axes = group.axes if other.axes is None else other.axes
                self.open.update({member.results[0]: other for member in group.steps})
                group = other
            elif x in reads:
                self.close([x])
        self.reader.update({x: out for x in reads if x not in self.open})
        group.steps.append(instr)
        self.open[out] = group
        if reduces(instr):
            self.reduced.add(out)


def fuse(graph: Graph, fits: Callable[[Instruction], bool], max_size: int = MAX_STEPS) -> Graph:
    """Put each instruction that the back end can print (`fits`) into a `fused` instruction."""
    scheduler = _Scheduler(max_size)
    for instr in graph.steps:
        if is_view(instr):
            scheduler.open[instr.out] = _Group(None, None, [instr])
        elif fits(instr):
            scheduler.join(instr)
        else:  # an open group may read the memory that this instruction overwrites
            scheduler.close(list(scheduler.open) if overwritten(instr) else instr.reads)
            scheduler.order.append(instr)
    scheduler.close(list(scheduler.open))
    return replace(graph, steps=_as_steps(scheduler.order, graph))


def _as_steps(order: list[Instruction | _Group], graph: Graph) -> list[Instruction]:
    needed, instrs = set(tree_leaves(graph.outputs)), []
    for item in reversed(order):
        if isinstance(item, _Group):
            assert item.shape is not None
            made = [instr.results[0] for instr in item.steps]
            inputs = [
                *dict.fromkeys(x for instr in item.steps for x in instr.reads if x not in made)
            ]
            outputs = tuple(x for x in made if x in needed)
            loop = Loop(item.shape, item.axes, Graph(inputs, {}, item.steps, outputs))
            item = Instruction(fused, tuple(inputs), {"loop": loop}, outputs, item.steps[-1].origin)
        needed.update(item.reads)
        instrs.append(item)
    return instrs[::-1]
