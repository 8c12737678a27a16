"""A caching allocator for the kernels' results, so that a training step causes no page faults."""

import contextlib
import math
import mmap
import os
import sys
import threading
import time
import weakref
from collections import defaultdict, deque
from typing import Any

import numpy as np

from xpgrad.adapters.numpy.native import FLOAT32, recorder
from xpgrad.core.symbols import hint

SMALLEST = 1 << 16  # malloc reuses smaller blocks well enough
HEADROOM = 1.5  # the pool holds at most this multiple of its peak usage
IDLE_SECONDS = 10


class BufferPool:
    """Memory blocks in size classes. A block is reused once no array views it any more."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.lent: dict[int, tuple[Any, mmap.mmap]] = {}
        self.returned: deque[Any] = deque()  # weakref callbacks append at any time, with no lock
        self.free: defaultdict[int, deque[tuple[float, mmap.mmap]]] = defaultdict(deque)
        self.held = self.in_use = self.peak = 0
        self.next_sweep = 0.0

    def take(self, count: int, dtype: np.dtype[Any]) -> np.ndarray:
        """A vector of `count` elements. It is the `.base` of all its views, so it outlives them."""
        if self.lock.locked():  # waiting could deadlock inside a signal handler
            return np.empty(count, dtype)
        size = _size_class(count * dtype.itemsize)
        with self.lock:
            now = time.monotonic()
            self._collect(now)
            if now > self.next_sweep:
                self._sweep(now)
            block = self._reused(size) or self._fresh(size)
            vector = np.frombuffer(block, dtype, count)
            loan = weakref.ref(vector, self.returned.append)
            self.lent[id(loan)] = loan, block
            self.in_use += len(block)
            self.peak = max(self.peak, self.in_use)
        return vector

    def _collect(self, now: float) -> None:
        while self.returned:
            # The entry is missing if Ctrl-C came between creating the weakref and storing it.
            if listed := self.lent.pop(id(self.returned.popleft()), None):
                self.in_use -= len(listed[1])
                self.free[len(listed[1])].append((now, listed[1]))

    def _reused(self, size: int) -> mmap.mmap | None:
        """The most recently freed block that fits, as it is likeliest to be in the CPU cache."""
        if not self.free[size]:
            fitting = (s for s, blocks in self.free.items() if blocks and size < s <= 2 * size)
            size = min(fitting, default=size)
        return self.free[size].pop()[1] if self.free[size] else None

    def _fresh(self, size: int) -> mmap.mmap:
        limit = HEADROOM * max(self.peak, self.in_use + size)
        while self.held + size > limit and self._release_oldest(math.inf):
            pass
        block = _mapped(size)
        self.held += size
        return block

    def lasting(self, size: int) -> np.ndarray:
        """Allocate a compiled program's arena, after releasing the free blocks of eager calls."""
        with self.lock:
            self._collect(time.monotonic())
            while self._release_oldest(math.inf):
                self.peak = min(self.peak, self.held)
        return np.frombuffer(_mapped(max(size, 1)), np.uint8)

    def _sweep(self, now: float) -> None:
        self.next_sweep = now + IDLE_SECONDS
        while self._release_oldest(now - IDLE_SECONDS):
            self.peak = min(self.peak, self.held)

    def _release_oldest(self, before: float) -> bool:
        oldest = min(filter(None, self.free.values()), key=lambda q: q[0][0], default=None)
        if oldest is None or oldest[0][0] >= before:
            return False
        self.held -= len(oldest.popleft()[1])
        return True

    def after_fork(self) -> None:
        self.lock = threading.Lock()


def _mapped(size: int) -> mmap.mmap:
    try:
        if sys.platform == "win32":
            block = mmap.mmap(-1, size)
        else:  # private, so that a forked child does not write to its parent's arrays
            block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        raise MemoryError(f"Cannot allocate {size / 2**30:.1f} GiB for a result.") from None
    if hasattr(mmap, "MADV_HUGEPAGE") and size >= 1 << 21:
        with contextlib.suppress(OSError):  # only a hint, which some Linux versions reject
            block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _size_class(size: int) -> int:
    """Round up to one of eight steps between neighbouring powers of two."""
    step = 1 << (size.bit_length() - 4)
    return -(-size // step) * step


pool = BufferPool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.after_fork)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any] = FLOAT32) -> np.ndarray:
    if (tracer := recorder.get()) is not None:
        return tracer.empty(shape, dtype)
    count = math.prod(shape)
    if count * dtype.itemsize < SMALLEST:
        return np.empty(shape, dtype)
    return pool.take(count, dtype).reshape(shape)


def empty_in_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """An array whose axes lie in memory in the order of these strides."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(hint(strides[axis])))
    laid_out = empty(tuple([shape[axis] for axis in order]))
    return laid_out.transpose(sorted(range(len(shape)), key=order.__getitem__))
