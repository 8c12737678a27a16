"""An element that an op never reads may hold NaN: no result or gradient may change."""

import numpy as np
import pytest

import xpgrad as xg
from xpgrad.nn import functional as F


def run(function, arrays, cotangent=None):
    """The result, and the gradient of each argument."""
    tensors = [xg.asarray(x).requires_grad_() for x in arrays]
    out = function(*tensors)
    if cotangent is None:
        cotangent = np.random.default_rng(1).uniform(1, 2, out.shape).astype(arrays[0].dtype)
    out.backward(xg.asarray(cotangent))
    return [out.numpy(), *(x.grad.numpy() for x in tensors)]


def check(function, shapes, rng, dtype, compiled=False):
    """With all inputs positive, the first has a zero gradient exactly where it is not read."""
    arrays = [rng.uniform(1, 2, shape).astype(dtype) for shape in shapes]
    clean = run(function, arrays)
    unread = run(function, [x.astype(float) for x in arrays])[1] == 0
    if compiled:
        function = xg.compile(function)
    for special in (np.nan, np.inf) * (2 if compiled else 1):
        found = run(function, [np.where(unread, dtype(special), arrays[0]), *arrays[1:]])
        for x, expected in zip(found, clean, strict=True):
            np.testing.assert_allclose(x, expected, rtol=1e-3, atol=1e-4 * abs(expected).max())
    return unread.any()


def geometry(rng, dims):
    size, stride, dilation = (tuple(rng.integers(1, n, dims).tolist()) for n in (4, 5, 4))
    padding = tuple(int(rng.integers(0, n // 2 + 1)) for n in size)
    image = [(n - 1) * gap + rng.integers(1, 7) for n, gap in zip(size, dilation, strict=True)]
    return size, {"stride": stride, "dilation": dilation, "padding": padding}, image


GROUPS = [(1, 3, 5), (1, 16, 16), (2, 3, 2), (17, 1, 1), (17, 1, 2), (5, 4, 4), (9, 2, 2)]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("groups", "inputs", "outputs"), GROUPS)
def test_convolution(groups, inputs, outputs, dtype):
    rng, tried = np.random.default_rng([groups, inputs, outputs]), 0
    for number in range(12):
        dims = number % 3 + 1
        size, options, image = geometry(rng, dims)
        conv = getattr(F, f"conv{dims}d")
        shapes = [(2, groups * inputs, *image), (groups * outputs, inputs, *size)]
        function = lambda x, w, conv=conv, options=options: conv(x, w, groups=groups, **options)  # noqa: E731
        tried += check(function, shapes, rng, dtype, number == 1 and outputs == 2)
    assert tried > 3


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("groups", "inputs", "outputs"), GROUPS)
def test_transposed_convolution_whose_padding_crops_whole_pixels(groups, inputs, outputs, dtype):
    shapes = [(2, groups * inputs, 6, 7), (groups * inputs, outputs, 2, 3)]

    def function(x, w):
        return F.conv_transpose2d(x, w, stride=(2, 1), padding=(2, 3), groups=groups)

    rng = np.random.default_rng(0)
    arrays = [rng.uniform(1, 2, shape).astype(dtype) for shape in shapes]
    clean = run(function, arrays)
    arrays[0][clean[1] == 0] = np.nan
    assert np.isnan(arrays[0]).any()
    for x, expected in zip(run(function, arrays)[:2], clean, strict=False):
        np.testing.assert_allclose(x, expected, rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["avg", "max"])
def test_pooling(name, dtype):
    rng, tried = np.random.default_rng(0), 0
    for number in range(18):
        dims = number % 3 + 1
        size, options, image = geometry(rng, dims)
        if name == "avg":
            del options["dilation"]
        pool, shape = getattr(F, f"{name}_pool{dims}d"), (2, (1, 17)[number % 2], *image)
        mean = getattr(F, f"conv{dims}d")  # which reads every element of each window
        unread = run(lambda x: mean(x, np.ones((1, shape[1], *size)), **options), [np.ones(shape)])  # noqa: B023
        x = rng.uniform(1, 2, shape).astype(dtype)
        function = lambda x: pool(x, size, **options)  # noqa: B023, E731
        found = run(function, [np.where(unread[1] == 0, dtype(np.nan), x)])
        for a, b in zip(found, run(function, [x]), strict=True):
            np.testing.assert_array_equal(a, b)
        tried += (unread[1] == 0).any()
    assert tried > 5


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_downsampling(mode):
    def function(x):
        return F.interpolate(x, size=(3, 2), mode=mode)

    assert check(function, [(2, 5, 17, 13)], np.random.default_rng(0), np.float32)


@pytest.mark.parametrize("rows", [3, 37, 70])
def test_products_and_attention_read_nothing_beside_a_view(rows):
    """The operands are slices of arrays of NaN, so a vector that overruns a row would show."""
    rng = np.random.default_rng(rows)

    def inside_nan(x):
        whole = np.full(np.add(x.shape, 20), np.nan, np.float32)
        view = whole[tuple(slice(3, 3 + n) for n in x.shape)]
        view[...] = x
        return view

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    for function, shapes in [
        (xg.matmul, [(2, rows, 67), (2, 67, 131)]),
        (F.linear, [(rows, 19), (33, 19), (33,)]),
        (F.scaled_dot_product_attention, [(2, rows, 5), (2, 21, 5), (2, 21, 7)]),
        (attend, [(2, rows, 5), (2, 90, 5), (2, 90, 7)]),
    ]:
        arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
        found = run(function, list(map(inside_nan, arrays)))
        for x, expected in zip(found, run(function, arrays), strict=True):
            np.testing.assert_allclose(x, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("causal", [False, True])
def test_a_hidden_key_changes_no_result(causal, dtype):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((2, n, 5)).astype(dtype) for n in (20, 37, 37))
    options = {"is_causal": True} if causal else {"attn_mask": np.arange(37) < 20}
    expected = run(lambda *x: F.scaled_dot_product_attention(*x, **options), [q, k, v])
    k[:, 20:] = np.nan
    found = run(lambda *x: F.scaled_dot_product_attention(*x, **options), [q, k, v])
    for i in (0, 2, 3):  # as in PyTorch, the product that gives q's gradient reads every key
        np.testing.assert_allclose(found[i], expected[i], rtol=1e-4, atol=1e-6)
