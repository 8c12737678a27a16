"""Counting and synchronizing GPUs, and the TF32 setting. Streams and memory pools are CuPy's."""

import ctypes
import sys
from importlib.util import find_spec
from typing import cast

from xpgrad.adapters.cupy import CupyAdapter, error_slot, libraries
from xpgrad.core.adapters import adapter_named
from xpgrad.core.devices import DeviceLike, as_device
from xpgrad.core.errors import DeviceError

__all__ = ["device_count", "get_tf32", "is_available", "set_tf32", "synchronize"]


def device_count() -> int:
    """The number of GPUs that xpgrad can use, which is 0 without CuPy or a driver."""
    # Importing CuPy takes about 190 MiB, which a program without a GPU should not pay.
    if "cupy" not in sys.modules and not (find_spec("cupy") and _driver_starts()):
        return 0
    try:
        return len(cast(CupyAdapter, adapter_named("cupy")).gpus)
    except DeviceError:
        return 0


def _driver_starts() -> bool:
    """Whether NVIDIA's driver is installed and sees a GPU. CuPy starts it in the same way."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return driver.cuInit(0) == 0  # CUDA_SUCCESS


def is_available() -> bool:
    """Whether the device "cuda" exists. If it does not, asking for it says why."""
    return device_count() > 0


def synchronize(device: DeviceLike = None) -> None:
    """Wait for all work on a GPU, by default the current one, and raise any bad index it met."""
    name = f"cuda:{device}" if isinstance(device, int) else device or "cuda"
    gpu = as_device(name)
    if gpu.adapter.name != "cupy":
        raise DeviceError(f"synchronize needs a GPU, not {gpu}.")
    with gpu.handle:
        gpu.handle.synchronize()
        error_slot.raise_pending()


def set_tf32(allowed: bool) -> None:
    """Let cuBLAS and cuDNN round float32 operands to 11 bits, for tensor cores. It starts off."""
    libraries.allow_tf32 = bool(allowed)


def get_tf32() -> bool:
    """Whether `set_tf32` has allowed TF32."""
    return libraries.allow_tf32
