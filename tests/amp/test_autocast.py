"""Autocast: precisions against the policy of PyTorch for CUDA, and numbers against its CPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import xpgrad as xg
from xpgrad import nn
from xpgrad.amp import autocast
from xpgrad.nn import functional as F

EPSILON = {"bfloat16": 2**-8, "float16": 2**-11}
halves = pytest.mark.parametrize("half", EPSILON)

# With `h` in half precision, `f` in float32 and `d` in float64, all of shape (4, 4).
CALLS = [
    *(f"lib.{name}(h)" for name in ("exp", "expm1", "log", "log1p", "log2", "log10", "square")),
    *(f"lib.{name}(h)" for name in ("reciprocal", "acos", "asin", "tan", "cosh", "sinh")),
    *(f"lib.{name}(h)" for name in ("sqrt", "sin", "tanh", "abs", "sum", "prod", "mean")),
    *(f"F.{name}(h)" for name in ("relu", "gelu", "sigmoid", "dropout")),
    "f @ f", "h @ f", "d @ d", "f @ f.sum(0)", "lib.einsum('ij,jk->ik', f, h)",
    "h + f", "h * 2.5", "h ** 2", "h ** f", "h.cumsum(0)", "h.cumprod(0)", "lib.logsumexp(h, 0)",
    "h.sum(dtype=h.dtype)", "lib.concat([h, f])", "lib.exp(d)",
    "F.linear(f, f, f.sum(0))", "F.linear(h, f, f.sum(0))", "F.linear(d, d)",
    "F.conv2d(f.reshape(1, 1, 4, 4), f.reshape(4, 1, 2, 2), f.sum(0))",
    "F.max_pool2d(h.reshape(1, 4, 4), 2)", "F.adaptive_avg_pool2d(h.reshape(1, 4, 4), 2)",
    "F.softmax(h, 0)", "F.log_softmax(h, 1)",
    "F.layer_norm(h, (4,))", "F.layer_norm(h, (4,), f.sum(0), f.sum(0))",
    "F.rms_norm(h, (4,), f.sum(0))", "F.group_norm(h, 2)", "F.softplus(h)", "F.silu(h)",
    "F.batch_norm(h, None, None, f.sum(0), f.sum(0), True)", "F.batch_norm(h, f.sum(0), f.sum(0))",
    "F.conv1d(f, h.reshape(2, 4, 2))", "F.conv_transpose1d(h, f.reshape(4, 2, 2))",
    "F.avg_pool1d(h, 2)", "F.interpolate(h.reshape(1, 4, 4), 6, mode='linear')",
    "F.binary_cross_entropy_with_logits(h, h)", "F.l1_loss(h, h)", "F.smooth_l1_loss(h, f)",
    "F.nll_loss(h, h.argmax(1))", "F.cosine_similarity(h, h)", "F.normalize(h)",
    "F.mse_loss(h, h)", "F.mse_loss(f, h)", "F.cross_entropy(h, h.argmax(1))",
    "F.scaled_dot_product_attention(f, h, f)", "F.scaled_dot_product_attention(h, f, f, f)",
    "F.scaled_dot_product_attention(h, h, h, dropout_p=0.5)",
    "F.embedding(h.argmax(1), f)",
]  # fmt: skip


@contextlib.contextmanager
def pytorch_on_cuda(half):
    """Tensors without data go through CUDA's autocast on a machine that has no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", getattr(torch, half))
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode():
            yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)


def dtype_from(call, lib, half, device):
    kinds = {"h": half, "f": "float32", "d": "float64"}
    names = {
        name: lib.full((4, 4), 0.5, dtype=getattr(lib, kind), device=device)
        for name, kind in kinds.items()
    }
    return str(eval(call, {"lib": lib, "F": lib.nn.functional, **names}).dtype).split(".")[-1]


@halves
def test_each_op_runs_in_pytorchs_precision(half):
    with pytorch_on_cuda(half):
        expected = {call: dtype_from(call, torch, half, "cuda") for call in CALLS}
    with autocast("cpu", half):
        assert {call: dtype_from(call, xg, half, "cpu") for call in CALLS} == expected


def network(lib):
    nn = lib.nn
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(100, 16)),
        *(nn.GELU(), nn.Linear(16, 16), nn.LayerNorm(16), nn.Linear(16, 3)),
    )


@halves
def test_a_network_agrees_with_pytorch_on_the_cpu(half):
    torch.manual_seed(0)
    theirs, ours = network(torch), network(xg)
    ours.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    x, labels = torch.randn(8, 2, 5, 5), torch.randint(3, (8,))
    with torch.autocast("cpu", getattr(torch, half)):
        features = theirs[:4](x)
        expected = torch.nn.functional.cross_entropy(theirs[4:](features), labels)
    with autocast("cpu", half):
        found = ours[:4](x.numpy())
        loss = F.cross_entropy(ours[4:](found), labels.numpy())
    expected.backward()
    loss.backward()
    same = found.astype("float32").numpy() == features.detach().float().numpy()
    assert same.mean() > 0.9, "products accumulate in float32, and round once"
    assert loss.item() == pytest.approx(expected.item(), rel=EPSILON[half])
    for mine, reference in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert mine.dtype == mine.grad.dtype == xg.float32
        error = np.linalg.norm(mine.grad.numpy() - reference.grad.numpy())
        assert error < 6 * EPSILON[half] * reference.grad.norm()


