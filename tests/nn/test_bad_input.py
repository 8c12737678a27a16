"""Bad input raises an error that shows the cause, before anything that is learned changes."""

import array_api_strict
import numpy as np
import pytest
from numpy import ones

import xpgrad as xg
from xpgrad import DeviceError, GradientError, ShapeError, nn, optim
from xpgrad.core.trees import tree_map
from xpgrad.nn import functional as F

attention = F.scaled_dot_product_attention
IMAGE, ROWS = ones((2, 3, 5, 5)), ones((2, 3))


def elsewhere(data):
    return xg.tensor(data).to(array_api_strict)


@pytest.mark.parametrize(
    ("action", "error", "cause"),
    [
        (lambda: nn.Linear(75, 2)(IMAGE), ShapeError, r"75 features.*\(2, 3, 5, 5\).*Flatten"),
        (lambda: nn.Linear(1, 2)(1.0), ShapeError, r"shape \(\)"),
        (lambda: nn.Linear(-1, 2), ShapeError, "-1"),
        (lambda: nn.Linear(2, 2)([[1, 2], [3]]), ShapeError, "differ in shape"),
        (lambda: nn.Linear(2, 2)([["a", "b"]]), TypeError, "'a'"),
        (lambda: nn.Linear(2, 2)([[1, None]]), TypeError, "None"),
        (lambda: nn.Linear(2, 2)(None), TypeError, "None"),
        (lambda: nn.Linear(3, 2)(ROWS * 1j), TypeError, "complex128"),
        (lambda: F.linear(ROWS, ROWS, ones(1)), ShapeError, r"bias.*\(2,\).*\(1,\)"),
        (lambda: F.linear(ROWS, ROWS, elsewhere(ones(2))), DeviceError, "two devices"),
        (lambda: nn.Conv2d(5, 2, 3)(IMAGE), ShapeError, r"5 channels.*\(2, 3, 5, 5\).*moveaxis"),
        (lambda: nn.Conv2d(3, 2, 3)(ROWS), ShapeError, r"\(2, 3\)"),
        (lambda: nn.Conv2d(3, 2, 3)(None), TypeError, "None"),
        (lambda: nn.Conv2d(3, 2, 3, dilation=3)(IMAGE), ShapeError, r"\(7, 7\).*\(5, 5\)"),
        (lambda: nn.Conv2d(3, 2, 3, groups=2), ValueError, "groups=2"),
        (lambda: nn.Conv2d(3, 2, 3, stride=0), ValueError, "stride"),
        (lambda: nn.Conv2d(3, 2, 3, padding=-1), ValueError, "padding"),
        (lambda: nn.Conv2d(3, 2, 3, 2, "same"), ValueError, "stride 1"),
        (lambda: nn.Conv2d(3, 2, 3, 1, 5, padding_mode="reflect")(IMAGE), ShapeError, "exceeds"),
        (lambda: nn.Conv2d(3, 2, 3)(elsewhere(IMAGE)), DeviceError, "two devices"),
        (lambda: nn.MaxPool2d(6)(IMAGE), ShapeError, r"\(6, 6\).*\(5, 5\)"),
        (lambda: nn.MaxPool2d(2, padding=2)(IMAGE), ValueError, "more than half"),
        (lambda: nn.AdaptiveAvgPool2d((1, 2, 3))(IMAGE), ValueError, "output_size"),
        (lambda: nn.AdaptiveAvgPool2d(1)(IMAGE[..., :0]), ShapeError, "empty"),
        (lambda: nn.BatchNorm2d(4)(IMAGE), ShapeError, r"\(4\).*\(2, 3, 5, 5\)"),
        (lambda: nn.BatchNorm2d(3)(ones((1, 3, 1, 1))), ShapeError, r"eval\(\)"),
        (lambda: nn.BatchNorm2d(3)(elsewhere(IMAGE)), DeviceError, "two devices"),
        (lambda: nn.BatchNorm2d(3, eps=-1)(IMAGE), ValueError, "eps.*-1"),
        (lambda: xg.vmap(nn.BatchNorm2d(3))(IMAGE[None]), ShapeError, "vmap"),
        (lambda: nn.LayerNorm(4)(ROWS), ShapeError, r"\(4,\).*\(2, 3\)"),
        (lambda: nn.LayerNorm(3)(None), TypeError, "None"),
        (lambda: F.layer_norm(ROWS * 1j, 3), TypeError, "real numbers.*complex128"),
        (lambda: F.softmax(ROWS * 1j, 1), TypeError, "real numbers"),
        (lambda: F.mse_loss(ROWS * 1j, ROWS), TypeError, "real numbers"),
        (lambda: F.softmax(ROWS, 2), ShapeError, "Axis 2"),
        (lambda: nn.Flatten(2, 1)(IMAGE), ShapeError, "start_dim"),
        (lambda: nn.Dropout(1.5), ValueError, r"1\.5"),
        (lambda: F.dropout(ROWS, np.nan), ValueError, "nan"),
        (lambda: F.gelu(ROWS, "fast"), ValueError, "'fast'"),
        (lambda: nn.Embedding(4, 2)([0, -1]), IndexError, "-1.*0 to 3"),
        (lambda: nn.Embedding(4, 2)([0.0]), TypeError, "integers, not float64"),
        (lambda: nn.Embedding(4, 2)([True]), TypeError, "integers, not bool"),
        (lambda: nn.Embedding(4, 2, padding_idx=4), IndexError, "padding_idx=4"),
        (lambda: nn.Sequential(nn.ReLU), TypeError, r"nn\.Module"),
        (lambda: F.mse_loss(ones((6, 1)), ones(6)), ShapeError, r"\(6, 1\).*\(6,\)"),
        (lambda: F.mse_loss(ROWS, None), TypeError, "None"),
        (lambda: F.mse_loss(ROWS, ROWS, reduction="avg"), ValueError, "'avg'"),
        (lambda: F.cross_entropy(ROWS, [[0], [1]]), ShapeError, r"\(2,\).*\(2, 1\)"),
        (lambda: F.cross_entropy(ROWS, [0.0, 1.0]), TypeError, "integers, not float64"),
        (lambda: F.cross_entropy(ROWS, [0, 1], ones(2)), ShapeError, r"weight.*\(3,\)"),
        (lambda: F.cross_entropy(ROWS, [0, 1], label_smoothing=2), ValueError, "not 2"),
        (lambda: nn.Conv1d(3, 2, 3)(IMAGE), ShapeError, r"length.*\(2, 3, 5, 5\)"),
        (lambda: nn.Conv2d(3, 2, 1.5), TypeError, r"kernel_size.*1\.5"),
        (lambda: nn.ConvTranspose2d(3, 2, 3, 2, 0, 2)(IMAGE), ValueError, "output_padding"),
        (lambda: nn.ConvTranspose2d(3, 2, 3, 2)(IMAGE, (13, 11)), ValueError, r"\(11, 11\)"),
        (lambda: nn.ConvTranspose2d(3, 2, 3, padding_mode="reflect"), ValueError, "reflect"),
        (lambda: nn.ConvTranspose2d(3, 2, 3, padding="same"), TypeError, "same"),
        (lambda: F.avg_pool2d(IMAGE, 2, divisor_override=0), ValueError, "divisor_override"),
        (lambda: F.max_unpool1d(ROWS, np.full((2, 3), 6), 2), IndexError, "6.*0 to 5"),
        (lambda: F.interpolate(IMAGE), ValueError, "size or scale_factor"),
        (lambda: F.interpolate(IMAGE, 3, mode="linear"), ShapeError, r"linear.*\(2, 3, 5, 5\)"),
        (lambda: F.interpolate(IMAGE, 3, align_corners=True), ValueError, "align_corners"),
        (lambda: F.interpolate(IMAGE, scale_factor=np.nan), ValueError, "nan"),
        (lambda: F.grid_sample(IMAGE, IMAGE), ShapeError, "grid"),
        (lambda: F.pad(ROWS, (1, 2, 3)), ShapeError, r"\(1, 2, 3\)"),
        (lambda: F.pad(ROWS, (1, 1), "edge"), ValueError, "'edge'"),
        (lambda: F.pad(ROWS, (1, 1), "reflect", 2), ValueError, "constant"),
        (lambda: F.one_hot([0, 3], 3), IndexError, "3.*0 to 2"),
        (lambda: F.one_hot([0, -1]), IndexError, "-1"),
        (lambda: F.pixel_shuffle(IMAGE, 2), ShapeError, r"\(2, 3, 5, 5\)"),
        (lambda: F.fold(ROWS, 3, 2), ShapeError, r"channels \* 4, 4"),
        (lambda: nn.Unflatten(1, (2, 2))(ROWS), ShapeError, r"\(2, 2\)"),
        (lambda: nn.BatchNorm1d(3)(IMAGE), ShapeError, "BatchNorm1d"),
        (lambda: nn.GroupNorm(2, 4)(IMAGE), ShapeError, r"\(2, 3, 5, 5\)"),
        (lambda: nn.InstanceNorm1d(2)(ones((2, 2, 1))), ShapeError, "several values"),
        (lambda: nn.PReLU(5)(IMAGE), ShapeError, "slopes"),
        (lambda: nn.Dropout1d()(IMAGE), ShapeError, "dropout1d"),
        (lambda: F.glu(ROWS), ShapeError, "halve"),
        (lambda: F.silu(xg.arange(3), inplace=True), TypeError, "int64"),
        (lambda: F.embedding_bag([0, 1], ROWS, [1]), IndexError, "first offset 1"),
        (lambda: F.embedding_bag([0, 1], ROWS, [0, 2, 1]), IndexError, "length -1"),
        *(
            (lambda loss=loss: loss(ones((6, 1)), ones(6)), ShapeError, r"\(6, 1\).*\(6,\)")
            for loss in (nn.L1Loss(), nn.HuberLoss(), nn.BCELoss(), F.smooth_l1_loss, F.kl_div)
        ),
        (lambda: F.binary_cross_entropy([-0.1], [1]), IndexError, "with_logits"),
        (lambda: F.binary_cross_entropy([0.5], [255]), IndexError, "target.*255"),
        (lambda: nn.BCEWithLogitsLoss(pos_weight=[1, 2])(ROWS, ROWS), ShapeError, "pos_weight"),
        (lambda: F.nll_loss(ROWS, [0, -3]), IndexError, "-3"),
        (lambda: F.gaussian_nll_loss(ROWS, ROWS, -ROWS), IndexError, "negative"),
        (lambda: F.ctc_loss(IMAGE[0], [[1]] * 5, [4] * 5, [1] * 5), IndexError, "length 4"),
        (lambda: nn.L1Loss(size_average=False), ValueError, "reduction="),
        (lambda: nn.L1Loss(reduction="batchmean"), ValueError, "batchmean"),
        (lambda: nn.ModuleDict({"keys": nn.Tanh()}), KeyError, "keys"),
        (lambda: nn.ModuleDict({0: nn.Tanh()}), TypeError, "string"),
        (lambda: nn.Linear(1, 1).get_parameter("gain"), AttributeError, "'gain'.*'weight'"),
        (lambda: nn.init.zeros_(ROWS), TypeError, "ndarray"),
        (lambda: nn.init.xavier_normal_(xg.ones(3)), ShapeError, r"\(3,\)"),
        (lambda: nn.init.normal_(xg.arange(3)), TypeError, "int64"),
        (lambda: nn.utils.clip_grad_norm_([], -1), ValueError, "max_norm"),
        (lambda: nn.utils.vector_to_parameters([1], [xg.ones(2)]), ShapeError, r"\(2,\)"),
        (lambda: attention(ROWS, ones((2, 4)), ROWS), ShapeError, r"key \(2, 4\)"),
        (lambda: attention(ROWS, None, ROWS), TypeError, "None"),
        (lambda: attention(IMAGE, IMAGE[:, :2], IMAGE[:, :2]), ShapeError, "broadcast"),
        (lambda: attention(ROWS, ROWS, ROWS, ROWS > 0), ShapeError, r"\(2, 3\).*\(2, 2\)"),
        (lambda: attention(ROWS, ROWS, ROWS, np.eye(2, dtype=int)), TypeError, "int64"),
    ],
)
def test_error_names_the_cause(action, error, cause):
    with pytest.raises(error, match=cause):
        action()


