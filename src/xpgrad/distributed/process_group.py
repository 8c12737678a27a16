"""Joining the job that a launcher has started, and ending it when a rank fails."""

import atexit
import faulthandler
import math
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from xpgrad import cuda
from xpgrad.adapters.numpy import native
from xpgrad.distributed.collective_queue import TIMEOUT, Channel
from xpgrad.mpi_exit import PARENT_VARIABLE

INSTALL = (
    'Run pip install "xpgrad[mpi]". On a machine with no MPI of its own, also pip install mpich.'
)
# Set by Open MPI, MPICH and Slurm. Slurm is last, since mpiexec may run inside a Slurm job.
SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "PALS_RANKID")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    pid: int = 0
    _channel: Channel | None = None

    @property
    def channel(self) -> Channel:
        if self._channel is None or self.pid != os.getpid():
            raise RuntimeError(
                f"This process is a child of rank {self.rank}, such as a loader's worker. "
                "Only the ranks themselves can communicate."
            )
        return self._channel


_world: World | None = None


def init(timeout: float | timedelta = TIMEOUT) -> None:
    """Join the other ranks, and take this rank's share of the machine's cores and GPUs.

    Without a launcher, this process is the only rank. A rank that has waited `timeout` seconds
    for the others raises TimeoutError.

    >>> init()
    >>> rank(), world_size()
    (0, 1)
    """
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise ValueError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
    if (channel := world(seconds)._channel) is not None:
        channel.timeout = seconds


def world(timeout: float = TIMEOUT) -> World:
    global _world
    if _world is None:
        _world = _join(timeout)
    return _world


def rank() -> int:
    """This process's number, from 0."""
    return world().rank


def world_size() -> int:
    """The number of ranks."""
    return world().size


def local_rank() -> int:
    """This process's number among the ranks on its machine."""
    return world().local_rank


def _join(timeout: float) -> World:
    if parent := os.environ.get(PARENT_VARIABLE):  # a rank's child must not join too
        number, size, local = map(int, parent.split())
        return World(number, size, local)
    announced = next((int(os.environ[x]) for x in SIZE_VARIABLES if x in os.environ), 1)
    if announced == 1 and not any(name in os.environ for name in RANK_VARIABLES):
        if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1":
            raise RuntimeError("torchrun cannot start MPI ranks: use mpiexec -n N python ...")
        return World()
    # Importing MPI blocks in C until all ranks join, so only faulthandler can time it out.
    faulthandler.dump_traceback_later(min(timeout, 1e6), file=2, exit=True)
    try:
        import threadpoolctl
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # the latter if mpi4py finds no MPI library
        cause = str(error).partition("\n")[0]
        raise ImportError(f"Running on several ranks needs MPI ({cause}). {INSTALL}") from None
    finally:
        faulthandler.cancel_dump_traceback_later()
    if MPI.COMM_WORLD.size == 1:
        if announced > 1:
            raise RuntimeError(
                f"The launcher has started {announced} processes, but MPI sees only this one. Use "
                f"the mpiexec of the library that mpi4py has loaded ({MPI.get_vendor()[0]}), or "
                "under Slurm the plugin for it: srun --mpi=pmi2 or --mpi=pmix."
            )
        return World()
    _abort_on_errors(MPI.COMM_WORLD)
    channel = Channel(MPI)
    atexit.register(_leave, channel, os.getpid())
    machine = channel.comm.Split_type(MPI.COMM_TYPE_SHARED)
    joined = World(channel.comm.rank, channel.comm.size, machine.rank, os.getpid(), channel)
    os.environ[PARENT_VARIABLE] = f"{joined.rank} {joined.size} {joined.local_rank}"
    if machine.size < joined.size and {"PMI_FD", "MPI_LOCALNRANKS"} <= os.environ.keys():
        _abort_on_sudden_exit(int(os.environ["PMI_FD"]))
    if machine.size > 1:
        _share_cores(machine, threadpoolctl)
        if gpus := cuda.device_count():
            sys.modules["cupy"].cuda.Device(machine.rank % gpus).use()
    return joined


def _share_cores(machine: Any, threadpoolctl: Any) -> None:
    """Divide the cores among the ranks that the launcher has bound to the same ones."""
    cores = os.sched_getaffinity(0) if sys.platform == "linux" else set(range(os.cpu_count() or 1))
    sharers = sum(not cores.isdisjoint(theirs) for theirs in machine.allgather(cores))
    share = max(1, native._usable_cores() // sharers)
    if native._threads is None:
        native.set_num_threads(share)
    for pool in threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers:
        pool.set_num_threads(min(pool.num_threads, native.get_num_threads()))


def _abort_on_errors(comm: Any) -> None:
    report, pid = sys.excepthook, os.getpid()

    def report_and_abort(*error: Any) -> None:
        try:
            report(*error)
        finally:
            if os.getpid() == pid:
                _abort(comm, f"it raised {error[0].__name__}")

    sys.excepthook = report_and_abort


def _abort_on_sudden_exit(launcher_socket: int) -> None:
    """Have a shell ask MPICH's launcher to end the job, if this rank exits without cleaning up.

    After `os._exit` or C's `exit`, that launcher would leave the ranks on other machines waiting.
    The shell reads a line at a normal exit, and otherwise only the end of its pipe.
    """
    script = "read line || echo cmd=abort exitcode=1"  # a command of the PMI protocol
    shell = subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=launcher_socket)
    pipe: Any = shell.stdin
    os.register_at_fork(after_in_child=pipe.close)
    atexit.register(lambda: pipe.closed or shell.communicate(b"\n"))


def _leave(channel: Channel, pid: int) -> None:
    """At exit, join one last collective, so that a rank waiting for this one raises, not hangs."""
    if os.getpid() != pid or channel.mpi.Is_finalized():
        return
    try:
        if channel.has_timed_out:
            raise TimeoutError("it has given up waiting for the others")
        _flush()
        channel.timeout = math.inf  # the others may have work of their own left
        channel.barrier("the end of its script")
    except BaseException as error:
        _abort(channel.comm, str(error).rstrip("."))


def _abort(comm: Any, cause: str) -> None:
    try:
        sys.stderr.write(f"Rank {comm.rank} of {comm.size} ends the job: {cause}.\n")
        _flush()
        time.sleep(0.2)  # or the launcher may be gone before it has passed the message on
    finally:
        comm.Abort(1)


def _flush() -> None:
    for stream in (sys.stderr, sys.stdout):
        if stream is not None and not stream.closed:
            stream.flush()
