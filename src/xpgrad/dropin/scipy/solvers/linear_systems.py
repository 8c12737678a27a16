"""Iterative solvers of linear systems and least squares, and `expm_multiply`."""

import math
from typing import Any

import numpy as np

from xpgrad.dropin.scipy.registry import original
from xpgrad.dropin.scipy.solvers.calls import (
    SolverCall,
    is_operator,
    numbers_of,
    rule,
    tensor_of,
    with_items,
)
from xpgrad.dropin.scipy.solvers.linear_maps import (
    as_operator,
    iterative_inverse,
    operator,
    snapshot,
    times,
)
from xpgrad.dropin.scipy.traced_sparse import is_any_sparse
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.tensor import Tensor
from xpgrad.transforms.custom_root import NOT_CONVERGED, newton_steps, no_derivative, perturbation

ORDERS_ON_THE_TAPE = 3  # each order costs one more solve in every backward pass


@rule(
    "sparse.linalg", "bicg", "bicgstab", "cg", "cgs", "gcrotmk", "gmres", "lgmres", "minres", "qmr",
    "tfqmr",
)  # fmt: skip
def _square_system(call: SolverCall) -> Any:
    found, info = call.solve()
    matrix, shift = call["A"], call.get("shift", 0.0)
    call.plain(times(matrix, x := tensor_of(found)))  # at b = 0, SciPy has not used the matrix
    if call.source is None:
        return found, info
    if info:
        raise no_derivative(NOT_CONVERGED)
    plain, b = as_operator(snapshot(call, matrix)), tensor_of(call["b"]).reshape(-1)
    if offset := call.plain(shift):
        plain = plain - offset * operator(plain.shape, plain.dtype, lambda x: x)
    adjoint = plain if call.name in ("cg", "minres") else plain.H
    options = {} if call.get("M") is None else {"M": call.plain(call["M"])}
    inverse = iterative_inverse(plain, adjoint, call.name, **options)

    def residual(x: Tensor) -> Tensor:
        return times(matrix, x) - shift * x - b

    return newton_steps(residual, x, inverse, on_the_tape=ORDERS_ON_THE_TAPE), info


@rule("sparse.linalg", "lsmr", "lsqr")
def _least_squares(call: SolverCall) -> Any:
    """With c = b - A x0, the step x - x0 is (AᴴA + damp²)⁻¹ Aᴴ c, or Aᴴ (AAᴴ + damp²)⁻¹ c."""
    found, matrix = call.solve(), call["A"]
    call.plain(times(matrix, tensor_of(found[0])))
    if call.source is None:
        return found
    if found[1] in (3, 6, 7):
        raise no_derivative(NOT_CONVERGED)
    plain, damp = as_operator(snapshot(call, matrix)), call["damp"]
    start, is_tall = tensor_of(call.get("x0", 0 * found[0])), plain.shape[0] >= plain.shape[1]
    gram, square = plain.H @ plain if is_tall else plain @ plain.H, call.plain(damp) ** 2
    gram = gram + square * operator(gram.shape, gram.dtype, lambda x: x)
    inverse = iterative_inverse(gram, gram, "cg")
    inverse(tensor_of(np.random.default_rng(0).normal(size=gram.shape[0])))  # raises if singular
    c = tensor_of(call["b"]).reshape(-1) - times(matrix, start)
    right = times(matrix, c, adjoint=True) if is_tall else c

    def residual(z: Tensor) -> Tensor:
        return times(matrix, times(matrix, z, not is_tall), is_tall) + damp**2 * z - right

    z = newton_steps(residual, inverse(right._constant()), inverse, on_the_tape=ORDERS_ON_THE_TAPE)
    x = start + (z if is_tall else times(matrix, z, adjoint=True))
    return with_items(found, found[0] + perturbation(x))


@rule("sparse.linalg")
def expm_multiply(call: SolverCall) -> Any:
    """A Taylor series whose length depends on the matrix's norm alone, and not on the vectors."""
    found, matrix = call.solve(), call["A"]
    call.plain(times(matrix, tensor_of(np.ones(np.shape(matrix)[1]))))
    if call.source is None:
        return found
    if is_any_sparse(call["B"]):
        raise call.no_derivative_error("B is sparse")
    plain = snapshot(call, matrix)
    mean = 0.0 if is_operator(plain) else plain.trace() / plain.shape[0]
    if is_operator(plain):
        norm = 2 * original("sparse.linalg", "onenormest")(plain)
    else:
        diagonal = plain.diagonal()
        norm = (np.ravel(abs(plain).sum(0)) - abs(diagonal) + abs(diagonal - mean)).max()

    def advance(x: Tensor, t: Any) -> Tensor:
        reach = norm * abs(float(numbers_of(t)))
        steps = max(1, math.ceil(reach / 6))  # longer steps would lose digits to cancellation
        length = next(k for k in range(1, 99) if (reach / steps) ** k < 1e-16 * math.factorial(k))
        for _ in range(steps):
            term = x
            for k in range(1, length + 4):  # each order of derivative needs one term more
                term = (times(matrix, term) - mean * term) * (t / steps / k)
                x = x + term
            x = x * np.exp(mean * t / steps)
        return x

    if found.ndim == (x := tensor_of(call["B"])).ndim:
        return found + perturbation(advance(x, 1.0))
    intervals = len(found) - bool(call.get("endpoint", True))
    states = [advance(x, call["start"])]
    for _ in found[1:]:
        states.append(advance(states[-1], (call["stop"] - call["start"]) / intervals))
    return found + perturbation(stack(states))
