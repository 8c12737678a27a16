"""Reverse mode, second half: walk the graph from its results back to its leaves."""

from collections.abc import Callable, Iterable
from heapq import heappop, heappush
from typing import Any

from xpgrad.autodiff.modes import tracing
from xpgrad.autodiff.reverse import TAPE, Node, ReverseBox, ReverseTrace
from xpgrad.core.adapters import device_of
from xpgrad.core.autocast import caster
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import dtype_of, ignore_fp_errors
from xpgrad.core.errors import GradientError
from xpgrad.ops.checks import UncertainCotangent
from xpgrad.ops.creation import full
from xpgrad.ops.elementary import conjugate
from xpgrad.ops.indexing import Cell, SparseCotangent, read
from xpgrad.ops.linear import unbroadcast
from xpgrad.ops.pointwise import add, cast

LONGEST_PATH = 8  # through more views than this, a part is written out in full


def backward(
    seeds: Iterable[tuple[Node, Value]], *, retain: bool, create_graph: bool = False
) -> dict[Node, Value]:
    """The gradients of the leaves and of the watched nodes, given those of some results.

    Rules are plain transposes. Conjugating on the way in and out gives PyTorch's complex gradient.
    """
    token = caster.set(None)  # each rule runs in the precision that its op ran in
    try:
        with ignore_fp_errors():  # a slope may be infinite where nothing flows
            seeds = [(node, conjugate(g)) for node, g in seeds]
            return pull_back(seeds, retain, create_graph, True)
    finally:
        caster.reset(token)


def is_view(node: Node) -> bool:
    """Views save no arrays, so they are never freed."""
    return node.op is read and len(node.parents or ()) == 1


def pull_back(
    seeds: list[tuple[Node, Value]],
    retain: bool,
    create_graph: bool,
    conjugated: bool,
    probing: bool = False,
    rule: Callable[..., Any] | None = None,  # by which `xg.viz` watches each step
) -> dict[Node, Value]:
    pending: dict[Node, Any] = {}
    queue: list[tuple[int, Node]] = []
    gradients = {}
    while seeds:
        _accumulate(pending, queue, *seeds.pop())
    while queue:
        node = heappop(queue)[1]  # every node that used this one is newer, so its sum is complete
        g, op, parents, saved = pending.pop(node), node.op, node.parents, node.saved
        if op is None or node.watch:
            g = g.value if type(g) is Cell else g
            gradient = conjugate(g) if conjugated else g
            for hook in list(node.watch.hooks.values()) if node.watch and not probing else ():
                gradient = hook(gradient)
                g = conjugate(gradient)
            if op is None or (node.watch and node.watch.receiver):
                gradients[node] = gradient
            if op is None:
                continue
        elif type(g) is Cell and not op.takes_cell:
            g = g.value
        if saved is None or parents is None:
            raise GradientError(
                f"backward() reached the result of {op.name}, of shape {tuple(node.shape)}, whose "
                "graph an earlier backward() has freed. Pass retain_graph=True to that call, or "
                ".detach() the values that are carried from one step to the next."
            )
        if create_graph:
            saved = _back_on_tape(saved, [*parents, node])
        if rule is not None:
            cotangents = rule(node, g, saved, parents)
        elif op.formula is None:
            cotangents = op.vjp(g, saved, parents, **node.params)
        else:
            cotangents = layer_vjp(node, g, saved, parents)
        if not retain and not (op is read and len(parents) == 1):
            node.saved = node.parents = None
        for position, cotangent in enumerate(cotangents):
            if cotangent is not None and parents[position] is not None:
                if type(cotangent) is UncertainCotangent:
                    cotangent = (
                        cotangent.value if probing else _settle(parents[position], cotangent)
                    )
                _accumulate(pending, queue, parents[position], cotangent)
        g = saved = cotangent = cotangents = None  # free these before the next rule allocates
    return gradients


def _settle(node: Node, doubt: UncertainCotangent) -> Value:
    """The cotangent, once it is clear that its unknown term would reach no leaf."""
    sample, control = (
        pull_back([(node, probe)], True, False, False, probing=True)
        for probe in (doubt.sample, doubt.control)
    )
    for leaf, reached in sample.items():
        doubt.check(reached, control.get(leaf, reached))
    return doubt.value


def _accumulate(
    pending: dict[Node, Any], queue: list[tuple[int, Node]], node: Node, cotangent: Any
) -> None:
    kind = type(cotangent)
    if kind is SparseCotangent:
        _accumulate_part(pending, queue, node, cotangent)
        return
    if kind is not Cell and (cotangent.shape != node.shape or cotangent.dtype is not node.dtype):
        cotangent = cast(unbroadcast(cotangent, node.shape), dtype_of(node))
    if node in pending:
        so_far = pending[node]
        so_far = so_far.value if type(so_far) is Cell else so_far
        cotangent = add(so_far, cotangent.value if kind is Cell else cotangent)
    else:
        heappush(queue, (node.order, node))
    pending[node] = cotangent


def _accumulate_part(
    pending: dict[Node, Any], queue: list[tuple[int, Node]], node: Node, part: SparseCotangent
) -> None:
    """Add into the base of a chain of views, so that none of them needs a full cotangent."""
    path = part.path
    while is_view(node) and not node.watch and len(path) < LONGEST_PATH:
        path, node = node.params["path"] + path, node.parents[0]  # type: ignore[index]
    if node not in pending:
        zeros = full(shape=node.shape, fill=0, dtype=dtype_of(node), device=device_of(part.value))
        _accumulate(pending, queue, node, Cell(zeros, exclusive=True))
    elif type(pending[node]) is not Cell:
        pending[node] = Cell(pending[node])
    pending[node].write(part.value, path, part.indices, add=True)


def _back_on_tape(saved: list[Value], nodes: list[Any]) -> list[Value]:
    """Box saved values again, so that the rules are recorded. Saving boxes would make cycles."""
    return [
        value if value is None or node is None else ReverseBox(value, TAPE, node)
        for value, node in zip(saved, nodes, strict=False)
    ]


def layer_vjp(node: Node, g: Value, args: list[Value], parents: list[Any]) -> Any:
    """The fused kernel for a plain derivative. If that is traced in turn, derive the formula."""
    needs = tuple([parent is not None for parent in parents])
    cotangents = node.op.fused_backward([g, *args], {"needs": needs, **node.params})
    if cotangents is not NotImplemented:
        return cotangents
    trace = ReverseTrace()
    inputs = [trace.leaf(arg) if need else arg for arg, need in zip(args, needs, strict=False)]
    with tracing(trace):
        out = node.op.formula(*inputs, **node.params)
    found = pull_back([(out.node, g)], False, False, False) if trace.owns(out) else {}
    return [found.get(x.node) if trace.owns(x) else None for x in inputs]
