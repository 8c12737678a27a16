"""Sticky errors: errors that are raised again, even if the user's code catches them.

Some code is valid on plain arrays but would lose a derivative, so we raise. If a `try` caught that
error, the code would take a path that it never takes on plain arrays, and give a wrong result.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from xpgrad.core.boxes import Trace

Error = TypeVar("Error", bound=Exception)

_noted: ContextVar[list[Exception] | None] = ContextVar("sticky_errors", default=None)
_reasons: ContextVar[tuple[list[Exception], ...]] = ContextVar("reasons", default=())

# xg.lift sets this to a function that gives other advice than "use xg.lift".
adviser: ContextVar[Callable[[], str] | None] = ContextVar("adviser", default=None)


USE_LIFT = (
    "If you want only its value, as for printing, call .detach() first. To keep the gradient in "
    "NumPy code, give the transform arrays and leave lift=True, or wrap the function in xg.lift."
)


def advice(outside_lift: str = USE_LIFT) -> str:
    """The advice in the error for converting a traced value to plain numbers."""
    return outside_lift if (advise := adviser.get()) is None else advise()


def sticky(error: Error, trace: Trace | None = None) -> Error:
    """Mark an error: `raise sticky(TypeError(...))`. In a worker thread it sticks to `trace`."""
    noted = _noted.get()
    if noted is None and trace is not None:
        noted = trace.sticky_errors
    if noted is not None and not noted:
        noted.append(error)
    return error


def first_sticky() -> Exception | None:
    """The error that the enclosing `reraise_sticky` block will raise, if any."""
    return next(iter(_noted.get() or ()), None)


def retract(error: Exception) -> None:
    """Unmark an error, because xpgrad itself has caught it and has another way to the result."""
    if (noted := _noted.get()) and noted[0] is error:
        noted.clear()


@contextmanager
def reraise_sticky(trace: Trace | None = None) -> Iterator[None]:
    """At the end of this block, raise the first sticky error that was caught inside it."""
    noted: list[Exception] = []
    token = _noted.set(noted)
    if trace is not None:
        trace.sticky_errors = noted
    try:
        yield
    except Exception as error:
        if type(error) is ValueError and error.__cause__ in noted:  # NumPy wrapped our error
            raise noted.pop().with_traceback(error.__traceback__) from None
        if noted and error is not noted[0] and error.__cause__ is not noted[0]:
            error.add_note(f"An earlier error was caught, and may be the cause: {noted[0]}")
        raise
    finally:
        _noted.reset(token)
    if noted:
        noted[0].add_note(
            "The function caught this error and went on, so its result is unreliable."
        )
        raise noted.pop()


def explain_nan(error: Exception) -> None:
    """Record why a `jvp` rule made a tangent NaN. If the NaN reaches the result, this is raised."""
    for reasons in _reasons.get():
        if not reasons:
            reasons.append(error)


@contextmanager
def nan_explanations() -> Iterator[list[Exception]]:
    """A list that gets the first error that `explain_nan` is given in the block."""
    reasons: list[Exception] = []
    token = _reasons.set((*_reasons.get(), reasons))
    try:
        yield reasons
    finally:
        _reasons.reset(token)
