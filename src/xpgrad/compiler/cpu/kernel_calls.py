"""Lower the instructions for which the adapter has C kernels: layers, products and optimizers."""

from collections.abc import Sequence
from typing import Any

from xpgrad.compiler.cpu.calls import CCall
from xpgrad.compiler.cpu.kernel_tracing import trace_kernel
from xpgrad.compiler.cpu.loops import copying
from xpgrad.compiler.cpu.views import MemoryBlock, StridedView, allocated
from xpgrad.compiler.passes.effects import UPDATES
from xpgrad.core.adapters import ExtraKernel
from xpgrad.core.devices import host
from xpgrad.core.dtypes import float32, is_bfloat16
from xpgrad.core.graph import Instruction, Var
from xpgrad.ops.composite import Composite
from xpgrad.ops.linear import matrix_product
from xpgrad.ops.quantized import dequantize
from xpgrad.ops.sparse import first_occurrences
from xpgrad.ops.threefry import random_bits


class KernelLowering:
    def __init__(self) -> None:
        self.packed: dict[tuple[Any, ...], MemoryBlock] = {}

    def calls_for(
        self, instr: Instruction, args: Sequence[Any]
    ) -> tuple[list[CCall], list[StridedView]] | None:
        """The C calls and the views of the results, or None if the instruction needs Python."""
        wrapper = host().adapter.kernels.get(instr.op)
        if wrapper is None or not _may_be_in_c(instr):
            return None
        views, copies = [x for x in args if isinstance(x, StridedView)], []
        found = trace_kernel(instr, wrapper, args)
        if found is None:  # NumPy may only have copied a strided operand: retry with dense ones
            dense = {x: allocated(x.shape, x.dtype) for x in views if not x.is_dense}
            copies = [call for x, out in dense.items() for call in copying(out, x)]
            found = trace_kernel(instr, wrapper, [dense.get(x, x) for x in args]) if dense else None
        if found is None:
            return None
        calls, results = found
        if instr.op not in UPDATES:
            for call in calls:
                call.only_reads |= frozenset(x.buffer for x in views)
        elif len(calls) == 1 and args[0].is_whole and args[1].buffer is not args[0].buffer:
            calls[0].reuses = [(results[0].buffer, args[0].buffer)]
        if instr.name.startswith(("convolution", "transposed_convolution")):
            place = 2 if instr.name.endswith("backward") else 1
            calls = self._packed_once(calls, instr.args[place], args[place])
        return copies + calls, results

    def _packed_once(self, calls: list[CCall], weight: Var, view: StridedView) -> list[CCall]:
        """Drop the copies that repack filters which an earlier convolution has packed alike."""
        kept: list[CCall] = []
        earlier: dict[MemoryBlock, MemoryBlock] = {}
        for call in calls:
            for i, x in enumerate(call.args):
                if isinstance(x, StridedView) and x.buffer in earlier:
                    call.args[i] = x._replace(buffer=earlier[x.buffer])
            out, source = (call.nest.arrays if call.nest else call.args)[:2]
            if call.function == "map_copy" and source.buffer is view.buffer and out.is_whole:
                first = self.packed.setdefault((weight, source, out.strides), out.buffer)
                earlier[out.buffer] = first
                if first is not out.buffer:
                    continue
            else:
                call.only_reads |= set(earlier.values())
            kept.append(call)
        return kept


def _may_be_in_c(instr: Instruction) -> bool:
    if not instr.results[0].size:
        return False
    is_fused = isinstance(instr.op, Composite | ExtraKernel)
    has_kernel = is_fused or instr.op in (*UPDATES, matrix_product)
    if instr.op in (random_bits, dequantize, first_occurrences):  # these take integers
        return True
    return has_kernel and (instr.reads[0].dtype == float32 or is_bfloat16(instr.reads[0].dtype))
