"""Forward mode: carry a tangent beside each value."""

from typing import Any

from xpgrad.autodiff.modes import is_differentiated, paused_below
from xpgrad.autodiff.reverse import next_order
from xpgrad.autodiff.singular_tangents import (
    Root,
    is_square,
    keep_nan,
    mark_singular,
    square_tangent,
)
from xpgrad.core.boxes import Box, Trace, Value
from xpgrad.core.dtypes import dtype_of, ignore_fp_errors
from xpgrad.core.op import Op
from xpgrad.ops.elementary import absolute
from xpgrad.ops.linear import broadcast_to
from xpgrad.ops.pointwise import Pointwise, Singular, add, cast, less, negative, where
from xpgrad.ops.singular import SingularOp


class ForwardBox(Box):
    __slots__ = ("root", "tangent")
    root: Root  # set only on a result such as sqrt(x), if it may be at its singular point

    def __init__(self, value: Value, trace: Trace, tangent: Value) -> None:
        self.value, self.trace, self.tangent = value, trace, tangent


class ForwardTrace(Trace):
    name = "xg.jvp"
    met_singular_point = False  # such as sqrt(0), after which tangents may be infinite

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        values = [arg.value if self.owns(arg) else arg for arg in args]
        if self.finished or not op.differentiable or self.level < paused_below.get():
            return op(*values, **params)
        if op.formula is not None:
            return op.formula(*args, **params)
        tangents = [arg.tangent if self.owns(arg) else None for arg in args]
        out = op(*values, **params)
        next_order()  # which counts ops, for `dropin/lift/loop_headers.py`
        with ignore_fp_errors():
            values += out if type(out) is tuple else [out]
            tangent = op.jvp(tangents, values, **params)
            if isinstance(op, SingularOp) and op.may_be_singular(values, tangents):
                is_nested = any(map(is_differentiated, values))
                if is_nested and op is absolute and dtype_of(args[0]).kind != "c":
                    # The derivative from the right gives abs(x) ** 2 its second derivative at 0.
                    return where(less(args[0], 0), negative(args[0]), add(args[0], 0))
                if is_nested and isinstance(op, Singular):
                    tangent = mark_singular(op, tangents, values, tangent)
                self.met_singular_point |= not op.is_kink
            if self.met_singular_point and tangent is not None and isinstance(op, Pointwise):
                tangent = keep_nan(op, tangents, values, tangent)
                return self._after_singular_point(op, args, values, tangent)
        return (
            tuple(map(self._box, out, tangent)) if type(out) is tuple else self._box(out, tangent)
        )

    def _after_singular_point(
        self, op: Pointwise, args: tuple[Value, ...], values: list[Value], tangent: Value
    ) -> Value:
        """Box the result. The square of a root gets its limit in place of 0 * inf."""
        if self.owns(x := args[0]) and hasattr(x, "root") and is_square(op, args):
            tangent = square_tangent(x.root, tangent)
        box = self._box(values[-1], tangent)
        if self.owns(x) and isinstance(op, Singular) and op.limits and not op.is_kink:
            box.root = op, x.tangent, values
        return box

    def _box(self, out: Value, tangent: Value) -> Value:
        if tangent is None:
            return out
        return ForwardBox(out, self, broadcast_to(cast(tangent, dtype_of(out)), out.shape))
