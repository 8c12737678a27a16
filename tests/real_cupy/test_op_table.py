"""On real CuPy, each row of the op table gives NumPy's dtypes and shapes, and can be captured."""

import numpy as np
import pytest
from op_cases import CASES

import xpgrad as xg
from xpgrad.core.dtypes import as_dtype, is_inexact
from xpgrad.selftest.cases import cases_for

PRECISIONS = ("bfloat16", "float16", "float32", "float64")
ROWS = {case.name: (case.function, case.arrays(), not case.no_derivative) for case in CASES}
ROWS |= {f"self-test {case.name}": case[1:] for case in cases_for({})}
# CuPy's own cuBLAS calls refuse a capture, cuFFT's plans have memory that a graph would not keep,
# and the compiler allows for an error from a negative power of an integer.
PLAIN_LAUNCHES = {"matmul-complex", "matmul-real-by-complex", "pow-integers"}
PLAIN_LAUNCHES |= {"fft", "ifft", "rfft", "irfft"}

pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in:RuntimeWarning")


def tensors(arrays, precision, device):
    arrays = [x.astype(as_dtype(precision)) if x.dtype == np.float64 else x for x in arrays]
    return [xg.tensor(x, device=device) for x in arrays]


def with_gradients(function, has_derivative):
    def run(*inputs):
        leaves = [x.detach().requires_grad_(has_derivative and is_inexact(x.dtype)) for x in inputs]
        out = function(*(x.copy() for x in leaves))
        if has_derivative and out.requires_grad:
            out.backward(xg.ones_like(out))
        return [out.detach(), *(x.grad for x in leaves if x.grad is not None)]

    return run


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", ROWS)
def test_dtypes_and_shapes(name, precision, log):
    function, arrays, has_derivative = ROWS[name]
    run = with_gradients(function, has_derivative)
    try:
        expected = run(*tensors(arrays, precision, "cpu"))
    except TypeError as error:  # as from a solver in half precision
        with pytest.raises(TypeError) as raised:
            run(*tensors(arrays, precision, "cuda"))
        assert str(raised.value) == str(error)
        return
    found = run(*tensors(arrays, precision, "cuda"))
    assert [x.dtype for x in found] == [x.dtype for x in expected]
    if not log.waits:  # otherwise a shape may depend on values, which are wrong here
        assert [x.shape for x in found] == [x.shape for x in expected]


@pytest.mark.parametrize("name", ROWS)
def test_a_row_that_never_waits_compiles_to_one_cuda_graph(name, log):
    function, arrays, has_derivative = ROWS[name]
    run, inputs = with_gradients(function, has_derivative), tensors(arrays, "float32", "cuda")
    run(*inputs)
    log.clear()
    run(*inputs)
    if log.waits or name.endswith("_update"):  # an update's row reads `.array`
        pytest.skip("it reads a value")
    compiled = xg.compile(run)
    for _ in range(6):
        compiled(*inputs)
    is_graph = compiled.explain().description.runs_on == "one CUDA graph"
    assert is_graph == (name not in PLAIN_LAUNCHES)
