"""Reverse mode at singular points: the terms that the chain rule loses to 0 * inf or 0 / 0.

The rules take 0 * inf as 0. That is right for an element that the loss discards, as `where` does.
It is wrong where arithmetic made the zero, as cos does in cos(sqrt(x)) at 0. If a graph has such a
point, trial passes tell the two apart, and find the lost term by L'Hôpital's rule, or make it NaN.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import partial, reduce

from xpgrad.autodiff.backward import Seeds, apply_rule, boxed_again, pull_back
from xpgrad.autodiff.batching import BatchBox
from xpgrad.autodiff.modes import is_differentiated, paused_below, run_paused
from xpgrad.autodiff.results import ResultOf
from xpgrad.autodiff.reverse import TAPE, Node, Parents, ReverseTrace
from xpgrad.autodiff.targets import Targets
from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Box, Value, innermost, is_number
from xpgrad.core.capture_api import capturing
from xpgrad.core.dtypes import dtype_of
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import reraise_sticky
from xpgrad.ops import activations, elementary, indexing, linear, losses, reductions
from xpgrad.ops.checks import anywhere, noise_like
from xpgrad.ops.creation import full_like, to_device
from xpgrad.ops.linalg.degenerate import SpectralOp
from xpgrad.ops.pointwise import (
    Pointwise,
    Singular,
    add,
    chain,
    divide,
    equal,
    isinf,
    isnan,
    less_equal,
    logical_and,
    logical_or,
    multiply,
    not_equal,
    sign,
    subtract,
    where,
    without_derivative,
)
from xpgrad.ops.singular import Flagged

Cotangents = dict[Node, Value]
Weights = Callable[[Cotangents], list[tuple[Value, Value]]]  # pairs cotangents with a vector each
Step = Callable[[Node, Value, list[Value]], Sequence[Value]]

# Besides the pointwise ops, those whose derivative can be zero by arithmetic.
SMOOTH = {
    linear.matrix_product, reductions.product, reductions.cumulative_prod, activations.softmax,
    activations.log_softmax, activations.class_loss, losses.squared_distance, losses.huber,
}  # fmt: skip
SIMPLE = Pointwise, linear.LinearOp, linear.MatrixProduct, indexing.Read, reductions.Reduction


def lost_terms(seeds: Seeds, targets: Targets, create_graph: bool) -> Seeds:
    """More seeds for a backward pass, which add the terms that its rules would lose."""
    graph = TrialPasses(seeds, targets, create_graph)
    suspects = [node for node in graph.nodes if type(node.saved) is Flagged]
    pointwise = [node for node in suspects if isinstance(node.op, Singular)]
    terms = _pointwise_terms(graph, pointwise) if _is_any_singular(graph, pointwise) else []
    spectral = [node for node in suspects if _has_used_ties(graph, node)]
    if spectral:
        live = graph.perturbed(spectral, spectral)
        # A second derivative by one node cannot pass through another singular node.
        is_alone = len(spectral) == 1 and not terms and not graph.is_differentiated(spectral[0])
        for node in filter(live.__contains__, spectral):
            curvature = partial(_spectral_curvature, graph, node) if is_alone else None
            term = node.op.lost_term(graph.saved(node), live[node], curvature)
            terms += [] if term is None else [(graph.parents(node)[0], term)]
    return [(parent, term) for parent, term in terms if parent in graph.reached]


class TrialPasses:
    """Backward passes that leave the graph intact, and report the cotangents at chosen nodes."""

    def __init__(self, seeds: Seeds, targets: Targets, create_graph: bool) -> None:
        self.seeds, self.create_graph = list(seeds), create_graph
        self.targets = replace(targets, for_user=False)
        self.reached, waiting = set[Node](), [node for node, _ in seeds]
        while waiting:
            node = waiting.pop()
            is_wanted = node is not None and (targets.inputs is None or node in targets.needed)
            if is_wanted and node not in self.reached and (node.saved is not None or not node.op):
                self.reached.add(node)
                waiting += node.parents or ()
        self.results_used = defaultdict[Node, set[int]](set)  # of each op with several results
        for node in self.reached:
            if type(node.op) is ResultOf:
                self.results_used[self.parents(node)[0]].add(node.op.index)
        self.nodes = sorted(self.reached, key=lambda node: -node.order)  # parents come first

    def parents(self, node: Node) -> Parents:
        return node.parents or []

    def saved(self, node: Node, trace: ReverseTrace | None = None) -> list[Value]:
        """The node's saved values, boxed again if `trace` or the tape is to record their use."""
        trace = TAPE if self.create_graph else trace
        saved = node.saved or []
        return saved if trace is None else boxed_again(trace, node, saved, self.parents(node))

    def is_differentiated(self, node: Node) -> bool:
        """Whether a second derivative will be taken of this node's rule."""
        return self.create_graph or any(map(is_differentiated, node.saved or ()))

    def run(self, seeds: Seeds, watched: Collection[Node], step: Step) -> Cotangents:
        found: Cotangents = {}
        oldest = max(node.order for node in watched)

        def rule(node: Node, g: Value, saved: list[Value], parents: Parents) -> Sequence[Value]:
            if node in watched:
                found[node] = g
            if node.order >= oldest or node.op.communicates:
                return ()
            pairs = zip(step(node, g, saved), parents, strict=False)
            return [x if p and (p.saved is not None or not p.op) else None for x, p in pairs]

        pull_back(list(seeds), retain=True, rule=rule, probing=True)
        return found

    def plain(self, watched: Collection[Node]) -> Cotangents:
        """The cotangents that the real pass will bring to these nodes."""
        seeds = [(node, _constant(g)) for node, g in self.seeds]
        return self.run(seeds, watched, lambda node, g, saved: _apply(node, g, _constants(saved)))

    def perturbed(self, watched: Collection[Node], sources: Collection[Node]) -> Cotangents:
        """The cotangents just beside the singular points: zero only for discarded elements.

        They are NaN where they have passed a singular point of one of the pointwise `sources`.
        """
        affected = set(sources)
        for node in self.nodes:
            if not affected.isdisjoint(self.parents(node)):
                affected.add(node)

        def step(node: Node, g: Value, saved: list[Value]) -> Sequence[Value]:
            saved, op = _constants(saved), node.op
            if node in sources and isinstance(op, Singular):
                g = where(logical_and(op.is_singular(saved), not_equal(g, 0)), math.nan, g)
            if op in SMOOTH or (isinstance(op, Pointwise) and op.name not in elementary.SELECTING):
                origins = [*self.parents(node), node]
                moves = [x in affected for x in origins]
                moves[0] &= op is not chain  # its first factor is a cotangent, not a derivative
                saved = [_nudged(x) if flag else x for x, flag in zip(saved, moves, strict=False)]
            with suppress(GradientError), reraise_sticky():
                return _apply(node, g, saved)
            # The op rejects this made-up cotangent, so count all of its first argument as used.
            return [noise_like(saved[0])] if saved and saved[0] is not None else []

        return self.run([(node, _constant(g)) for node, g in self.seeds], watched, step)

    def curvature(self, watched: Collection[Node], weights: Weights) -> Cotangents | None:
        """A Hessian-vector product: the derivative of the cotangents that `weights` weights.

        It is None if a rule on the way, such as a user's, cannot be differentiated.
        """
        trace = TAPE if self.create_graph else ReverseTrace()

        def twice() -> Cotangents:
            first = self.run(
                self.seeds, watched, lambda n, g, _: _apply(n, g, self.saved(n, trace))
            )
            seeds = [(g.node, weight) for g, weight in weights(first) if trace.owns(g)]
            return self.run(seeds, watched, lambda n, g, _: _apply(n, g, self.saved(n)))

        with suppress(Exception), reraise_sticky():
            return run_paused(min(paused_below.get(), trace.level), twice)
        return None

    def reaches_target(self, seeds: Seeds) -> bool:
        """Whether a NaN in the seeds gets to a leaf. That of a norm's zero vector does not."""
        is_unknown = False

        def rule(node: Node, g: Value, saved: list[Value], parents: Parents) -> Sequence[Value]:
            nonlocal is_unknown
            if not isinstance(node.op, SIMPLE):
                is_unknown = is_unknown or not hasattr(g, "shape") or anywhere(isnan(g))
            elif not is_unknown and anywhere(isnan(g)):
                pairs = zip(_apply(node, g, _constants(saved)), parents, strict=False)
                return [x if parent in self.reached else None for x, parent in pairs]
            return ()

        found = pull_back(seeds, retain=True, targets=self.targets, rule=rule, probing=True)
        return is_unknown or any(anywhere(isnan(g)) for g in found.values())


