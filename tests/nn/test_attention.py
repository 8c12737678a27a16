"""Attention and Transformer layers against PyTorch, with its weights loaded."""

import pickle

import numpy as np
import pytest
import torch
from nn.against_torch import assert_close, both, compare_results

import xpgrad as xg
from xpgrad import nn

pytestmark = pytest.mark.filterwarnings(
    "ignore:enable_nested_tensor", "ignore:Support for mismatched"
)
BATCH, QUERIES, KEYS, WIDTH, HEADS = 3, 5, 7, 6, 2


def twins(build, dtype, rng):
    """The same module in both libraries, with random values in every parameter."""
    ours, theirs = build(nn).to(dtype), build(torch.nn).double()
    assert list(ours.state_dict()) == list(theirs.state_dict())
    state = {
        key: rng.normal(0, 0.5, value.shape).astype(dtype)
        for key, value in ours.state_dict().items()
    }
    ours.load_state_dict(state)
    theirs.load_state_dict({key: torch.tensor(value.astype(float)) for key, value in state.items()})
    return ours, theirs


def check(modules, inputs, options, dtype, rng, pick=lambda out: out, their_options=None):
    pairs = {id(x): both(x, dtype, rng) for x in inputs}
    settings = {key: both(x, dtype, rng, False) for key, x in options.items()}
    ours, theirs = (
        module(
            *(pairs[id(x)][side] for x in inputs),
            **{key: pair[side] for key, pair in settings.items()} | (extra or {}),
        )
        for side, (module, extra) in enumerate(zip(modules, [None, their_options], strict=True))
    )
    parameters = zip(*(module.parameters() for module in modules), strict=True)
    compare_results(pick(ours), pick(theirs), [*pairs.values(), *parameters], dtype)
    return ours, theirs


def sequence(rng, length, batch_first, width=WIDTH):
    """Without a batch if `batch_first` is None."""
    leading = {None: (length,), True: (BATCH, length), False: (length, BATCH)}[batch_first]
    return rng.standard_normal((*leading, width))


def random_mask(rng, *shape):
    """None, boolean or floating. The first key stays visible, as PyTorch may give NaN without."""
    hidden = (rng.random(shape) < 0.3) & (np.arange(shape[-1]) > 0)
    return [None, hidden, np.where(hidden, -np.inf, rng.standard_normal(shape))][rng.integers(3)]


def masks(rng, queries, keys, batch_first):
    batch = () if batch_first is None else (BATCH,)
    per_head = (HEADS * int(np.prod(batch)),) if rng.integers(2) else ()
    return random_mask(rng, *per_head, queries, keys), random_mask(rng, *batch, keys)


def flags(rng, *names):
    return {name: bool(rng.integers(2)) for name in names}


@pytest.mark.parametrize("seed", range(40))
def test_attention_with_random_options(seed):
    rng, dtype = np.random.default_rng(seed), ["float32", "float64"][seed % 2]
    batch_first, kind = [None, True, False][seed % 3], rng.choice(["self", "cross", "widths"])
    settings = flags(rng, "bias", "add_bias_kv", "add_zero_attn") | {
        "batch_first": bool(batch_first)
    }
    inputs = [sequence(rng, QUERIES, batch_first)] * 3
    if kind == "cross":
        inputs[1:] = [sequence(rng, KEYS, batch_first)] * 2
    elif kind == "widths":
        settings |= {"kdim": 3, "vdim": 5}
        inputs[1:] = [sequence(rng, KEYS, batch_first, width) for width in (3, 5)]
    options = flags(rng, "need_weights", "average_attn_weights")
    keys = QUERIES if kind == "self" else KEYS
    options["attn_mask"], options["key_padding_mask"] = masks(rng, QUERIES, keys, batch_first)
    modules = twins(lambda nn: nn.MultiheadAttention(WIDTH, HEADS, **settings), dtype, rng)
    ours, theirs = check(modules, inputs, options, dtype, rng, lambda out: out[0])
    if options["need_weights"]:
        assert_close(ours[1], theirs[1], dtype)
    else:
        assert ours[1] is None


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("extra", [False, True])
def test_is_causal_needs_no_mask(need_weights, extra):
    rng = np.random.default_rng(0)
    modules = twins(lambda nn: nn.MultiheadAttention(WIDTH, HEADS, 0, True, extra), "float64", rng)
    mask = {"attn_mask": torch.ones(QUERIES, QUERIES).triu(1).bool(), "is_causal": False}
    options = {"is_causal": True, "need_weights": need_weights}
    check(
        modules, [sequence(rng, QUERIES, False)] * 3, options, "float64", rng, lambda y: y[0], mask
    )


