"""Complex arithmetic as real arithmetic on pairs, so the real ops' derivative rules serve it.

A complex array's buffer holds each real part and then its imaginary part, as NumPy's memory does.
"""

import functools
from collections.abc import Callable

import numpy as np

from xpgrad.compiler.loops import ir
from xpgrad.compiler.loops.ir import Operand, Reg, UnsupportedError
from xpgrad.compiler.loops.values import Pair
from xpgrad.core.boxes import Array, Box, Namespace, Value
from xpgrad.core.op import Op, Parents
from xpgrad.ops.elementary import imag
from xpgrad.ops.linalg.base import real
from xpgrad.ops.linear import stack
from xpgrad.ops.pointwise import negative

MAX_POWER = 8  # an integer power up to this one is a product


def as_pairs(x: Value) -> Value:
    """A complex array as a real one with a last axis of 2. Any other is returned as it is."""
    if x.dtype.kind != "c":
        return x
    if isinstance(x, Box):
        return stack([real(x), imag(x)], x.ndim)
    return np.asarray(x, order="C")[..., None].view(x.real.dtype)


class FromPairs(Op):
    """The inverse of `as_pairs`. Unlike `real + 1j * imag`, it keeps infinities and -0.0."""

    def __init__(self) -> None:
        self.name = "from_pairs"

    def portable(self, xp: Namespace, /, x: Array) -> Array:
        return np.array(x, order="C").view(np.result_type(x.dtype, 1j)).reshape(x.shape[:-1])

    def vjp(self, g: Value, saved: list[Value], parents: Parents, /) -> list[Value]:
        return [stack([real(g), negative(imag(g))], g.ndim)]

    def jvp(self, tangents: list[Value], values: list[Value], /) -> Value:
        return self(*tangents)

    def batch(self, values: list[Value], batched: list[bool], /) -> Value:
        return self(*values)


from_pairs = FromPairs()


def _is_zero(x: Operand) -> bool:
    return not isinstance(x, Reg) and x == 0


class ComplexRules:
    """Each ufunc is a method. `f(name, *operands)` computes a real one, with its checks.

    Terms that are zero are computed too. Their signs decide whether a later sqrt(-1) is i or -i.
    """

    def __init__(self, f: Callable[..., Operand]) -> None:
        self.f = f

    def add(self, z: Pair, w: Pair) -> Pair:
        return Pair(self.f("add", z.real, w.real), self.f("add", z.imag, w.imag))

    def negative(self, z: Pair) -> Pair:
        return Pair(self.f("negative", z.real), self.f("negative", z.imag))

    def subtract(self, z: Pair, w: Pair) -> Pair:
        return self.add(z, self.negative(w))

    def conjugate(self, z: Pair) -> Pair:
        return Pair(z.real, self.f("negative", z.imag))

    def _each(self, name: str, z: Pair, x: Operand) -> Pair:
        return Pair(self.f(name, z.real, x), self.f(name, z.imag, x))

    def multiply(self, z: Pair, w: Pair) -> Pair:
        first, second = (self._each("multiply", w, x) for x in (z.real, z.imag))
        return self.add(first, Pair(self.f("negative", second.imag), second.real))

    def square(self, z: Pair) -> Pair:
        return self.multiply(z, z)

    def divide(self, z: Pair, w: Pair) -> Pair:
        """z / w = z u / (w u), where w u is real. As in NumPy, the larger part of u is 1, so that
        the products do not underflow."""
        if _is_zero(w.imag):
            u = Pair(1.0, self.f("multiply", -0.0, self.f("stop_gradient", w.real)))
            return self._each("divide", self.multiply(z, u), w.real)
        is_real_larger = self.f("less_equal", self.f("abs", w.imag), self.f("abs", w.real))
        larger = self.f("where", is_real_larger, w.real, w.imag)
        u = self._each("divide", self.conjugate(w), self.f("stop_gradient", larger))
        return self._each("divide", self.multiply(z, u), self.multiply(w, u).real)

    def abs(self, z: Pair) -> Operand:
        return self.f("hypot", z.real, z.imag)

    def angle(self, z: Pair) -> Operand:
        """On the negative axis the result depends on the sign of a zero, so Python decides."""
        is_regular = ir.apply("less", 0.0, z.real), ir.apply("not_equal", z.imag, 0.0)
        ir.check(ir.apply("logical_or", *is_regular), "a number is on a branch cut", later=True)
        return self.f("atan2", z.imag, z.real)

    def log(self, z: Pair) -> Pair:
        return Pair(self.f("log", self.abs(z)), self.angle(z))

    def exp(self, z: Pair) -> Pair:
        turn = Pair(self.f("cos", z.imag), self.f("sin", z.imag))
        return self._each("multiply", turn, self.f("exp", z.real))

    def pow(self, z: Pair, w: Pair) -> Pair:
        if _is_zero(w.imag) and w.real in range(1, MAX_POWER + 1):
            return functools.reduce(self.multiply, [z] * int(w.real))
        return self.exp(self.multiply(w, self.log(z)))

    def sqrt(self, z: Pair) -> Pair:
        return self.pow(z, Pair(0.5, 0.0))

    def __getattr__(self, name: str) -> Callable[..., Pair]:
        raise UnsupportedError(f"it takes {name} of a complex number")
