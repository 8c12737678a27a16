"""The solvers and factorizations of the standard's `linalg` extension."""

import operator
from typing import NamedTuple

import numpy as np

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike, Value, is_number
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.ops.checks import anywhere
from xpgrad.ops.indexing import reshape
from xpgrad.ops.linalg import determinants, eigh_svd, solving, triangular
from xpgrad.ops.linalg import eig as eigen
from xpgrad.ops.linalg.base import adjoint, as_column, epsilon, hermitian_from, peak
from xpgrad.ops.pointwise import stop_gradient
from xpgrad.tensors.functions.creation import eye, zeros
from xpgrad.tensors.functions.manipulation import as_tensors, broadcast_to
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap

ROUNDING = 10  # in `pinv`, a cutoff up to this multiple of the default drops only rounding error


class MatrixShapeError(ShapeError, np.linalg.LinAlgError):
    """Not a matrix, or not a square one. NumPy code expects a LinAlgError for that."""


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def check_matrix(x: Tensor, call: str, square: bool = False) -> Tensor:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        kind = "a square matrix" if square else "a matrix"
        raise MatrixShapeError(f"{call} needs {kind}, or a stack of them, not shape {x.shape}.")
    return x


def in_common_dtype(call: str, *arrays: ArrayLike) -> list[Tensor]:
    """Tensors of one dtype that LAPACK has. Integers count as float64."""
    tensors = as_tensors(arrays)
    for x in tensors:
        if dtypes.is_half(x.dtype):
            raise TypeError(f"{call} does not work in {x.dtype}: use x.astype(xg.float32).")
    dtype = np.result_type(*(x.dtype if dtypes.is_inexact(x.dtype) else float for x in tensors))
    return [x.astype(dtype, copy=False) for x in tensors]


def _matrix(x: ArrayLike, call: str, square: bool = False) -> Value:
    return check_matrix(in_common_dtype(call, x)[0], call, square)._share()


def _check_sides(call: str, a: Tensor, b: Tensor) -> None:
    try:
        broadcast_shapes(a.shape[:-2], b.shape[:-2])
        fits = b.ndim > 0 and b.shape[-2 if b.ndim > 1 else 0] == a.shape[-2]
    except ShapeError:
        fits = False
    if not fits:
        advice = " For a stack of vectors, pass b[..., None]." if b.shape == a.shape[:-1] else ""
        raise MatrixShapeError(
            f"{call} got a of shape {a.shape} and b of shape {b.shape}: b must be a vector or a "
            f"matrix with {a.shape[-2]} rows, in a stack that broadcasts with that of a.{advice}"
        )


def _solve(call: str, x1: ArrayLike, x2: ArrayLike, lower: bool | None) -> Tensor:
    a, b = in_common_dtype(call, x1, x2)
    _check_sides(call, check_matrix(a, call, square=True), b)
    if b.ndim > 1:
        return wrap(solving.solve(a._share(), b._share(), lower))
    x = solving.solve(a._share(), as_column(b._share()), lower)
    return wrap(reshape(x, x.shape[:-1]))


