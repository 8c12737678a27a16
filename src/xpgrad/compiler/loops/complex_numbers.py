"""Complex arithmetic as real arithmetic on pairs, so the real ops' derivative rules serve it.

A complex array's buffer holds each real part and then its imaginary part, as NumPy's memory does.
"""

import functools
from collections.abc import Callable

import numpy as np

from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.ir import Operand, Reg, UnsupportedError
from xpgrad.compiler.loops.values import Pair
from xpgrad.core.boxes import Box, Shape, Value
from xpgrad.ops.elementary import imag
from xpgrad.ops.indexing import read, reshape
from xpgrad.ops.linalg.base import real
from xpgrad.ops.linear import stack
from xpgrad.ops.pointwise import add, multiply
from xpgrad.ops.view_steps import Slice

MAX_POWER = 8  # an integer power up to this one is a product


def as_pairs(x: Value) -> Value:
    """A complex array as a real one with a last axis of 2. Any other is returned as it is."""
    if x.dtype.kind != "c":
        return x
    if isinstance(x, Box):
        return stack([real(x), imag(x)], x.ndim)
    return np.asarray(x, order="C")[..., None].view(x.real.dtype)


def from_pairs(x: Value, shape: Shape) -> Value:
    x = reshape(x, (*shape, 2))
    if not isinstance(x, Box):
        return x.view(np.result_type(x.dtype, 1j))[..., 0]
    first, second = (read(x, path=(Slice((..., k)),)) for k in range(2))
    return add(first, multiply(second, 1j))


def _is_zero(x: Operand) -> bool:
    return not isinstance(x, Reg) and x == 0


class ComplexRules:
    """Each ufunc is a method. `f(name, *operands)` computes a real one, with its checks."""

    def __init__(self, f: Callable[..., Operand], tiny: float) -> None:
        self.f, self.tiny = f, tiny

    def _sum(self, a: Operand, b: Operand) -> Operand:
        return b if _is_zero(a) else a if _is_zero(b) else self.f("add", a, b)

    def _times(self, a: Operand, b: Operand) -> Operand:
        return 0.0 if _is_zero(a) or _is_zero(b) else self.f("multiply", a, b)

    def _minus(self, a: Operand) -> Operand:
        return self.f("negative", a) if isinstance(a, Reg) else -a

    def add(self, z: Pair, w: Pair) -> Pair:
        return Pair(self._sum(z.real, w.real), self._sum(z.imag, w.imag))

    def negative(self, z: Pair) -> Pair:
        return Pair(self._minus(z.real), self._minus(z.imag))

    def subtract(self, z: Pair, w: Pair) -> Pair:
        return self.add(z, self.negative(w))

    def conjugate(self, z: Pair) -> Pair:
        return Pair(z.real, self._minus(z.imag))

    def multiply(self, z: Pair, w: Pair) -> Pair:
        first = Pair(self._times(z.real, w.real), self._times(z.real, w.imag))
        return self.add(
            first, Pair(self._minus(self._times(z.imag, w.imag)), self._times(z.imag, w.real))
        )

    def square(self, z: Pair) -> Pair:
        return self.multiply(z, z)

    def divide(self, z: Pair, w: Pair) -> Pair:
        by = w.real
        if not _is_zero(w.imag):
            z, by = self.multiply(z, self.conjugate(w)), self.multiply(w, self.conjugate(w)).real
            ir.check(ir.apply("less", self.tiny, by), "a divisor is nearly zero", later=True)
        return Pair(self.f("divide", z.real, by), self.f("divide", z.imag, by))

    def abs(self, z: Pair) -> Operand:
        return self.f("hypot", z.real, z.imag)

    def angle(self, z: Pair) -> Operand:
        """On the negative axis the result depends on the sign of a zero, which is not kept."""
        is_regular = ir.apply("less", 0.0, z.real), ir.apply("not_equal", z.imag, 0.0)
        ir.check(ir.apply("logical_or", *is_regular), "a number is on a branch cut", later=True)
        return self.f("atan2", z.imag, z.real)

    def log(self, z: Pair) -> Pair:
        return Pair(self.f("log", self.abs(z)), self.angle(z))

    def exp(self, z: Pair) -> Pair:
        turn = Pair(self.f("cos", z.imag), self.f("sin", z.imag))
        return turn if _is_zero(z.real) else self.multiply(Pair(self.f("exp", z.real), 0.0), turn)

    def pow(self, z: Pair, w: Pair) -> Pair:
        if _is_zero(w.imag) and w.real in range(1, MAX_POWER + 1):
            return functools.reduce(self.multiply, [z] * int(w.real))
        return self.exp(self.multiply(w, self.log(z)))

    def sqrt(self, z: Pair) -> Pair:
        return self.pow(z, Pair(0.5, 0.0))

    def __getattr__(self, name: str) -> Callable[..., Pair]:
        raise UnsupportedError(f"it takes {name} of a complex number")
