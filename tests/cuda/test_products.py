"""Matrix products and linear layers. On the emulator, a reference cuBLAS checks each argument."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cupy
import numpy as np
import pytest
from support.cuda_kernels import FLOATS, every_float, exact, normal, shifted, upload
from support.cuda_products import assert_near, compare, routes

import xpgrad as xg
from xpgrad.adapters.cupy import blas, epilogues, products
from xpgrad.nn import functional as F
from xpgrad.ops import dense, linear


def transposed(x):
    return x.mT.copy().mT


def padded(x):
    """Rows with gaps between them."""
    out = np.full((*x.shape[:-1], x.shape[-1] + 3), np.nan, x.dtype)[..., 1:-2]
    out[...] = x
    return out


def interleaved(x):
    """As heads are: the rows of a stack's matrices take turns."""
    return x.swapaxes(-2, -3).copy().swapaxes(-2, -3) if x.ndim > 2 else x


def spread(x):
    return np.repeat(x, 2, -1)[..., ::2]


def repeated(x):
    return np.broadcast_to(x[:1].copy(), x.shape)


LAYOUTS = [np.asarray, transposed, padded, interleaved, spread, repeated, shifted, np.flip]
LAYOUTS += [np.asfortranarray, lambda x: padded(x.mT).mT]


