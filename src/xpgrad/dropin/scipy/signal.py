"""`scipy.signal`: convolution and linear filters."""

import math
from typing import Any

import numpy as np

from xpgrad.autodiff.imaginary_parts import imaginary_part_has_derivative
from xpgrad.core.boxes import ArrayLike
from xpgrad.core.shapes import as_axes
from xpgrad.dropin.numpy.linalg import any_true
from xpgrad.dropin.numpy.operands import array_of, inexact
from xpgrad.dropin.numpy.polynomials import from_roots
from xpgrad.dropin.numpy.shapes import atleast_1d
from xpgrad.dropin.scipy.linalg_solvers import at_least
from xpgrad.dropin.scipy.registry import Unsupported, original, replaces, with_rule
from xpgrad.ops.pointwise import comparison_watcher, without_derivative
from xpgrad.tensors import registry
from xpgrad.tensors.functions import fft
from xpgrad.tensors.functions.creation import result_type, zeros
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.functions.manipulation import along, broadcast_to, concat, flip, moveaxis, stack
from xpgrad.tensors.tensor import Tensor, wrap
from xpgrad.tensors.to_python import is_followed

scipy_signal = replaces("signal")

MAX_DIRECT_TERMS = 256  # beyond this, method="auto" goes through Fourier transforms


@scipy_signal
def normalize(b: ArrayLike, a: ArrayLike) -> Any:
    """SciPy drops leading zeros, so the derivative by one is NaN. Within another call of SciPy's,
    `shortcuts.py` finds that derivative."""
    pair = [array_of(b), array_of(a)]
    for i, x in enumerate(pair if comparison_watcher.get() is None else ()):
        if x.ndim and x.shape[-1] > 1 and not any_true(x[..., 0] != 0):
            pair[i] = x[..., 1:] + wrap(without_derivative(x[..., :1]._share()))
            return registry.lifted(original("signal", "normalize"))(*pair)
    return NotImplemented


@scipy_signal
def zpk2tf(z: ArrayLike, p: ArrayLike, k: ArrayLike) -> Any:
    """SciPy makes the coefficients of conjugate pairs real. As in `np.poly`, they stay complex if
    the derivative splits a pair."""
    roots, gains = [atleast_1d(array_of(x)) for x in (z, p)], [array_of(k), 1]
    if not any(x.dtype.kind == "c" and is_followed(x) for x in roots):
        return NotImplemented
    detached = (array_of(x).detach() for x in (z, p, k))
    values = registry.lifted(original("signal", "zpk2tf"))(*detached)
    return tuple(map(_with_derivative, values, roots, gains))


def _with_derivative(coefficients: Any, roots: Tensor, gain: ArrayLike) -> Tensor:
    """SciPy's coefficients, with the derivative of the product that they come from."""
    product = (_products(roots).T * gain).T
    change = product - product.detach()
    was_narrowed = product.dtype.kind == "c" and coefficients.dtype.kind != "c"
    if was_narrowed and not imaginary_part_has_derivative(product._share()):
        change = change.real
    return coefficients + change


def _products(roots: Tensor) -> Tensor:
    return from_roots(roots) if roots.ndim == 1 else stack([from_roots(row) for row in roots])


def extended(x: Tensor, widths: Any, mode: str = "constant", fill: Any = 0) -> Tensor:
    """`np.pad` for the modes that only copy elements or fill in a constant."""
    for axis, (before, after) in enumerate(widths):
        if before or after:
            places = np.pad(np.arange(1, x.shape[axis] + 1), (before, after), mode)  # type: ignore[call-overload]
            x = along(x, axis, places - 1)
            if mode == "constant":
                x = where(places.reshape(-1, *[1] * (x.ndim - axis - 1)) > 0, x, fill)
    return x


def sliding_sum(x: Tensor, weights: Tensor) -> Tensor:
    """out[i] = sum(weights[k] * x[i + k]), wherever all the weights lie inside `x`."""
    shape = tuple(n - k + 1 for n, k in zip(x.shape, weights.shape, strict=True))

    def window(start: ArrayLike, size: Any) -> Tensor:
        return x[tuple(slice(i, i + n) for i, n in zip(start, size, strict=True))]

    if 0 < math.prod(shape) < weights.size:
        sums = [(window(i, weights.shape) * weights).sum() for i in np.ndindex(shape)]
        return +stack(sums).reshape(shape)
    terms = (window(k, shape) * weights[k] for k in np.ndindex(weights.shape))
    return sum(terms, next(terms))


