"""Discrete Fourier transforms along the last axis. Each is linear, so its vjp is its transpose."""

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.ops.creation import count_up
from xpgrad.ops.elementary import conj
from xpgrad.ops.linear import LinearOp
from xpgrad.ops.pointwise import divide, equal, multiply, remainder, where

# For each `norm`, the one that gives the opposite transform the same scale factor.
OPPOSITE = {"backward": "forward", "ortho": "ortho", "forward": "backward"}


class Fourier(LinearOp):
    """`xp.fft.<name>` of length `n`. The caller has already cropped or padded the last axis."""

    def portable(self, xp: Namespace, /, x: Array, *, n: int, norm: str) -> Array:
        return getattr(xp.fft, self.name)(x, n=n, norm=norm)

    def vjp(self, g: Value, saved: object, parents: object, /, *, n: int, norm: str) -> list[Value]:
        return [self(g, n=n, norm=norm)]  # the DFT matrix is symmetric


class RealFFT(Fourier):
    def vjp(self, g: Value, saved: object, parents: object, /, *, n: int, norm: str) -> list[Value]:
        return [irfft(conj(where(_is_unpaired(g, n), g, divide(g, 2))), n=n, norm=OPPOSITE[norm])]


class InverseRealFFT(Fourier):
    def vjp(self, g: Value, saved: object, parents: object, /, *, n: int, norm: str) -> list[Value]:
        half = conj(rfft(g, n=n, norm=OPPOSITE[norm]))
        return [where(_is_unpaired(half, n), half, multiply(half, 2))]


def _is_unpaired(half: Value, n: int) -> Value:
    """`rfft` stores frequency k for both k and n - k. True where those coincide: 0 and n / 2."""
    frequencies = count_up(length=half.shape[-1], device=device_of(half))
    return equal(remainder(multiply(frequencies, 2), n), 0)


fft, ifft = Fourier("fft"), Fourier("ifft")
rfft: Fourier = RealFFT("rfft")
irfft: Fourier = InverseRealFFT("irfft")
