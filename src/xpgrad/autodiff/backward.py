"""Reverse mode, second half: go through the graph from its results back to its leaves."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from types import NoneType
from typing import Any

from xpgrad.autodiff.borrowed import unborrowed
from xpgrad.autodiff.modes import tracing
from xpgrad.autodiff.multiple_results import ResultCotangents
from xpgrad.autodiff.reverse import TAPE, Node, Parents, ReverseBox, ReverseTrace
from xpgrad.autodiff.targets import Targets
from xpgrad.core.adapters import device_of
from xpgrad.core.autocast import caster
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import PYTHON_NUMBERS, dtype_of, ignore_fp_errors
from xpgrad.core.errors import GradientError
from xpgrad.core.op import OPS
from xpgrad.ops.checks import UncertainCotangent
from xpgrad.ops.creation import full
from xpgrad.ops.elementary import conjugate
from xpgrad.ops.indexing import Cell, SparseCotangent, read
from xpgrad.ops.linear import unbroadcast
from xpgrad.ops.pointwise import add, cast
from xpgrad.ops.singular import FLAGGED
from xpgrad.ops.sparse import RowGradient, SparseLookup

Seeds = list[tuple[Node, Value]]  # where a pass starts: nodes, each with its cotangent
Rule = Callable[[Node, Value, list[Value], Parents], Sequence[Value]]

MAX_VIEW_PATH = 8  # a sparse cotangent skips at most this many views on the way to their base
NOT_ARRAYS = frozenset((*PYTHON_NUMBERS, NoneType))
LEAVES, USER_GRADIENTS = Targets(), Targets(for_user=True)


def backward(
    seeds: Iterable[tuple[Node, Value]],
    *,
    retain: bool,
    create_graph: bool = False,
    targets: Targets = USER_GRADIENTS,
    rule: Rule | None = None,
) -> dict[Node, Value]:
    """The gradients of the leaves and of the nodes with `retain_grad`, given those of some results.

    Rules are plain transposes. Conjugating on the way in and out gives PyTorch's complex gradient.
    """
    token = caster.set(None)  # no autocast: each rule runs in the precision that its op ran in
    try:
        with ignore_fp_errors():  # an infinite derivative may be masked by a later step
            seeds = [(node, conjugate(g)) for node, g in seeds]
            seeds += lost_terms(seeds, targets, create_graph)
            return pull_back(
                seeds, retain=retain, create_graph=create_graph, targets=targets, rule=rule
            )
    finally:
        caster.reset(token)


def lost_terms(seeds: Seeds, targets: Targets, create_graph: bool) -> Seeds:
    """Cotangents that the chain rule would lose at a singular point, such as sqrt(0), if any."""
    if not FLAGGED:
        return []
    from xpgrad.autodiff import singular_points  # which itself runs backward passes

    return singular_points.lost_terms(seeds, targets, create_graph)


def pull_back(
    seeds: Seeds,
    *,
    retain: bool = False,  # keep the graph for another pass
    create_graph: bool = False,  # record this pass on the tape
    targets: Targets = LEAVES,
    rule: Rule | None = None,  # replaces `apply_rule`, so that `xg.viz` can watch each step
    probing: bool = False,  # see `Pending.resolve`
) -> dict[Node, Value]:
    """Apply the chain rule at each node, from the newest to the oldest."""
    pending, gradients = Pending(targets, probing), dict[Node, Value]()
    while seeds:
        pending.add(*seeds.pop())
    while pending.queue:
        node = heappop(pending.queue)[1]  # every op that used this node has been visited
        g, op, parents, saved = pending.sums.pop(node), node.op, node.parents, node.saved
        if op is None or node.watch:  # a leaf, or a node with hooks
            if (g := targets.visit(node, g, gradients)) is None:
                continue
        elif type(g) is Cell and not op.takes_cell:
            g = g.value
        if saved is None or parents is None:
            raise _already_freed(node)
        if create_graph:
            saved = boxed_again(TAPE, node, saved, parents)
        if rule is None and op.formula is None:
            cotangents = op.vjp(g, saved, parents, **node.params)
        else:
            cotangents = (rule or apply_rule)(node, g, saved, parents)
        if not retain:  # an op that is not registered, such as a user's, may keep arrays elsewhere
            node.is_spent = NOT_ARRAYS.issuperset(map(type, saved)) and OPS.get(op.name) is op
            node.saved, node.parents = (saved, parents) if node.is_spent else (None, None)
        for position, cotangent in enumerate(cotangents):
            if cotangent is not None and parents[position] is not None:
                pending.add(parents[position], cotangent)
        g = saved = cotangent = cotangents = None  # free these before the next rule allocates
    return gradients


class Pending:
    """The nodes that a pass has yet to visit, each with the sum of its cotangents so far."""

    def __init__(self, targets: Targets, probing: bool) -> None:
        self.sums: dict[Node, Value] = {}
        self.queue: list[tuple[int, Node]] = []  # a heap, with the newest node first
        self.targets, self.probing = targets, probing

    def add(self, node: Node, cotangent: Value) -> None:
        """Add a cotangent, after undoing the op's broadcasting and dtype promotion."""
        if (kind := type(cotangent)) in _SPECIAL_COTANGENTS:
            return _SPECIAL_COTANGENTS[kind](self, node, cotangent)
        if kind is not Cell and (
            len(shape := cotangent.shape) != len(node.shape)  # first: `!=` would guard symbols
            or shape != node.shape
            or cotangent.dtype is not node.dtype
        ):
            cotangent = cast(unbroadcast(cotangent, node.shape), dtype_of(node))
        if (so_far := self.sums.get(node)) is None:
            heappush(self.queue, (node.order, node))
        else:
            so_far = so_far.value if type(so_far) in (Cell, RowGradient) else so_far
            cotangent = add(so_far, cotangent.value if kind is Cell else cotangent)
        self.sums[node] = cotangent

    def add_sparse(self, node: Node, part: SparseCotangent) -> None:
        """Add straight into the base of a chain of views, so that no view needs a full array."""
        path = part.path
        if type(path) is SparseLookup and self.targets.sparse and node.op is None:
            self.add_rows(
                node, RowGradient.of(part.indices[0], unborrowed(part.value), node.shape[0])
            )
            return
        while is_view(node) and not node.watch and len(path) < MAX_VIEW_PATH:
            path, node = node.params["path"] + path, node.parents[0]  # type: ignore[index]
        if node not in self.sums:
            device = device_of(part.value)
            zeros = full(shape=node.shape, fill=0, dtype=dtype_of(node), device=device)
            self.add(node, Cell(zeros, exclusive=True))
        elif type(so_far := self.sums[node]) is not Cell:
            self.sums[node] = Cell(so_far.value if type(so_far) is RowGradient else so_far)
        self.sums[node].write(part.value, path, part.indices, add=True)

    def add_rows(self, leaf: Node, gradient: RowGradient) -> None:
        """Keep a table's gradient sparse, unless it has a dense term too."""
        if leaf not in self.sums:
            heappush(self.queue, (leaf.order, leaf))
            self.sums[leaf] = gradient
        elif type(self.sums[leaf]) is RowGradient:
            self.sums[leaf] = self.sums[leaf].joined(gradient)
        else:
            self.add_sparse(leaf, SparseCotangent(gradient.values, (), [gradient.rows]))

    def add_results(self, node: Node, cotangents: ResultCotangents) -> None:
        if node not in self.sums:
            heappush(self.queue, (node.order, node))
        sums = self.sums.setdefault(node, ResultCotangents([None] * len(cotangents)))
        for i, g in enumerate(cotangents):
            if g is not None:
                sums[i] = g if sums[i] is None else add(sums[i], g)

    def resolve(self, node: Node, uncertain: UncertainCotangent) -> None:
        """Add the known part, once two trial passes show that the unknown part reaches no leaf."""
        if not self.probing:
            targets = replace(self.targets, for_user=False, sparse=False)
            sample, control = (
                pull_back([(node, probe)], retain=True, targets=targets, probing=True)
                for probe in (uncertain.sample, uncertain.control)
            )
            for leaf, reached in sample.items():
                uncertain.check(reached, control.get(leaf, reached))
        self.add(node, uncertain.value)


