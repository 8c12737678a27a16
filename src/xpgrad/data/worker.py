"""The worker process, which reads the batches that the loader requests until the pipe closes."""

import contextlib
import hashlib
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from xpgrad.adapters.numpy.native import set_num_threads
from xpgrad.core.devices import use
from xpgrad.data.dataset_generators import GeneratorSearch
from xpgrad.data.fetch import Exhausted, Reader
from xpgrad.data.pickling import pack_batch, unpack_job
from xpgrad.data.seeding import GeneratorAccess, derived, global_generators
from xpgrad.data.shared_memory import Sender

GRACE_SECONDS = 2.0  # how long a worker may go on with a batch after its pipe has closed
MAX_RESEEDED = 64  # a dataset's generators beyond these are seeded once an epoch, to save time


Seeded = list[tuple[str, GeneratorAccess]]  # generators, with the names that enter their seeds


@dataclass
class WorkerInfo:
    id: int
    num_workers: int
    seed: int
    dataset: Any


class WorkerJob(NamedTuple):
    reader: Reader
    init: Callable[[int], object] | None
    search: GeneratorSearch


class Task(NamedTuple):
    epoch: int  # a unique number for each epoch, even if two epochs have the same seed
    seed: int
    number: int
    indices: Any


class Failure(NamedTuple):
    """A worker's exception: its type's name, its traceback and, if possible, its pickle."""

    kind: str
    trace: str
    parts: list[bytes]


_info: WorkerInfo | None = None
_was_asked = False


def get_worker_info() -> WorkerInfo | None:
    """In a worker, its `id`, `num_workers`, `seed` and copy of the `dataset`. Elsewhere, None."""
    global _was_asked
    _was_asked = True
    return _info


def serve(pipe: Connection, job: WorkerJob | None, number: int, count: int, seed: int) -> None:
    """A worker's main loop. If `job` is None, the first message in the pipe is the pickled job."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the main process handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # drop a handler inherited from the parent
    packed = pipe.recv_bytes() if job is None else b""
    inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
    closed, sender = threading.Event(), Sender(pipe)
    threading.Thread(target=_listen, args=(pipe, inbox, closed), daemon=True).start()
    worker = None
    label: Any
    with contextlib.suppress(ConnectionError), contextlib.closing(sender):
        while (message := inbox.get()) is not None and not closed.is_set():
            returned, task = message
            sender.take_back(returned)
            try:
                worker = worker or _BatchWorker(job or unpack_job(packed), number, count, seed)
                packed = b""
                label, parts = worker.answer(pickle.loads(task))
            except Exhausted:
                label, parts = Exhausted, []
            except Exception as error:
                label, parts = _failure(error), []
            sender.send(label, parts)
            del parts


def _listen(pipe: Connection, inbox: queue.SimpleQueue[Any], closed: threading.Event) -> None:
    """Drain the pipe, so that the loader never blocks on a send. Exit when the pipe closes."""
    with contextlib.suppress(EOFError, OSError):
        while True:
            inbox.put(pipe.recv())
    closed.set()
    inbox.put(None)
    time.sleep(GRACE_SECONDS)
    os._exit(0)


def _failure(error: Exception) -> Failure:
    parts = []
    with contextlib.suppress(Exception):
        parts = [bytes(part) for part in pack_batch(error)]
    return Failure(type(error).__name__, "".join(traceback.format_exception(error)), parts)


def _seed(generators: Seeded, *keys: int) -> None:
    for name, access in generators:
        access.seed(derived(name, *keys))


def _fingerprint(access: GeneratorAccess) -> str:
    return hashlib.blake2b(repr(access.get_state()).encode()).hexdigest()


class _BatchWorker:
    def __init__(self, job: WorkerJob, number: int, count: int, seed: int) -> None:
        global _info, _was_asked
        self.reader = job.reader
        self.epoch: int | None = None
        self.info = _info = WorkerInfo(number, count, seed + number, job.reader.dataset)
        _was_asked = job.init is not None
        use("cpu")
        set_num_threads(1)
        if (torch := sys.modules.get("torch")) is not None:
            torch.set_num_threads(1)  # PyTorch's thread pool does not survive a fork
        shared = list(global_generators().items())
        _seed(shared, self.info.seed)
        dict(shared)["xpgrad"].seed(self.info.seed)
        own: Seeded = []
        if not self.reader.is_stream:  # a stream's workers may need one order, to take shares of it
            # Naming a generator by its state lets the user's seed count, and keeps two equal
            # generators equal, such as those for an image and its mask.
            found = job.search.find(dataset=self.reader.dataset, collate=self.reader.collate)
            own = [(_fingerprint(access), access) for access in found.values()]
        if job.init is not None:  # a generator that worker_init_fn seeds is not seeded again
            before = {id(access): _fingerprint(access) for _, access in own + shared}
            job.init(number)
            own, shared = (
                [(name, x) for name, x in group if _fingerprint(x) == before[id(x)]]
                for group in (own, shared)
            )
        nearest = set(list(dict(own))[:MAX_RESEEDED])
        self.each_epoch = [pair for pair in own if pair[0] not in nearest]
        # The global generators come last, as the dataset may refer to one of them.
        self.each_batch = [pair for pair in own if pair[0] in nearest] + shared

    def answer(self, task: Task) -> tuple[int | None, list[memoryview]]:
        """Read a batch. A stream's first batch may carry a checksum, to detect repeated streams."""
        is_first = task.epoch != self.epoch
        if is_first and self.epoch is not None:
            self.info.seed = derived(task.seed, 0) + self.info.id
        if is_first:
            _seed(self.each_epoch, task.seed, task.number)
        if not self.reader.is_stream:  # a batch is then the same in any worker, and on resuming
            _seed(self.each_batch, task.seed, task.number)
        elif is_first:
            _seed(self.each_batch, task.seed, self.info.id)
            self.reader.samples = None
        self.epoch = task.epoch
        parts = pack_batch(self.reader.read(task.indices))
        if self.reader.is_stream and is_first and not _was_asked:
            return hash(tuple(map(zlib.crc32, parts))), parts
        return None, parts