def _apply(node: Node, g: Value, saved: list[Value]) -> Sequence[Value]:
    return apply_rule(node, g, saved, node.parents or [])


def _constant(x: Value) -> Value:
    """`x` without its derivatives. Outside a capture, its capture's box is dropped too."""
    if isinstance(x, BatchBox):
        return BatchBox(_constant(x.value), x.trace)
    keeps = not isinstance(x, Box) or x.trace is capturing.get()
    return x if keeps else _constant(x.value)


def _constants(values: Sequence[Value] | None) -> list[Value]:
    return list(map(_constant, values or ()))


def _nudged(x: Value) -> Value:
    """`x`, moved off 0, 1 and the infinities, which are where derivatives vanish."""
    if x is None or is_number(x):
        return x
    return add(multiply(where(isinf(x), multiply(sign(x), 4), x), 0.97), 0.01)


def _mask(node: Node) -> Value:
    return node.op.is_singular(_constants(node.saved))


def _is_any_singular(graph: TrialPasses, nodes: list[Node]) -> bool:
    """This waits for a GPU once. A compiled step gets one guard, that the answer stays no."""
    masks = [_mask(node) for node in nodes if not node.op.is_kink or graph.is_differentiated(node)]
    flags = [indexing.reshape(reductions.any_of(x, axes=tuple(range(x.ndim))), ()) for x in masks]
    if not flags:
        return False
    flag = reduce(logical_or, [to_device(x, device_of(flags[0])) for x in flags])
    is_any, capture = _uncaptured(anywhere, innermost(flag)), capturing.get()
    if capture is not None and not is_any and not capture.communicates:
        anywhere(flag, only_to_refuse=True)
    return is_any


