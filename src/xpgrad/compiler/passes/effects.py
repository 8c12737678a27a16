"""What an instruction does besides computing: share memory, overwrite memory, or raise.

A captured graph is pure. `claim_memory`, the last pass, lets some instructions work in place.
"""

from collections.abc import Collection
from dataclasses import replace

from xpgrad.core.adapters import ExtraKernel
from xpgrad.core.graph import Graph, Instruction, ScalarInput, Var
from xpgrad.core.op import OPS
from xpgrad.core.trees import tree_leaves
from xpgrad.ops.composite import Composite
from xpgrad.ops.creation import count_up, full
from xpgrad.ops.elementary import power
from xpgrad.ops.indexing import read, write
from xpgrad.ops.linear import LinearOp, broadcast, matrix_product
from xpgrad.ops.optimizer_steps import OptimizerStep
from xpgrad.ops.pointwise import Pointwise, Unpromoted
from xpgrad.ops.reductions import Reduction
from xpgrad.ops.scatter import assign, duplicate, scatter
from xpgrad.ops.searching import RowWise, check_range
from xpgrad.ops.sparse import RowUpdate, first_occurrences
from xpgrad.ops.threefry import random_bits

UPDATES = {op for op in OPS.values() if isinstance(op, OptimizerStep | RowUpdate)}
NEVER_FAILING = {*UPDATES, read, write, full, count_up, duplicate, random_bits, matrix_product}
NEVER_FAILING.add(first_occurrences)
MATRIX_CHECKS = ("cholesky", "inv", "solve")  # code may call these only to see whether they raise


def is_view(instr: Instruction) -> bool:
    if instr.op is read:
        return len(instr.args) == 1 and not instr.params.get("copy")
    return instr.op is broadcast


def checks_indices(instr: Instruction) -> bool:
    if instr.op in (read, write):
        return len(instr.args) > (1 if instr.op is read else 2)
    return instr.op is check_range


def communicates(instr: Instruction) -> bool:
    """Whether it is a collective, which must run exactly once and in the recorded order."""
    return getattr(instr.op, "communicates", False)


def must_run(instr: Instruction) -> bool:
    """Whether it must run even if its result is unused: it may raise, or it is a collective."""
    return checks_indices(instr) or communicates(instr) or instr.name in MATRIX_CHECKS


def can_fail(instr: Instruction) -> bool:
    """Whether the instruction raises on some data, such as a bad label or a singular matrix."""
    if must_run(instr) or (instr.op is power and instr.out.dtype.kind == "i"):
        return True
    families = Pointwise, Composite, LinearOp, Reduction, RowWise
    if isinstance(instr.op, ExtraKernel):
        return instr.op.role == "many"
    return not (
        isinstance(instr.op, families) or instr.op in NEVER_FAILING or instr.name == "fused"
    )


def overwritten(instr: Instruction) -> list[int]:
    """The positions of the arguments whose memory the instruction may overwrite."""
    if instr.op in UPDATES:
        only_read = (1, 2) if isinstance(instr.op, RowUpdate) else (0, 1)
        rest = [(i, x) for i, x in enumerate(instr.args) if i not in only_read]
        return [i for i, x in rest if isinstance(x, Var) and not isinstance(x, ScalarInput)]
    return [0] if instr.op in (write, assign, scatter) else []


def updates_last(graph: Graph) -> Graph:
    """Move the optimizer's updates as late as possible, so that little can fail after them."""
    late: set[Var] = set()
    before: list[Instruction] = []
    after: list[Instruction] = []
    collective_is_late = False
    for instr in graph.steps:
        is_late = instr.op in UPDATES or not late.isdisjoint(instr.reads)
        if communicates(instr):
            is_late = collective_is_late = is_late or collective_is_late
        if is_late:
            late.update(instr.results)
        (after if is_late else before).append(instr)
    return replace(graph, steps=before + after)


def read_in_place(graph: Graph) -> Graph:
    """Turn the copy of a slice into a view, if nothing overwrites its base or returns the slice.

    Eager code copies a slice of an array that it writes to, such as a cache of keys, in case of
    another write.
    """
    base: dict[Var, Var] = {}
    for instr in graph.steps:
        if instr.op is read and len(instr.args) == 1:
            base[instr.out] = base.get(instr.args[0], instr.args[0])
    written = [instr.args[place] for instr in graph.steps for place in overwritten(instr)]
    changed, returned = {base.get(x, x) for x in written}, set(tree_leaves(graph.outputs))
    steps = []
    for instr in reversed(graph.steps):
        if not returned.isdisjoint(instr.results):
            returned.update(() if has_own_memory(instr) else instr.reads)
        elif instr.op is read and instr.out in base and base[instr.out] not in changed:
            instr = replace(instr, params={"path": instr.params["path"]})
        steps.append(instr)
    return replace(graph, steps=steps[::-1])


def claim_memory(graph: Graph, donated: Collection[Var]) -> Graph:
    """Let instructions work in place, inserting a copy where the old value is still needed.

    A donated input is overwritten only after the last instruction that can fail.
    """
    last_failure = max((i for i, instr in enumerate(graph.steps) if can_fail(instr)), default=-1)
    last_use = {x: i for i, instr in enumerate(graph.steps) for x in instr.reads}
    last_use |= dict.fromkeys(tree_leaves(graph.outputs), len(graph.steps))
    last_shared: dict[Var, int] = {}  # the last use of any possible view of a variable
    for instr in reversed(graph.steps):
        if not has_own_memory(instr):
            end = max(max(last_use.get(x, 0), last_shared.get(x, 0)) for x in instr.results)
            last_shared |= {x: max(end, last_shared.get(x, 0)) for x in instr.reads}
    owned: set[Var] = set()
    instrs = []
    for i, instr in enumerate(graph.steps):
        args = list(instr.args)
        for place in overwritten(instr):
            x = args[place]
            is_ours = x in owned or (x in donated and i > last_failure)
            is_dead = last_use[x] == i > last_shared.get(x, -1) and instr.reads.count(x) == 1
            if not (is_ours and is_dead):
                args[place] = replace(x)
                instrs.append(Instruction(duplicate, (x,), {}, args[place], instr.origin))
        if instr.op in (write, full) or instr.op in UPDATES:
            owned.update(x for x in instr.results if x.shape)  # NumPy may give a scalar for ()
        params = instr.params | {"reuse": True} if instr.op is write else instr.params
        instrs.append(Instruction(instr.op, tuple(args), params, instr.out, instr.origin))
    return replace(graph, steps=instrs)


def has_own_memory(instr: Instruction) -> bool:
    """Whether the results are certain not to be views of an operand that is still in use."""
    if isinstance(instr.op, Pointwise):
        return not isinstance(instr.op, Unpromoted)
    return (instr.op in NEVER_FAILING or instr.name == "fused") and not is_view(instr)
