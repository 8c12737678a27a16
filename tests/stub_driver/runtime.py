"""The CUDA runtime and driver, as CuPy's bindings present them: one T4 that runs no kernel."""

import ctypes
import itertools
import math
from dataclasses import dataclass, field

from stub_driver.cython_api import replace

MEMORY = 8 << 30
ALIGNMENT = 512  # of cudaMalloc
DEVICE_TO_DEVICE = 3  # cudaMemcpyDeviceToDevice
MAX_GRID, MAX_THREADS, MAX_SHARED = (2**31 - 1, 65535, 65535), 1024, 48 << 10
ATTRIBUTES = {  # by cudaDeviceAttr
    1: MAX_THREADS,
    5: MAX_GRID[0],
    6: MAX_GRID[1],
    8: MAX_SHARED,
    10: 32,  # threads in a warp
    16: 40,  # multiprocessors
    75: 7,  # compute capability, major
    76: 5,  # and minor
}
PROPERTIES = {"name": b"Stub", "major": 7, "minor": 5, "warpSize": 32, "totalGlobalMem": MEMORY}


@dataclass
class Log:
    """`waits` lists calls that would block the host, and `faults` calls that CUDA would refuse."""

    launches: list = field(default_factory=list)
    waits: list = field(default_factory=list)
    faults: list = field(default_factory=list)

    def clear(self):
        for calls in (self.launches, self.waits, self.faults):
            calls.clear()


log = Log()
_handles = itertools.count(0x1000, 16)
_capturing = set()  # streams
_kernel_names = {}  # by handle
_buffers = {}  # by address
_pinned = set()  # addresses


def nothing(*args, **options):
    pass


def new_handle(*args, **options):
    return next(_handles)


def wait(cause):
    (log.faults if _capturing else log.waits).append(cause)


def _malloc(size):
    buffer = ctypes.create_string_buffer(size + ALIGNMENT)
    address = ctypes.addressof(buffer) + -ctypes.addressof(buffer) % ALIGNMENT
    _buffers[address] = buffer
    return address


def _malloc_pinned(size, flags):
    _pinned.add(address := _malloc(size))
    return address


def _free(address):
    _buffers.pop(address, None)
    _pinned.discard(address)


def _memory_type(address):
    """1 for pinned host memory, and 0 for other host memory."""
    return int(any(0 <= address - start < len(_buffers[start]) for start in _pinned))


def _check_stream(what, stream):
    if _capturing and stream not in _capturing:
        log.faults.append(f"{what} is not on the capturing stream")


def _memcpy(to, source, size, kind, stream=None):
    _check_stream("memcpy", stream)
    if stream is None and kind != DEVICE_TO_DEVICE:
        wait("memcpy")
    ctypes.memmove(to, source, size)


def _memset(to, value, size, stream=None):
    _check_stream("memset", stream)
    ctypes.memset(to, value, size)


def _get_function(module, name):
    _kernel_names[handle := new_handle()] = name
    return handle


def _launch(kernel, *configuration):
    name, grid, block = _kernel_names[kernel], configuration[:3], configuration[3:6]
    shared, stream = configuration[6:8]
    log.launches.append(name)
    _check_stream(name, stream)
    is_too_wide = any(n > limit for n, limit in zip(grid, MAX_GRID, strict=True))
    if is_too_wide or math.prod(block) > MAX_THREADS or shared > MAX_SHARED:
        log.faults.append(f"{name} has grid {grid}, block {block} and {shared} shared bytes")


def _end_capture(stream):
    _capturing.remove(stream)
    return new_handle()


def _runtime_functions(runtime):
    ignored = """setDevice _ensure_context eventDestroy eventRecord streamDestroy streamWaitEvent
        graphDestroy graphExecDestroy"""
    creating = """eventCreate eventCreateWithFlags streamCreate streamCreateWithFlags
        streamCreateWithPriority graphInstantiate"""
    return {
        **dict.fromkeys(ignored.split(), nothing),
        **dict.fromkeys(creating.split(), new_handle),
        "driverGetVersion": lambda: 13000,
        "runtimeGetVersion": lambda: 13000,
        "getDevice": lambda: 0,
        "getDeviceCount": lambda: 1,
        "getDeviceProperties": lambda device: PROPERTIES,
        "deviceGetAttribute": lambda attribute, device: ATTRIBUTES.get(attribute, 0),
        "memGetInfo": lambda: (MEMORY, MEMORY),
        "malloc": _malloc,
        "hostAlloc": _malloc_pinned,
        "free": _free,
        "freeHost": _free,
        "pointerGetMemoryType": _memory_type,
        "pointerGetAttributes": lambda at: runtime.PointerAttributes(0, at, at, _memory_type(at)),
        "memcpy": _memcpy,
        "memcpyAsync": _memcpy,
        "memset": _memset,
        "memsetAsync": _memset,
        "eventQuery": lambda event: 0,
        "streamQuery": lambda stream: 0,
        "deviceSynchronize": lambda: wait("deviceSynchronize"),
        "streamSynchronize": lambda stream: wait("streamSynchronize"),
        "eventSynchronize": lambda event: wait("eventSynchronize"),
        "streamBeginCapture": lambda stream, *mode: _capturing.add(stream),
        "streamIsCapturing": lambda stream: stream in _capturing,
        "streamEndCapture": _end_capture,
        "graphLaunch": lambda graph, stream: log.launches.append("graph"),
    }


DRIVER_FUNCTIONS = {
    "ctxGetCurrent": lambda: 1,
    "ctxGetDevice": lambda: 0,
    "moduleLoadData": new_handle,
    "moduleUnload": nothing,
    "moduleGetFunction": _get_function,
    "funcGetAttribute": lambda attribute, kernel: MAX_THREADS,
    "funcSetAttribute": nothing,
    "launchKernel": _launch,
}


def install():
    from cupy_backends.cuda.api import driver, runtime

    for module, functions in [(runtime, _runtime_functions(runtime)), (driver, DRIVER_FUNCTIONS)]:
        for name, function in functions.items():
            replace(module, name, function)

    import cupy

    def zeroed(size):
        """No kernel writes its result, so it would hold whatever an earlier array left."""
        memory = cupy.get_default_memory_pool().malloc(size)
        ctypes.memset(memory.ptr, 0, size)
        return memory

    cupy.cuda.set_allocator(zeroed)
