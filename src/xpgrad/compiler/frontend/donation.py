"""Which arrays a replay lets its program overwrite: those that nobody else can see."""

import sys
from dataclasses import dataclass, field

from xpgrad.compiler.frontend.guards.builder import GuardBuilder
from xpgrad.compiler.frontend.inputs import Slot
from xpgrad.compiler.frontend.side_effects import SideEffects
from xpgrad.core.graph import Graph, Var
from xpgrad.tensors.tensor import wrap


def _references_of_one_owner() -> int:
    """What `getrefcount` says of a local variable whose object has one other holder."""
    owner = wrap(None)
    cell = owner._cell
    return sys.getrefcount(cell)


ONE_OWNER = _references_of_one_owner()


@dataclass
class Donations:
    slots: dict[Slot, Var] = field(default_factory=dict)  # each with the value that follows it
    sources: dict[Var, str] = field(default_factory=dict)  # what the program gets in their place
    lines: list[str] = field(default_factory=list)  # that store the program's outputs

    def add(self, slot: Slot, successor: Var, condition: str) -> None:
        self.slots[slot] = successor
        self.sources[slot.var] = (
            f"{slot.array_name} if {condition} else duplicate({slot.array_name})"
        )


def plan_donations(walk: GuardBuilder, outcome: SideEffects, graph: Graph) -> Donations:
    """An old gradient that is donated becomes an input of the graph, though nothing reads it."""
    plan, inputs = Donations(), set(graph.inputs)
    viewed = {id(slot.cell) for slot in walk.views.values()}

    def can_pass_on(slot: Slot, var: Var) -> bool:
        is_alone = outcome.uses[var] == 1 and not outcome.uses[slot.var]
        return is_alone and var.ndim > 0 and id(slot.cell) not in viewed

    for slot, var in outcome.updated:
        cell, old, new = slot.cell_name, slot.array_name, outcome.outputs[var]
        if is_donated := can_pass_on(slot, var) and slot.var in inputs:
            plan.add(slot, var, f"{cell}.exclusive")
        value = new if slot.node is None else f"ReverseBox({new}, TAPE, {slot.node_name})"
        plan.lines += [
            f"if {new} is {old}: {cell}.version += 1",
            f"else: {cell}.replace({value}, {is_donated})",
        ]
    for found, var, name in outcome.gradients:
        slot, new = found.slot, outcome.outputs[var]
        cell, is_unread = slot.cell_name, slot.var not in inputs and found.name not in outcome.named
        if is_donated := can_pass_on(slot, var) and is_unread:
            # The bit says that nobody has the array. The counts say so of the tensor and its views.
            counts = f"getrefcount({found.name}) == getrefcount({cell}) == {ONE_OWNER}"
            plan.add(slot, var, f"{cell}.exclusive and {counts}")
            graph.inputs.append(slot.var)
        plan.lines += [
            f"if {new} is {slot.array_name}: {name} = {found.name}",
            f"else: {name} = wrap_mutable({new}); {name}._cell.replace({new}, {is_donated})",
        ]
    return plan
