"""Running a lowered graph as kernel launches on the current stream."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from xpgrad.adapters.cupy import error_slot, random
from xpgrad.adapters.cupy.copies import copy_all
from xpgrad.adapters.cupy.graph_scalars import GraphScalars
from xpgrad.adapters.cupy.launch import PACK_BYTES, DeviceScalar, RawKernel, source
from xpgrad.adapters.cupy.layouts import empty_in, is_in, order_of
from xpgrad.adapters.cupy.operands import empty
from xpgrad.compiler.cuda.printer import KernelLaunch, Operand, accumulator, print_loop
from xpgrad.compiler.passes.effects import can_fail, checks_indices
from xpgrad.compiler.passes.fusion import Loop, fused, reduces
from xpgrad.core.adapters import Device, ExtraKernel
from xpgrad.core.boxes import Array, Value
from xpgrad.core.dtypes import float64, uint64
from xpgrad.core.graph import Graph, Instruction, ScalarInput, Var
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.ops.scatter import duplicate
from xpgrad.ops.threefry import random_bits

# Ops that `can_fail` does not know, but that neither raise nor wait on a GPU.
NEVER_WAITING = (
    "activated_affine", "last_writes", "cumprod", "searchsorted", "under_norm", "norm_gradient",
)  # fmt: skip


def is_update(step: Instruction) -> bool:
    return isinstance(step.op, ExtraKernel) and step.op.role == "many"


def may_raise(step: Instruction) -> bool:
    """Whether a step may raise on a GPU. A bad index does not: it goes to the error slot."""
    is_safe = checks_indices(step) or is_update(step) or step.name in NEVER_WAITING
    return can_fail(step) and not is_safe


def _copy_of(x: Array) -> Array:
    """A copy that keeps the order of the axes in memory."""
    out = empty_in(order_of(x), x)
    out[...] = x
    return out


@lru_cache(1024)
def _compiled(code: str) -> RawKernel:
    """Compile a generated kernel. Callers drop its heading comment, so more shapes share it."""
    import cupy

    module = cupy.RawModule(code=source("fused.cuh") + code, name_expressions=("fused",))
    return module.get_function("fused")


class LaunchSequence:
    """Runs a graph's steps. `donations` maps an output's position to the input it may overwrite."""

    def __init__(
        self, graph: Graph, donations: dict[int, int], gpu: Device, any_size: bool
    ) -> None:
        self.graph, self.donations, self.gpu, self.any_size = graph, donations, gpu, any_size
        self.outputs: list[Var] = tree_leaves(graph.outputs)
        self.number_places = [i for i, x in enumerate(graph.inputs) if isinstance(x, ScalarInput)]
        variables = [graph.inputs[i] for i in self.number_places]
        whole = {x for step in graph.steps if step.op is random_bits for x in step.reads}
        self.numbers = GraphScalars([uint64 if x in whole else float64 for x in variables])
        self.on_gpu = dict(zip(variables, self.numbers.arrays, strict=True))
        self.printed: dict[tuple[object, ...], tuple[KernelLaunch, list[RawKernel]]] = {}
        last_use = {x: step for step in graph.steps for x in (*step.results, *step.reads)}
        self.dying: dict[Instruction, set[Var]] = {step: set() for step in graph.steps}
        for x in last_use.keys() - set(self.outputs):
            self.dying[last_use[x]].add(x)
        failures = [i for i, step in enumerate(graph.steps) if may_raise(step)]
        self.safe = set(graph.steps[max(failures, default=-1) + 1 :])
        self.donated = {graph.inputs[i] for i in donations.values()}
        error_slot.slot(self.numbers.memory)  # create the slot now: that waits, so a capture cannot

    def set_numbers(self, inputs: Sequence[Value]) -> None:
        self.numbers.set([inputs[i] for i in self.number_places])

    def run(self, inputs: Sequence[Value]) -> list[Value]:
        """Launch all steps. Each output is its donated input, or shares memory with nothing."""
        values = self.graph.constants | dict(zip(self.graph.inputs, inputs, strict=True))
        for step in self.graph.steps:
            if step.op is fused:
                arrays = [self.on_gpu.get(x, values[x]) for x in step.args]
                found = self._fused(step.params["loop"], arrays)
                values.update(zip(step.results, found, strict=True))
                del arrays, found
            elif is_update(step):
                self._update(step, values)
            elif step.op is random_bits and step.out.device is self.gpu:
                seed, offset = (self._argument(x, values) for x in step.args)
                values[step.out] = random.random_bits(seed, offset, **step.params)
            else:
                step.run(values)
            for x in self.dying[step]:
                del values[x]
        return self._handed_over([values[x] for x in self.outputs], inputs)

    def _argument(self, x: Value, values: dict[Var, Value]) -> Value:
        if isinstance(x, ScalarInput):
            return DeviceScalar(self.on_gpu[x].data.ptr)
        return values[x] if isinstance(x, Var) else x

    def _fused(self, loop: Loop, arrays: list[Array]) -> list[Array]:
        key = loop, *[(x.strides, x.data.ptr % PACK_BYTES) for x in arrays]
        if key not in self.printed:  # this cache also keeps the kernels alive for the CUDA graph
            launch = print_loop(loop, [_operand(x, len(loop.shape)) for x in arrays], self.any_size)
            codes = [k.source.partition("\n")[2] for k in (launch, launch.finish) if k]
            self.printed[key] = launch, list(map(_compiled, codes))
        (launch, kernels), like = self.printed[key], self.numbers.memory
        outs = [empty_in(launch.order or None, like, x.shape, x.dtype) for x in loop.body.outputs]
        if launch.finish is None:
            kernels[0](launch.grid, launch.block, (*outs, *arrays, *launch.sizes))
            return outs
        reduced = {step.results[0] for step in loop.body.steps if reduces(step)}
        parts = {
            i: empty(like, (launch.grid[1], x.size), accumulator(x.dtype))
            for i, x in enumerate(loop.body.outputs)
            if x in reduced
        }
        results = [parts.get(i, out) for i, out in enumerate(outs)]
        kernels[0](launch.grid, launch.block, (*results, *arrays, *launch.sizes))
        finish = launch.finish
        arrays = [*(outs[i] for i in parts), *parts.values()]
        kernels[1](finish.grid, finish.block, (*arrays, *finish.sizes))
        return outs

    def _update(self, step: Instruction, values: dict[Var, Value]) -> None:
        """A donated parameter is updated in place, unless another value shares its memory."""
        width = len(step.args) // len(step.out)
        args = [self._argument(x, values) for x in step.args]
        calls = [args[start : start + width] for start in range(0, len(args), width)]
        sharers = Counter(_memory(x) for x in values.values())
        free = self.donated & self.dying[step] if step in self.safe else set()
        uses = Counter(step.reads)
        in_place = [
            x in free and uses[x] == 1 == sharers[_memory(values[x])] for x in step.args[::width]
        ]
        results = self.gpu.adapter.kernels[step.op](calls, in_place=in_place, **step.params)
        for outs, found in zip(step.out, results, strict=True):
            tree_map(values.__setitem__, outs, found)

    def _handed_over(self, outputs: list[Value], inputs: Sequence[Value]) -> list[Value]:
        taken = {_memory(x) for x in (*inputs, *self.graph.constants.values())}
        targets = {
            k: inputs[i] for k, i in self.donations.items() if can_hold(inputs[i], outputs[k])
        }
        for k, x in enumerate(outputs):
            if self.outputs[k].device is not self.gpu:
                outputs[k] = duplicate(x)
            elif k in targets and _place(x) == _place(targets[k]):
                outputs[k] = targets.pop(k)
            elif _memory(x) in taken or not (k in targets or is_in(order_of(x), x)):
                outputs[k] = _copy_of(x)
            elif k not in targets:
                taken.add(_memory(x))
        # Overwrite the donated inputs last, when no output is a view of one any more.
        copy_all((target, outputs[k]) for k, target in targets.items())
        return [targets.get(k, x) for k, x in enumerate(outputs)]


def _operand(x: Array, ndim: int) -> Operand:
    strides = [s // x.itemsize * (n > 1) for n, s in zip(x.shape, x.strides, strict=True)]
    return Operand(x.dtype, (0,) * (ndim - x.ndim) + tuple(strides), not x.data.ptr % PACK_BYTES)


def _memory(x: Value) -> int | None:
    """An id of the GPU allocation that holds `x`, or None for any other value."""
    return id(x.data.mem) if hasattr(x, "get") else None


def _place(x: Array) -> tuple[object, ...]:
    return x.data.ptr, x.strides


def can_hold(target: Value, x: Value) -> bool:
    if _memory(target) is None or _memory(x) is None or target.data.device_id != x.data.device_id:
        return False
    return (target.shape, target.dtype) == (x.shape, x.dtype) and is_in(order_of(target), target)
