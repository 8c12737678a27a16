"""Which traces are running, and which of them `no_grad` has paused."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

from xpgrad.core.boxes import Box, Trace, Value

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


def is_differentiated(x: Value) -> bool:
    """Whether a running trace takes derivatives of this value."""
    while isinstance(x, Box):
        if (hasattr(x, "node") or hasattr(x, "tangent")) and not x.trace.finished:
            return True
        x = x.value
    return False


def run_paused(level: int, function: Callable[..., Any], *args: Any) -> Any:
    """Like `pausing`, but in a copy of the context, so that Ctrl-C cannot leave the mode set."""
    context = copy_context()
    context.run(paused_below.set, level)
    return context.run(function, *args)


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """List the trace as running during this block, and finish it afterwards."""
    token, failed = running.set((*running.get(), trace)), True
    try:
        yield
        failed = False
    finally:
        running.reset(token)
        trace.finish(failed)