def _pair(in1: ArrayLike, in2: ArrayLike, mode: str) -> tuple[Tensor, Tensor]:
    a, b = array_of(in1), array_of(in2)
    if a.ndim != b.ndim:
        raise ValueError(
            f"in1 and in2 need as many dimensions, not shapes {a.shape} and {b.shape}."
        )
    if mode not in ("full", "same", "valid"):
        raise ValueError(f'mode must be "full", "same" or "valid", not {mode!r}.')
    if not a.size or not b.size:
        raise Unsupported("an empty array")
    return a, b


def _part(full: Tensor, a: Tensor, b: Tensor, mode: str, axes: Any) -> Tensor:
    """Crop a full convolution to the size for `mode`."""
    pairs = [
        (a.shape[axis], b.shape[axis]) for axis in axes if 1 not in (a.shape[axis], b.shape[axis])
    ]
    if mode == "valid" and any(n < k for n, k in pairs) and any(n > k for n, k in pairs):
        raise ValueError(f'For mode="valid", neither of {a.shape} and {b.shape} fits in the other.')
    for axis in range(a.ndim) if mode == "same" else axes if mode == "valid" else ():
        n, k = a.shape[axis], b.shape[axis]
        length = n if mode == "same" else abs(n - k) + 1
        start = (full.shape[axis] - length) // 2
        full = along(full, axis, slice(start, start + length))
    return +full


@replaces("signal", "fftconvolve", "oaconvolve")
def fftconvolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: Any = None) -> Tensor:
    a, b = map(inexact, _pair(in1, in2, mode))
    if not a.ndim:
        return a * b
    axes = as_axes(axes, a.ndim)
    lengths = [a.shape[axis] + b.shape[axis] - 1 for axis in axes]
    is_real = result_type(a, b).kind != "c"
    there, back = (fft.rfftn, fft.irfftn) if is_real else (fft.fftn, fft.ifftn)
    quick = [original("fft", "next_fast_len")(n, is_real) for n in lengths]
    full = back(there(a, s=quick, axes=axes) * there(b, s=quick, axes=axes), s=quick, axes=axes)
    for axis, length in zip(axes, lengths, strict=True):
        full = along(full, axis, slice(length))
    return _part(full, a, b, mode, axes)


@scipy_signal
def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Tensor:
    a, b = _pair(in1, in2, mode)
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f'method must be "auto", "direct" or "fft", not {method!r}.')
    if result_type(a, b).kind in "biu":
        raise Unsupported("integers")
    large, small = (a, b) if a.size >= b.size else (b, a)
    if method == "fft" or (method == "auto" and small.size > MAX_DIRECT_TERMS):
        return fftconvolve(a, b, mode).astype(result_type(a, b))
    full = sliding_sum(extended(large, [(k - 1, k - 1) for k in small.shape]), flip(small))
    return _part(full, a, b, mode, range(a.ndim))


@scipy_signal
def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Tensor:
    return convolve(in1, flip(array_of(in2)).conj(), mode, method)


def _sliding_2d(
    a: Tensor, weights: Tensor, mode: str, boundary: str, fill: Any, late: int
) -> Tensor:
    """A 2-D correlation. `late` is 1 if an even window is centred on its second middle element."""
    paddings = {"fill": "constant", "wrap": "wrap", "circular": "wrap", "symm": "symmetric"}
    paddings |= {"pad": "constant", "symmetric": "symmetric"}
    if a.ndim != 2 or boundary not in paddings:
        raise ValueError(
            f'Expected 2-D arrays, and "fill", "wrap" or "symm", not {a.shape}, {boundary!r}.'
        )
    if mode == "valid":
        return convolve(a, flip(weights), mode, "direct")
    before = [k - 1 if mode == "full" else (k - 1 + late) // 2 for k in weights.shape]
    after = [
        k - 1 if mode == "full" else k - 1 - n for k, n in zip(weights.shape, before, strict=True)
    ]
    a = a.astype(result_type(a, weights))
    return sliding_sum(
        extended(a, zip(before, after, strict=True), paddings[boundary], fill), weights
    )


@scipy_signal
def convolve2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill",
    fillvalue: ArrayLike = 0,
) -> Tensor:  # fmt: skip
    a, b = _pair(in1, in2, mode)
    return _sliding_2d(a, flip(b), mode, boundary, fillvalue, late=1)


