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
from xpgrad.tensors.pytorch_hints import numpy_keywords
from xpgrad.tensors.tensor import Tensor

for _module in (creation, dlpack, elementwise, manipulation, selection, statistics):
    registry.register_functions(_module)

for _name in [name for name, kind in Tensor.__annotations__.items() if kind == "Method"]:
    _method = numpy_keywords(getattr(registry.functions, _name))
    _method.__module__, _method.__qualname__ = "xpgrad", f"Tensor.{_name}"  # for pickle
    setattr(Tensor, _name, _method)

registry.UFUNCS[np.matmul] = products.matmul
for _name in elementwise.__all__:
    if isinstance(getattr(np, _name, None), np.ufunc):
        registry.UFUNCS[getattr(np, _name)] = getattr(elementwise, _name)
