"""`scipy.linalg`: linear systems, and structured matrices such as `toeplitz`."""

from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Axes
from xpgrad.dropin.numpy import linalg
from xpgrad.dropin.numpy.linalg import adjoint, hermitian
from xpgrad.dropin.numpy.operands import array_of, from_host
from xpgrad.dropin.scipy.registry import (
    Unsupported,
    for_each_example,
    operands,
    original,
    replaces,
    with_rule,
)
from xpgrad.tensors.functions import linalg as matrices
from xpgrad.tensors.functions.creation import arange, eye, zeros
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.functions.manipulation import concat, stack
from xpgrad.tensors.functions.selection import take_along_axis, tril, triu
from xpgrad.tensors.tensor import Tensor

scipy_linalg = replaces("linalg")


def at_least(ndim: int, x: Tensor) -> Tensor:
    return x if x.ndim >= ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)


def _as_assumed(a: Tensor, structure: str | None, lower: bool) -> Tensor:
    """The matrix that SciPy uses for `assume_a=structure`, which ignores some elements of `a`."""
    match structure:
        case None | "gen" | "general" | "banded":
            return a
        case "pos" | "positive definite":
            matrices.cholesky(a.detach(), upper=not lower)  # raises unless positive definite
            return hermitian(a, lower, "solve")
        case "her" | "hermitian":
            return hermitian(a, lower, "solve")
        case "sym" | "symmetric":
            return tril(a) + tril(a, -1).mT if lower else triu(a) + triu(a, 1).mT
        case "diagonal":
            return tril(triu(a))
        case "tridiagonal":
            return tril(triu(a, -1), 1)
        case "upper triangular":
            return triu(a)
        case "lower triangular":
            return tril(a)
    raise ValueError(f"{structure!r} is not a recognized matrix structure.")


@scipy_linalg
def solve(
    a: ArrayLike, b: ArrayLike, lower: bool = False, overwrite_a: bool = False,
    overwrite_b: bool = False, check_finite: bool = True, assume_a: str | None = None,
    transposed: bool = False,
) -> Tensor:  # fmt: skip
    a, b = operands("solve", check_finite, a, b)
    a, b = _as_assumed(at_least(2, a), assume_a, lower), at_least(1, b)
    if a.shape == (1, 1) and b.shape[0] != 1:
        return b / a[0, 0]
    return matrices.solve(a.mT if transposed else a, b)


@scipy_linalg
def inv(
    a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True, *,
    assume_a: str | None = None, lower: bool = False,
) -> Tensor:  # fmt: skip
    return matrices.inv(_as_assumed(operands("inv", check_finite, a)[0], assume_a, lower))


@scipy_linalg
def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    (a,) = operands("det", check_finite, a)
    return matrices.det(a.astype(np.promote_types(a.dtype, np.float64)))


@scipy_linalg
def norm(
    a: ArrayLike, ord: Any = None, axis: Axes = None, keepdims: bool = False,
    check_finite: bool = True,
) -> Tensor:  # fmt: skip
    return linalg.norm(operands("norm", check_finite, a)[0], ord, axis, keepdims)


@scipy_linalg
def solve_triangular(
    a: ArrayLike, b: ArrayLike, trans: Any = 0, lower: bool = False, unit_diagonal: bool = False,
    overwrite_b: bool = False, check_finite: bool = True,
) -> Tensor:  # fmt: skip
    a, b = operands("solve_triangular", check_finite, a, b)
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f'trans must be 0, 1, 2, "N", "T" or "C", not {trans!r}.')
    if unit_diagonal:
        a = where(eye(a.shape[-1], dtype=bool), 1, a)
    if trans not in (0, "N"):
        a, lower = a.mT if trans in (1, "T") else adjoint(a), not lower
    return matrices.solve_triangular(a, b, upper=not lower)


def _on_columns(function: Any, b: Tensor) -> Tensor:
    """Call `function` with a vector `b` as a one-column matrix, which is unambiguous in a stack."""
    return +function(b[:, None])[..., 0] if b.ndim == 1 else function(b)


