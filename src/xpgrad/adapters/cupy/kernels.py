"""The table of RawKernels. Each expects its operands on the current card."""

from xpgrad.adapters.cupy import (
    channels,
    indexing,
    pointwise,
    pooling,
    random,
    recurrent,
    row_norms,
    rows,
    updates,
)

MODULES = (channels, indexing, pointwise, pooling, random, recurrent, row_norms, rows, updates)
KERNELS = {key: kernel for module in MODULES for key, kernel in module.KERNELS.items()}
