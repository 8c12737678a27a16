"""One step of an ODE on traced values, by an explicit method or by one for stiff problems."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from xpgrad.dropin.scipy.registry import original
from xpgrad.dropin.scipy.solvers.calls import numbers_of, tensor_of
from xpgrad.dropin.scipy.sparse import constant_solve
from xpgrad.ops import linear
from xpgrad.ops.indexing import reshape
from xpgrad.tensors.functions.manipulation import concat, stack
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor, wrap
from xpgrad.transforms.custom_root import count_orders
from xpgrad.transforms.jacobians import jacobian

Field = Callable[[float, Tensor], Tensor]
DEGREE = 7  # of the polynomial that gives the solution within a step


class Step(NamedTuple):
    y: Tensor  # the state at the end
    slope: Tensor  # the right-hand side there
    errors: Tensor  # estimates of the local error, one in each row
    polynomial: Callable[[], Tensor]  # coefficients of the powers of (t - start) / h, from 0 up


class Method(Protocol):
    order: int  # the error estimate shrinks as h to this power

    def step(self, f: Field, t: float, y: Tensor, slope: Tensor, h: float) -> Step: ...

    def error(self, norms: np.ndarray) -> np.ndarray:
        """One estimate from the norms of a step's `errors`, which lie along the last axis."""


