"""The array functions of `xpgrad`, `linalg`, `fft`, `random` and `special`.

Each converts its operands and calls ops. Start with `elementwise.py`.
"""

import numpy as np

from xpgrad.tensors import registry
from xpgrad.tensors.functions import (
    creation,
    dlpack,
    elementwise,
    manipulation,
    products,
    selection,
    statistics,
)

for _module in (creation, dlpack, elementwise, manipulation, selection, statistics):
    registry.register_functions(_module)

registry.UFUNCS[np.matmul] = products.matmul
for _name in elementwise.__all__:
    if isinstance(getattr(np, _name), np.ufunc):
        registry.UFUNCS[getattr(np, _name)] = getattr(elementwise, _name)
