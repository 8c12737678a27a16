"""Ops that work element by element. One partial derivative for each argument serves both modes.

A rule is a function whose parameters name what it reads: `a` to `d` for the arguments and
`out` for the result. The tape keeps those and nothing else. A rule gives the partial derivative,
or, if its first parameter is `g`, the whole product of `g` and that derivative.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import reduce
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import Array, Box, Namespace, Value, is_number, shape_of
from xpgrad.core.dtypes import DType, dtype_of, native_dtype
from xpgrad.core.errors import ShapeError
from xpgrad.core.op import Op, Parents
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.core.symbols import SymFloat, SymInt
from xpgrad.ops.indexing import align_batch
from xpgrad.ops.singular import SingularOp, flagged, may_contain

POSITIONS = {"a": 0, "b": 1, "c": 2, "d": 3, "out": -1}
REAL_NUMBERS = (float, int, SymFloat, SymInt)


class Rule:
    """The derivative by the argument at `position`: a function, or a number if it is constant."""

    def __init__(self, position: int, rule: Callable[..., Value] | complex) -> None:
        self.function: Callable[..., Value] = rule if callable(rule) else lambda: rule
        code = self.function.__code__
        names = code.co_varnames[: code.co_argcount]
        self.position, self.is_identity, self.takes_g = position, rule == 1, "g" in names
        self.reads = [POSITIONS[name] for name in names if name != "g"]
        self.sole_read = self.reads[0] if len(names) == len(self.reads) == 1 else None

    def times(self, g: Value, values: list[Value]) -> Value:
        """One step of the chain rule. The product is zero if either factor is, even beside NaN."""
        if self.sole_read is not None:  # the usual case, and the fastest way to call
            partial = self.function(values[self.sole_read])
        elif self.takes_g:
            return self.function(g, *map(values.__getitem__, self.reads))
        else:
            partial = self.function(*map(values.__getitem__, self.reads))
        if type(partial) in REAL_NUMBERS and 0 < abs(partial) < math.inf:
            return multiply(g, partial)
        return chain(g, partial)


class Pointwise(Op):
    """A function of broadcast operands, in the dtypes that NumPy's `promotes_like` would use.

    Without a `kernel`, the op calls the standard's function of the same name. Without rules, it is
    piecewise constant. A rule of None marks an argument that has no derivative.
    """

    def __init__(
        self,
        name: str,
        *rules: Callable[..., Value] | complex | None,
        kernel: Callable[..., Array] | None = None,
        promotes_like: str | None = None,
    ) -> None:
        super().__init__(name)
        self.rules = [Rule(i, rule) for i, rule in enumerate(rules) if rule is not None]
        self.differentiable = bool(rules)
        self.kernel, self.promotes_like = kernel, promotes_like or name

    def portable(self, xp: Namespace, /, *args: Array) -> Array:
        *wanted, result = dtypes.loop_dtypes(self.promotes_like, args)
        if not self.name.startswith("bitwise_"):  # the standard has no boolean arithmetic
            wanted = [dtypes.uint8 if dtype == dtypes.bool_ else dtype for dtype in wanted]
        operands = as_arrays(xp, args, wanted)
        out = self.kernel(xp, *operands) if self.kernel else getattr(xp, self.name)(*operands)
        return as_arrays(xp, [xp.asarray(out)], [result])[0]

    def diagnose(self, *args: Array) -> None:
        try:
            broadcast_shapes(*map(shape_of, args))
        except ShapeError as error:
            raise ShapeError(f"{self.name}: {error}") from None

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        saved: list[Value] = [None] * len(values)
        for rule in self.rules:
            if parents[rule.position] is not None:
                for place in rule.reads:
                    saved[place] = values[place]
        return saved

    def vjp(self, g: Value, saved: list[Value], parents: Parents, /) -> list[Value]:
        cotangents: list[Value] = [None] * len(parents)
        for rule in self.rules:
            if parents[rule.position] is not None:
                cotangents[rule.position] = g if rule.is_identity else rule.times(g, saved)
        return cotangents

    def jvp(self, tangents: list[Value], values: list[Value], /) -> Value:
        total = None
        for rule in self.rules:
            if (tangent := tangents[rule.position]) is not None:
                tangent = cast(tangent, dtypes.promote(tangent, values[-1]))
                term = tangent if rule.is_identity else rule.times(tangent, values)
                total = term if total is None else add(total, term)
        return total

    def batch(self, values: list[Value], batched: list[bool], /, **params: Any) -> Value:
        pairs = zip(values, batched, strict=True)
        self.diagnose(*(_ExampleShape(value) if flag else value for value, flag in pairs))
        return self(*align_batch(values, batched), **params)


class Singular(SingularOp, Pointwise):
    """A pointwise op whose derivative is infinite, or jumps, at some points.

    `at` names them, as {"a": (-1, 1)} does. `limits` are rules for the partial derivatives of
    (out - out there)^2 / 2, if that is smooth: for sqrt, x / 2 has the derivative 0.5. At a kink,
    such as that of abs, the first derivative is taken as 0, and all of `at` must hold together.
    """

    def __init__(
        self, name: str, *rules: Callable[..., Value] | complex | None,
        at: Mapping[str, Sequence[float]], limits: Sequence[Callable[..., Value] | float] = (),
        is_kink: bool = False, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__(name, *rules, **options)
        self.points = [(POSITIONS[name], point) for name in at for point in at[name]]
        self.limits, self.is_kink = [Rule(*pair) for pair in enumerate(limits)], is_kink

    def may_be_singular(self, values: list[Value], traced: Parents) -> bool:
        for position, point in self.points:
            if traced[position] is not None and may_contain(values[position], point):
                return True
        return False

    def is_singular(self, values: list[Value]) -> Value:
        """A mask of the elements that lie at a singular point."""
        masks = [equal(values[position], point) for position, point in self.points]
        return reduce(logical_and if self.is_kink else logical_or, masks)

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        saved = Pointwise.save(self, values, parents)
        if not self.may_be_singular(values, parents):
            return saved
        for position, _ in self.points:  # `is_singular` reads these
            saved[position] = values[position]
        return flagged(saved)


class _ExampleShape:
    """Holds the shape of one example of a batch, for an error message."""

    def __init__(self, batch: Value) -> None:
        self.shape = batch.shape[1:]


def as_arrays(xp: Namespace, values: Sequence[Value], wanted: Sequence[DType]) -> list[Array]:
    """Convert to raw arrays of the wanted dtypes, as the standard promotes less than NumPy does."""
    device = next((value.device for value in values if not is_number(value)), None)
    arrays = []
    for value, dtype in zip(values, wanted, strict=True):
        if dtype == dtypes.float16 and not hasattr(xp, "float16"):
            dtype = dtypes.float32
        if is_number(value):
            value = xp.asarray(value, dtype=native_dtype(xp, dtype), device=device)
        elif dtype_of(value) != dtype:
            value = xp.astype(value, native_dtype(xp, dtype))
        arrays.append(value)
    return arrays


class Where(Pointwise):
    def portable(self, xp: Namespace, /, condition: Array, a: Array, b: Array) -> Array:
        dtype = dtypes.promote(a, b)
        return xp.where(*as_arrays(xp, (condition, a, b), (dtypes.bool_, dtype, dtype)))


# While SciPy's Python code runs on tensors, this function sees the operands of each comparison.
comparison_watcher: ContextVar[Callable[[Value, Value], None] | None] = ContextVar(
    "comparison_watcher", default=None
)


def note_comparison(a: Value, b: Value = 0) -> None:
    """Tell the watcher of a comparison that no op makes, such as a truth test's with 0."""
    if (watch := comparison_watcher.get()) is not None:
        watch(a, b)


