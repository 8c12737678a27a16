"""The factorizations of `scipy.linalg`. Pivots, signs and orders are taken from SciPy's result."""

import inspect
import math
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.dropin.numpy.linalg import adjoint, has_real_spectrum, hermitian
from xpgrad.dropin.scipy.linalg_functions import refuse_branch_point, solve_sylvester
from xpgrad.dropin.scipy.linalg_solvers import at_least, row_order, scipy_linalg, solve_triangular
from xpgrad.dropin.scipy.registry import (
    Unsupported,
    for_each_example,
    operands,
    original,
    scipy_version,
    with_rule,
)
from xpgrad.ops.linalg import eigh_svd
from xpgrad.tensors.functions import linalg
from xpgrad.tensors.functions.creation import eye
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.functions.manipulation import concat
from xpgrad.tensors.functions.selection import take_along_axis, tril, triu
from xpgrad.tensors.tensor import Tensor, wrap


@scipy_linalg
def cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Tensor:
    return linalg.cholesky(at_least(2, operands("cholesky", check_finite, a)[0]), upper=not lower)


@scipy_linalg
def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tensor, bool]:
    a = at_least(2, operands("cho_factor", check_finite, a)[0])
    factor = linalg.cholesky(a, upper=not lower)
    if scipy_version() < (1, 18):  # older releases keep the input in the unused triangle
        factor = factor + (triu(a, 1) if lower else tril(a, -1))
    return factor, lower


def _unpivoted_lu(a: Tensor) -> Tensor:
    """L and U in one matrix. Recursing on halves puts most of the work in large products."""
    k = min(a.shape[-2:])
    if k <= 1:
        pivot = a[..., :1, :1]
        if a.shape[-2] <= 1 or not k:
            return a
        return concat([pivot, a[..., 1:, :] / where(pivot == 0, 1, pivot)], -2)
    half = k // 2
    left = _unpivoted_lu(a[..., :half])
    corner, below = left[..., :half, :], left[..., half:, :]
    beside = solve_triangular(corner, a[..., :half, half:], 0, True, True, check_finite=False)
    rest = _unpivoted_lu(a[..., half:, half:] - below @ beside)
    return concat([left, concat([beside, rest], -2)], -1)


def _lu_in_order(a: Tensor, order: Tensor) -> Tensor:
    return +_unpivoted_lu(take_along_axis(a, order[..., None], -2))


@scipy_linalg
def lu_factor(
    a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tensor, ...]:
    (a,) = operands("lu_factor", check_finite, a)
    pivots = for_each_example(lambda a: original("linalg", "lu_factor")(a, False, False)[1], a)
    return _lu_in_order(a, for_each_example(partial(row_order, size=a.shape[-2]), pivots)), pivots


@scipy_linalg
def lu(
    a: ArrayLike, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True,
    p_indices: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    a = linalg.check_matrix(operands("lu", check_finite, a)[0], "lu")
    routine = partial(original("linalg", "lu"), check_finite=False, p_indices=True)
    rows = for_each_example(lambda a: routine(a)[0], a)
    both, m, k = _lu_in_order(a, rows.argsort()), a.shape[-2], min(a.shape[-2:])
    low, upper = tril(both[..., :k], -1) + eye(m, k, dtype=both.dtype), triu(both[..., :k, :])
    if permute_l:
        return take_along_axis(low, rows[..., None], -2), upper
    return rows.astype(np.int32) if p_indices else eye(m, dtype=both.real.dtype)[rows], low, upper


@scipy_linalg
def qr(
    a: ArrayLike, overwrite_a: bool = False, lwork: int | None = None, mode: str = "full",
    pivoting: bool = False, check_finite: bool = True,
) -> tuple[Tensor, ...]:  # fmt: skip
    if mode == "raw":
        raise Unsupported('mode="raw"')
    if mode not in ("full", "qr", "r", "economic"):
        raise ValueError(f'The mode of qr must be "full", "r", "economic" or "raw", not {mode!r}.')
    (a,), order = operands("qr", check_finite, a), []
    if pivoting:
        order = [
            for_each_example(lambda a: original("linalg", "qr")(a, mode="r", pivoting=True)[1], a)
        ]
        a = take_along_axis(a, order[0][..., None, :])
    q, r = linalg.qr(a, mode="reduced" if mode == "economic" else "complete")
    return (r, *order) if mode == "r" else (q, r, *order)


@scipy_linalg
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, overwrite_a: bool = False,
    check_finite: bool = True, lapack_driver: str = "gesdd",
) -> Any:  # fmt: skip
    if not compute_uv:
        return svdvals(a, check_finite=check_finite)
    (a,) = operands("svd", check_finite, a)
    u, s, vh = linalg.svd(a, full_matrices=full_matrices)

    def scipys(part: int) -> Tensor:
        routine = original("linalg", "svd")
        return for_each_example(
            lambda a: routine(a, full_matrices, lapack_driver=lapack_driver)[part], a
        )

    if lapack_driver != "gesdd":  # our own svd uses gesdd, and another driver may flip signs
        u, vh = (
            _aligned_with(scipys(0), u),
            +adjoint(_aligned_with(adjoint(scipys(2)), adjoint(vh))),
        )
    return u, s, vh


