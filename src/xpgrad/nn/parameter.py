"""`Parameter` and `Buffer`, the two kinds of tensor that a module moves and saves."""

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike
from xpgrad.core.default_dtype import layer_dtype
from xpgrad.ops.indexing import Cell
from xpgrad.tensors.functions.creation import tensor
from xpgrad.tensors.tape import off_tape
from xpgrad.tensors.tensor import Tensor

__all__ = ["Buffer", "Parameter"]


def _cell_for(data: ArrayLike, action: str) -> Cell:
    return Cell(off_tape(tensor(data)._share(), action))


class Parameter(Tensor):
    """A tensor that a module learns. It copies the data. Python numbers get the dtype of layers."""

    def __init__(self, data: ArrayLike = (), requires_grad: bool = True) -> None:
        if isinstance(data, list | tuple) or type(data) in dtypes.PYTHON_NUMBERS:
            data = tensor(data)
            data = data.astype(layer_dtype(data.dtype.kind))
        self._cell, self._is_mutable = _cell_for(data, "nn.Parameter"), True
        self.requires_grad_(requires_grad)


class Buffer(Tensor):
    """A tensor that a module saves but does not train. Assigning one to a module registers it."""

    def __init__(self, data: ArrayLike = (), *, persistent: bool = True) -> None:
        self._cell, self._is_mutable = _cell_for(data, "nn.Buffer"), True
        self.persistent = persistent
