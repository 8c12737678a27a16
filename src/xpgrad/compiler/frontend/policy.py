"""When to record a call that no program fits, when to back off, and what to warn of."""

import enum
import sys
import warnings
from typing import Any

from xpgrad.core.user_code import package_of

MAX_VARIANTS = 16  # and as many recordings that wait for a second one
MAX_FAILED_RECORDINGS = 10  # in a row, before backing off
MAX_WAIT = 64  # calls between two retries, while the guards do not grow
GUARD_COST = 4  # making a guard takes about as long as this many calls of a small step


class Stage(enum.Enum):
    """The life of a variant."""

    PROBED = "a plain call was pure, so tensors may replace its arrays"
    RECORDED_ONCE = "waits for a second recording that agrees"
    SYMBOLIC = "was recorded with symbols, and waits for a call that passes its guards"
    UNSTABLE = "differs from the last recording under the same guards"
    UNSUPPORTED = "did something that a replay cannot do"
    COMPILED = "has a program"


ON_COURSE = (Stage.PROBED, Stage.RECORDED_ONCE)  # a watched call under these guards was pure


class Policy:
    """The counters of one compiled function."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.recordings = 0
        self.cause = ""  # of the last recording
        self.eager_reason = ""
        self.symbol_problem = ""  # why a number that changes did not become an input
        self._programs = self._misses = self._pause = 0
        self._next_retry = 0  # a number of misses
        self._first_size = 0  # of the guards, at the first of these misses
        self._warned = set[str]()
        self.loops: dict[Any, None] = {}

    def is_paused(self) -> bool:
        """Whether to skip this call, because new variants keep evicting old ones."""
        if not self._pause:
            return False
        self._pause -= 1
        self.fall_back(f"its calls are of more than {MAX_VARIANTS} kinds: {self.cause}", "crowded")
        return True

    def lookback(self) -> int:
        """How many waiting recordings to try. After many misses, each try would only cost time."""
        return MAX_VARIANTS if self._misses < MAX_WAIT else 1

    def allows_recording(self, earlier: Stage | None, failed_guard: str = "") -> bool:
        """Count a miss. `earlier` is the stage of the recording whose guards hold, if any do."""
        self._misses += 1
        if self._misses <= MAX_FAILED_RECORDINGS or earlier in ON_COURSE:
            return True
        cause = f"{failed_guard} keeps changing" if failed_guard else self.cause
        cause += f", and {self.symbol_problem}" * bool(self.symbol_problem)
        self.fall_back(f"it needs a new recording too often: {cause}", "unstable")
        return self._misses >= self._next_retry

    def note_guards(self, size: int) -> None:
        """Plan the next retry. Guards for a growing list cost ever more, so wait ever longer."""
        self._first_size = self._first_size or size
        wait = max(min(self._misses, MAX_WAIT), GUARD_COST * (size - self._first_size))
        self._next_retry = self._misses + wait

    def note_error(self) -> None:
        """A call that raises is not counted as a miss."""
        self._misses -= 1

    def note_unguardable(self, reason: str) -> None:
        self._misses, self.cause = max(self._misses, MAX_FAILED_RECORDINGS), reason
        self._next_retry = 2 * self._misses
        self.fall_back(reason, "unstable")

    def note_program(self) -> None:
        self._programs += 1
        if (excess := self._programs - 2 * MAX_VARIANTS) > 0:
            self._pause = 1 << min(excess, 10)
        self._misses, self._first_size, self.eager_reason = 0, 0, ""

    def has_native_loop(self) -> bool:
        return any(loop.native_iterations for loop in self.loops)

    def fall_back(self, reason: str, topic: str = "") -> None:
        """Warn at the caller's line that a call runs eagerly, once for each topic or reason."""
        self.eager_reason = reason
        if (topic or reason) not in self._warned and not self.has_native_loop():
            self._warned.add(topic or reason)
            level, frame = 1, sys._getframe()
            while package_of(frame) == "xpgrad" and frame.f_back:
                level, frame = level + 1, frame.f_back
            message = f"xg.compile runs {self.name} eagerly, because {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=level)
