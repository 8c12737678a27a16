"""The emulator catches the faults that it is there to catch."""

import cupy
import numpy as np
import pytest
from emulator import KernelFault
from support.cuda_kernels import check, normal

from xpgrad.adapters.cupy import launch, softmax
from xpgrad.ops import activations

pytestmark = pytest.mark.usefixtures("emulated")


def run(body, *args, parameters="float *x", block=(64,), **options):
    code = f"{launch.source('common.cuh')}\n__global__ void probe({parameters}) {{ {body} }}"
    kernel = cupy.RawModule(code=code, name_expressions=["probe"]).get_function("probe")
    kernel((1,), block, args, **options)


@pytest.mark.parametrize("barrier", [0, 1])
def test_softmax_fails_without_either_barrier(barrier, order, monkeypatch):
    x = normal((3, 1100), np.float32)
    check(activations.softmax, x)
    pieces = launch.source("softmax.cu").split("__syncthreads();")
    assert len(pieces) == 3
    broken = pieces[0] + "__syncthreads();" * barrier + pieces[1]
    broken += "__syncthreads();" * (1 - barrier) + pieces[2]
    monkeypatch.setattr(launch, "source", lambda file: broken)
    monkeypatch.setattr(launch.Kernel, "declared", [])
    copy = launch.Kernel("softmax.cu", "softmax_backward", [(x.dtype, 4, False)])
    monkeypatch.setattr(softmax, "SOFTMAX_BACKWARD", copy)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check(activations.softmax, x)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[threadIdx.x + 1] = 0;", "wrote beyond argument 0"),
        ("store(x, load<4>(x + 1));", "misaligned"),
        ("if (threadIdx.x < 40) __syncthreads();", "skip a barrier"),
        ("if (threadIdx.x) __syncthreads(); else warp_reduce(1.f, Add{});", "shuffle waits"),
        ("int i = threadIdx.x; x[0] = i * (1 << 30);", "overflow"),
        ("__shared__ float few[8]; x[0] = few[threadIdx.x / 8 + 1];", "beyond a fixed array"),
        ("dynamic_shared[threadIdx.x] = 0;", "beyond shared memory"),
    ],
)
def test_faults_in_a_kernel(body, message):
    with pytest.raises(KernelFault, match=message):
        run(body, cupy.zeros(64, np.float32), shared_mem=32)


def test_memory_starts_as_nan():
    x = cupy.empty(2, np.float32)
    body = "__shared__ float kept; x[0] = kept; kept = 1;"
    for _ in range(2):
        run(body, x, block=(1,))
    assert np.isnan(x.get()).all()


def test_arguments_are_checked_against_the_signature():
    x, options = cupy.zeros(1, np.float32), {"parameters": "float *x, int n, float y"}
    run("*x = n * y;", x, np.int32(3), np.float32(0.5), **options)
    assert x.item() == 1.5
    for args, message in [
        ((x, 3, np.float32(1)), "is int64, not int32"),
        ((x, np.int32(3), 1.0), "is float64, not float32"),
        ((x.astype(float), np.int32(3), np.float32(1)), r"is float64\*, not float32\*"),
        ((x.get(), np.int32(3), np.float32(1)), r"is float32, not float32\*"),
        ((x, np.int32(3)), "takes 3 arguments, not 2"),
    ]:
        with pytest.raises(KernelFault, match=message):
            run("*x = n * y;", *args, **options)


def test_arrays_are_as_strict_as_cupys(emulated):
    x = cupy.arange(3.0)
    for mistake in (lambda: x + np.ones(3), lambda: np.asarray(x), lambda: cupy.exp([1.0])):
        with pytest.raises(TypeError):
            mistake()
    with cupy.cuda.Device(1), pytest.raises(ValueError, match="current device"):
        x + 1
    with emulated.waits() as waits:
        assert x[cupy.asarray([4])].sum().shape == ()
        assert not waits
        assert float(x[x > 1][0]) == 2
    assert len(waits) == 2
