"""Ops with several results, in reverse mode.

Such an op returns a tuple. The graph gets one node for the op, and one more for each result.
The result nodes gather their cotangents into a list, which the op's `vjp` receives as `g`.
"""

from collections.abc import Sequence

from xpgrad.core.boxes import Value
from xpgrad.core.op import Op


class ResultCotangents(list[Value]):
    """A cotangent for each result of an op, or None for a result that the loss does not use."""

    @property
    def value(self) -> Value:
        """The first of them, for `xg.viz` to show."""
        return next(g for g in self if g is not None)


class ResultOf(Op):
    """Picks one of an op's `count` results. It exists only on graph nodes, so is not registered."""

    def __init__(self, op: Op, index: int, count: int) -> None:
        self.name, self.index, self.count = f"{op.name}[{index}]", index, count

    def vjp(self, g: Value, saved: list[Value], parents: Sequence[object], /) -> list[Value]:
        return [ResultCotangents(g if i == self.index else None for i in range(self.count))]