@scipy_linalg
def cho_solve(
    c_and_lower: Any, b: ArrayLike, overwrite_b: bool = False, check_finite: bool = True
) -> Tensor:
    factor, lower = c_and_lower
    factor, b = operands("cho_solve", check_finite, factor, b)
    low = factor if np.all(lower) else adjoint(factor)

    def both(sides: Tensor) -> Tensor:
        halfway = matrices.solve_triangular(low, sides, upper=False)
        return matrices.solve_triangular(adjoint(low), halfway, upper=True)

    return _on_columns(both, b)


def row_order(pivots: Any, size: int) -> np.ndarray:
    """Turn LAPACK's list of row swaps into a permutation."""
    order = np.tile(np.arange(size), (*pivots.shape[:-1], 1))
    for place in np.ndindex(pivots.shape):
        row, (i, j) = order[place[:-1]], (place[-1], int(pivots[place]))
        row[i], row[j] = row[j], row[i]
    return order


@scipy_linalg
def lu_solve(
    lu_and_piv: Any, b: ArrayLike, trans: int = 0, overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:  # fmt: skip
    lu, b = operands("lu_solve", check_finite, lu_and_piv[0], b)
    if lu.ndim != 2 or b.ndim > 2:
        raise Unsupported("a stack of systems")
    pivots = array_of(lu_and_piv[1])
    order = for_each_example(lambda pivots: row_order(pivots, len(lu)), pivots)
    if not trans:
        halfway = solve_triangular(lu, b[order], lower=True, unit_diagonal=True, check_finite=False)
        return solve_triangular(lu, halfway, check_finite=False)
    halfway = solve_triangular(lu, b, trans, check_finite=False)
    return solve_triangular(lu, halfway, trans, True, True, check_finite=False)[order.argsort()]


@scipy_linalg
def lstsq(
    a: ArrayLike, b: ArrayLike, cond: Any = None, overwrite_a: bool = False,
    overwrite_b: bool = False, check_finite: bool = True, lapack_driver: str | None = None,
) -> tuple[Any, ...]:  # fmt: skip
    a, b = operands("lstsq", check_finite, a, b)
    if a.ndim > 2 or b.ndim > 2 or (lapack_driver == "gelsy" and cond is not None):
        raise Unsupported('a stack of systems, or with cond= for lapack_driver="gelsy"')
    rcond = np.finfo(a.dtype).eps if cond is None else cond
    x, residuals, rank, s = matrices.least_squares(a, b, float(rcond))
    return (
        (x, zeros(0, x.dtype), rank, None) if lapack_driver == "gelsy" else (x, residuals, rank, s)
    )


@scipy_linalg
def pinv(
    a: ArrayLike, *, atol: ArrayLike = None, rtol: ArrayLike = None, return_rank: bool = False,
    check_finite: bool = True,
) -> Any:  # fmt: skip
    (a,) = operands("pinv", check_finite, a)
    if min(atol or 0, rtol or 0) < 0:
        raise ValueError("atol and rtol must not be negative.")
    if atol:
        largest = matrices.svdvals(a.detach())[..., 0]
        rtol = matrices.default_rtol(a) if rtol is None else rtol
        rtol = rtol + atol / where(largest == 0, 1, largest)
    inverse = matrices.pinv(a, rtol=rtol)
    return (inverse, matrices.matrix_rank(a, rtol=rtol)) if return_rank else inverse


@scipy_linalg
def pinvh(
    a: ArrayLike, atol: ArrayLike = None, rtol: ArrayLike = None, lower: bool = True,
    return_rank: bool = False, check_finite: bool = True,
) -> Any:  # fmt: skip
    a = hermitian(operands("pinvh", check_finite, a)[0], lower, "pinvh")
    return pinv(a, atol=atol, rtol=rtol, return_rank=return_rank, check_finite=False)


def _shifted_rows(bands: Tensor, shifts: Any) -> Tensor:
    """out[r, j] = bands[r, j + shifts[r]], or zero where that index is out of range."""
    size = bands.shape[1]
    places = arange(size) + from_host(np.asarray(shifts))[:, None]
    return where((places >= 0) & (places < size), take_along_axis(bands, places % size), 0)


def _banded(below: int, above: int, bands: Tensor, b: Tensor) -> Tensor:
    """Solve a x = b, where a[i, j] is stored at bands[above + i - j, j]."""
    offsets = np.arange(-above, below + 1)

    def rule(g: Tensor, x: Tensor, bands: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        gb = _banded(above, below, _shifted_rows(bands, -offsets)[::-1].conj(), g)
        padded = concat(
            [zeros((above, gb.shape[1]), gb.dtype), gb, zeros((below, gb.shape[1]), gb.dtype)]
        )
        rows = [(padded[r : r + len(x)] * x.conj()).sum(1) for r in range(len(offsets))]
        return -stack(rows), gb

    def on_host(bands: Any, b: ArrayLike) -> Any:
        return original("linalg", "solve_banded")((below, above), bands, b, check_finite=False)

    return with_rule(on_host, rule, bands, b)


@scipy_linalg
def solve_banded(
    l_and_u: Any, ab: ArrayLike, b: ArrayLike, overwrite_ab: bool = False,
    overwrite_b: bool = False, check_finite: bool = True,
) -> Tensor:  # fmt: skip
    ab, b = operands("solve_banded", check_finite, ab, b)
    if ab.ndim > 2 or b.ndim > 2:
        raise Unsupported("a stack of systems")
    below, above = map(int, l_and_u)
    return _on_columns(lambda sides: _banded(below, above, ab, sides), b)


@scipy_linalg
def solveh_banded(
    ab: ArrayLike, b: ArrayLike, overwrite_ab: bool = False, overwrite_b: bool = False,
    lower: bool = False, check_finite: bool = True,
) -> Tensor:  # fmt: skip
    ab, b = operands("solveh_banded", check_finite, ab, b)
    if ab.ndim > 2:
        raise Unsupported("a stack of systems")
    factor = original("linalg", "cholesky_banded")
    for_each_example(lambda ab: factor(ab, lower=lower, check_finite=False), ab)  # may raise
    width = len(ab) - 1
    mirrored = _shifted_rows(ab, -np.arange(width + 1) + (0 if lower else width))[::-1].conj()
    upper, low = (mirrored, ab) if lower else (ab, mirrored)
    bands = concat([upper[:-1], low[:1].real, low[1:]])
    return solve_banded((width, width), bands, b, check_finite=False)


def rearranged(function: Any, *arrays: Tensor) -> Tensor:
    """Differentiate a function that only copies elements: run it on their indices, then gather."""
    ends = np.cumsum([x.size for x in arrays], dtype=np.int64)
    numbers = [
        np.arange(end - x.size, end).reshape(x.shape) + 1
        for x, end in zip(arrays, ends, strict=True)
    ]
    elements = concat([zeros(1, arrays[0].dtype), *arrays], None)
    return elements[np.asarray(function(*numbers), np.int64)]


@scipy_linalg
def block_diag(*arrs: ArrayLike) -> Tensor:
    return rearranged(original("linalg", "block_diag"), *map(array_of, arrs))


@scipy_linalg
def circulant(c: ArrayLike) -> Tensor:
    return rearranged(original("linalg", "circulant"), array_of(c))


@scipy_linalg
def toeplitz(c: ArrayLike, r: ArrayLike = None) -> Tensor:
    c = array_of(c)
    return rearranged(original("linalg", "toeplitz"), c, c.conj() if r is None else array_of(r))


@scipy_linalg
def hankel(c: ArrayLike, r: ArrayLike = None) -> Tensor:
    return rearranged(original("linalg", "hankel"), *(array_of(x) for x in (c, r) if x is not None))


@scipy_linalg
def solve_toeplitz(c_or_cr: Any, b: ArrayLike, check_finite: bool = True) -> Tensor:
    a = toeplitz(*c_or_cr) if isinstance(c_or_cr, tuple) else toeplitz(c_or_cr)
    return matrices.solve(*operands("solve_toeplitz", check_finite, a, b))
