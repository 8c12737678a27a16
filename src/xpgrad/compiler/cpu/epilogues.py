"""Epilogue fusion: a matrix product or convolution runs the following elementwise loop on each part
of its result, while that part is still in the cache."""

import math
from dataclasses import replace

from xpgrad.compiler.cpu.calls import CCall, Nest
from xpgrad.compiler.cpu.views import StridedView, is_below

# The kernels that call `finish_part`.
PRODUCTS = (
    "contract", "affine_gradients", "multiply_bfloat16", "winograd", "quantized_linear",
    "quantized_convolution",
)  # fmt: skip
REACH = 12  # a product may be moved past this many calls to reach its loop
SMALL = 1 << 14  # smaller results stay in the cache anyway


def with_epilogues(calls: list[CCall]) -> list[CCall]:
    found: list[CCall] = []
    for call in calls:
        if call.nest and not is_below(math.prod(call.nest.lengths), SMALL):
            for place in reversed(range(max(len(found) - REACH, 0), len(found))):
                if joined := _joined(found[place], found[place + 1 :], call):
                    del found[place]
                    call = joined
                    break
        found.append(call)
    return found


def _joined(product: CCall, between: list[CCall], loop: CCall) -> CCall | None:
    if product.function not in PRODUCTS or product.epilogue:
        return None
    result = product.args[0]
    if product.function == "contract" and math.prod(result.shape[: product.args[4]]) > 1:
        return None
    if not (loop.nest and (nest := _over_matrix(loop.nest, result))):
        return None
    if not all(_commute(product, other) for other in between) or not loop.writes.isdisjoint(
        product.buffers
    ):
        return None
    if not (product.writes - {result.buffer}).isdisjoint(loop.buffers):
        return None  # a second result is complete only at the end
    if sum(x.buffer not in loop.only_reads for x in nest.arrays) > len(loop.writes):
        return None  # the loop adds in place, and Winograd's fallback would run it twice
    reuses = [pair for pair in loop.reuses if pair[1] is result.buffer]
    reads = (product.only_reads | loop.only_reads) - product.writes
    return replace(product, epilogue=replace(loop, nest=nest), reuses=reuses, only_reads=reads)


def _commute(first: CCall, second: CCall) -> bool:
    return first.writes.isdisjoint(second.buffers) and second.writes.isdisjoint(first.buffers)


def _over_matrix(nest: Nest, result: StridedView) -> Nest | None:
    """The nest, reshaped to the rows and columns of `result`; None unless it reads that densely."""
    columns = result.shape[-1]
    places = [i for i, x in enumerate(nest.arrays) if x.buffer is result.buffer]
    if (
        nest.reduces
        or not places
        or not (result.is_dense and result.is_whole)
        or math.prod(nest.lengths) != result.size
    ):
        return None
    lengths, strides = [result.size // columns, columns], nest.strides
    if nest.lengths == [1, result.size]:
        strides = [[stride * columns for stride in strides[1]], strides[1]]
    elif nest.lengths != lengths:
        return None
    accesses = {(nest.arrays[i].offset, strides[0][i], strides[1][i]) for i in places}
    is_dense = accesses == {(0, result.dtype.itemsize * columns, result.dtype.itemsize)}
    return replace(nest, lengths=lengths, strides=strides) if is_dense else None
