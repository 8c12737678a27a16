"""Which layers `quantize` replaces, and how the result trains, saves and loads."""

import copy
import pickle

import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.nn import functional as F
from xpgrad.quantization import (
    QuantizedConv,
    QuantizedLinear,
    fake_quantize,
    load_quantized,
    prepare_qat,
    quantize,
)

every_width = pytest.mark.parametrize("bits", [4, 8, 16])
TOKENS = np.array([[3, 49, 0, 7]])


class Language(nn.Module):
    def __init__(self):
        self.table = nn.Embedding(50, 64)
        self.block = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64))
        self.head = nn.Linear(64, 50, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        x = self.table(tokens)
        return self.head(x + self.block(x))


class Vision(nn.Module):
    def __init__(self, reuses=False):
        self.first, self.second = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(8) for _ in range(2))
        self.depthwise, self.reuses = nn.Conv2d(8, 8, 3, groups=8), reuses
        for norm in self.norms:
            for x in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
                nn.init.uniform_(x, 0.5, 2)

    def forward(self, x):
        x = self.second(F.relu(self.norms[0](self.first(x))))
        return self.depthwise(self.norms[1](x) + (x if self.reuses else 0))


def images(seed=0):
    return np.random.default_rng(seed).standard_normal((4, 3, 9, 9))


def error(found, expected):
    return np.linalg.norm((found - expected).numpy()) / np.linalg.norm(expected.numpy())


def quantized_names(model):
    return [name for name, layer in model.named_modules() if hasattr(layer, "codes")]


@pytest.mark.parametrize(("bits", "most"), [(4, 0.05), (8, 0.02), (16, 0.005)])
def test_the_copy_is_near_and_the_original_is_untouched(bits, most):
    model = Language()
    expected, small = model(TOKENS), quantize(model, bits)
    assert 0 < error(small(TOKENS), expected) < most
    assert small.head.codes is small.table.codes and small.head.scales is small.table.scales
    assert small.block[0].codes.array.nbytes == 64 * 96 * bits // 8
    small.block[0].bias.data[:] = 9
    assert error(model(TOKENS), expected) == 0 and not quantized_names(model)


@every_width
def test_rounding_is_to_nearest(bits):
    w = np.random.default_rng(0).standard_normal((9, 64), "float32")
    w[0] = 0
    found = fake_quantize(w, bits).numpy()
    if bits == 16:
        np.testing.assert_array_equal(found, w.astype(xg.bfloat16).astype("float32"))
        return
    groups = w.reshape(9, -1, 64 if bits == 8 else 32)
    step = abs(groups).max(-1, keepdims=True) / (127 if bits == 8 else 8)
    is_clipped = abs(groups) > 7.4 * step if bits == 4 else False
    assert (
        abs(found.reshape(groups.shape) - groups) <= step * np.where(is_clipped, 1.04, 0.51)
    ).all()


def test_layers_are_left_out():
    model = Language()
    for exclude, kept in [
        ("block", ["table", "head"]),
        (["*.2"], ["table", "block.0", "head"]),
        (model.block[0], ["table", "block.2", "head"]),
        ("head", ["block.0", "block.2"]),  # and so the table that is tied to it
        (nn.Embedding, ["block.0", "block.2"]),
    ]:
        assert quantized_names(quantize(model, exclude=exclude)) == kept
    small = quantize(model, exclude="head")
    assert small.head.weight is small.table.weight
    with pytest.raises(ValueError, match="exclude has 'haed'"):
        quantize(model, exclude="haed")


def test_layers_with_behaviour_of_their_own_stay():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    shared, hooked = nn.Linear(4, 4), nn.Linear(4, 4)
    hooked.register_forward_hook(lambda layer, args, out: -out)
    model = nn.Sequential(
        shared, Doubled(4, 4), hooked, nn.utils.weight_norm(nn.Linear(4, 4)), shared
    )
    small = quantize(model)
    assert quantized_names(small) == ["0"] and small[0] is small[4]
    assert error(small(np.ones(4)), model(np.ones(4))) < 0.05


@every_width
@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_a_bad_weight_is_named(bits, bad):
    model = Language().double()
    model.block[2].weight.data[3, 4] = bad
    with pytest.raises(ValueError, match=r"block\.2\.weight cannot be quantized: 1 of"):
        quantize(model, bits)


