"""`eigsh` and `svds`.

The span of the eigenvectors is a root of A X - M X S = 0, where S is a small matrix. The dense
`eigh` then differentiates the pairs within that span, and deals with repeated eigenvalues there.
"""

from typing import Any

import numpy as np

from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import reraise_sticky
from xpgrad.dropin.scipy.registry import original
from xpgrad.dropin.scipy.solvers.calls import (
    SolverCall,
    is_operator,
    numbers_of,
    rule,
    tensor_of,
    undefined,
)
from xpgrad.dropin.scipy.solvers.linear_maps import as_operator, iterative_inverse, snapshot, times
from xpgrad.dropin.scipy.sparse import constant_solve
from xpgrad.tensors.functions import linalg
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.tensor import Tensor
from xpgrad.transforms.custom_root import VectorMap, newton_steps, perturbation


def _deflated_inverse(a: Any, m: Any, value: float, border: np.ndarray, size: float) -> Any:
    """The inverse of A - value M + size (M V)(M V)ᴴ. The last term makes the matrix regular."""
    if is_operator(a) or is_operator(m):
        low_rank = as_operator(size * border) @ as_operator(border.conj().T)
        matrix = as_operator(a) - value * as_operator(m) + low_rank
        return iterative_inverse(matrix, matrix, "gmres" if matrix.dtype.kind == "c" else "minres")
    sparse, k = original("sparse", "csr_array"), border.shape[1]
    blocks = [[sparse(a) - value * sparse(m), border], [border.conj().T, -np.eye(k) / size]]
    factors = original("sparse.linalg", "splu")(original("sparse", "bmat")(blocks, "csc"))
    return lambda b: constant_solve(factors, np.concatenate([b, np.zeros(k)]))[:-k]


def _inverses(a: Any, m: Any, values: np.ndarray, vectors: np.ndarray) -> list[VectorMap | None]:
    """One for each eigenvalue. It is None where an equal eigenvalue was not among those found."""
    probe, found = np.random.default_rng(0).normal(size=len(vectors)), list[VectorMap | None]()
    stretch = np.linalg.norm(a @ probe) or 1.0
    size = 3 * max(abs(values).max(), stretch / np.linalg.norm(m @ probe))
    for value in values:
        try:
            with reraise_sticky():
                inverse = _deflated_inverse(a, m, value, m @ vectors, size)
                growth = np.linalg.norm(numbers_of(inverse(tensor_of(probe)))) * stretch
            found.append(inverse if growth < 1e12 * (probe @ probe) else None)
        except (GradientError, RuntimeError):
            found.append(None)
    return found


def _eigenpairs(
    a: VectorMap, m: VectorMap, plain: tuple[Any, Any], values: np.ndarray, vectors: np.ndarray
) -> tuple[Tensor, Tensor]:
    """The eigenpairs of A v = w M v that SciPy has found, with their derivatives."""
    inverses, left = _inverses(*plain, values, vectors), vectors.conj().T

    def residual(x: Tensor) -> Tensor:
        ax, mx = a(x), m(x)
        return ax - mx @ linalg.solve(left @ mx, left @ ax)

    def inverse(r: Tensor) -> Tensor:
        return stack([f(x) if f else 0 * x for f, x in zip(inverses, r.T, strict=True)], axis=1)

    span = newton_steps(residual, tensor_of(vectors), inverse, on_the_tape=3)
    span = span @ linalg.inv(linalg.cholesky(span.conj().T @ m(span))).conj().T
    small = span.conj().T @ a(span)
    w, rotation = linalg.eigh((small + small.conj().T) / 2)
    w = values + perturbation(w)[np.argsort(np.argsort(values))]
    v = vectors + perturbation(span @ rotation @ numbers_of(rotation).conj().T)
    reason = "An eigenvalue or singular value is repeated, and k leaves out a copy. Increase k."
    for i in (i for i, f in enumerate(inverses) if f is None):
        w[i], v[:, i] = undefined(w[i], w, reason), undefined(v[:, i], w, reason)
    return w, v


def _identity(n: int) -> Any:
    return original("sparse", "eye_array")(n)


@rule("sparse.linalg")
def eigsh(call: SolverCall) -> Any:
    values, vectors = call.solve(return_eigenvectors=True)
    a, m = call["A"], call.get("M", _identity(len(vectors)))
    call.plain([times(matrix, tensor_of(vectors[:, 0])) for matrix in (a, m)])
    if not call["return_eigenvectors"]:  # SciPy then gives the values in another order
        order = np.argsort(np.argsort(plain := call.solve()))
        values, vectors = plain, vectors[:, np.argsort(values)[order]]
    if call.source is not None:
        if call["mode"] == "buckling":
            raise call.no_derivative_error("its mode is 'buckling'")
        plain = snapshot(call, a), snapshot(call, m)
        products = (lambda x: times(a, x)), (lambda x: times(m, x))
        values, vectors = _eigenpairs(*products, plain, values, vectors)
    return (values, vectors) if call["return_eigenvectors"] else values


@rule("sparse.linalg")
def svds(call: SolverCall) -> Any:
    """The right singular vectors are eigenvectors of AᴴA."""
    a, wanted = call["A"], call["return_singular_vectors"]
    u, s, vh = call.solve(return_singular_vectors=True)
    if call.source is not None:
        plain = as_operator(snapshot(call, a))
        w, v = _eigenpairs(
            lambda x: times(a, times(a, x), adjoint=True),
            lambda x: x,
            (plain.H @ plain, _identity(plain.shape[1])),
            s**2,
            vh.conj().T,
        )
        s, vh = s + perturbation(w**0.5), v.conj().T
        u = u + perturbation(times(a, v) / s)
    rows, columns = np.shape(a)
    u = None if wanted == "vh" and rows > columns else u
    vh = None if wanted == "u" and rows <= columns else vh
    return (u, s, vh) if wanted else s
