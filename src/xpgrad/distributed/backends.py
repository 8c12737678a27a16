"""The two ways to move a flat buffer between ranks: MPI on the host, and NCCL on a GPU.

Each collective fills the buffers that it is given, and returns a function that waits for it.
"""

import contextlib
import socket
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from xpgrad.adapters.cupy.packages import install_advice
from xpgrad.adapters.numpy import buffer_pool
from xpgrad.core import dtypes
from xpgrad.core.adapters import Device
from xpgrad.core.boxes import Array
from xpgrad.core.dtypes import DType
from xpgrad.distributed.collective_queue import Channel
from xpgrad.distributed.process_group import world

Wait = Callable[[], None]
Request: TypeAlias = Any  # an `mpi4py.MPI.Request`
MAX_COUNT = 1 << 30  # elements in one call, since Open MPI counts them in a 32-bit int


class MpiLink:
    """Collectives through MPI. Arrays of any device are copied to the host and back."""

    def __init__(self, channel: Channel, device: Device) -> None:
        self.channel, self.device = channel, device
        self.comm, self.in_place = channel.comm, channel.mpi.IN_PLACE

    def selected(self) -> contextlib.AbstractContextManager[object]:
        """A context in which the buffers' device is the current one."""
        return contextlib.nullcontext()

    def summable(self, dtype: DType) -> DType:
        return dtypes.float32 if dtypes.is_half(dtype) else dtype

    def empty(self, length: int, dtype: DType) -> Array:
        return buffer_pool.empty((length,), dtype)

    def put(self, target: Array, array: Array, divisor: int = 1) -> None:
        array = self.device.adapter.to_host(array)
        target = target.reshape(array.shape)
        if divisor == 1:
            target[...] = array
        else:
            np.multiply(array, 1 / divisor, out=target, dtype=target.dtype)

    def result(self, flat: Array, dtype: DType) -> Array:
        return self.device.adapter.from_host(flat.astype(dtype, copy=False), self.device.handle)

    def all_reduce(self, what: str, flat: Array) -> Wait:
        requests = (self.comm.Iallreduce(self.in_place, x) for x in _parts(flat))
        return self._start(what, requests, flat)

    def reduce_scatter(self, what: str, flat: Array, out: Array) -> Wait:
        def requests() -> Iterator[Request]:
            if flat.size <= MAX_COUNT:
                yield self.comm.Ireduce_scatter_block(flat, out)
                return
            for root, share in enumerate(np.split(flat, self.comm.size)):
                for terms, sums in zip(_parts(share), _parts(out), strict=True):
                    yield self.comm.Ireduce(terms, sums, root=root)  # only the root writes sums

        return self._start(what, requests(), flat, out)

    def broadcast(self, what: str, flat: Array, root: int) -> Wait:
        return self._start(what, (self.comm.Ibcast(x, root) for x in _parts(_bits(flat))), flat)

    def all_gather(self, what: str, flat: Array) -> Wait:
        def requests(words: Array) -> Iterator[Request]:
            if words.size <= MAX_COUNT:
                yield self.comm.Iallgather(self.in_place, words)
                return
            for root, share in enumerate(np.split(words, self.comm.size)):
                yield from (self.comm.Ibcast(x, root) for x in _parts(share))

        return self._start(what, requests(_bits(flat)), flat)

    def all_to_all(self, what: str, outgoing: list[Array], incoming: list[Array]) -> Wait:
        def requests() -> Iterator[Request]:
            for rank, (theirs, ours) in enumerate(zip(incoming, outgoing, strict=True)):
                yield from (self.comm.Irecv(x, rank) for x in _parts(_bits(theirs)))
                yield from (self.comm.Isend(x, rank) for x in _parts(_bits(ours)))

        return self._start(what, requests(), *outgoing, *incoming)

    def _start(self, what: str, requests: Iterator[Request], *buffers: Array) -> Wait:
        """`requests` is lazy: it calls MPI only once all ranks have announced this collective."""
        what = f"{what} on {self.device.adapter.name}"
        call = self.channel.start(what, lambda: _RequestGroup(requests, buffers))
        return lambda: self.channel.wait(call)


class _RequestGroup(list[Request]):
    """The MPI requests for the parts of a buffer, tested as one."""

    def __init__(self, requests: Iterator[Request], buffers: tuple[Array, ...]) -> None:
        super().__init__(requests)
        self.buffers = buffers  # kept alive: MPI writes to them even if the caller has failed

    def Test(self) -> bool:
        return all(request.Test() for request in self)


def _parts(flat: Array) -> list[Array]:
    return [flat[start : start + MAX_COUNT] for start in range(0, flat.size, MAX_COUNT)]


def _bits(flat: Array) -> Array:
    """View a buffer as unsigned integers: MPI lacks some dtypes, and a copy needs none."""
    return flat.view(f"u{min(flat.itemsize, 8)}")


