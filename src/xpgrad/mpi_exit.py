"""An `atexit` hook that ends an MPICH job if a rank fails before it calls `distributed.init()`."""

import atexit
import os
import sys

PARENT_VARIABLE = "XPGRAD_PARENT_RANK"  # set by a rank that has joined, for its children too


def _end_the_job(pid: int) -> None:
    """Die by a signal. After a plain exit, MPICH's launcher would leave the other ranks waiting."""
    if hasattr(sys, "last_value") and pid == os.getpid() and PARENT_VARIABLE not in os.environ:
        import signal

        for stream in filter(None, (sys.stdout, sys.stderr)):
            stream.flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)


if "PMI_FD" in os.environ and os.environ.get("PMI_SIZE") != "1":
    atexit.register(_end_the_job, os.getpid())
