"""Ops that are defined by a formula of other ops, which an adapter may replace by a fused kernel.

Transforms differentiate and batch the formula, so these ops need no rules of their own. Where an
adapter has both a forward and a backward kernel, a plain first derivative uses the two. Where
differentiating the formula takes many more ops than it should, an op adds a rule for reverse mode.
"""

import functools
from collections.abc import Callable
from typing import Any

from xpgrad.core.adapters import BOXED, OWNERS, ExtraKernel, owner_of
from xpgrad.core.boxes import Array, Namespace, Value, is_number
from xpgrad.core.capture_api import capturing
from xpgrad.core.dtypes import dtype_of, float32, is_half
from xpgrad.core.op import Op, Parents
from xpgrad.ops.pointwise import cast

Needs = tuple[bool, ...]  # for each argument, whether backward must compute its gradient


class Composite(Op):
    """An op that is defined by its formula. Optional arguments are passed as None."""

    formula: Callable[..., Value]
    rule: Callable[..., list[Value]] | None = None

    def __init__(self, formula: Callable[..., Value]) -> None:
        super().__init__(formula.__name__)
        self.formula, self.__doc__ = formula, formula.__doc__

    def portable(self, xp: Namespace, /, *args: Array, **params: Any) -> Array:
        return self.formula(*args, **params)

    def defvjp(self, rule: Callable[..., list[Value]]) -> None:
        """Give the op a rule for reverse mode. It has a backward kernel's form, but calls ops."""
        self.rule = rule

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return values[:-1]

    def fused_forward(self, values: list[Value], params: dict[str, Any]) -> Any:
        return NotImplemented if self.rule is None else self(*values, **params)

    def fused_backward(self, values: list[Value], params: dict[str, Any]) -> Any:
        return NotImplemented if self.rule is None else self.rule(*values, **params)


class FusedOp(Composite):
    """A composite op with a key, `backward`, under which adapters list its fused derivative.

    That kernel takes the cotangent, the op's arguments and parameters, and `needs`, which has a
    flag for each argument. It returns one cotangent for each, or None where none is needed.

    Without a kernel for half precision, the op runs in float32, and its result is rounded once.
    """

    def __init__(self, formula: Callable[..., Value]) -> None:
        @functools.wraps(formula)
        def widening(*args: Value, **params: Any) -> Value:
            if not _is_half(args[0]):
                return formula(*args, **params)
            wide = [cast(x, float32) if _is_half(x) else x for x in args]
            return cast(self(*wide, **params), dtype_of(args[0]))

        super().__init__(widening)
        self.backward = ExtraKernel(self, "backward")

    def fused_forward(self, values: list[Value], params: dict[str, Any]) -> Any:
        kernels = _kernels_for(values)
        out = kernels[self](*values, **params) if self.backward in kernels else NotImplemented
        if out is NotImplemented and not _is_half(values[0]):
            return super().fused_forward(values, params)
        return out

    def fused_backward(self, values: list[Value], params: dict[str, Any]) -> Any:
        kernel = _kernels_for(values).get(self.backward)
        if kernel is None or (cotangents := kernel(*values, **params)) is NotImplemented:
            return super().fused_backward(values, params)
        return cotangents


def _is_half(x: Value) -> bool:
    return x is not None and not is_number(x) and is_half(dtype_of(x))


class FusedOpWithResiduals(FusedOp):
    """A fused op whose backward kernel reuses intermediate results (residuals) of the forward.

    The kernel under the key `forward` returns the result, followed by arrays to keep. The backward
    kernel gets those after the op's arguments.
    """

    def __init__(self, formula: Callable[..., Value]) -> None:
        super().__init__(formula)
        self.forward = ExtraKernel(self, "forward")

    def fused_forward(self, values: list[Value], params: dict[str, Any]) -> Any:
        kernels = _kernels_for(values)
        if self.forward not in kernels:  # this adapter's backward needs no residuals
            return kernels[self](*values, **params) if self.backward in kernels else NotImplemented
        if (results := kernels[self.forward](*values, **params)) is NotImplemented:
            return NotImplemented
        values += results[1:]  # the reverse trace saves `values` for backward
        return results[0]


def _kernels_for(values: list[Value]) -> dict[Any, Callable[..., Array]]:
    """The kernel table of the adapter that owns all the values; empty if any value is a box."""
    if (capture := capturing.get()) is not None:
        return capture.recording(_kernels_for, values)
    adapter = owner_of(values[0])
    for value in values:
        if value is not None and OWNERS.get(type(value)) is not adapter:
            return {}
    return {} if adapter is BOXED else adapter.kernels
