"""Attention, through cuDNN, in tiles on cuBLAS, and on CuPy alone."""

import numpy as np
import pytest
from support.cuda_kernels import FLOATS, every_float, normal, shifted
from support.cuda_products import compare, routes

import xpgrad as xg
from xpgrad.adapters.cupy import attention_tiled, blas
from xpgrad.nn import functional as F
from xpgrad.ops.dense import DropoutSpec, attention, dropped_attention


def as_heads(x):
    """As if split from one matrix, beside other heads."""
    if x.ndim < 3:
        return x
    return np.stack([x.swapaxes(-2, -3)] * 3, -3).copy()[..., 1, :, :].swapaxes(-2, -3)


LAYOUTS = [np.asarray, as_heads, shifted, np.flip]
# The stacks of the queries and of the keys, then queries, keys, features and the values' features.
SHAPES = [
    ((), (), 1, 1, 1, 1),
    ((3,), (3,), 7, 5, 3, 4),
    ((2, 3), (2, 3), 9, 9, 8, 8),
    ((2, 2), (2, 1), 5, 37, 4, 2),
    ((2, 1, 2), (3, 2), 3, 6, 2, 5),
    ((1, 1), (), 2, 1100, 4, 4),
]


def operands(shapes, dtype, layout):
    own, others, queries, keys, features, values = shapes
    sizes = (*own, queries, features), (*others, keys, features), (*others, keys, values)
    return [layout(normal(size, dtype, seed)) for seed, size in enumerate(sizes)]


@routes("cublas", "cupy")
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shapes", SHAPES, ids=str)
def test_attention_in_tiles(shapes, causal, route, order, monkeypatch):
    rng = np.random.default_rng([*shapes[2:], causal])
    monkeypatch.setattr(attention_tiled, "TILE_BYTES", 0)
    for dtype, kind in zip(FLOATS, rng.permutation(["none", "none", "keep", "add"]), strict=True):
        monkeypatch.setattr(attention_tiled, "MIN_QUERIES", int(rng.choice([2, 4, 128])))
        monkeypatch.setattr(blas, "COPIED_IN_A_CALL", int(rng.choice([0, 1 << 20])))
        first, second = rng.choice(LAYOUTS, 2)
        shape = [rng.choice([1, n]) for n in (*shapes[0], shapes[2])] + [shapes[3]]
        mask = np.flip(normal(shape, dtype, 5))
        mask = {"none": None, "keep": mask > -0.5, "add": mask}[kind]
        options = {"scale": 0.4, "causal": causal, "constants": [3], "roundings": 3}
        compare(attention, *operands(shapes, dtype, first), mask, layout=second, **options)


@every_float
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shapes", SHAPES[1:5], ids=str)
def test_dropout_draws_the_mask_of_the_cpu(shapes, causal, dtype, monkeypatch):
    monkeypatch.setattr(attention_tiled, "TILE_BYTES", 0)
    monkeypatch.setattr(attention_tiled, "MIN_QUERIES", 4)
    options = {"scale": 0.4, "causal": causal, "dropout": DropoutSpec(0.3, 2**64 - 5, 2**32 - 9)}
    compare(dropped_attention, *operands(shapes, dtype, as_heads), None, roundings=3, **options)


@every_float
@pytest.mark.parametrize("keeps", [False, True])
def test_a_query_that_sees_no_key_gets_zeros(keeps, dtype):
    q, k, v = operands(((2,), (2,), 16, 16, 8, 8), dtype, np.asarray)
    keep = np.ones((16, 16), bool)
    keep[0, 0] = keep[3] = keep[:, 5] = False
    mask = keep if keeps else np.where(keep, 0, -np.inf).astype(dtype)
    compare(attention, q, k, v, mask, scale=0.3, causal=True, constants=[3], roundings=3)


def test_a_mask_can_learn():
    q, k, v = operands(SHAPES[2], np.float32, np.asarray)
    compare(attention, q, k, v, normal((3, 9, 9), np.float32), scale=0.3, causal=False)


@routes("cudnn")
@pytest.mark.parametrize("dtype", FLOATS[2:], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("causal", [False, True])
def test_attention_through_cudnn(causal, layout, dtype, route):
    for shapes in [
        ((2, 3), (2, 3), 17, 17, 16, 16),
        ((2,), (1,), 16, 33, 8, 24),
        ((), (), 20, 16, 8, 8),
    ]:
        q, k, v = operands(shapes, dtype, layout)
        compare(attention, q, k, v, None, scale=0.25, causal=causal, layout=layout, roundings=4)


def step(length, dtype, **options):
    x = xg.ones((1, length, 2, 8), dtype=dtype, device="cuda", requires_grad=True)
    heads = x.swapaxes(1, 2)
    out = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True, **options)
    out.backward(out.detach())
    return out


def test_cudnn_takes_half_precision(emulated):
    with emulated.launches() as launches:
        out = step(16, xg.bfloat16)
    assert [x for x in launches if "<" not in x] == ["cudnn.sdpa", "cudnn.sdpa_backward"]
    assert out.swapaxes(1, 2).array.flags.c_contiguous, "the heads join again without a copy"


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_memory_grows_with_the_length(dropout, emulated, monkeypatch):
    from emulator.runtime import Memory

    def peak(length):
        Memory.peak[0] = Memory.used[0]
        step(length, xg.float32, dropout_p=dropout)
        return Memory.peak[0] - Memory.used[0]

    monkeypatch.setattr(attention_tiled, "TILE_BYTES", 0)
    monkeypatch.setattr(attention_tiled, "MIN_QUERIES", 16)
    peak(16)
    assert peak(256) <= 4.1 * peak(64)
