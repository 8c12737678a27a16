"""`topk` against PyTorch's stable sort, and sampling against the exact distribution."""

import array_api_strict
import numpy as np
import pytest
import torch

import xpgrad as xg


@pytest.mark.parametrize("seed", range(40))
def test_topk_is_the_start_of_a_stable_sort(seed):
    rng = np.random.default_rng(seed)
    length, axis = rng.choice([5, 64, 331, 1500]), seed % 2
    x = rng.integers(0, rng.choice([2, 50, 10**4]), (2, length))
    if seed % 5:
        special = rng.choice([np.nan, np.inf, -np.inf], x.shape, p=rng.dirichlet([0.2] * 3))
        x = np.where(rng.random(x.shape) < rng.choice([0, 0.01, 0.995]), special, x)
    x, k = x if axis else x.T, int(rng.integers(0, 6))
    for largest in (True, False):
        expected = torch.tensor(x).sort(dim=axis, descending=largest, stable=True)
        for ours, theirs in zip(xg.topk(x, k, axis, largest=largest), expected, strict=True):
            np.testing.assert_array_equal(
                ours.numpy(), theirs.narrow(axis, 0, k).numpy(), strict=True
            )


def test_topk_under_transforms_and_on_other_libraries():
    x = np.random.default_rng(0).random((3, 500))
    expected = np.argsort(-x)[:, :2]
    gradient = xg.grad(lambda x: xg.topk(x, k=2).values.sum())(x)
    assert (gradient == (x >= np.sort(x)[:, -2:-1])).all()
    assert (xg.vmap(lambda row: xg.topk(row, 2).indices)(x) == expected).all()
    assert xg.topk(array_api_strict.asarray(x), 2).indices.tolist() == expected.tolist()
    compiled = xg.compile(lambda x: xg.topk(x, 2).indices)
    for shift in range(5):
        assert (compiled(xg.tensor(np.roll(x, shift, 1))) == (expected + shift) % 500).all()
    with pytest.raises(ValueError, match="500, not 501"):
        xg.topk(x, 501)


def test_the_vocabulary_is_never_sorted(monkeypatch):
    lengths, argsort = [], np.argsort
    monkeypatch.setattr(np, "argsort", lambda x, **k: lengths.append(x.size) or argsort(x, **k))
    logits = xg.random.normal(size=50_000)
    xg.random.categorical(logits, top_p=0.9)
    assert not lengths
    xg.random.categorical(logits, top_k=40)
    assert 0 < max(lengths) < 1500


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.5, None, 1), (1, 3, 1), (1, None, 0.7), (2, 5, 0.6), (1, 99, 1e-9), (3, None, 0.999)],
)
def test_draws_follow_the_truncated_distribution(temperature, top_k, top_p):
    logits = np.array([[0.3, 2, -np.inf, 1.1, -1, 0.9, 1.6], [1.6, 0.9, -1, 1.1, 5, 2, 0.3]])
    xg.manual_seed(0)
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    draws = xg.random.categorical(logits.T, 0, (10_000, 2), **options).numpy()
    for row, drawn in zip(logits, draws.T, strict=True):
        order = np.argsort(-row)[:top_k]
        weights = np.exp(row[order] / temperature)
        weights[np.cumsum(weights) - weights >= top_p * weights.sum()] = 0
        expected = np.bincount(order, weights / weights.sum(), 7)
        seen = np.bincount(drawn, minlength=7) / len(drawn)
        assert not seen[expected == 0].any()
        np.testing.assert_allclose(seen, expected, atol=0.02)


def test_sampling_at_the_edges():
    logits = xg.tensor([1, 3, 2], xg.bfloat16)
    for options in ({"temperature": 0}, {"temperature": 1e-320}, {"top_k": 1}, {"top_p": 0.1}):
        assert xg.random.categorical(logits, size=4, **options).tolist() == [1] * 4
    assert set(xg.random.categorical([0, 0, 0], size=99, top_p=0.1).tolist()) == {0, 1, 2}
    draws = xg.vmap(lambda row: xg.random.categorical(row, top_p=0.5))(np.eye(6))
    assert draws.shape == (6,)
    for options in ({"temperature": -1}, {"top_k": 0}, {"top_p": 0}, {"top_p": np.nan}):
        with pytest.raises(ValueError, match="Sampling needs"):
            xg.random.categorical(logits, **options)
