"""What tests can set and observe on the emulated GPUs."""

import contextlib
import threading
import traceback


class KernelFault(AssertionError):
    """A launch that a GPU would refuse, or on which it would misbehave."""


class CUDARuntimeError(RuntimeError):
    pass


class Current(threading.local):
    def __init__(self):
        self.gpu, self.allocator = 0, None
        self.streams = {}  # by GPU


class Machine:
    gpus = 2
    processors = 3  # so few that a kernel's blocks have to loop, even on small arrays

    def __init__(self):
        self.current = Current()
        self.reverse = False  # the order of blocks, warps and lanes
        self.capacity = 1 << 30  # the bytes on each GPU
        self._waits, self._launches = [], []

    def waits(self):
        """A context with a list of the calls inside it that would wait for a GPU."""
        return _recording(self._waits)

    def launches(self):
        """A context with a list of the names of the RawKernels launched inside it."""
        return _recording(self._launches)

    @property
    def capture(self):
        """The graph that the current stream is capturing, or None."""
        stream = self.current.streams.get(self.current.gpu)
        return stream and stream._capture

    def enqueue(self, work, *arrays):
        """Do work on these arrays, or leave it to the graph that is being captured."""
        if (graph := self.capture) is None:
            work()
        else:
            graph._add(work, [x.data.mem for x in arrays])

    def refuse_in_capture(self, error):
        if self.capture is not None:
            raise error

    def wait(self, cause):
        if self.capture is not None and cause.endswith(("ynchronize", "Create")):
            self.capture._is_spoiled = True
            raise CUDARuntimeError("cudaErrorStreamCaptureUnsupported")
        self.refuse_in_capture(
            RuntimeError("the current stream is capturing, so D2H transfers are disallowed")
        )
        for record in self._waits:
            ours = [frame for frame in traceback.extract_stack() if "xpgrad" in frame.filename]
            record.append(f"{cause} in {ours[-1].name}" if ours else cause)

    def launched(self, name):
        for record in self._launches:
            record.append(name)


@contextlib.contextmanager
def _recording(records):
    records.append([])
    try:
        yield records[-1]
    finally:
        records.pop()


machine = Machine()
