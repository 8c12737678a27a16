"""The iterators for one epoch of a loader, and how they resume an interrupted epoch."""

from __future__ import annotations

import contextlib
import itertools
import os
import warnings
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from xpgrad.data.datasets import as_indices
from xpgrad.data.fetch import Exhausted
from xpgrad.data.pickling import unpack_batch
from xpgrad.data.seeding import derived, draw_seed
from xpgrad.data.worker import Failure, Task, WorkerJob
from xpgrad.data.worker_pool import WorkerPool, worker_exception

if TYPE_CHECKING:
    from xpgrad.data.loader import DataLoader

_epoch_numbers = itertools.count()


@dataclass
class Progress:
    """What a checkpoint needs in order to return to the same batch of the same epoch."""

    random_start: dict[str, Any]
    sampled: int = 0  # batches drawn from the sampler; workers may still be reading some
    checksum: int = 0  # of the indices of all sampled batches
    taken: int = 0
    is_over: bool = False


class Epoch:
    """The iterator of a loader without workers."""

    def __init__(self, loader: DataLoader[Any], saved: Progress | None) -> None:
        self.loader, self.reader = loader, loader._reader()
        self.backlog: deque[Task] = deque()  # batches that are sampled but not yet being read
        if saved is None:
            self._begin()
            return
        present = loader._random_state()
        loader._set_random_state(saved.random_start)
        try:
            self._begin()
            self._fast_forward(saved)
        finally:
            loader._set_random_state(present)

    def _begin(self) -> None:
        self.progress = Progress(self.loader._random_state())
        self.seed, self.name = draw_seed(self.loader.generator), next(_epoch_numbers)
        is_stream = self.reader.is_stream
        self.indices: Iterator[Any] = (
            itertools.repeat(None) if is_stream else iter(self.loader._order)
        )

    def _fast_forward(self, saved: Progress) -> None:
        """Replay the sampler up to the saved batch. Reread only what later batches depend on."""
        rereads = self.reader.is_stream or (self.loader.num_workers and self.loader.worker_init_fn)
        while self.progress.sampled < saved.sampled and (task := self._sample()):
            if rereads or task.number >= saved.taken:
                self.backlog.append(task)
        if (self.progress.sampled, self.progress.checksum) != (saved.sampled, saved.checksum):
            raise RuntimeError(
                "The loader cannot resume, as its sampler now gives other indices than in the "
                "saved epoch. Keep the data and the batch size as they were. A sampler of your own "
                "must draw its order at the start of an epoch, or from a generator that it keeps; "
                "restore any other state of it before iterating."
            )
        if rereads and sum(1 for _ in itertools.islice(self, saved.taken)) < saved.taken:
            raise RuntimeError(
                f"The loader cannot resume: it has fewer than {saved.taken} batches."
            )
        self.progress.taken = saved.taken

    def _sample(self) -> Task | None:
        progress = self.progress
        for indices in self.indices:
            if self.reader.is_batched and indices is not None:
                indices = list(as_indices(indices))  # a copy: the sampler may reuse its list
            with contextlib.suppress(TypeError, ValueError):  # a sampler may yield keys of any type
                if (keys := np.asarray(indices)).dtype.kind in "iuSU":
                    progress.checksum = zlib.crc32(keys.tobytes(), progress.checksum)
            progress.sampled += 1
            return Task(self.name, self.seed, progress.sampled - 1, indices)
        return None

    def _next_task(self) -> Task | None:
        return self.backlog.popleft() if self.backlog else self._sample()

    def _next_batch(self) -> Any:
        if (task := self._next_task()) is None:
            raise Exhausted
        try:
            return self.reader.read(task.indices)
        except KeyboardInterrupt:  # a state that is saved now must not skip this batch
            self.backlog.appendleft(task)
            self.progress.taken -= 1
            raise
        except Exhausted:
            self.progress.taken -= 1
            raise
        finally:
            self.progress.taken += 1

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        if not self.progress.is_over:
            with contextlib.suppress(Exhausted):
                return self.loader._finished(self._next_batch())
            self.progress.is_over = True
            self._warn_if_used_up()
        raise StopIteration

    def _warn_if_used_up(self) -> None:
        if self.loader._had_batches and not self.progress.taken:
            warnings.warn(
                "This epoch has no batches, though an earlier one had. A generator or an iterator "
                "can be read only once: use a list, or a class with __iter__.",
                stacklevel=3,
            )