@pytest.mark.parametrize("seed", range(12))
def test_transformer_with_random_options(seed):
    rng, batch_first = np.random.default_rng(seed), [None, True, False][seed % 3]
    settings = flags(rng, "norm_first", "bias") | {"batch_first": bool(batch_first)}

    def build(nn):
        activation = ["relu", "gelu", nn.functional.tanh, nn.functional.silu][seed % 4]
        return nn.Transformer(
            WIDTH, HEADS, 2, 2, 9, 0.0, activation, **settings, layer_norm_eps=0.1
        )

    options = {}
    for name, shape in {
        "src": (KEYS,) * 2,
        "tgt": (QUERIES,) * 2,
        "memory": (QUERIES, KEYS),
    }.items():
        pair = masks(rng, *shape, batch_first)
        options[f"{name}_mask"], options[f"{name}_key_padding_mask"] = pair
    inputs = [sequence(rng, length, batch_first) for length in (KEYS, QUERIES)]
    dtype = "float32" if seed >= 9 else "float64"
    check(twins(build, dtype, rng), inputs, options, dtype, rng)


def test_causal_hints_reach_every_attention():
    rng = np.random.default_rng(0)
    modules = twins(lambda nn: nn.Transformer(WIDTH, HEADS, 1, 1, 9, 0.0), "float64", rng)
    hints = dict.fromkeys(["src_is_causal", "tgt_is_causal", "memory_is_causal"], True)
    mask = torch.nn.Transformer.generate_square_subsequent_mask(KEYS, dtype=torch.float64)
    assert_close(nn.Transformer.generate_square_subsequent_mask(KEYS), mask, "float32")
    explicit = dict.fromkeys(["src_mask", "tgt_mask", "memory_mask"], mask)
    inputs = [sequence(rng, KEYS, False) for _ in range(2)]
    check(modules, inputs, hints, "float64", rng, their_options=explicit)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_query_that_sees_nothing_gives_the_bias(need_weights, dropout, device):
    layer = nn.MultiheadAttention(4, 2, dropout, batch_first=True).to(device)
    layer.out_proj.bias.data[...] = 3
    x = xg.random.normal(size=(2, 3, 4), device=device).requires_grad_()
    out, _ = layer(x, x, x, [[False, False, True], [True] * 3], need_weights)
    out.sum().backward()
    assert (out[1] == 3).all()
    assert not x.grad[1].any()
    assert all(np.isfinite(p.grad.numpy()).all() for p in layer.parameters())


def test_initial_weights_have_pytorchs_spread():
    def build(nn):
        attention = nn.MultiheadAttention(512, 4, add_bias_kv=True, kdim=16)
        return nn.ModuleList([attention, nn.Transformer(64, 4, 1, 1, 512)])

    xg.manual_seed(0), torch.manual_seed(0)
    for ours, theirs in zip(build(nn).parameters(), build(torch.nn).parameters(), strict=True):
        squares = np.mean(ours.numpy() ** 2), theirs.square().mean().item()
        np.testing.assert_allclose(*squares, rtol=8 / ours.size**0.5)


def test_stacked_layers_start_equal_and_learn_apart():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
    stack = pickle.loads(pickle.dumps(nn.TransformerEncoder(layer, 2)))
    out = stack(np.arange(24.0).reshape(3, 2, 4))
    assert out.dtype == xg.float32
    out[..., 0].sum().backward()
    first, second = (copy.linear1.weight for copy in stack.layers)
    assert (first == second).all()
    assert (first.grad != second.grad).any()
    assert layer.linear1.weight.grad is None


def test_a_module_as_activation_is_copied_and_trained():
    stack = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8, activation=nn.PReLU()), 2)
    stack(*xg.random.normal(size=(2, 3, 4)))[:, 0].sum().backward()
    assert dict(stack.named_parameters())["layers.1.activation.weight"].grad != 0


def test_dropout_acts_on_the_weights_in_training_only():
    xg.manual_seed(0)
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.5), xg.zeros((40, 4))
    assert set(np.round(layer(x, x, x)[1].numpy() * 40).ravel()) == {0, 2}
    assert set(np.round(layer.eval()(x, x, x)[1].numpy() * 40).ravel()) == {1}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("need_weights", [False, True])
def test_half_precision(dtype, need_weights):
    rng = np.random.default_rng(0)
    ours, theirs = twins(lambda nn: nn.MultiheadAttention(WIDTH, HEADS), xg.result_type(dtype), rng)
    x, mask = both(sequence(rng, QUERIES, False), dtype, rng), np.triu(np.full((5, 5), -1e9), 1)
    out = ours(*[x[0]] * 3, need_weights=need_weights, attn_mask=mask)[0]
    assert_close(out, theirs(*[x[1]] * 3, attn_mask=torch.tensor(mask))[0], dtype)