def _uncaptured(function: Callable[..., Value], *args: Value) -> Value:
    context = copy_context()
    context.run(capturing.set, None)
    return context.run(function, *args)


def _pointwise_terms(graph: TrialPasses, nodes: list[Node]) -> Seeds:
    """A kink loses only second derivatives, and its term builds on those of the other ops."""
    nodes = _uncaptured(lambda: [n for n in nodes if anywhere(_mask(n))])
    poles = [node for node in nodes if not node.op.is_kink]
    kinks = [node for node in nodes if node.op.is_kink and graph.is_differentiated(node)]
    terms: Seeds = []
    for group, sources in ((poles, nodes), (kinks, kinks)):
        if group and _uncaptured(_may_lose_term, graph, group, sources):
            found = _limits(graph, group, sources)
            terms, graph.seeds = terms + found, graph.seeds + found
    return terms


def _may_lose_term(graph: TrialPasses, nodes: list[Node], sources: list[Node]) -> bool:
    if not any(map(graph.is_differentiated, nodes)):  # this test is quick, and usually settles it
        probes = [seed for node in nodes for seed in _nan_terms(node, _mask(node))]
        if not graph.reaches_target([seed for seed in probes if seed[0] in graph.reached]):
            return False
    return any(anywhere(lost) for lost, _ in _losses(graph, nodes, sources).values())


