"""Time xpgrad and PyTorch in turns, each in a process of its own.

Separate processes keep their thread pools apart, and turns spread a drift in speed over both.
"""

import importlib
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

LIBRARIES = ("xpgrad", "torch")
TURNS, TURN_SECONDS, PAUSE_SECONDS, WARM_UP_CALLS = 7, 0.3, 0.15, 6

_call: Callable[[], Any]


class Result(NamedTuple):
    seconds: float
    peak_mib: float
    first_results: list[Any]


def _prepare(library: str, make: Callable[..., Callable[[], Any]], args: tuple[Any, ...]) -> Any:
    global _call
    _call = make(importlib.import_module(library), *args)
    return [_call() for _ in range(WARM_UP_CALLS)]


def _take_turn() -> float:
    time.sleep(PAUSE_SECONDS)  # until the other side's threads have stopped spinning
    calls, start = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < TURN_SECONDS:
        _call()
        calls += 1
    return elapsed / calls


def _peak_mib() -> float:
    """Of the process, unless the call measures a device's memory itself."""
    if hasattr(_call, "peak_mib"):
        return _call.peak_mib()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def race(make: Callable[..., Callable[[], Any]], *args: Any) -> list[Result]:
    """The median time of the call that `make(library, *args)` returns, for each library."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
        sides = dict(zip(LIBRARIES, (ours, theirs), strict=True))
        first = [side.submit(_prepare, name, make, args).result() for name, side in sides.items()]
        turns = [[s.submit(_take_turn).result() for s in sides.values()] for _ in range(TURNS)]
        peaks = [side.submit(_peak_mib).result() for side in sides.values()]
    medians = map(statistics.median, zip(*turns, strict=True))
    return list(map(Result, medians, peaks, first))
