"""NumPy's and SciPy's functions in simpler terms. The translator inlines them like the user's.

Their derivatives are those of this code. Where one raises, Python calls the real function.
"""

from collections.abc import Callable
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


def det(a: Matrix) -> float:
    if a.dtype != np.float64:
        raise ValueError
    return _eliminate(a.copy(), np.zeros((len(a), 1)))


def slogdet(a: Matrix) -> tuple[float, float]:
    if abs(d := det(a)) < 1e-280:  # near underflow, where only a sum of logarithms is accurate
        raise ValueError
    return np.sign(d), np.log(abs(d))


def _squared(x: Matrix) -> Matrix:
    return x.real * x.real + x.imag * x.imag if np.iscomplexobj(x) else x * x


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


def bincount(x: NDArray[np.int64], weights: Any = None, minlength: int = 0) -> Any:
    if weights is None:
        return bincount(x, np.ones(len(x)), minlength).astype(np.int64)
    if x.ndim != 1 or weights.ndim != 1 or len(x) != len(weights) or np.any(x < 0) or not len(x):
        raise ValueError
    result = np.zeros(max(x[np.argmax(x)] + 1, minlength) if minlength >= 0 else -1)
    for i in range(len(x)):
        result[x[i]] += weights[i]
    return result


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


def cholesky(a: Matrix) -> Matrix:
    n = len(a)
    if a.ndim != 2 or a.shape[1] != n or n > MAX_ORDER or a.dtype != np.float64:
        raise ValueError
    lower = np.zeros((n, n))
    for j in range(n):
        column = a[j:, j] - lower[j:, :j] @ lower[j, :j]
        lower[j:, j] = column / np.sqrt(column[0])
    return lower


def logsumexp(a: Matrix, axis: int | None = None, *, keepdims: bool = False) -> Matrix:
    shifted = np.exp(a - np.max(a, axis, keepdims=True))
    return np.log(np.sum(shifted, axis, keepdims=keepdims)) + np.max(a, axis, keepdims=keepdims)


def softmax(x: Matrix, axis: int | None = None) -> Matrix:
    shifted = np.exp(x - np.max(x, axis, keepdims=True))
    return shifted / np.sum(shifted, axis, keepdims=True)


def linspace(start: float, stop: float, num: int = 50, endpoint: bool = True) -> Matrix:
    if np.ndim(stop - start) or np.asarray(stop - start + 0.0).dtype != np.float64 or num < 2:
        raise ValueError
    points = np.arange(num) * ((stop - start) / (num - 1 if endpoint else num)) + start
    points[-1] = stop if endpoint else points[-1]
    return points


def interp(x: Matrix, xp: Matrix, fp: Matrix) -> Matrix:
    if xp.ndim != 1 or fp.ndim != 1 or len(xp) != len(fp) or np.any(np.isnan(x)):
        raise ValueError
    low, width = np.zeros(np.shape(x), int), len(xp) - 1
    while width > 1:  # a binary search for the interval of each x
        low = np.where(xp[low[()] + width // 2] <= x, low + width // 2, low)
        width -= width // 2
    x0, x1, f0, f1 = [a[low[()] + k].astype(float) for a in (xp, fp) for k in range(2)]
    if xp[0] > xp[-1] or np.any((x0 > x1) | (x0 < xp[0]) | (x1 > xp[-1])):
        raise ValueError  # the knots are out of order, and NumPy may choose another interval
    return f0 + (f1 - f0) / (x1 - x0) * (clip(np.asarray(x, float), x0, x1) - x0)


def convolve(a: Matrix, v: Matrix, mode: str = "full") -> Matrix:
    short, full = min(len(a), len(v)), np.zeros(len(a) + len(v) - 1, (a[0] * v[0]).dtype)
    if a.ndim != 1 or v.ndim != 1 or mode not in ("full", "same", "valid"):
        raise ValueError
    for k in range(len(v)):
        full[k : k + len(a)] += v[k] * a
    cut = 0 if mode == "full" else short - 1 if mode == "same" else 2 * (short - 1)
    return full[cut // 2 : len(full) - (cut + 1) // 2].copy()


def _pad_rows(array: Matrix, width: int, mode: str) -> Matrix:
    i = np.arange(-width, (n := len(array)) + width)
    rows = array[i % n if mode == "wrap" else np.minimum(np.maximum(i, 0), n - 1)]
    if mode == "constant":
        rows[:width] = rows[n + width :] = 0
    return rows


def pad(array: Matrix, pad_width: int, mode: str = "constant") -> Matrix:
    if array.ndim not in (1, 2) or pad_width < 0 or mode not in ("constant", "edge", "wrap"):
        raise ValueError
    wide = _pad_rows(array.T, pad_width, mode).T if array.ndim == 2 else array
    return _pad_rows(wide.copy(), pad_width, mode)


EXPRESSIONS: dict[str, Callable[..., Any]] = {
    "allclose": lambda a, b, rtol=1e-5, atol=1e-8: bool(np.all(np.isclose(a, b, rtol, atol))),
    "append": lambda arr, values: np.concatenate([np.array(x).flatten() for x in (arr, values)]),
    "argmin": lambda a: argmax(-a),
    "deg2rad": lambda x: np.multiply(x, np.pi / 180),
    "diag": lambda v: (
        np.where(np.eye(len(v), dtype=bool), v, np.zeros_like(v)) if v.ndim == 1 else v.diagonal()
    ),
    "diff": lambda a: a[..., 1:] - a[..., :-1],
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "inv": lambda a: solve(a, np.eye(len(a))),
    "isclose": lambda a, b, rtol=1e-5, atol=1e-8: (
        (np.abs(a - b) <= atol + rtol * np.abs(b)) & np.isfinite(b) | np.equal(a, b)
    ),
    "norm": lambda x, axis=None, keepdims=False: np.sqrt(
        np.sum(_squared(x), axis, keepdims=keepdims)
    ),
    "outer": lambda a, b: a.flatten()[:, None] * b.flatten(),
    "rad2deg": lambda x: np.multiply(x, 180 / np.pi),
    "std": lambda a, axis=None: np.sqrt(np.var(a, axis)),
    "trace": lambda a: a.diagonal().sum(),
    "var": lambda a, axis=None: np.mean(_squared(a - np.mean(a, axis, keepdims=True)), axis),
    "vdot": lambda a, b: np.conj(a.flatten()) @ b.flatten(),
}
