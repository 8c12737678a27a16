"""Recurrent layers, their cells and packed sequences, against PyTorch."""

import copy

import numpy as np
import pytest
import torch
from nn.against_torch import assert_close, both, compare_results

import xpgrad as xg
from xpgrad import nn
from xpgrad.core.trees import tree_leaves
from xpgrad.nn.utils import rnn

LIBRARIES = (xg, torch)


def twins(name, *sizes, dtype="float64", **options):
    ours = getattr(nn, name)(*sizes, dtype=dtype, **options)
    theirs = getattr(torch.nn, name)(*sizes, dtype=torch.float64, **options)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    theirs.load_state_dict({k: torch.tensor(v.numpy()) for k, v in ours.state_dict().items()})
    return ours, theirs


def compare(layers, results, inputs, dtype, second_order=False):
    ours, theirs = map(tree_leaves, results)
    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair, dtype)
    joined = [
        library.concat([part.reshape(-1) for part in parts])
        for library, parts in zip(LIBRARIES, (ours, theirs), strict=True)
    ]
    parameters = zip(*(layer.parameters() for layer in layers), strict=True)
    compare_results(*joined, [*inputs, *parameters], dtype, second_order)


def first_state(layer, leading, dtype, rng):
    """The leaves of a state, and the state as each library takes it."""
    widths = [getattr(layer, "proj_size", 0) or layer.hidden_size]
    widths += [layer.hidden_size] * (layer.mode == "LSTM")
    leaves = [both(rng.standard_normal((*leading, width)), dtype, rng) for width in widths]
    return leaves, list(zip(*leaves, strict=True)) if len(leaves) == 2 else leaves[0]


def draw_layers(name, dtype, rng):
    options = {key: bool(rng.integers(2)) for key in ("bias", "batch_first", "bidirectional")}
    options["num_layers"] = int(rng.integers(1, 3))
    if name == "RNN":
        options["nonlinearity"] = str(rng.choice(["tanh", "relu"]))
    if name == "LSTM" and rng.random() < 0.3:
        options["proj_size"] = 2
    layers = twins(name, 3, int(rng.choice([3, 19])), dtype=dtype, **options)
    return layers, options["num_layers"] * (1 + options["bidirectional"])


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_layers_with_random_options(name, seed):
    rng, dtype = np.random.default_rng(seed), ["float32", "float64"][seed % 2]
    layers, count = draw_layers(name, dtype, rng)
    batch = () if seed % 3 == 2 else (5,)
    x = both(
        rng.standard_normal((*batch, 4, 3) if layers[0].batch_first else (4, *batch, 3)), dtype, rng
    )
    leaves, states = (
        first_state(layers[0], (count, *batch), dtype, rng) if seed % 4 else ([], [None] * 2)
    )
    results = [layer(*given) for layer, *given in zip(layers, x, states, strict=True)]
    compare(layers, results, [x, *leaves], dtype, second_order=seed >= 8)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_packed_sequences(name, seed):
    rng, dtype = np.random.default_rng(seed), ["float32", "float64"][seed % 2]
    layers, count = draw_layers(name, dtype, rng)
    lengths = [6, 6, 3, 2, 1] if seed == 0 else rng.permutation([6, 4, 3, 3, 1]).tolist()
    x = both(rng.standard_normal((5, 7, 3)), dtype, rng)
    leaves, states = first_state(layers[0], (count, 5), dtype, rng)
    results = []
    for library, layer, padded, state in zip(LIBRARIES, layers, x, states, strict=True):
        tools = library.nn.utils.rnn
        out, last = layer(tools.pack_padded_sequence(padded, lengths, True, seed == 0), state)
        padded, found = tools.pad_packed_sequence(out, bool(seed % 2), -1.0, total_length=8)
        assert found.tolist() == lengths
        results.append((padded, last))
    compare(layers, results, [x, *leaves], dtype)


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    ("name", "options"),
    [("RNNCell", {"nonlinearity": "relu"}), ("GRUCell", {}), ("LSTMCell", {"bias": False})],
)
def test_cells(name, options, batch):
    rng, cells = np.random.default_rng(0), twins(name, 4, 5, dtype="float32", **options)
    x = both(rng.standard_normal((*batch, 4)), "float32", rng)
    leaves, states = first_state(cells[0], batch, "float32", rng)
    results = [(f(v, f(v, h)), f(v)) for f, v, h in zip(cells, x, states, strict=True)]
    compare(cells, results, [x, *leaves], "float32")


def test_first_weights_are_uniform_within_the_bound():
    xg.manual_seed(0)
    for parameter in nn.LSTM(30, 100, proj_size=20).parameters():
        assert 0.095 < abs(parameter).max().item() <= 0.1
        assert parameter.std().item() == pytest.approx(0.1 / 3**0.5, rel=0.1)


def test_dropout_acts_between_layers_and_only_in_training():
    layers, x = twins("GRU", 3, 4, 2, dropout=1.0), np.ones((5, 2, 3))
    for training in (True, False):
        ours, theirs = (layer.train(training) for layer in layers)
        assert_close(ours(x)[0], theirs(torch.tensor(x))[0], "float64")
    with pytest.warns(UserWarning, match="num_layers=1"):
        nn.LSTM(3, 4, dropout=0.5)