@pytest.mark.parametrize(
    ("loss", "error", "cause"),
    [
        (lambda m, _: F.cross_entropy(m([0, 1]), [0, 17]), IndexError, "17"),
        (lambda m, _: F.cross_entropy(m([0, 1]), [0, 3]), IndexError, "3.*0 to 2"),
        (lambda m, _: F.cross_entropy(m([0, 1]), [0, -3]), IndexError, "-3"),
        (lambda m, _: F.cross_entropy(m([0, 1]), [0, 1, 2]), ShapeError, r"\(2,\).*\(3,\)"),
        (lambda m, _: F.cross_entropy(m([0, 1]), elsewhere([0, 1])), DeviceError, "two devices"),
        (lambda m, _: m([0, 4]).sum(), IndexError, "4.*0 to 3"),
        (lambda m, _: m(elsewhere([0, 1])).sum(), DeviceError, "two devices"),
        (lambda m, _: F.embedding([0], m[0].weight, 9, 1e-3).sum(), IndexError, "padding_idx=9"),
        (lambda m, _: m([0, 1]), GradientError, r"\(2, 3\)"),
        (lambda m, freed: freed + m([0]).sum(), GradientError, "retain_graph"),
    ],
)
def test_failed_step_changes_nothing(loss, error, cause):
    model = nn.Sequential(nn.Embedding(4, 5), nn.LayerNorm(5), nn.Linear(5, 3))
    optimizer = optim.Adam(model.parameters())
    freed = F.cross_entropy(model([0, 1]), [2, 1])
    freed.backward()
    optimizer.step()

    def everything():
        state = model.state_dict(), optimizer.state_dict(), [p.grad for p in model.parameters()]
        return tree_map(lambda x: x.tolist() if isinstance(x, xg.Tensor) else x, state)

    before = everything()
    with pytest.raises(error, match=cause):
        loss(model, freed).backward()
    assert everything() == before
