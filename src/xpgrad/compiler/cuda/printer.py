"""CUDA source for a fused group, specialized to its operands' sizes and strides.

A thread takes a pack of neighbouring elements. A reduction that is too long for one block leaves
partial results, which a second kernel combines, so there are no atomics and no run-to-run changes.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xpgrad.adapters.cupy.launch import PACK_BYTES, THREADS, power_of_two
from xpgrad.compiler.cuda.expressions import C_TYPES, computed, converted, literal, scalar_expr
from xpgrad.compiler.cuda.passes import for_gpu
from xpgrad.compiler.expressions import REDUCTIONS
from xpgrad.compiler.passes.fusion import Loop, reduces
from xpgrad.compiler.passes.pipeline import optimize
from xpgrad.core.boxes import Shape
from xpgrad.core.dtypes import DType, int32, is_floating, uint64
from xpgrad.core.graph import Graph, Var

ENOUGH_BLOCKS, PACKS_PER_THREAD, MAX_PACKED_BYTES = 1024, 8, 256
COMBINERS = {"sum": ("Add", 0), "max": ("Maximum", -math.inf), "min": ("Minimum", math.inf)}


class Operand(NamedTuple):
    """An array, with a stride in elements for each axis of the loop."""

    dtype: DType
    strides: Shape
    is_aligned: bool = True


class Result(NamedTuple):
    """The name and the dtype of a value in the kernel, and how it is reduced, if at all."""

    value: str
    given: DType
    dtype: DType
    reduction: str = ""


class KernelLaunch(NamedTuple):
    """A kernel that takes its results and then its operands.

    `order` lists the results' axes from the largest stride to the smallest. If a reduction spans
    several blocks along y, each block leaves a partial result, and `finish` combines them.
    """

    source: str
    grid: tuple[int, int]
    block: tuple[int, int]
    order: Shape
    finish: "KernelLaunch | None"
    sizes: tuple[np.integer, ...]  # further arguments, if lengths and strides are not in the source


class _Axis(NamedTuple):
    length: int
    is_reduced: bool
    strides: Shape  # one for each array


def cuda_source(graph: Graph) -> str:
    """The kernels that a GPU would get for a graph, for operands in C order. It needs no GPU.

    >>> import numpy as np, xpgrad as xg
    >>> from xpgrad.compiler.capture import capture
    >>> graph = capture(lambda x: xg.exp(x) * 2, np.ones(4096, np.float32))
    >>> print(cuda_source(graph))  # doctest: +ELLIPSIS
    // exp multiply, over (4096,), in 4 x 1 blocks of 256 x 1 threads
    __global__ ... fused(float *__restrict__ out0, const float *__restrict__ in0) {
    ...
            const float v0 = exp(x0);
            const float v1 = v0 * 2.0f;
    ...
    """
    return source_of(launches_in_c_order(for_gpu(optimize(graph))))


def launches_in_c_order(graph: Graph) -> list[KernelLaunch]:
    launches = []
    for loop in (step.params["loop"] for step in graph.steps if step.name == "fused"):
        shapes = [(1,) * (len(loop.shape) - x.ndim) + x.shape for x in loop.body.inputs]
        pairs = zip(loop.body.inputs, shapes, strict=True)
        operands = [Operand(x.dtype, _dense(shape, range(len(shape)))) for x, shape in pairs]
        launches.append(print_loop(loop, operands))
    return launches


def source_of(launches: Sequence[KernelLaunch]) -> str:
    kernels = [k.source for launch in launches for k in (launch, launch.finish) if k]
    return "\n".join(dict.fromkeys(kernels))


def accumulator(result: DType) -> DType:
    """The dtype of a reduction's accumulator. Unsigned, since signed overflow is undefined."""
    return {"b": int32, "i": uint64}.get(result.kind, computed(result))


def print_loop(loop: Loop, operands: Sequence[Operand], any_size: bool = False) -> KernelLaunch:
    """With `any_size`, lengths and strides are arguments, so one kernel serves many shapes."""
    names = {x: f"x{i}" for i, x in enumerate(loop.body.inputs)}
    lines: list[str] = []
    reductions = {}
    for step in loop.body.steps:
        (out,) = step.results
        if reduces(step):
            x = step.args[0]
            reductions[out] = Result(names[x], x.dtype, out.dtype, REDUCTIONS[step.name])
            continue
        expr = scalar_expr(step)
        assert expr is not None
        args = [
            converted(names[x], x.dtype, dtype) if isinstance(x, Var) else literal(x, dtype)
            for x, dtype in zip(step.args, expr.takes, strict=True)
        ]
        value = converted(expr.expression.format(*args), computed(out.dtype), out.dtype)
        names[out] = f"v{len(lines)}"
        lines.append(f"const {C_TYPES[computed(out.dtype)]} {names[out]} = {value};")
    results = [reductions.get(x) or Result(names[x], x.dtype, x.dtype) for x in loop.body.outputs]
    title = " ".join(step.name for step in loop.body.steps)
    return _launch(title, loop.shape, loop.axes or (), operands, lines, results, any_size)


def _dense(shape: Sequence[int], order: Sequence[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step * (shape[axis] > 1), step * shape[axis]
    return tuple(strides)


def _order(shape: Shape, operands: Sequence[Operand]) -> Shape:
    """The axis order of the first operand that is not broadcast, so channels last stays so."""
    for x in operands:
        if all(stride or length == 1 for stride, length in zip(x.strides, shape, strict=True)):
            moving = [axis for axis, length in enumerate(shape) if length > 1]
            by_stride = iter(sorted(moving, key=lambda axis: -abs(x.strides[axis])))
            return tuple(next(by_stride) if n > 1 else axis for axis, n in enumerate(shape))
    return tuple(range(len(shape)))


def _merged(shape: Shape, reduced: Shape, order: Shape, arrays: list[Operand]) -> list[_Axis]:
    """The loop's axes, outermost first. Neighbours merge where every array is contiguous."""
    axes: list[_Axis] = []
    for i in (axis for axis in order if shape[axis] > 1):
        axis = _Axis(shape[i], i in reduced, tuple(x.strides[i] for x in arrays))
        if axes and axes[-1][1:] == (axis.is_reduced, tuple(axis.length * s for s in axis.strides)):
            axis = axis._replace(length=axis.length * axes.pop().length)
        axes.append(axis)
    return axes or [_Axis(1, False, (0,) * len(arrays))]


def _pack_size(arrays: list[Operand], inner: _Axis) -> int:
    """Elements per pack: 16 bytes of the narrowest float, or fewer if registers would run out."""
    moving = [x.dtype for x, stride in zip(arrays, inner.strides, strict=True) if stride]
    n = PACK_BYTES // min((dtype.itemsize for dtype in moving if is_floating(dtype)), default=4)
    while n > 1 and n * sum(dtype.itemsize for dtype in moving) > MAX_PACKED_BYTES:
        n //= 2
    return math.gcd(n, inner.length)


def _launch(
    title: str, shape: Shape, reduced: Shape, operands: Sequence[Operand], lines: list[str],
    results: list[Result], any_size: bool,
) -> KernelLaunch:  # fmt: skip
    order = _order(shape, operands)
    small = [1 if axis in reduced else length for axis, length in enumerate(shape)]
    written = [Operand(x.dtype, _dense(small if x.reduction else shape, order)) for x in results]
    arrays = [*written, *operands]
    axes = _merged(shape, reduced, order, arrays)
    n, along_x = _pack_size(arrays, axes[-1]), axes[-1].is_reduced
    counts = [axis.length for axis in axes[:-1]] + [axes[-1].length // n]
    terms = math.prod(count for count, axis in zip(counts, axes, strict=True) if axis.is_reduced)
    places = math.prod(counts) // terms

    # A group of threads reduces the `terms` of each of the `places` in the result.
    # threadIdx.x follows the contiguous axis, so that a warp reads neighbouring addresses.
    if along_x:
        group_threads = max(
            power_of_two(terms / PACKS_PER_THREAD, THREADS), power_of_two(terms, 32)
        )
    else:
        group_threads = power_of_two(terms, THREADS // power_of_two(places, 32))
    beside = max(power_of_two(places, THREADS // group_threads), 32 // group_threads)
    blocks = -(-places // beside)
    parts = max(1, min(ENOUGH_BLOCKS // blocks, terms // (group_threads * PACKS_PER_THREAD)))
    parts = parts if title != "finish" else 1
    grid, block = (blocks, parts), (group_threads, beside) if along_x else (beside, group_threads)

    finish, size = None, math.prod(small)
    if parts > 1:
        reductions = [x for x in results if x.reduction]
        partial = [Operand(accumulator(x.dtype), (size, 1)) for x in reductions]
        reductions = [
            x._replace(value=f"x{i}", given=accumulator(x.dtype)) for i, x in enumerate(reductions)
        ]
        finish = _launch("finish", (parts, size), (0,), partial, [], reductions, any_size)
        results = [x._replace(dtype=accumulator(x.dtype)) if x.reduction else x for x in results]
    kernel = _LoopPlan(axes, counts, n, arrays, results, [] if any_size else None)
    heading = (
        f"// {title}, over {shape}, in {blocks} x {parts} blocks of {block[0]} x {block[1]} threads"
    )
    source = "\n".join([heading, *kernel.lines(lines, places, terms, size * (parts > 1)), ""])
    kind = np.int32 if kernel.index_type() == "int" else np.int64
    return KernelLaunch(source, grid, block, order, finish, tuple(map(kind, kernel.sizes or ())))


class _LoopPlan(NamedTuple):
    axes: list[_Axis]
    counts: list[int]  # the axes' lengths. The last is counted in packs.
    n: int
    arrays: list[Operand]  # the results, and then the operands
    results: list[Result]
    sizes: list[int] | None  # the values of the arguments n0, n1, ..., or None to print numbers

    def size(self, number: int) -> str:
        if self.sizes is None:
            return str(number)
        self.sizes.append(number)
        return f"n{len(self.sizes) - 1}"

    def lines(self, steps: list[str], places: int, terms: int, part_size: int) -> list[str]:
        end = self.size(places)
        operands = self.arrays[len(self.results) :]
        parameters = [
            f"{C_TYPES[x.dtype]} *__restrict__ out{i}" for i, x in enumerate(self.results)
        ]
        parameters += [
            f"const {C_TYPES[x.dtype]} *__restrict__ in{i}" for i, x in enumerate(operands)
        ]
        across, along = "yx" if self.axes[-1].is_reduced else "xy"
        index, reductions = (
            self.index_type(),
            [(i, x) for i, x in enumerate(self.results) if x.reduction],
        )
        body = [
            f"const {index} place = {index}(blockIdx.x) * blockDim.{across} + threadIdx.{across};"
        ]
        body += self.indices("place", False)
        if not reductions:
            body += [f"if (place >= {end}) return;", *self.pack(steps)]
        else:
            for i, x in reductions:
                start = (
                    COMBINERS[x.reduction][1] if is_floating(x.dtype) else int(x.reduction == "min")
                )
                body.append(
                    f"auto total{i} = splat<{self.n}>({literal(start, accumulator(x.dtype))});"
                )
            body += [
                f"for ({index} term = blockIdx.y * blockDim.{along} + threadIdx.{along};",
                f"     place < {end} && term < {self.size(terms)};",
                f"     term += gridDim.y * blockDim.{along}) {{",
                *_indented(self.indices("term", True) + self.pack(steps)),
                "}",
            ]
            part = f" + blockIdx.y * {self.size(part_size)}" if part_size else ""
            for i, x in reductions:
                combine = COMBINERS[x.reduction][0]
                body += [
                    f"const auto all{i} = reduce_along_{along}(total{i}, {combine}{{}});",
                    f"if (threadIdx.{along} == 0 && place < {end}) "
                    f"store(out{i}{self.offset(i)}{part}, all{i});",
                ]
        parameters += [f"{index} n{k}" for k in range(len(self.sizes or ()))]
        opening = f"__global__ void __launch_bounds__(THREADS, 1) fused({', '.join(parameters)}) {{"
        return [opening, *_indented(body), "}"]

    def index_type(self) -> str:
        reaches = [[axis.length * abs(stride) for stride in axis.strides] for axis in self.axes]
        furthest = max(math.prod(self.counts) * self.n, *map(sum, zip(*reaches, strict=True)))
        return "int" if furthest < 1 << 30 else "i64"

    def indices(self, flat: str, is_reduced: bool) -> list[str]:
        """Code that splits the flat index into an index for each reduced, or each kept, axis."""
        own = [k for k, axis in enumerate(self.axes) if axis.is_reduced == is_reduced]
        lines = []
        for k in (k for k in own if any(self.axes[k].strides)):
            faster = math.prod(self.counts[j] for j in own if j > k)
            code = f"{flat} / {self.size(faster)}" if faster > 1 else flat
            code += f" % {self.size(self.counts[k])}" if k != own[0] else ""
            code += f" * {self.n}" * (k == len(self.axes) - 1 and self.n > 1)
            lines.append(f"const {self.index_type()} i{k} = {code};")
        return lines

    def offset(self, array: int) -> str:
        strides = [axis.strides[array] for axis in self.axes]
        moving = [(k, stride) for k, stride in enumerate(strides) if stride]
        return "".join(f" + i{k}" if s == 1 else f" + i{k} * {self.size(s)}" for k, s in moving)

    def pack(self, steps: list[str]) -> list[str]:
        """Code that loads a pack of each operand, computes each element (lane), and stores."""
        before, lanes, after = [], [], []
        for i, x in enumerate(self.arrays[len(self.results) :]):
            array, kind = len(self.results) + i, C_TYPES[computed(x.dtype)]
            *outer, inner = (axis.strides[array] for axis in self.axes)
            start = f"in{i}{self.offset(array)}"
            if not inner or self.n == 1:
                before.append(f"const {kind} x{i} = load<1>({start})[0];")
            elif inner == 1 and x.is_aligned and not any(stride % self.n for stride in outer):
                before.append(f"const auto pack{i} = load<{self.n}>({start});")
                lanes.append(f"const {kind} x{i} = pack{i}[lane];")
            else:
                address = f"{start} + lane * {self.size(inner)}"
                lanes.append(f"const {kind} x{i} = load<1>({address})[0];")
        lanes += steps
        for i, y in enumerate(self.results):
            if y.reduction:
                term = converted(y.value, y.given, accumulator(y.dtype))
                lanes.append(
                    f"total{i}[lane] = {COMBINERS[y.reduction][0]}{{}}(total{i}[lane], {term});"
                )
            else:
                before.append(f"Pack<{C_TYPES[computed(y.dtype)]}, {self.n}> y{i};")
                lanes.append(f"y{i}[lane] = {y.value};")
                after.append(f"store(out{i}{self.offset(i)}, y{i});")
        loop = f"UNROLL for (int lane = 0; lane < {self.n}; lane++) {{"
        return [*before, loop, *_indented(lanes), "}", *after]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]
