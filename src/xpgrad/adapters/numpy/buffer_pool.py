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
from functools import lru_cache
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

    def take(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """An array in a block. It is the `.base` of all its views, so it outlives them."""
        if self.lock.locked():  # waiting could deadlock inside a signal handler
            return np.empty(shape, dtype)
        size = _size_class(math.prod(shape) * dtype.itemsize)
        with self.lock:
            now = time.monotonic()
            if self.returned:
                self._collect(now)
            if now > self.next_sweep:
                self._sweep(now)
            # The most recently freed block is the likeliest to be in the CPU's cache.
            free = self.free[size] or self._larger(size)
            block = free.pop()[1] if free else self._fresh(size)
            array = np.ndarray(shape, dtype, block)
            loan = weakref.ref(array, self.returned.append)
            self.lent[id(loan)] = loan, block
            self.in_use += len(block)
            if self.in_use > self.peak:
                self.peak = self.in_use
        return array

    def _collect(self, now: float) -> None:
        while self.returned:
            # The entry is missing if Ctrl-C came between creating the weakref and storing it.
            if listed := self.lent.pop(id(self.returned.popleft()), None):
                self.in_use -= len(listed[1])
                self.free[len(listed[1])].append((now, listed[1]))

    def _larger(self, size: int) -> deque[tuple[float, mmap.mmap]]:
        """The free blocks of the next larger size, up to twice this one."""
        fitting = (s for s, blocks in self.free.items() if blocks and size < s <= 2 * size)
        return self.free[min(fitting, default=size)]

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


@lru_cache(256)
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
    is_small = math.prod(shape) * dtype.itemsize < SMALLEST
    return np.empty(shape, dtype) if is_small else pool.take(shape, dtype)


def empty_in_order(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: np.dtype[Any] = FLOAT32
) -> np.ndarray:
    """An array whose axes lie in memory in the order of these strides."""
    order = sorted(range(len(shape)), key=lambda axis: -abs(hint(strides[axis])))
    laid_out = empty(tuple([shape[axis] for axis in order]), dtype)
    return laid_out.transpose(sorted(range(len(shape)), key=order.__getitem__))
