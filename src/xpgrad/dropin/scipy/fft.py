"""`scipy.fft`, and the older functions of the same names in `scipy.fftpack`."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.dropin.numpy.fft import fftshift, ifftshift
from xpgrad.dropin.numpy.operands import inexact, on_device_of
from xpgrad.dropin.scipy.registry import replaces
from xpgrad.ops.fourier import OPPOSITE
from xpgrad.tensors.functions import fft
from xpgrad.tensors.functions.manipulation import moveaxis
from xpgrad.tensors.tensor import Tensor, wrap

Transform = Callable[..., Tensor]

# Each type is (a, b, c, halved). Output k sums x[j] * 2 * cos or sin(pi (k + a) (j + b) / (n + c)),
# with half weight for the inputs in `halved`. Types 2 and 3 are each other's transposes.
TYPES: dict[tuple[str, int], tuple[float, float, int, list[int]]] = {
    ("dct", 1): (0, 0, -1, [0, -1]), ("dst", 1): (1, 1, 1, []),
    ("dct", 2): (0, 0.5, 0, []), ("dst", 2): (1, 0.5, 0, []),
    ("dct", 3): (0.5, 0, 0, [0]), ("dst", 3): (0.5, 1, 0, [-1]),
    ("dct", 4): (0.5, 0.5, 0, []), ("dst", 4): (0.5, 0.5, 0, []),
}  # fmt: skip
TRANSPOSED = {1: 1, 2: 3, 3: 2, 4: 4}


def _floats(x: ArrayLike) -> Tensor:
    x = inexact(x)
    return x.astype(np.float32) if x.dtype == np.float16 else x


def _along_one(transform: Transform) -> Transform:
    def function(
        x: ArrayLike, n: Any = None, axis: int = -1, norm: str | None = None,
        overwrite_x: bool = False, workers: int | None = None, *, plan: None = None,
    ) -> Tensor:  # fmt: skip
        return transform(_floats(x), n=n, axis=axis, norm=norm)

    return function


def _along_several(transform: Transform, default: Any) -> Transform:
    def function(
        x: ArrayLike, s: Any = None, axes: Any = default, norm: str | None = None,
        overwrite_x: bool = False, workers: int | None = None, *, plan: None = None,
    ) -> Tensor:  # fmt: skip
        return transform(_floats(x), s=s, axes=axes, norm=norm)

    return function


def _hfftn(x: Tensor, s: Any, axes: Any, norm: str | None) -> Tensor:
    return fft.irfftn(x.conj(), s=s, axes=axes, norm=OPPOSITE[fft.checked_norm(norm)])


def _ihfftn(x: Tensor, s: Any, axes: Any, norm: str | None) -> Tensor:
    return fft.rfftn(x, s=s, axes=axes, norm=OPPOSITE[fft.checked_norm(norm)]).conj()


def _cosines_or_sines(
    name: str, x: Tensor, kind: int, n: Any, axis: int, norm: str | None, orthogonalize: bool | None
) -> Tensor:
    """A DCT or DST, computed as an FFT of twice the length with phase factors before and after."""
    if kind not in TRANSPOSED:
        raise ValueError(f"The type of {name} must be 1, 2, 3 or 4, not {kind!r}.")
    if x.dtype.kind == "c":
        parts = (
            _cosines_or_sines(name, y, kind, n, axis, norm, orthogonalize) for y in (x.real, x.imag)
        )
        return next(parts) + 1j * next(parts)
    x, norm = moveaxis(x, axis, -1), fft.checked_norm(norm)
    if name.startswith("i"):
        name, kind, norm = name[1:], TRANSPOSED[kind], OPPOSITE[norm]
    a, b, c, halved = TYPES[name, kind]
    n = x.shape[-1] if n is None else int(n)
    if min(n, period := n + c) < 1:
        raise ValueError(f"{name} of type {kind} needs more than {n} points.")
    places = np.arange(n)
    before = np.exp(-1j * math.pi * a * places / period)
    after = np.exp(-1j * math.pi * (places + a) * b / period) * (2 if name == "dct" else 2j)
    after /= {"backward": 1, "ortho": math.sqrt(2 * period), "forward": 2 * period}[norm]
    before[halved] /= 2
    if norm == "ortho" if orthogonalize is None else orthogonalize:
        before[halved] *= math.sqrt(2)
        after[TYPES[name, TRANSPOSED[kind]][3]] /= math.sqrt(2)
    first, last = (on_device_of(y.astype(np.result_type(x.dtype, 1j)), x) for y in (before, after))
    spectrum = fft.fft(wrap(fft.resized(x._share(), n)) * first, n=2 * period)
    return +moveaxis((spectrum[..., :n] * last).real, -1, axis)


def _register_real(name: str) -> None:
    @replaces("fft", name)
    def along_one(
        x: ArrayLike, type: int = 2, n: Any = None, axis: int = -1, norm: str | None = None,
        overwrite_x: bool = False, workers: int | None = None, orthogonalize: bool | None = None,
    ) -> Tensor:  # fmt: skip
        return _cosines_or_sines(name, _floats(x), type, n, axis, norm, orthogonalize)

    @replaces("fft", f"{name}n")
    def along_several(
        x: ArrayLike, type: int = 2, s: Any = None, axes: Any = None, norm: str | None = None,
        overwrite_x: bool = False, workers: int | None = None, orthogonalize: bool | None = None,
    ) -> Tensor:  # fmt: skip
        x = _floats(x)
        for n, axis in fft.lengths_and_axes(x, s, axes):
            x = _cosines_or_sines(name, x, type, n, axis, norm, orthogonalize)
        return +x

    @replaces("fftpack", name)
    def legacy(
        x: ArrayLike, type: int = 2, n: Any = None, axis: int = -1, norm: str | None = None,
        overwrite_x: bool = False,
    ) -> Tensor:  # fmt: skip
        """Unlike scipy.fft, fftpack by default leaves the inverse transform unscaled."""
        unscaled = "forward" if name.startswith("i") else "backward"
        return along_one(x, type, n, axis, norm or unscaled)


def _register_legacy(name: str) -> None:
    @replaces("fftpack", name)
    def along_one(x: ArrayLike, n: Any = None, axis: int = -1, overwrite_x: bool = False) -> Tensor:
        return getattr(fft, name)(_floats(x), n=n, axis=axis)

    @replaces("fftpack", f"{name}n")
    def along_all(
        x: ArrayLike, shape: Any = None, axes: Any = None, overwrite_x: bool = False
    ) -> Tensor:
        return getattr(fft, f"{name}n")(_floats(x), s=shape, axes=axes)

    @replaces("fftpack", f"{name}2")
    def along_two(
        x: ArrayLike, shape: Any = None, axes: Any = (-2, -1), overwrite_x: bool = False
    ) -> Any:
        return along_all(x, shape, axes)


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    _several = {"hfft": _hfftn, "ihfft": _ihfftn}.get(_name) or getattr(fft, f"{_name}n")
    replaces("fft", _name)(_along_one(getattr(fft, _name)))
    replaces("fft", f"{_name}n")(_along_several(_several, None))
    replaces("fft", f"{_name}2")(_along_several(_several, (-2, -1)))
for _name in ("dct", "idct", "dst", "idst"):
    _register_real(_name)
for _name in ("fft", "ifft"):
    _register_legacy(_name)
replaces("fft")(fftshift)
replaces("fft")(ifftshift)
