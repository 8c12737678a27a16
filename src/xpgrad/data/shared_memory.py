"""Passing batches from a worker to the loader in shared memory.

A segment is an unnamed file whose descriptor is sent over the worker's pipe, so the system frees it
even if a process is killed. The worker copies a batch's arrays into a segment, and the loader's
tensors are views of that memory. When those tensors are freed, the worker reuses the segment.
"""

import itertools
import mmap
import os
import selectors
import socket
import tempfile
import weakref
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

SMALLEST = 1 << 15  # bytes; a smaller batch is sent through the pipe
ALIGNMENT = 64
MAX_LENT = 32  # live batches in shared memory; each needs a file descriptor, so more are copied
CAN_SHARE = os.name == "posix"

_lent: set[object] = set()
_forks = 0


def _new_file(size: int) -> int:
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("xpgrad-batch")
    else:  # macOS, and conda's Python
        descriptor, path = tempfile.mkstemp(prefix="xpgrad-batch")
        os.unlink(path)
    os.ftruncate(descriptor, size)
    return descriptor


def _as_socket(pipe: Connection) -> socket.socket:
    """On POSIX a pipe is a Unix socket, and so can carry descriptors.

    `multiprocessing.reduction.send_handle` would wait for an acknowledgement (on macOS, and from
    Python 3.14), which the worker's listening thread would take.
    """
    duplicate = socket.fromfd(pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM)
    duplicate.setblocking(True)  # socket.setdefaulttimeout would make the pipe non-blocking
    return duplicate


def _starts(sizes: list[int]) -> list[int]:
    return list(itertools.accumulate((size + -size % ALIGNMENT for size in sizes), initial=0))


class Sender:
    """The worker's end of the pipe. A message is a label and a list of buffers."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.segments: dict[int, mmap.mmap] = {}
        self.free: list[int] = []
        self.numbers = itertools.count()
        self.socket = _as_socket(pipe) if CAN_SHARE else None

    def close(self) -> None:
        if self.socket is not None:
            self.socket.close()

    def take_back(self, returned: list[tuple[int, bool]]) -> None:
        for number, is_reusable in returned:
            if is_reusable:
                self.free.append(number)
            else:
                del self.segments[number]

    def send(self, label: Any, parts: list[memoryview]) -> None:
        sizes = [part.nbytes for part in parts]
        *starts, size = _starts(sizes)
        if size < SMALLEST or self.socket is None:
            self.pipe.send((label, [bytearray(part) for part in parts], None, None))
            return
        number, descriptor = self.free.pop() if self.free else next(self.numbers), None
        if len(self.segments.get(number, b"")) < size:
            descriptor = _new_file(size + size // 4)  # pages cost nothing until they are used
            self.segments[number] = mmap.mmap(descriptor, 0)
        for start, part in zip(starts, parts, strict=True):
            self.segments[number][start : start + part.nbytes] = part
        self.pipe.send((label, sizes, number, descriptor is not None))
        if descriptor is not None:
            with selectors.DefaultSelector() as selector:  # on a full socket, macOS would fail
                selector.register(self.socket, selectors.EVENT_WRITE)
                selector.select()
            socket.send_fds(self.socket, [b"\0"], [descriptor])
            os.close(descriptor)


class Receiver:
    """The loader's end of the pipe."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe = pipe
        self.segments: dict[int, mmap.mmap] = {}
        self.returned: deque[tuple[int, bool]] = deque()  # finalizers append from any thread

    def receive(self) -> tuple[Any, list[Any]]:
        label, sizes, number, is_new = self.pipe.recv()
        if number is None:
            return label, sizes
        if is_new:
            with _as_socket(self.pipe) as connection:
                sent, descriptors, *_ = socket.recv_fds(connection, 1, 1)
            if not descriptors:
                raise OSError("Too many open files to take a batch.") if sent else EOFError()
            (descriptor,) = descriptors
            try:
                self.segments[number] = mmap.mmap(descriptor, 0)
            finally:
                os.close(descriptor)
        *starts, size = _starts(sizes)
        whole, loan = np.frombuffer(self.segments[number], np.uint8, size), object()
        weakref.finalize(whole, _give_back, self.returned, number, loan, _forks).atexit = False
        _lent.add(loan)
        if len(_lent) > MAX_LENT:
            whole = whole.copy()
        return label, [whole[start : start + n] for start, n in zip(starts, sizes, strict=True)]

    def released(self) -> list[tuple[int, bool]]:
        """The segments whose batches were freed since the last call, for `Sender.take_back`."""
        returned = [self.returned.popleft() for _ in range(len(self.returned))]
        for number, is_reusable in returned:
            if not is_reusable:
                del self.segments[number]
        return returned


def _give_back(returned: deque[tuple[int, bool]], number: int, loan: object, forks: int) -> None:
    _lent.discard(loan)
    is_reusable = forks == _forks  # a child that was forked meanwhile may still read the segment
    returned.append((number, is_reusable))


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)
