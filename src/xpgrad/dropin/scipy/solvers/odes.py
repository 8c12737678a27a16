"""`solve_ivp` and `odeint`.

SciPy's solver gives the values. For the derivatives, the ODE is integrated again on traced values,
with plain step sizes that hold both the solution and its sensitivities to the user's tolerances.
Forward mode through those steps solves the sensitivity equations, and reverse mode their adjoint.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from xpgrad.autodiff.reverse import next_order
from xpgrad.dropin.scipy.registry import Function
from xpgrad.dropin.scipy.solvers.calls import SolverCall, numbers_of, rule, tensor_of, traced_like
from xpgrad.dropin.scipy.solvers.native_odes import NativeField
from xpgrad.dropin.scipy.solvers.ode_steps import DEGREE, DormandPrince, Method, Radau, Step
from xpgrad.dropin.scipy.solvers.switches import (
    Sample,
    Switch,
    drift,
    orders_wanted,
    sample,
    shift_of_zero,
)
from xpgrad.dropin.scipy.solvers.watching import BranchLog, Tangents, tracking_tangents
from xpgrad.dropin.unwrapping import as_number
from xpgrad.tensors.functions.manipulation import broadcast_to, concat, stack
from xpgrad.tensors.tensor import Tensor
from xpgrad.transforms.custom_root import count_orders, no_derivative, perturbation

CALLS_PER_STEP = 24  # one step spans at most this many of SciPy's calls, to miss no narrow pulse
MAX_REFINEMENTS = 12
MAX_STEPS = 100_000  # beyond SciPy's own number of calls
_JUMP = (
    "near t = {:.6g} the right-hand side (or its slope, for a second derivative) jumps where a "
    "traced time or state crosses a threshold. Stop there with solve_ivp's `events` or `t_span`, "
    "and start again with the other right-hand side"
)


class Run(NamedTuple):
    """What is known of SciPy's run: where it called the function, and its default tolerances."""

    times: list[float]
    is_stiff: bool
    rtol: float
    atol: float
    native: NativeField | None


class Point(NamedTuple):
    t: float
    y: Tensor
    key: tuple[bytes, ...]  # the branches that the right-hand side took there


class RightHandSide:
    """The user's function f(t, y) on traced values. It notes where it was called."""

    def __init__(self, function: Function, start: float, end: float) -> None:
        margin = min(1e-13 * max(abs(start), abs(end)), abs(end - start) / 2)
        self.span = min(start, end) + margin, max(start, end) - margin  # f may jump at either end
        self.function, self.with_kinks = function, False
        self.points: list[Point] = []

    def sample(self, t: float, y: Tensor, shift: Any = 0.0) -> Sample:
        time = float(min(max(t, self.span[0]), self.span[1])) + shift
        time = as_number(time) if isinstance(time, Tensor) else time
        return sample(lambda t: self.function(t, y.copy()), time, self.with_kinks)

    def __call__(self, t: float, y: Tensor, shift: Any = 0.0) -> Tensor:
        found = self.sample(t, y, shift)
        if count_orders(y):
            self.points.append(Point(t, y, found.key))
        slope = found.value.astype(y.dtype, copy=False)
        return slope if slope.shape == y.shape else broadcast_to(slope.reshape(-1), y.shape)

    def drift(self, t: float, y: Tensor, shift: Tensor) -> Tensor:
        return drift(lambda elapsed, state: self(t, state, elapsed), y, shift)

    def on_line(self, start: Point, end: Point, x: float) -> Sample:
        x = min(max(x, 0.0), 1.0)
        t, y = start.t + x * (end.t - start.t), start.y + x * (end.y - start.y)
        return self.sample(t, y)._replace(at=x)

    def check_step(self, start: Point, tangents: Tangents, skipped: float) -> None:
        """Raise if a traced value makes the function jump between `start` and a later point."""
        for end in {point.key: point for point in self.points if point.key != start.key}.values():
            at = functools.partial(self.on_line, start, end)
            left, right = at(skipped), at(1.0)
            while left.key != right.key and left.at < 1:
                if not (switch := Switch(at, left, right, 1e-8)).is_harmless(tangents):
                    raise no_derivative(_JUMP.format(start.t + switch.at * (end.t - start.t)))
                left = switch.after


