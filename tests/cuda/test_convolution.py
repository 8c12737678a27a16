"""Convolution and its transpose, through cuDNN, through cuBLAS, and on CuPy alone."""

import numpy as np
import pytest
from support.cuda_kernels import FLOATS, channels_last, every_float, normal, shifted
from support.cuda_products import compare, routes

import xpgrad as xg
from xpgrad.adapters.cupy import conv_im2col, dnn
from xpgrad.nn import functional as F
from xpgrad.ops.conv_pool import Window, convolution, transposed_convolution

LAYOUTS = [np.asarray, channels_last, shifted, np.flip]
# The channels of a group on both sides, and the groups.
CHANNELS = [(3, 5, 1), (8, 8, 1), (1, 1, 1), (2, 3, 2), (8, 8, 2), (1, 2, 3), (1, 1, 3), (1, 1, 16)]


def draw_window(rng, axes):
    size, stride, dilation = (tuple(rng.integers(1, top, axes).tolist()) for top in (4, 4, 3))
    window = Window(
        size, stride, tuple(map(tuple, rng.integers(3, size=(axes, 2)).tolist())), dilation
    )
    return window, tuple((window.extent() + rng.integers(5 - axes, size=axes)).tolist())


def compare_both(rng, window, image, channels, dtype, route, batch=3):
    inputs, outputs, groups = channels
    first, second, third = rng.choice(LAYOUTS, 3)
    weight = second(normal((groups * outputs, inputs, *window.size), dtype, 1))
    options = {"window": window, "groups": groups, "layout": third}
    options["roundings"] = 1 if route == "cublas" else 2  # the others add the bias afterwards
    for op, x, width, extra in [
        (convolution, (groups * inputs, *image), outputs, {}),
        (transposed_convolution, (len(weight), *window.positions(image)), inputs, {"size": image}),
    ]:
        bias = normal((groups * width,), dtype, 2) if rng.random() < 0.7 else None
        compare(op, first(normal((batch, *x), dtype)), weight, bias, **options, **extra)


@routes("cudnn", "cublas", "cupy")
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("channels", CHANNELS, ids=str)
def test_convolutions(channels, axes, route, order, monkeypatch):
    rng = np.random.default_rng([*channels, axes])
    for dtype, budget in zip(FLOATS, rng.permutation([1, 2000, 1 << 26, 1 << 26]), strict=True):
        monkeypatch.setattr(conv_im2col, "PATCH_BYTES", int(budget))
        compare_both(rng, *draw_window(rng, axes), channels, dtype, route)


@routes("cudnn", "cublas")
@every_float
@pytest.mark.parametrize("channels", [(4, 6, 1), (2, 3, 2), (1, 1, 37), (1, 1, 264)], ids=str)
@pytest.mark.parametrize("image", [(1, 1), (3, 5)], ids=str)
def test_windows_of_one_pixel(image, channels, dtype, route):
    window = Window((1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1))
    compare_both(np.random.default_rng(0), window, image, channels, dtype, route, batch=image[0])


def launches_of_a_step(machine, dtype=xg.float32, groups=1):
    x = xg.ones((2, 4, 5, 5), dtype=dtype, device="cuda", requires_grad=True)
    weight = xg.ones((4, 4 // groups, 3, 3), dtype=dtype, device="cuda", requires_grad=True)
    with machine.launches() as launches:
        out = F.conv2d(x, weight, groups=groups)
        out.backward(out.detach())
    assert out.max().item() == 36 // groups
    return [name.partition("<")[0] for name in launches if "sum" not in name]


def test_cudnn_runs_where_it_has_a_plan(emulated, monkeypatch):
    from emulator.dnn import pygraph

    own = ["unfold", "cublas.gemm_ex", "cublas.gemm_ex", "fold", "unfold", "cublas.gemm_ex"]
    assert launches_of_a_step(emulated) == [f"cudnn.conv_{x}" for x in ("fprop", "dgrad", "wgrad")]
    assert launches_of_a_step(emulated, xg.float64) == own
    monkeypatch.setattr(dnn, "_plan", dnn._plan.__wrapped__)
    monkeypatch.setattr(pygraph, "has_plans", False)
    assert launches_of_a_step(emulated) == own
    assert launches_of_a_step(emulated, groups=4)[:2] == ["depthwise"] * 2


def test_a_broken_cudnn_is_reported_and_worked_around(emulated, monkeypatch):
    def broken(gpu):
        raise RuntimeError("Multiple libcudart libraries found")

    monkeypatch.setattr(dnn, "_plan", dnn._plan.__wrapped__)
    monkeypatch.setattr(dnn, "_handle", broken)
    with pytest.warns(RuntimeWarning, match="Multiple libcudart.*XPGRAD_CUDNN=0"):
        assert "unfold" in launches_of_a_step(emulated)


@pytest.mark.parametrize("route", ["cudnn"], indirect=True)
def test_a_cudnn_that_fails_to_execute_gives_way(route, emulated, monkeypatch):
    def broken(*args, **options):
        raise RuntimeError("CUDNN_STATUS_EXECUTION_FAILED")

    monkeypatch.setattr("emulator.dnn.pygraph.execute", broken)
    with pytest.warns(RuntimeWarning, match="EXECUTION_FAILED"):
        assert "unfold" in launches_of_a_step(emulated)


@pytest.mark.parametrize("route", ["cudnn"], indirect=True)
@pytest.mark.parametrize("capability", ["70", "75"])
def test_volta_skips_cudnn(capability, route, emulated, monkeypatch):
    monkeypatch.setattr("cupy.cuda.Device.compute_capability", capability)
    monkeypatch.setattr(dnn, "supports", dnn.supports.__wrapped__)
    assert ("unfold" in launches_of_a_step(emulated)) == (capability == "70")
