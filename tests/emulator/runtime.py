"""`cupy.cuda`: GPUs, streams and memory."""

import contextlib
import itertools
import weakref

import numpy as np

from emulator.machine import CUDARuntimeError, KernelFault, machine

GUARD = ALIGNMENT = 256
SPOILED = 0xFF  # NaN in every floating type, and -1 in integers


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        self._size, self._total, self._limit = size, total, limit
        super().__init__(
            f"Out of memory allocating {size:,} bytes (allocated so far: {total:,} bytes)."
        )


def getDevice():
    return machine.current.gpu


def getDeviceCount():
    return machine.gpus


def setDevice(device):
    if not 0 <= device < machine.gpus:
        raise CUDARuntimeError("cudaErrorInvalidDevice: invalid device ordinal")
    machine.current.gpu = device


def getDeviceProperties(device):
    return {"name": b"Emulated GPU", "major": 9, "minor": 0, "totalGlobalMem": machine.capacity}


def runtimeGetVersion():
    return 13000


driverGetVersion = runtimeGetVersion


def deviceSynchronize():
    machine.wait("deviceSynchronize")


class Device:
    __module__ = "cupy.cuda.device"
    compute_capability = "90"

    def __init__(self, device=None):
        self.id = getDevice() if device is None else int(device)
        self._outer = []

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        self._outer.append(getDevice())
        return self.use()

    def __exit__(self, *exception):
        setDevice(self._outer.pop())

    def use(self):
        setDevice(self.id)
        return self

    def synchronize(self):
        machine.wait("Device.synchronize")

    @property
    def pci_bus_id(self):
        return f"0000:{self.id:02x}:00.0"

    @property
    def attributes(self):
        return {"MultiProcessorCount": machine.processors}

    @property
    def mem_info(self):
        return machine.capacity - Memory.used[self.id], machine.capacity


class Event:
    done = True

    def __init__(self, block=False, disable_timing=False, interprocess=False):
        self._stream, self._deferred = None, []

    def record(self, stream=None):
        pass

    def synchronize(self):
        machine.wait("Event.synchronize")


streams = weakref.WeakValueDictionary()  # by address


class Graph:
    """It keeps no memory alive, so a launch checks that what it uses is still allocated."""

    def __init__(self):
        self._work, self._memory, self._is_spoiled, self._gpu = [], {}, False, getDevice()

    def _add(self, work, memories):
        self._work += [work] if work else []
        for memory in memories:
            memory = memory._root()
            self._memory[memory.ptr] = weakref.ref(memory), memory._bytes

    def launch(self, stream=None):
        if any(memory() is None for memory, _ in self._memory.values()):
            raise KernelFault("A graph was launched on memory that has been freed")
        if self._gpu != getDevice():
            raise KernelFault("A graph was launched on another GPU")
        machine.launched("graph")
        with np.errstate(all="ignore"):
            for work in self._work:
                machine.enqueue(work)


class Stream:
    _addresses = itertools.count(0x100, 0x100)
    done = True

    def __init__(self, null=False, non_blocking=False, ptds=False):
        self.ptr, self.device_id = (0, -1) if null else (next(self._addresses), getDevice())
        self._deferred, self._awaited = [], []  # NCCL's work runs only once it is waited for
        streams[self.ptr] = self
        self._outer, self._capture = [], None

    def __enter__(self):
        self._outer.append(get_current_stream())
        return self.use()

    def __exit__(self, *exception):
        self._outer.pop().use()

    def use(self):
        machine.current.streams[getDevice() if self.ptr == 0 else self.device_id] = self
        return self

    def synchronize(self):
        machine.wait("Stream.synchronize")

    def record(self, event=None):
        event = event or Event()
        event._stream, event._deferred = self, list(self._deferred)
        return event

    def wait_event(self, event):
        self._awaited = [event._stream]
        for work in event._deferred:
            if work in event._stream._deferred:
                event._stream._deferred.remove(work)
                work()

    def is_capturing(self):
        return self._capture is not None

    def begin_capture(self, mode=None):
        if not self.ptr:
            raise RuntimeError("cannot capture on the default (legacy) stream")
        self._capture = Graph()

    def end_capture(self):
        graph, self._capture = self._capture, None
        if graph._is_spoiled:
            raise CUDARuntimeError("cudaErrorStreamCaptureInvalidated")
        return graph


