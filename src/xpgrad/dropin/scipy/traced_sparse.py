"""A sparse matrix whose stored values are a tensor. Its sparsity pattern is a constant."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import GradientError, ShapeError
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.trees import tree_leaves
from xpgrad.dropin.numpy.operands import array_of, concrete, operand
from xpgrad.dropin.scipy.registry import original
from xpgrad.dropin.scipy.sparse import is_sparse, sparse_product
from xpgrad.dropin.shadows import shadow_or_self
from xpgrad.tensors.functions.creation import asarray, zeros
from xpgrad.tensors.functions.manipulation import broadcast_to, concat, stack
from xpgrad.tensors.tensor import Tensor

FORMATS = ("bsr", "coo", "csc", "csr", "dia", "dok", "lil")


def _refuse(action: str, advice: str = "Use .toarray() and work on the dense array") -> Exception:
    message = f"{action} does not work for a sparse matrix that is being differentiated. {advice}."
    return sticky(GradientError(message))


def _summed(terms: Tensor, places: np.ndarray, size: int) -> Tensor:
    """A scatter-add: add each row of `terms` to the row of the result that its index names."""
    ones, columns = np.ones(len(places), terms.real.dtype), np.arange(len(places))
    adder = original("sparse", "csr_array")((ones, (places, columns)), shape=(size, len(places)))
    return sparse_product(adder, terms)


class TracedSparse:
    """Replaces a SciPy sparse matrix of class `kind` while its values are being differentiated.

    Elements are stored in row-major order without duplicates. For an operation that only moves
    elements, SciPy runs on a matrix of their indices, and the values are then gathered.
    """

    __array_ufunc__ = None
    ndim = 2

    def __init__(self, values: Tensor, rows: Any, columns: Any, shape: Any, kind: type) -> None:
        keys = np.asarray(rows, np.int64) * shape[1] + columns
        if (keys[1:] <= keys[:-1]).any():
            keys, places = np.unique(keys, return_inverse=True)
            values = _summed(values, places, len(keys))
        self.values, self.shape, self.kind = values.copy(), tuple(shape), kind
        self.rows, self.columns = np.divmod(keys, max(shape[1], 1))

    def __repr__(self) -> str:
        return f"<traced {self.kind.__name__} of shape {self.shape}, with {self.nnz} elements>"

    def __array__(self, *args: Any, **options: Any) -> Any:
        raise _refuse("Converting to a NumPy array")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("to") and name[2:] in FORMATS:
            return lambda copy=False: self.asformat(name[2:], copy)
        if name.startswith("__") or not hasattr(self.kind((1, 1)), name):
            raise AttributeError(f"{self.kind.__name__!r} object has no attribute {name!r}")
        raise _refuse(f".{name}")

    def __eq__(self, other: object) -> Any:
        raise _refuse("A comparison")

    def __bool__(self) -> bool:
        raise _refuse("A truth test")

    @property
    def dtype(self) -> Any:
        return self.values.dtype

    @property
    def nnz(self) -> int:
        return len(self.values)

    @property
    def format(self) -> str:
        return self.kind.__name__[:3]

    @property
    def is_matrix(self) -> bool:
        """Whether `*` is the matrix product, and dense results would be of type np.matrix."""
        return self.kind.__name__.endswith("matrix")

    def numbered(self, first: int = 1) -> Any:
        numbers = np.arange(first, first + self.nnz, dtype=np.float64)
        return self.kind(self.holding(numbers))

    def holding(self, numbers: np.ndarray) -> Any:
        return original("sparse", "coo_array")((numbers, (self.rows, self.columns)), self.shape)

    def with_values(self, values: Tensor, kind: type | None = None) -> TracedSparse:
        return TracedSparse(values, self.rows, self.columns, self.shape, kind or self.kind)

    def asformat(self, format: str | None, copy: bool = False) -> TracedSparse:
        if format in (None, self.format) and not copy:
            return self
        name = (format or self.format) + self.kind.__name__[3:]
        return self.with_values(self.values, original("sparse", name))

    def copy(self) -> TracedSparse:
        return self.with_values(self.values)

    def astype(self, dtype: DTypeLike, *args: Any, **options: Any) -> TracedSparse:
        return self.with_values(self.values.astype(dtype))

    def conj(self, copy: bool = True) -> TracedSparse:
        return self.with_values(self.values.conj())

    conjugate = conj

    def sum_duplicates(self) -> None:
        """Nothing to do: there are no duplicates, and a stored zero may have a derivative."""

    eliminate_zeros = sort_indices = sum_duplicates

    def transpose(self, axes: None = None, copy: bool = False) -> TracedSparse:
        return moved(lambda numbers: numbers.T, self)

    T = property(transpose)

    def __getitem__(self, key: Any) -> Any:
        key = concrete(key, "An index")
        return moved(lambda numbers: numbers[key], self)

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        def written(numbers: Any, new: Any) -> Any:
            numbers = numbers.tolil()
            numbers[concrete(key, "An index")] = new
            return numbers

        result = moved(written, self, value)
        self.values, self.rows, self.columns = result.values, result.rows, result.columns

    def diagonal(self, k: int = 0) -> Tensor:
        return moved(lambda numbers: numbers.diagonal(k), self)

    def toarray(self) -> Tensor:
        dense = zeros(self.shape, self.dtype)
        dense[self.rows, self.columns] = self.values
        return dense

    def _dense(self, action: str) -> Tensor:
        if self.is_matrix:
            raise _refuse(f"{action}, which gives an np.matrix,", "Use .toarray(), or a csr_array")
        return self.toarray()

    def todense(self) -> Tensor:
        return self._dense(".todense()")

    def sum(self, axis: int | None = None) -> Tensor:
        if axis is None:
            return self.values.sum()
        if self.is_matrix:
            raise _refuse(".sum(axis), which gives an np.matrix,", "Multiply by a vector of ones")
        return _summed(self.values, (self.columns, self.rows)[axis], self.shape[::-1][axis])

    def __neg__(self) -> TracedSparse:
        return self.with_values(-self.values)

    def __add__(self, other: Any) -> Any:
        if not is_any_sparse(other):
            is_zero = isinstance(other, int | float) and other == 0  # Python's `sum` starts from 0
            if not is_zero and not array_of(other).ndim:
                raise NotImplementedError("A number cannot be added to a sparse matrix.")
            return self.copy() if is_zero else self._dense("Adding a dense array") + other
        if (other := as_traced(other)).shape != self.shape:
            raise ShapeError(
                f"Cannot add sparse matrices of shapes {self.shape} and {other.shape}."
            )
        rows, columns = np.r_[self.rows, other.rows], np.r_[self.columns, other.columns]
        return self._computed(concat([self.values, other.values]), rows, columns, self.shape)

    def _computed(self, values: Tensor, rows: Any, columns: Any, shape: Any) -> TracedSparse:
        result = TracedSparse(values, rows, columns, shape, self.kind)
        return result if self.format == "csc" else result.asformat("csr")

    def __radd__(self, other: Any) -> Any:
        return as_traced(other) + self if is_sparse(other) else self + other

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return (-self).__radd__(other)

    def multiply(self, other: Any) -> TracedSparse:
        if is_any_sparse(other):
            if (other := as_traced(other)).shape != self.shape:
                raise _refuse("Broadcasting")
            places = self.rows, self.columns
            factors = moved(lambda numbers: np.asarray(numbers.tocsr()[places]).ravel(), other)
        elif np.ndim(factors := operand(other)):
            factors = broadcast_to(factors, self.shape)[self.rows, self.columns]
        return self.with_values(self.values * factors)

    def __mul__(self, other: Any) -> Any:
        return self @ other if self.is_matrix and not _is_scalar(other) else self.multiply(other)

    def __rmul__(self, other: Any) -> Any:
        if is_sparse(other):
            return as_traced(other) * self
        is_product = self.is_matrix and not _is_scalar(other)
        return self.__rmatmul__(other) if is_product else self.multiply(other)

    def __truediv__(self, other: Any) -> TracedSparse:
        if not _is_scalar(other):
            raise _refuse("Dividing by an array")
        return self.with_values(self.values / other)

    def __imul__(self, other: Any) -> Any:
        raise _refuse("Scaling in place", "Write `a = a * factor`")

    __itruediv__ = __imul__

    def dot(self, other: Any) -> Any:
        return self * other if _is_scalar(other) else self @ other

    def __matmul__(self, other: Any) -> Any:
        other = as_traced(other) if is_any_sparse(other) else array_of(other)
        if other.ndim not in (1, 2) or other.shape[0] != self.shape[1]:
            raise ShapeError(f"Cannot multiply a sparse matrix {self.shape} by {other.shape}.")
        if isinstance(other, Tensor):
            factors = self.values if other.ndim == 1 else self.values[:, None]
            return _summed(factors * other[self.columns], self.rows, self.shape[0])
        # Pair each element in column k of self with each element in row k of other.
        first, last = np.searchsorted(other.rows, [self.columns, self.columns + 1])
        ours = np.repeat(np.arange(self.nnz), last - first)
        theirs = np.arange(len(ours)) + (last - np.cumsum(last - first))[ours]
        values, shape = self.values[ours] * other.values[theirs], (self.shape[0], other.shape[1])
        return self._computed(values, self.rows[ours], other.columns[theirs], shape)

    def __rmatmul__(self, other: Any) -> Any:
        return as_traced(other) @ self if is_sparse(other) else +(self.T @ array_of(other).T).T


def is_any_sparse(x: Any) -> bool:
    return isinstance(x, TracedSparse) or is_sparse(x)


def holds_traced_sparse(arguments: Any) -> bool:
    return any(
        isinstance(x, TracedSparse) or (is_sparse(x) and (_lists_tensors(x) or _has_traced_data(x)))
        for x in tree_leaves(arguments)
    )


def _has_traced_data(matrix: Any) -> bool:
    """Whether a SciPy matrix's `data` array holds traced values, as after `matrix.data *= k`."""
    return isinstance(shadow_or_self(getattr(matrix, "data", None)), Tensor)