class Comparison(Pointwise):
    """Integers compare exactly, as in NumPy, even where no dtype holds both sides."""

    def __init__(self, name: str, of_numbers: Callable[[int, int], bool]) -> None:
        super().__init__(name)
        self.of_numbers = of_numbers

    def __call__(self, *args: Value, **params: Any) -> Value:
        if (watch := comparison_watcher.get()) is not None:
            watch(*args)
        return Op.__call__(self, *args)

    def portable(self, xp: Namespace, /, *args: Array) -> Array:
        kinds = [None if is_number(x) else dtype_of(x) for x in args]
        for side, dtype in enumerate(kinds):
            if dtype is None or dtype.kind not in "iu":
                continue
            own, other, other_dtype = args[side], args[1 - side], kinds[1 - side]
            order = -1 if side else 1
            if type(other) is int and not dtypes.holds(dtype, other):
                answer = self.of_numbers(*(0, other)[::order])
                return xp.full(own.shape, answer, device=own.device)
            if dtype == dtypes.uint64 and other_dtype is not None and other_dtype.kind == "i":
                out = super().portable(xp, *(own, xp.astype(other, own.dtype))[::order])
                return (
                    out | (other < 0) if self.of_numbers(*(0, -1)[::order]) else out & (other >= 0)
                )
        return super().portable(xp, *args)


class Logical(Pointwise):
    def portable(self, xp: Namespace, /, *args: Array) -> Array:
        return getattr(xp, self.name)(*as_arrays(xp, args, [dtypes.bool_] * len(args)))


