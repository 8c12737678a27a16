"""Orthogonal polynomials of integer degree, by their three-term recurrences."""

from collections.abc import Callable
from typing import Any

from xpgrad.tensors.functions.creation import ones_like
from xpgrad.tensors.functions.elementwise import floor, where
from xpgrad.tensors.functions.special.operands import formula, no_derivative_in
from xpgrad.tensors.tensor import Tensor

__all__ = [
    "eval_chebyc", "eval_chebys", "eval_chebyt", "eval_chebyu", "eval_gegenbauer",
    "eval_genlaguerre", "eval_hermite", "eval_hermitenorm", "eval_jacobi", "eval_laguerre",
    "eval_legendre", "eval_sh_chebyt", "eval_sh_chebyu", "eval_sh_legendre",
]  # fmt: skip

HIGHEST_DEGREE = 100_000  # the recurrence takes one step per degree


def _recur(n: Tensor, first: Tensor, step: Callable[[int, Tensor, Tensor], Any]) -> Tensor:
    """p_n, where p_0 = 1, p_1 = `first`, and p_(k+1) = step(k, p_k, p_(k-1))."""
    given, n = n, n.detach().real
    if (bad := (n != floor(n)) | (n < 0) | (n > HIGHEST_DEGREE)).any():
        raise ValueError(
            f"The degree must be an integer from 0 to {HIGHEST_DEGREE}, not {n[bad][0]:g}."
        )
    degrees = set(n.reshape(-1).tolist())
    earlier, current = ones_like(first), first
    result = where(n == 0, earlier, current)
    for k in range(1, int(max(degrees, default=0))):
        earlier, current = current, step(k, current, earlier)
        if k + 1 in degrees:
            result = where(n == k + 1, current, result)
    return no_derivative_in(result, given, "An orthogonal polynomial", "degree")


@formula
def eval_legendre(n: Tensor, x: Tensor) -> Tensor:
    """The Legendre polynomial P_n(x)."""
    n = where(n.real < 0, -n - 1, n)
    return _recur(n, x, lambda k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))


@formula
def eval_chebyt(n: Tensor, x: Tensor) -> Tensor:
    """The Chebyshev polynomial of the first kind, T_n(x)."""
    return _recur(abs(n), x, lambda k, p, q: 2 * x * p - q)


@formula
def eval_chebyu(n: Tensor, x: Tensor) -> Tensor:
    """The Chebyshev polynomial of the second kind, U_n(x)."""
    value = _recur(abs(abs(n + 1) - 1), 2 * x, lambda k, p, q: 2 * x * p - q)
    return where(n == -1, 0, where(n.real < 0, -value, value))


@formula
def eval_gegenbauer(n: Tensor, alpha: Tensor, x: Tensor) -> Tensor:
    """The Gegenbauer polynomial C_n^alpha(x)."""

    def step(k: int, p: Tensor, q: Tensor) -> Tensor:
        return (2 * (k + alpha) * x * p - (k + 2 * alpha - 1) * q) / (k + 1)

    return _recur(n, 2 * alpha * x, step)


@formula
def eval_jacobi(n: Tensor, alpha: Tensor, beta: Tensor, x: Tensor) -> Tensor:
    """The Jacobi polynomial P_n^(alpha, beta)(x)."""

    def step(k: int, p: Tensor, q: Tensor) -> Tensor:
        c = 2 * k + alpha + beta
        ahead = (c + 1) * (c * (c + 2) * x + alpha**2 - beta**2) * p
        behind = 2 * (k + alpha) * (k + beta) * (c + 2) * q
        return (ahead - behind) / (2 * (k + 1) * (c - k + 1) * c)

    return _recur(n, (alpha - beta + (alpha + beta + 2) * x) / 2, step)


@formula
def eval_genlaguerre(n: Tensor, alpha: Tensor, x: Tensor) -> Tensor:
    """The generalized Laguerre polynomial L_n^alpha(x)."""

    def step(k: int, p: Tensor, q: Tensor) -> Tensor:
        return ((2 * k + 1 + alpha - x) * p - (k + alpha) * q) / (k + 1)

    return _recur(n, 1 + alpha - x, step)


@formula
def eval_laguerre(n: Tensor, x: Tensor) -> Tensor:
    """The Laguerre polynomial L_n(x)."""
    return eval_genlaguerre(n, 0, x)


@formula
def eval_hermite(n: Tensor, x: Tensor) -> Tensor:
    """The physicists' Hermite polynomial H_n(x)."""
    return _recur(n, 2 * x, lambda k, p, q: 2 * (x * p - k * q))


@formula
def eval_hermitenorm(n: Tensor, x: Tensor) -> Tensor:
    """The probabilists' Hermite polynomial He_n(x)."""
    return _recur(n, x, lambda k, p, q: x * p - k * q)


@formula
def eval_chebyc(n: Tensor, x: Tensor) -> Tensor:
    """2 T_n(x / 2)."""
    return 2 * eval_chebyt(n, x / 2)


@formula
def eval_chebys(n: Tensor, x: Tensor) -> Tensor:
    """U_n(x / 2)."""
    return eval_chebyu(n, x / 2)


@formula
def eval_sh_chebyt(n: Tensor, x: Tensor) -> Tensor:
    """T_n(2 x - 1)."""
    return eval_chebyt(n, 2 * x - 1)


@formula
def eval_sh_chebyu(n: Tensor, x: Tensor) -> Tensor:
    """U_n(2 x - 1)."""
    return eval_chebyu(n, 2 * x - 1)


@formula
def eval_sh_legendre(n: Tensor, x: Tensor) -> Tensor:
    """P_n(2 x - 1)."""
    return eval_legendre(n, 2 * x - 1)
