"""Places where a callback switches on a traced value, and how such a place moves.

If an integrand jumps at a point that depends on a parameter, differentiating under the integral
misses the term that the moving point contributes. The same holds for an ODE's right-hand side, and
at a kink for second derivatives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core.boxes import innermost
from xpgrad.dropin.scipy.registry import Function
from xpgrad.dropin.scipy.solvers.calls import numbers_of, tensor_of, undefined
from xpgrad.dropin.scipy.solvers.watching import (
    INNER_SOLVER,
    Branch,
    BranchLog,
    Tangents,
    count_transforms,
    logging_branches,
)
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor
from xpgrad.transforms.custom_root import VectorMap, count_orders, newton_steps, no_derivative
from xpgrad.transforms.grad import grad


class Sample(NamedTuple):
    """One call of a callback. Two samples with equal keys lie on the same smooth piece."""

    at: Any
    value: Tensor
    branches: list[Branch]
    key: tuple[bytes, ...]


def sample(function: Function, at: Any, with_kinks: bool = True) -> Sample:
    with logging_branches(BranchLog(with_kinks)) as log:
        value = function(at)
    return Sample(at, tensor_of(value), log, tuple(branch.piece.tobytes() for branch in log))


class Switch:
    """The first change of branch between two samples, found by bisection to within `width`.

    It has two samples on each side. What is continuous changes less across the narrow gap in the
    middle than over the hundred times wider gaps beside it, whatever its units are.
    """

    def __init__(self, at: Callable[[float], Sample], a: Sample, b: Sample, width: float) -> None:
        low, high = a.at, b.at
        while high - low > width:
            middle = low + 0.4871 * (high - low)  # a round number could be a singular point
            low, high = (middle, high) if at(middle).key == a.key else (low, middle)
        self.at = (low + high) / 2
        self.before, self.left, self.right, self.after = (
            at(self.at + offset * width) for offset in (-200, -2, 2, 200)
        )

    def crossings(self) -> list[tuple[Branch, Branch]]:
        """The ops that changed piece because a traced argument crossed a threshold.

        The arguments of other ops have jumped, as a result of those or of a switch on plain values.
        """
        found = []
        samples = self.left, self.right, self.after
        for i, ops in enumerate(zip(*(x.branches for x in samples), strict=False)):
            if len({(op.name, op.piece.shape) for op in ops}) > 1:
                break
            if np.array_equal(ops[0].piece, ops[1].piece, equal_nan=True):
                continue
            left, right, after = (np.r_[(0.0, *map(_flat, op.args))] for op in ops)
            beside = _largest(after - right)
            if self.before.key == self.left.key:  # max(a - t, 0) moves on this side only
                before = np.r_[(0.0, *map(_flat, self.before.branches[i].args))]
                beside = max(beside, _largest(left - before))
            if ops[0].name == INNER_SOLVER or not _largest(right - left) > beside:
                found.append(ops[:2])
        return found

    def is_harmless(self, tangents: Tangents) -> bool:
        """Whether the derivatives that are wanted do not depend on how the switch moves."""
        values = stack([x.value for x in (self.before, self.left, self.right, self.after)])
        rows = tangents.derivatives(values, below_order=orders_wanted(values))
        before, left, right, after = rows.swapaxes(0, 1)
        size, beside = np.maximum(abs(before), abs(after)), abs(left - before) + abs(after - right)
        is_bounded = np.maximum(abs(left), abs(right)) <= 1.05 * size
        is_continuous = is_bounded & (abs(right - left) <= beside / 2 + 1e-12 * size)
        return bool(is_continuous.all()) or not self.crossings()


def orders_wanted(x: Tensor) -> int:
    """A threshold may be traced by a transform that does not trace x itself."""
    return max(count_orders(x, on_the_tape=1), count_transforms())


def _flat(value: Any) -> np.ndarray:
    return np.ravel(innermost(value))


def _largest(x: np.ndarray) -> float:
    return np.nanmax(abs(x))


def shift_of_zero(margin: VectorMap, source: Tensor) -> Tensor:
    """How far the zero of `margin(shift)` moves from 0: a value of 0, with derivatives."""
    zero = tensor_of(0.0)
    with no_grad():
        slope = float(numbers_of(grad(margin)(zero)))
    if slope == 0 or not np.isfinite(slope):
        reason = "The time of an event has no derivative where its function has a slope of zero."
        return undefined(zero, source, reason)
    return newton_steps(margin, zero, lambda residual: residual / slope)


def drift(slope: Callable[[Any, Any], Tensor], y: Any, shift: Tensor) -> Any:
    """Follow y' = slope(elapsed, y) for the time `shift`, whose value is 0.

    A method of order k gets k derivatives by `shift` exactly right. Euler's needs no derivative of
    `slope`, which may then be compiled code.
    """
    if not (orders := count_orders(shift)):
        return y
    first = slope(0.0, y)
    if orders == 1:
        return y + shift * first
    if count_orders(shift, on_the_tape=1) > 4:
        raise no_derivative("only four orders of derivative by a time or a bound are available")
    second = slope(shift / 2, y + shift / 2 * first)
    third = slope(shift / 2, y + shift / 2 * second)
    return y + shift / 6 * (first + 2 * second + 2 * third + slope(shift, y + shift * third))
