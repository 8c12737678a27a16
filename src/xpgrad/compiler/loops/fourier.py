"""FFTs in a native loop. The C calls back into Python, which runs the op's own kernel or rule.

The transforms of real numbers are complex ones too, of which half the frequencies are redundant.
"""

import ctypes
import functools
from typing import Any

import numpy as np

from xpgrad.compiler.capture import unrecorded
from xpgrad.compiler.loops import indexing, ir
from xpgrad.compiler.loops.arithmetic import converted, elementwise, mapped, operand
from xpgrad.compiler.loops.ir import Operand
from xpgrad.compiler.loops.values import (
    ArrayView,
    Index,
    Items,
    Lazy,
    Scalar,
    Symbolic,
    allocate,
    constant_integer,
    integer,
    stored,
)
from xpgrad.core.dtypes import complex128, float64
from xpgrad.ops.fourier import OPPOSITE, fft, ifft

TRANSFORMS = [(op, norm) for op in (fft, ifft) for norm in OPPOSITE]


def callback(address: int, is_adjoint: int, which: int, rows: int, n: int) -> None:
    """Transform a buffer's rows in place, or take their adjoints back through the transform."""
    memory: Any = (ctypes.c_double * (2 * rows * n)).from_address(address)
    (op, norm), x = TRANSFORMS[which], np.ndarray((rows, n), complex, memory)
    if is_adjoint:  # a complex op's rule takes and gives the conjugates of the parts' adjoints
        np.conj(unrecorded(op.vjp, x.conj(), None, None, n=n, norm=norm)[0], out=x)
    else:
        x[...] = op.portable(np, x, n=n, norm=norm)


def _with(parts: Index, axis: int, part: Operand) -> tuple[Operand, ...]:
    return (*parts[:axis], part, *parts[axis + 1 :])


def _mirror(full: ArrayView, half: ArrayView, axis: int) -> None:
    """Fill in the upper frequencies of a real signal: n - k is the conjugate of k."""

    def part(x: ArrayView, *bounds: Operand) -> ArrayView:
        key = slice(*map(Scalar.of, bounds))
        return indexing.get_item(x, Items([*[slice(None)] * axis, key]))

    n, count = full.shape[axis], half.shape[axis]
    lower = part(half, ir.apply("subtract", n, count), 0, -1)
    indexing.write(part(full, count, n), elementwise(np.conjugate, "conjugate", lower))


def _along(name: str, norm: str, x: Any, axis: int, given: Symbolic) -> Lazy:
    length = x.shape[axis]
    default = ir.times(2, ir.add(length, -1)) if name == "irfft" else length
    n, rest = default if given is None else integer(given), _with(x.shape, axis, 1)
    half, rows = ir.add(ir.apply("floor_divide", n, 2), 1), ir.times(*rest)
    ir.check(ir.apply("equal", half if name == "irfft" else n, length), "an FFT pads or crops")
    ir.check(ir.apply("less", 0, ir.apply("minimum", rows, n)), "an FFT is empty")
    ir.check(name != "rfft" or x.dtype == float64, "it takes rfft of complex numbers")
    x = stored(x) if name == "irfft" else x
    lines: Any = allocate((*rest, n), complex128)
    lines.pointer.source.params["site"].size = None  # so it is a buffer, and no C variable
    strides = _with(lines.strides[:-1], axis, 1)
    view = functools.partial(ArrayView, lines.pointer, 0, strides=strides, is_c_order=x.is_c_order)
    indexing.write(view(x.shape, is_complex=True), x)
    if name == "irfft":
        _mirror(view(_with(rest, axis, n), is_complex=True), x, axis)
    which = TRANSFORMS.index((ifft if name.startswith("i") else fft, norm))
    ir.emit(ir.CALL, lines.pointer, which, rows, n)
    found = view(_with(rest, axis, half if name == "rfft" else n), is_complex=True)
    return mapped(lambda z: z.real, [found], float64) if name == "irfft" else converted(found)


def _many(name: str, _: object, a: Any, s: Any = None, axes: Any = None, norm: Any = None) -> Any:
    x: Any = operand(a)
    norm = "backward" if norm is None else norm
    is_double = x.ndim > 0 and x.dtype in (float64, complex128)
    ir.check(is_double and norm in OPPOSITE, "it takes an unusual FFT")
    order = range(x.ndim) if axes is None else [constant_integer(k, "an axis") for k in axes.items]
    lengths = [None] * len(order) if s is None else s.items
    ir.check(0 < len(order) == len(lengths), "it takes an unusual FFT")
    names = [name.replace("r", "")] * (len(order) - 1) + [name]
    steps = list(zip(names, order, lengths, strict=True))
    for one, axis, n in steps if name == "irfft" else steps[::-1]:
        x = _along(one, norm, x, indexing.checked(axis, x.ndim), n)
    return x


def _two(name: str, _: object, a: Any, s: Any = None, axes: Any = ..., norm: Any = None) -> Any:
    return _many(
        name, _, a, s, Items([Scalar.of(-2), Scalar.of(-1)]) if axes is ... else axes, norm
    )


def _one(name: str, _: object, a: Any, n: Any = None, axis: Any = ..., norm: Any = None) -> Any:
    return _many(name, _, a, Items([n]), Items([Scalar.of(-1) if axis is ... else axis]), norm)


RULES = {
    getattr(np.fft, name + suffix): functools.partial(rule, name)
    for name in ("fft", "ifft", "rfft", "irfft")
    for suffix, rule in {"": _one, "2": _two, "n": _many}.items()
}
