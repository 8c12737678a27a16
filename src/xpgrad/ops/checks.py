"""Run-time checks for derivative rules, at points where a derivative does not exist."""

import math
from typing import NamedTuple

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import CAPTURE_LEVEL, Box, Value
from xpgrad.core.dtypes import dtype_of, float64
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.ops.creation import count_up
from xpgrad.ops.elementary import absolute, sin, square
from xpgrad.ops.indexing import reshape
from xpgrad.ops.pointwise import add, cast, greater, multiply
from xpgrad.ops.reductions import any_of, largest


class UncertainCotangent(NamedTuple):
    """A cotangent that is right except for an unknown term, of which `sample` is a random instance.

    That is harmless if no leaf can move the argument in such a direction. To find out, the engine
    pulls `sample` back beside `control`, which is as large but points anywhere.
    """

    value: Value
    sample: Value
    control: Value
    tolerance: float
    reason: str

    def check(self, of_sample: Value, of_control: Value) -> None:
        """Compare what has reached one leaf."""
        if 0 not in of_control.shape:
            scale = largest(absolute(of_control), axes=tuple(range(of_control.ndim)))
            refuse_where(greater(absolute(of_sample), multiply(scale, self.tolerance)), self.reason)


def anywhere(mask: Value, only_to_refuse: bool = False) -> bool:
    """Whether any element is true, in any example of a batch. It waits for the device.

    Under `xg.compile`, the graph gets a guard that later calls have the same answer.
    """
    while isinstance(mask, Box) and (mask.trace.level != CAPTURE_LEVEL or mask.trace.finished):
        mask = mask.value
    flag = reshape(any_of(mask, axes=tuple(range(mask.ndim))), ())
    return flag.trace.guard_bool(flag, only_to_refuse) if isinstance(flag, Box) else bool(flag)  # type: ignore[attr-defined]


def noise_like(x: Value, seed: int = 0) -> Value:
    """Pseudo-random numbers of x's shape and dtype, which do not advance the user's generator."""
    places = add(cast(count_up(length=math.prod(x.shape), device=device_of(x)), float64), seed / 7)
    real, imaginary = (reshape(sin(square(add(places, start))), x.shape) for start in (1.3, 2.9))
    return cast(add(real, multiply(imaginary, 1j)), dtype_of(x))


def refuse_where(mask: Value, reason: str) -> None:
    if anywhere(mask, only_to_refuse=True):
        raise sticky(GradientError(reason))
