"""The floating-point dtype that the user has chosen for new tensors and layers."""

from xpgrad.core import dtypes
from xpgrad.core.capture_api import fall_back
from xpgrad.core.dtypes import DType, DTypeLike

chosen: DType | None = None


def set_default_dtype(dtype: DTypeLike) -> None:
    """Make new tensors and layers float32 or float64, in the whole process.

    None restores the start, where tensors are float64, as in NumPy, and layers are float32.
    """
    global chosen
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if dtype is not None and dtype not in (dtypes.float32, dtypes.float64):
        raise TypeError(f"The default dtype is float32 or float64, not {dtype}: use model.to().")
    fall_back("it sets the default dtype")
    chosen = dtype


def get_default_dtype() -> DType:
    """The dtype of `xg.zeros(n)`."""
    return tensor_dtype()


def tensor_dtype(kind: str = "f") -> DType:
    """The dtype of a new tensor of Python floats, or with `kind="c"` of complex numbers."""
    return _of_kind(dtypes.float64 if chosen is None else chosen, kind)


def layer_dtype(kind: str = "f") -> DType:
    """The same for parameters."""
    return _of_kind(dtypes.float32 if chosen is None else chosen, kind)


def _of_kind(real: DType, kind: str) -> DType:
    return dtypes.as_dtype(f"complex{16 * real.itemsize}") if kind == "c" else real
