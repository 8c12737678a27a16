"""`SparseGradient`: the `.grad` of a table whose lookups have `sparse=True`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

from xpgrad.core.boxes import Value
from xpgrad.core.capture_api import capturing
from xpgrad.core.dtypes import int64
from xpgrad.ops.creation import full_like
from xpgrad.ops.pointwise import add
from xpgrad.ops.sparse import NO_ROW, RowGradient
from xpgrad.tensors.tensor import Tensor, wrap_mutable

if TYPE_CHECKING:
    from xpgrad.tensors.shards import Shard

ADVICE = "Use its .indices() and .values(), or .to_dense()."


class SparseGradient:
    """A gradient that is zero outside some rows. Its methods are those of PyTorch's sparse tensors.

    >>> from xpgrad import nn
    >>> table = nn.Embedding(1000, 2, sparse=True)
    >>> table([7, 3, 7]).sum().backward()
    >>> table.weight.grad.indices().tolist(), table.weight.grad.values().tolist()
    ([[3, 7]], [[1.0, 1.0], [2.0, 2.0]])
    """

    __module__ = "xpgrad"
    is_sparse, ndim = True, 2
    _shard: Shard | None = None

    def __init__(self, rows: Tensor, entries: Tensor, length: int) -> None:
        self._rows, self._entries, self._length = rows, entries, length  # see `RowGradient`
        self._is_summed = False

    shape = property(lambda self: (self._length, self._entries.shape[1]))
    dtype = property(lambda self: self._entries.dtype)
    device = property(lambda self: self._entries.device)

    def _share(self) -> RowGradient:
        return RowGradient(self._rows._share(), self._entries._share(), self._length)

    def _summed(self) -> Tensor:
        """Sum each row's entries, and return them. A write to the result changes this gradient."""
        if not self._is_summed:
            self._rows, self._entries = map(wrap_mutable, self._share().summed()[:2])
            self._is_summed = True
        return self._entries

    def _with(self, entries: Tensor) -> SparseGradient:
        return SparseGradient(self._rows.to(entries.device), entries, self._length)

    def _order(self) -> Tensor:
        """The positions of the summed entries, in order of row."""
        self._summed()
        order = self._rows.argsort()
        return order[self._rows[order] != NO_ROW]

    def indices(self) -> Tensor:
        """The distinct rows in ascending order, with the shape (1, count)."""
        order = self._order()
        return self._rows[order][None]

    def values(self) -> Tensor:
        """The gradient of each row in `indices()`, as a read-only copy."""
        order = self._order()
        values = self._entries[order]
        values.flags.writeable = False
        return values

    def coalesce(self) -> SparseGradient:
        """This gradient, since `indices()` and `values()` always list each row once."""
        return self

    def to_dense(self) -> Tensor:
        return wrap_mutable(self._share().value)

    def detach(self) -> SparseGradient:
        return self._with(self._entries.detach())

    def to(self, *targets: Any, **options: Any) -> SparseGradient:
        return self._with(self._entries.to(*targets, **options))

    def copy(self) -> SparseGradient:
        return self._with(self._entries.copy())

    def __mul__(self, factor: Any) -> SparseGradient:
        return self._with(self._entries * _one_number(factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> SparseGradient:
        return self._with(self._entries / _one_number(divisor))

    def __imul__(self, factor: Any) -> SparseGradient:
        self._entries *= _one_number(factor)
        return self

    def __itruediv__(self, divisor: Any) -> SparseGradient:
        self._entries /= _one_number(divisor)
        return self

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"A sparse gradient is not an array. {ADVICE}")

    __add__ = __radd__ = __sub__ = __rsub__ = __pow__ = __neg__ = __abs__ = __array__
    __lt__ = __le__ = __gt__ = __ge__ = __getitem__ = __setitem__ = __array__

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A sparse gradient has no attribute {name!r}. {ADVICE}")

    def __repr__(self) -> str:
        return f"SparseGradient(shape={self.shape}, dtype={self.dtype})"


def _one_number(factor: Any) -> Any:
    if getattr(factor, "ndim", 0) or isinstance(factor, list | tuple):
        raise TypeError(f"A sparse gradient can be scaled only by a single number. {ADVICE}")
    return factor


def wrap_gradient(value: Value) -> Any:
    """A tensor for a dense gradient, or a `SparseGradient` for a `RowGradient`."""
    if type(value) is not RowGradient:
        return wrap_mutable(value)
    return SparseGradient(wrap_mutable(value.rows), wrap_mutable(value.values), value.length)


def no_gradient(table: Tensor) -> SparseGradient:
    """A sparse gradient with no rows."""
    like, (length, width) = table._borrow(), table.shape
    rows, values = full_like(like, 0, (0,), int64), full_like(like, 0, (0, width))
    return wrap_gradient(RowGradient(rows, values, length))


def stored_values(gradient: Tensor | SparseGradient) -> Tensor:
    """A tensor with each nonzero element of the gradient once. A write changes the gradient."""
    return gradient._summed() if isinstance(gradient, SparseGradient) else gradient


def accumulated(old: Tensor | SparseGradient | None, new: Value) -> Any:
    """`old + new`, which is sparse unless one of them is dense."""
    if old is None:
        return wrap_gradient(new)
    terms = old._share(), new
    if not all(type(x) is RowGradient for x in terms):
        return wrap_mutable(add(*[x.value if type(x) is RowGradient else x for x in terms]))
    total = wrap_gradient(terms[0].joined(new))
    # Without a limit, a gradient that is never cleared would grow without end.
    if capturing.get() is None and len(total._rows) > 2 * total._length:
        return SparseGradient(total.indices()[0], total.values().copy(), total._length)
    return total
