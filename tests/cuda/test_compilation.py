"""NVRTC compiles every instance of every kernel, which needs no GPU."""

import importlib
import pkgutil
import re
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pytest
from cuda.bindings import nvrtc
from cuda.pathfinder import find_nvidia_header_directory
from support.cuda_fusion import CASES, graph_of

from xpgrad.adapters import cupy as package
from xpgrad.adapters.cupy.launch import C_TYPES, WHOLE_PACKS, Kernel, source
from xpgrad.compiler.cuda.printer import cuda_source

for module in pkgutil.iter_modules(package.__path__):
    importlib.import_module(f"{package.__name__}.{module.name}")

FILES = sorted(f.name for f in files(package).joinpath("cuda").iterdir() if f.name.endswith(".cu"))
ARCHITECTURES = ("sm_75", "sm_80", "sm_90", "sm_120")  # T4, A100, H100 and GeForce RTX 50


def instances(file):
    return [name for k in Kernel.declared if k.file == file for name in k.instances()]


def compiled(code, names, architecture):
    """The compiler's log, and each kernel's PTX. The options are those that CuPy adds."""
    _, program = nvrtc.nvrtcCreateProgram(code.encode(), b"kernels.cu", 0, [], [])
    for name in names:
        nvrtc.nvrtcAddNameExpression(program, name.encode())
    headers = find_nvidia_header_directory("cudart")
    options = ["--std=c++17", "-ftz=true", f"-I{headers}", f"-arch={architecture}", "-Xptxas=-v"]
    options.append("--no-cache")  # what comes from the driver's cache has no log
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    lowered = [nvrtc.nvrtcGetLoweredName(program, name.encode())[1].decode() for name in names]
    nvrtc.nvrtcDestroyProgram(program)
    entries = {entry.partition("(")[0]: entry for entry in ptx.decode().split(".entry ")}
    return log.decode(), {name: entries[key] for name, key in zip(names, lowered, strict=True)}


def uses_local_memory(log):
    """The kernels that spill registers, or that keep an array on the stack."""
    reports = re.findall(r"Function properties for (\S+)\s+(?:ptxas\s+\.)?(.*stack frame.*)", log)
    return [(name, sizes.strip()) for name, sizes in reports if re.search("[1-9]", sizes)]


@pytest.mark.parametrize("file", FILES)
def test_kernels_compile_without_spills_or_warnings(file):
    names = instances(file)
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda arch: compiled(source(file), names, arch), ARCHITECTURES))
    for log, ptx in results:
        assert log.count("Compiling entry function") == len(names) > 0
        assert not re.findall(".*warning.*", log)
        assert not uses_local_memory(log)
        for name in names:
            if any(f"{C_TYPES[dtype]}, {n}" in name for dtype, n in WHOLE_PACKS):
                assert re.search(r"ld\.global(\.nc)?\.(v4\..32|v2\..64)", ptx[name]), name


@pytest.mark.parametrize("file", FILES)
def test_every_kernel_is_declared(file):
    pattern = r"(?:__global__ void|^[^#\n]*\b\w+_KERNEL)\s+(?:__launch_bounds__\(.*?\)\s+)?+(\w+)\("
    written = set(re.findall(pattern, re.sub("#define.*", "", source(file)), re.M))
    assert written == {kernel.name for kernel in Kernel.declared if kernel.file == file}


def test_a_spill_is_noticed():
    code = """__global__ void __launch_bounds__(1024, 2) crowded(float *x) {
        float kept[100];
        _Pragma("unroll") for (int i = 0; i < 100; i++) kept[i] = x[i * threadIdx.x];
        __syncthreads();
        _Pragma("unroll") for (int i = 0; i < 100; i++) x[i + threadIdx.x] = kept[99 - i];
    }"""
    assert uses_local_memory(compiled(code, ["crowded"], "sm_90")[0])


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_generated_kernels_compile_without_spills_or_warnings(architecture):
    first, *pieces = "".join(cuda_source(graph_of(name)) for name in CASES).split(" fused(")
    names = [f"fused{i}" for i in range(len(pieces))]
    code = first + "".join(f" {name}({piece}" for name, piece in zip(names, pieces, strict=True))
    log, ptx = compiled(source("fused.cuh") + code, names, architecture)
    assert not re.findall(".*warning.*", log)
    # sin, cos and tan keep a table on the stack, for large arguments.
    periodic = [
        name
        for name, piece in zip(names, pieces, strict=True)
        if re.search(r"\b(sin|cos|tan)\(", piece)
    ]
    assert len(uses_local_memory(log)) <= len(periodic)
    assert not re.findall(r"[1-9]\d* bytes spill", log)
    for name, piece in zip(names, pieces, strict=True):
        if re.search(r"float \*__restrict__ in0.*pack0 = load<4>", piece, re.S):
            assert re.search(r"ld\.global(\.nc)?\.(v4\..32|v2\..64)", ptx[name]), name
