"""The table of all kernel wrappers. Each expects its operands on the current GPU."""

from xpgrad.adapters.cupy import (
    attention,
    batch_norm,
    concat,
    conv,
    indexing,
    layer_norm,
    optimizer_steps,
    pointwise,
    pooling,
    products,
    quantized,
    random,
    recurrent,
    softmax,
)  # isort: skip  # fmt: skip

MODULES = (
    attention, batch_norm, concat, conv, indexing, layer_norm, optimizer_steps, pointwise, pooling,
    products, quantized, random, recurrent, softmax,
)  # fmt: skip
KERNELS = {key: kernel for module in MODULES for key, kernel in module.KERNELS.items()}
