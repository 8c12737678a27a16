"""Fusion: elementwise steps over one shape, and the reductions that end them, become one loop.

A group stays open, and grows, until something outside it needs one of its results. So an open
group depends only on steps that are already in order, and merging two can never make a cycle.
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
    """One pass over `shape`, for any device. It is the parameter of a `fused` step.

    The body's inputs are the step's arguments, and broadcast to `shape`. Its outputs are the step's
    results. Each of its steps either works element by element and has that shape, or reduces such
    a value over `axes`, and is then read by no other step of the body.
    """

    shape: Shape
    axes: tuple[int, ...] | None
    body: Graph

    def __repr__(self) -> str:
        return f"<{' '.join(step.name for step in self.body.steps)}>"


class Fused(Op):
    differentiable = False

    def __init__(self) -> None:
        self.name = "fused"  # not in the registry, as no trace ever meets it

    def portable(self, xp: Any, /, *args: Any, loop: Loop) -> Any:
        return loop.body.run(*args)


fused = Fused()


def reduces(step: Instruction) -> bool:
    """Of a step in a loop's body."""
    return "axes" in step.params


@dataclass(eq=False)
class _Group:
    shape: Shape | None  # None for a view, which waits too, so that it closes no group early
    axes: tuple[int, ...] | None = None
    steps: list[Instruction] = field(default_factory=list)


def fuse(graph: Graph, fits: Callable[[Instruction], bool], most_steps: int = MAX_STEPS) -> Graph:
    """Put each step that `fits` in a `fused` step. `fits` says what a printer can print."""
    order: list[Instruction | _Group] = []
    waiting: dict[Var, _Group] = {}  # the results of the open groups
    reader: dict[Var, Var] = {}  # for an array in memory, the latest result that was made from it
    reduced: set[Var] = set()

    def close(variables: Iterable[Var]) -> None:
        for x in variables:
            chain = []
            while x in waiting:
                chain.append(group := waiting[x])
                for step in group.steps:
                    del waiting[step.results[0]]
                x = group.steps[0].args[0] if group.shape is None else x
            order.extend(g.steps[0] if g.shape is None else g for g in reversed(chain))

    def join(step: Instruction) -> None:
        (out,) = step.results
        shape = (step.args[0] if reduces(step) else out).shape
        group = _Group(shape, step.params.get("axes"))
        close(
            [x for x in step.reads if x in waiting and (x in reduced or waiting[x].shape != shape)]
        )
        siblings = [reader.get(x, x) for x in step.reads if x.shape == shape and x.size > 1]
        for x in (*step.reads, *siblings):
            other = waiting.get(x)
            if other is None or other is group:
                continue
            agree = None in (group.axes, other.axes) or group.axes == other.axes
            if other.shape == shape and agree and len(group.steps + other.steps) < most_steps:
                other.steps += group.steps
                other.axes = group.axes if other.axes is None else other.axes
                waiting.update({member.results[0]: other for member in group.steps})
                group = other
            elif x in step.reads:
                close([x])
        reader.update({x: out for x in step.reads if x not in waiting})
        group.steps.append(step)
        waiting[out] = group
        if reduces(step):
            reduced.add(out)

    for step in graph.steps:
        if is_view(step):
            waiting[step.out] = _Group(None, None, [step])
        elif fits(step):
            join(step)
        else:  # what waits may read the memory that this step would like to overwrite
            close(list(waiting) if overwritten(step) else step.reads)
            order.append(step)
    close(list(waiting))
    return replace(graph, steps=_as_steps(order, graph))


def _as_steps(order: list[Instruction | _Group], graph: Graph) -> list[Instruction]:
    needed, steps = set(tree_leaves(graph.outputs)), []
    for item in reversed(order):
        if isinstance(item, _Group):
            assert item.shape is not None
            made = [step.results[0] for step in item.steps]
            inputs = [*dict.fromkeys(x for step in item.steps for x in step.reads if x not in made)]
            outputs = tuple(x for x in made if x in needed)
            loop = Loop(item.shape, item.axes, Graph(inputs, {}, item.steps, outputs))
            item = Instruction(fused, tuple(inputs), {"loop": loop}, outputs, item.steps[-1].origin)
        needed.update(item.reads)
        steps.append(item)
    return steps[::-1]