def _lists_tensors(x: Any) -> bool:
    """Whether a LIL matrix holds tensors. That format keeps its elements in Python lists."""
    return x.format == "lil" and any(isinstance(item, Tensor) for row in x.data for item in row)


def _is_scalar(x: Any) -> bool:
    return not is_any_sparse(x) and not array_of(x).ndim


def as_traced(matrix: Any) -> TracedSparse:
    """Convert a SciPy sparse matrix to a `TracedSparse`, unless it is one already."""
    if isinstance(matrix, TracedSparse):
        return matrix
    if matrix.ndim != 2:
        raise _refuse(f"An operand of shape {matrix.shape}")
    if _has_traced_data(matrix):
        data, numbers = shadow_or_self(matrix.data), copy.copy(matrix)
        numbers.data = 1 + np.arange(float(data.size)).reshape(data.shape)
        return _filled_in(numbers, [data])
    if _lists_tensors(matrix):
        values = stack([asarray(item, matrix.dtype) for row in matrix.data for item in row])
        rows = np.repeat(np.arange(matrix.shape[0]), list(map(len, matrix.rows)))
        columns = np.array([column for row in matrix.rows for column in row])
        return TracedSparse(values, rows, columns, matrix.shape, type(matrix))
    triplets = matrix.tocoo()
    return TracedSparse(
        array_of(triplets.data), triplets.row, triplets.col, matrix.shape, type(matrix)
    )


def moved(function: Callable[..., Any], *parts: Any) -> Any:
    """Differentiate a function that copies elements to a sparse matrix, by tracking indices."""
    elements: list[Tensor] = []
    numbered, first = [], 1
    for part in parts:
        if is_any_sparse(part):
            elements.append((part := as_traced(part)).values)
            numbered.append(part.numbered(first))
        else:
            elements.append(array_of(shadow_or_self(part)))
            numbered.append(first + np.arange(float(elements[-1].size)).reshape(elements[-1].shape))
        first += elements[-1].size
    return _filled_in(function(*numbered), elements)


def _filled_in(numbers: Any, elements: Sequence[Tensor]) -> Any:
    table = concat([zeros(1, elements[0].dtype), *elements], None)
    if isinstance(numbers, np.matrix):
        raise _refuse("An index that gives an np.matrix", "Use a csr_array")
    if not is_sparse(numbers):
        return +table[np.asarray(numbers, np.int64)]
    if numbers.ndim != 2:
        raise _refuse("Taking one row or column as a vector", "Use a slice or a list as the index")
    triplets = numbers.tocoo()
    values = table[triplets.data.astype(np.int64)]
    return TracedSparse(values, triplets.row, triplets.col, numbers.shape, type(numbers))
