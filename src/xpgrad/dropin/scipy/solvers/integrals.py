"""`quad` and `quad_vec`. `dblquad`, `tplquad` and `nquad` are Python code that calls `quad`.

The range is split wherever the integrand switches on a traced value. On each smooth piece,
Leibniz's rule gives the derivative: the integral of the integrand's derivative, plus a term for
each end that moves.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core.boxes import innermost
from xpgrad.dropin.scipy.registry import Function
from xpgrad.dropin.scipy.solvers.calls import SolverCall, numbers_of, rule, tensor_of
from xpgrad.dropin.scipy.solvers.quadrature import Gauss, Quadpack, Quadrature
from xpgrad.dropin.scipy.solvers.switches import Sample, Switch, drift, sample, shift_of_zero
from xpgrad.dropin.scipy.solvers.watching import Branch, log_inner_solve, tracking_tangents
from xpgrad.dropin.unwrapping import as_number
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.tensor import Tensor, wrap
from xpgrad.transforms.custom_root import count_orders, no_derivative, perturbation

# For each op, a function of its arguments that is constant on the threshold between two pieces.
_MARGINS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("greater", "greater_equal", "less", "less_equal"), np.subtract),
    **dict.fromkeys(("maximum", "minimum"), np.subtract),
    **dict.fromkeys(("floor_divide", "remainder"), np.divide),
    **dict.fromkeys(("abs", "ceil", "floor", "relu", "round", "sign", "signbit", "trunc"), np.real),
}


class End(NamedTuple):
    """One end of a piece. `shift` has the value 0, and the derivatives of the end's position."""

    at: float
    shift: Tensor

    @classmethod
    def of(cls, position: Any) -> "End":
        at = float(numbers_of(position := tensor_of(position).reshape(())))
        return cls(at, perturbation(position) if np.isfinite(at) else tensor_of(0.0))

    @property
    def moves(self) -> bool:
        return count_orders(self.shift) > 0