class Unpromoted(Pointwise):
    """A pointwise op whose kernel takes its arguments as they are."""

    def portable(self, xp: Namespace, /, *args: Array, **params: Any) -> Array:
        assert self.kernel is not None
        return self.kernel(xp, *args, **params)


class ScaleGradient(Singular, Unpromoted):
    """Returns `a`, and multiplies its gradient by `b`. With b = NaN, it marks a = 0 as singular."""

    def may_be_singular(self, values: list[Value], traced: Parents) -> bool:
        return values[1] is math.nan


class Convert(Unpromoted):
    """A change of dtype. The rules do nothing, since the engine casts every derivative."""

    def vjp(self, g: Value, saved: object, parents: object, /, **params: Any) -> list[Value]:
        return [g]

    def jvp(self, tangents: list[Value], values: object, /, **params: Any) -> Value:
        return tangents[0]


def _convert(xp: Namespace, x: Array, *, dtype: DType) -> Array:
    if dtype_of(x).kind == "c" and dtype.kind not in "cb":
        x = xp.real(x)
    return xp.astype(x, native_dtype(xp, dtype))


def cast(x: Value, dtype: DType) -> Value:
    """`x` in another dtype. A complex number loses its imaginary part."""
    if dtype_of(x) == dtype:
        return x
    if dtype.kind == "b":
        note_comparison(x)
    if dtype.kind in "iu" and dtype_of(x).kind == "f" and isinstance(x, Box) and x.trace.level >= 0:
        return convert(trunc(x), dtype=dtype)  # a solver that watches for jumps must see this one
    return convert(x if dtypes.is_inexact(dtype) else stop_gradient(x), dtype=dtype)


def without_derivative(x: Value) -> Value:
    """Zeros whose derivative by `x` is NaN. Added to a term, they make it non-differentiable."""
    return scale_gradient(subtract(x, stop_gradient(x)), math.nan)


def _chain(xp: Namespace, a: Array, b: Array) -> Array:
    product = a * b
    return xp.where((a == 0) | (b == 0), xp.zeros_like(product), product)


def _divide_rule(g: Value, b: Value) -> Value:
    """g / b, as a step of the chain rule."""
    if type(b) in REAL_NUMBERS and 0 < abs(b) < math.inf:
        return divide(g, b)
    if not is_number(b) and b.dtype is not g.dtype:  # take 1 / b in g's precision
        b = cast(b, dtypes.promote(g, b))
    return chain(g, divide(1, b))


def _round(xp: Namespace, x: Array) -> Array:
    return xp.round(x) if dtypes.is_inexact(dtype_of(x)) else xp.asarray(x, copy=True)


convert = Convert("convert", 1, kernel=_convert)
stop_gradient = Unpromoted("stop_gradient", kernel=lambda xp, x: x)
scale_gradient = ScaleGradient(
    "scale_gradient", lambda b: b, None, at={"a": (0,)}, kernel=lambda xp, x, factor: x
)
chain = Pointwise("chain", lambda b: b, lambda a: a, kernel=_chain, promotes_like="multiply")
where: Op = Where("where", None, lambda g, a: where(a, g, 0), lambda g, a: where(a, 0, g))

add = Pointwise("add", 1, 1)
subtract = Pointwise("subtract", 1, -1)
negative = Pointwise("negative", -1)
multiply = Pointwise("multiply", lambda b: b, lambda a: a)
divide: Op = Singular(
    "divide", _divide_rule, lambda out, b: negative(divide(out, b)), at={"b": (0,)}
)
remainder = Pointwise("remainder", 1, lambda a, b: negative(floor_divide(a, b)))
floor_divide: Op = Pointwise("floor_divide")
nextafter = Pointwise("nextafter", 1, None)

floor, ceil, trunc, sign = map(Pointwise, ("floor", "ceil", "trunc", "sign"))
round_half_even = Unpromoted("round", kernel=_round)
isnan, isinf, isfinite, signbit = map(Pointwise, ("isnan", "isinf", "isfinite", "signbit"))

equal, not_equal = Comparison("equal", operator.eq), Comparison("not_equal", operator.ne)
less, less_equal = Comparison("less", operator.lt), Comparison("less_equal", operator.le)
greater = Comparison("greater", operator.gt)
greater_equal = Comparison("greater_equal", operator.ge)

logical_and, logical_or = Logical("logical_and"), Logical("logical_or")
logical_xor, logical_not = Logical("logical_xor"), Logical("logical_not")
bitwise_and, bitwise_or = Pointwise("bitwise_and"), Pointwise("bitwise_or")
bitwise_xor, bitwise_invert = Pointwise("bitwise_xor"), Pointwise("bitwise_invert")
bitwise_left_shift = Pointwise("bitwise_left_shift")
bitwise_right_shift = Pointwise("bitwise_right_shift")
