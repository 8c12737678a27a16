"""The hook at the top of each loop. It finds the hot ones, for `compiler/loops` to run natively.

Heat is a count of differentiated ops and not a time, so a program does the same in every run.
"""

import itertools
import operator
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import numpy as np

from xpgrad.autodiff.reverse import next_order
from xpgrad.core.capture_api import capturing, hot_loops
from xpgrad.tensors import Tensor, registry

HOT_OPS = 10_000  # these take about as long in Python as the C compiler takes for a loop
OPS_PER_ENTRY = 20  # what one native run counts as, for the loops around it
ELEMENTS_PER_OP, MAX_WEIGHT = 2000, 10  # an op counts as several in a function with large arrays
MAX_PAUSE = 1024
ENDED = ""  # among the variables that the hook gives, if a while loop's test has become false
READING_LOCALS = {"locals", "vars", "eval", "exec", "f_locals", "_getframe", "currentframe"}
_RANGE = type(iter(range(0)))


class Header:
    """One loop. Rewritten code skips the hook while `pause` has items."""

    def __init__(
        self, code: CodeType, position: tuple[int, int], is_for: bool, names: set[str]
    ) -> None:
        self.code, self.position, self.is_for, self.names = code, position, is_for, names
        self.exit_position: Any = None  # of a jump past the loop, which the hook can take too
        self.pause: Iterator[bool] = iter(())
        self.last: int | None = None  # the count of ops at the last header of this run of the loop
        self.work = self.run_work = self.weight = self.idle = self.failures = (
            self.native_iterations
        ) = 0
        self.native: Any = None
        self.reasons: dict[tuple[str, str], None] = {}  # lines, and why Python runs them

    def note(self, origin: str, reason: str) -> None:
        self.reasons[origin or f"{self.code.co_filename}:{self.position[0]}", reason] = None

    def back_off(self) -> None:
        """Leave the loop to Python, for twice as long as the last time."""
        self.work, self.last, self.failures = 0, None, min(self.failures + 1, 40)
        self.pause = itertools.repeat(True, 8 << self.failures)

    def __str__(self) -> str:
        place, count = f"{self.code.co_filename}:{self.position[0]}", self.native_iterations
        lines = [f"The loop at {place} has run {count:,} iterations natively."]
        return "\n".join(
            lines + [f"  Python runs {at}, because {why}." for at, why in self.reasons]
        )

    def is_hot(self, frame: FrameType, iterator: object) -> bool:
        now, last = -next_order(), self.last
        self.last = now + 1
        if last is None:
            self.run_work = 0
            return HOT_OPS == 0
        ops = now - last
        self.idle = 0 if ops or not HOT_OPS else min(2 * self.idle + 1, MAX_PAUSE)
        if self.idle:
            self.pause, self.last = itertools.repeat(True, self.idle), None
            return False
        if not self.weight and self.work >= HOT_OPS // 50:
            sizes = [
                x.size for x in variables_of(frame).values() if type(x) in (np.ndarray, Tensor)
            ]
            self.weight = min(1 + max(sizes, default=0) // ELEMENTS_PER_OP, MAX_WEIGHT)
        is_captured = capturing.get() is not None  # then only this run counts, and ops cost more
        ops *= MAX_WEIGHT if is_captured else self.weight or 1
        self.work, self.run_work = self.work + ops, self.run_work + ops
        # Only a loop that has run for a while is believed not to break soon.
        is_long = 10 * self.run_work >= HOT_OPS and type(iterator) is _RANGE
        ahead = ops * operator.length_hint(iterator) if is_long else 0
        return (self.run_work if is_captured else self.work) + ahead >= HOT_OPS << self.failures


def variables_of(frame: FrameType) -> dict[str, Any]:
    """A frame's variables, or none if the function may hold the dict that `f_locals` changes."""
    if not READING_LOCALS.isdisjoint(frame.f_code.co_names):
        return {}
    variables = dict(frame.f_locals)
    if sys.version_info < (3, 13):  # where f_locals is a copy, which would keep arrays alive
        frame.f_locals.clear()
    return variables


def at_header(iterator: object, header: Header) -> dict[str, object]:
    """The variables to assign, after the iterations that have run natively."""
    is_hot = header.is_hot(frame := sys._getframe(1), iterator)
    if header.native is None:
        if not is_hot:
            return {}
        header.native = registry.native_loop(header)
    if (loops := hot_loops.get()) is not None:
        loops[header] = None
    if (variables := header.native.advance(frame, iterator, is_hot)) is None:
        return {}
    header.last = None
    for _ in range(OPS_PER_ENTRY):
        next_order()
    return variables
