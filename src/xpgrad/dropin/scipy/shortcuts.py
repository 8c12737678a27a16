"""Derivatives at the special values where SciPy's Python code takes a shortcut.

`skewnorm.logpdf(x, a)` returns the normal density if a == 0: the right value, but without its
derivative by a. So when a comparison inside SciPy finds a tie, the call's derivative is checked
against plain runs beside the point. If the two differ, the derivative becomes the limit of those
at nearby points, where SciPy takes its general path.
"""

import functools
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from xpgrad.autodiff.modes import running
from xpgrad.core.boxes import Box, Value, innermost, is_number
from xpgrad.core.capture_api import capturing
from xpgrad.core.dtypes import dtype_of, is_inexact
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import reraise_sticky, sticky
from xpgrad.dropin.scipy.derivative_limits import (
    OneSidedLimit,
    best_nodes,
    one_sided_limit,
    weights_at_zero,
)
from xpgrad.dropin.scipy.nested_arrays import arrays_in, with_arrays
from xpgrad.dropin.unwrapping import concrete_value, has_numbers
from xpgrad.ops import pointwise as ops
from xpgrad.ops.checks import anywhere
from xpgrad.ops.elementary import absolute
from xpgrad.tensors.functions.elementwise import where
from xpgrad.tensors.tensor import Tensor, as_tensor
from xpgrad.tensors.to_python import is_followed
from xpgrad.transforms.custom_root import count_orders
from xpgrad.transforms.grad import jvp

Function = Callable[..., Any]
Direction = dict[int, np.ndarray]  # how each input moves, by its position among the call's arrays

_CALLBACKS = (FunctionType, MethodType, functools.partial)
SMALL = 1e-4  # a number below this may count as zero...
MAX_TOLERANCE = 1e-2  # ...when it is compared with one below this


