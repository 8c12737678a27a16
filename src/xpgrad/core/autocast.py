"""The hook by which `xg.amp.autocast` casts the operands of ops.

Dispatch has no test for it. While a block is open, `Op.__call__` is replaced instead.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol

from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import DType
from xpgrad.core.interception import intercept
from xpgrad.core.op import Op


class Caster(Protocol):
    def __call__(self, op: Op, args: Sequence[Value]) -> Sequence[Value]:
        """The operands in the dtypes that the op's policy asks for."""

    def dtype_for(self, value: Value) -> DType | None:
        """The half-precision dtype that is in force on this value's device."""


caster: ContextVar[Caster | None] = ContextVar("caster", default=None)


def is_autocast(value: Value) -> bool:
    """Whether this thread is in an autocast block that covers the value's device."""
    active = caster.get()
    return active is not None and active.dtype_for(value) is not None


def _cast_and_dispatch(
    dispatch: Callable[..., Value], op: Op, /, *args: Value, **params: Any
) -> Value:
    active = caster.get()
    if active is None:
        return dispatch(op, *args, **params)
    token = caster.set(None)  # the op's formula and rules run as they are written
    try:
        return dispatch(op, *active(op, args), **params)
    finally:
        caster.reset(token)


def count_block(change: int) -> None:
    """Note that a block has opened (1) or closed (-1), in any thread."""
    intercept(Op, "__call__", _cast_and_dispatch, change)
