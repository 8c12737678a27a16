"""Matrices as SciPy's solvers take them: dense, sparse or a LinearOperator, traced or constant."""

from typing import Any

import numpy as np

from xpgrad.core.errors import GradientError
from xpgrad.dropin.scipy.registry import Function, original
from xpgrad.dropin.scipy.solvers.calls import SolverCall, is_operator, numbers_of, tensor_of
from xpgrad.dropin.scipy.sparse import RowMap, sparse_product
from xpgrad.dropin.scipy.traced_sparse import as_traced, holds_traced_sparse, is_any_sparse
from xpgrad.tensors import registry
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor
from xpgrad.transforms.custom_root import VectorMap, no_derivative
from xpgrad.transforms.grad import vjp

RESIDUAL = 1e-6  # a solve for a derivative has failed if its relative residual is larger


def times(matrix: Any, x: Tensor, adjoint: bool = False) -> Tensor:
    """`matrix @ x`, or the product with its conjugate transpose."""
    if is_operator(matrix):
        product = registry.lifted(matrix.rmatvec if adjoint else matrix.matvec)
        if x.ndim == 1:
            return tensor_of(product(x.copy()))
        return stack([tensor_of(product(column.copy())) for column in x.T], axis=1)
    if not is_any_sparse(matrix):
        matrix = tensor_of(np.asarray(matrix) if isinstance(matrix, np.matrix) else matrix)
    elif holds_traced_sparse(matrix):
        matrix = as_traced(matrix)
    else:
        return sparse_product(matrix.conj().T if adjoint else matrix, x)
    return (matrix.conj().T if adjoint else matrix) @ x


def snapshot(call: SolverCall, matrix: Any) -> Any:
    """The matrix on plain numbers, for the backward pass, by when the user's may have changed."""
    if not is_operator(matrix):
        plain = call.plain(matrix)
        return plain.tocsr(copy=True) if is_any_sparse(plain) else np.array(plain)
    dtype = np.result_type(matrix.dtype, 1.0)
    probe = np.random.default_rng(0).uniform(1, 2, matrix.shape[1]).astype(dtype)
    try:  # Record the ops of one product. Their transpose is the adjoint's product.
        with no_grad():
            image, adjoint = vjp(lambda x: times(matrix, x), tensor_of(probe))
            forward = vjp(lambda y: adjoint(y)[0], image)[1]
    except GradientError:  # compiled code, which must be called again
        return _checked(call.plain(matrix), probe)
    return operator(matrix.shape, image.dtype, *map(_on_numbers, (forward, adjoint)))


def _on_numbers(pull_back: Function) -> Function:
    def product(x: np.ndarray) -> np.ndarray:
        with no_grad():
            return numbers_of(pull_back(x.ravel())[0])

    return product


def _checked(plain: Any, probe: np.ndarray) -> Any:
    image = plain @ probe

    def adjoint(x: np.ndarray) -> np.ndarray:
        try:
            return plain.rmatvec(x)
        except NotImplementedError:
            raise no_derivative("its LinearOperator is compiled code and has no rmatvec") from None

    def unchanged(product: Function, x: np.ndarray) -> np.ndarray:
        if not np.allclose(plain @ probe, image, 1e-9, 0):
            raise no_derivative("its LinearOperator is compiled code, and has changed since")
        return product(x)

    there, back = (lambda x, f=f: unchanged(f, x) for f in (plain.matvec, adjoint))
    return operator(plain.shape, plain.dtype, there, back)


def operator(shape: Any, dtype: Any, matvec: Function, rmatvec: Function | None = None) -> Any:
    return original("sparse.linalg", "LinearOperator")(shape, matvec, rmatvec, dtype=dtype)


def as_operator(plain: Any) -> Any:
    return original("sparse.linalg", "aslinearoperator")(plain)


def iterative_inverse(matrix: Any, adjoint: Any, name: str = "gmres", **options: Any) -> VectorMap:
    """The map b -> matrix⁻¹ b as an op. Its transpose solves with the adjoint."""

    def solve(matrix: Any, b: np.ndarray, **options: Any) -> np.ndarray:
        if b.dtype.kind == "c" and matrix.dtype.kind != "c":
            return solve(matrix, b.real, **options) + 1j * solve(matrix, b.imag, **options)
        if not (size := np.linalg.norm(b)) or not np.isfinite(size):
            return b
        unit = b.astype(np.result_type(matrix.dtype, np.float64)) / size
        allowed = max(RESIDUAL, 1000 * np.finfo(np.result_type(matrix.dtype, np.float32)).eps)
        for solver, extra in ((name, options), ("gmres", {"restart": 200, "maxiter": 20})):
            with np.errstate(all="ignore"):
                x = original("sparse.linalg", solver)(matrix, unit, rtol=allowed / 1e4, **extra)[0]
            if np.linalg.norm(matrix @ x - unit) <= allowed:
                return (x * size).astype(np.result_type(b, matrix.dtype))
        raise no_derivative("the matrix is singular, or its solver did not converge")

    def there(columns: np.ndarray) -> np.ndarray:
        return np.stack([solve(matrix, b, **options) for b in columns.T], 1)

    def back(columns: np.ndarray) -> np.ndarray:
        kept = options if adjoint is matrix else {}  # a preconditioner may have no adjoint
        return np.stack([solve(adjoint, b.conj(), **kept).conj() for b in columns.T], 1)

    return lambda b: RowMap("An iterative solve", there, back).of(b, matrix.shape[0])