def _losses(graph: TrialPasses, nodes: list[Node], sources: list[Node]) -> dict[Node, Value]:
    """For each node: where it loses a term, and where L'Hôpital's rule may find that term."""
    plain, beside = graph.plain(set(nodes)), graph.perturbed(set(nodes), set(sources))
    found = {}
    for node in filter(beside.__contains__, plain):
        lost = logical_and(_mask(node), not_equal(beside[node], 0))
        is_zero, is_simple = equal(plain[node], 0), equal(beside[node], beside[node])
        lost = lost if node.op.is_kink else logical_and(lost, is_zero)
        found[node] = lost, lost if _is_real_abs(node) else logical_and(is_zero, is_simple)
    return found


def _is_real_abs(node: Node) -> bool:
    """Its second derivative is 0 on both sides, so it needs no zero cotangent to have a limit."""
    return node.op is elementary.absolute and dtype_of(node.parents[0]).kind != "c"  # type: ignore[index]


def _nan_terms(node: Node, mask: Value) -> Seeds:
    """NaN for each argument, where `mask` is true and the op's derivative is not finite."""
    ones = where(mask, full_like(mask, 1, node.shape, dtype_of(node)), 0)
    partials = _apply(node, ones, _constants(node.saved))
    pairs = zip(node.parents or (), partials, strict=True)
    return [(parent, multiply(x, 0)) for parent, x in pairs if parent is not None]


def _limits(graph: TrialPasses, nodes: list[Node], sources: list[Node]) -> Seeds:
    """With y the op's result, a cotangent g = c (y - y0) loses c times the op's `limits`.

    c is a diagonal element of the loss's Hessian in y. Two products with random vectors find it,
    and show that the rest of its row is zero.
    """
    losses = _losses(graph, nodes, sources)
    estimates = [_hessian_diagonal(graph, losses, trial) for trial in range(2)]
    terms: Seeds = []
    for node, (lost, is_simple) in losses.items():
        (c, check), saved, op = (x[node] for x in estimates), graph.saved(node), node.op
        gap = elementary.absolute(subtract(c, check))
        agree = logical_or(equal(c, check), less_equal(gap, multiply(elementary.absolute(c), 1e-3)))
        fallback = where(isnan(c), c, 0) if _is_real_abs(node) else math.nan
        c = where(lost, where(logical_and(is_simple, agree), c, fallback), 0)
        terms += [] if op.limits or op.is_kink else _nan_terms(node, lost)
        for i, parent in enumerate(graph.parents(node)):
            limit = op.limits[i] if i < len(op.limits) else None
            if parent is not None and op.is_kink:
                terms.append((parent, limit.times(c, saved) if limit else chain(c, saved[i])))
            elif parent is not None and saved[i] is not None:
                term = multiply(c, limit.times(1, saved)) if limit else 0
                term = add(term, without_derivative(saved[i]))  # it is right only to first order
                terms.append((parent, where(lost, term, 0)))
    return terms


def _hessian_diagonal(graph: TrialPasses, losses: dict[Node, Value], trial: int) -> Cotangents:
    vectors = {}
    for i, (node, (lost, _)) in enumerate(losses.items()):
        noise = noise_like(full_like(lost, 0, node.shape, dtype_of(node)), 2 * i + trial)
        vectors[node] = where(lost, add(noise, 2), 0)
    products = None
    if any(node.op.limits for node in losses):
        products = graph.curvature(vectors, lambda g: [(g[n], v) for n, v in vectors.items()])
    return {
        node: divide(
            math.nan if products is None or not node.op.limits else products.get(node, 0), v
        )
        for node, v in vectors.items()
    }


def _has_used_ties(graph: TrialPasses, node: Node) -> bool:
    """Whether a factorization has equal values, and the loss reads both values and vectors."""
    if not isinstance(node.op, SpectralOp):
        return False
    used = graph.results_used[node]
    return node.op.values_at in used and len(used) > 1 and anywhere(node.op.ties(node.saved or []))


def _spectral_curvature(graph: TrialPasses, node: Node, shift: Value) -> list[Value] | None:
    """How the cotangents of the node's vectors change as its values move along `shift`."""
    found = graph.curvature({node}, lambda g: [(g[node][node.op.values_at], shift)])
    return None if found is None else found.get(node, [])
