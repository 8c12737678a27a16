"""The methods and attributes of ndarray that are not simply NumPy's function of the same name."""

from functools import partial
from typing import Any

import numpy as np

from xpgrad.dropin.operands import constant, read_only_view
from xpgrad.dropin.registry import implements
from xpgrad.dropin.shapes import ravel
from xpgrad.tensors.creation import asarray
from xpgrad.tensors.elementwise import from_parts
from xpgrad.tensors.habits import PYTORCH_VIEW
from xpgrad.tensors.manipulation import stack
from xpgrad.tensors.tensor import Tensor

implements(np.ndarray.flatten)(lambda x, order="C": +ravel(x, order))


@implements(np.ndarray.view)
def view(x: Tensor, dtype: Any = None, *shape: Any, type: Any = None) -> Tensor:
    """The same tensor, or its complex numbers as pairs of real ones, or the other way round."""
    if isinstance(dtype, int | tuple):
        raise AttributeError(PYTORCH_VIEW)
    if dtype is np.ndarray or dtype is None:
        dtype = x.dtype
    is_subclass = type not in (None, np.ndarray) or hasattr(dtype, "__array_finalize__")
    if not is_subclass and np.dtype(dtype) == x.dtype:
        return x[...]
    if not is_subclass and x.dtype.kind == "c" and np.dtype(dtype) == x.real.dtype:
        pairs = (*x.shape[:-1], 2 * x.shape[-1])
        return read_only_view(x, "view", lambda z: stack([z.real, z.imag], -1).reshape(pairs))
    if not is_subclass and np.dtype(dtype).kind == "c" and np.empty(0, dtype).real.dtype == x.dtype:
        halved = x.reshape(*x.shape[:-1], x.shape[-1] // 2, 2)
        return read_only_view(halved, "view", lambda pair: from_parts(pair[..., 0], pair[..., 1]))
    seen = constant(x, "Viewing as another type").view(dtype, *[type] * (type is not None))
    if seen.__class__ is not np.ndarray or seen.dtype.kind not in "biufc":
        return seen
    bits = asarray(seen, device=x.device)
    bits.flags.writeable = False  # a write would not reach `x`
    return bits


def _on_bytes(name: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(constant(x, f".{name}()"), name)(*args, **kwargs)


for _name in ("tobytes", "tofile"):
    implements(getattr(np.ndarray, _name))(partial(_on_bytes, _name))
