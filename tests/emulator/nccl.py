"""`cupy.cuda.nccl`, on MPI. A collective runs only when a stream waits for it, at the latest moment
at which a GPU might run it. So a missing wait, or memory that is freed too early, shows.
"""

import os

import ml_dtypes
import numpy as np

from emulator import runtime
from emulator.machine import KernelFault

available = True
NCCL_SUM = 0
NCCL_UINT8, NCCL_INT64, NCCL_UINT64 = 1, 4, 5
NCCL_FLOAT16, NCCL_FLOAT32, NCCL_FLOAT64, NCCL_BFLOAT16 = 6, 7, 8, 9
_DTYPES = {1: "u1", 4: "i8", 5: "u8", 6: "f2", 7: "f4", 8: "f8", 9: ml_dtypes.bfloat16}


def get_unique_id():
    return os.urandom(128)


_group = None  # the sends and receives since groupStart()


def groupStart():
    global _group
    _group = []


def groupEnd():
    global _group
    calls, _group = _group, None
    if calls:
        communicator, stream = calls[0][:2]

        def exchange():
            requests = [start(_array(*buffer), peer) for _, _, start, buffer, peer in calls]
            for request in requests:
                request.Wait()

        communicator._defer(stream, exchange)


def _array(address, count, datatype):
    dtype = np.dtype(_DTYPES[datatype])
    memory = runtime.memory_at(address) if count else np.empty(0, np.uint8)
    if count * dtype.itemsize > memory.size:
        raise KernelFault(f"{count} of {dtype} reach past the end of their allocation")
    return memory[: count * dtype.itemsize].view(dtype)


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        from mpi4py import MPI

        self._comm, self._gpu = MPI.COMM_WORLD.Dup(), runtime.getDevice()
        ids, gpus = zip(*self._comm.allgather((commId, self._gpu)), strict=True)
        if (ndev, rank) != (self._comm.size, self._comm.rank) or set(ids) != {bytes(commId)}:
            raise KernelFault("the ranks disagree about their communicator")
        if len(set(gpus)) < ndev:
            raise KernelFault("NCCL refuses two ranks on one GPU")

    def _defer(self, stream, collective):
        stream = runtime.streams[stream]
        if runtime.getDevice() != self._gpu or stream.device_id != self._gpu:
            raise KernelFault("the collective is not on its communicator's GPU")
        if runtime.get_current_stream() not in (stream, *stream._awaited):
            raise KernelFault("the collective does not wait for the stream that fills its buffer")
        stream._awaited = []

        def work():
            with runtime.Device(self._gpu), np.errstate(all="ignore"):
                collective()

        stream._deferred.append(work)

    def _enqueue(self, stream, source, target, datatype, combine):
        def collective():
            parts = self._comm.allgather(_array(*source, datatype))
            _array(*target, datatype)[...] = combine(parts)

        self._defer(stream, collective)

    def send(self, sendbuf, count, datatype, peer, stream):
        _group.append((self, stream, self._comm.Isend, (sendbuf, count, datatype), peer))

    def recv(self, recvbuf, count, datatype, peer, stream):
        _group.append((self, stream, self._comm.Irecv, (recvbuf, count, datatype), peer))

    def allReduce(self, sendbuf, recvbuf, count, datatype, op, stream):
        assert op == NCCL_SUM
        self._enqueue(stream, (sendbuf, count), (recvbuf, count), datatype, sum)

    def broadcast(self, sendbuff, recvbuff, count, datatype, root, stream):
        self._enqueue(stream, (sendbuff, count), (recvbuff, count), datatype, lambda x: x[root])

    def reduceScatter(self, sendbuf, recvbuf, recvcount, datatype, op, stream):
        assert op == NCCL_SUM
        rank, size = self._comm.rank, self._comm.size
        source, target = (sendbuf, size * recvcount), (recvbuf, recvcount)
        self._enqueue(stream, source, target, datatype, lambda x: np.split(sum(x), size)[rank])

    def allGather(self, sendbuf, recvbuf, count, datatype, stream):
        rank, size = self._comm.rank, self._comm.size
        share = count * np.dtype(_DTYPES[datatype]).itemsize
        if recvbuf <= sendbuf < recvbuf + size * share and sendbuf != recvbuf + rank * share:
            raise KernelFault("in place, a rank must send its own part of the result")
        self._enqueue(stream, (sendbuf, count), (recvbuf, size * count), datatype, np.concatenate)