class TieWatcher:
    """Notes whether a comparison met equal numbers, or a number below a small tolerance."""

    def __init__(self, found: bool = False) -> None:
        self.found = found

    def __call__(self, a: Value, b: Value) -> None:
        if (
            self.found
            or a is b
            or not any(is_inexact(dtype_of(x)) for x in (a, b) if not is_number(x))
        ):
            return
        self.found = True  # so that the comparisons below are not watched
        if isinstance(b, Box) and not isinstance(a, Box):
            a, b = b, a  # the tolerance is the constant
        if capturing.get() is None:  # a capture needs the boxes, to guard the answer
            a, b = innermost(a), innermost(b)
        size = absolute(b)
        is_tie = ops.logical_and(ops.equal(a, b), ops.less(size, np.inf))
        is_small = ops.logical_and(ops.less(absolute(a), SMALL), ops.less(size, MAX_TOLERANCE))
        is_tie = ops.logical_or(is_tie, ops.logical_and(is_small, ops.greater(size, 0)))
        self.found = anywhere(is_tie, only_to_refuse=True)

    def run(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        token = ops.comparison_watcher.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            ops.comparison_watcher.reset(token)


def call_scipy(
    original: Function, rewritten: Function, args: Any, kwargs: dict[str, Any], first: int = 0
) -> Any:
    """Run the rewritten function. The outermost call that takes no callback is the one checked,
    by each of its numeric inputs from the `first` on."""
    has_callback = any(type(x) in _CALLBACKS for x in (*args, *kwargs.values()))
    if has_callback or original.__name__ == "__init__" or ops.comparison_watcher.get() is not None:
        return rewritten(*args, **kwargs)
    watcher, arguments, state = TieWatcher(), (args, kwargs), None
    if original.__name__ in ("rvs", "sample"):  # keep the generators as they are before the draws
        arguments, state = with_arrays(arguments, arrays_in(arguments)), np.random.get_state()
    result = watcher.run(rewritten, args, kwargs)
    if not watcher.found:
        return result
    return TiedCall(original, rewritten, arguments, result, state).checked_result(first)


def _is_differentiated(x: object) -> bool:
    return isinstance(x, Tensor) and is_inexact(x.dtype) and is_followed(x)


def _in_double(x: Any) -> Any:
    return x.astype(np.result_type(x.dtype, float)) if _is_differentiated(x) else x


class TiedCall:
    """A call of SciPy's in which a comparison found a tie."""

    def __init__(
        self, original: Function, rewritten: Function, arguments: Any, result: Any, state: Any
    ) -> None:
        self.original, self.rewritten, self.random_state = original, rewritten, state
        self.arguments, self.result = arguments, result
        self.inputs, self.outputs = arrays_in(arguments), arrays_in(result)
        self.floats = [
            i
            for i, y in enumerate(self.outputs)
            if is_inexact(np.result_type(getattr(y, "dtype", y)))
        ]
        # The second derivative is checked only if a second transform, or the tape, can ask for it.
        orders = map(count_orders, filter(_is_differentiated, self.inputs))
        self.orders = 1 if len(running.get()) == 1 and max(orders, default=1) <= 1 else 2

    def checked_result(self, first: int) -> Any:
        traced = [i for i, x in enumerate(self.inputs) if i >= first and _is_differentiated(x)]
        if not traced or not self.floats:
            return self.result
        if capturing.get() is not None or not all(map(has_numbers, self.inputs)):
            raise self._error("that cannot be checked under vmap or xg.compile")
        self.numbers = [concrete_value(_in_double(x)) for x in self.inputs]
        state = np.random.get_state()
        try:
            with np.errstate(all="ignore"):
                return self._corrected(traced)
        finally:
            np.random.set_state(state)

    def _corrected(self, traced: list[int]) -> Any:
        expected = self._flat([concrete_value(y) for y in self.outputs])
        at_zero = self._plain({}, 0.0, expected.size)
        if not np.allclose(at_zero, expected, rtol=1e-3, atol=1e-6, equal_nan=True):
            return self.result  # the call is random, or changes its arguments
        directions = [{i: _direction(self.numbers[i], i)} for i in traced]
        if self.orders > 1 and len(traced) > 1:  # only a mixed derivative may be wrong
            directions.append({i: move for each in directions for i, move in each.items()})
        for direction in directions:
            if sides := self._contradiction(direction, at_zero):
                return self._from_limit(direction, sides)
        return self.result

    def _contradiction(self, direction: Direction, at_zero: np.ndarray) -> list[OneSidedLimit]:
        """The sides to take a limit from, if they differ from us where there is no kink."""
        ours, sides, differs = self._our_derivatives(direction, at_zero.size), [], []
        for sign in (1, -1):
            side = one_sided_limit(lambda t: self._plain(direction, t, at_zero.size), at_zero, sign)
            agrees = (
                abs(ours - side.derivatives[: self.orders]) <= side.uncertainty[: self.orders]
            ).all(0)
            if np.all(agrees | ~np.isfinite(at_zero)):
                return []
            sides.append(side)
            differs.append(~agrees & ~np.isnan(side.relative_error))
        gap = abs(sides[0].derivatives - sides[1].derivatives)
        is_kink = (gap > sides[0].uncertainty + sides[1].uncertainty)[: self.orders].any(0)
        right, left = (side.derivatives[0].real for side in sides)
        # A kink that rises on both sides, or falls on both, cannot have the derivative 0.
        is_kink &= (ours[0] != 0) | (right * left <= 0) | ~(differs[0] & differs[1])
        is_wrong = (differs[0] | differs[1]) & ~is_kink
        if not is_wrong.any():
            return []
        if not (usable := [side for side in sides if side.is_accurate[is_wrong].all()]):
            raise self._error("for which xpgrad has no rule")
        return usable

    def _from_limit(self, direction: Direction, sides: list[OneSidedLimit]) -> Any:
        """The result's own values, with derivatives that are extrapolated from nearby points."""
        inputs = list(map(_in_double, self.inputs))
        totals: dict[int, Any] = dict.fromkeys(self.floats, 0.0)
        nodes, accurate = best_nodes(sides), np.all([side.is_accurate for side in sides], axis=0)
        for t, weight in zip(nodes, weights_at_zero(nodes), strict=True):
            args, kwargs = self._moved(inputs, direction, t)
            outputs = arrays_in(
                call_scipy(self.original, self.rewritten, args, kwargs, max(direction) + 1)
            )
            totals = {i: total + weight * outputs[i] for i, total in totals.items()}
        outputs, start = list(self.outputs), 0
        for i, total in totals.items():
            old, total = as_tensor(outputs[i]), as_tensor(total)
            is_accurate = accurate[start : start + old.size].reshape(old.shape)
            start += old.size
            if _is_differentiated(total):
                new = old.detach() + (total - total.detach())
                new = new if is_accurate.all() else where(is_accurate, new, old)
                outputs[i] = new.astype(old.dtype, copy=False)
        return with_arrays(self.result, outputs)

    def _moved(self, inputs: list[Any], direction: Direction, t: Any) -> Any:
        """The arguments for another run, moved along the direction, with the same random draws."""
        if self.random_state is not None:
            np.random.set_state(self.random_state)
        moved = [x + t * direction[i] if i in direction else x for i, x in enumerate(inputs)]
        return with_arrays(self.arguments, moved)

    def _flat(self, outputs: list[Any]) -> np.ndarray:
        return np.concatenate([np.ravel(outputs[i]) for i in self.floats])

    def _plain(self, direction: Direction, t: float, size: int) -> np.ndarray:
        """SciPy's own result beside the point, or NaN outside the function's domain."""
        args, kwargs = self._moved(self.numbers, direction, t)
        try:
            return self._flat(arrays_in(self.original(*args, **kwargs))).reshape(size)
        except Exception:
            return np.full(size, np.nan)

    def _our_derivatives(self, direction: Direction, size: int) -> np.ndarray:
        def along(t: Tensor) -> list[Tensor]:
            moved = self._moved(self.numbers, direction, t)
            outputs = arrays_in(TieWatcher(found=True).run(self.rewritten, *moved))
            return [as_tensor(outputs[i]) for i in self.floats]

        def first(t: Any) -> list[Tensor]:
            return jvp(along, (t,), (1.0,))[1]

        try:
            with reraise_sticky():  # an error in this trial is not the user's
                rows = [first(0.0)] if self.orders == 1 else jvp(first, (0.0,), (1.0,))
        except GradientError:
            return np.full((self.orders, size), np.nan)
        return np.stack(
            [np.concatenate([np.ravel(concrete_value(y)) for y in row]) for row in rows]
        )

    def _error(self, why: str) -> Exception:
        message = (
            f"scipy's {self.original.__qualname__} takes a shortcut {why}, because a value that is "
            "being differentiated equals a special one, such as 0. Start a little away from it."
        )
        return sticky(GradientError(message))


def _direction(x: Any, seed: int) -> Any:
    """A move that separates equal elements and stays in most domains: toward 0, or up from 0."""
    lengths = np.random.default_rng(seed).uniform(0.5, 1, np.shape(x))
    return lengths * np.where(abs(x) > SMALL, np.where(np.isfinite(x), -x, 0), 1)
