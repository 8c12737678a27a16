"""Lower a fused group to a loop nest: order its axes, lay out its results, and split it up."""

import ctypes
import math
from collections.abc import Sequence
from functools import lru_cache
from operator import floordiv
from typing import Any

import numpy as np

from xpgrad.adapters.numpy.native import library
from xpgrad.compiler.cpu.calls import CCall, Nest
from xpgrad.compiler.cpu.expressions import scalar_expr
from xpgrad.compiler.cpu.printer import LoopLine, LoopOperand, LoopStore, print_loop
from xpgrad.compiler.cpu.views import StridedView, allocated, constant, is_below, merged
from xpgrad.compiler.expressions import REDUCTIONS
from xpgrad.compiler.passes.fusion import Loop, reduces
from xpgrad.core.boxes import Shape
from xpgrad.core.dtypes import DType, float32, float64, int64, is_bfloat16
from xpgrad.core.graph import Var
from xpgrad.core.symbols import SYMBOLS, computed, hint

PART_WORK = 1 << 14  # the least work, in elements times instructions, for one thread's part
MAX_PARTS = 32
FEW = 32  # elements
NARROW = 8  # columns
SHORT_ROWS = range(16, 129)  # columns: here the CPU's own prefetching falls behind
UNCACHED = 1 << 17  # elements
TRANSPOSING_PAYS = 1 << 12  # elements

_printed = lru_cache(maxsize=4096)(print_loop)


def number(value: Any, dtype: DType) -> StridedView:
    if type(value) not in SYMBOLS:
        return _number(repr(value), value, dtype)
    view = constant(np.zeros((), dtype))
    view.buffer.symbol = value
    return view


@lru_cache(maxsize=1024)
def _number(spelled: str, value: Any, dtype: DType) -> StridedView:
    return constant(
        np.asarray(value).astype(dtype) if dtype.kind == "b" else np.asarray(value, dtype)
    )


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def order_for(shape: Shape, operands: Sequence[StridedView]) -> list[int]:
    """The axis order in memory of the largest operands, so that channels-last images stay so."""
    if len(shape) < 2:
        return list(range(len(shape)))
    votes: dict[tuple[int, ...], int] = {tuple(range(len(shape))): 0}
    for x in operands:
        extent = math.prod(hint(n) for n, stride in zip(shape, x.strides, strict=True) if stride)
        votes[tuple(x.order)] = votes.get(tuple(x.order), 0) + extent
    return list(max(votes, key=votes.__getitem__))


def fused_calls(
    loop: Loop, operands: Sequence[StridedView]
) -> tuple[list[CCall], list[StridedView]]:
    """The calls, and the views of the results."""
    inputs, calls = [x.broadcast(loop.shape) for x in operands], []
    order = order_for(loop.shape, inputs)
    for i, x in enumerate(operands):
        if x.shape == loop.shape and _is_transposed(x, order):
            inputs[i] = allocated(x.shape, x.dtype, order)
            calls += copying(inputs[i], x)
    instrs = [(instr, scalar_expr(instr)) for instr in loop.body.steps if not reduces(instr)]
    places: dict[Any, int] = {x: i for i, x in enumerate(loop.body.inputs)}
    for instr, expr in instrs:
        assert expr is not None
        for i, x in enumerate(instr.args):
            if not isinstance(x, Var):
                places[instr, i] = len(inputs)
                inputs.append(number(x, expr.takes[i]).broadcast(loop.shape))
    lines: list[LoopLine] = []
    addresses: list[int] = []
    for instr, expr in instrs:
        assert expr is not None
        args = [places[x if isinstance(x, Var) else (instr, i)] for i, x in enumerate(instr.args)]
        places[instr.results[0]] = len(inputs) + len(lines)
        lines.append(LoopLine.of(expr, args, instr.results[0].dtype))
        if expr.block:
            addresses += [address_of(getattr(library(), f"block_{expr.block}")), 0]
        addresses += expr.ufunc or ()
    results = [allocated(x.shape, x.dtype, order) for x in loop.body.outputs]
    reductions = {instr.out: instr for instr in loop.body.steps if reduces(instr)}
    targets = [
        (places[reductions[x].args[0]], view, REDUCTIONS[reductions[x].name])
        if x in reductions
        else (places[x], view, "")
        for x, view in zip(loop.body.outputs, results, strict=True)
    ]
    return calls + _calls(loop.shape, order, inputs, lines, targets, addresses), results


def copying(target: StridedView, source: StridedView, add: bool = False) -> list[CCall]:
    """target[...] = source, or += source for one dtype."""
    if not target.size:
        return []
    source = source.broadcast(target.shape)
    if add:
        line = LoopLine((target.dtype,) * 2, (0, 1), target.dtype, "{0} + {1}")
        if is_bfloat16(target.dtype):
            line = LoopLine((float32,) * 2, (0, 1), float32, "rounded({0} + {1})")
        return _calls(target.shape, target.order, [target, source], [line], [(2, target, "")], [])
    if source.dtype != target.dtype:
        return _calls(target.shape, target.order, [source], [], [(0, target, "")], [])
    if _is_transposed(source, target.order):  # the adapter's copy transposes in registers
        return [CCall("map_copy", [target, source, source, source])]
    target, source = _as_bits(target), _as_bits(source)
    calls = _calls(target.shape, target.order, [source], [], [(0, target, "")], [])
    calls[0].is_copy = True
    return calls


