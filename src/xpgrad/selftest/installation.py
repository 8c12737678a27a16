"""The facts that the self-test prints: versions, the C compiler, the GPUs and any conflict."""

import platform
import sys
from collections.abc import Iterator
from importlib import metadata
from types import ModuleType
from typing import cast

import xpgrad
from xpgrad.adapters.cupy import CupyAdapter, dnn, libraries, packages
from xpgrad.adapters.numpy import build, native
from xpgrad.core.adapters import adapter_named
from xpgrad.core.errors import DeviceError

REQUIRED = ("numpy", "array-api-compat", "ml-dtypes", "safetensors")


def facts() -> Iterator[tuple[str, str]]:
    yield "xpgrad", xpgrad.__version__
    yield "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield "Packages", ", ".join(f"{name} {metadata.version(name)}" for name in REQUIRED)
    if native.library():
        yield "C kernels", f"{build.compiler_version()}; threads: {native.get_num_threads()}"
    else:
        yield "C kernels", "not in use, so NumPy does their work (no compiler, or XPGRAD_NATIVE=0)"
    for conflict in packages.conflicts():
        yield "Conflict", conflict
    try:
        adapter = cast(CupyAdapter, adapter_named("cupy"))
    except DeviceError as error:
        yield "GPU", f"none. {error}"
    else:
        yield from _cuda_facts(adapter.cupy, len(adapter.gpus))


def _dotted(version: int) -> str:
    return f"{version // 1000}.{version % 1000 // 10}"


def _cuda_facts(cupy: ModuleType, gpus: int) -> Iterator[tuple[str, str]]:
    runtime = cupy.cuda.runtime
    toolkit, driver = _dotted(runtime.runtimeGetVersion()), _dotted(runtime.driverGetVersion())
    yield "CuPy", f"{cupy.__version__} for CUDA {toolkit}; the driver supports {driver}"
    for topic, package, through, otherwise in [
        ("cuBLAS", libraries.nvmath(), "nvmath-python", "CuPy's matmul runs"),
        ("cuDNN", libraries.cudnn(), "cuDNN Frontend", "xpgrad's own kernels run"),
    ]:
        absent = f"not in use, so {otherwise}. To add it: {packages.install_advice()}"
        if topic == "cuDNN" and sys.version_info >= (3, 15):
            absent = f"not in use, so {otherwise}. The extras bring it up to Python 3.14."
        yield topic, f"through {through} {package.__version__}" if package else absent
    for number in range(gpus):
        gpu = runtime.getDeviceProperties(number)
        memory = f"{gpu['totalGlobalMem'] / 2**30:.0f} GiB"
        memory += "" if dnn.supports(number) else " (too old for cuDNN)"
        name, architecture = gpu["name"].decode(), f"sm_{gpu['major']}{gpu['minor']}"
        yield f"GPU {number}", f"{name}, {architecture}, {memory}"