class ParallelEpoch(Epoch):
    """The iterator of a loader with workers. A worker gets a new task for each batch it returns."""

    pool: WorkerPool | None = None

    def __init__(self, loader: DataLoader[Any], saved: Progress | None) -> None:
        self.waiting: deque[tuple[int, Task]] = deque()
        self.first_batches: set[int] = set()
        self.is_broken = False
        super().__init__(loader, saved)
        if self.pool is None:
            self._start()

    def _start(self) -> None:
        loader, count = self.loader, self.loader.num_workers
        if self.is_broken and self.reader.is_stream:
            raise RuntimeError("The workers of this epoch have stopped. Begin another epoch.")
        pool, loader._idle_pool = loader._idle_pool, None
        if pool is None or pool.owner != os.getpid() or len(pool.unanswered) != count:
            job = WorkerJob(self.reader, loader.worker_init_fn, loader._search)
            seed = derived(self.seed, self.progress.taken)
            pool = WorkerPool(loader._context(), job, count, seed)
        self.pool = pool
        with self._stopping_on_error():
            for worker in list(range(count)) * loader.prefetch_factor:
                self._ask(pool, worker)

    def _ask(self, pool: WorkerPool, worker: int) -> None:
        if (task := self._next_task()) is not None:
            self.waiting.append((worker, task))
            pool.send(worker, task)

    @contextlib.contextmanager
    def _stopping_on_error(self) -> Iterator[None]:
        """Stop the workers on any error, such as Ctrl-C, since a pipe may hold half a message."""
        try:
            yield
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        """End the workers, and queue their tasks for new workers in case iteration continues."""
        pool, self.pool, self.is_broken = self.pool, None, True
        while self.waiting:
            self.backlog.appendleft(self.waiting.pop()[1])
        if pool is not None:
            pool.close()

    def _next_batch(self) -> Any:
        if self.pool is None:
            self._start()
        while self.waiting:
            with self._stopping_on_error():
                worker, label, parts = self._receive()
            if label is Exhausted:
                continue
            self.progress.taken += 1
            if isinstance(label, Failure):
                if not (self.reader.is_stream or self.loader.persistent_workers):
                    self._stop()  # the traceback may keep this iterator, and so its workers, alive
                raise worker_exception(label, worker)
            if label is not None:
                self._warn_of_repeats(label)
            return unpack_batch(parts)
        self._release()
        raise Exhausted

    def _receive(self) -> tuple[int, Any, list[Any]]:
        pool, loader = self.pool, self.loader
        assert pool is not None
        busy = [self.waiting[0][0]] if loader.in_order else [worker for worker, _ in self.waiting]
        worker, label, parts = pool.receive(busy, loader.timeout)
        if label is not Exhausted:
            self._ask(pool, worker)
        del self.waiting[busy.index(worker)]
        return worker, label, parts

    def _warn_of_repeats(self, checksum: int) -> None:
        if checksum in self.first_batches:
            warnings.warn(
                f"Each worker reads all of {type(self.reader.dataset).__name__}, so its samples "
                "come several times. In __iter__, take a share by xg.data.get_worker_info().",
                stacklevel=4,
            )
        self.first_batches.add(checksum)

    def _release(self) -> None:
        pool, self.pool = self.pool, None
        if pool is not None and self.loader.persistent_workers and self.loader._idle_pool is None:
            pool.abandon()
            self.loader._idle_pool = pool
        elif pool is not None:
            pool.close()

    __del__ = _release