_SPECIAL_COTANGENTS: dict[type, Callable[[Pending, Node, Any], None]] = {
    SparseCotangent: Pending.add_sparse,
    ResultCotangents: Pending.add_results,
    UncertainCotangent: Pending.resolve,
}


def is_freed(node: Node) -> bool:
    """Whether an earlier pass has freed the node, or one that it reaches through spent nodes."""
    waiting, seen = [node], set[Node]()
    while waiting:
        seen.add(node := waiting.pop())
        if node.op is not None and node.saved is None:
            return True
        if node.is_spent:
            waiting += [x for x in node.parents or () if x is not None and x not in seen]
    return False


def is_view(node: Node) -> bool:
    """Whether the node is a slice, reshape or transpose. It saves no array, so is never freed."""
    return node.op is read and len(node.parents or ()) == 1


def apply_rule(node: Node, g: Value, saved: list[Value], parents: Parents) -> Sequence[Value]:
    """One node's backward step: its `vjp` rule, a fused kernel, or its formula's derivative."""
    if node.op.formula is None:
        return node.op.vjp(g, saved, parents, **node.params)
    needs = tuple([parent is not None for parent in parents])
    cotangents = node.op.fused_backward([g, *saved], {"needs": needs, **node.params})
    if cotangents is not NotImplemented:
        return cotangents
    trace = ReverseTrace()
    inputs = [trace.leaf(arg) if need else arg for arg, need in zip(saved, needs, strict=False)]
    with tracing(trace):
        out = node.op.formula(*inputs, **node.params)
    pairs = zip(out, g, strict=True) if type(out) is tuple else [(out, g)]
    found = pull_back([(y.node, gy) for y, gy in pairs if gy is not None and trace.owns(y)])
    return [found.get(x.node) if trace.owns(x) else None for x in inputs]


def boxed_again(
    trace: ReverseTrace, node: Node, saved: list[Value], parents: Parents
) -> list[Value]:
    """Box the saved values again, so that `trace` records the rule.

    Nodes save unboxed values, as a saved box of the result would be a reference cycle.
    """
    has_several = node.dtype is None
    boxed = [
        value if value is None or source is None else ReverseBox(value, trace, source)
        for value, source in zip(saved, parents if has_several else [*parents, node], strict=False)
    ]
    return [*boxed, *trace.box_results(node, saved[len(parents) :])] if has_several else boxed


def _already_freed(node: Node) -> GradientError:
    shape = "" if node.dtype is None else f", of shape {tuple(node.shape)}"
    return GradientError(
        f"backward() reached the result of {node.op.name}{shape}, whose graph an earlier "
        "backward() has freed. Pass retain_graph=True to that call, or .detach() the values that "
        "are carried from one step to the next."
    )
