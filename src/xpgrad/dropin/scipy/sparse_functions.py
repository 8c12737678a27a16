"""The functions, classes and operators of `scipy.sparse` that make or take traced matrices."""

import bisect
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.dropin.numpy.operands import array_of, concrete
from xpgrad.dropin.scipy.registry import Unsupported, original, replaces, with_rule
from xpgrad.dropin.scipy.sparse import constant_solve, is_sparse, solve_with, sparse_product
from xpgrad.dropin.scipy.traced_sparse import (
    FORMATS,
    TracedSparse,
    as_traced,
    holds_traced_sparse,
    is_any_sparse,
    moved,
)
from xpgrad.tensors.tensor import Tensor

OPERATORS = ("add", "sub", "mul", "truediv", "matmul")


def sparse_operator(name: str, in_place: bool, a: Any, b: Any) -> Any:
    """Apply a binary operator to a sparse matrix and a traced value, or return NotImplemented."""
    if name not in OPERATORS or not (is_any_sparse(a) or is_any_sparse(b)):
        return NotImplemented
    a, b = (as_traced(x) if is_sparse(x) and holds_traced_sparse(x) else x for x in (a, b))
    if not any(isinstance(x, Tensor | TracedSparse) for x in (a, b)):
        return NotImplemented
    if in_place and not is_any_sparse(a) and np.ndim(a):
        return NotImplemented
    matrix, other = (a, b) if is_any_sparse(a) else (b, a)
    is_product = name == "matmul" or (name == "mul" and type(matrix).__name__.endswith("matrix"))
    if is_product and is_sparse(matrix) and isinstance(other, Tensor) and other.ndim:
        return sparse_product(a, b)
    if matrix is a:
        return getattr(operator, f"__{'i' * in_place}{name}__")(as_traced(a), b)
    return NotImplemented if name == "truediv" else getattr(as_traced(b), f"__r{name}__")(a)


def _register_class(name: str) -> None:
    @replaces("sparse", name)
    def construct(arg1: Any, shape: Any = None, dtype: DTypeLike = None, copy: bool = False) -> Any:
        kind: Any = original("sparse", name)
        if isinstance(arg1, tuple):
            data, *places = arg1
            places = concrete(places, "An index")
            is_triplets = len(places) == 1 and not name.startswith("dia")
            maker = original("sparse", "coo_array") if is_triplets else kind  # COO keeps duplicates
            matrix = moved(lambda numbers: maker((numbers, *places), shape=shape), data)
        else:
            matrix = moved(lambda numbers: kind(numbers, shape=shape), arg1)
        return matrix.with_values(matrix.values.astype(dtype or matrix.dtype), kind)


def _with_dtype(matrix: TracedSparse, dtype: DTypeLike) -> TracedSparse:
    return matrix if dtype is None else matrix.astype(dtype)


def _register_diagonals(name: str) -> None:
    @replaces("sparse", name)
    def from_diagonals(
        diagonals: Any, /, *args: Any, dtype: DTypeLike = None, **options: Any
    ) -> Any:
        def place(numbers: Any) -> Any:
            return original("sparse", name)(numbers, *concrete(args, name), **options)

        if isinstance(diagonals, list | tuple):  # the diagonals may differ in length
            return _with_dtype(moved(lambda *numbers: place(list(numbers)), *diagonals), dtype)
        return _with_dtype(moved(place, diagonals), dtype)


def _register_joining(name: str, is_grid: bool) -> None:
    @replaces("sparse", name)
    def join(blocks: Any, /, format: str | None = None, dtype: DTypeLike = None) -> Any:
        grid = blocks if is_grid else [blocks]

        def place(*numbers: Any) -> Any:
            left = iter(numbers)
            rows = [[None if x is None else next(left) for x in row] for row in grid]
            return original("sparse", name)(rows if is_grid else rows[0], format=format)

        return _with_dtype(moved(place, *(x for row in grid for x in row if x is not None)), dtype)


def _register_triangle(name: str) -> None:
    @replaces("sparse", name)
    def triangle(A: ArrayLike, k: int = 0, format: str | None = None) -> Any:
        return moved(lambda numbers: original("sparse", name)(numbers, k, format), A)


for _format in FORMATS:
    _register_class(f"{_format}_matrix")
    _register_class(f"{_format}_array")
for _name in ("diags", "diags_array", "spdiags"):
    _register_diagonals(_name)
for _name in ("bmat", "block_array", "hstack", "vstack", "block_diag"):
    _register_joining(_name, is_grid=_name in ("bmat", "block_array"))
for _name in ("tril", "triu"):
    _register_triangle(_name)


