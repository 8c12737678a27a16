"""Forward mode: carry a tangent beside each value."""

from typing import Any

from xpgrad.autodiff.modes import paused_below
from xpgrad.core.boxes import Box, Trace, Value
from xpgrad.core.dtypes import dtype_of, ignore_fp_errors
from xpgrad.core.op import Op
from xpgrad.ops.linear import broadcast_to
from xpgrad.ops.pointwise import cast


class ForwardBox(Box):
    __slots__ = ("tangent",)

    def __init__(self, value: Value, trace: Trace, tangent: Value) -> None:
        self.value, self.trace, self.tangent = value, trace, tangent


class ForwardTrace(Trace):
    name = "xg.jvp"

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        values = [arg.value if self.owns(arg) else arg for arg in args]
        if self.finished or not op.differentiable or self.level < paused_below.get():
            return op(*values, **params)
        if op.formula is not None:
            return op.formula(*args, **params)
        tangents = [arg.tangent if self.owns(arg) else None for arg in args]
        out = op(*values, **params)
        with ignore_fp_errors():
            if type(out) is tuple:
                return tuple(map(self._box, out, op.jvp(tangents, [*values, *out], **params)))
            tangent = op.jvp(tangents, [*values, out], **params)
        return self._box(out, tangent)

    def _box(self, out: Value, tangent: Value) -> Value:
        if tangent is None:
            return out
        return ForwardBox(out, self, broadcast_to(cast(tangent, dtype_of(out)), out.shape))