Stream.null = Stream(null=True)


def get_current_stream(device_id=-1):
    return machine.current.streams.get(getDevice() if device_id < 0 else device_id, Stream.null)


class Memory:
    """An allocation, full of NaN at first, between two guards that no kernel may write to."""

    used, peak = [0] * machine.gpus, [0] * machine.gpus
    _live = {}  # noqa: RUF012 (weak references by address)

    def __init__(self, size):
        self.size, self.ptr, self.device_id = 0, 0, getDevice()
        if self.used[self.device_id] + size > machine.capacity:
            raise OutOfMemoryError(size, self.used[self.device_id])
        self.size = size
        self.used[self.device_id] += size
        self.peak[self.device_id] = max(self.peak[self.device_id], self.used[self.device_id])
        whole = np.full(size + 2 * GUARD + ALIGNMENT, SPOILED, np.uint8)
        start = GUARD + -whole.ctypes.data % ALIGNMENT
        self._guards = whole[:start], whole[start + size :]
        self._bytes = whole[start : start + size]
        self.ptr = whole.ctypes.data + start
        self._live[self.ptr] = weakref.ref(self)

    def __del__(self):
        self.used[self.device_id] -= self.size
        self._live.pop(self.ptr, None)

    def _root(self):
        return self

    def _is_intact(self):
        return all(guard.min() == SPOILED for guard in self._guards)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    @property
    def device(self):
        return Device(self.device_id)


def _fresh(size):
    return MemoryPointer(Memory(size), 0)


def get_allocator():
    return machine.current.allocator or _fresh


@contextlib.contextmanager
def using_allocator(allocator=None):
    outer, machine.current.allocator = machine.current.allocator, allocator
    try:
        yield
    finally:
        machine.current.allocator = outer


def alloc(size):
    return get_allocator()(size)


class PooledMemory:
    def __init__(self, block, free):
        self._block, self._free = block, free

    def __getattr__(self, name):
        return getattr(self._block, name)

    def __del__(self):
        self._free.append(self._block)


class MemoryPool:
    """A private pool hands a freed block out again at once, with whatever it then holds."""

    def __init__(self, allocator=None):
        self._allocator, self._free = allocator or _fresh, {}

    def malloc(self, size):
        free = self._free.setdefault((getDevice(), get_current_stream().ptr, size), [])
        block = free.pop() if free else self._allocator(size).mem
        return MemoryPointer(PooledMemory(block, free), 0)

    def used_bytes(self):
        return Memory.used[getDevice()]

    def total_bytes(self):
        return Memory.peak[getDevice()]

    def free_all_blocks(self):
        Memory.peak[getDevice()] = self.used_bytes()


_pinned = weakref.WeakValueDictionary()


def alloc_pinned_memory(size):
    memory = np.full(size, SPOILED, np.uint8)
    _pinned[memory.ctypes.data] = memory
    return memory.data


def is_memory_pinned(data):
    return any(0 <= data - start < memory.size for start, memory in _pinned.items())


def memory_at(address):
    """The bytes from a device address to the end of its allocation, for a library's stand-in."""
    starts = [start for start in Memory._live.copy() if start <= address]  # as other threads add
    memory = Memory._live.get(max(starts, default=0), lambda: None)()
    if memory and memory.device_id == getDevice() and address < memory.ptr + memory.size:
        if machine.capture is not None:
            machine.capture._add(None, [memory])
        return memory._bytes[address - memory.ptr :]
    raise CUDARuntimeError(f"cudaErrorIllegalAddress: {address:#x} is in no allocation on this GPU")
