"""Batching: run code that was written for one example on many at once."""

from typing import Any

from xpgrad.core.boxes import Box, Shape, Trace, Value
from xpgrad.core.errors import GradientError
from xpgrad.core.op import Op


class BatchBox(Box):
    """Has the shape of one example, while `value` holds the whole batch along axis 0."""

    __slots__ = ()

    def __init__(self, value: Value, trace: Trace) -> None:
        self.value, self.trace = value, trace

    @property
    def shape(self) -> Shape:
        return self.value.shape[1:]


class BatchTrace(Trace):
    name = "xg.vmap"

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        if self.finished:
            raise escaped_batch()
        if op.formula is not None:
            return op.formula(*args, **params)
        batched = [self.owns(arg) for arg in args]
        values = [arg.value if flag else arg for arg, flag in zip(args, batched, strict=True)]
        out = op.batch(values, batched, **params)
        return (
            tuple([BatchBox(y, self) for y in out]) if type(out) is tuple else BatchBox(out, self)
        )


def escaped_batch() -> GradientError:
    return GradientError(
        "This tensor stands for one example of an xg.vmap call that has returned. "
        "Return it from the mapped function, instead of storing it outside."
    )