def test_bad_arguments():
    for call, message in [
        (lambda: quantize(Language(), 3), "bits must be"),
        (lambda: quantize(Language(), 4, group_size=20), "multiple of 16"),
        (lambda: quantize(Vision()), "pass a few batches"),
        (lambda: quantize(Vision(), calibration=[]), "no batches"),
        (lambda: quantize(Vision(), calibration=images()), "list of batches"),
        (lambda: quantize(Vision(), calibration=[images() * np.nan]), "input of first was NaN"),
        (lambda: quantize(Vision(), calibration=[(images(), 1)]), "leave out any labels"),
        (lambda: quantize(nn.Linear(3, 2), 8.0).weight.data.__setitem__(0, 1), "read-only"),
        (lambda: quantize(np.sin), "nn.Module"),
        (lambda: quantize(nn.Linear(3, 2))(np.ones(4)), "needs 3 features"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            call()


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_results_have_the_models_dtype(dtype):
    model = Language()
    before, after = quantize(copy.deepcopy(model).to(dtype=dtype)), quantize(model).to(dtype=dtype)
    for small in (before, after):
        assert small(TOKENS).dtype == getattr(xg, dtype)
        assert error(small(TOKENS).astype(xg.float32), model(TOKENS)) < 0.03


@pytest.mark.parametrize("reuses", [False, True])
def test_batch_norm_is_folded_only_where_that_keeps_the_result(reuses):
    model = Vision(reuses)
    state = model.state_dict()
    small = quantize(model, calibration=(images(seed) for seed in range(3)))
    assert model.training and all((x == state[k]).all() for k, x in model.state_dict().items())
    assert [isinstance(norm, nn.Identity) for norm in small.norms] == [True, not reuses]
    assert isinstance(small.second, QuantizedConv) and type(small.depthwise) is nn.Conv2d
    assert error(small.eval()(images()), model.eval()(images())) < 0.02


class Branching(nn.Module):
    def __init__(self):
        self.conv = nn.Conv2d(3, 4, 3)
        self.norms = nn.ModuleList([nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.Identity()])
        self.norms[0].running_var[...], self.norms[1].running_var[...] = 9, 0.1

    def forward(self, x, branch, decodes=False):
        hidden = self.norms[branch](self.conv(x))
        return F.conv_transpose2d(hidden, self.conv.weight) if decodes else hidden


@pytest.mark.parametrize("calls", [[(0,), (1,)], [(2,), (0,)], [(0,), (2,), (0,)], [(0, True)]])
def test_batch_norm_stays_if_any_batch_uses_its_convolution_otherwise(calls):
    model, x = Branching().eval(), np.random.default_rng(0).random((2, 3, 8, 8))
    small = quantize(model, calibration=[(x, *call) for call in calls])
    assert all(error(small(x, *call), model(x, *call)) < 0.02 for call in calls)


def test_layers_that_are_called_twice_with_other_partners_do_not_fold():
    first, second = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
    wide, narrow = nn.BatchNorm2d(3), nn.BatchNorm2d(3)
    wide.running_var[...], narrow.running_var[...] = 9, 0.1
    x = np.random.default_rng(0).random((2, 3, 4, 4))
    for layers in [(first, wide, second, wide), (first, wide, first, narrow)]:
        model = nn.Sequential(*layers).eval()
        assert error(quantize(model, calibration=[x])(x), model(x)) < 0.03


@every_width
@pytest.mark.parametrize("make", [Language, Vision])
def test_saving_and_loading(bits, make, tmp_path):
    x, calibration = (TOKENS, None) if make is Language else (images(), [images()])
    small = quantize(make().eval(), bits, calibration=calibration)
    xg.save(small.state_dict(), tmp_path / "small.safetensors")
    state = xg.load(tmp_path / "small.safetensors")
    assert all(t.size < 100 for t in state.values() if t.dtype.kind == "f")
    again, blank = quantize(make().eval(), bits, calibration=calibration), make().eval()
    again.load_state_dict(state)
    for weight in blank.parameters():
        weight.data[...] = np.nan
    loaded = load_quantized(blank, state)
    for other in (again, loaded, pickle.loads(pickle.dumps(small))):
        np.testing.assert_array_equal(other(x).numpy(), small(x).numpy())
    assert make is Vision or loaded.head.codes is loaded.table.codes


@every_width
def test_a_state_of_other_shapes_is_refused(bits):
    state = quantize(nn.Sequential(nn.Linear(64, 20, bias=False)), bits).state_dict()
    for shape in [(128, 20), (64, 40), (16, 20)]:
        with pytest.raises(xg.ShapeError, match="does not fit the layer '0'"):
            load_quantized(nn.Sequential(nn.Linear(*shape, bias=False)), state)


def test_the_stored_format():
    """Files hold these bytes, so they must keep their meaning."""
    layer = nn.Linear(8, 1, bias=False)
    layer.weight.data[:] = np.float32([-4, -1, 0, 0.5, 1, 1.5, 2, 3.5])
    small = quantize(layer, 4, group_size=16)
    assert small.codes[0, :, 0].tolist() == [[0xA0, 0xB6, 0xC8, 0xF9], [0x88] * 4]
    assert small.scales[0, 0, 0] == 0x3F00
    layer.weight.data[0, 0] = -63.5
    small = quantize(layer, 8)
    assert small.codes[0, :, 0].tolist() == [[1, 126, 128, 129], [130, 131, 132, 135]]
    assert small.scales[0, 0] == 0x3F00
    assert quantize(layer, 16).codes[0, 0, 0].tolist() == [0xC27E, 0xBF80]


def train(parameters, loss, steps=40):
    optimizer, first = optim.Adam(parameters, lr=0.02), loss().item()
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return loss().item() / first


def test_lora_trains_on_four_bits():
    base = quantize(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 8)), 4).requires_grad_(False)
    lora, codes = nn.Sequential(nn.Linear(32, 4), nn.Linear(4, 32)), base[1].codes.numpy()
    x = xg.random.normal(size=(16, 32))
    target = base(x) + x[:, :1].astype(xg.float32)
    assert train(lora.parameters(), lambda: F.mse_loss(base[1](base[0](x) + lora(x)), target)) < 0.1
    assert isinstance(base[1], QuantizedLinear) and (base[1].codes.numpy() == codes).all()


