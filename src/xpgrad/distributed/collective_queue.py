"""The queue of collectives. Each begins only once all ranks have announced the same one.

MPI and NCCL hang, or mix up data, when ranks make different calls. Comparing a hash of each call's
description first costs one short message, and turns all such faults into an error.
"""

import hashlib
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

TIMEOUT = 1800
BUSY_SECONDS = 0.01  # a rank that has waited longer for the others starts to sleep

_yield_core = getattr(os, "sched_yield", lambda: time.sleep(0))


class CancelledCall(RuntimeError):
    """A queued collective was cancelled, because the ranks disagreed on an earlier one."""


@dataclass(eq=False)
class CollectiveCall:
    what: str
    launch: Callable[[], Any]  # returns MPI's request, or None if the host has no more to do
    request: Any = None
    hashes: Any = None
    is_done: bool = False
    error: str = ""


class Channel:
    def __init__(self, mpi: Any) -> None:
        self.mpi, self.comm = mpi, mpi.COMM_WORLD.Dup()  # a copy keeps the user's messages apart
        self.timeout: float = TIMEOUT
        self.has_timed_out = False
        self.queued: deque[CollectiveCall] = deque()
        self.running: list[CollectiveCall] = []

    def start(self, what: str, launch: Callable[[], Any]) -> CollectiveCall:
        call = CollectiveCall(what, launch)
        self.queued.append(call)
        self.advance()
        return call

    def advance(self) -> None:
        """Start and poll the queued calls without blocking. MPI moves data only during calls."""
        while self.queued:
            call = self.queued[0]
            if call.request is None:
                digest = int.from_bytes(hashlib.blake2b(call.what.encode(), digest_size=7).digest())
                call.hashes = np.array([digest, -digest])
                call.request = self.comm.Iallreduce(self.mpi.IN_PLACE, call.hashes, self.mpi.MAX)
            if not call.request.Test():
                break
            if call.hashes[0] != -call.hashes[1]:  # max != min, so the ranks' hashes differ
                self._raise_mismatch(call)
            self.queued.popleft()
            call.request = call.launch()
            self.running.append(call)
        for call in self.running:
            call.is_done = call.request is None or call.request.Test()
        self.running = [call for call in self.running if not call.is_done]

    def wait(self, call: CollectiveCall) -> None:
        start = time.monotonic()
        while not call.is_done:
            self.advance()
            waited = time.monotonic() - start
            if call.is_done:
                break
            if waited > self.timeout:
                self.has_timed_out = True
                raise TimeoutError(
                    f"Rank {self.comm.rank} has waited {self.timeout:g} s for the others at "
                    f"{call.what}. If they need that long, pass a larger timeout to init()."
                )
            if self.running or waited < BUSY_SECONDS:
                _yield_core()
            else:
                time.sleep(min(waited / 100, 0.01))
        if call.error:
            raise CancelledCall(call.error)

    def barrier(self, what: str) -> None:
        """Wait until all ranks have come to the same call."""
        self.wait(self.start(what, lambda: None))

    def gather(self, what: str, item: Any) -> list[Any]:
        """A Python object from each rank."""
        self.barrier(what)
        return self.comm.allgather(item)

    def _raise_mismatch(self, call: CollectiveCall) -> None:
        """Cancel the queue and raise. All ranks do so at the same call, so they stay in step."""
        ranks = defaultdict(list)
        for rank, what in enumerate(self.comm.allgather(call.what)):
            ranks[what].append(rank)
        error = (
            "All ranks must make the same collective calls in the same order, but "
            + ", while ".join(f"{named(group)} came to {what}" for what, group in ranks.items())
            + "."
        )
        if any(what.endswith(("state_dict()", "save()")) for what in ranks):
            error += (
                " Call distributed.save() and a ShardedOptimizer's state_dict() on all ranks, "
                "outside `if rank() == 0:`."
            )
        elif any("backward()" in what for what in ranks):
            error += (
                " Give all ranks the same number of batches, as DistributedSampler does, and put "
                "a backward() that only some of them run under no_sync()."
            )
        while self.queued:
            dropped = self.queued.popleft()
            dropped.is_done, dropped.error = True, error
        raise RuntimeError(error)


def named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 4} more" if len(ranks) > 4 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:4]))}{more}"
