"""The loader's side of its workers: starting them, sending and receiving, and stopping them."""

import contextlib
import os
import pickle
import signal
import time
import weakref
from multiprocessing import connection
from typing import Any

from xpgrad.data.pickling import PackedOnStart, pack_job, unpack_batch
from xpgrad.data.shared_memory import Receiver
from xpgrad.data.worker import GRACE_SECONDS, Failure, Task, WorkerJob, serve

CHECK_SECONDS = 0.25  # poll for dead workers, whose pipes a child process may be keeping open

_pipes: weakref.WeakSet[Any] = weakref.WeakSet()


class WorkerPool:
    """Worker processes that each answer their tasks in order. They stop when the pool is freed."""

    def __init__(self, context: Any, job: WorkerJob, count: int, seed: int) -> None:
        self.processes: list[Any] = []
        self.receivers: list[Receiver] = []
        self.unanswered = [0] * count  # for each worker, the number of unanswered tasks
        self.unwanted = [0] * count  # the unanswered tasks of an abandoned epoch, to be discarded
        self.owner = os.getpid()
        self.close = weakref.finalize(self, _stop, self.owner, self.processes, self.receivers)
        try:
            self._start(context, job, count, seed)
        except BaseException:
            self.close()
            raise

    def _start(self, context: Any, job: WorkerJob, count: int, seed: int) -> None:
        is_forked, packed = context.get_start_method() == "fork", b""
        if not is_forked:
            with contextlib.suppress(RuntimeError, pickle.PicklingError):  # see PackedOnStart
                packed = pack_job(job)
        arguments: list[Any] = []
        for number in range(count):
            ours, theirs = context.Pipe()
            _pipes.add(ours)
            self.receivers.append(Receiver(ours))
            arguments.append(job if is_forked else None if packed else PackedOnStart(job))
            with theirs:
                args = theirs, arguments[-1], number, count, seed
                process = context.Process(target=serve, args=args, daemon=True)
                process.start()
            self.processes.append(process)
        for receiver, argument in () if is_forked else zip(self.receivers, arguments, strict=True):
            with contextlib.suppress(ConnectionError):  # `receive` reports the death
                receiver.pipe.send_bytes(packed or argument.packed)

    def send(self, worker: int, task: Task) -> None:
        receiver, packed = self.receivers[worker], pickle.dumps(task)
        self.unanswered[worker] += 1
        with contextlib.suppress(ConnectionError):
            receiver.pipe.send((receiver.released(), packed))

    def abandon(self) -> None:
        self.unwanted = self.unanswered.copy()

    def receive(self, workers: list[int], timeout: float) -> tuple[int, Any, list[Any]]:
        """Wait for an answer from any of `workers`. If several are ready, take the first listed."""
        pipes = {self.receivers[worker].pipe: worker for worker in workers}
        deadline = time.monotonic() + timeout
        while True:
            if ready := connection.wait(pipes, min(CHECK_SECONDS, timeout or CHECK_SECONDS)):
                worker = next(worker for pipe, worker in pipes.items() if pipe in ready)
                try:
                    label, parts = self.receivers[worker].receive()
                except (EOFError, OSError):
                    self.processes[worker].join(GRACE_SECONDS)
                    self._check_alive()
                    raise
                self.unanswered[worker] -= 1
                if not self.unwanted[worker]:
                    return worker, label, parts
                self.unwanted[worker] -= 1
                deadline = time.monotonic() + timeout
            self._check_alive()
            if timeout and time.monotonic() > deadline:
                raise RuntimeError(f"The DataLoader timed out after {timeout} seconds.")

    def _check_alive(self) -> None:
        for number, process in enumerate(self.processes):
            if (code := process.exitcode) is None:
                continue
            if code < 0:
                end = f"was killed by signal {-code} ({signal.strsignal(-code)})"
                advice = "If memory ran out, lower num_workers, prefetch_factor or batch_size."
            else:
                end = f"exited unexpectedly with code {code}"
                advice = 'If workers are spawned, a script needs `if __name__ == "__main__":`.'
            raise RuntimeError(f"DataLoader worker {number} (pid {process.pid}) {end}. {advice}")


def _stop(owner: int, processes: list[Any], receivers: list[Receiver]) -> None:
    if os.getpid() != owner:
        return
    try:
        for receiver in receivers:
            receiver.pipe.close()
            receiver.segments.clear()
        deadline = time.monotonic() + GRACE_SECONDS
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
    finally:
        for process in processes:
            process.kill()
        while processes:
            processes.pop().join()


def worker_exception(failure: Failure, worker: int) -> Exception:
    """Unpickle a worker's exception, and add the worker's traceback to its message."""
    report = f"Raised in DataLoader worker {worker}:\n{failure.trace.rstrip()}"
    try:
        error = unpack_batch(failure.parts)
    except Exception:
        return RuntimeError(f"{failure.kind}, which does not survive pickling. {report}")
    if error.args == (str(error),):
        error.args = (f"{error}\n\n{report}",)
    if report not in str(error):
        error.add_note(report)
    return error


def _close_inherited_pipes() -> None:
    """In a forked child, close the loader's pipes, or workers would miss the loader's death."""
    for pipe in _pipes:
        pipe.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited_pipes)
