"""The standard's `fft` extension."""

import operator
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Axes, Value
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_axis, as_shape
from xpgrad.ops import fourier
from xpgrad.ops.indexing import moveaxis, narrow
from xpgrad.ops.linear import pad
from xpgrad.ops.pointwise import cast
from xpgrad.tensors.functions.creation import arange, astype
from xpgrad.tensors.functions.elementwise import conj, where
from xpgrad.tensors.functions.manipulation import roll
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap


def checked_norm(norm: str | None) -> str:
    if norm is not None and norm not in fourier.OPPOSITE:
        raise ValueError(f'norm must be "backward", "ortho" or "forward", not {norm!r}.')
    return norm or "backward"


def resized(x: Value, length: int) -> Value:
    """The last axis, cut short or padded with zeros."""
    spare = length - x.shape[-1]
    return narrow(x, -1, slice(length)) if spare < 0 else pad(x, [(0, spare)], 0)


def _transform(
    op: fourier.Fourier, x: ArrayLike, n: int | None, axis: int, norm: str | None
) -> Tensor:
    x = as_tensor(x)
    axis = as_axis(axis, x.ndim)
    if n is None:
        n = 2 * (x.shape[axis] - 1) if op is fourier.irfft else x.shape[axis]
    if (n := operator.index(n)) < 1:
        raise ShapeError(f"{op.name} needs at least 1 point, but n is {n} for shape {x.shape}.")
    dtype = dtypes.complex64 if dtypes.is_half(x.dtype) else dtypes.promote(x, 1j)
    if op is fourier.rfft:
        if x.dtype.kind == "c":
            raise TypeError(f"rfft needs real numbers, not {x.dtype}: use fft, or pass x.real.")
        dtype = dtypes.float32 if dtype == dtypes.complex64 else dtypes.float64
    lines = moveaxis(cast(x._share(), dtype), axis, -1)
    lines = resized(lines, n // 2 + 1 if op is fourier.irfft else n)
    return wrap(moveaxis(op(lines, n=n, norm=checked_norm(norm)), -1, axis))


def fft(x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """The discrete Fourier transform along an axis, which is first cut or padded to length `n`.

    >>> fft([1.0, 1.0])
    Tensor([2.+0.j, 0.+0.j])
    """
    return _transform(fourier.fft, x, n, axis, norm)


def ifft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """The inverse of `fft`."""
    return _transform(fourier.ifft, x, n, axis, norm)


def rfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """The first n // 2 + 1 terms of the transform of real numbers, which determine the rest."""
    return _transform(fourier.rfft, x, n, axis, norm)


def irfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """The inverse of `rfft`. `n` is the length of the result, which by default is even."""
    return _transform(fourier.irfft, x, n, axis, norm)


def hfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """The real transform of a signal with Hermitian symmetry, given its first half."""
    return irfft(conj(x), n=n, axis=axis, norm=fourier.OPPOSITE[checked_norm(norm)])


def ihfft(
    x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
) -> Tensor:
    """The inverse of `hfft`."""
    return conj(rfft(x, n=n, axis=axis, norm=fourier.OPPOSITE[checked_norm(norm)]))


def lengths_and_axes(x: Tensor, s: Any, axes: Axes) -> list[tuple[int | None, int]]:
    """For each axis to transform, its length or None. A length of -1 keeps the present one."""
    lengths = None if s is None else list(s) if hasattr(s, "__len__") else [s]
    if axes is None:
        axes = range(-(x.ndim if lengths is None else len(lengths)), 0)
    axes = [as_axis(axis, x.ndim) for axis in as_shape(axes)]
    if lengths is None:
        return [(None, axis) for axis in axes]
    if len(lengths) != len(axes):
        raise ShapeError(
            f"s and axes must be equally long, not {tuple(lengths)} and {tuple(axes)}."
        )
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip(lengths, axes, strict=True)]


def _along_each(op: fourier.Fourier, x: Tensor, steps: list[Any], norm: str) -> Tensor:
    for n, axis in reversed(steps):
        x = _transform(op, x, n, axis, norm)
    return +x


def _with_last(x: Tensor, s: Any, axes: Axes) -> list[tuple[int | None, int]]:
    if not (steps := lengths_and_axes(x, s, axes)):
        raise ShapeError(f"A real transform of shape {x.shape} needs at least one axis.")
    return steps


def fftn(x: ArrayLike, /, *, s: Any = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """`fft` along several axes, by default all, with the lengths `s`."""
    x = as_tensor(x)
    return _along_each(fourier.fft, x, lengths_and_axes(x, s, axes), norm)


def ifftn(x: ArrayLike, /, *, s: Any = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """The inverse of `fftn`."""
    x = as_tensor(x)
    return _along_each(fourier.ifft, x, lengths_and_axes(x, s, axes), norm)


def rfftn(x: ArrayLike, /, *, s: Any = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """`rfft` along the last of the axes, and `fft` along the others."""
    x = as_tensor(x)
    *others, last = _with_last(x, s, axes)
    return _along_each(fourier.fft, _transform(fourier.rfft, x, *last, norm), others, norm)


def irfftn(x: ArrayLike, /, *, s: Any = None, axes: Axes = None, norm: str = "backward") -> Tensor:
    """The inverse of `rfftn`."""
    x = as_tensor(x)
    *others, last = _with_last(x, s, axes)
    return _transform(fourier.irfft, _along_each(fourier.ifft, x, others[::-1], norm), *last, norm)


def _frequencies(n: int, d: ArrayLike, dtype: DTypeLike, device: DeviceLike, half: bool) -> Tensor:
    if operator.index(n) < 1:
        raise ValueError(f"A window needs at least 1 point, not {n}.")
    if device is None and isinstance(d, Tensor):
        device = d.device
    cycles = arange(n // 2 + 1 if half else n, device=device)
    if not half:
        cycles = where(cycles < (n + 1) // 2, cycles, cycles - n)
    frequencies = cycles * (1.0 / (n * d))
    return frequencies if dtype is None else astype(frequencies, dtype)


def fftfreq(
    n: int, /, *, d: ArrayLike = 1.0, dtype: DTypeLike = None, device: DeviceLike = None
) -> Tensor:
    """The frequency of each term of `fft`, for `n` samples that lie `d` apart."""
    return _frequencies(n, d, dtype, device, half=False)


def rfftfreq(
    n: int, /, *, d: ArrayLike = 1.0, dtype: DTypeLike = None, device: DeviceLike = None
) -> Tensor:
    """The frequency of each term of `rfft`."""
    return _frequencies(n, d, dtype, device, half=True)


def _shift(x: ArrayLike, axes: Axes, direction: int) -> Tensor:
    x = as_tensor(x)
    axes = [as_axis(axis, x.ndim) for axis in as_shape(range(x.ndim) if axes is None else axes)]
    return roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)


def fftshift(x: ArrayLike, /, *, axes: Axes = None) -> Tensor:
    """Move the zero frequency to the middle."""
    return _shift(x, axes, 1)


def ifftshift(x: ArrayLike, /, *, axes: Axes = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shift(x, axes, -1)