class Integrand:
    """A function of one number, with the samples that have been taken of it."""

    def __init__(self, function: Function, quadrature: Quadrature) -> None:
        self.function, self.quadrature = function, quadrature
        self.samples: dict[float, Sample] = {}

    def __call__(self, t: float, *args: Any) -> Tensor:
        if t not in self.samples:
            self.samples[t] = sample(self.function, t)
        return self.samples[t].value

    def branches(self) -> list[Branch]:
        return [branch for x in self.samples.values() for branch in x.branches]

    def shifted(self, t: float, shift: Any) -> Sample:
        return sample(self.function, as_number(tensor_of(t + shift)))

    def integral(self, a: Any, b: Any, points: Any = ()) -> Any:
        """A tensor with the derivatives of the integral. Its value is of no use."""
        low, high = sorted(ends := (End.of(a), End.of(b)), key=lambda end: end.at)
        inner = [end for end in map(End.of, points) if low.at < end.at < high.at]
        ends_in_order = [low, *sorted(inner, key=lambda end: end.at), high]
        total = sum(itertools.starmap(self.piece, itertools.pairwise(ends_in_order)))
        log_inner_solve(frozenset(x.key for x in self.samples.values()), self.branches()[:1])
        return total if low is ends[0] else -total

    def piece(self, low: End, high: End) -> Any:
        inside: Any = 0.0
        if (split := self._switch(low.at, high.at)) is None and low.at < high.at:
            if not (self._is_regular(low, high) and self._is_regular(high, low)):
                return self._with_fixed_ends(low, high)
            inside = self.quadrature(self, low.at, high.at)
            split = self._switch(low.at, high.at)  # among the samples that this has added
        if split is not None:
            return self.piece(low, split) + self.piece(split, high)
        if inside is None:
            raise no_derivative("the integral of the integrand's derivative did not converge")
        return inside + self._swept(high, low) - self._swept(low, high)

    def _swept(self, end: End, other: End) -> Any:
        """The area that a moving end sweeps. The integrand is taken just inside the piece."""
        t = _towards(end.at, other.at, 1e-12)
        return drift(lambda shift, _: self.shifted(t, shift).value, 0.0, end.shift)

    def _is_regular(self, end: End, other: End) -> bool:
        """Whether the integrand and its derivatives have finite limits at an end that moves."""
        if not end.moves:
            return True
        places = [_towards(end.at, other.at, fraction) for fraction in (1e-12, 1e-5, 0.4871)]
        try:
            with tracking_tangents() as tangents:
                values = stack([sample(self.function, t).value for t in places])
                nearest, near, far = tangents.derivatives(values).swapaxes(0, 1)
        except (ArithmeticError, ValueError):
            return False
        return bool((abs(nearest - near) <= 1e-3 * (abs(near) + abs(far))).all())

    def _with_fixed_ends(self, low: End, high: End) -> Any:
        """Change to a variable in which the ends stand still, and so does a singularity at one."""
        start = low if np.isfinite(low.at) else high
        stretch = (high.shift - low.shift) / (high.at - low.at)

        def moved(u: Any) -> Tensor:
            t = u + start.shift + (u - start.at) * stretch
            return tensor_of(self.function(as_number(t))) * (1 + stretch)

        return Integrand(moved, self.quadrature.by_leaves()).integral(low.at, high.at)

    def _switch(self, low: float, high: float) -> End | None:
        """A place between `low` and `high` where the samples change branch, if there is one."""
        if not any(x.key for x in self.samples.values()) or low == high:
            return None
        first, last = (
            _towards(a, b, 1e-9) if np.isfinite(a) else a for a, b in ((low, high), (high, low))
        )
        for t in filter(np.isfinite, (first, last)):  # the quadrature's nodes stop short of these
            self(t)
        inside = [self.samples[t] for t in sorted(self.samples) if first <= t <= last]
        changes = [(a, b) for a, b in itertools.pairwise(inside) if a.key != b.key]
        if not changes:
            return None
        a, b = changes[len(changes) // 2]
        with tracking_tangents() as tangents:
            width = 1e-14 * max(abs(a.at), abs(b.at), b.at - a.at)
            switch = Switch(functools.partial(sample, self.function), a, b, width)
            if switch.is_harmless(tangents):
                return End.of(switch.at)
            shifts = [x for pair in switch.crossings() for x in self._shifts(switch.left, *pair)]
            rows = tangents.derivatives(stack(shifts))
        if not np.allclose(rows, rows[:, :1], 1e-6, 1e-9 * abs(rows).max()):
            raise no_derivative("two switches of the integrand meet, and move in different ways")
        return End(switch.at, shifts[0])

    def _shifts(self, near: Sample, left: Branch, right: Branch) -> list[Tensor]:
        """How the threshold moves, for each element of the op that crosses one."""

        def is_alike(op: Branch) -> bool:
            pairs = zip(map(innermost, op.args), map(innermost, left.args), strict=False)
            is_same_op = (op.name, op.piece.shape) == (left.name, left.piece.shape)
            return is_same_op and all(np.allclose(a, b, 1e-12, 1e-13, True) for a, b in pairs)

        places = [op is left for op in near.branches if is_alike(op)]

        def margin(index: tuple[int, ...], shift: Tensor) -> Tensor:
            """With a traced t the integrand logs more ops, so find this one by its arguments."""
            alike = list(filter(is_alike, self.shifted(near.at, shift).branches))
            if len(alike) != len(places) or left.name not in _MARGINS:
                raise no_derivative(
                    f"the integrand jumps at a traced place (in {left.name}). Make that place a "
                    "bound of the integral"
                )
            args = (x if np.isscalar(x) else wrap(x) for x in alike[places.index(True)].args)
            return _MARGINS[left.name](*args)[index]

        changed = map(tuple, np.argwhere(left.piece != right.piece).tolist())
        return [shift_of_zero(functools.partial(margin, i), near.value) for i in changed]


def _towards(end: float, other: float, fraction: float) -> float:
    """A point this fraction of the way from one end to the other, and clear of rounding errors."""
    length = abs(other - end) if np.isfinite(other) else 1 + abs(end)
    return end + float(np.sign(other - end)) * min(fraction * length + 1e-13 * abs(end), length / 2)


def _weighted(call: SolverCall, f: Function) -> Function:
    """The integrand times `quad`'s weight function."""
    kind, wvar, a, b = call["weight"], call["wvar"], call["a"], call["b"]
    if kind == "cauchy":
        raise call.no_derivative_error(
            "the pole, a bound or a switch of a principal value is traced"
        )
    if kind in ("cos", "sin"):
        return lambda t: tensor_of(f(t)) * getattr(np, kind)(wvar * t)

    def weighted(t: Any) -> Tensor:
        value = tensor_of(f(t)) * (t - a) ** wvar[0] * (b - t) ** wvar[1]
        value = value * np.log(t - a) if kind in ("alg-loga", "alg-log") else value
        return value * np.log(b - t) if kind in ("alg-logb", "alg-log") else value

    return weighted


@rule("integrate")
def quad(call: SolverCall) -> Any:
    if not callable(call["func"]):  # a LowLevelCallable
        call.has_rule = False
        return call.solve()
    quadrature = Quadpack(call)
    integrand = Integrand(call.callback(), quadrature)
    value, *rest = call.solve(func=integrand)
    call.note_branches(integrand.branches())
    if call.source is None:
        return value, *rest
    limits = [tensor_of(call[name]) for name in ("a", "b", "wvar") if call[name] is not None]
    if call["weight"] is None:
        pass
    elif any(map(count_orders, limits)) or len({x.key for x in integrand.samples.values()}) > 1:
        integrand = Integrand(_weighted(call, call.callback()), quadrature)
    else:
        quadrature.options |= {name: call.plain(call[name]) for name in ("weight", "wvar")}
    total = integrand.integral(call["a"], call["b"], call.get("points", ()))
    return as_number(value + perturbation(tensor_of(total)).sum()), *rest


@rule("integrate")
def quad_vec(call: SolverCall) -> Any:
    with tracking_tangents() as tangents:
        integrand = Integrand(call.callback(), Gauss(call, tangents))
        value, *rest = call.solve(f=integrand, workers=1)
        call.note_branches(integrand.branches())
        if call.source is not None:
            total = integrand.integral(call["a"], call["b"], call.get("points", ()))
            value = value + perturbation(tensor_of(total))
    return value, *rest
