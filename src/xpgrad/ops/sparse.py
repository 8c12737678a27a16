"""Gradients that list some rows of a table, and optimizer steps that change only those rows.

No shape here depends on the data, so a step can be compiled. An entry that is not needed stays in
its place, with the row number `NO_ROW` and values of zero.
"""

import math
from typing import Any, NamedTuple

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Array, Namespace, Value, is_number
from xpgrad.core.op import Op
from xpgrad.ops.creation import NonDifferentiable, count_up, full_like
from xpgrad.ops.indexing import reshape, write
from xpgrad.ops.linear import concat
from xpgrad.ops.optimizer_steps import OptimizerStep, adagrad_update, adam_update, sgd_update
from xpgrad.ops.pointwise import equal, where
from xpgrad.ops.scatter import gather, scatter

NO_ROW = -1


class SparseLookup(tuple[()]):
    """An empty path for `read`. It marks a lookup whose table is to get a `RowGradient`."""


class RowGradient(NamedTuple):
    """The gradient of a table of `length` rows: `values[i]` is to be added to row `rows[i]`."""

    rows: Value
    values: Value
    length: int

    @classmethod
    def of(cls, indices: Value, values: Value, length: int) -> "RowGradient":
        rows = reshape(indices, (math.prod(indices.shape),))
        return cls(rows, reshape(values, (rows.shape[0], values.shape[-1])), length)

    @property
    def value(self) -> Value:
        """The dense gradient."""
        return _summed_at(self.values, self.rows, self.length)

    def joined(self, other: "RowGradient") -> "RowGradient":
        """The sum of two gradients, which lists the entries of both."""
        if not self.rows.shape[0]:
            return other
        rows, values = concat([self.rows, other.rows], 0), concat([self.values, other.values], 0)
        return RowGradient(rows, values, self.length)

    def summed(self) -> "RowGradient":
        """The same gradient, in which the first entry of each row has the sum of them all."""
        count, first = self.rows.shape[0], first_occurrences(self.rows)
        is_first = equal(first, count_up(length=count, device=device_of(first)))
        rows = where(is_first, self.rows, NO_ROW)
        return RowGradient(rows, _summed_at(self.values, first, count), self.length)


def _summed_at(values: Value, rows: Value, length: int) -> Value:
    zeros = full_like(values, 0, (length, values.shape[1]))
    return write(zeros, values, rows, path=(), add=True, reuse=True)


@NonDifferentiable
def first_occurrences(xp: Namespace, x: Array) -> Array:
    """For each element of a vector, the position of the first element that equals it."""
    order = xp.argsort(x, stable=True)
    return xp.take(order, xp.searchsorted(xp.take(x, order), x))


class RowUpdate(Op):
    """An optimizer's dense step, on some distinct rows. It may overwrite the table and the state.

    The arguments are those of the dense step, with the row numbers after the gradient.
    """

    differentiable = False

    def __init__(self, step: OptimizerStep) -> None:
        super().__init__(f"sparse_{step.name}")
        self.step = step

    def portable(
        self, xp: Namespace, /, table: Array, values: Array, rows: Array, *rest: Any, **params: Any
    ) -> tuple[Array, ...]:
        (used,) = xp.nonzero(rows != NO_ROW)
        rows, values = xp.take(rows, used), xp.take(values, used, axis=0)
        parts = [x if x is None or is_number(x) else gather(x, rows) for x in rest]
        news = self.step.portable(xp, gather(table, rows), values, *parts, **params)
        pairs = zip((table, *rest), news, strict=False)
        return tuple([x if x is None else scatter(x, new, rows, add=False) for x, new in pairs])


ROW_UPDATES = sparse_sgd_update, sparse_adam_update, sparse_adagrad_update = tuple(
    map(RowUpdate, (sgd_update, adam_update, adagrad_update))
)
