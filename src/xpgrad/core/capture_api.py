"""For state that lives in Python, such as a scheduler's: what `xg.compile` must know about it."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from xpgrad.core.boxes import capturing

Method = TypeVar("Method", bound=Callable[..., Any])


def repeated_on_replay(method: Method) -> Method:
    """A method that only changes numbers of its object. A compiled step calls it every time."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (capture := capturing.get()) is None:
            return method(self, *args, **kwargs)
        return capture.repeat(method, self, args, kwargs)

    return cast(Method, call)


def fall_back(reason: str) -> None:
    """Let the call that is being recorded finish, but never replay it. Say "it ..." as `reason`."""
    if (capture := capturing.get()) is not None:
        capture.fall_back(reason)