@scipy_signal
def correlate2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill",
    fillvalue: ArrayLike = 0,
) -> Tensor:  # fmt: skip
    a, b = _pair(in1, in2, mode)
    return _sliding_2d(a, b.conj(), mode, boundary, fillvalue, late=0)


def _last_axis_padded(x: Tensor, before: int, after: int) -> Tensor:
    return concat(
        [zeros((*x.shape[:-1], before), x.dtype), x, zeros((*x.shape[:-1], after), x.dtype)], -1
    )


def _feed_forward(b: Tensor, x: Tensor, length: int) -> Tensor:
    """The first `length` terms of the convolution of `b` and `x` along the last axis."""
    padded = _last_axis_padded(x, len(b) - 1, length - x.shape[-1])
    return sliding_sum(padded, at_least(x.ndim, flip(b)))


def _feed_back(a: Tensor, x: Tensor) -> Tensor:
    """An IIR filter: solve convolve(a, y) = x for y. The backward rule filters in reverse time."""

    def rule(g: Tensor, y: Tensor, a: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        gx = flip(_feed_back(a.conj(), flip(g, -1)), -1)
        return -sliding_sum(_last_axis_padded(gx, 0, len(a) - 1), y.conj()).reshape(-1), gx

    def on_host(a: ArrayLike, x: ArrayLike) -> Any:
        return original("signal", "lfilter")(np.ones(1, a.dtype), a, x)

    return x if len(a) == 1 else with_rule(on_host, rule, a, x)


@scipy_signal
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike = None) -> Any:
    given = [at_least(1, array_of(y)) for y in (b, a, x, zi) if y is not None]
    b, a, x, *state = (y.astype(result_type(*given, 1.0)) for y in given)
    if a.ndim != 1 or b.ndim != 1 or not a.size or not b.size or any_true(a[0] == 0):
        raise ValueError(
            f"b and a must be vectors with a[0] != 0, not shapes {b.shape}, {a.shape}."
        )
    b, a, x = b / a[0], a / a[0], moveaxis(x, axis, -1)
    if not state:
        return +moveaxis(_feed_back(a, _feed_forward(b, x, x.shape[-1])), -1, axis)
    # The filter's state is the contribution of earlier samples to the next `order` outputs.
    n, order = x.shape[-1], max(len(a), len(b)) - 1
    if state[0].ndim != x.ndim or state[0].shape[axis] != order:
        raise ValueError(f"zi needs {x.ndim} dimensions and length {order}, not {state[0].shape}.")
    past = broadcast_to(moveaxis(state[0], axis, -1), (*x.shape[:-1], order))
    driven = _feed_forward(b, x, n + order) + _last_axis_padded(past, 0, n)
    y = _feed_back(a, driven[..., :n])
    final = (driven - _feed_forward(a, y, n + order))[..., n:]
    return +moveaxis(y, -1, axis), +moveaxis(final, -1, axis)


@scipy_signal
def sosfilt(sos: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike = None) -> Any:
    sections, finals = at_least(2, array_of(sos)), []
    if sections.ndim != 2 or sections.shape[1] != 6 or any_true(sections[:, 3] != 1):
        raise ValueError(
            f"sos needs 6 columns, with ones in column 3. Its shape is {sections.shape}."
        )
    if zi is not None and len(zi) != len(sections):
        raise ValueError(f"zi needs a state for each of {len(sections)} sections, not {len(zi)}.")
    for i, section in enumerate(sections):
        x = lfilter(section[:3], section[3:], x, axis, None if zi is None else zi[i])
        if zi is not None:
            x, final = x
            finals.append(final)
    return x if zi is None else (x, stack(finals))
