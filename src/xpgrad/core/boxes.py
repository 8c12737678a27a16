"""Values and traces.

A value is a Python number, a raw array of some library, or a box. A trace, such as reverse mode,
wraps values in boxes to intercept the ops on them. Boxes nest, with the newest trace outermost.
A value is never changed in place once anything else refers to it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeAlias

from xpgrad.core.dtypes import PYTHON_NUMBERS

if TYPE_CHECKING:
    from xpgrad.core.op import Op

# Array libraries share no base class, so these aliases tell the reader what a checker cannot check.
Array: TypeAlias = Any  # a raw array of any library
Namespace: TypeAlias = Any  # a library's Array API functions, always called `xp`
Value: TypeAlias = Any  # a Python number, an `Array` or a `Box`
ArrayLike: TypeAlias = Any  # what users pass for a tensor: a tensor, array, number or nested list
ShapeLike: TypeAlias = Any  # one length, or a sequence of them
Axes: TypeAlias = int | Sequence[int] | None  # one axis, several, or None for all
Shape: TypeAlias = tuple[int, ...]

next_level = itertools.count(1).__next__
CAPTURE_LEVEL = -1  # below the tape's level of 0, so that a capture also records backward passes


class Trace:
    """An interpreter of ops. Each call of a transform makes one, at a fresh level."""

    name = "a transform"
    on_finish: Callable[[Trace, bool], None] | None = None  # `finish` calls it, with `failed`
    sticky_errors: list[Exception] | None = None  # sticky errors from worker threads

    def __init__(self) -> None:
        self.level = next_level()
        self.finished = False

    def finish(self, failed: bool) -> None:
        self.finished = True
        if self.on_finish is not None:
            self.on_finish(self, failed)

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        """Run `op`. Some arguments are this trace's boxes, and none belongs to a newer trace."""
        raise NotImplementedError

    def owns(self, value: Value) -> bool:
        return isinstance(value, Box) and value.trace is self


class Box:
    """A traced value: `value`, wrapped for `trace`."""

    __slots__ = ("trace", "value")
    value: Value
    trace: Trace
    is_real = False  # true in a capture, unless the value comes from NumPy arguments alone

    # Every op reads these two, and `attrgetter` makes no Python call.
    shape: Any = property(attrgetter("value.shape"))
    dtype: Any = property(attrgetter("value.dtype"))

    @property
    def ndim(self) -> int:
        return len(self.shape)


def innermost(value: Value) -> Value:
    """The raw array inside all boxes."""
    while isinstance(value, Box):
        value = value.value
    return value


def is_number(value: Value) -> bool:
    """Whether this is a Python number. NumPy's scalars count as arrays."""
    return type(value) in PYTHON_NUMBERS


def shape_of(value: Value) -> Shape:
    return () if type(value) in PYTHON_NUMBERS else tuple(value.shape)
