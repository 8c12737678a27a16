"""Refusals: errors raised for code that is valid on plain arrays, but would lose a derivative.

If a `try` in that code swallows one, it goes on along a path that plain arrays would not take. So
each refusal is noted, and is raised again when the function returns.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

Error = TypeVar("Error", bound=Exception)

_noted: ContextVar[list[Exception] | None] = ContextVar("refusals", default=None)


def refusal(error: Error) -> Error:
    """Note the error. Write `raise refusal(TypeError(...))`."""
    noted = _noted.get()
    if noted is not None and not noted:
        noted.append(error)
    return error


@contextmanager
def unswallowed() -> Iterator[None]:
    """A block that cannot end well once something in it was refused."""
    noted: list[Exception] = []
    token = _noted.set(noted)
    try:
        yield
    finally:
        _noted.reset(token)
    if noted:
        noted[0].add_note("The function caught this error and went on, so its result is not sound.")
        raise noted.pop()
