"""Each function against PyTorch's, over its options."""

import math

import numpy as np
import pytest
import torch
from nn.against_torch import assert_close, compare, labels, normal, over, pick, precisions, two
from torch.nn.attention import SDPBackend, sdpa_kernel

import xpgrad as xg
from xpgrad.nn import functional as F

seeds = pytest.mark.parametrize("seed", range(40))


CASES = [
    *((name, [normal(*shape, scale=3)], {})
      for name in ("relu", "tanh", "sigmoid", "gelu") for shape in [(), (0, 2), (3, 37)]),
    ("gelu", [normal(5, 19) * 4], {"approximate": "tanh"}),
    *((name, [normal(*shape, scale=3)], {"dim": dim})
      for name in ("softmax", "log_softmax")
      for shape, dim in [((), 0), ((3, 37), -1), ((3, 5, 2), 1), ((0, 3), 1), ((3, 0), 1)]),
    *(("linear", [normal(*batch, 7), normal(19, 7), bias], {})
      for batch in [(), (0,), (13,), (2, 3, 5)] for bias in (None, normal(19))),
    ("linear", [normal(3, 0), normal(2, 0), normal(2)], {}),
    ("conv2d", [normal(2, 3, 7, 5), normal(4, 3, 3, 2), normal(4)], {"padding": 1, "stride": 2}),
    ("conv2d", [normal(0, 3, 7, 5), normal(4, 3, 3, 3)], {}),
    ("max_pool2d", [normal(2, 3, 7, 6)], {"kernel_size": 2}),
    ("max_pool2d", [normal(0, 3, 7, 6)], {"kernel_size": [2]}),
    ("adaptive_avg_pool2d", [normal(2, 3, 7, 5)], {"output_size": 1}),
    ("adaptive_avg_pool2d", [normal(0, 3, 7, 5)], {"output_size": 2}),
    ("layer_norm", [normal(3, 5, 37), (37,), normal(37), normal(37) + 1], {}),
    ("layer_norm", [normal(3, 5, 7), (5, 7), normal(5, 7)], {"eps": 0.1}),
    ("layer_norm", [normal(7), [7], None, normal(7)], {}),
    ("layer_norm", [normal(0, 7), [7]], {}),
    *(("batch_norm", [normal(*shape), None, None, normal(3), normal(3) + 1], {"training": True})
      for shape in [(9, 3), (2, 3, 5), (1, 3, 5, 7), (2, 3, 2, 3, 2)]),
    ("embedding", [labels(4, 3), normal(5, 7)], {}),
    ("embedding", [labels(), normal(5, 7)], {}),
    ("embedding", [labels(0, 2), normal(5, 7)], {}),
    ("embedding", [labels(4, 3), normal(5, 7)], {"padding_idx": -1}),
    ("embedding", [labels(4, 3), normal(5, 7)], {"padding_idx": 0, "scale_grad_by_freq": True}),
    *(("embedding", [labels(4), normal(5, 7)], {"max_norm": 2.0, "norm_type": order})
      for order in (1.0, 2.0, math.inf)),
    *(("mse_loss", [normal(3, 5), normal(3, 5) ** 2], {"reduction": reduction, "weight": weight})
      for reduction in ("mean", "sum", "none") for weight in (None, abs(normal(3, 5)))),
    ("cross_entropy", [normal(9, 5), labels(9)], {}),
    ("cross_entropy", [normal(9, 5), labels(9)], {"label_smoothing": np.float64(0.25)}),
    ("cross_entropy", [normal(0, 5), labels(0)], {}),
    ("scaled_dot_product_attention", [normal(2, 5, 3), normal(2, 4, 3), normal(2, 4, 6)], {}),
    ("scaled_dot_product_attention", [normal(2, 5, 3), normal(2, 0, 3), normal(2, 0, 6)], {}),
]  # fmt: skip


def pytorch_differentiates_twice(name, operands, options):
    """It fails on empty input and on a norm with only a bias, and drops `scale_grad_by_freq`."""
    only_bias = name == "layer_norm" and len(operands) == 4 and operands[2] is None
    return operands[0].size and not only_bias and "scale_grad_by_freq" not in options


@over(CASES)
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_values_and_gradients(name, operands, options, dtype):
    compare(name, *operands, dtype=dtype, **options)


@over([case for case in CASES if pytorch_differentiates_twice(*case)])
def test_second_order(name, operands, options):
    with sdpa_kernel(SDPBackend.MATH):  # the only one that PyTorch can differentiate twice
        compare(name, *operands, dtype="float64", second_order=True, **options)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@over(
    [
        ("layer_norm", [normal(2, 4096) * 300, (4096,)], {}),
        ("batch_norm", [normal(4096, 2) * 300 + 100, None, None], {"training": True}),
        ("softmax", [normal(2, 4096) / 10], {"dim": 1}),
        ("log_softmax", [normal(2, 4096) / 10], {"dim": 1}),
        ("cross_entropy", [normal(2, 70_000) / 100, labels(2)], {}),
        ("cross_entropy", [normal(70_000, 5), labels(70_000)], {}),
        ("mse_loss", [normal(70_000) + 1, normal(70_000) * 0], {}),
        ("adaptive_avg_pool2d", [normal(1, 2, 64, 64) + 20], {"output_size": 1}),
        (
            "scaled_dot_product_attention",
            [normal(1, 2) / 9, normal(4096, 2), normal(4096, 3) + 1],
            {},
        ),
    ],
)
def test_half_precision_sums_neither_overflow_nor_stall(name, operands, options, dtype):
    compare(name, *operands, dtype=dtype, **options)


