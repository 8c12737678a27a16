"""Reverse mode at singular points: the terms that the chain rule loses to 0 * inf or 0 / 0.

The rules take 0 * inf as 0. That is right for an element that the loss discards, as `where` does.
It is wrong where arithmetic made the zero, as cos does in cos(sqrt(x)) at 0. If a graph has such a
point, trial passes tell the two apart, and find the lost term by L'Hôpital's rule, or make it NaN.
"""

import math
from collections.abc import Callable
from contextvars import copy_context
from functools import partial, reduce

from xpgrad.autodiff.backward import Seeds
from xpgrad.autodiff.reverse import Node
from xpgrad.autodiff.targets import Targets
from xpgrad.autodiff.trial_passes import Cotangents, TrialPasses, apply, constants
from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Value, innermost
from xpgrad.core.capture_api import capturing
from xpgrad.core.dtypes import dtype_of, ignore_fp_errors
from xpgrad.core.symbols import spelled
from xpgrad.ops import elementary, indexing, reductions
from xpgrad.ops.checks import anywhere, noise_like
from xpgrad.ops.creation import full_like, to_device
from xpgrad.ops.linalg.degenerate import SpectralOp
from xpgrad.ops.pointwise import (
    Singular,
    add,
    chain,
    divide,
    equal,
    isnan,
    less_equal,
    logical_and,
    logical_or,
    multiply,
    not_equal,
    subtract,
    where,
    without_derivative,
)
from xpgrad.ops.singular import Flagged


def lost_terms(seeds: Seeds, targets: Targets, create_graph: bool) -> Seeds:
    """More seeds for a backward pass, which add the terms that its rules would lose."""
    graph = TrialPasses(seeds, targets, create_graph)
    suspects = [node for node in graph.nodes if type(node.saved) is Flagged]
    pointwise = [node for node in suspects if isinstance(node.op, Singular)]
    terms = _pointwise_terms(graph, pointwise) if _is_any_singular(graph, pointwise) else []
    spectral = [node for node in suspects if _has_used_ties(graph, node)]
    if spectral:
        live = graph.perturbed(spectral, spectral)
        # `_spectral_curvature` is valid only if the graph has no other singular node.
        is_alone = len(spectral) == 1 and not terms and not graph.is_differentiated(spectral[0])
        for node in filter(live.__contains__, spectral):
            curvature = partial(_spectral_curvature, graph, node) if is_alone else None
            term = node.op.lost_term(graph.saved(node), live[node], curvature)
            terms += [] if term is None else [(graph.parents(node)[0], term)]
    return [(parent, term) for parent, term in terms if parent in graph.reached]


def _mask(node: Node) -> Value:
    return node.op.is_singular(constants(node.saved))


def _is_any_singular(graph: TrialPasses, nodes: list[Node]) -> bool:
    """Whether any node is at a singular point. One combined test costs one GPU wait or guard."""
    masks: dict[object, Value] = {}  # joined by shape, so that a compiled step has few reductions
    for node in nodes:
        if not node.op.is_kink or graph.is_differentiated(node):
            key = *map(spelled, (mask := _mask(node)).shape), device_of(mask)
            masks[key] = logical_or(masks[key], mask) if key in masks else mask
    flags = [
        indexing.reshape(reductions.any_of(x, axes=tuple(range(x.ndim))), ())
        for x in masks.values()
    ]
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
    """First the ops with infinite derivatives, then the kinks, whose terms build on theirs."""
    is_singular = _uncaptured(lambda: {node: anywhere(_mask(node)) for node in nodes})
    if capturing.get() is not None:  # this adds a guard that the other nodes stay regular
        _is_any_singular(graph, [node for node in nodes if not is_singular[node]])
    nodes = [node for node in nodes if is_singular[node]]
    poles = [node for node in nodes if not node.op.is_kink]
    kinks = [node for node in nodes if node.op.is_kink and graph.is_differentiated(node)]
    terms: Seeds = []
    for group, sources in ((poles, nodes), (kinks, kinks)):
        if group and _uncaptured(_may_lose_term, graph, group, sources):
            found = _limits(graph, group, sources)
            terms, graph.seeds = terms + found, graph.seeds + found
    return terms


