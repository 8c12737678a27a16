"""The queue of requests: it joins them into batches, and keeps a bad one from spoiling others."""

import asyncio
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram

from xpgrad.core.boxes import Shape
from xpgrad.serving.protocol import Arrays, RequestError
from xpgrad.serving.signature import count_rows, joined
from xpgrad.serving.worker import Worker, WorkerLostError

MAX_DELAY = 0.002  # seconds that a batch waits for more requests, and only under concurrent load
STARTS = 3  # attempts to replace a worker, before the server gives up


@dataclass(eq=False)
class Job:
    inputs: Arrays
    answer: asyncio.Future[Arrays]
    rows: int
    row_shapes: list[Shape]  # jobs can share a batch only if these are equal


class Batcher:
    def __init__(
        self, worker: Worker, max_rows: int, timeout: float, registry: CollectorRegistry
    ) -> None:
        self.worker, self.max_rows, self.timeout = worker, max_rows, timeout
        self.queue: deque[Job] = deque()
        self.unanswered: set[Job] = set()  # the queue, and the batch that is running
        self.arrival = asyncio.Event()
        self.batch_rows = Histogram(
            "xpgrad_batch_rows", "Rows in each call of the model",
            buckets=[2**n for n in range(11)], registry=registry,
        )  # fmt: skip
        self.restarts = Counter("xpgrad_worker_restarts", "Workers replaced", registry=registry)

    async def infer(self, inputs: Arrays) -> Arrays:
        answer = asyncio.get_running_loop().create_future()
        job = Job(inputs, answer, count_rows(inputs), [x.shape[1:] for x in inputs.values()])
        self.queue.append(job)
        self.unanswered.add(job)
        self.arrival.set()
        try:
            return await answer
        finally:
            self.unanswered.remove(job)
            if answer.cancelled() and job in self.queue:  # the client has gone
                self.queue.remove(job)

    async def run(self) -> None:
        """Start the worker and feed it. This ends only by raising, if no worker can be started."""
        await self.worker.start()
        is_busy = False
        while True:
            await self._replace_lost_worker()
            if not self.queue:
                await self._next_arrival(0.5)  # wakes up to notice a worker that died while idle
                continue
            while is_busy and sum(job.rows for job in self.queue) < self.max_rows:
                is_busy = await self._next_arrival(MAX_DELAY)
            if batch := self._take_batch():
                await self._answer(batch)
            is_busy = len(batch) + len(self.queue) > 1

    def close(self) -> None:
        for job in self.unanswered:
            if not job.answer.done():
                job.answer.set_exception(RequestError("The server is shutting down.", 503))

    async def _next_arrival(self, seconds: float) -> bool:
        self.arrival.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.arrival.wait()
        return self.arrival.is_set()

    def _take_batch(self) -> list[Job]:
        """The oldest job, and those after it that have its shapes and still fit."""
        batch: list[Job] = []
        rows = 0
        for job in list(self.queue):
            if not batch or (
                job.row_shapes == batch[0].row_shapes and rows + job.rows <= self.max_rows
            ):
                batch.append(job)
                rows += job.rows
                self.queue.remove(job)
        return batch

    async def _answer(self, batch: list[Job], is_retry: bool = False) -> None:
        """Run a batch. If it fails, run its parts, so that only the job at fault gets the error."""
        if not (batch := [job for job in batch if not job.answer.done()]):
            return
        await self._replace_lost_worker()
        try:
            results = await self._results(batch)
        except RequestError as error:
            is_lost = isinstance(error, WorkerLostError)
            # A worker may have been killed from outside, so a single job gets a second try.
            if len(batch) > 1 or (is_lost and error.status == 500 and not is_retry):
                # Bisect to find the bad job. If it crashes workers, try the jobs one by one.
                step = 1 if is_lost else (len(batch) + 1) // 2
                for start in range(0, len(batch), step):
                    await self._answer(batch[start : start + step], is_retry=is_lost)
            elif not batch[0].answer.done():
                batch[0].answer.set_exception(error)
            return
        for job, result in zip(batch, results, strict=True):
            if not job.answer.done():
                job.answer.set_result(result)

    async def _results(self, batch: list[Job]) -> list[Arrays]:
        rows = sum(job.rows for job in batch)
        self.batch_rows.observe(rows)
        if len(batch) == 1:
            return [await self.worker.run(batch[0].inputs, self.timeout)]
        outputs = await self.worker.run(joined([job.inputs for job in batch]), self.timeout)
        if any(x.shape[:1] != (rows,) for x in outputs.values()):
            raise RequestError("These results cannot be split into the requests' rows.")
        results, start = [], 0
        for job in batch:
            results.append({name: x[start : start + job.rows] for name, x in outputs.items()})
            start += job.rows
        return results

    async def _replace_lost_worker(self) -> None:
        for attempt in range(STARTS):
            if self.worker.is_ready:
                return
            self.restarts.inc()
            try:
                await self.worker.start()
            except RequestError:
                if attempt == STARTS - 1:
                    raise