@seeds
@precisions
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv2d_sweep(seed, dtype):
    rng = np.random.default_rng(seed)
    groups, size, dilation = pick(rng, 1, 1, 2, 3), two(rng, 1, 4), pick(rng, 1, two(rng, 1, 2))
    padding = pick(rng, 0, 1, two(rng, 0, 3), "same", "valid")
    stride = 1 if padding == "same" else pick(rng, 1, two(rng, 1, 3))
    inputs, outputs = two(rng, 1, pick(rng, 3, 19))
    image = normal(*pick(rng, (), (1,), (3,)), groups * inputs, *two(rng, 7, 13))
    weight, bias = (
        normal(groups * outputs, inputs, *size),
        pick(rng, None, normal(groups * outputs)),
    )
    compare("conv2d", image, weight, bias, stride, padding, dilation, groups, dtype=dtype)


@pytest.mark.parametrize("seed", range(80))
@precisions
def test_max_pool2d_sweep(seed, dtype):
    rng = np.random.default_rng(seed)
    size = two(rng, 1, 4)
    options = {
        "kernel_size": size,
        "stride": pick(rng, None, two(rng, 1, 3)),
        "padding": tuple(int(rng.integers(n // 2 + 1)) for n in size),
        "dilation": pick(rng, 1, two(rng, 1, 2)),
        "ceil_mode": pick(rng, False, True),
        "return_indices": pick(rng, False, True),
    }
    image = normal(*pick(rng, (), (2,)), pick(rng, 1, 3, 17), *two(rng, 2, 11))
    image = pick(rng, image, image.round(), image - 10)  # with ties, or all below the padding's 0
    try:
        torch.nn.functional.max_pool2d(torch.tensor(image), **options)
    except RuntimeError:
        with pytest.raises(xg.ShapeError, match="does not fit"):
            F.max_pool2d(image, **options)
    else:
        compare("max_pool2d", image, dtype=dtype, **options)


@seeds
@precisions
def test_adaptive_avg_pool2d_sweep(seed, dtype):
    rng = np.random.default_rng(seed)
    image = normal(*pick(rng, (), (2,)), 3, *two(rng, 1, 9))
    size = pick(rng, 1, 3, two(rng, 1, 11), two(rng, 1, 4), (None, 2))
    compare("adaptive_avg_pool2d", image, size, dtype=dtype)


@seeds
@precisions
def test_attention_sweep(seed, dtype):
    rng = np.random.default_rng(seed)
    (queries, keys), (depth, width) = two(rng, 1, 37), two(rng, 1, 19)
    ahead, shared = pick(
        rng, ((), ()), ((3,), (3,)), ((2, 4), (2, 4)), ((2, 4), (1, 1)), ((2, 4), (2, 2))
    )
    q, k = rng.standard_normal((*ahead, queries, depth)), normal(*shared, keys, depth)
    v = rng.standard_normal((*shared, keys, pick(rng, depth, width)))
    shape = pick(rng, (queries, keys), (1, keys), (*ahead, queries, keys))
    kept = rng.random(shape) < pick(rng, 0.1, 0.7)
    mask = pick(rng, None, None, kept, normal(*shape), np.where(kept, normal(*shape), -np.inf))
    options = {
        "is_causal": mask is None and pick(rng, False, True, True),
        "scale": pick(rng, None, 0.3),
        "enable_gqa": shared == (2, 2),
    }
    with sdpa_kernel(SDPBackend.MATH):
        compare("scaled_dot_product_attention", q, k, v, mask, dtype=dtype, **options)


@pytest.mark.parametrize("seed", range(60))
@precisions
def test_cross_entropy_sweep(seed, dtype):
    rng = np.random.default_rng(seed)
    classes, shape = pick(rng, 1, 3, 37), pick(rng, (), (1,), (19,), (3, 5), (2, 3, 4))
    logits = normal(*shape[:1], classes, *shape[1:]) * 5
    options = {
        "weight": pick(rng, None, rng.random(classes) + 0.1),
        "reduction": pick(rng, "mean", "sum", "none"),
        "label_smoothing": pick(rng, 0.0, 0.0, 0.2, 1.0),
    }
    target = rng.random(logits.shape)
    if rng.random() < 0.75:
        options["ignore_index"] = ignored = pick(rng, -100, -1, classes, classes - 1 or 7)
        target = np.where(rng.random(shape) < 0.3, ignored, rng.integers(classes, size=shape))
        target.flat[0] = 0  # one label counts
    compare("cross_entropy", logits, target, dtype=dtype, **options)


@pytest.mark.parametrize("weight", [None, [1.0, 2.0]])
def test_mean_over_no_labels_is_nan_and_teaches_nothing(weight):
    logits = xg.ones((3, 2), requires_grad=True)
    loss = F.cross_entropy(logits, [-100] * 3, weight)
    loss.backward()
    assert math.isnan(loss.item())
    assert logits.grad.tolist() == [[0, 0]] * 3


@precisions
def test_extreme_and_impossible_logits(dtype):
    logits = np.array([[1e4, 0, -1e4], [-np.inf, 2, 1], [-1e4, -1e4, -np.inf]])
    compare("cross_entropy", logits, np.array([2, 1, 0]), reduction="none", dtype=dtype)
    compare("softmax", logits, 1, dtype=dtype)
    for name in ("sigmoid", "tanh", "gelu"):
        compare(name, np.array([-1e4, -90, -20, 0, 20, 90, 1e4]), dtype=dtype)


@precisions
def test_relu_has_gradient_zero_at_zero_and_keeps_nan(dtype):
    compare("relu", np.array([0.0, -0.0, np.nan, np.inf, -np.inf]), dtype=dtype)


@precisions
def test_max_pool2d_of_infinities_and_nan(dtype):
    image = np.full((1, 1, 4, 4), -np.inf)
    image[0, 0, 0, 0], image[0, 0, 1, 2] = np.inf, np.nan
    compare("max_pool2d", image, 2, return_indices=True, dtype=dtype)


@precisions
@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_running_statistics(training, dtype):
    x, running = normal(4, 3, 5) * 2 + 1, [normal(3), normal(3) ** 2]
    ours, theirs = [xg.tensor(r, dtype) for r in running], [torch.tensor(r) for r in running]
    options = {"training": training, "momentum": 0.3, "eps": 0.01}
    out = F.batch_norm(xg.tensor(x, dtype), *ours, **options)
    expected = torch.nn.functional.batch_norm(torch.tensor(x), *theirs, **options)
    for pair in zip([out, *ours], [expected, *theirs], strict=True):
        assert_close(*pair, dtype)


@precisions
@pytest.mark.parametrize("p", [0, 0.25, np.float16(0.75), 1])
def test_dropout(p, dtype):
    xg.manual_seed(0)
    x = xg.ones((101, 199), dtype, requires_grad=True)
    out = F.dropout(x, p)
    out.sum().backward()
    values = out.numpy()
    assert values.dtype == dtype
    assert (values == 0).mean() == pytest.approx(float(p), abs=0.01)
    np.testing.assert_allclose(values[values != 0] * (1 - float(p)), 1, rtol=1e-6)
    np.testing.assert_array_equal(x.grad.numpy(), values)
    assert F.dropout(x, p, training=False).tolist() == x.tolist()


def test_dropout_follows_the_seed():
    xg.manual_seed(1)
    first, second = (F.dropout(np.ones(64)).tolist() for _ in range(2))
    xg.manual_seed(1)
    assert F.dropout(np.ones(64)).tolist() == first != second


def test_attention_dropout_drops_weights():
    xg.manual_seed(0)
    q, v = normal(60, 3), np.eye(60)
    whole = F.scaled_dot_product_attention(q, q, v, is_causal=True).numpy()
    thinned = F.scaled_dot_product_attention(q, q, v, dropout_p=0.25, is_causal=True).numpy()
    np.testing.assert_allclose(thinned, np.where(thinned == 0, 0, whole / 0.75))
    assert (thinned[whole != 0] == 0).mean() == pytest.approx(0.25, abs=0.03)


def test_inplace_writes_to_its_input():
    x = xg.tensor([-1.0, 2.0], requires_grad=True)
    y = x * 3
    assert F.relu(y, inplace=True) is y
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([0, 6], [0, 3])


def test_attention_drops_the_weights_that_dropout_would():
    q, k, v = (xg.asarray(np.random.default_rng(i).normal(size=(2, 5, 3))) for i in range(3))
    xg.manual_seed(3)
    found, after = F.scaled_dot_product_attention(q, k, v, dropout_p=0.4), xg.get_rng_state()
    xg.manual_seed(3)
    expected = F.dropout(F.softmax(q @ k.mT / 3**0.5, -1), 0.4) @ v
    np.testing.assert_allclose(found.numpy(), expected.numpy())
    assert after == xg.get_rng_state()


def test_inplace_writes_to_an_array_or_raises():
    array = np.array([-1.0, 2.0])
    assert F.relu(array, inplace=True).numpy().tolist() == array.tolist() == [0, 2]
    with pytest.raises(ValueError, match="read-only"):
        F.relu(np.broadcast_to(-1.0, 2), inplace=True)
    with pytest.raises(TypeError, match="not a list"):
        F.relu([-1.0], inplace=True)
