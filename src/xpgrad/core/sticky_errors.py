"""Refusals: errors raised for code that is valid on plain arrays, but would lose a derivative.

If a `try` in that code swallows one, it goes on along a path that plain arrays would not take. So
each refusal is noted, and is raised again when the function returns.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from xpgrad.core.boxes import Trace

Error = TypeVar("Error", bound=Exception)

_noted: ContextVar[list[Exception] | None] = ContextVar("refusals", default=None)
_reasons: ContextVar[tuple[list[Exception], ...]] = ContextVar("reasons", default=())

# Under xg.lift, it says where the value went. The advice to use xg.lift would be no help there.
adviser: ContextVar[Callable[[], str] | None] = ContextVar("adviser", default=None)


USE_LIFT = (
    "Wrap the function in xg.lift, which makes this work in plain NumPy code. If a constant is "
    "what you want, call .detach() first."
)


def advice(outside_lift: str = USE_LIFT) -> str:
    """What to do about a traced value that code has asked for as plain numbers."""
    return outside_lift if (advise := adviser.get()) is None else advise()


def sticky(error: Error, trace: Trace | None = None) -> Error:
    """Note the error, in another thread with `trace`. Write `raise refusal(TypeError(...))`."""
    noted = _noted.get()
    if noted is None and trace is not None:
        noted = trace.refusals
    if noted is not None and not noted:
        noted.append(error)
    return error


@contextmanager
def reraise_sticky(trace: Trace | None = None) -> Iterator[None]:
    """A block that cannot end well once something in it was refused."""
    noted: list[Exception] = []
    token = _noted.set(noted)
    if trace is not None:
        trace.refusals = noted
    try:
        yield
    except Exception as error:
        if type(error) is ValueError and error.__cause__ in noted:  # NumPy's rewording of a write
            raise noted.pop().with_traceback(error.__traceback__) from None
        if noted and error is not noted[0] and error.__cause__ is not noted[0]:
            error.add_note(f"This came after a refusal, which may be its cause: {noted[0]}")
        raise
    finally:
        _noted.reset(token)
    if noted:
        noted[0].add_note("The function caught this error and went on, so its result is not sound.")
        raise noted.pop()


def explain_nan(error: Exception) -> None:
    """Note why a forward rule made a tangent NaN, in case that reaches the result."""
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
