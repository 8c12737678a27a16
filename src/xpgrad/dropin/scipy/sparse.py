"""Products and solves with a constant `scipy.sparse` matrix, which is never made dense."""

import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Value
from xpgrad.core.devices import host
from xpgrad.core.errors import DeviceError, ShapeError
from xpgrad.dropin.numpy.operands import array_of
from xpgrad.dropin.scipy.registry import original, replaces
from xpgrad.ops.indexing import moveaxis
from xpgrad.ops.linear import LinearOp
from xpgrad.tensors.from_python import snapshot
from xpgrad.tensors.tensor import Tensor, wrap

Map = Callable[[np.ndarray], np.ndarray]


class RowMap(LinearOp):
    """An op that applies a linear `function` to the first axis. Its backward is `transposed`."""

    def __init__(self, name: str, function: Map, transposed: Map) -> None:
        self.name, self.function, self.transposed = name, function, transposed

    def portable(self, xp: Any, /, x: Any) -> Any:
        out = self.function(x.reshape(len(x), math.prod(x.shape[1:])))
        return out.reshape(len(out), *x.shape[1:])

    def vjp(self, g: Value, saved: Any, parents: Any, /) -> list[Value]:
        return [RowMap(self.name, self.transposed, self.function)(g)]

    def batch(self, values: list[Value], batched: Any, /) -> Value:
        return moveaxis(self(moveaxis(values[0], 0, 1)), 1, 0)

    def of(self, x: Tensor, rows: int) -> Tensor:
        if x.device != host():
            raise DeviceError(f"{self.name} runs on the CPU, but the tensor is on {x.device}.")
        if x.ndim not in (1, 2) or len(x) != rows:
            raise ShapeError(f"{self.name} needs a length of {rows} to sum over, not in {x.shape}.")
        return wrap(self(x._share()))


def is_sparse(x: Any) -> bool:
    return "scipy.sparse" in sys.modules and original("sparse", "issparse")(x)


def _times(matrix: Any, x: Tensor) -> Tensor:
    rows = (matrix if matrix.ndim == 2 else matrix.reshape(1, -1)).tocsr()
    parts = tuple(map(snapshot, (rows.data, rows.indices, rows.indptr)))  # the user may write to it
    kept = original("sparse", "csr_array")(parts, shape=rows.shape)
    out = RowMap("A sparse product", kept.dot, lambda g: kept.T @ g).of(x, rows.shape[1])
    return out if matrix.ndim == 2 else +out[0]


def sparse_product(left: Any, right: Any) -> Tensor:
    """`left @ right`, where one operand is a sparse matrix and the other is dense."""
    if is_sparse(left):
        return _times(left, array_of(right))
    return +_times(right.T, array_of(left).T).T


def solve_with(factors: Any, b: np.ndarray, trans: str) -> np.ndarray:
    """Solve in the dtype of the factors, since SuperLU accepts no other."""
    dtype = factors.solve(np.zeros((len(b), 0), np.float32)).dtype
    if b.dtype.kind == "c" and dtype.kind != "c":
        return solve_with(factors, b.real, trans) + 1j * solve_with(factors, b.imag, trans)
    return factors.solve(b.astype(dtype), trans)


@replaces("SuperLU", "solve")
def constant_solve(factors: Any, rhs: ArrayLike, trans: str = "N") -> Tensor:
    """`splu(a).solve` for a constant `a`. The derivatives reuse the same factors."""
    if trans == "H":
        return constant_solve(factors, array_of(rhs).conj(), "T").conj()
    there, back = (partial(solve_with, factors, trans=t) for t in (trans, "NT"[trans == "N"]))
    return RowMap("A sparse solve", there, back).of(array_of(rhs), factors.shape[0])
