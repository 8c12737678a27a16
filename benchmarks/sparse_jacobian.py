"""A tridiagonal Jacobian of 4,000 unknowns, beside SciPy's colored finite differences."""

import timeit

import numpy as np
from scipy import sparse
from scipy.optimize._numdiff import approx_derivative

import xpgrad as xg

N = 4000


def bratu(u: np.ndarray) -> np.ndarray:
    padded = np.pad(u, 1)
    return padded[:-2] - 2 * u + padded[2:] + np.exp(u) / N**2


def main() -> None:
    u = np.linspace(0, 1, N)
    pattern = sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(N, N))
    given, detected = (xg.jacobian(bratu, sparsity=each) for each in (pattern, "detect"))
    runs = {
        "SciPy, given the pattern": lambda: approx_derivative(bratu, u, sparsity=pattern),
        "given, first call": lambda: xg.jacobian(bratu, sparsity=pattern)(u),
        "given, later calls": lambda: given(u),
        "detected, first call": lambda: xg.jacobian(bratu, sparsity="detect")(u),
        "detected, later calls": lambda: detected(u),
    }
    for name, run in runs.items():
        print(f"{name:26}{1000 * min(timeit.repeat(run, number=1, repeat=15)):7.1f} ms")


if __name__ == "__main__":
    main()
