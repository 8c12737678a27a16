"""Activations, norms, distances and losses against PyTorch's, over their options."""

import math

import numpy as np
import pytest
import torch
from nn.against_torch import (
    assert_close,
    both,
    compare,
    compare_results,
    labels,
    normal,
    over,
    precisions,
)

import xpgrad as xg
from xpgrad.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")

ACTIVATIONS = [
    *((name, {}) for name in (
        "celu", "elu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu",
        "logsigmoid", "mish", "relu6", "rrelu", "selu", "silu", "softplus", "softshrink",
        "softsign", "tanhshrink",
    )),
    ("celu", {"alpha": 0.5}),
    ("elu", {"alpha": np.float64(2)}),
    ("hardtanh", {"min_val": -3, "max_val": 0.5}),
    ("leaky_relu", {"negative_slope": -2}),
    ("softplus", {"beta": 2, "threshold": 1}),
    ("softshrink", {"lambd": 1}),
    ("threshold", {"threshold": 0.5, "value": -7}),
]  # fmt: skip
KINKS = np.array([0, -0.0, 0.5, -0.5, 1, -1, 3, -3, 6, 20, -20, 90, -90, 1e4, -1e4])
activations = pytest.mark.parametrize(("name", "options"), ACTIVATIONS, ids=str)


@activations
@precisions
def test_activation_at_its_kinks_and_far_out(name, options, dtype):
    dtype = "float32" if name == "hardsigmoid" else dtype  # PyTorch's slope is a float32 constant
    for x in (normal(3, 37, scale=3), KINKS[:-2], KINKS, normal(), normal(0, 2)):
        compare(name, x, dtype=dtype, **options)


@activations
@precisions
def test_activation_keeps_nan(name, options, dtype):
    with np.errstate(invalid="ignore"):
        assert math.isnan(getattr(F, name)(xg.tensor([np.nan], dtype), **options).item())


def chances(*shape):
    return np.random.default_rng(shape).uniform(0.05, 0.95, shape)


X, Y, Z = normal(3, 4, 5, scale=2)
SIGNS, P = np.sign(Z), chances(4, 5)
LOSSES = [
    ("l1_loss", [X, Y], {}),
    ("l1_loss", [X, Y], {"weight": P}),
    *(("smooth_l1_loss", [X, Y], {"beta": beta}) for beta in (0.0, 0.5)),
    ("huber_loss", [X, Y], {"delta": 2.0}),
    ("huber_loss", [X, Y], {"weight": P}),
    ("kl_div", [X, P], {}),
    ("kl_div", [X, Y[0]], {"log_target": True}),
    ("binary_cross_entropy", [P, P[::-1]], {"weight": P[0]}),
    ("binary_cross_entropy_with_logits", [X, P], {}),
    ("binary_cross_entropy_with_logits", [X, P], {"weight": P[:, :1], "pos_weight": 3 * P[0]}),
    ("nll_loss", [X, labels(4)], {}),
    ("nll_loss", [X[0], labels()], {}),
    ("nll_loss", [normal(2, 5, 3, 4), labels(2, 3, 4)], {"weight": P[0], "ignore_index": 3}),
    ("poisson_nll_loss", [X, 4 * P], {"full": True}),
    ("poisson_nll_loss", [P, 4 * P[::-1]], {"log_input": False, "eps": 0.1}),
    ("gaussian_nll_loss", [X, Y, P], {"full": True, "eps": 0.3}),
    ("gaussian_nll_loss", [X, Y, P[:, 0]], {}),
    ("gaussian_nll_loss", [X, Y, 0.5], {}),
    ("multi_margin_loss", [X, labels(4)], {}),
    ("multi_margin_loss", [X, labels(4)], {"p": 2, "margin": 0.5, "weight": P[0]}),
    ("multilabel_soft_margin_loss", [X], {"target": P.round(), "weight": P[0]}),
    ("soft_margin_loss", [X], {"target": SIGNS}),
    ("hinge_embedding_loss", [X], {"target": SIGNS, "margin": 0.5}),
    ("margin_ranking_loss", [X, Y], {"target": SIGNS, "margin": 0.5}),
    ("cosine_embedding_loss", [X, Y], {"target": np.array([1, -1, -1, 1]), "margin": -0.3}),
    ("triplet_margin_loss", [X, Y, Z], {"margin": 2.0, "p": 3, "swap": True}),
    ("triplet_margin_with_distance_loss", [X, Y, Z], {}),
]
OTHERS = [
    ("kl_div", [X, P], {"reduction": "batchmean"}),
    ("glu", [X, 0], {}),
    ("softmin", [X, 1], {}),
    *(("prelu", [normal(*shape), normal(n)], {})
      for shape, n in [((), 1), ((4,), 1), ((2, 3), 3), ((2, 3, 3, 5), 3), ((2, 3, 4), 1)]),
    ("bilinear", [normal(2, 3, 4), normal(2, 3, 5), normal(7, 4, 5), normal(7)], {}),
    ("bilinear", [normal(4), normal(5), normal(1, 4, 5)], {}),
    *(("normalize", [X], {"p": p, "dim": dim})
      for p, dim in [(2, 1), (1, 0), (3.5, -1), (math.inf, 1), (2, (0, 1))]),
    ("normalize", [X], {"eps": 4.0}),
    ("cosine_similarity", [X, Y], {}),
    ("cosine_similarity", [X[:, None], Y], {"dim": 2}),
    ("cosine_similarity", [X, Y[:, :1]], {}),
    ("pairwise_distance", [X, Y[0]], {}),
    ("pairwise_distance", [X, Y], {"p": 1.0, "keepdim": True}),
    ("rms_norm", [normal(3, 5, 37), (37,), normal(37)], {}),
    ("rms_norm", [normal(3, 5, 7), (5, 7)], {"eps": 0.1}),
    *(("group_norm", [normal(*shape) + 2, groups, normal(6), normal(6) + 1], {})
      for shape, groups in [((3, 6), 1), ((2, 6, 37), 3), ((1, 6, 3, 5), 6), ((2, 6, 2, 3, 2), 2)]),
    ("group_norm", [normal(2, 4, 5), 2], {"eps": 0.5}),
    ("instance_norm", [normal(2, 3, 4, 5), None, None, normal(3), normal(3) + 1], {}),
    *(("local_response_norm", [normal(2, 6, *sides), size, 0.5], {})
      for sides, size in [((3,), 2), ((3, 2), 5), ((2, 2, 2), 3)]),
]  # fmt: skip


