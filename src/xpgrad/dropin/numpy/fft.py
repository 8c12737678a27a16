"""`np.fft` over tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.dropin.numpy.operands import array_of, into_out
from xpgrad.dropin.numpy.registry import implements
from xpgrad.tensors.functions import fft
from xpgrad.tensors.tensor import Tensor

Transform = Callable[..., Tensor]


def _along_one(transform: Transform) -> Transform:
    def function(
        a: ArrayLike, n: Any = None, axis: int = -1, norm: str | None = None, out: Any = None
    ) -> Any:
        return into_out(transform(array_of(a), n=n, axis=axis, norm=norm), out)

    return function


def _along_several(transform: Transform, default: Any) -> Transform:
    def function(
        a: ArrayLike, s: Any = None, axes: Any = default, norm: str | None = None, out: Any = None
    ) -> Any:
        return into_out(transform(array_of(a), s=s, axes=axes, norm=norm), out)

    return function


for _name in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft"):
    implements(getattr(np.fft, _name))(_along_one(getattr(fft, _name)))
for _name in ("fft", "ifft", "rfft", "irfft"):
    for _suffix, _axes in (("n", None), ("2", (-2, -1))):
        _function = _along_several(getattr(fft, f"{_name}n"), _axes)
        implements(getattr(np.fft, _name + _suffix))(_function)


@implements(np.fft.fftshift)
def fftshift(x: ArrayLike, axes: Any = None) -> Tensor:
    return fft.fftshift(array_of(x), axes=axes)


@implements(np.fft.ifftshift)
def ifftshift(x: ArrayLike, axes: Any = None) -> Tensor:
    return fft.ifftshift(array_of(x), axes=axes)