def _as_bits(x: StridedView) -> StridedView:
    width = min(x.dtype.itemsize, 8)
    shape, strides = (*x.shape, x.dtype.itemsize // width), (*x.strides, width)
    return StridedView(x.buffer, x.offset, shape, strides, np.dtype(f"u{width}"))


def _is_transposed(x: StridedView, order: Sequence[int]) -> bool:
    if x.dtype != float32 or is_below(x.size, TRANSPOSING_PAYS) or len(x.shape) > 12:
        return False
    runs = x.permuted(order).runs
    return any(stride == 4 for _, stride in runs) and abs(hint(runs[-1][1])) > 4


def _worth_prefetching(
    arrays: list[StridedView], axes: list[tuple[int, list[int]]]
) -> tuple[int, ...]:
    """The numbers of the large float32 arrays that a nest reads or writes in short, dense rows."""
    (rows, down), (columns, across) = axes[-2:]
    if hint(columns) not in SHORT_ROWS or hint(rows) * hint(columns) < UNCACHED:
        return ()
    layouts = [(x.dtype, hint(down[i]), hint(across[i])) for i, x in enumerate(arrays)]
    return tuple(i for i, x in enumerate(layouts) if x == (float32, 4 * hint(columns), 4))


def _calls(
    shape: Shape, order: Sequence[int], inputs: list[StridedView], lines: list[LoopLine],
    targets: list[tuple[int, StridedView, str]], addresses: list[int],
) -> list[CCall]:  # fmt: skip
    """The calls for one loop. A target is (value number, destination, reduction or "").

    Reductions accumulate in float64, with a copy per part where parts would write to one place. The
    parts depend on the shape alone, so the number of threads changes no result.
    """
    gathered = {
        i: allocated(x.shape, int64 if x.dtype == int64 else float64, order)
        for i, (_, x, how) in enumerate(targets)
        if how
    }
    written = [gathered.get(i, x).broadcast(shape) for i, (_, x, _) in enumerate(targets)]
    arrays, size = inputs + written, math.prod(shape)
    axes = merged(tuple(shape[i] for i in order), [[x.strides[i] for i in order] for x in arrays])
    axes = [(1, [0] * len(arrays))] * (2 - len(axes)) + axes
    # Long strided rows beat very short ones.
    if is_below(axes[-1][0], NARROW) and not is_below(axes[-2][0], 4 * NARROW):
        axes[-2:] = axes[-1], axes[-2]
    lengths = [length for length, _ in axes]
    longest = max(range(len(axes)), key=lambda i: hint(lengths[i]))
    split = next((i for i, n in enumerate(lengths) if not is_below(n, 16)), longest)
    work = size * (1 + len(lines) // 4 + len(addresses))
    shared = [x for i, x in gathered.items() if not axes[split][1][len(inputs) + i]]
    limits = work // PART_WORK, lengths[split], *(size // (16 * x.size) for x in shared)
    parts = computed(max, 1, computed(min, MAX_PARTS, *limits))
    part_steps, before, after = [0] * len(arrays), [], []
    for i, x in gathered.items():
        copies, pitch = parts if x in shared else 1, -(-x.buffer.size // 64) * 64
        x.buffer.size, part_steps[len(inputs) + i] = copies * pitch, pitch * (x in shared)
        table = StridedView(x.buffer, 0, (copies, x.size), (pitch, 8), x.dtype)
        how, out = ("sum", "max", "min").index(targets[i][2]), targets[i][1]
        before.append(CCall("start_reduction", [table, how]))
        after.append(
            CCall("finish_reduction", [out, table, how, ord(out.dtype.kind), out.dtype.itemsize])
        )

    accesses = [
        LoopOperand(x.dtype, {0: "same", x.dtype.itemsize: "dense"}.get(stride, "strided"))
        for x, stride in zip(arrays, axes[-1][1], strict=True)
    ]
    stores = [
        LoopStore(value, access, how)
        for (value, _, how), access in zip(targets, accesses[len(inputs) :], strict=True)
    ]
    scale = "single" if size == 1 else "small" if is_below(size, FEW) else "large"
    prefetched = _worth_prefetching(arrays, axes)
    body = _printed(tuple(accesses[: len(inputs)]), tuple(lines), tuple(stores), scale, prefetched)
    strides = [strides for _, strides in axes]
    threading = split, parts, part_steps, computed(floordiv, work, parts)
    nest = Nest(body, arrays, addresses, lengths, strides, *threading, bool(gathered))
    call = CCall(
        nest=nest, only_reads=frozenset({x.buffer for x in inputs} - {x.buffer for x in written})
    )
    if size > 1:
        sole = [
            x for x in inputs if x.is_whole and all(y == x for y in inputs if y.buffer is x.buffer)
        ]
        plain = [out for _, out, how in targets if not how and out.is_whole]
        call.reuses = [(out.buffer, x.buffer) for out in plain for x in sole if x.lies_like(out)]
    return [*before, call, *after]
