"""The lock around changes to `.grad`, so that threads lose none of each other's gradients."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

TIMEOUT = 5  # seconds to wait for a reservation, whose holder may itself be waiting for this thread

_lock = threading.RLock()
_released = threading.Condition(_lock)
_reserved_by: set[int] = set()  # the id of a thread, or nothing

if hasattr(os, "register_at_fork"):  # so that a child process never starts with the lock held
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release)
    os.register_at_fork(after_in_child=_reserved_by.clear)
    os.register_at_fork(after_in_child=_lock.release)


def call(function: Callable[..., object], *args: object) -> object:
    """Call a function that changes `.grad`, while no other thread does."""
    with _lock:
        if _reserved_by and not _released.wait_for(_is_available, TIMEOUT):
            _reserved_by.clear()
        return function(*args)


def _is_available() -> bool:
    return _reserved_by <= {threading.get_ident()}


@contextmanager
def reserved() -> Iterator[None]:
    """Make other threads wait while `xg.compile` records, or their changes would be recorded."""
    try:
        call(_reserved_by.add, threading.get_ident())
        yield
    finally:
        with _lock:
            _reserved_by.clear()
            _released.notify_all()
