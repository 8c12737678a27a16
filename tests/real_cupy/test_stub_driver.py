"""The stub driver shows the faults of CuPy that the adapter has to avoid."""

import cupy
import pytest

from xpgrad.adapters.cupy.graphs import CapturedGraph
from xpgrad.adapters.cupy.launch import bfloat16


def test_a_kernel_that_does_not_compile_raises():
    with pytest.raises(cupy.cuda.compiler.CompileException):
        cupy.ElementwiseKernel("T x", "T y", "y = undeclared(x)")(cupy.ones(3, bfloat16))


@pytest.mark.parametrize(
    "work", [lambda x: x.get(), lambda x: x @ x, lambda x: cupy.asarray([1.0, 2.0])]
)
def test_cupy_refuses_what_cannot_be_captured(work):
    x = cupy.ones((2, 2))
    with pytest.raises(RuntimeError, match="captur"):
        CapturedGraph(lambda: work(x))


def test_a_wait_is_logged_and_during_a_capture_is_a_fault(log):
    x = cupy.ones(3)
    cupy.argsort(x)
    assert log.waits and not log.faults
    CapturedGraph(lambda: cupy.argsort(x))
    assert log.faults.pop() == "a sort by Thrust"


def test_a_grid_that_is_too_tall_is_a_fault(log):
    cupy.RawKernel('extern "C" __global__ void tall() {}', "tall")((1, 1 << 16), (1,), ())
    assert log.faults.pop().startswith("tall has grid")