@scipy_linalg
def svdvals(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    return linalg.svdvals(operands("svdvals", check_finite, a)[0])


@scipy_linalg
def polar(a: ArrayLike, side: str = "right") -> tuple[Tensor, Tensor]:
    if side not in ("right", "left"):
        raise ValueError(f'side must be "right" or "left", not {side!r}.')
    (a,) = operands("polar", True, a)
    unitary = _unitary_factor(a) if a.shape[-2] >= a.shape[-1] else _unitary_factor(a.mT).mT
    return unitary, adjoint(unitary) @ a if side == "right" else a @ adjoint(unitary)


def _unitary_factor(a: Tensor) -> Tensor:
    """u in a = u p, for a tall matrix. Unlike singular vectors, it is smooth at the identity."""

    def rule(g: Tensor, u: Tensor, a: Tensor) -> tuple[Tensor]:
        # du = u k + (1 - u u^H) da p^-1, where p k + k p = u^H da - da^H u.
        p, along = adjoint(u) @ a, adjoint(u) @ g
        refuse_branch_point("polar", p, or_cut=False)
        k = solve_sylvester(p, p, along - adjoint(along))
        return (u @ k + adjoint(linalg.solve(p, adjoint(g - u @ along))),)

    return with_rule(lambda a: original("linalg", "polar")(a)[0], rule, a)


def _aligned_with(wanted: Tensor, vectors: Tensor, metric: Tensor | None = None) -> Tensor:
    """Flip or rotate our orthonormal `vectors` to equal SciPy's `wanted`, keeping derivatives."""
    weighted = wanted if metric is None else metric.detach() @ wanted
    overlaps = adjoint(vectors.detach()) @ weighted
    overlaps = where(abs(overlaps) < math.sqrt(np.finfo(vectors.dtype).eps), 0, overlaps)
    if not overlaps.size:
        return vectors @ overlaps
    # If only the sign differs, index the vector: a product would read the other vectors' tangents.
    nearest = abs(overlaps).argmax(-2, keepdims=True)
    signed = take_along_axis(vectors, nearest) * take_along_axis(overlaps, nearest, -2)
    return where((overlaps != 0).sum(-2, keepdims=True) == 1, signed, vectors @ overlaps)


def _chosen(values: Tensor, by_index: Any, by_value: Any) -> Any:
    """An index that selects eigenvalues as `subset_by_index` or `subset_by_value` asks."""
    if by_index is not None and by_value is not None:
        raise ValueError("Choose the eigenvalues by index or by value, not both.")
    if by_index is not None:
        first, last = map(int, by_index)
        if not 0 <= first <= last < values.shape[-1]:
            raise ValueError(
                f"Indices {first} to {last} do not fit {values.shape[-1]} eigenvalues."
            )
        return ..., slice(first, last + 1)
    if by_value is not None and values.ndim > 1:
        raise Unsupported("a choice by value from a stack")
    return ... if by_value is None else (values > by_value[0]) & (values <= by_value[1])


def _eigenpairs(a: Tensor, finish: Any, *choices: Any) -> Any:
    """The selected eigenvalues and, unless `finish` is None, `finish(eigenvectors)`."""
    values, vectors = eigh_svd.eigh(a._share(), lower=True)
    wanted = +(values := wrap(values).real)[_chosen(values, *choices)]
    return wanted if finish is None else (wanted, finish(wrap(vectors)))


@scipy_linalg
def eigh(
    a: ArrayLike, b: ArrayLike = None, *, lower: bool = True, eigvals_only: bool = False,
    overwrite_a: bool = False, overwrite_b: bool = False, type: int = 1, check_finite: bool = True,
    subset_by_index: Any = None, subset_by_value: Any = None, driver: str | None = None,
) -> Any:  # fmt: skip
    if b is not None and type != 1:
        raise Unsupported(f"type={type}")
    given = operands("eigh", check_finite, *([a] if b is None else [a, b]))
    a, *metric = (hermitian(x, lower, "eigh") for x in given)
    if metric:  # with b = L L^H, L^H v is an eigenvector of inv(L) a inv(L)^H
        low = linalg.cholesky(metric[0])
        a = linalg.solve_triangular(low, a, upper=False)
        a = linalg.solve_triangular(low, adjoint(a), upper=False)

    def as_scipys(vectors: Tensor) -> Tensor:
        if metric:
            vectors = linalg.solve_triangular(adjoint(low), vectors, upper=True)
        options = {"subset_by_index": subset_by_index, "subset_by_value": subset_by_value}
        routine = partial(original("linalg", "eigh"), lower=lower, driver=driver, **options)
        return _aligned_with(for_each_example(lambda *x: routine(*x)[1], *given), vectors, *metric)

    return _eigenpairs(a, None if eigvals_only else as_scipys, subset_by_index, subset_by_value)


@scipy_linalg
def eigvalsh(a: ArrayLike, b: ArrayLike = None, **options: Any) -> Tensor:
    return eigh(a, b, eigvals_only=True, **options)


@scipy_linalg
def eigh_tridiagonal(
    d: ArrayLike, e: ArrayLike, eigvals_only: bool = False, select: Any = "a",
    select_range: Any = None, check_finite: bool = True, tol: float = 0.0,
    lapack_driver: str = "auto",
) -> Any:  # fmt: skip
    d, e = operands("eigh_tridiagonal", check_finite, d, e)
    if d.ndim > 1:
        raise Unsupported("a stack of matrices")
    if e.shape != (d.size - 1,):
        raise ValueError(f"d must have one element more than e, not {d.shape} and {e.shape}.")
    kind = {0: "a", 1: "v", 2: "i"}.get(select) or select.lower()[0]
    a = eye(d.size, dtype=d.dtype) * d + eye(d.size, k=-1, dtype=d.dtype) * concat([e, d[:1]])

    def as_scipys(vectors: Tensor) -> Tensor:
        options = (False, select, select_range, False, tol, lapack_driver)
        routine = original("linalg", "eigh_tridiagonal")
        return _aligned_with(for_each_example(lambda *x: routine(*x, *options)[1], d, e), vectors)

    choices = (select_range if kind == by else None for by in "iv")
    return _eigenpairs(hermitian(a, True, "eigh"), None if eigvals_only else as_scipys, *choices)


@scipy_linalg
def eigvalsh_tridiagonal(d: ArrayLike, e: ArrayLike, *args: Any, **options: Any) -> Tensor:
    return eigh_tridiagonal(d, e, True, *args, **options)


@scipy_linalg
def eig(
    a: ArrayLike, b: ArrayLike = None, left: bool = False, right: bool = True,
    overwrite_a: bool = False, overwrite_b: bool = False, check_finite: bool = True,
    homogeneous_eigvals: bool = False,
) -> Any:  # fmt: skip
    if left or homogeneous_eigvals:
        raise Unsupported("left=True or homogeneous_eigvals=True")
    given = operands("eig", check_finite, *([a] if b is None else [a, b]))
    a = given[0] if b is None else linalg.solve(given[1], given[0])
    values, vectors = linalg.eig(a)
    routine = original("linalg", "eig")
    scipys = for_each_example(lambda *x: routine(*x, right=right), *given)
    order = for_each_example(_matching, scipys[0] if right else scipys, values)
    values, vectors = take_along_axis(values, order), take_along_axis(vectors, order[..., None, :])
    if not right:
        return values
    if b is not None and not has_real_spectrum(a, values):
        raise Unsupported("complex eigenvectors of a generalized problem")
    vectors = vectors @ linalg.solve(vectors.detach(), scipys[1])
    return values, +vectors.real if has_real_spectrum(a, values) else vectors


def _matching(wanted: Any, found: Any) -> np.ndarray:
    """Match each `wanted` value to the nearest unmatched `found` value, and return the indices."""
    order = np.empty(wanted.shape, np.int64)
    for place in np.ndindex(wanted.shape):
        distances = abs(found[place[:-1]] - wanted[place])
        distances[order[place[:-1]][: place[-1]]] = np.inf
        order[place] = distances.argmin()
    return order


@scipy_linalg
def eigvals(a: ArrayLike, b: ArrayLike = None, *args: Any, **options: Any) -> Tensor:
    """The options are bound by SciPy's signature, since their order changed in 1.18."""
    given = inspect.signature(original("linalg", "eigvals")).bind(a, b, *args, **options)
    return eig(right=False, **given.arguments)
