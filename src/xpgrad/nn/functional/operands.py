"""Converting the inputs of layers and losses to the right dtype and device, and results back."""

from xpgrad.core import dtypes
from xpgrad.core.adapters import device_of
from xpgrad.core.autocast import is_autocast
from xpgrad.core.boxes import ArrayLike, Shape, Value
from xpgrad.core.dtypes import DType, dtype_of
from xpgrad.core.errors import ShapeError
from xpgrad.ops.pointwise import cast
from xpgrad.tensors.from_python import is_array
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap


def as_float(data: ArrayLike, allow_complex: bool = False) -> Value:
    """The value of an input, with integers and booleans as float32."""
    value = as_tensor(data)._share()
    dtype = dtype_of(value)
    if dtype.kind in "biu":
        return cast(value, dtypes.float32)
    if dtype.kind == "c" and not allow_complex:
        raise TypeError(f"This layer or loss is defined for real numbers, but got {dtype}.")
    return value


def wide_dtype(dtype: DType) -> DType:
    """The dtype for a running sum or mean. In 16 bits, a small change would round away."""
    return dtypes.float32 if dtypes.is_half(dtype) else dtype


def widened(x: Value, always_returns: bool = False) -> tuple[Value, DType | None]:
    """Cast a 16-bit `x` to float32 for accuracy, and also return the dtype to pass to `narrowed`.

    Under autocast that dtype is None, so the result stays float32, unless `always_returns` is set.
    """
    dtype = dtype_of(x)
    if dtype.itemsize > 2:
        return x, None
    return cast(x, dtypes.float32), dtype if always_returns or not is_autocast(x) else None


def narrowed(out: Tensor, half: DType | None) -> Tensor:
    """Undo `widened`."""
    return out if half is None else wrap(cast(out._share(), half))


def maybe_inplace(input: ArrayLike, result: Tensor, inplace: bool) -> Tensor:
    """Return the result. With `inplace`, also store it in the input, a tensor or an array."""
    if not inplace:
        return result
    if not isinstance(input, Tensor) and not is_array(input):
        raise TypeError(f"inplace=True needs a tensor or an array, not a {type(input).__name__}.")
    if dtype_of(input) != result.dtype:
        raise TypeError(f"inplace=True cannot store a {result.dtype} result in {input.dtype}.")
    input[...] = result if isinstance(input, Tensor) else result.array
    return input if isinstance(input, Tensor) else result


def on_device(data: ArrayLike, anchor: Value) -> Value:
    """The value of an input. A list or a number is put on the device of `anchor`."""
    return (data if isinstance(data, Tensor) else as_tensor(data, device_of(anchor)))._share()


def cast_like(data: ArrayLike, parameter: Value) -> Value:
    """The value of an input in a parameter's dtype, so that float64 data feeds a float32 layer."""
    value = on_device(data, parameter)
    if value.dtype is parameter.dtype:
        return value
    if is_autocast(value) and dtypes.is_half(dtype_of(value)) and parameter.dtype == dtypes.float32:
        return value  # autocast chooses the dtype when the op runs
    if dtype_of(value).kind == "c" and dtype_of(parameter).kind != "c":
        raise TypeError(f"A {dtype_of(parameter)} layer cannot take {dtype_of(value)} input.")
    return cast(value, dtype_of(parameter))


def cast_checked(data: ArrayLike, parameter: Value, shape: Shape, name: str) -> Value:
    """`cast_like`, for an optional operand that must have this shape."""
    if data is None:
        return None
    value = cast_like(data, parameter)
    if tuple(value.shape) != shape:
        raise ShapeError(f"{name} needs shape {shape}, but has {tuple(value.shape)}.")
    return value


def as_indices(data: ArrayLike, anchor: Value, name: str) -> Value:
    """Labels or indices, as int64."""
    value = on_device(data, anchor)
    if dtype_of(value).kind not in "iu" and 0 not in value.shape:
        raise TypeError(
            f"{name} must be integers, not {dtype_of(value)}. Convert with .astype(xg.int64)."
        )
    return cast(value, dtypes.int64)