@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM"])
def test_transforms_agree_with_the_fused_derivative(name, device):
    layer = getattr(nn, name)(2, 3, bidirectional=True).to(device)
    xs = xg.asarray(np.random.default_rng(0).standard_normal((2, 3, 2), np.float32), device=device)

    def loss(x):
        return (layer(x)[0] ** 2).sum()

    each = xg.stack([xg.grad(loss)(x) for x in xs]).numpy()
    np.testing.assert_allclose(xg.vmap(xg.grad(loss))(xs).numpy(), each, atol=1e-6)
    np.testing.assert_allclose(xg.jacobian(loss)(xs[0]).numpy(), each[0], atol=1e-6)
    slope = xg.jvp(loss, (xs[0],), (xs[1],))[1].item()
    assert slope == pytest.approx((each[0] * xs[1].numpy()).sum(), abs=1e-5)


def test_a_retained_graph_gives_the_same_gradient_again():
    layer = nn.LSTM(3, 4)
    output, (h, _) = layer(np.ones((5, 2, 3)))
    loss = (output * output).sum()
    output[...] = h[...] = 7  # which must not reach what backward reads
    loss.backward(retain_graph=True)
    once = layer.weight_hh_l0.grad.numpy()
    loss.backward()
    fresh = copy.deepcopy(layer)
    fresh.zero_grad()
    (fresh(np.ones((5, 2, 3)))[0] ** 2).sum().backward()
    np.testing.assert_array_equal(layer.weight_hh_l0.grad.numpy(), 2 * once)
    np.testing.assert_allclose(fresh.weight_hh_l0.grad.numpy(), once, rtol=1e-6)


def test_an_empty_batch():
    output, (h, _) = nn.LSTM(3, 4)(np.ones((5, 0, 3)))
    assert (output.shape, h.shape) == ((5, 0, 4), (1, 0, 4))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("batch_first", [False, True])
def test_pad_sequence(batch_first, side):
    rng = np.random.default_rng(0)
    pairs = [both(rng.standard_normal((length, 2)), "float64", rng) for length in (2, 4, 1)]
    results = [
        library.nn.utils.rnn.pad_sequence(items, batch_first, -3.0, side)
        for library, items in zip(LIBRARIES, zip(*pairs, strict=True), strict=True)
    ]
    compare_results(*results, pairs, "float64")


def test_tokens_stay_integers_through_padding_and_packing(device):
    tokens = [[1, 2], [3, 4, 5], [6]]
    with xg.use(device):
        assert rnn.pad_sequence([[], [7]], batch_first=True).dtype == xg.int64
        packed = rnn.pack_sequence(tokens, enforce_sorted=False)
    assert (packed.data.tolist(), packed.batch_sizes.tolist()) == ([3, 1, 6, 4, 2, 5], [3, 2, 1])
    assert [item.tolist() for item in rnn.unpack_sequence(packed.to("cpu"))] == tokens


X = np.ones((5, 2, 3))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: nn.LSTM(4, 6)(X), r"\(steps, batch, 4\).*\(5, 2, 3\)"),
        (lambda: nn.GRU(3, 6)(X[:0]), "at least one step"),
        (lambda: nn.GRU(3, 6)(X, np.ones((1, 1, 6))), r"needs shape \(1, 2, 6\)"),
        (lambda: nn.GRU(3, 6, batch_first=True)(X, np.ones((5, 1, 6))), r"\(1, 5, 6\)"),
        (lambda: nn.LSTM(3, 6)(X, np.ones((2, 1, 2, 6))), r"pair \(h, c\)"),
        (lambda: nn.LSTMCell(3, 6)(X), r"\(batch, 3\)"),
        (lambda: nn.GRU(3, 6, proj_size=2), "Only an LSTM"),
        (lambda: nn.LSTM(3, 6, proj_size=6), "from 0 to 5"),
        (lambda: nn.LSTM(3, 0), "hidden_size"),
        (lambda: nn.RNN(3, 6, nonlinearity="gelu"), "gelu"),
        (lambda: rnn.pack_padded_sequence(X, [2, 5]), "enforce_sorted=False"),
        (lambda: rnn.pack_padded_sequence(X, [6, 5]), "up to 5 steps"),
        (lambda: rnn.pack_padded_sequence(X, [5]), "2 sequences"),
        (lambda: rnn.pack_padded_sequence(X, [5, 0]), "at least one step"),
        (lambda: rnn.pack_padded_sequence(X, [5, 1.5]), "whole numbers"),
        (lambda: nn.GRU(3, 6)(rnn.PackedSequence(X[0], [1, 2])), "never rise"),
        (lambda: rnn.pad_sequence([X[0], X]), "only in length"),
        (lambda: rnn.pad_sequence([]), "only in length"),
    ],
)
def test_bad_input_is_named(action, message):
    with pytest.raises((ValueError, TypeError), match=message):
        action()
