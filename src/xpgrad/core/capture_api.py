"""How the lower packages talk to the capture that `xg.compile` is recording.

A graph holds only ops. Code that keeps state in Python, or branches on a value, reports that here.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

from xpgrad.core.boxes import Value

if TYPE_CHECKING:
    from xpgrad.core.op import Op

Method = TypeVar("Method", bound=Callable[..., Any])


class ActiveCapture(Protocol):
    """What a capture offers. `compiler.capture.Capture` implements it."""

    name: str
    communicates: bool  # whether it has recorded a collective, after which no guard may fail

    def process(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Value:
        """Run an op, and add it to the graph."""

    def recording(self, find: Callable[[list[Value]], Any], values: list[Value]) -> Any:
        """The fused kernels that `find(values)` gives, wrapped so that their calls are recorded."""

    def guard_bool(self, flag: Value, only_to_refuse: bool) -> bool:
        """The truth of a traced flag. Later runs of the graph check that it is the same."""

    def guard_finite(self, value: Value) -> bool:
        """Whether a traced number is finite. If so, later runs of the graph check that it is."""

    def draw(self, generator: Any, blocks: int) -> tuple[Value, ...]:
        """Advance a random generator, and return its seed and offset as graph inputs."""

    def repeat(self, method: Callable[..., Any], owner: Any, args: Any, kwargs: Any) -> Any:
        """Call `owner`'s method now, and again on each compiled run."""

    def hyperparameter_inputs(self, optimizer: Any, group: Any, state: Any, args: Any) -> Any:
        """An optimizer step's arguments, with graph inputs in place of its hyperparameters."""

    def scalar_input(self, owner: Any, attribute: str, power: int, like: Any) -> Any:
        """`owner.attribute ** power`, for a power of 1 or -1, read afresh on each compiled run."""

    def is_unguarded(self, owner: object) -> bool:
        """Whether a compiled run would miss a change to `owner`'s attributes."""

    def fall_back(self, reason: str) -> None:
        """Finish this call, but do not compile it."""

    def lets_branch(self) -> bool:
        """Whether the user's code may test a traced value, which `guard_bool` then guards."""

    def lets_read(self) -> bool:
        """Whether this thread may read a traced value as plain numbers."""


# The capture that records this thread's ops, including ops with no box among their arguments.
capturing: ContextVar[ActiveCapture | None] = ContextVar("capturing", default=None)

# For `explain()`: while a compiled function runs, its hot loops add themselves as keys.
hot_loops: ContextVar[dict[object, None] | None] = ContextVar("hot_loops", default=None)


def repeated_on_replay(method: Method) -> Method:
    """Mark a method that only changes numbers in `self`: a compiled step calls it on each run."""

    @functools.wraps(method)
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if (capture := capturing.get()) is None:
            return method(self, *args, **kwargs)
        return capture.repeat(method, self, args, kwargs)

    return cast(Method, call)


def cached_unless_capturing(function: Method) -> Method:
    """An LRU cache for a function of shapes. A capture bypasses it, as a symbol can be no key."""
    cached = functools.lru_cache(maxsize=1024)(function)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return (function if capturing.get() else cached)(*args)

    return cast(Method, call)


def fall_back(reason: str) -> None:
    """Keep the function that is being recorded eager. `reason` reads like "it shuffles data"."""
    if (capture := capturing.get()) is not None:
        capture.fall_back(reason)
