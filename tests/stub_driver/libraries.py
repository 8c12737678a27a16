"""cuBLAS, cuSOLVER, cuFFT and Thrust, whose calls succeed and do nothing.

CuPy's own bindings still run, and with them its checks of dtypes and of stream capture.
"""

import ctypes
import importlib.util
import os
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from stub_driver.cython_api import replace
from stub_driver.runtime import new_handle, nothing, wait

LIBRARIES = (
    "libcuda.so.1", "libcublas.so.13", "libcusolver.so.12", "libcufft.so.12",
    "libcusparse.so.12", "libnvJitLink.so.13",  # which CuPy loads with cuSOLVER
)  # fmt: skip
# CuPy calls the libraries through nvmath, whose modules look each function up by name.
LOOKED_UP = {
    "cublas": "libcublas.so.13",
    "cufft": "libcufft.so.12",
    "cusolver": "libcusolver.so.12",
    "cusolverDn": "libcusolver.so.12",
}
FROM_THE_DRIVER = "cuInit@libcuda.so.1", "cuDriverGetVersion@libcuda.so.1"
WORKSPACE = 8
# Functions that return a number through a pointer: that argument's position, its type, the number.
OUTPUTS = {
    "cuDriverGetVersion": (0, "int", 13000),
    "cusolverGetProperty": (1, "int", 12),  # each part of the version
    "cufftMakePlan1d": (4, "long", WORKSPACE),
    "cufftMakePlanMany": (10, "long", WORKSPACE),
    "cufftMakePlanMany64": (10, "long", WORKSPACE),
    **{f"cublas{letter}getrsBatched": (9, "int", 0) for letter in "SDCZ"},  # the status
}


def _imported_symbols():
    """The listing of the C functions that CuPy's extension modules call."""
    packages = [importlib.util.find_spec(name) for name in ("cupy", "cupyx", "cupy_backends")]
    files = [f for package in packages for f in Path(package.origin).parent.rglob("*.so")]
    return subprocess.check_output(["nm", "--dynamic", "--undefined-only", *files], text=True)


def _looked_up_symbols():
    folder = Path(importlib.util.find_spec("nvmath").origin).parent / "bindings" / "_internal"
    for module, file in LOOKED_UP.items():
        (path,) = folder.glob(f"{module}.*.so")
        for name in re.findall(rf"({module}[A-Z]\w+)\0", path.read_text("latin-1"), re.ASCII):
            yield f"{name}@{file}"


def _definition(name):
    if name not in OUTPUTS:
        return f"int {name}() {{ return 0; }}\n"
    position, kind, number = OUTPUTS[name]
    ignored = "".join(f"long unused{i}, " for i in range(position))
    return f"int {name}({ignored}{kind} *out) {{ *out = {number}; return 0; }}\n"


def preload():
    """Build libraries in which each function returns success. The loader then uses no others."""
    os.environ["CUPY_ACCELERATORS"] = "cub"  # nvmath's FFT plans need a real driver
    symbols = "\n".join([_imported_symbols(), *_looked_up_symbols(), *FROM_THE_DRIVER])
    with tempfile.TemporaryDirectory() as folder:
        for file in LIBRARIES:
            names = set(re.findall(rf"(\w+)@{re.escape(file)}$", symbols, re.M))
            path, linking = Path(folder, file), f"-Wl,-soname,{file},--default-symver"
            command = ["gcc", "-shared", "-fPIC", linking, "-o", path, "-xc", "-"]
            subprocess.run(command, input="".join(map(_definition, names)), text=True, check=True)
            ctypes.CDLL(path)


def _sort(sort, *args):
    """Thrust has a CUDA runtime of its own, which fails once CuPy has accepted the dtype."""
    try:
        sort(*args)
    except RuntimeError as error:
        if "cudaError" not in str(error):
            raise
    wait("a sort by Thrust")


def install():
    from cupy_backends.cuda.libs import cusolver

    for name in dir(cusolver):
        if name.endswith("bufferSize"):  # the 64-bit API has a workspace on the host too
            sizes = (WORKSPACE, WORKSPACE) if name.startswith("x") else WORKSPACE
            replace(cusolver, name, lambda *args, sizes=sizes: sizes)

    from cupy.cuda import thrust
    from nvmath.bindings import cublas, cublasLt

    for name in ("sort", "argsort", "lexsort"):
        setattr(thrust, name, partial(_sort, getattr(thrust, name)))
    for name in [
        "set_math_mode",
        "set_stream",
        "set_workspace",
        "gemm_ex",
        "gemm_strided_batched_ex",
    ]:
        setattr(cublas, name, nothing)
    cublas.create = cublasLt.create = new_handle
    cublasLt.matmul = nothing
    cublasLt.matmul_algo_get_heuristic = lambda *args: ctypes.memset(args[-1], 1, 1)  # one found
    os.environ["XPGRAD_CUDNN"] = "0"  # it makes no plan without a GPU
