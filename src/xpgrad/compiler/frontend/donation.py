"""Donation: a replay may overwrite an input array that nobody else can see, to save memory."""

import sys
from dataclasses import dataclass, field

from xpgrad.compiler.frontend.guards.base import Guards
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
    slots: dict[Slot, Var] = field(default_factory=dict)  # each input with its next value
    sources: dict[Var, str] = field(default_factory=dict)  # the expression to pass for each
    lines: list[str] = field(default_factory=list)  # these store the program's outputs

    def add(self, slot: Slot, successor: Var, condition: str) -> None:
        self.slots[slot] = successor
        self.sources[slot.var] = (
            f"{slot.array_name} if {condition} else duplicate({slot.array_name})"
        )


def plan_donations(guards: Guards, effects: SideEffects, graph: Graph) -> Donations:
    """An old gradient that is donated becomes an input of the graph, though nothing reads it."""
    plan, inputs = Donations(), set(graph.inputs)
    viewed = {id(slot.cell) for slot in guards.views.values()}

    def can_donate(slot: Slot, var: Var) -> bool:
        is_alone = effects.uses[var] == 1 and not effects.uses[slot.var]
        return is_alone and var.ndim > 0 and id(slot.cell) not in viewed

    for slot, var in effects.updated:
        cell, old, new = slot.cell_name, slot.array_name, effects.outputs[var]
        if is_donated := can_donate(slot, var) and slot.var in inputs:
            plan.add(slot, var, f"{cell}.exclusive")
        value = new if slot.node is None else f"ReverseBox({new}, TAPE, {slot.node_name})"
        plan.lines += [
            f"if {new} is {old}: {cell}.version += 1",
            f"else: {cell}.replace({value}, {is_donated})",
        ]
    for found, var, name in effects.gradients:
        slot, new = found.slot, effects.outputs[var]
        cell, is_unread = slot.cell_name, slot.var not in inputs and found.name not in effects.named
        if is_donated := can_donate(slot, var) and is_unread:
            # Reuse the old gradient's memory only if nobody has read the array (`exclusive`), and
            # nobody holds the tensor or a view of it (reference counts).
            counts = f"getrefcount({found.name}) == getrefcount({cell}) == {ONE_OWNER}"
            plan.add(slot, var, f"{cell}.exclusive and {counts}")
            graph.inputs.append(slot.var)
        plan.lines += [
            f"if {new} is {slot.array_name}: {name} = {found.name}",
            f"else: {name} = wrap_mutable({new}); {name}._cell.replace({new}, {is_donated})",
        ]
    return plan
