"""`scipy.linalg`: functions of a matrix, such as `expm`, and matrix equations.

SciPy computes each value. Each derivative is one more such call, and needs no eigenvectors.
"""

from typing import Any

import numpy as np

from xpgrad.core.boxes import ArrayLike
from xpgrad.dropin.numpy.linalg import adjoint
from xpgrad.dropin.scipy.linalg_solvers import at_least, scipy_linalg
from xpgrad.dropin.scipy.registry import Unsupported, operands, original, with_rule
from xpgrad.ops.checks import refuse_where
from xpgrad.ops.linalg.degenerate import CLOSE
from xpgrad.tensors.functions import linalg
from xpgrad.tensors.functions.creation import zeros_like
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.functions.manipulation import concat
from xpgrad.tensors.tensor import Tensor


def _solved(name: str, rule: Any, *arrays: ArrayLike, check_finite: bool = True) -> Tensor:
    tensors = [at_least(2, x) for x in operands(name, check_finite, *arrays)]
    if len({x.shape[:-2] for x in tensors}) > 1:
        raise Unsupported("stacks of different shapes")
    return with_rule(original("linalg", name), rule, *tensors)


def _largest(x: Tensor) -> Tensor:
    size = abs(x.detach()).max((-2, -1), keepdims=True)
    return where(size == 0, 1, size)


def _block_gradient(function: Any, g: Tensor, a: Tensor) -> tuple[Tensor]:
    """The gradient of f: the top right block of f([[a, e], [0, a]]) is f's derivative along e."""
    size, scale = a.shape[-1], _largest(a) / _largest(g)
    blocks = concat([concat([a, adjoint(g) * scale], -1), concat([zeros_like(a), a], -1)], -2)
    return (adjoint(function(blocks)[..., :size, size:]) / scale,)


def refuse_branch_point(name: str, a: Tensor, or_cut: bool) -> None:
    values = linalg.eigvals(a.detach())
    tiny = abs(values).max(-1, keepdims=True) * float(np.finfo(a.dtype).eps) ** CLOSE
    distance = where(values.real < 0, abs(values.imag), abs(values)) if or_cut else abs(values)
    kind = "zero or negative" if or_cut else "zero"
    reason = (
        f"{name} cannot be differentiated at a matrix with an eigenvalue that is {kind}, to "
        "within rounding. If that is an accident, add a small multiple of the identity."
    )
    refuse_where((distance <= tiny)._share(), reason)


@scipy_linalg
def expm(A: ArrayLike) -> Tensor:
    return _solved("expm", lambda g, x, a: _block_gradient(expm, g, a), A, check_finite=False)


@scipy_linalg
def logm(A: ArrayLike, *args: Any, **options: Any) -> Tensor:
    def rule(g: Tensor, x: Tensor, a: Tensor) -> tuple[Tensor]:
        refuse_branch_point("logm", a, or_cut=True)
        return _block_gradient(logm, g, a)

    if args or options:
        raise Unsupported("disp=")
    return _solved("logm", rule, A)


@scipy_linalg
def sqrtm(A: ArrayLike, *args: Any, **options: Any) -> Tensor:
    def rule(g: Tensor, x: Tensor, a: Tensor) -> tuple[Tensor]:
        refuse_branch_point("sqrtm", a, or_cut=False)
        return (solve_sylvester(adjoint(x), adjoint(x), g),)  # x dx + dx x = da

    if args or options:
        raise Unsupported("disp= or blocksize=")
    return _solved("sqrtm", rule, A, check_finite=False)


@scipy_linalg
def solve_sylvester(a: ArrayLike, b: ArrayLike, q: ArrayLike) -> Tensor:
    """a x + x b = q"""

    def rule(g: Tensor, x: Tensor, a: Tensor, b: Tensor, q: Tensor) -> tuple[Tensor, ...]:
        gq = solve_sylvester(adjoint(a), adjoint(b), g)
        return -gq @ adjoint(x), -adjoint(x) @ gq, gq

    return _solved("solve_sylvester", rule, a, b, q)


@scipy_linalg
def solve_continuous_lyapunov(a: ArrayLike, q: ArrayLike) -> Tensor:
    """a x + x a^H = q"""

    def rule(g: Tensor, x: Tensor, a: Tensor, q: Tensor) -> tuple[Tensor, ...]:
        gq = solve_continuous_lyapunov(adjoint(a), g)
        return -gq @ adjoint(x) - adjoint(gq) @ x, gq

    return _solved("solve_continuous_lyapunov", rule, a, q)


@scipy_linalg
def solve_discrete_lyapunov(a: ArrayLike, q: ArrayLike, method: str | None = None) -> Tensor:
    """x = a x a^H + q"""

    def rule(g: Tensor, x: Tensor, a: Tensor, q: Tensor) -> tuple[Tensor, ...]:
        gq = solve_discrete_lyapunov(adjoint(a), g)
        return gq @ a @ adjoint(x) + adjoint(gq) @ a @ x, gq

    return _solved("solve_discrete_lyapunov", rule, a, q)


@scipy_linalg
def solve_continuous_are(
    a: ArrayLike, b: ArrayLike, q: ArrayLike, r: ArrayLike, e: ArrayLike = None, s: Any = None,
    balanced: bool = True,
) -> Tensor:  # fmt: skip
    """At the optimal gain, x solves the closed loop's Lyapunov equation, which gives the rule."""

    def rule(g: Tensor, x: Tensor, a: Tensor, b: Tensor, q: Tensor, r: Tensor) -> Any:
        gain = linalg.solve(r, adjoint(b) @ x)
        gq = solve_continuous_lyapunov(a - b @ gain, -(g + adjoint(g)) / 2)
        return 2 * x @ gq, -2 * x @ gq @ adjoint(gain), gq, gain @ gq @ adjoint(gain)

    if e is not None or s is not None:
        raise Unsupported("e= or s=")
    return _solved("solve_continuous_are", rule, a, b, q, r)


@scipy_linalg
def solve_discrete_are(
    a: ArrayLike, b: ArrayLike, q: ArrayLike, r: ArrayLike, e: ArrayLike = None, s: Any = None,
    balanced: bool = True,
) -> Tensor:  # fmt: skip
    def rule(g: Tensor, x: Tensor, a: Tensor, b: Tensor, q: Tensor, r: Tensor) -> Any:
        gain = linalg.solve(r + adjoint(b) @ x @ b, adjoint(b) @ x @ a)
        gq = solve_discrete_lyapunov(loop := a - b @ gain, (g + adjoint(g)) / 2)
        ga = 2 * x @ loop @ gq
        return ga, -ga @ adjoint(gain), gq, gain @ gq @ adjoint(gain)

    if e is not None or s is not None:
        raise Unsupported("e= or s=")
    return _solved("solve_discrete_are", rule, a, b, q, r)
