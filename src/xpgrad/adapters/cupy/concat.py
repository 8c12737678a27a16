"""Concatenation of many arrays, whose addresses travel as the kernel's argument.

For more than 8 arrays CuPy uploads a table of addresses, and a CUDA graph cannot capture an upload.
"""

import itertools
import math

import numpy as np

from xpgrad.adapters.cupy.indexing import WORDS
from xpgrad.adapters.cupy.launch import PACK_BYTES, THREADS, Kernel, blocks_for
from xpgrad.adapters.cupy.operands import dense, empty
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array, Shape
from xpgrad.ops import linear

MAX_FOR_CUPY = 8
MAX_PIECES = 160  # in a launch, as in concat.cu
MAX_BLOCKS = 1024  # for each piece
PIECES = np.dtype([("at", np.int64, (MAX_PIECES, 3))])
CONCAT = Kernel("concat.cu", "concat", list(WORDS.values()))


def concat(*arrays: Array, axis: int, lengths: Shape) -> Array:
    if len(arrays) <= MAX_FOR_CUPY:
        return NotImplemented
    shape = arrays[0].shape
    out = empty(arrays[0], (*shape[:axis], sum(lengths), *shape[axis + 1 :]))
    if not out.size:
        return out
    rows, sources = math.prod(shape[:axis]), [dense(x) for x in arrays if x.size]
    addresses = [x.data.ptr for x in sources]
    cell = math.gcd(PACK_BYTES, *addresses, *(x.nbytes // rows for x in sources))
    widths = [x.nbytes // (rows * cell) for x in sources]
    pieces = list(zip(addresses, itertools.accumulate(widths, initial=0), widths, strict=False))
    blocks = min(blocks_for(rows * max(widths)), MAX_BLOCKS)
    for start in range(0, len(pieces), MAX_PIECES):
        table, some = np.zeros(1, PIECES), pieces[start : start + MAX_PIECES]
        table["at"][0, : len(some)] = some
        CONCAT[WORDS[cell]]((blocks, len(some)), (THREADS,), (out, table, rows, sum(widths)))
    return out


KERNELS: Kernels = {linear.concatenation: concat}