@functools.cache
def dop853_tables() -> tuple[np.ndarray, ...]:
    """SciPy's coefficients, with the three extra stages of the dense output after the other 13."""
    scipy = original("integrate", "DOP853")
    weights = np.zeros((16, 16))
    weights[:12, :12], weights[12, :12], weights[13:] = scipy.A, scipy.B, scipy.A_EXTRA
    change, first, last = weights[12], np.eye(16)[0], np.eye(16)[12]
    terms = np.vstack([change, first - change, 2 * change - first - last, scipy.D])
    x, basis = np.polynomial.Polynomial([0, 1]), np.zeros((DEGREE + 1, DEGREE))
    for k in range(DEGREE):  # the terms multiply x, x(1 - x), x²(1 - x), x²(1 - x)² and so on
        basis[: k + 2, k] = (x ** (k // 2 + 1) * (1 - x) ** ((k + 1) // 2)).coef
    nodes = np.r_[scipy.C, 1, scipy.C_EXTRA]
    return nodes, weights, np.array([scipy.E5, scipy.E3]), (basis @ terms)[1:]


class DormandPrince:
    """The explicit Runge-Kutta method of order 8. Traced calls are costly, and it needs few."""

    order = 8

    def step(self, f: Field, t: float, y: Tensor, slope: Tensor, h: float) -> Step:
        nodes, weights, errors, dense = dop853_tables()
        rows = [stack([y, slope])._share()]  # y, and then each stage's slope

        def stage(i: int) -> tuple[Tensor, Tensor]:
            """This runs most often, so it calls ops on values and not functions on tensors."""
            factors = np.concatenate([[1], h * weights[i, :i]])[None]
            state = wrap(reshape(linear.matmul(factors, rows[0]), y.shape))
            slope = f(t + nodes[i] * h, state)
            rows[0] = linear.concat([rows[0], reshape(slope._share(), (1, len(y)))], 0)
            return state, slope

        def polynomial() -> Tensor:
            for i in range(13, 16):
                stage(i)
            return concat([y[None], h * dense @ wrap(rows[0])[1:]])

        end = [stage(i) for i in range(1, 13)][-1]
        return Step(*end, h * errors @ wrap(rows[0])[1:], polynomial)

    @staticmethod
    @functools.cache
    def summary() -> np.ndarray:
        """From y and the slopes times h, to the polynomial, and then y, the new y and `errors`."""
        _, weights, errors, dense = dop853_tables()
        start, ends = np.zeros(16), [0, DEGREE + 1, DEGREE + 2]
        rows = np.vstack([start, dense, start, weights[12], np.pad(errors, [(0, 0), (0, 3)])])
        return np.c_[np.isin(np.arange(len(rows)), ends), rows]

    def error(self, norms: np.ndarray) -> np.ndarray:
        fifth, third = norms[..., 0], norms[..., 1]
        return fifth**2 / (np.hypot(fifth, third / 10) + 1e-300)


class Radau:
    """Collocation at five Radau points, which has order 9 and is stable for stiff problems.

    Newton's method finds the stages on plain numbers, and they are differentiated as a root is.
    """

    order = 6
    nodes: np.ndarray = np.sort(np.polynomial.Legendre([0, 0, 0, 0, -1, 1], [0, 1]).roots().real)
    powers = np.arange(1, 6)
    to_powers = np.linalg.inv(nodes[:, None] ** powers)  # from the stages' changes in y
    weights = np.linalg.inv(powers * nodes[:, None] ** (powers - 1) @ to_powers)

    def __init__(self, rtol: np.ndarray, atol: np.ndarray) -> None:
        self.rtol, self.atol = rtol, atol

    def step(self, f: Field, t: float, y: Tensor, slope: Tensor, h: float) -> Step:
        times = (t + self.nodes * h).tolist()
        with no_grad():
            found, factors, jacobians = self._newton(f, times, numbers_of(y), h)
        changes = tensor_of(found)
        for _ in range(count_orders(y, on_the_tape=3)):
            slopes = stack(
                [f(time, y + change) for time, change in zip(times, changes, strict=True)]
            )
            residual = changes - h * self.weights @ slopes
            changes = changes - constant_solve(factors, residual.reshape(-1)).reshape(found.shape)
        coefficients, x = self.to_powers @ changes, 0.43
        # The error is driven by how far the polynomial misses the ODE between the nodes. Solving
        # with I - hJ/5 accounts for the decay of that error in stiff components.
        inside = f(t + x * h, y + x**self.powers @ coefficients)
        tangent = self.powers * x ** (self.powers - 1) @ coefficients
        defects = stack([h * slope - coefficients[0], h * inside - tangent], axis=1) / 5
        errors = constant_solve(_factor(h / 5 * jacobians[2]), defects).T
        polynomial = concat([y[None], coefficients, np.zeros((DEGREE - 5, len(y)))])
        return Step(y + changes[-1], f(t + h, y + changes[-1]), errors, lambda: polynomial)

    def _newton(self, f: Field, times: list[float], y: np.ndarray, h: float) -> tuple[Any, ...]:
        sparse = original("sparse", "csr_array")
        changes, before = np.zeros((5, len(y))), np.inf

        def with_value(state: Tensor, time: float) -> tuple[Tensor, Tensor]:
            return (slope := f(time, state)), slope

        for _ in range(10):
            pairs = [
                jacobian(with_value, has_aux=True)(tensor_of(y + change), time)
                for time, change in zip(times, changes, strict=True)
            ]
            jacobians = [sparse(numbers_of(matrix)) for matrix, _ in pairs]
            blocks = [
                [w * x for w, x in zip(row, jacobians, strict=True)] for row in h * self.weights
            ]
            factors = _factor(original("sparse", "block_array")(blocks))
            residual = changes - h * self.weights @ [numbers_of(slope) for _, slope in pairs]
            correction = factors.solve(residual.ravel()).reshape(changes.shape)
            changes -= correction
            size = abs(correction / (self.atol + self.rtol * abs(y + changes))).max()
            if size <= 1:
                return changes, factors, jacobians
            if not size < before:
                break
            before = size
        raise ArithmeticError("Newton's method did not converge.")

    def error(self, norms: np.ndarray) -> np.ndarray:
        return norms.max(-1)


def _factor(matrix: Any) -> Any:
    """The LU factors of the identity minus a sparse matrix."""
    identity = original("sparse", "eye_array")(matrix.shape[0])
    try:
        return original("sparse.linalg", "splu")((identity - matrix).tocsc())
    except RuntimeError as error:
        raise ArithmeticError(str(error)) from None
