"""`jacobian(f, sparsity=...)`: a Jacobian as a SciPy sparse array, from a few directions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csr_array, vstack

from xpgrad.autodiff.batching import BatchBox, BatchTrace
from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Value
from xpgrad.core.dtypes import dtype_of, is_inexact
from xpgrad.core.errors import GradientError, ShapeError
from xpgrad.ops.creation import to_device
from xpgrad.tensors.functions.inspection import finfo
from xpgrad.tensors.tensor import wrap
from xpgrad.tensors.to_python import as_numpy, is_followed
from xpgrad.transforms.coloring import Coloring, Products, detect, split_dense_rows
from xpgrad.transforms.common import Function, TransformCall, is_numbers, push_forward, record

MAX_BATCH_ELEMENTS = 1 << 22  # more directions than fit are run as several batches


class Linearization:
    """Products with the Jacobian J of a function at one point, and with its transpose."""

    def __init__(self, call: TransformCall, function: Function, x: Any, has_aux: bool) -> None:
        self.call, self.function, self.x, self.has_aux = call, function, x, has_aux
        self.input = call.differentiable(x)
        self.output, self.aux, self._pull_back = record(call, function, (x,), has_aux)
        if not _is_leaf(self.output):
            raise TypeError("With sparsity=, the function must return one array.")
        self.shape = math.prod(self.output.shape), math.prod(self.input.shape)

    def forward(self, vectors: csr_array) -> np.ndarray:
        def tangent(v: Value) -> Value:
            return push_forward(self.call, self.function, (self.x,), (wrap(v),), self.has_aux)[1]

        return self._batched(tangent, vectors, self.input)

    def reverse(self, vectors: csr_array) -> np.ndarray:
        def cotangent(v: Value) -> Value:
            return self._pull_back(v, True)[0]

        found = self._batched(cotangent, vectors, self.output)
        if dtype_of(self.output).kind == "c":  # that was the derivative of the real part
            return found + 1j * self._batched(cotangent, 1j * vectors, self.output)
        return found

    def _batched(
        self, run: Callable[[Value], Value], vectors: csr_array, like: Value
    ) -> np.ndarray:
        size, parts = max(1, MAX_BATCH_ELEMENTS // max(*self.shape, 1)), []
        for start in range(0, max(vectors.shape[0], 1), size):
            batch = vectors[start : start + size].toarray().astype(dtype_of(like))
            count, trace = len(batch), BatchTrace(len(batch))
            batch = to_device(batch.reshape(count, *like.shape), device_of(like))
            found = run(BatchBox(batch, trace))
            numbers = _numbers(found.value if trace.owns(found) else found)
            numbers = np.broadcast_to(numbers, (count, *found.shape))
            parts.append(numbers.reshape(count, math.prod(found.shape)))
        return np.concatenate(parts)


def _is_leaf(tree: object) -> bool:
    return tree is not None and not isinstance(tree, tuple | list | dict)


def _numbers(value: Value) -> np.ndarray:
    if is_followed(wrap(value)):
        raise GradientError(
            "A SciPy sparse array cannot carry a derivative, but this Jacobian depends on a value "
            "that is being differentiated. Leave out sparsity=, or call .detach() on that value."
        )
    return as_numpy(wrap(value), "A sparse Jacobian")


class SparsityPlan:
    """How to find a matrix A of one pattern: sparse rows by A @ v, and dense rows by A.T @ v."""

    def __init__(self, pattern: csr_array) -> None:
        self.pattern = pattern
        sparse, dense = split_dense_rows(pattern)
        self.sparse, self.dense = Coloring(sparse), Coloring(dense.T) if dense.nnz else None
        self.probe = np.random.default_rng(1).uniform(1, 2, pattern.shape[1])
        self.vectors = vstack([self.sparse.vectors, csr_array(self.probe[None])], "csr")

    def run(self, times: Products, transpose_times: Products) -> tuple[csr_array, float]:
        """The matrix, and the relative error of its product with a random vector.

        That error is mere rounding unless A has a nonzero outside the pattern.
        """
        products = times(self.vectors)
        matrix = self.sparse.matrix(products)
        if self.dense is not None:
            matrix = matrix + self.dense.matrix(transpose_times(self.dense.vectors)).T
        with np.errstate(all="ignore"):
            scales = abs(matrix) @ self.probe + abs(products[-1])
            rounding = np.sqrt(np.finfo(products.dtype).eps) * np.fmax.reduce(scales, initial=0)
            errors = abs(matrix @ self.probe - products[-1]) / (scales + rounding)
        return matrix, float(np.fmax.reduce(errors, initial=0))


class SparseJacobian:
    """What `jacobian` keeps between calls: the pattern, given or detected, and its coloring."""

    def __init__(self, sparsity: Any, mode: str) -> None:
        self.detects, self.is_transposed = isinstance(sparsity, str), mode == "reverse"
        if self.detects and sparsity != "detect":
            raise ValueError(f'sparsity must be a matrix or "detect", not {sparsity!r}.')
        self.plan = None
        if not self.detects:
            is_sparse = hasattr(sparsity, "tocsr")
            pattern = csr_array(sparsity if is_sparse else np.atleast_2d(sparsity), copy=True)
            pattern.data = np.ones(pattern.nnz)  # a stored zero is part of the pattern
            self.plan = SparsityPlan(self._oriented(pattern != 0))

    def _oriented(self, matrix: csr_array) -> csr_array:
        """Reverse mode multiplies by the transpose of the Jacobian, so it works on that."""
        return matrix.T.tocsr() if self.is_transposed else matrix

    def __call__(
        self, call: TransformCall, function: Function, primals: tuple[Any, ...], has_aux: bool
    ) -> tuple[csr_array, Any]:
        if len(primals) != 1 or not (is_numbers(primals[0]) or _is_leaf(primals[0])):
            raise TypeError("With sparsity=, differentiate by one array.")
        at = Linearization(call, function, primals[0], has_aux)
        order = -1 if self.is_transposed else 1
        shape = (at.shape[1], at.shape[0]) if self.is_transposed else at.shape
        times, transpose_times = (at.forward, at.reverse)[::order]
        dtypes = filter(is_inexact, map(dtype_of, (at.input, at.output)))
        eps = max(float(finfo(dtype).eps) for dtype in dtypes)
        plan = self.plan if self.plan and self.plan.pattern.shape == shape else None
        if plan is not None:
            matrix, error = plan.run(times, transpose_times)
            if error <= (1000 * eps if self.detects else math.sqrt(eps)):
                return self._oriented(matrix), at.aux
        if not self.detects:
            raise self._misfit(at.shape, has_shape=plan is not None)
        # An entry that is zero here may not be at the next point, so the pattern only grows.
        pattern = detect(times, shape)
        plan = self.plan = SparsityPlan(pattern if plan is None else pattern + plan.pattern)
        return self._oriented(plan.run(times, transpose_times)[0]), at.aux

    def _misfit(self, shape: tuple[int, int], has_shape: bool) -> Exception:
        if not has_shape:
            return ShapeError(f"sparsity= must have the shape of the Jacobian, which is {shape}.")
        return ValueError(
            "The Jacobian has nonzero entries that sparsity= leaves out. Add them to the pattern, "
            'or pass sparsity="detect".'
        )
