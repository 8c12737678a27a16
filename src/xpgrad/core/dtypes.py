"""Public dtypes are NumPy's. This module translates them and applies NumPy's promotion rules."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from xpgrad.core.symbols import SymFloat, SymInt, hint, register_scalars

DType: TypeAlias = np.dtype[Any]
DTypeLike: TypeAlias = Any  # whatever `as_dtype` accepts

bool_ = np.dtype("bool")
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = np.dtype("complex64"), np.dtype("complex128")

ALL = (
    bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64,
    float16, float32, float64, complex64, complex128,
)  # fmt: skip
PYTHON_NUMBERS = frozenset((bool, int, float, complex, SymInt, SymFloat))
register_scalars((np.int32, np.int64, np.float32, np.float64), np.array)

_public: dict[Any, DType] = {}


def learn(xp: Any) -> None:
    """Register a namespace's dtype objects, so that `as_dtype` can translate them."""
    for dtype in ALL:
        native = getattr(xp, dtype.name, None)
        if native is not None and not isinstance(native, np.dtype | type):
            _public[native] = dtype


def as_dtype(spec: DTypeLike) -> DType:
    """The public dtype for a name, a Python or NumPy type, or another namespace's dtype."""
    if isinstance(spec, str) and spec == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    if isinstance(spec, int):
        raise TypeError(
            f"{spec} is not a dtype. A shape goes in one tuple, as in xg.zeros((2, 3))."
        )
    if not isinstance(spec, np.dtype) and spec in _public:
        return _public[spec]
    dtype = np.dtype(spec)
    if not is_numeric(dtype):
        raise TypeError(f"Tensors hold numbers and booleans, not {dtype}.")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def dtype_of(value: Any) -> DType:
    """The public dtype of an array or a box."""
    dtype = value.dtype
    return dtype if isinstance(dtype, np.dtype) else as_dtype(dtype)


def native_dtype(xp: Any, dtype: DType) -> Any:
    """The namespace's own object for a public dtype."""
    if xp is np or not hasattr(xp, dtype.name):
        return dtype
    return getattr(xp, dtype.name)


def is_floating(dtype: DType) -> bool:
    """Whether the dtype is a real floating-point one. NumPy's kind for bfloat16 is "V"."""
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_bfloat16(dtype: DType) -> bool:
    return dtype.kind == "V" and dtype.name == "bfloat16"


def is_inexact(dtype: DType) -> bool:
    """Whether values of this dtype can have a derivative."""
    return dtype.kind == "c" or is_floating(dtype)


def is_numeric(dtype: DType) -> bool:
    return dtype.kind in "biu" or is_inexact(dtype)


def is_half(dtype: DType) -> bool:
    """Whether this is a 16-bit float, in which a long sum loses precision or overflows."""
    return dtype.itemsize == 2 and is_floating(dtype)


def holds(dtype: DType, number: int) -> bool:
    """Whether a Python integer lies in the range of an integer dtype."""
    limits = np.iinfo(dtype)
    return limits.min <= number <= limits.max


def promote(*values: Any) -> DType:
    """The common dtype, by NumPy's rules. Python numbers take the precision of the arrays."""
    return np.result_type(*(hint(v) if type(v) in PYTHON_NUMBERS else dtype_of(v) for v in values))


def loop_dtypes(function: str, values: Sequence[Any]) -> tuple[DType, ...]:
    """The dtypes in which NumPy's `function` would take these operands, then its result's."""
    operands = (
        bool_ if type(v) is bool else v.__class__ if type(v) in PYTHON_NUMBERS else dtype_of(v)
        for v in values
    )
    return tuple(getattr(np, function).resolve_dtypes((*operands, None)))


def ignore_fp_errors() -> Any:
    """A context in which infinities and NaN arise without NumPy's warnings."""
    return np.errstate(all="ignore")
