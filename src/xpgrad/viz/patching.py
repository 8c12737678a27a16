"""Temporarily monkeypatch an engine function, so that observers cost nothing while none is open."""

import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

_lock = threading.Lock()
_in_use: dict[tuple[Any, str], tuple[Any, Counter[Any]]] = {}


def intercept(owner: Any, name: str, wrapper: Callable[..., Any], change: int) -> None:
    """Add (1) or drop (-1) a use of `wrapper(call, *args)` in place of `owner.name(*args)`."""
    with _lock:
        call, uses = _in_use.pop((owner, name), (getattr(owner, name), Counter()))
        uses[wrapper] += change
        if uses := +uses:
            _in_use[owner, name] = call, uses
        for each in uses:
            call = _as_function(partial(each, call))
        setattr(owner, name, call)


def _as_function(call: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: call(*args, **kwargs)  # unlike a partial, it binds as a method
