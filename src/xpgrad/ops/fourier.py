"""Discrete Fourier transforms along the last axis. They are linear, so each gives its transpose."""

from typing import Any

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Value
from xpgrad.ops.creation import count_up
from xpgrad.ops.elementary import conj
from xpgrad.ops.linear import LinearOp
from xpgrad.ops.pointwise import divide, equal, multiply, remainder, where

# The norm under which the transform in the other direction is scaled by the same factor.
OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


class Fourier(LinearOp):
    """The standard's transform of this name, of length `n`, on an axis that already fits it."""

    def portable(self, xp: Any, /, x: Any, *, n: int, norm: str) -> Any:
        return getattr(xp.fft, self.name)(x, n=n, norm=norm)

    def vjp(self, g: Value, saved: Any, parents: Any, /, *, n: int, norm: str) -> list[Value]:
        return [self(g, n=n, norm=norm)]  # the matrix is symmetric

    def batch(self, values: list[Value], batched: Any, /, **params: Any) -> Value:
        return self(values[0], **params)


class RealToHalf(Fourier):
    def vjp(self, g: Value, saved: Any, parents: Any, /, *, n: int, norm: str) -> list[Value]:
        return [irfft(conj(where(_is_unpaired(g, n), g, divide(g, 2))), n=n, norm=OPPOSITE[norm])]


class HalfToReal(Fourier):
    def vjp(self, g: Value, saved: Any, parents: Any, /, *, n: int, norm: str) -> list[Value]:
        half = conj(rfft(g, n=n, norm=OPPOSITE[norm]))
        return [where(_is_unpaired(half, n), half, multiply(half, 2))]


def _is_unpaired(half: Value, n: int) -> Value:
    """In half a spectrum, frequency k also stands for n - k, unless the two are the same."""
    frequencies = count_up(length=half.shape[-1], device=device_of(half))
    return equal(remainder(multiply(frequencies, 2), n), 0)


fft, ifft = Fourier("fft"), Fourier("ifft")
rfft: Fourier = RealToHalf("rfft")
irfft: Fourier = HalfToReal("irfft")