class Trajectory:
    """The traced solution, as a polynomial for each step."""

    def __init__(
        self, call: SolverCall, function: Function, t0: Tensor, end: float, run: Run
    ) -> None:
        assert call.source is not None
        y0 = tensor_of(call["y0"]).reshape(-1)
        y0 = y0.astype(np.result_type(y0.dtype, float))
        self.start, self.end = float(numbers_of(t0)), float(end)
        self.direction = 1.0 if end >= self.start else -1.0
        self.rtol = np.maximum(numbers_of(call.get("rtol", run.rtol)), 1e-13)
        self.atol = numbers_of(call.get("atol", run.atol)) + 1e-300
        self.max_step = call.plain(call.get("max_step", call.get("hmax"))) or np.inf
        self.scipy_times = np.unique(self.direction * np.r_[run.times, end])
        f = self.f = RightHandSide(function, self.start, self.end)
        with tracking_tangents() as self.tangents:
            y0, before = traced_like(y0, call.source), next_order()
            f.with_kinks = orders_wanted(y0 + (slope := f(self.start, y0))) > 1
            if native := run.native:  # op by op, each of SciPy's calls costs at least one like this
                native.history.work += (before - next_order()) * len(run.times)
            # From rest, sign(v) jumps in the first instant. That matters only if the start moves.
            self.skipped = 0.0 if count_orders(t0) else 1e-6
            y0 = f.drift(self.start, y0, -perturbation(t0))
            if native and native.is_hot() and not run.is_stiff:
                if self._integrate_natively(native, traced_like(y0, slope)):
                    return
                native.back_off()
            self._integrate(y0, run.is_stiff)

    def _integrate_natively(self, native: NativeField, y: Tensor) -> bool:
        """Take steps about as long as SciPy's, and split those whose error is too large.

        A right-hand side that may jump at a traced value needs `check_step`, and so is refused.
        """
        start, end = self.direction * self.start, self.direction * self.end
        inner = self.scipy_times[(start < self.scipy_times) & (self.scipy_times < end)]
        grid, refused = np.r_[start, inner[5::6], end], BranchLog(self.f.with_kinks).names
        if start == end or y.dtype != float:
            return False
        parts = np.ceil(np.diff(grid) / min(self.max_step, (end - start) / 16))
        for _ in range(MAX_REFINEMENTS):
            if (ends := np.r_[0, np.cumsum(parts)])[-1] > 4 * len(inner) + 1000:
                return False
            grid = np.unique(np.interp(np.arange(ends[-1] + 1), ends, grid))
            if (stages := native.stages(self.direction * grid, self.f.span, y, refused)) is None:
                return False
            found = DormandPrince.summary() @ stages
            rows = self.tangents.derivatives(found)[:, :, DEGREE + 1 :]
            if not np.isfinite(errors := self._errors(DormandPrince(), rows)).all():
                return False
            if errors.max() <= 1:
                self.times, self.polynomials = self.direction * grid, found[:, : DEGREE + 1]
                return True
            parts = np.where(errors > 0.5, np.ceil(np.clip(errors**0.25, 2, 16)), 1)
        return False

    def _longest_step(self, t: float, calls: int = CALLS_PER_STEP) -> float:
        ahead = int(np.searchsorted(self.scipy_times, self.direction * t, "right")) + calls
        reach = self.scipy_times[min(ahead, len(self.scipy_times) - 1)] - self.direction * t
        return min(reach, self.max_step, abs(self.end - t))

    def _integrate(self, y: Tensor, is_stiff: bool) -> None:
        t, f, length = self.start, self.f, self._longest_step(self.start, CALLS_PER_STEP // 2)
        slope, times, polynomials = f(t, y), [t], list[Tensor]()
        y = traced_like(y, slope)
        if not numbers_of(slope).any():  # at rest, SciPy's steps say nothing about the time scale
            self.max_step = min(self.max_step, abs(self.end - t) / 16)
        start, was_rejected = Point(t, y, f.sample(t, y).key), False
        while t != self.end:
            extra = len(times) - len(self.scipy_times)
            # At rest SciPy notices no stiffness, but the sensitivities may then need many steps.
            is_stiff = (is_stiff or extra > 1000) and y.dtype.kind != "c"
            method: Method = Radau(self.rtol, self.atol) if is_stiff else DormandPrince()
            shortest = 1e-14 * max(abs(t), 1e-6 * abs(self.end - self.start))
            length = max(min(length, self._longest_step(t)), shortest)
            after = self.end if length >= abs(self.end - t) else t + self.direction * length
            f.points.clear()
            step, error = self._try(method, t, y, slope, after - t)
            if extra > MAX_STEPS or (step is None and length == shortest):
                raise no_derivative(f"its sensitivities could not be integrated past t = {t:.6g}")
            if step is not None and (error <= 1 or length == shortest):
                last = f.points[-1]
                f.check_step(start, self.tangents, self.skipped if len(times) == 1 else 0.0)
                polynomials.append(step.polynomial())
                t, y, slope, start = after, step.y, step.slope, last
                times.append(t)
            growth = 0.9 * max(error, 1e-10) ** (-1 / method.order)
            length *= np.clip(growth, 0.2, 1 if was_rejected else 5)
            was_rejected = error > 1
        if not polynomials:
            times, polynomials = [t, t + 1], [concat([y[None], np.zeros((DEGREE, len(y)))])]
        self.times, self.polynomials = np.array(times), stack(polynomials)

    def _try(
        self, method: Method, t: float, y: Tensor, slope: Tensor, h: float
    ) -> tuple[Step | None, float]:
        """A step, and the largest error in its value or a derivative, relative to the tolerance."""
        try:
            step = method.step(self.f, t, y, slope, h)
        except (ArithmeticError, ValueError):  # a long step may leave the function's domain
            return None, np.inf
        rows = self.tangents.derivatives(concat([y[None], step.y[None], step.errors]))
        if not np.isfinite(rows[0]).all():
            return None, np.inf
        return step, self._errors(method, np.where(np.isfinite(rows), rows, 0)[:, None])[0]

    def _errors(self, method: Method, rows: np.ndarray) -> np.ndarray:
        """The axes are the derivative, the step, the row (y, the new y, errors) and the state."""
        size = abs(rows[:, :, :2]).max(2, keepdims=True)
        scale = self.atol + self.rtol * size + 1e-16 * size.max((0, 3), keepdims=True)
        return method.error(np.sqrt(np.mean(abs(rows[:, :, 2:] / scale) ** 2, -1))).max(0)

    def interpolate(self, t: Tensor) -> Tensor:
        """The state at each of the times, in rows."""
        forwards = self.direction * self.times[1:-1]
        steps = np.searchsorted(forwards, self.direction * numbers_of(t))
        x = ((t - self.times[steps]) / np.diff(self.times)[steps])[:, None]
        coefficients = self.polynomials[steps]
        y = coefficients[:, DEGREE]
        for power in reversed(range(DEGREE)):
            y = y * x + coefficients[:, power]
        return y

    def at(self, t: np.ndarray, shifts: dict[int, Tensor]) -> Tensor:
        """The derivatives of the state at the times t, of which those in `shifts` move."""
        y = self.interpolate(tensor_of(t))
        for i, shift in shifts.items():
            y[i] = self.f.drift(t[i], y[i].copy(), shift)
        return perturbation(y)

    def event_shift(self, event: Function, t: float) -> Tensor:
        y = self.interpolate(tensor_of([t]))[0]

        def margin(shift: Tensor) -> Tensor:
            return tensor_of(event(as_number(t + shift), self.f.drift(t, y, shift).copy())).sum()

        return shift_of_zero(margin, y)


class DenseOutput:
    """What `solve_ivp` returns as `sol`."""

    def __init__(self, plain: Any, trajectory: Trajectory, ts: Tensor) -> None:
        self._plain, self._trajectory = plain, trajectory
        self.ts, self.t_min, self.t_max = ts, ts.min(), ts.max()

    def __call__(self, t: Any) -> Tensor:
        values, times = self._plain(numbers_of(t)), tensor_of(t).reshape(-1)
        return values + perturbation(self._trajectory.interpolate(times)).T.reshape(values.shape)


def _shifts(times: Tensor) -> dict[int, Tensor]:
    """For each traced time, a zero that has its derivatives."""
    return dict(enumerate(perturbation(times))) if count_orders(times) else {}


def _with_shifts(times: np.ndarray, shifts: dict[int, Tensor]) -> Any:
    moving = tensor_of(times)
    for i, shift in shifts.items():
        moving[i] = moving[i] + shift
    return moving if count_orders(moving) else times


def _for_scipy(
    call: SolverCall,
    args: tuple[Any, ...],
    times: list[float],
    place: int,
    native: NativeField | None,
) -> Function:
    """The right-hand side with plain `args`, which is much faster. Argument `place` is the time."""
    numbers = tuple(call.plain(x) if isinstance(x, Tensor) else x for x in args)
    plain = call.plain(call.callback(args=numbers))

    def function(*given: Any) -> Any:
        nonlocal plain, native
        if native and times and call.source is not None:  # the first call has checked the result
            plain, native = native.for_scipy(plain, given[1 - place]), None
        times.append(given[place])
        return plain(*given[:2])

    return function


@rule("integrate")
def solve_ivp(call: SolverCall) -> Any:
    args, times = tuple(call["args"]) if np.iterable(call["args"]) else (), list[float]()
    native = None if call["vectorized"] else NativeField(call[0], args, True)
    # An event's function could change what the right-hand side reads.
    plain = _for_scipy(call, args, times, 0, None if call["events"] is not None else native)
    found, f = call.solve("fun", fun=plain), call.callback(args=args)
    if call.source is None:
        return found
    if not found.success:
        raise no_derivative(f"the solver failed: {found.message.rstrip('.')}")
    t0, t1 = map(tensor_of, call["t_span"])
    end, end_shift = float(numbers_of(t1)), perturbation(t1)
    if found.status == 1:  # a terminal event
        end = max(np.concatenate(found.t_events), key=lambda t: abs(t - numbers_of(t0)))
    function = (lambda t, y: f(t, y[:, None])) if call["vectorized"] else f
    trajectory = Trajectory(call, function, t0, end, Run(times, found.njev > 0, 1e-3, 1e-6, native))
    events = call.get("events", ())
    for k, event in enumerate([events] if callable(events) else events):
        if len(times := found.t_events[k]):
            condition = call.callback(event, args)
            shifts = {i: trajectory.event_shift(condition, t) for i, t in enumerate(times)}
            found.t_events[k] = _with_shifts(times, shifts)
            found.y_events[k] = found.y_events[k] + trajectory.at(times, shifts)
            if found.status == 1 and times[-1] == end:
                end_shift = shifts[len(times) - 1]
    ends = {0: perturbation(t0), -1: end_shift}
    shifts = ends if call["t_eval"] is None else _shifts(tensor_of(call["t_eval"])[: len(found.t)])
    if len(found.t):
        found.y = found.y + trajectory.at(found.t, shifts).T
        found.t = _with_shifts(found.t, shifts)
    if found.sol is not None:
        found.sol = DenseOutput(found.sol, trajectory, _with_shifts(found.sol.ts, ends))
    return found


@rule("integrate")
def odeint(call: SolverCall) -> Any:
    f, times = call.callback(), list[float]()
    native = NativeField(call[0], call["args"], bool(call["tfirst"]))
    plain = _for_scipy(call, call["args"], times, 0 if call["tfirst"] else 1, native)
    y, info = call.solve("func", func=plain, full_output=True)
    if call.source is not None:
        if times and info["message"] != "Integration successful.":
            raise no_derivative(f"the solver failed: {info['message'].rstrip('.')}")
        function, t = f if call["tfirst"] else lambda t, y: f(y, t), tensor_of(call["t"])
        run = Run(times, bool(times) and info["nje"][-1] > 0, 1.49e-8, 1.49e-8, native)
        trajectory = Trajectory(call, function, t[0], numbers_of(t)[-1], run)
        y = y + trajectory.at(numbers_of(t), _shifts(t))
    return (y, info) if call["full_output"] else y
