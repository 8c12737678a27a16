"""Functions beyond the standard that SciPy and scikit-learn look for in a namespace."""

from typing import Any

import numpy as np

from xpgrad.tensors.functions.manipulation import as_tensors
from xpgrad.tensors.tensor import Tensor, as_tensor


def median(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The middle element, or the mean of the middle two."""
    return as_tensor(np.median(as_tensor(x), axis, keepdims=keepdims))


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """For 0, 1, 2, ...: how often it occurs in `x`, or the sum of its weights."""
    arrays: list[Any] = as_tensors([x] if weights is None else [x, weights])
    return as_tensor(np.bincount(*arrays, minlength=minlength))  # type: ignore[misc]


def convolve(a: Any, v: Any, /, mode: Any = "full") -> Tensor:
    """The convolution of two vectors. `mode` is "full", "same" or "valid"."""
    a, v = as_tensors((a, v))
    return as_tensor(np.convolve(a, v, mode))


def diag(x: Any, /, k: int = 0) -> Tensor:
    """The matrix with a vector on its k-th diagonal, or the k-th diagonal of a matrix."""
    return as_tensor(np.diag(as_tensor(x), k))
