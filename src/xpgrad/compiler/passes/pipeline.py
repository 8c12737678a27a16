"""The passes that run for every device, in order."""

from xpgrad.compiler.passes.basic import fold_constants, prune
from xpgrad.compiler.passes.cse import share_repeats
from xpgrad.compiler.passes.effects import (
    communicates,
    must_run,
    overwritten,
    updates_last,
)
from xpgrad.compiler.passes.simplify import simplify
from xpgrad.core.graph import Graph, Instruction
from xpgrad.ops.indexing import write

SMALL_CONSTANT = 4096  # elements


def optimize(graph: Graph) -> Graph:
    """Prune, simplify, fold constants and merge repeated instructions. The graph stays pure."""
    graph = simplify(prune(graph, must_run))
    graph = fold_constants(graph, _is_worth_folding, must_run)
    return updates_last(prune(share_repeats(graph), must_run))


def _is_worth_folding(instr: Instruction) -> bool:
    """Folding is skipped where the constant would be larger than the instruction's operands."""
    if overwritten(instr) or communicates(instr):
        return instr.op is write and instr.out.size <= 64
    return sum(x.size for x in instr.results) <= max(
        [SMALL_CONSTANT, *(x.size for x in instr.reads)]
    )
