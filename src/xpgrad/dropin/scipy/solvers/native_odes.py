"""An ODE's right-hand side as native code, once it has been called often enough to repay that.

It is inlined into two loops: one that evaluates it for SciPy, and one that takes traced steps.
"""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np

from xpgrad.dropin.scipy.registry import Function
from xpgrad.dropin.scipy.solvers.ode_steps import dop853_tables
from xpgrad.tensors import registry
from xpgrad.tensors.tensor import Tensor, wrap_mutable

HOT_OPS = 20_000  # these take about as long in Python as the C compiler takes for both loops


def _evaluate(
    steps: range, f: Any, args: Any, is_time_first: bool, t: Any, y: Any, out: Any
) -> None:
    for _ in steps:
        out[:] = f(t[0], y, *args) if is_time_first else f(y, t[0], *args)


def _take_steps(
    steps: range,
    f: Any,
    args: Any,
    is_time_first: bool,
    times: Any,
    span: Any,
    tables: Any,
    out: Any,
) -> None:
    """`out[n]` gets the state at the start of step n, and then each stage's slope times h."""
    for n in steps:
        nodes, weights = tables
        h = times[n + 1] - times[n]
        for i in range(len(nodes)):
            t, y = min(max(times[n] + nodes[i] * h, span[0]), span[1]), out[n, 0].copy()
            for j in range(i):
                y += weights[i, j] * out[n, j + 1]
            if i == 12:  # the end of the step. The later stages are for the dense output.
                out[n + 1, 0] = y
            out[n, i + 1] = f(t, y, *args) if is_time_first else f(y, t, *args)
            out[n, i + 1] *= h


class _History:
    """What is kept for all right-hand sides that have the same code."""

    def __init__(self, code: object) -> None:
        self.work = self.failures = 0  # `work` counts traced ops, made or saved

    evaluating = functools.cached_property(lambda _: registry.standalone_loop(_evaluate))
    stepping = functools.cached_property(lambda _: registry.standalone_loop(_take_steps))


_history = functools.lru_cache(maxsize=64)(_History)


class NativeField:
    def __init__(self, f: Any, args: tuple[Any, ...], is_time_first: bool) -> None:
        self.history = _history(getattr(f, "__code__", None) or type(f).__qualname__)
        self.given = {"f": f, "args": args, "is_time_first": is_time_first}

    def is_hot(self) -> bool:
        return self.history.work >= HOT_OPS << self.history.failures

    def back_off(self) -> None:
        self.history.work, self.history.failures = 0, self.history.failures + 1

    def for_scipy(self, plain: Function, like: np.ndarray) -> Function:
        """A quicker `plain`, which is still called wherever Python would raise or warn."""
        t, y, out = np.zeros(1), np.array(like), np.zeros(like.shape)
        is_plain = self.is_hot() and y.dtype == float and y.ndim == 1
        if not (
            repeat := is_plain and self.history.evaluating.repeater(t=t, y=y, out=out, **self.given)
        ):
            return plain
        is_time_first = self.given["is_time_first"]

        def evaluate(a: Any, b: Any) -> Any:
            t[0], y[:] = (a, b) if is_time_first else (b, a)
            return plain(a, b) if repeat() else out.copy()

        return evaluate

    def stages(
        self, times: np.ndarray, span: tuple[float, float], y: Tensor, refused: Collection[str]
    ) -> Tensor | None:
        """See `_take_steps`. None if the steps cannot run natively."""
        tables = dop853_tables()[:2]
        out = wrap_mutable(np.zeros((len(times), len(tables[0]) + 1, len(y))))
        out[0, 0], out._is_real = y, False
        given = self.given | {"times": times, "span": span, "tables": tables, "out": out}
        return (
            out[:-1] if self.history.stepping.run(range(len(times) - 1), refused, **given) else None
        )