class NcclLink:
    """Collectives through NCCL, on their own stream, so they overlap with the backward pass."""

    def __init__(
        self, channel: Channel, device: Device, cupy: ModuleType, nccl: ModuleType
    ) -> None:
        self.channel, self.gpu, self.cupy, self.nccl = channel, device.handle, cupy, nccl
        self.rank, self.size = channel.comm.rank, channel.comm.size
        name = channel.comm.bcast(nccl.get_unique_id() if self.rank == 0 else None)
        with self.gpu:
            self.comm = nccl.NcclCommunicator(self.size, name, self.rank)
            self.stream = cupy.cuda.Stream(non_blocking=True)

    def selected(self) -> contextlib.AbstractContextManager[object]:
        return self.gpu

    def summable(self, dtype: DType) -> DType:
        return dtype

    def empty(self, length: int, dtype: DType) -> Array:
        with self.gpu:
            return self.cupy.empty(length, dtype)

    def put(self, target: Array, array: Array, divisor: int = 1) -> None:
        with self.gpu:
            target = target.reshape(array.shape)
            if divisor == 1:
                target[...] = array
            else:
                self.cupy.multiply(array, 1 / divisor, out=target)

    def result(self, flat: Array, dtype: DType) -> Array:
        with self.gpu:
            return flat.astype(dtype, copy=False)

    def all_reduce(self, what: str, flat: Array) -> Wait:
        start = flat.data.ptr
        return self._start(what, flat, self.comm.allReduce, start, start, *self._sum(flat))

    def reduce_scatter(self, what: str, flat: Array, out: Array) -> Wait:
        places = flat.data.ptr, out.data.ptr
        return self._start(what, (flat, out), self.comm.reduceScatter, *places, *self._sum(out))

    def broadcast(self, what: str, flat: Array, root: int) -> Wait:
        start, kind = flat.data.ptr, self.nccl.NCCL_UINT8
        return self._start(what, flat, self.comm.broadcast, start, start, flat.nbytes, kind, root)

    def all_gather(self, what: str, flat: Array) -> Wait:
        start, share, kind = flat.data.ptr, flat.nbytes // self.size, self.nccl.NCCL_UINT8
        own = start + self.rank * share
        return self._start(what, flat, self.comm.allGather, own, start, share, kind)

    def all_to_all(self, what: str, outgoing: list[Array], incoming: list[Array]) -> Wait:
        def exchange(stream: int) -> None:
            self.nccl.groupStart()  # the calls of a group run at once, so none blocks another
            for call, parts in ((self.comm.send, outgoing), (self.comm.recv, incoming)):
                for rank, x in enumerate(parts):
                    if x.size:
                        call(x.data.ptr, x.nbytes, self.nccl.NCCL_UINT8, rank, stream)
            self.nccl.groupEnd()

        return self._start(what, (outgoing, incoming), exchange)

    def _sum(self, flat: Array) -> tuple[int, int, int]:
        """The count, the type and the operation. A complex number is two real ones."""
        count, name = flat.size, flat.dtype.name
        if flat.dtype.kind == "c":
            count, name = 2 * count, f"float{4 * flat.dtype.itemsize}"
        return count, getattr(self.nccl, f"NCCL_{name.upper()}"), self.nccl.NCCL_SUM

    def _start(
        self, what: str, memory: object, collective: Callable[..., None], *args: int
    ) -> Wait:
        with self.gpu:
            filled = self.cupy.cuda.get_current_stream().record()
        finished = []

        def launch() -> None:
            with self.gpu:
                self.stream.wait_event(filled)
                collective(*args, self.stream.ptr)
                finished.append(self.stream.record())

        def wait(memory: object = memory) -> None:  # the default argument keeps the buffer alive
            self.channel.wait(call)
            with self.gpu:
                self.cupy.cuda.get_current_stream().wait_event(finished[0])

        call = self.channel.start(f"{what} on cupy", launch)
        return wait


Link = MpiLink | NcclLink


@cache
def link_for(device: Device) -> Link:
    channel = world().channel
    if device.adapter.name != "cupy":
        return MpiLink(channel, device)
    import cupy

    with warnings.catch_warnings(action="ignore"):  # a missing NCCL is reported below
        from cupy.cuda import nccl

    gpu = socket.gethostname(), device.handle.pci_bus_id
    gpus, found = zip(
        *channel.gather("its first call on a GPU", (gpu, nccl.available)), strict=True
    )
    if all(found) and len(set(gpus)) == len(gpus):
        return NcclLink(channel, device, cupy, nccl)
    cause = "NCCL needs a GPU for each rank, and some share one"
    if not all(found):
        cause = f"NCCL is missing. On Linux, run {install_advice()}"
    if channel.comm.rank == 0:
        message = f"GPU arrays go between ranks by way of the host, which is slow, as {cause}."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return MpiLink(channel, device)
