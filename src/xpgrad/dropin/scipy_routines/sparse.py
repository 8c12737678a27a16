"""Products and solves with a constant `scipy.sparse` matrix, which is never made dense."""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from xpgrad.core.boxes import Value
from xpgrad.core.devices import host
from xpgrad.core.errors import DeviceError, ShapeError
from xpgrad.dropin.operands import array_of
from xpgrad.dropin.scipy_routines.table import Unsupported, original, replaces
from xpgrad.ops.indexing import moveaxis
from xpgrad.ops.linear import Linear
from xpgrad.tensors import matrices
from xpgrad.tensors.inputs import snapshot
from xpgrad.tensors.tensor import Tensor, wrap

Map = Callable[[np.ndarray], np.ndarray]


class _OnRows(Linear):
    """A linear map of the first axis that SciPy computes, with its transpose. Not registered."""

    def __init__(self, name: str, function: Map, transposed: Map) -> None:
        self.name, self.function, self.transposed = name, function, transposed

    def portable(self, xp: Any, /, x: Any) -> Any:
        out = self.function(x.reshape(len(x), math.prod(x.shape[1:])))
        return out.reshape(len(out), *x.shape[1:])

    def vjp(self, g: Value, saved: Any, parents: Any, /) -> list[Value]:
        return [_OnRows(self.name, self.transposed, self.function)(g)]

    def batch(self, values: list[Value], batched: Any, /) -> Value:
        return moveaxis(self(moveaxis(values[0], 0, 1)), 1, 0)

    def of(self, x: Tensor, rows: int) -> Tensor:
        if x.device != host():
            raise DeviceError(f"{self.name} runs on the CPU, but the tensor is on {x.device}.")
        if x.ndim not in (1, 2) or len(x) != rows:
            raise ShapeError(f"{self.name} needs a length of {rows} to sum over, not in {x.shape}.")
        return wrap(self(x._read()))


def is_sparse(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and original("sparse", "issparse")(x)


def _times(matrix: Any, x: Tensor) -> Tensor:
    rows = (matrix if matrix.ndim == 2 else matrix.reshape(1, -1)).tocsr()
    parts = tuple(map(snapshot, (rows.data, rows.indices, rows.indptr)))  # the matrix may change
    kept = original("sparse", "csr_array")(parts, shape=rows.shape)
    out = _OnRows("A sparse product", kept.dot, lambda g: kept.T @ g).of(x, rows.shape[1])
    return out if matrix.ndim == 2 else +out[0]


def sparse_product(left: Any, right: Any) -> Tensor:
    """`left @ right`, of which one is a sparse matrix, and the other a vector or a matrix."""
    if is_sparse(left):
        return _times(left, array_of(right))
    return +_times(right.T, array_of(left).T).T


def factorized_map(matrix: Any, options: dict[str, Any]) -> Callable[[Tensor], Tensor]:
    """b -> inv(matrix) @ b. One factorization serves every solve and every derivative."""
    try:
        factors = original("sparse.linalg", "splu")(matrix.tocsc(), **options)
    except RuntimeError as error:
        raise np.linalg.LinAlgError(f"The sparse matrix is singular: {error}.") from None

    def solver(trans: str) -> Map:
        def solve(b: np.ndarray) -> np.ndarray:
            if b.dtype.kind == "c" and matrix.dtype.kind != "c":
                return solve(b.real) + 1j * solve(b.imag)
            return factors.solve(b.astype(matrix.dtype), trans)

        return solve

    return lambda b: _OnRows("A sparse solve", solver("N"), solver("T")).of(b, matrix.shape[0])


@replaces("sparse.linalg")
def spsolve(A: Any, b: Any, permc_spec: Any = None, use_umfpack: bool = True) -> Tensor:
    if is_sparse(b):
        raise Unsupported("a sparse b")
    b = array_of(b)
    b = b[:, 0] if b.ndim == 2 and b.shape[1] == 1 else b
    if not is_sparse(A):
        return matrices.solve(array_of(A), b)
    matrix = A.astype(np.result_type(A.dtype, b.dtype, np.float32))
    return factorized_map(matrix, {"permc_spec": permc_spec})(b)