@over(LOSSES)
@precisions
def test_loss(name, operands, options, dtype):
    for reduction in ("mean", "sum", "none"):
        compare(name, *operands, dtype=dtype, reduction=reduction, **options)


@over(OTHERS)
@precisions
def test_values_and_gradients(name, operands, options, dtype):
    compare(name, *operands, dtype=dtype, **options)


EVERYTHING = [*LOSSES, *OTHERS, *((name, [X], options) for name, options in ACTIVATIONS)]


@over(EVERYTHING)
def test_half_precision(name, operands, options):
    compare(name, *operands, dtype="float16", **options)


@over([case for case in EVERYTHING if case[0] not in ("multi_margin_loss", "hardsigmoid")])
def test_second_order(name, operands, options):
    """PyTorch cannot differentiate the two that are left out twice."""
    compare(name, *operands, dtype="float64", second_order=True, **options)


def test_binary_cross_entropy_of_certain_predictions(dtype="float32"):
    options = {"target": np.array([0.0, 1, 0, 1, 0.5]), "reduction": "none"}
    compare("binary_cross_entropy", np.array([0.0, 0, 1, 1, 1e-30]), dtype=dtype, **options)
    compare("binary_cross_entropy", np.array([0.0, 1]), target=np.array([0.0, 1]), dtype=dtype)


@precisions
@pytest.mark.parametrize("pos_weight", [None, [1.0]])
def test_logits_that_are_extreme_infinite_or_zero(pos_weight, dtype):
    x = xg.tensor([-300, -300, 0, 300, 300, np.inf, -np.inf, 30], dtype, requires_grad=True)
    targets = [0, 1, 1, 0, 1, 1, 0, 1]
    losses = F.binary_cross_entropy_with_logits(x, targets, reduction="none", pos_weight=pos_weight)
    losses.sum().backward()
    expected = [0, 300, math.log(2), 300, 0, 0, 0, math.exp(-30)]
    np.testing.assert_allclose(losses.numpy(), expected, rtol=1e-5, atol=1e-30)
    np.testing.assert_allclose(x.grad.numpy(), [0, -1, -0.5, 1, 0, 0, 0, 0], atol=1e-7)


def test_an_impossible_class_adds_nothing_to_a_divergence():
    x = xg.tensor([[-np.inf, 0.0]], requires_grad=True)
    loss = F.kl_div(x, [[0.0, 1.0]], reduction="batchmean")
    loss.backward()
    assert (loss.item(), x.grad.tolist()) == (0, [[0, -1]])


def test_an_ignored_row_may_hold_anything():
    x = xg.tensor([[-np.inf, np.nan], [-1.0, -2.0]], requires_grad=True)
    loss = F.nll_loss(x, [-100, 1], weight=[1.0, 3.0])
    loss.backward()
    assert (loss.item(), x.grad.tolist()) == (2, [[0, 0], [0, -1]])


