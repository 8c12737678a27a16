"""Extra backward passes over a graph, with which `singular_points.py` examines it."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace

from xpgrad.autodiff.backward import Seeds, apply_rule, boxed_again, pull_back
from xpgrad.autodiff.batching import BatchBox
from xpgrad.autodiff.modes import is_differentiated, paused_below, run_paused
from xpgrad.autodiff.multiple_results import ResultOf
from xpgrad.autodiff.reverse import TAPE, Node, Parents, ReverseTrace
from xpgrad.autodiff.targets import Targets
from xpgrad.core.boxes import Box, Value, is_number
from xpgrad.core.capture_api import capturing
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import reraise_sticky
from xpgrad.ops import activations, dense, elementary, indexing, linear, losses, reductions
from xpgrad.ops.checks import anywhere, noise_like
from xpgrad.ops.linalg.degenerate import SpectralOp
from xpgrad.ops.pointwise import (
    Pointwise,
    Singular,
    add,
    chain,
    isinf,
    isnan,
    logical_and,
    multiply,
    not_equal,
    sign,
    where,
)

Cotangents = dict[Node, Value]
Weights = Callable[[Cotangents], list[tuple[Value, Value]]]  # pairs cotangents with a vector each
Step = Callable[[Node, Value, list[Value]], Sequence[Value]]

# The ops, besides pointwise ones, whose derivative can happen to be zero at some inputs.
SMOOTH = {
    elementary.tanh_backward, elementary.tanh_double_backward, dense.affine,
    linear.matrix_product, reductions.product, reductions.cumulative_prod, activations.softmax,
    activations.log_softmax, activations.class_loss, losses.squared_distance, losses.huber,
    losses.huber_distance,
}  # fmt: skip
# The ops whose first argument is a cotangent. If that is zero, they discard the derivative.
CHAIN_STEPS = {chain, elementary.tanh_backward, elementary.tanh_double_backward}
SIMPLE = Pointwise, linear.LinearOp, linear.MatrixProduct, indexing.Read, reductions.Reduction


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
        seeds = [(node, constant(g)) for node, g in self.seeds]
        return self.run(seeds, watched, lambda node, g, saved: apply(node, g, constants(saved)))

    def perturbed(self, watched: Collection[Node], sources: Collection[Node]) -> Cotangents:
        """The cotangents just beside the singular points: zero only for discarded elements.

        They are NaN where they have passed a singular point of one of the pointwise `sources`.
        """
        affected, at_ties = set(sources), any(isinstance(n.op, SpectralOp) for n in sources)
        for node in self.nodes:
            if not affected.isdisjoint(self.parents(node)):
                affected.add(node)

        def step(node: Node, g: Value, saved: list[Value]) -> Sequence[Value]:
            saved, op = constants(saved), node.op
            if node in sources and isinstance(op, Singular):
                g = where(logical_and(op.is_singular(saved), not_equal(g, 0)), math.nan, g)
            if op in SMOOTH or (isinstance(op, Pointwise) and op.name not in elementary.SELECTING):
                origins = [*self.parents(node), node]
                moves = [x in affected for x in origins]
                moves[0] &= op not in CHAIN_STEPS or at_ties
                saved = [
                    _nudged(x, at_ties) if flag else x
                    for x, flag in zip(saved, moves, strict=False)
                ]
            with suppress(GradientError), reraise_sticky():
                return apply(node, g, saved)
            # The op rejects this made-up cotangent, so count all of its first argument as used.
            return [noise_like(saved[0])] if saved and saved[0] is not None else []

        return self.run([(node, constant(g)) for node, g in self.seeds], watched, step)

    def curvature(self, watched: Collection[Node], weights: Weights) -> Cotangents | None:
        """A Hessian-vector product: the derivative of the cotangents that `weights` weights.

        It is None if a rule on the way, such as a user's, cannot be differentiated.
        """
        trace = TAPE if self.create_graph else ReverseTrace()

        def twice() -> Cotangents:
            first = self.run(self.seeds, watched, lambda n, g, _: apply(n, g, self.saved(n, trace)))
            seeds = [(g.node, weight) for g, weight in weights(first) if trace.owns(g)]
            return self.run(seeds, watched, lambda n, g, _: apply(n, g, self.saved(n)))

        with suppress(Exception), reraise_sticky():
            return run_paused(min(paused_below.get(), trace.level), twice)
        return None

    def reaches_target(self, seeds: Seeds) -> bool:
        """Whether a NaN in the seeds reaches a leaf, or some rule on the way masks it out."""
        is_unknown = False

        def rule(node: Node, g: Value, saved: list[Value], parents: Parents) -> Sequence[Value]:
            nonlocal is_unknown
            if not isinstance(node.op, SIMPLE) and node.op not in (*CHAIN_STEPS, dense.affine):
                is_unknown = is_unknown or not hasattr(g, "shape") or anywhere(isnan(g))
            elif not is_unknown and anywhere(isnan(g)):
                pairs = zip(apply(node, g, constants(saved)), parents, strict=False)
                return [x if parent in self.reached else None for x, parent in pairs]
            return ()

        found = pull_back(seeds, retain=True, targets=self.targets, rule=rule, probing=True)
        return is_unknown or any(anywhere(isnan(g)) for g in found.values())


def apply(node: Node, g: Value, saved: list[Value]) -> Sequence[Value]:
    return apply_rule(node, g, saved, node.parents or [])


def constant(x: Value) -> Value:
    """`x` without its derivatives. Outside a capture, its capture's box is dropped too."""
    if isinstance(x, BatchBox):
        return BatchBox(constant(x.value), x.trace)
    keeps = not isinstance(x, Box) or x.trace is capturing.get()
    return x if keeps else constant(x.value)


def constants(values: Sequence[Value] | None) -> list[Value]:
    return list(map(constant, values or ()))


def _nudged(x: Value, unevenly: bool) -> Value:
    """`x`, moved off 0, 1 and the infinities, where derivatives vanish. `unevenly` breaks ties."""
    if x is None or is_number(x):
        return x
    shift = multiply(add(noise_like(x), 2), 0.01) if unevenly else 0.01
    return add(multiply(where(isinf(x), multiply(sign(x), 4), x), 0.97), shift)
