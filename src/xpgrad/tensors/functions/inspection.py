"""`finfo`, `iinfo`, `can_cast` and `isdtype`, and the standard's inspection API."""

import contextlib
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core import default_dtype, dtypes
from xpgrad.core.adapters import Device, adapter_named
from xpgrad.core.devices import DeviceLike, as_device, default_device, host
from xpgrad.core.dtypes import DType, DTypeLike, as_dtype, dtype_of
from xpgrad.core.errors import DeviceError
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.tensor import Tensor

__all__ = ["can_cast", "finfo", "iinfo", "isdtype"]

KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}


def _dtype(given: Any) -> DType:
    is_value = isinstance(given, Tensor | np.generic) or (
        is_array(given) and not isinstance(given, type)
    )
    return dtype_of(given) if is_value else as_dtype(given)


class FloatLimits(NamedTuple):
    """What `finfo` returns. These are Python numbers, so they never widen an array."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        """NumPy's other name for `smallest_normal`."""
        return self.smallest_normal


def finfo(type: Any, /) -> FloatLimits:
    """The limits of a floating-point dtype, or of an array's.

    >>> finfo("float32").eps == 2**-23
    True
    """
    dtype = _dtype(type)
    if dtype.name == "bfloat16":
        import ml_dtypes

        limits: Any = ml_dtypes.finfo(dtype)
    else:
        limits = np.finfo(dtype)
    eps, most, least, tiny = map(float, (limits.eps, limits.max, limits.min, limits.tiny))
    return FloatLimits(limits.bits, eps, most, least, tiny, limits.dtype)


def iinfo(type: Any, /) -> Any:
    """The `bits`, `min` and `max` of an integer dtype, or of an array's."""
    return np.iinfo(_dtype(type))


def can_cast(from_: DTypeLike, to: DTypeLike, /) -> bool:
    """Whether promotion can take this dtype, or this array's, to another."""
    return bool(np.can_cast(_dtype(from_), as_dtype(to)))


def isdtype(dtype: DTypeLike, kind: Any) -> bool:
    """Whether `dtype` is `kind`: a dtype, a name such as "integral", or a tuple of those."""
    dtype = as_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return dtype == as_dtype(kind)
    if kind not in KINDS:
        raise ValueError(f"{kind!r} is not a kind of dtype. The kinds are {list(KINDS)}.")
    return ("f" if dtypes.is_floating(dtype) else dtype.kind) in KINDS[kind]


class NamespaceInfo:
    """The standard's inspection API, which `xg.__array_namespace_info__()` returns."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return default_device()

    def devices(self) -> tuple[Device, ...]:
        """The host, the default device, and every GPU that CuPy finds."""
        found = [host(), default_device()]
        with contextlib.suppress(DeviceError):
            cuda = adapter_named("cupy")
            cuda.device()  # raises if there is no GPU
            found += map(cuda.device, cuda.xp.__array_namespace_info__().devices())
        return tuple(dict.fromkeys(found))

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        as_device(device)  # only to check the argument: the defaults are the same everywhere
        return {
            "real floating": default_dtype.tensor_dtype(),
            "complex floating": default_dtype.tensor_dtype("c"),
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: DeviceLike = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes that the device has, by name."""
        place = as_device(device)
        names = place.adapter.xp.__array_namespace_info__().dtypes(device=place.handle, kind=kind)
        return {name: as_dtype(name) for name in names}