@pytest.mark.parametrize(
    "function",
    [
        F.normalize,
        lambda x: F.cosine_similarity(x, np.ones((1, 4))),
        lambda x: F.pairwise_distance(x, np.zeros(4), eps=0),
        lambda x: F.lp_pool1d(x, 2, 2),
        lambda x: F.rms_norm(x, 4),
    ],
)
def test_a_vector_of_zeros_has_a_finite_gradient(function):
    assert np.isfinite(xg.grad(lambda x: function(x).sum())(np.zeros((1, 4)))).all()


@pytest.mark.parametrize(
    "norm",
    [
        lambda F, x: F.layer_norm(x, (64,)),
        lambda F, x: F.group_norm(x, 2),
        lambda F, x: F.instance_norm(x),
        lambda F, x: F.batch_norm(x, None, None, training=True),
    ],
)
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1)])
def test_norms_stay_accurate_when_the_mean_dwarfs_the_spread(norm, order):
    x = (1e4 + normal(3, 4, 64)).astype(np.float32).transpose(order).copy().transpose(order)
    exact = norm(torch.nn.functional, torch.tensor(x).double())
    np.testing.assert_allclose(norm(F, x).numpy(), exact, atol=5e-3)


def test_softmax_without_dim_warns_and_follows_pytorch():
    for x in (X, normal(2, 3, 4)):
        with pytest.warns(UserWarning, match="dim"):
            assert_close(F.softmax(x), torch.nn.functional.softmax(torch.tensor(x)), "float64")


@pytest.mark.parametrize(
    ("name", "shape", "axes"),
    [
        ("dropout1d", (40, 50, 3), 2),
        ("dropout1d", (2000, 3), 1),
        ("dropout2d", (40, 50, 3, 2), 2),
        ("dropout2d", (40, 50, 3), 2),
        ("dropout3d", (40, 50, 2, 2, 2), 2),
        ("dropout3d", (2000, 2, 2, 2), 1),
    ],
)
def test_channel_dropout_drops_whole_channels(name, shape, axes):
    xg.manual_seed(0)
    x = xg.ones(shape, xg.float32, requires_grad=True)
    out = getattr(F, name)(x, 0.2)
    out.sum().backward()
    channels = out.numpy().reshape(math.prod(shape[:axes]), -1)
    assert {tuple(set(channel)) for channel in channels.tolist()} == {(0,), (1.25,)}
    assert (channels == 0).mean() == pytest.approx(0.2, abs=0.03)
    assert x.grad.tolist() == out.tolist()
    assert getattr(F, name)(x, 0.2, training=False) is x


@pytest.mark.parametrize("name", ["alpha_dropout", "feature_alpha_dropout"])
def test_alpha_dropout_keeps_mean_and_variance(name):
    xg.manual_seed(0)
    out = getattr(F, name)(normal(200, 100, 2), 0.3, training=True).numpy()
    floor = getattr(torch.nn.functional, name)(torch.zeros(9, 9, 2), 0.3, training=True).min()
    assert (out.mean(), out.var()) == pytest.approx((0, 1), abs=0.03)
    assert np.isclose(out, floor.item()).mean() == pytest.approx(0.3, abs=0.02)


def test_random_slopes_and_gumbel_draws():
    xg.manual_seed(0)
    slopes = -F.rrelu(-np.ones(2000), 0.2, 0.4, training=True).numpy()
    assert (slopes.min(), slopes.mean(), slopes.max()) == pytest.approx((0.2, 0.3, 0.4), abs=0.01)
    logits = xg.tensor(np.log([[0.7], [0.2], [0.1]]) * np.ones(4000), requires_grad=True)
    draws = F.gumbel_softmax(logits, 0.5, hard=True, dim=0)
    draws[0].sum().backward()
    assert set(draws.numpy().ravel()) == {0, 1}
    assert draws.numpy().mean(1) == pytest.approx([0.7, 0.2, 0.1], abs=0.03)
    assert (logits.grad[0] >= 0).all() and (logits.grad[1:] <= 0).all() and logits.grad.any()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("shape", "targets", "steps", "lengths"),
    [
        ((6, 3, 4), [[1, 1, 2], [3, 0, -1], [-1, -1, -1]], [6, 4, 5], [3, 1, 0]),
        ((6, 3, 4), [2, 3, 3, 3, 3, 1], [5, 3, 6], [2, 3, 1]),  # the second cannot be spelt
        ((5, 4), [1, 2], 5, 2),
    ],
)
def test_ctc_loss(shape, targets, steps, lengths, reduction):
    logits = both(normal(*shape), "float64", np.random.default_rng(0))
    losses = [
        lib.nn.CTCLoss(reduction=reduction, zero_infinity=True)(
            lib.nn.functional.log_softmax(x, -1), *map(lib.tensor, (targets, steps, lengths))
        )
        for lib, x in zip((xg, torch), logits, strict=True)
    ]
    compare_results(*losses, [logits], "float64")
