"""The one thing that a rank needs before it joins a job, and so before `xg.distributed` loads."""

import atexit
import os
import sys

PARENT_VARIABLE = "XPGRAD_PARENT_RANK"  # set by a rank that has joined, for its children too


def _end_the_job(pid: int) -> None:
    """MPICH's launcher lets the others wait for a rank that exits before it joins, unless by a
    signal. Other launchers end the job on any failure.
    """
    if hasattr(sys, "last_value") and pid == os.getpid() and PARENT_VARIABLE not in os.environ:
        import signal

        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


if "PMI_FD" in os.environ and os.environ.get("PMI_SIZE") != "1":
    atexit.register(_end_the_job, os.getpid())
