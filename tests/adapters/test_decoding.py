"""The kernels for one token at a time: matrix-vector products, and attention with few queries."""

import re
import tracemalloc

import numpy as np
import pytest

import xpgrad as xg
from xpgrad.adapters.numpy import native
from xpgrad.nn import functional as F


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "float32")


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize(("inputs", "outputs"), [(576, 192), (1031, 67), (3, 22001), (70001, 2)])
def test_linear_on_few_rows(rows, inputs, outputs):
    x, bias = normal(rows, 2 * inputs)[:, :inputs], normal(outputs)
    weight = normal(outputs, inputs + 1)[::-1, 1:]
    found = F.linear(*map(xg.asarray, (x, weight, bias))).numpy()
    np.testing.assert_allclose(found, x.astype(float) @ weight.T + bias, 0, 1e-5 * inputs**0.5)


def attention(q, k, v, mask, causal):
    k, v = (np.repeat(x, q.shape[-3] // x.shape[-3], -3).astype(float) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    weights = np.exp(scores) * (np.tri(*scores.shape[-2:]) if causal else 1)
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300) @ v


@pytest.mark.parametrize("seed", range(40))
def test_grouped_attention(seed):
    rng = np.random.default_rng(seed)
    queries, keys, size, values = map(rng.choice, ([1, 1, 2, 3, 7], [1, 17, 300], [5, 64], [3, 70]))
    key_heads, value_heads = [(3, 3), (2, 2), (1, 1), (6, 6), (2, 3), (1, 2)][seed % 6]
    q, k = normal(2, 6, queries, size), normal(2, key_heads, keys, size, seed=1)
    v = normal(2, value_heads, keys, values, seed=2)
    shapes = [(keys,), (6, queries, keys), (2, 1, 1, keys)]
    mask = None if seed % 5 > 2 else normal(*shapes[seed % 5])
    mask = mask > 0 if mask is not None and seed % 2 else mask
    causal = seed % 4 == 0
    found = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)
    np.testing.assert_allclose(found.numpy(), attention(q, k, v, mask, causal), 0, 1e-5)


def test_gradients_of_grouped_attention():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    def repeated(q, k, v):
        return attend(q, k.repeat(2, 1), v.repeat(2, 1))

    arrays = [xg.asarray(normal(2, heads, 5, 8, seed=i)) for i, heads in enumerate((4, 2, 2))]
    found, expected = (
        xg.grad(lambda x, f=f: xg.sin(f(*x)).sum())(arrays) for f in (attend, repeated)
    )
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 0, 1e-5)


def test_a_nan_key_spoils_only_its_own_group():
    q, k = normal(4, 1, 8), normal(2, 40, 8)
    k[1, 33, 2] = np.nan
    found = F.scaled_dot_product_attention(q, k, normal(2, 40, 8), enable_gqa=True).numpy()
    assert np.isfinite(found[:2]).all() and np.isnan(found[2:]).all()


def test_grouped_attention_does_not_copy_the_keys(monkeypatch):
    monkeypatch.setattr("xpgrad.adapters.numpy.buffer_pool.SMALLEST", 1 << 40)  # for tracemalloc
    q, k = xg.tensor(normal(1, 8, 1, 128)), xg.tensor(normal(1, 2, 1024, 128))
    F.scaled_dot_product_attention(q, k, k, enable_gqa=True)
    tracemalloc.start()
    F.scaled_dot_product_attention(q, k, k, enable_gqa=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < k.size * 4 / 2


def test_a_compiled_step_reads_its_cache_in_place():
    def decoder():
        cache = xg.zeros((2, 4096, 64), xg.float32)

        def step(x):
            cache[:, 4000:4001] = x
            out = F.scaled_dot_product_attention(x, cache[:, :4001], cache[:, :4001]) * 2
            return out, cache[:, 4000]  # this slice must keep its value after the next write

        return lambda x: [part.copy() for part in step(x)]

    compiled, plain = xg.compile(decoder()), decoder()
    inputs = [xg.tensor(normal(2, 1, 64, seed=seed)) for seed in range(6)]
    for found, expected in zip([*map(compiled, inputs)], map(plain, inputs), strict=True):
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours.numpy(), theirs.numpy(), 0, 1e-6)
    if native.library():
        arena = re.search(r"The arena has ([\d,]+)", str(compiled.explain()))
        assert int(arena[1].replace(",", "")) < 4001 * 64
