"""`np.linalg` over tensors."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from xpgrad.core.boxes import ArrayLike, Axes
from xpgrad.core.dtypes import ignore_fp_errors
from xpgrad.core.sticky_errors import sticky
from xpgrad.dropin.numpy.operands import array_of, into_out
from xpgrad.dropin.numpy.registry import implements
from xpgrad.ops.checks import anywhere
from xpgrad.ops.linalg.base import hermitian_from
from xpgrad.tensors.functions import linalg, linalg_norms, manipulation, products
from xpgrad.tensors.functions.creation import eye
from xpgrad.tensors.functions.elementwise import isnan, where
from xpgrad.tensors.functions.linalg import check_matrix, in_common_dtype
from xpgrad.tensors.functions.selection import argsort, take_along_axis
from xpgrad.tensors.tensor import Tensor, wrap

# Older NumPy returns real eigenvalues if no imaginary part is left; newer NumPy never does.
NARROWS_EIGENVALUES = np.linalg.eigvals(np.eye(1)).dtype.kind == "f"


def _as_in_the_standard(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *arrays, **options: function(*map(array_of, arrays), **options)


for _function in (
    manipulation.matrix_transpose, linalg.svdvals, linalg_norms.cross, linalg_norms.diagonal,
    linalg_norms.matrix_norm, linalg_norms.outer, linalg_norms.trace, linalg_norms.vector_norm,
    products.matmul, products.tensordot, products.vecdot,
):  # fmt: skip
    implements(getattr(np.linalg, _function.__name__))(_as_in_the_standard(_function))


def hermitian(a: ArrayLike, lower: bool, call: str) -> Tensor:
    """The Hermitian matrix that is built from the lower, or upper, triangle of `a`."""
    x = check_matrix(in_common_dtype(call, array_of(a))[0], call, square=True)
    return wrap(hermitian_from(x._share(), lower))


def adjoint(x: Tensor) -> Tensor:
    return x.conj().mT if x.dtype.kind == "c" else x.mT


def any_true(mask: Tensor) -> bool:
    """`mask.any()` as a Python bool. Under vmap, it is true if it is for any example."""
    return anywhere(mask._share())


@implements(np.linalg.solve)
def solve(a: ArrayLike, b: ArrayLike) -> Tensor:
    return linalg.solve(array_of(a), array_of(b))


@implements(np.linalg.inv)
def inv(a: ArrayLike) -> Tensor:
    return linalg.inv(array_of(a))


@implements(np.linalg.det)
def det(a: ArrayLike) -> Tensor:
    return linalg.det(array_of(a))


@implements(np.linalg.slogdet)
def slogdet(a: ArrayLike) -> linalg.SlogdetResult:
    return linalg.slogdet(array_of(a))


@implements(np.linalg.matrix_power)
def matrix_power(a: ArrayLike, n: int) -> Tensor:
    x = array_of(a)
    power = linalg.matrix_power(x, n)
    return x if n == 1 else power


@implements(np.linalg.cholesky)
def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Tensor:
    return linalg.cholesky(array_of(a), upper=upper)


@implements(np.linalg.qr)
def qr(a: ArrayLike, mode: str = "reduced") -> Any:
    if mode in ("raw", "economic", "e"):
        message = f'np.linalg.qr cannot take a tensor with mode="{mode}": use "reduced" or "r".'
        raise sticky(TypeError(message))
    factors = linalg.qr(array_of(a), mode="reduced" if mode in ("r", "full", "f") else mode)
    return factors.R if mode == "r" else factors


@implements(np.linalg.eigh)
def eigh(a: ArrayLike, UPLO: str = "L") -> linalg.EighResult:
    return linalg.eigh_of_triangle(array_of(a), _is_lower(UPLO))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Tensor:
    x = array_of(a)
    return linalg.eigvalsh(x if _is_lower(UPLO) else check_matrix(x, "eigvalsh").mT)


def _is_lower(uplo: str) -> bool:
    if uplo.upper() not in ("L", "U"):
        raise ValueError(f'UPLO must be "L" or "U", not {uplo!r}.')
    return uplo.upper() == "L"


def has_real_spectrum(a: Tensor, values: Tensor) -> bool:
    return a.dtype.kind != "c" and not any_true(values.imag != 0)


@implements(np.linalg.eig)
def eig(a: ArrayLike) -> linalg.EigResult:
    values, vectors = linalg.eig(a := array_of(a))
    if NARROWS_EIGENVALUES and has_real_spectrum(a, values):
        values, vectors = +values.real, +vectors.real
    return linalg.EigResult(values, vectors)


@implements(np.linalg.eigvals)
def eigvals(a: ArrayLike) -> Tensor:
    values = linalg.eigvals(a := array_of(a))
    return +values.real if NARROWS_EIGENVALUES and has_real_spectrum(a, values) else values


@implements(np.linalg.svd)
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    a = array_of(a)
    if not hermitian:
        return linalg.svd(a, full_matrices=full_matrices) if compute_uv else linalg.svdvals(a)
    values, vectors = linalg.eigh(a)
    order = argsort(abs(values))[..., ::-1]
    values, u = take_along_axis(values, order), take_along_axis(vectors, order[..., None, :])
    if not compute_uv:
        return abs(values)
    vh = adjoint(where(values[..., None, :] < 0, -u, u))
    return linalg.SVDResult(u, where(values < 0, -values, values), +vh)


def _as_read(a: ArrayLike, is_hermitian: bool, call: str) -> Tensor:
    return hermitian(a, True, call) if is_hermitian else array_of(a)


@implements(np.linalg.pinv)
def pinv(
    a: ArrayLike, rcond: ArrayLike = None, hermitian: bool = False, *, rtol: ArrayLike = ...
) -> Tensor:
    if rtol is ...:
        rtol = 1e-15 if rcond is None else rcond
    elif rcond is not None:
        raise ValueError("Give pinv rtol or rcond, not both.")
    return linalg.pinv(_as_read(a, hermitian, "pinv"), rtol=rtol)


@implements(np.linalg.matrix_rank)
def matrix_rank(
    A: ArrayLike, tol: Any = None, hermitian: bool = False, *, rtol: ArrayLike = None
) -> Tensor:
    if tol is not None and rtol is not None:
        raise ValueError("Give matrix_rank tol or rtol, not both.")
    x = array_of(A).detach()
    if x.ndim < 2:
        return (x != 0).any().astype(np.int64)
    x = _as_read(x, hermitian, "matrix_rank")
    if tol is None:
        return linalg.matrix_rank(x, rtol=rtol)
    return (linalg.svdvals(x) > array_of(tol)[..., None]).sum(-1)


@implements(np.linalg.lstsq)
def lstsq(a: ArrayLike, b: ArrayLike, rcond: ArrayLike = None) -> tuple[Tensor, ...]:
    return linalg.lstsq(array_of(a), array_of(b), rcond)


@implements(np.linalg.norm)
def norm(x: ArrayLike, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Tensor:
    x = array_of(x)
    if ord is None and axis is None:
        return linalg_norms.vector_norm(x, keepdims=keepdims)
    axes = tuple(range(x.ndim)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if len(axes) == 1:
        return linalg_norms.vector_norm(
            x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord
        )
    if len(axes) != 2:
        raise ValueError(f"A norm takes one axis or two, not {axes} of shape {x.shape}.")
    out = linalg_norms.matrix_norm(
        manipulation.moveaxis(x, axes, (-2, -1)), ord="fro" if ord == "f" else ord
    )
    return +manipulation.expand_dims(out, axes) if keepdims else out


@implements(np.linalg.cond)
def cond(x: ArrayLike, p: ArrayLike = None) -> Tensor:
    x = check_matrix(in_common_dtype("cond", array_of(x))[0], "cond", square=p not in (None, 2, -2))
    if 0 in x.shape[-2:]:
        raise LinAlgError(f"An empty matrix of shape {x.shape} has no condition number.")
    if p in (None, 2, -2):
        s = linalg.svdvals(x)
        with ignore_fp_errors():
            ratio = s[..., -1] / s[..., 0] if p == -2 else s[..., 0] / s[..., -1]
        return where(isnan(ratio), math.inf, ratio)
    singular = linalg.slogdet(x.detach()).sign == 0
    inverse = linalg.inv(where(singular[..., None, None], eye(x.shape[-1], dtype=x.dtype), x))
    return where(singular, math.inf, norm(x, p, (-2, -1)) * norm(inverse, p, (-2, -1)))


@implements(np.linalg.tensorsolve)
def tensorsolve(a: ArrayLike, b: ArrayLike, axes: Any = None) -> Tensor:
    a, b = array_of(a), array_of(b)
    if axes is not None:
        a = manipulation.moveaxis(a, axes, range(-len(axes), 0))
    shape = a.shape[b.ndim :] if a.ndim > b.ndim else a.shape
    size = math.prod(shape)
    if a.size != size**2:
        raise LinAlgError(f"Shapes {a.shape} and {b.shape} do not make a square system.")
    return +linalg.solve(a.reshape(size, size), b.reshape(-1)).reshape(shape)


@implements(np.linalg.tensorinv)
def tensorinv(a: ArrayLike, ind: int = 2) -> Tensor:
    a = array_of(a)
    if ind < 1:
        raise ValueError(f"ind must be positive, not {ind}.")
    inverse = linalg.inv(a.reshape(math.prod(a.shape[ind:]), -1))
    return +inverse.reshape(a.shape[ind:] + a.shape[:ind])


@implements(np.linalg.multi_dot)
def multi_dot(arrays: ArrayLike, *, out: Any = None) -> Any:
    factors = [array_of(x) for x in arrays]
    if len(factors) < 2:
        raise ValueError("multi_dot needs at least two arrays.")
    if len(factors) == 2:
        return np.dot(*factors, out=out)  # type: ignore[call-overload]
    first, *middle, last = factors
    if any(x.ndim != 2 for x in middle) or not {first.ndim, last.ndim} <= {1, 2}:
        shapes = [x.shape for x in factors]
        raise LinAlgError(f"multi_dot needs matrices, or a vector at either end, not {shapes}.")
    chain = [first[None] if first.ndim == 1 else first, *middle]
    chain.append(last[:, None] if last.ndim == 1 else last)
    return into_out(_cheapest_product(chain).reshape(first.shape[:-1] + last.shape[1:]), out)


def _cheapest_product(chain: list[Tensor]) -> Tensor:
    """Multiply a chain of matrices in the cheapest order, found by dynamic programming."""
    sizes = [x.shape[0] for x in chain] + [chain[-1].shape[1]]
    best = {(i, i + 1): (0, i) for i in range(len(chain))}
    for length in range(2, len(chain) + 1):
        for i, j in enumerate(range(length, len(chain) + 1)):
            best[i, j] = min(
                (best[i, k][0] + best[k, j][0] + sizes[i] * sizes[k] * sizes[j], k)
                for k in range(i + 1, j)
            )

    def product(i: int, j: int) -> Tensor:
        return chain[i] if j == i + 1 else product(i, best[i, j][1]) @ product(best[i, j][1], j)

    return product(0, len(chain))
