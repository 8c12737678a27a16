"""Linear algebra: the `linalg` extension of the Array API standard, and two more solvers."""

from numpy.linalg import LinAlgError

from xpgrad.tensors.functions.manipulation import matrix_transpose
from xpgrad.tensors.functions.linalg import (
    cholesky, det, eig, eigh, eigvals, eigvalsh, inv, lstsq, matrix_power, matrix_rank, pinv, qr,
    slogdet, solve, solve_triangular, svd, svdvals,
)  # fmt: skip
from xpgrad.tensors.functions.linalg_norms import (
    cross, diagonal, matrix_norm, outer, trace, vector_norm,
)  # fmt: skip
from xpgrad.tensors.functions.products import matmul, tensordot, vecdot

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eig", "eigh", "eigvals", "eigvalsh",
    "inv", "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose",
    "outer", "pinv", "qr", "slogdet", "solve", "solve_triangular", "svd", "svdvals", "tensordot",
    "trace", "vecdot", "vector_norm",
]  # fmt: skip