@every_width
def test_quantization_aware_training(bits):
    w = xg.random.normal(size=(3, 40))
    assert (xg.grad(lambda w: (fake_quantize(w, bits) * 3).sum())(w) == 3).all()
    original = Language()
    model = prepare_qat(original, bits)
    assert list(model.state_dict()) == list(original.state_dict())
    assert (
        train(model.parameters(), lambda: F.cross_entropy(model(TOKENS)[0], [1, 2, 3, 4]), 9) < 0.1
    )
    assert error(quantize(model, bits).double()(TOKENS), model(TOKENS)) < 1e-5


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_state_of_a_nearby_size_is_refused(bits):
    saved, x = quantize(nn.Linear(32, 12, bias=False), bits), np.ones(32)
    state = saved.state_dict()
    for other in nn.Linear(31, 12, bias=False), nn.Linear(32, 14, bias=False):
        with pytest.raises(xg.ShapeError, match=r"weight_shape has shape \(12, 32, 0\)"):
            load_quantized(other, state)
        with pytest.raises(xg.ShapeError, match="weight_shape"):
            quantize(other, bits).load_state_dict(state)
    del state["weight_shape"]
    assert (load_quantized(nn.Linear(32, 12, bias=False), state)(x) == saved(x)).all()


def test_a_quantized_state_that_does_not_fit_gets_the_right_advice():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 2))
    state = quantize(model).state_dict()
    with pytest.raises(RuntimeError, match="The state is quantized"):
        model.load_state_dict(state)
    for target in model, quantize(model):
        with pytest.raises(RuntimeError, match=r"have the prefix 'module\.'"):
            load_quantized(target, {f"module.{key}": x for key, x in state.items()})


def test_calibration_on_zeros_is_refused():
    with pytest.raises(ValueError, match="input of 0 was always zero"):
        quantize(nn.Sequential(nn.Conv1d(2, 2, 1)), calibration=[np.zeros((1, 2, 3))])
