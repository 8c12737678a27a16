"""The methods and attributes of ndarray that differ from NumPy's function of the same name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.dropin.numpy.operands import constant
from xpgrad.dropin.numpy.registry import implements, name_of
from xpgrad.dropin.numpy.shapes import ravel
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.functions.elementwise import from_parts
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.pytorch_hints import PYTORCH_VIEW
from xpgrad.tensors.tensor import Tensor, wrap
from xpgrad.tensors.views import ReadOnlyStep

implements(np.ndarray.flatten)(lambda x, order="C": +ravel(x, order))


@implements(np.ndarray.view)
def view(x: Tensor, dtype: DTypeLike = None, *shape: Any, type: Any = None) -> Tensor:
    """Reinterpret the elements in another dtype, such as complex numbers as pairs of reals."""
    if isinstance(dtype, int | tuple):
        raise AttributeError(PYTORCH_VIEW)
    if dtype is np.ndarray or dtype is None:
        dtype = x.dtype
    is_subclass = type not in (None, np.ndarray) or hasattr(dtype, "__array_finalize__")
    if not is_subclass and np.dtype(dtype) == x.dtype:
        return x[...]
    if not is_subclass and x.dtype.kind == "c" and np.dtype(dtype) == x.real.dtype:
        return _paired_view(x, _as_pairs, _from_pairs)
    if not is_subclass and np.dtype(dtype).kind == "c" and np.empty(0, dtype).real.dtype == x.dtype:
        return _paired_view(x, _from_pairs, _as_pairs)
    action = f"Viewing as {name_of(type or dtype) if is_subclass else 'another type'}"
    seen = constant(x, action).view(dtype, *[type] * (type is not None))
    if seen.__class__ is not np.ndarray or seen.dtype.kind not in "biufc":
        return seen
    bits = asarray(seen, device=x.device)
    bits.flags.writeable = False  # a write would not reach `x`
    return bits


def _paired_view(x: Tensor, there: Callable[..., Value], back: Callable[..., Value]) -> Tensor:
    if not x.ndim or (there is _from_pairs and x.shape[-1] % 2):
        raise ShapeError(f"The last axis of shape {x.shape} cannot hold pairs of real numbers.")
    return x._make_view(ReadOnlyStep("view", there, lambda whole, part: back(part)))


def _as_pairs(value: Value) -> Value:
    z = wrap(value)
    return stack([z.real, z.imag], axis=-1).reshape(*z.shape[:-1], 2 * z.shape[-1])._share()


def _from_pairs(value: Value) -> Value:
    x = wrap(value)
    return from_parts(x[..., ::2], x[..., 1::2])._share()


def _on_bytes(name: str, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return getattr(constant(x, f".{name}()"), name)(*args, **kwargs)


for _name in ("tobytes", "tofile"):
    implements(getattr(np.ndarray, _name))(partial(_on_bytes, _name))
