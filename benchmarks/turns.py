"""Time xpgrad and its peers in turns, each in a process of its own.

Separate processes keep their thread pools apart, and turns spread a drift in speed over both.
"""

import importlib
import multiprocessing
import resource
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

LIBRARIES = ("xpgrad", "torch")
TURNS, TURN_SECONDS, PAUSE_SECONDS, WARM_UP_CALLS = 7, 0.3, 0.15, 6

Make = Callable[..., Callable[[], Any]]

_call: Callable[[], Any]


class Result(NamedTuple):
    seconds: float
    peak_mib: float
    first_results: list[Any]
    first_seconds: float


def _prepare(library: str, make: Make, args: tuple[Any, ...]) -> Any:
    global _call
    _call = make(importlib.import_module(library), *args)
    start = time.perf_counter()
    return [_call() for _ in range(WARM_UP_CALLS)], time.perf_counter() - start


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


def race(make: Make, *args: Any) -> list[Result]:
    """The median time of the call that `make(library, *args)` returns, for each library."""
    return race_entrants([(library, make, args) for library in LIBRARIES])


def race_entrants(entrants: list[tuple[str, Make, tuple[Any, ...]]]) -> list[Result]:
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        sides = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in entrants]
        first = [s.submit(_prepare, *e).result() for s, e in zip(sides, entrants, strict=True)]
        turns = [[side.submit(_take_turn).result() for side in sides] for _ in range(TURNS)]
        peaks = [side.submit(_peak_mib).result() for side in sides]
    medians = map(statistics.median, zip(*turns, strict=True))
    return [Result(m, peak, *f) for m, peak, f in zip(medians, peaks, first, strict=True)]


def print_heading() -> None:
    print("| Model | Batch | xpgrad, ms | PyTorch, ms | Speed-up | xpgrad, MiB | PyTorch, MiB |")
    print("|---|--:|--:|--:|--:|--:|--:|")


def print_row(name: str, batch: int, ours: Result, theirs: Result) -> None:
    print(
        f"| {name} | {batch} | {ours.seconds * 1e3:.2f} | {theirs.seconds * 1e3:.2f} "
        f"| {theirs.seconds / ours.seconds:.2f} | {ours.peak_mib:.0f} | {theirs.peak_mib:.0f} |",
        flush=True,
    )
