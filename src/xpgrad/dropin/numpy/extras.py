"""Functions outside the Array API standard that SciPy and scikit-learn expect in a namespace."""

from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike, Axes
from xpgrad.tensors.functions.manipulation import as_tensors
from xpgrad.tensors.tensor import Tensor, as_tensor


def median(x: ArrayLike, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """The middle element, or the mean of the middle two."""
    return as_tensor(np.median(as_tensor(x), axis, keepdims=keepdims))


def bincount(x: ArrayLike, /, weights: ArrayLike = None, minlength: int = 0) -> Tensor:
    """Count each of 0, 1, 2, ... in `x`, or add up the weights of its occurrences."""
    arrays: list[Any] = as_tensors([x] if weights is None else [x, weights])
    return as_tensor(np.bincount(*arrays, minlength=minlength))  # type: ignore[misc]


def convolve(a: ArrayLike, v: ArrayLike, /, mode: Any = "full") -> Tensor:
    """The convolution of two vectors. `mode` is "full", "same" or "valid"."""
    a, v = as_tensors((a, v))
    return as_tensor(np.convolve(a, v, mode))


def diag(x: ArrayLike, /, k: int = 0) -> Tensor:
    """The matrix with a vector on its k-th diagonal, or the k-th diagonal of a matrix."""
    return as_tensor(np.diag(as_tensor(x), k))