@replaces("sparse")
def issparse(x: Any) -> bool:
    return is_any_sparse(x)


@replaces("sparse._csparsetools")
def lil_insert(M: int, N: int, rows: Any, datas: Any, i: int, j: int, x: Any) -> None:
    """Store a tensor in a LIL matrix's lists. A zero is kept, as it may have a derivative."""
    original("sparse._csparsetools", "lil_insert")(M, N, rows, datas, i, j, 1)
    datas[i][bisect.bisect_left(rows[i], j % N)] = +array_of(x).reshape(())


@replaces("sparse._csparsetools")
def lil_fancy_set(
    M: int, N: int, rows: Any, data: Any, i_idx: Any, j_idx: Any, values: ArrayLike
) -> None:
    for place in np.ndindex(values.shape):
        lil_insert(M, N, rows, data, int(i_idx[place]), int(j_idx[place]), values[place])


@replaces("sparse._lil")
def tocsr(self: Any, copy: bool = False) -> TracedSparse:
    return as_traced(self).asformat("csr")


def _as_sparse(x: Any) -> TracedSparse:
    return as_traced(x) if is_any_sparse(x) else moved(original("sparse", "coo_matrix"), x)


@replaces("sparse")
def kron(A: ArrayLike, B: ArrayLike, format: str | None = None) -> TracedSparse:
    a, b = _as_sparse(A), _as_sparse(B)
    rows = (a.rows[:, None] * b.shape[0] + b.rows).ravel()
    columns = (a.columns[:, None] * b.shape[1] + b.columns).ravel()
    shape, kind = np.multiply(a.shape, b.shape).tolist(), b.kind if a.is_matrix else a.kind
    values = (a.values[:, None] * b.values).reshape(-1)
    return TracedSparse(values, rows, columns, shape, kind).asformat(format or "csr")


def _factored(matrix: Any, options: dict[str, Any]) -> Any:
    try:
        return original("sparse.linalg", "splu")(matrix.tocsc(), **options)
    except RuntimeError as error:
        raise np.linalg.LinAlgError(f"The sparse matrix is singular: {error}.") from None


class Factors:
    """The result of `splu` for a traced matrix. Solves and derivatives share one factorization."""

    def __init__(self, matrix: TracedSparse, **options: Any) -> None:
        if matrix.shape[0] != matrix.shape[1]:
            raise ShapeError(f"A sparse solve needs a square matrix, not shape {matrix.shape}.")
        self._matrix, self._options, self.shape = matrix.copy(), options, matrix.shape
        self._latest: tuple[Any, Any] = None, None

    def _on_host(self, values: np.ndarray, b: np.ndarray, trans: str) -> np.ndarray:
        if not np.array_equal(self._latest[0], values):  # under vmap, the next example
            self._latest = values, _factored(self._matrix.holding(values), self._options)
        return solve_with(self._latest[1], b, trans)

    def _solve(self, values: Tensor, b: Tensor, trans: str) -> Tensor:
        def rule(g: Tensor, x: Tensor, values: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
            gb = self._solve(values, g, "NH"[trans == "N"])
            left, right = (gb, x) if trans == "N" else (x, gb)
            terms = left[self._matrix.rows] * right[self._matrix.columns].conj()
            return -(terms if x.ndim == 1 else terms.sum(1)), gb

        return with_rule(partial(self._on_host, trans=trans), rule, values, b)

    def solve(self, rhs: ArrayLike, trans: str = "N") -> Tensor:
        if trans == "T":
            return self.solve(array_of(rhs).conj(), "H").conj()
        return self._solve(self._matrix.values, array_of(rhs), trans)


@replaces("sparse.linalg")
def splu(A: ArrayLike, permc_spec: str | None = None, **options: Any) -> Factors:
    return Factors(_as_sparse(A), permc_spec=permc_spec, **options)


@replaces("sparse.linalg")
def factorized(A: ArrayLike) -> Callable[[Any], Tensor]:
    return splu(A).solve


@replaces("sparse.linalg")
def spsolve(
    A: ArrayLike, b: Any, permc_spec: str | None = None, use_umfpack: bool = True
) -> Tensor:
    if is_any_sparse(b):
        raise Unsupported("a sparse b")
    b = array_of(b)
    b = b[:, 0] if b.ndim == 2 and b.shape[1] == 1 else b
    matrix = A if is_sparse(A) and not holds_traced_sparse(A) else _as_sparse(A)
    matrix = matrix.astype(np.result_type(matrix.dtype, b.dtype, np.float32))
    if is_sparse(matrix):
        return constant_solve(_factored(matrix, {"permc_spec": permc_spec}), b)
    return splu(matrix, permc_spec).solve(b)
