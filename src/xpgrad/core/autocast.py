"""The hook through which `xg.amp.autocast` casts operands. `Op.__call__` checks it."""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import DType

if TYPE_CHECKING:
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


def cast_and_call(cast: Caster, op: Op, args: Sequence[Value], params: dict[str, Any]) -> Value:
    """Run `op` on cast operands. Autocast is off meanwhile, so inner ops are not cast again."""
    token = caster.set(None)
    try:
        return op(*cast(op, args), **params)
    finally:
        caster.reset(token)
