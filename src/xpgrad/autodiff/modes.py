"""Which traces are running, and which of them are paused."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from xpgrad.core.boxes import Trace

# Differentiating traces whose level is below this one record nothing. The tape's level is 0.
paused_below: ContextVar[int] = ContextVar("paused_below", default=0)
running: ContextVar[tuple[Trace, ...]] = ContextVar("running", default=())

NOTHING_PAUSED, TAPE_PAUSED, ALL_PAUSED = 0, 1, sys.maxsize


class pausing:
    """Set `paused_below` for a block."""

    def __init__(self, level: int) -> None:
        self.level = level

    def __enter__(self) -> None:
        self.token = paused_below.set(self.level)

    def __exit__(self, *exception: object) -> None:
        paused_below.reset(self.token)


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """The time during which a transform's function runs."""
    token = running.set((*running.get(), trace))
    try:
        yield
    finally:
        trace.finished = True
        running.reset(token)