@routes("cublas", "cupy")
@pytest.mark.parametrize("seed", range(12))
def test_products_of_any_layout(seed, route, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(blas, "COPIED_IN_A_CALL", seed % 2 << 20)  # loop over stacks, or copy
    for dtype in FLOATS * 3:
        m, k, n = rng.choice([1, 2, 5, 8, 17], 3)
        stack = rng.integers(1, 4, rng.integers(4))
        stacks = [np.where(rng.random(len(stack)) < 0.2, 1, stack)[rng.integers(2) :] for _ in "ab"]
        a, b = normal((*stacks[0], m, k), dtype, 1), normal((*stacks[1], k, n), dtype, 2)
        first, second, third = rng.choice(LAYOUTS, 3)
        compare(linear.matrix_product, first(a), second(b), layout=third, roundings=3)


@routes("cublas", "cupy")
@every_float
@pytest.mark.parametrize("shape", [(7,), (1, 1), (9, 7), (2, 3, 16)], ids=str)
def test_linear_layers(shape, dtype, route):
    check = partial(compare, dense.affine, roundings=1 if route == "cublas" else 2)
    for outputs, layout in zip([1, 5, 8, 5, 8, 3], LAYOUTS[:3] + LAYOUTS[5:8], strict=True):
        x, weight = normal(shape, dtype), normal((outputs, shape[-1]), dtype, 1)
        x = layout(x) if x.ndim > 1 else x
        check(x, weight, normal((outputs,), dtype, 2))
        check(x, layout(weight), spread(normal((outputs,), dtype)), constants=[0])
        check(x, weight, None, layout=shifted)


@routes("cublas", "cupy")
@every_float
@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("has_bias", [False, True])
def test_activation_epilogues(has_bias, activation, dtype, route):
    x, weight, bias = normal((2, 5, 16), dtype), normal((8, 16), dtype), normal((8,), dtype)
    operands = x, weight, bias if has_bias else None
    out = F.linear(*map(exact, operands))
    expected = F.relu(out) if activation == "relu" else F.gelu(out, approximate="tanh")
    found = products.activated_affine(*map(upload, operands), activation)
    assert_near(xg.asarray(found), expected.numpy(), dtype, roundings=2)


@pytest.mark.parametrize(("a", "b"), [((0, 3), (3, 2)), ((2, 0), (0, 3)), ((0, 2, 3), (3, 1))])
def test_empty_products(a, b):
    x, y = (xg.ones(shape, device="cuda", requires_grad=True) for shape in (a, b))
    (x @ y + F.linear(x, y.T)).sum().backward()
    assert (x @ y).tolist() == (np.ones(a) @ np.ones(b)).tolist() and not y.grad.any()


def ones(*shape, dtype=np.float32):
    return cupy.ones(shape, dtype)


def launched_by(machine, function, *args):
    """The names of the launches, and the bytes that they needed beside their result."""
    from emulator.runtime import Memory

    function(*args)
    Memory.peak[0] = Memory.used[0]
    with machine.launches() as launches:
        out = function(*args)
    return launches, Memory.peak[0] - Memory.used[0], out


@every_float
def test_views_are_multiplied_in_place(emulated, dtype, monkeypatch):
    square, heads = ones(8, 8, dtype=dtype), ones(5, 8, 3, 8, dtype=dtype).transpose(0, 2, 1, 3)
    stack = ones(2, 3, 8, 8, dtype=dtype)
    monkeypatch.setattr(blas, "COPIED_IN_A_CALL", 1)
    for a, b, calls in [
        (square.T, square[:, 1:5], ["cublas.gemm_ex"]),
        (stack, stack.mT, ["cublas.gemm_strided_batched_ex"]),
        (square, stack[..., :3], ["cublas.gemm_strided_batched_ex"]),
        (heads, heads.mT, ["cublas.gemm_strided_batched_ex"] * 3),
    ]:
        assert launched_by(emulated, linear.matrix_product, a, b)[:2] == (calls, 0)
    fused = products.activated_affine, square, square, square[0], "gelu"
    assert launched_by(emulated, *fused)[:2] == (["cublasLt.matmul"], 0)
    assert launched_by(emulated, dense.affine, *fused[1:4])[:2] == (["cublasLt.matmul"], 0)


def test_a_bias_is_added_where_cublaslt_has_no_algorithm(emulated, monkeypatch):
    from emulator import cublas

    epilogues._plan.cache_clear()
    monkeypatch.setattr(cublas.Light, "has_algorithms", False)
    launches, _, out = launched_by(emulated, dense.affine, ones(2, 3), ones(4, 3), ones(4))
    assert (launches, out.tolist()) == (["cublas.gemm_ex"], [[4] * 4] * 2)
    epilogues._plan.cache_clear()
    gc.collect()
    assert {x.kind for x in cublas.objects.values()} == {"handle", "light handle"}, "none leaks"


def test_a_leading_dimension_beyond_32_bits(emulated, monkeypatch):
    from emulator import cublas

    calls, wide = [], ones(2, 2)
    monkeypatch.setattr(cublas.Classic, "gemm_ex_64", lambda *args: calls.append(args[12]))
    wide._host = np.lib.stride_tricks.as_strided(wide._host, strides=(4 << 31, 4))
    linear.matrix_product(wide, ones(2, 2))
    assert calls == [1 << 31]


@routes("cudnn", "cublas")
def test_tf32_is_off_until_it_is_asked_for(route):
    value = 1 + 2.0**-14  # which TF32 rounds to 1
    x = xg.full((256, 256), value, dtype=xg.float32, device="cuda")
    eye = xg.eye(256, dtype=xg.float32, device="cuda")

    def results():
        images = F.conv2d(x.reshape(1, 256, 16, 16), eye.reshape(256, 256, 1, 1))
        return {out.max().item() for out in (x @ eye, F.linear(x, eye, 0 * eye[0]), images)}

    assert not xg.cuda.get_tf32() and results() == {value}
    xg.cuda.set_tf32(True)
    try:
        assert 1 in results()
    finally:
        xg.cuda.set_tf32(False)
    assert results() == {value}


@routes("cublas")
@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
def test_half_precision_is_summed_in_float32(dtype, route):
    a = xg.asarray(ones(2, 3, 1 << 13, dtype=dtype))
    assert set((a @ a.mT).astype(xg.float32).numpy().flat) == {1 << 13}


@routes("cublas")
def test_products_replay_from_a_cuda_graph(route):
    x, weight, pool = ones(2, 8, 16), ones(16, 16), cupy.cuda.MemoryPool()
    cupy.cuda.runtime.deviceSynchronize()

    def step():
        return linear.matrix_product(dense.affine(x, weight, weight[0]), x.mT)

    with cupy.cuda.Stream(non_blocking=True) as stream:
        step()
        with cupy.cuda.using_allocator(pool.malloc):
            stream.begin_capture()
            out = step()
            graph = stream.end_capture()
        x *= 2
        graph.launch(stream)
        assert set(out.get().flat) == {(2 * 16 + 1) * 2 * 16}


def test_products_do_nothing_that_a_capture_forbids(emulated, monkeypatch):
    x = ones(2, 4, 4)
    with cupy.cuda.Stream() as stream:
        dense.affine(x, x[0], x[0, 0])
        monkeypatch.setattr(stream, "is_capturing", lambda: True)
        monkeypatch.delattr(cupy, "matmul")
        monkeypatch.delattr(cupy, "dot")
        with emulated.waits() as waits:
            for op, *args in [(linear.matrix_product, x, x), (dense.affine, x, x[0], x[0, 0])]:
                assert launched_by(emulated, op, *args)[1] == blas.WORKSPACE_BYTES, "from its pool"
    assert not waits


@pytest.mark.parametrize(
    ("position", "value", "fault"),
    [
        (9, 1, "leading dimension"),
        (12, 9, "beyond its memory"),
        (8, 2, "these types"),
        (3, 1 << 31, r"gemm_ex\(2147483648\)"),
        (3, 2.0, r"gemm_ex\(2.0\)"),
    ],
)
def test_the_reference_refuses_bad_arguments(position, value, fault, emulated, monkeypatch):
    from emulator import KernelFault, cublas

    bindings = cublas.package.bindings.cublas
    real = bindings.gemm_ex
    spoiled = lambda *args: real(*args[:position], value, *args[position + 1 :])  # noqa: E731
    monkeypatch.setattr(bindings, "gemm_ex", spoiled)
    with pytest.raises(KernelFault, match=fault):
        linear.matrix_product(ones(2, 3), ones(3, 4))


def test_per_thread_streams_share_no_workspace(emulated):
    """They all have one handle."""
    x, stream = ones(1), cupy.cuda.Stream()
    stream.ptr = blas.PER_THREAD_STREAM

    def workspace():
        with stream:
            return blas.session(0).stream_and_workspace(x)[1]

    with ThreadPoolExecutor(1) as other:
        assert workspace() is workspace() is not other.submit(workspace).result()
