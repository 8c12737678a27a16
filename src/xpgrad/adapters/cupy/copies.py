"""Many copies in one launch, for the inputs and outputs of a CUDA graph."""

from collections.abc import Iterable

import numpy as np

from xpgrad.adapters.cupy.launch import PACK_BYTES, THREADS, Kernel, blocks_for
from xpgrad.adapters.cupy.layouts import is_in, order_of
from xpgrad.core.boxes import Array

MAX_COPIES = 160  # as in copies.cu
MAX_BLOCKS = 1024  # per copy. All copies get as many as the longest, so more would idle.
COPIES = np.dtype([("at", np.int64, (MAX_COPIES, 3))])
COPY_MANY = Kernel("copies.cu", "copy_many")


def copy_all(pairs: Iterable[tuple[Array, Array]]) -> None:
    """`to[...] = source` for pairs of one shape and dtype. No target may overlap another array."""
    rows = []
    for to, source in pairs:
        order = order_of(to)
        if not (is_in(order, to) and is_in(order, source)):
            to[...] = source
        elif to.size:
            rows.append((to.data.ptr, source.data.ptr, to.nbytes))
    for start in range(0, len(rows), MAX_COPIES):
        table, some = np.zeros(1, COPIES), rows[start : start + MAX_COPIES]
        table["at"][0, : len(some)] = some
        blocks = blocks_for(max(size for *_, size in some), 4 * THREADS * PACK_BYTES)
        COPY_MANY[()]((min(blocks, MAX_BLOCKS), len(some)), (THREADS,), (table,))
