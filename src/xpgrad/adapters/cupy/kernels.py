"""The table of RawKernels. Each expects its operands on the current card."""

from xpgrad.adapters.cupy import (
    batch_norm,
    concat,
    indexing,
    layer_norm,
    optimizer_steps,
    pointwise,
    pooling,
    random,
    recurrent,
    softmax,
)

MODULES = (
    batch_norm,
    concat,
    indexing,
    pointwise,
    pooling,
    random,
    recurrent,
    layer_norm,
    softmax,
    optimizer_steps,
)
KERNELS = {key: kernel for module in MODULES for key, kernel in module.KERNELS.items()}