def solve(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """The x for which x1 @ x = x2. Only an `x2` of one dimension counts as a vector.

    >>> solve([[2.0, 0.0], [1.0, 1.0]], [2.0, 3.0])
    Tensor([1., 2.])
    """
    return _solve("solve", x1, x2, None)


def solve_triangular(x1: ArrayLike, x2: ArrayLike, /, *, upper: bool) -> Tensor:
    """`solve` for the upper or the lower triangle of `x1`. The rest of it is not read."""
    return _solve("solve_triangular", x1, x2, not upper)


def inv(x: ArrayLike, /) -> Tensor:
    """The inverse."""
    return wrap(solving.inv(_matrix(x, "inv", square=True)))


def det(x: ArrayLike, /) -> Tensor:
    """The determinant. Its derivatives are right for a singular matrix too."""
    return wrap(determinants.det(_matrix(x, "det", square=True)))


def slogdet(x: ArrayLike, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude."""
    sign, size = determinants.slogdet(_matrix(x, "slogdet", square=True))
    return SlogdetResult(wrap(sign), wrap(size))


def cholesky(x: ArrayLike, /, *, upper: bool = False) -> Tensor:
    """The lower triangular L with L @ L^H = x, or L^H. It reads only that triangle of `x`."""
    low = triangular.cholesky(hermitian_from(_matrix(x, "cholesky", square=True), not upper))
    return wrap(adjoint(low) if upper else low)


def qr(x: ArrayLike, /, *, mode: str = "reduced") -> QRResult:
    """Q with orthonormal columns, square if `mode` is "complete", and upper triangular R."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f'The mode of qr must be "reduced" or "complete", not {mode!r}.')
    return QRResult(*map(wrap, triangular.qr(_matrix(x, "qr"), mode=mode)))


def eigh(x: ArrayLike, /) -> EighResult:
    """The ascending eigenvalues and the eigenvectors. Reads only the lower triangle of `x`."""
    return eigh_of_triangle(x, lower=True)


def eigh_of_triangle(x: ArrayLike, lower: bool) -> EighResult:
    a = hermitian_from(_matrix(x, "eigh", square=True), lower)
    values, vectors = eigh_svd.eigh(a, lower=lower)
    return EighResult(wrap(values), wrap(vectors))


def eigvalsh(x: ArrayLike, /) -> Tensor:
    """The eigenvalues that `eigh` gives."""
    return wrap(eigh_svd.eigvalsh(hermitian_from(_matrix(x, "eigvalsh", square=True), True)))


def eig(x: ArrayLike, /) -> EigResult:
    """The eigenvalues and the right eigenvectors of any square matrix, as complex numbers."""
    return EigResult(*map(wrap, eigen.eig(_matrix(x, "eig", square=True))))


def eigvals(x: ArrayLike, /) -> Tensor:
    """The eigenvalues of any square matrix, as complex numbers."""
    return wrap(eigen.eigvals(_matrix(x, "eigvals", square=True)))


def svd(x: ArrayLike, /, *, full_matrices: bool = True) -> SVDResult:
    """x = U diag(S) Vh, with descending S. U and Vh are square if `full_matrices` is set."""
    u, s, vh = eigh_svd.svd(_matrix(x, "svd"), full_matrices=bool(full_matrices))
    return SVDResult(wrap(u), wrap(s), wrap(vh))


def svdvals(x: ArrayLike, /) -> Tensor:
    """The singular values, largest first."""
    return wrap(eigh_svd.svdvals(_matrix(x, "svdvals")))


def default_rtol(x: Value) -> float:
    return max(x.shape[-2:]) * epsilon(x)


def pinv(x: ArrayLike, /, *, rtol: ArrayLike = None) -> Tensor:
    """The pseudo-inverse, without singular values up to `rtol` times the largest.

    The default is max(M, N) times the machine epsilon. The derivative holds the rank constant.
    """
    a = _matrix(x, "pinv")
    if a.shape[-2] < a.shape[-1]:
        return wrap(adjoint(pinv(wrap(adjoint(a)), rtol=rtol)._share()))
    rtol = default_rtol(a) if rtol is None else rtol
    truncates = not is_number(rtol) or rtol > ROUNDING * default_rtol(a)
    cutoff = as_tensors((wrap(a), rtol))[1].detach()
    stack = broadcast_shapes(cutoff.shape, a.shape[:-2])
    a = broadcast_to(wrap(a), (*stack, *a.shape[-2:]))._share()
    return wrap(
        solving.pseudo_inverse(a, broadcast_to(cutoff, stack)._share(), truncates=truncates)
    )


def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> tuple[Tensor, ...]:
    """As in NumPy: the shortest x that minimizes |a @ x - b|, the squared residuals if a is tall
    and of full rank, that rank, and the singular values. `rcond` is the `rtol` of `pinv`."""
    a, b = in_common_dtype("lstsq", a, b)
    wide, narrow = np.promote_types(a.dtype, np.float64), np.finfo(a.dtype).dtype
    rcond = np.finfo(wide).eps * max(a.shape, default=1) if rcond is None else rcond
    x, residuals, rank, s = least_squares(a.astype(wide), b.astype(wide), float(rcond))
    residuals = residuals.reshape(-1).astype(narrow)
    return x.astype(a.dtype), residuals, rank.astype(np.int32), s.astype(narrow)


def least_squares(a: Tensor, b: Tensor, rcond: float) -> tuple[Tensor, ...]:
    """What LAPACK's gelsd gives, for tensors of one dtype."""
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise MatrixShapeError(
            f"lstsq needs a matrix, and a vector or matrix with as many rows, not {a.shape} and "
            f"{b.shape}. For a stack, use xg.vmap."
        )
    rtol = rcond if 0 < rcond < 1 else epsilon(a) / 2
    x = wrap(solving.refined(a._share(), pinv(a, rtol=rtol)._share(), b._share()))
    s = svdvals(a)
    rank = (s > rtol * s[:1]).sum()
    if a.shape[0] <= a.shape[1] or anywhere((rank != a.shape[1])._share()):
        return x, zeros(0, s.dtype, device=s.device), rank, s
    misfit = b - a @ x
    return x, (misfit * misfit.conj()).real.sum(0), rank, s


def matrix_rank(x: ArrayLike, /, *, rtol: ArrayLike = None) -> Tensor:
    """How many singular values `pinv` keeps."""
    a = stop_gradient(_matrix(x, "matrix_rank"))
    s = wrap(eigh_svd.svdvals(a))
    share = as_tensors((s, default_rtol(a) if rtol is None else rtol))[1]
    return (s > share[..., None] * wrap(peak(s._share(), (-1,)))).sum(-1)


def matrix_power(x: ArrayLike, n: int, /) -> Tensor:
    """x @ x @ ... @ x, by repeated squaring. A negative `n` inverts `x` first."""
    x = check_matrix(as_tensor(x), "matrix_power", square=True)
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"The exponent of matrix_power must be an integer, not {n!r}.") from None
    if n == 0:
        return broadcast_to(eye(x.shape[-1], dtype=x.dtype, device=x.device), x.shape).copy()
    power = base = inv(x) if n < 0 else +x
    for bit in f"{abs(n):b}"[1:]:
        power = power @ power @ base if bit == "1" else power @ power
    return power
