"""The passes for a GPU: cuBLASLt epilogues, fusion, and one launch for all optimizer updates."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, cast

from xpgrad.adapters.cupy import products
from xpgrad.compiler.cuda.expressions import fits
from xpgrad.compiler.passes.basic import prune, rewrite
from xpgrad.compiler.passes.effects import UPDATES, claim_memory, must_run, overwritten
from xpgrad.compiler.passes.fusion import fuse
from xpgrad.core.adapters import Device, ExtraKernel
from xpgrad.core.boxes import Array, Namespace
from xpgrad.core.dtypes import is_floating
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.op import Op
from xpgrad.core.trees import tree_leaves
from xpgrad.ops.activations import gelu, masked_scale, relu
from xpgrad.ops.dense import affine

MAX_STEPS = 32  # in a group. More would hold more operands than a thread has registers.


class ActivatedAffine(Op):
    differentiable = False

    def __init__(self) -> None:
        self.name = "activated_affine"  # skips the registry of ops, since no trace sees this op

    def portable(self, xp: Namespace, /, *args: Array, **params: Any) -> Array:
        return products.activated_affine(*args, **params)


activated_affine = ActivatedAffine()


def for_gpu(graph: Graph, donated: Collection[Var] = (), gpu: Device | None = None) -> Graph:
    """Lower an optimized graph. If `gpu` is given, steps on other devices stay as they are."""

    def is_on_gpu(step: Instruction) -> bool:
        return gpu is None or all(x.device is gpu for x in step.results)

    graph = prune(
        _into_epilogues(rewrite(graph, _dropout_is_its_own_backward), is_on_gpu), must_run
    )
    graph = fuse(graph, lambda step: is_on_gpu(step) and fits(step), MAX_STEPS)
    graph = claim_memory(graph, donated)
    return replace(graph, steps=_updates_together(graph.steps, is_on_gpu))


def _dropout_is_its_own_backward(step: Instruction) -> list[Instruction]:
    if step.op != masked_scale.backward:
        return [step]
    (g, _, keep), params = step.args, {"scale": step.params["scale"]}
    return [Instruction(masked_scale, (g, keep), params, step.results[0], step.origin)]


def _into_epilogues(graph: Graph, is_on_gpu: Callable[[Instruction], bool]) -> Graph:
    """Merge an activation into the linear layer before it, unless the layer has another use."""
    uses = Counter([*(x for step in graph.steps for x in step.reads), *tree_leaves(graph.outputs)])
    layers = {step.out: step for step in graph.steps if step.op is affine and is_on_gpu(step)}

    def rule(step: Instruction) -> list[Instruction]:
        if not (step.op is relu or (step.op is gelu and step.params["approximate"])):
            return [step]
        x = step.args[0]
        if x not in layers or uses[x] > 1 or not is_floating(x.dtype):
            return [step]
        params = {"activation": step.name}
        return [Instruction(activated_affine, layers[x].args, params, step.out, step.origin)]

    return rewrite(graph, rule)


def _updates_together(
    steps: list[Instruction], is_on_gpu: Callable[[Instruction], bool]
) -> list[Instruction]:
    """Merge optimizer updates into one step, delaying each until some step depends on it."""
    ordered: list[Instruction] = []
    waiting: list[Instruction] = []
    reads: set[Var] = set()
    results: set[Var] = set()

    def launch() -> None:
        if waiting:
            first, args = waiting[0], tuple(x for step in waiting for x in step.args)
            outs = [step.out for step in waiting]
            many = ExtraKernel(cast(Op, first.op), "many")
            ordered.append(Instruction(many, args, first.params, outs, first.origin))
        for collection in (waiting, reads, results):
            collection.clear()

    for step in steps:
        written = [step.args[place] for place in overwritten(step)]
        joins = step.op in UPDATES and is_on_gpu(step)
        is_alike = joins and all((s.op, s.params) == (step.op, step.params) for s in waiting[:1])
        depends = not (results.isdisjoint(step.reads) and reads.isdisjoint(written))
        if depends or ((joins or written) and not is_alike):
            launch()
        if joins:
            waiting.append(step)
            reads.update(step.reads)
            results.update(step.results)
        else:
            ordered.append(step)
    launch()
    return ordered