def needs_later_ops(nodes: list[Node], is_nested: bool) -> bool:
    """Whether the derivative at one of these flagged nodes may depend on how its result is used."""
    if not all(isinstance(node.op, Singular) for node in nodes):
        return True
    nodes = [n for n in nodes if (is_nested or not n.op.is_kink) and anywhere(_mask(n))]
    if is_nested or not nodes:
        return bool(nodes)
    with ignore_fp_errors():
        probes = [seed for node in nodes for seed in _nan_terms(node, _mask(node))]
        return TrialPasses(probes, Targets(), False).reaches_target(probes)


def _may_lose_term(graph: TrialPasses, nodes: list[Node], sources: list[Node]) -> bool:
    if not any(map(graph.is_differentiated, nodes)):  # a quick test for the usual case
        probes = [seed for node in nodes for seed in _nan_terms(node, _mask(node))]
        if not graph.reaches_target([seed for seed in probes if seed[0] in graph.reached]):
            return False
    return any(anywhere(lost) for lost, *_ in _losses(graph, nodes, sources).values())


def _losses(graph: TrialPasses, nodes: list[Node], sources: list[Node]) -> dict[Node, Value]:
    """Three masks per node: a term may be lost, the cotangent is 0, and no other singular point
    lies on the way from the loss."""
    plain, beside = graph.plain(set(nodes)), graph.perturbed(set(nodes), set(sources))
    found = {}
    for node in filter(beside.__contains__, plain):
        lost = logical_and(_mask(node), not_equal(beside[node], 0))
        is_zero = equal(plain[node], 0)
        lost = lost if node.op.is_kink else logical_and(lost, is_zero)
        found[node] = lost, is_zero, equal(beside[node], beside[node])
    return found


def _is_real_kink(node: Node) -> bool:
    """Whether the op is abs or copysign of real numbers, with no curvature on either side of 0."""
    is_abs = node.op in (elementary.absolute, elementary.copysign)
    return is_abs and all(dtype_of(x).kind != "c" for x in node.parents or () if x is not None)


def _nan_terms(node: Node, mask: Value) -> Seeds:
    """NaN for each argument, where `mask` is true and the op's derivative is not finite."""
    ones = where(mask, full_like(mask, 1, node.shape, dtype_of(node)), 0)
    partials = apply(node, ones, constants(node.saved))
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
    for node, (lost, is_zero, is_direct) in losses.items():
        (c, check), saved, op = (x[node] for x in estimates), graph.saved(node), node.op
        gap = elementary.absolute(subtract(c, check))
        agree = logical_or(equal(c, check), less_equal(gap, multiply(elementary.absolute(c), 1e-3)))
        if _is_real_kink(node):
            c = where(lost, where(agree, c, where(logical_or(is_zero, isnan(c)), math.nan, 0)), 0)
        else:
            c = where(lost, where(reduce(logical_and, (is_zero, is_direct, agree)), c, math.nan), 0)
        terms += [] if op.limits or op.is_kink else _nan_terms(node, lost)
        for i, parent in enumerate(graph.parents(node)):
            limit = op.limits[i] if i < len(op.limits) else None
            if parent is None or (op.limits and not limit):
                continue
            if op.is_kink:
                terms.append((parent, limit.times(c, saved) if limit else chain(c, saved[i])))
            elif (x := saved[-1] if saved[i] is None else saved[i]) is not None:
                term = multiply(c, limit.times(1, saved)) if limit else 0
                term = add(term, without_derivative(x))  # the term holds only to first order
                terms.append((parent, where(lost, term, 0)))
    return terms


def _hessian_diagonal(graph: TrialPasses, losses: dict[Node, Value], trial: int) -> Cotangents:
    vectors = {}
    for i, (node, (lost, *_)) in enumerate(losses.items()):
        noise = noise_like(full_like(lost, 0, node.shape, dtype_of(node)), 2 * i + trial)
        vectors[node] = where(lost, add(noise, 2), 0)
    pairs = [(node, v) for node, v in vectors.items() if node.op.limits]
    found = (
        graph.curvature(vectors, lambda g: [(g[n], v) for n, v in vectors.items()])
        if pairs
        else None
    )
    diagonal = dict.fromkeys(vectors, math.nan)
    return (
        diagonal if found is None else diagonal | {n: divide(found.get(n, 0), v) for n, v in pairs}
    )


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
