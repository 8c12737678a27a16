"""Every layer and function has PyTorch's signature, and every layer passes on its settings."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import torch
from nn.against_torch import assert_close, both, compare_results, labels, normal

import xpgrad as xg
from xpgrad import nn

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

# These differ by a deprecated option or by one that we add, or PyTorch hides their signature.
OTHER_ARGUMENTS = {"Hardtanh", "Parameter", "Buffer", "Sequential", "Module", "AvgPool1d"}


def arguments(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, p.default) for p in parameters if p.name not in ("self", "args", "kwargs")]


def test_constructors_take_pytorchs_arguments():
    for name in set(nn.__all__) - OTHER_ARGUMENTS:
        if name[0].isupper() and not name.startswith(("RNN", "GRU", "LSTM", "Transformer")):
            ours, theirs = (arguments(getattr(lib, name).__init__) for lib in (nn, torch.nn))
            assert ours == theirs, name


def test_functions_take_pytorchs_arguments():
    left_out = {"_stacklevel", "out"}
    for ours, theirs in [(nn.functional, torch.nn.functional), (nn.init, torch.nn.init)]:
        for name in set(dir(ours)) & set(dir(theirs)) - {"gumbel_softmax", "one_hot"}:
            function = getattr(theirs, name)
            if inspect.isfunction(function) and name[0] != "_" and arguments(function):
                expected = [pair for pair in arguments(function) if pair[0] not in left_out]
                assert arguments(getattr(ours, name)) == expected, name


X1, X2, X3 = normal(3, 4, 7), normal(3, 4, 6, 5), normal(2, 4, 4, 5, 3)
ROWS, CHANCES = normal(4, 5), np.random.default_rng(0).uniform(0.1, 0.9, (4, 5))
SIGNS = np.sign(normal(5, 4).T).astype(int)
TRACKING = {"affine": True, "track_running_stats": True}
LAYERS = [
    ("Conv1d", (4, 2, 4), {"padding": "same", "padding_mode": "reflect"}, X1),
    ("Conv3d", (4, 6, 2, 2, 1, 1, 2), {"padding_mode": "circular"}, X3),
    ("ConvTranspose1d", (4, 6, 3, 2, 1, 1, 2, False, 2), {}, X1),
    ("ConvTranspose2d", (4, 3, (2, 3), 3), {}, X2, [3, 3, 19, 16]),
    ("ConvTranspose3d", (4, 1, 2), {}, X3[0]),
    ("BatchNorm1d", (4,), {}, X1),
    ("BatchNorm1d", (5,), {"momentum": None}, ROWS),
    ("BatchNorm3d", (4,), {"bias": False}, X3),
    ("InstanceNorm1d", (4,), TRACKING, X1[0]),
    ("InstanceNorm2d", (4, 0.1, 0.3), TRACKING, X2),
    ("InstanceNorm3d", (4,), {}, X3),
    ("GroupNorm", (2, 4, 0.1), {}, X2),
    ("RMSNorm", ([4, 7], 0.1), {}, X1),
    ("LocalResponseNorm", (3, 0.5, 0.6, 2.0), {}, X2),
    ("MaxPool1d", (3, 2, 1, 2, False, True), {}, X1),
    ("MaxPool3d", (2,), {}, X3),
    ("MaxUnpool1d", (2,), {}, X1[:1, :1, :3], np.array([[[1, 2, 6]]]), [7]),
    ("AvgPool1d", (3, 2, 1, True, False), {}, X1),
    ("AvgPool2d", (2,), {"divisor_override": 3}, X2),
    ("LPPool2d", (2, 2, 1), {}, X2),
    ("AdaptiveAvgPool3d", ((3, None, 2),), {}, X3),
    ("AdaptiveMaxPool1d", (3,), {}, X1),
    ("Upsample", (None, 1.5, "linear", True), {}, X1),
    ("UpsamplingNearest2d", ((7, 9),), {}, X2),
    ("UpsamplingBilinear2d", (), {"scale_factor": 2}, X2),
    ("ConstantPad3d", (1, 2.5), {}, X3),
    ("ZeroPad2d", ((1, 0, 2, -1),), {}, X2),
    ("ReflectionPad2d", (2,), {}, X2),
    ("ReplicationPad1d", ((9, 1),), {}, X1),
    ("CircularPad3d", (1,), {}, X3),
    ("Unflatten", (-2, (2, -1)), {}, X2),
    ("PixelShuffle", (2,), {}, X2),
    ("PixelUnshuffle", (2,), {}, X2[..., :4]),
    ("ChannelShuffle", (2,), {}, X2),
    ("Unfold", (2, 2, 1, 3), {}, X2),
    ("Fold", ((2, 8), 2), {}, X1),
    ("Bilinear", (5, 5, 3), {}, ROWS, CHANCES),
    ("PReLU", (4, 0.1), {}, X2),
    ("Softmax2d", (), {}, X2),
    ("Threshold", (0.1, 2), {}, X1),
    *((name, (0.3,), {}, X1) for name in (
        "LeakyReLU", "ELU", "CELU", "Hardtanh", "Softplus", "Hardshrink", "Softshrink")),
    *((name, (1,), {}, X1) for name in ("GLU", "Softmax", "LogSoftmax", "Softmin")),
    *((name, (), {}, X1 * 4) for name in (
        "ReLU6", "SELU", "SiLU", "Mish", "Hardswish", "Hardsigmoid", "LogSigmoid", "Softsign",
        "Tanhshrink")),
    ("CosineSimilarity", (0,), {}, ROWS, CHANCES),
    ("PairwiseDistance", (3, 0.1, True), {}, ROWS, CHANCES),
    *(("EmbeddingBag", (5, 3), {"mode": mode, "padding_idx": 2}, *bags)
      for mode in ("sum", "mean", "max")
      for bags in [(labels(6, 2),), (labels(11), np.array([0, 3, 3, 10, 11]))]),
    ("EmbeddingBag", (5, 3), {"mode": "sum", "include_last_offset": True},
     labels(7), np.array([0, 3, 7]), normal(7)),
    ("L1Loss", (), {"reduction": "sum"}, ROWS, CHANCES),
    ("SmoothL1Loss", (), {"beta": 0.3}, ROWS, CHANCES),
    ("HuberLoss", ("none", 0.3), {}, ROWS, CHANCES),
    ("NLLLoss", (CHANCES[0],), {"ignore_index": 3}, ROWS, labels(4)),
    ("BCELoss", (CHANCES[0],), {}, CHANCES, CHANCES[::-1]),
    ("BCEWithLogitsLoss", (), {"pos_weight": CHANCES[0]}, ROWS, CHANCES),
    ("KLDivLoss", (), {"reduction": "batchmean", "log_target": True}, ROWS, CHANCES),
    ("PoissonNLLLoss", (False, True), {}, CHANCES, CHANCES[::-1] * 3),
    ("GaussianNLLLoss", (), {"full": True}, ROWS, CHANCES, CHANCES),
    ("MultiMarginLoss", (2, 0.5), {}, ROWS, labels(4)),
    ("MultiLabelSoftMarginLoss", (), {}, ROWS, CHANCES),
    ("SoftMarginLoss", (), {}, ROWS, SIGNS),
    ("HingeEmbeddingLoss", (0.5,), {}, ROWS, SIGNS),
    ("MarginRankingLoss", (0.5,), {}, ROWS, CHANCES, SIGNS),
    ("CosineEmbeddingLoss", (-0.5,), {}, ROWS, CHANCES, SIGNS[:, 0]),
    ("TripletMarginLoss", (2.0, 1.0), {"swap": True}, ROWS, CHANCES, ROWS[::-1]),
]  # fmt: skip
each_layer = pytest.mark.parametrize("row", LAYERS, ids=[row[0] for row in LAYERS])


def build(library, name, args, options):
    def given(x):
        return library.tensor(x) if isinstance(x, np.ndarray) else x

    return getattr(library.nn, name)(*map(given, args), **{k: given(x) for k, x in options.items()})


@each_layer
def test_layer_matches_with_pytorchs_state(row):
    rng, inputs = np.random.default_rng(0), row[3:]
    ours, theirs = build(xg, *row[:3]), build(torch, *row[:3])
    assert [(k, x.shape, x.dtype.name) for k, x in ours.state_dict().items()] == [
        (k, x.shape, x.numpy().dtype.name) for k, x in theirs.state_dict().items()
    ]
    for parameter in theirs.parameters():
        parameter.data = torch.tensor(rng.standard_normal(parameter.shape, np.float32))
    ours = pickle.loads(pickle.dumps(ours)).float()
    ours.load_state_dict(theirs.double().state_dict())
    assert repr(ours).startswith(f"{row[0]}(")
    for training in (True, False):
        pairs = [both(x, "float32", rng) for x in inputs]
        leaves = list(zip(ours.parameters(), theirs.parameters(), strict=True))
        leaves += [pair for pair in pairs if getattr(pair[1], "requires_grad", False)]
        sides = zip((ours, theirs), zip(*pairs, strict=True), strict=True)
        compare_results(*(layer.train(training)(*x) for layer, x in sides), leaves, "float32")
        for key, value in theirs.state_dict().items():
            assert_close(ours.state_dict()[key], value, "float32")


@each_layer
def test_layer_runs_on_another_namespace_and_under_vmap(row, other_device):
    layer, inputs = build(xg, *row[:3]).double().eval(), row[3:]
    expected, moved = layer(*inputs).numpy(), copy.deepcopy(layer).to(other_device)
    first, *rest = (xg.tensor(x, device=other_device) if hasattr(x, "dtype") else x for x in inputs)
    out = xg.vmap(lambda x: moved(x, *rest))(xg.stack([first, first]))
    assert out.device == other_device
    np.testing.assert_allclose(out.numpy(), [expected] * 2, atol=1e-12)


@pytest.mark.parametrize("name", [n for n in nn.__all__ if "Dropout" in n] + ["RReLU"])
def test_random_layers_are_random_only_in_training(name):
    xg.manual_seed(0)
    layer, x = getattr(nn, name)(), -np.ones((9, 9, 2, 2, 2)[: 3 if "1d" in name else 4])
    assert layer(x).tolist() != layer(x).tolist()
    assert_close(layer.eval()(x), getattr(torch.nn, name)().eval()(torch.tensor(x)), "float64")


def test_pretrained_embeddings_are_copied_and_frozen():
    table = nn.Embedding.from_pretrained(ROWS, padding_idx=0)
    assert (table([0, 3]).tolist(), table.weight.requires_grad) == (ROWS[[0, 3]].tolist(), False)
    assert nn.EmbeddingBag.from_pretrained(ROWS, False, mode="sum").weight.requires_grad


@pytest.mark.parametrize(
    ("layer", "fan_in"),
    [(lambda: nn.ConvTranspose2d(40, 300, 2, groups=2), 600), (lambda: nn.Bilinear(9, 4, 900), 9)],
)
def test_initial_bounds(layer, fan_in):
    xg.manual_seed(0)
    for parameter in layer().parameters():
        assert abs(parameter.numpy()).max() * fan_in**0.5 == pytest.approx(0.99, abs=0.01)
