"""NumPy's functions that are written as loops, which the translator inlines as it does the user's.

Their derivatives are those of these loops. Where one raises, Python calls the real function.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Matrix = NDArray[np.float64]
MAX_ORDER = 32  # LAPACK is quicker for larger matrices


def _eliminate(a: Matrix, b: Matrix) -> float:
    """Gaussian elimination with partial pivoting, in place. Gives the determinant."""
    n = len(a)
    if a.ndim != 2 or a.shape[1] != n or len(b) != n or n > MAX_ORDER:
        raise ValueError
    determinant = np.float64(1.0)
    for k in range(n):
        pivot = k
        for i in range(k + 1, n):
            if abs(a[i, k]) > abs(a[pivot, k]):
                pivot = i
        if pivot != k:
            determinant = -determinant
            for j in range(n):
                a[k, j], a[pivot, j] = a[pivot, j], a[k, j]
            for j in range(b.shape[1]):
                b[k, j], b[pivot, j] = b[pivot, j], b[k, j]
        determinant *= a[k, k]
        inverse = 1.0 / a[k, k]
        for i in range(k + 1, n):
            factor = a[i, k] * inverse
            for j in range(k + 1, n):
                a[i, j] -= factor * a[k, j]
            for j in range(b.shape[1]):
                b[i, j] -= factor * b[k, j]
    return determinant


def solve(a: Matrix, b: Matrix) -> Matrix:
    if a.dtype != np.float64 or b.dtype != np.float64 or b.ndim > 2:
        raise ValueError
    a, x = a.copy(), b.copy()
    columns = x if b.ndim == 2 else x[:, None]
    _eliminate(a, columns)
    for k in range(len(a) - 1, -1, -1):
        for j in range(columns.shape[1]):
            rest = columns[k, j]
            for i in range(k + 1, len(a)):
                rest -= a[k, i] * columns[i, j]
            columns[k, j] = rest / a[k, k]
    return x


def inv(a: Matrix) -> Matrix:
    return solve(a, np.eye(len(a)))


def det(a: Matrix) -> float:
    if a.dtype != np.float64:
        raise ValueError
    return _eliminate(a.copy(), np.zeros((len(a), 1)))


def _squared(x: Matrix) -> Matrix:
    return x.real * x.real + x.imag * x.imag if np.iscomplexobj(x) else x * x


def norm(x: Matrix, axis: int | None = None, keepdims: bool = False) -> Matrix:
    return np.sqrt(np.sum(_squared(x), axis=axis, keepdims=keepdims))


def clip(a: Matrix, a_min: Matrix | None, a_max: Matrix | None) -> Matrix:
    """On a bound, the derivative goes to `a`."""
    if (a_min is None and a_max is None) or not np.all(np.isfinite(a)):
        raise ValueError
    if a_min is not None:
        a = np.where(a >= a_min, a, a_min)
    if a_max is not None:
        a = np.where(a <= a_max, a, a_max)
    if not np.all(np.isfinite(a)):
        raise ValueError
    return a if a.ndim else a[()]


def vdot(a: Matrix, b: Matrix) -> Matrix:
    return np.conj(a.flatten()) @ b.flatten()


def outer(a: Matrix, b: Matrix) -> Matrix:
    return a.flatten()[:, None] * b.flatten()


def diff(a: Matrix) -> Matrix:
    return a[..., 1:] - a[..., :-1]


def trace(a: Matrix) -> float:
    if a.ndim != 2 or a.dtype != np.float64:
        raise ValueError
    result = np.float64(0.0)
    for i in range(min(a.shape)):
        result += a[i, i]
    return result


def diag(v: Matrix) -> Matrix:
    if v.ndim != 1:
        raise ValueError
    result = np.zeros((len(v), len(v)), v.dtype)
    for i in range(len(v)):
        result[i, i] = v[i]
    return result


def triu(m: Matrix, k: int = 0) -> Matrix:
    rows, columns = m.shape
    return np.where(np.arange(rows)[:, None] + k <= np.arange(columns), m, np.zeros_like(m))


def tril(m: Matrix, k: int = 0) -> Matrix:
    rows, columns = m.shape
    return np.where(np.arange(rows)[:, None] + k >= np.arange(columns), m, np.zeros_like(m))


def cumsum(a: Matrix) -> Matrix:
    if a.ndim != 1 or a.dtype != np.float64:
        raise ValueError
    result = a.copy()
    for i in range(1, len(a)):
        result[i] += result[i - 1]
    return result


def cross(a: Matrix, b: Matrix) -> Matrix:
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError
    (x, y, z), (u, v, w) = a, b
    return np.array([y * w - z * v, z * u - x * w, x * v - y * u])


def argmax(a: Matrix) -> np.int64:
    if a.ndim != 1 or not len(a) or np.any(a != a):
        raise ValueError
    best = 0
    for i in range(len(a)):
        if a[i] > a[best]:
            best = i
    return np.int64(best)


def argmin(a: Matrix) -> np.int64:
    return argmax(-a)


def bincount(x: NDArray[np.int64], weights: Any = None, minlength: int = 0) -> Any:
    if weights is None:
        return bincount(x, np.ones(len(x)), minlength).astype(np.int64)
    if x.ndim != 1 or weights.ndim != 1 or len(x) != len(weights) or np.any(x < 0) or not len(x):
        raise ValueError
    result = np.zeros(max(x[np.argmax(x)] + 1, minlength) if minlength >= 0 else -1)
    for i in range(len(x)):
        result[x[i]] += weights[i]
    return result


def var(a: Matrix, axis: int | None = None) -> Any:
    return np.mean(_squared(a - np.mean(a, axis=axis, keepdims=True)), axis=axis)


def std(a: Matrix, axis: int | None = None) -> Matrix:
    return np.sqrt(var(a, axis))


def prod(a: Matrix) -> float:
    if a.ndim != 1 or a.dtype != np.float64:
        raise ValueError
    result = np.float64(1.0)
    for factor in a:
        result *= factor
    return result


def logaddexp(x: Matrix, y: Matrix) -> Matrix:
    larger, smaller = np.where(x > y, x, y), np.where(x > y, y, x)
    return larger + np.log1p(np.exp(smaller - larger))


def fill_diagonal(a: Matrix, val: float) -> None:
    if a.ndim != 2 or a.dtype != np.float64:
        raise ValueError
    for i in range(min(a.shape)):
        a[i, i] = np.float64(val)