def test_vmap_equals_a_batch():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, norm_first=True).eval()
    x = xg.random.normal(size=(3, 5, 4))
    np.testing.assert_allclose(xg.vmap(layer)(x).numpy(), layer(x).numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"key": np.ones((5, 3, 4))}, xg.ShapeError, r"key \(S, batch, 4\).*\(5, 3, 4\)"),
        ({"query": np.ones((5, 1, 4))}, xg.ShapeError, "batch_first=False"),
        ({"query": np.ones(4)}, xg.ShapeError, r"got \(4,\)"),
        ({"attn_mask": np.ones((2, 5, 5))}, xg.ShapeError, r"\(5, 5\) or \(4, 5, 5\)"),
        ({"key_padding_mask": np.ones((5, 2))}, xg.ShapeError, r"key_padding_mask needs shape \(2"),
        ({"key_padding_mask": np.ones((2, 5), int)}, TypeError, "mask == 0"),
    ],
)
def test_bad_input(options, error, cause):
    inputs = dict.fromkeys(["query", "key", "value"], np.ones((5, 2, 4)))
    with pytest.raises(error, match=cause):
        nn.MultiheadAttention(4, 2)(**inputs | options)


def test_bad_settings():
    with pytest.raises(ValueError, match="multiple of num_heads=4"):
        nn.MultiheadAttention(6, 4)
    with pytest.raises(ValueError, match="'swish'"):
        nn.TransformerDecoderLayer(4, 2, activation="swish")


def functional_arguments(rng):
    def normal(*shape):
        return rng.standard_normal(shape)

    given = flags(rng, "add_zero_attn", "need_weights", "average_attn_weights", "training")
    given |= {"query": normal(QUERIES, BATCH, WIDTH), "embed_dim_to_check": WIDTH}
    given |= {"key": normal(KEYS, BATCH, WIDTH), "value": normal(KEYS, BATCH, WIDTH)}
    given |= {"in_proj_weight": normal(3 * WIDTH, WIDTH), "in_proj_bias": normal(3 * WIDTH)}
    given |= {"out_proj_weight": normal(4, WIDTH), "out_proj_bias": normal(4), "num_heads": HEADS}
    given |= {"dropout_p": 0.0 if given["training"] else 0.5, "bias_k": None, "bias_v": None}
    return given | {"key_padding_mask": random_mask(rng, BATCH, KEYS)}


@pytest.mark.parametrize("seed", range(12))
def test_attention_as_a_function(seed):
    rng = np.random.default_rng(seed)
    given = functional_arguments(rng)
    if seed % 2:
        given |= {f"{x}_proj_weight": rng.standard_normal((WIDTH, WIDTH)) for x in "qkv"}
        given["use_separate_proj_weight"] = True
    if seed % 3 == 1:
        given |= {f"bias_{x}": rng.standard_normal((1, 1, WIDTH)) for x in "kv"}
    if seed % 3 == 2:
        shape = BATCH * HEADS, KEYS, WIDTH // HEADS
        given |= {f"static_{x}": rng.standard_normal(shape) for x in "kv"}
    pairs = {name: both(x, "float64", rng, "mask" not in name) for name, x in given.items()}
    ours, theirs = (
        library.functional.multi_head_attention_forward(**{k: x[side] for k, x in pairs.items()})
        for side, library in enumerate([nn, torch.nn])
    )
    assert (ours[1] is None) == (theirs[1] is None)
    if given["need_weights"]:
        assert_close(ours[1], theirs[1], "float64")
    leaves = [pairs[name] for name in ("query", "in_proj_bias", "out_proj_weight")]
    compare_results(ours[0], theirs[0], leaves, "float64")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"embed_dim_to_check": 8}, "embed_dim_to_check"),
        ({"num_heads": 2.0}, "num_heads"),
        ({"in_proj_weight": np.ones((4 * WIDTH, WIDTH))}, "rows"),
        ({"in_proj_bias": np.ones(4 * WIDTH)}, "biases"),
        ({"use_separate_proj_weight": True}, "q_proj_weight"),
        ({"bias_k": np.ones((1, 1, WIDTH))}, "go together"),
        ({"static_k": np.ones((BATCH, KEYS, WIDTH))}, "static_k"),
    ],
)
def test_attention_as_a_function_names_what_does_not_fit(change, cause):
    given = functional_arguments(np.random.default_rng(0)) | change
    with pytest.raises((ValueError, TypeError), match=cause):
        nn.functional.multi_head_attention_forward(**given)
