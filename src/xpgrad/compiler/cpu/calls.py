"""What a graph is lowered to: calls of C functions, and steps that are left to the adapter."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xpgrad.compiler.cpu.views import Buffer, View
from xpgrad.compiler.graph import Step


class Address(NamedTuple):
    """An argument that is the address of a view's first element."""

    view: View


class Generated(NamedTuple):
    """An argument that is the address of a generated loop with this body."""

    body: str


@dataclass(eq=False, slots=True)
class Call:
    """A function of the kernel library. A view among its arguments arrives as an `Array`.

    With no `function`, `step` runs in Python, from `operands` into the views in `args`.
    """

    function: str | None
    args: list[Any]
    reuses: list[tuple[Buffer, Buffer]] = field(
        default_factory=list
    )  # (result, operand) may be one
    is_copy: bool = False
    can_fail: bool = False
    step: Step | None = None
    operands: list[Any] = field(default_factory=list)  # of a step that Python may have to run

    @property
    def buffers(self) -> list[Buffer]:
        views = (x.view if type(x) is Address else x for x in (*self.args, *self.operands))
        return [x.buffer for x in views if type(x) is View]