@halves
def test_a_product_is_that_of_rounded_operands(half):
    rng = np.random.default_rng(0)
    for _ in range(10):
        m, k, n = rng.integers(1, 300, 3)
        x, w, b = (rng.standard_normal(shape, np.float32) for shape in ((m, k), (n, k), n))
        with autocast(dtype=half):
            found = F.linear(x, w, b).astype("float64").numpy()
        x, w, b = (a.astype(getattr(xg, half)).astype(float) for a in (x, w, b))
        np.testing.assert_allclose(found, x @ w.T + b, EPSILON[half] * 1.01, 1e-4)


def product_dtype():
    x = xg.ones((2, 2), dtype=xg.float32)
    return (x @ x).dtype.name


def test_blocks_nest_and_hold_for_their_thread_and_device():
    with pytest.raises(KeyError), autocast("cpu", xg.float16):
        assert xg.amp.is_autocast_enabled("cpu") and not xg.amp.is_autocast_enabled("cuda")
        with autocast("cpu", enabled=False):
            assert product_dtype() == "float32" and not xg.amp.is_autocast_enabled()
            with autocast(dtype=xg.bfloat16):
                assert product_dtype() == "bfloat16"
        with autocast("cuda", enabled=False), autocast("cpu"):
            assert product_dtype() == xg.amp.get_autocast_dtype("cpu") == "float16"
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(product_dtype).result() == "float32"
            assert pool.submit(autocast("cpu")(product_dtype)).result() == "bfloat16"
        assert product_dtype() == "float16"
        raise KeyError
    for block in (contextlib.nullcontext(), autocast("cuda"), autocast("cpu", xg.float32)):
        with block:
            assert product_dtype() == "float32"


def test_a_block_that_fails_leaves_later_ops_alone():
    x = xg.ones((2, 2), dtype=xg.float32)
    with pytest.raises(xg.ShapeError), autocast():
        x @ xg.ones(3, dtype=xg.float32)
    assert (x @ x).dtype == xg.float32


def test_other_libraries_and_integers_are_left_alone(other_device):
    x, counts = xg.ones((2, 2), dtype=xg.float32), xg.ones((2, 2), dtype=xg.int8)
    with autocast("cpu"):
        assert (x.to(other_device) @ x.to(other_device)).dtype == (x @ counts).dtype == xg.float32
        assert (counts @ counts).dtype == xg.int8


def test_backward_inside_a_block_keeps_the_forward_precision():
    x = xg.tensor([[1.001]], dtype=xg.float32, requires_grad=True)
    with autocast():
        with autocast(enabled=False):
            y = x @ x
        y.backward()
    assert x.grad.item() == pytest.approx(2.002, rel=1e-6)


def test_transforms_see_the_casts():
    w, x = xg.full((3, 3), 1.001, dtype=xg.float32), xg.ones((2, 3), dtype=xg.float32)

    @autocast(dtype=xg.bfloat16)  # in which 1.001 is 1
    def f(x):
        return (F.linear(x, w) ** 2).sum()

    assert xg.vmap(f)(x).tolist() == [27, 27]
    assert xg.jvp(f, (x[0],), (x[0],))[1].item() == 54
    for gradient in (xg.vmap(xg.grad(f))(x), xg.grad(xg.checkpoint(f))(x)):
        assert (gradient.dtype, gradient.tolist()) == (xg.float32, [[18] * 3] * 2)
    assert xg.grad(lambda x: xg.grad(f)(x).sum())(x[0]).tolist() == [18] * 3


def test_a_weight_is_cast_once_and_its_gradients_add_in_float32(monkeypatch):
    w, x = nn.Parameter([[1.0]]), xg.ones((1, 1), dtype="bfloat16")
    casts = []
    kernels = w.device.adapter.kernels
    counting = lambda x, dtype: casts.append(x is w._borrow().value) or x.astype(dtype)  # noqa: E731
    monkeypatch.setitem(kernels, xg.ops.pointwise.convert, counting)
    with autocast():
        first, rest = (x @ w).sum(), sum((x @ w).sum() for _ in range(300))
        first.backward()
        rest.backward()
    assert (sum(casts), w.grad.item()) == (1, 301)  # in bfloat16, 256 + 1 is 256


def test_a_block_around_the_whole_loop_sees_each_new_weight():
    w, x = nn.Parameter([[8.0]]), xg.ones((1, 1), dtype=xg.float32)
    optimizer, seen = xg.optim.SGD([w], lr=1), []
    with autocast():
        with xg.no_grad():
            assert not (x @ w).requires_grad
        for _ in range(3):
            optimizer.zero_grad()
            y = x @ w
            y.backward()
            optimizer.step()
            w.data[0, 0] -= 1
            seen.append(y.item())
        assert len(xg.core.autocast.caster.get().cache.copies) <= 1
    assert seen == [8, 6, 4]


@halves
def test_in_place_ops_keep_their_dtype(half):
    with autocast(dtype=half):
        h = xg.ones((2, 2), dtype=xg.float32) @ xg.ones((2, 2), dtype=xg.float32)
        h += xg.ones(2, dtype=xg.float32)
        h **= 2
    assert (h.dtype.name, h.tolist()) == (half, [[9, 9]] * 2)


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="dtype="):
        autocast(xg.float16)
    with pytest.raises(ValueError, match="'gpu'"):
        autocast("gpu")
    with pytest.raises(TypeError, match="not to float64"):
        autocast("cpu", xg.float64)
