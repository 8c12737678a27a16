"""GPUs, streams, uploads, and running out of memory."""

import copy
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest

import xpgrad as xg
from xpgrad import nn, optim
from xpgrad.core.devices import as_device
from xpgrad.nn import functional as F


class Mixed(nn.Module):
    """It uses cuDNN, cuBLAS, cuBLASLt, RawKernels and CuPy's own functions."""

    def __init__(self):
        super().__init__()
        self.filters, self.head = nn.Conv2d(1, 2, 3), nn.Linear(8, 3)

    def forward(self, x):
        x = xg.sin(self.filters(x))
        return self.head(F.scaled_dot_product_attention(x, x, x).reshape(len(x), -1))


class Run:
    def __init__(self, device):
        xg.manual_seed(0)
        self.device, self.model = device, Mixed().to(device)
        self.optimizer = optim.Adam(self.model.parameters(), 0.01, eps=1e-3)

    def gradients(self):
        self.optimizer.zero_grad()
        x = xg.asarray(np.cos(np.arange(48.0)).reshape(3, 1, 4, 4), device=self.device)
        F.cross_entropy(self.model(x), [0, 2, 1]).backward()

    def train(self, steps=2):
        for _ in range(steps):
            self.gradients()
            self.optimizer.step()
        return self.weights()

    def weights(self):
        return np.concatenate([p.numpy().ravel() for p in self.model.parameters()])


def assert_as_on_the_cpu(weights, steps=2):
    np.testing.assert_allclose(weights, Run("cpu").train(steps), atol=1e-5)


two_gpus = pytest.mark.skipif(xg.cuda.device_count() < 2, reason="it needs two GPUs")


@two_gpus
def test_work_runs_on_the_gpu_of_its_operands():
    run = Run("cuda:1")
    assert_as_on_the_cpu(run.train())
    assert {p.grad.device for p in run.model.parameters()} == {"cuda:1"}
    assert xg.ones(1, device="cuda").device == "cuda:0", "the current GPU is as it was"
    with cupy.cuda.Device(1):
        assert xg.ones(1, device="cuda").device == "cuda:1"
        assert_as_on_the_cpu(Run("cuda:0").train())
    assert pickle.loads(pickle.dumps(run.model)).head.bias.device == "cuda:1"


@two_gpus
@pytest.mark.parametrize("mix", [xg.add, xg.hypot, xg.matmul, F.linear])
def test_gpus_never_mix(mix):
    a = xg.ones((2, 2), device="cuda:0", requires_grad=True)
    with pytest.raises(xg.DeviceError, match="cuda:0 and cuda:1"):
        mix(a, a.to("cuda:1"))
    a.to("cuda:1").sum().backward()
    assert (a.grad.device, a.grad.sum().item()) == ("cuda:0", 4)


def test_a_gpu_that_does_not_exist_is_refused():
    count = xg.cuda.device_count()
    with pytest.raises(xg.DeviceError, match=f"cuda:{count}: this process sees {count}"):
        xg.ones(1, device=f"cuda:{count}")
    with pytest.raises(xg.DeviceError, match="needs a GPU, not cpu"):
        xg.cuda.synchronize("cpu")


def test_with_one_gpu_nothing_is_switched(emulated, monkeypatch):
    from xpgrad.adapters.cupy import load, products
    from xpgrad.ops.dense import affine

    monkeypatch.setattr(emulated, "gpus", 1)
    single, adapter = load(), as_device("cuda").adapter
    assert single.kernels[affine] is products.affine
    monkeypatch.setattr(adapter, "kernels", single.kernels)
    monkeypatch.setattr(adapter, "gpus", adapter.gpus[:1])
    assert_as_on_the_cpu(Run("cuda").train())


@pytest.mark.parametrize(
    ("capability", "cuda", "message"),
    [("61", 12090, "needs sm_70"), ("70", 13000, r"xpgrad\[cuda12]"), ("70", 12090, None)],
)
def test_a_gpu_that_is_too_old_is_refused(capability, cuda, message, emulated, monkeypatch):
    from xpgrad.adapters.cupy import load

    monkeypatch.setattr(cupy.cuda.Device, "compute_capability", capability)
    monkeypatch.setattr(cupy.cuda.runtime, "runtimeGetVersion", lambda: cuda)
    if message is None:
        assert load().device() == "cuda:0"
    else:
        with pytest.raises(xg.DeviceError, match=message):
            load()


def test_each_thread_works_on_its_own_stream():
    """The emulated libraries refuse any stream but the current one."""

    def train(run):
        with cupy.cuda.Stream(non_blocking=True):
            return run.train()

    runs = [Run("cuda") for _ in range(3)]
    xg.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        for weights in list(pool.map(train, runs)):
            assert_as_on_the_cpu(weights)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "complex128"])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 4)], ids=str)
def test_uploads(shape, dtype):
    x = np.arange(np.prod(shape)).reshape(shape).astype(getattr(xg, dtype)).T
    pinned = as_device("cuda").adapter.pinned(x)
    for array in (x, np.flip(x), pinned):
        np.testing.assert_array_equal(xg.asarray(array).to("cuda").numpy(), array, strict=True)
    assert not x.size or cupy.cuda.pinned_memory.is_memory_pinned(pinned.ctypes.data)


def test_an_upload_waits_only_for_pinned_memory_that_may_change(emulated):
    pinned = as_device("cuda").adapter.pinned(np.ones(4))
    reused = np.frombuffer(cupy.cuda.alloc_pinned_memory(32))
    for array, expected in [(np.ones(4), 0), (pinned, 0), (reused, 1)]:
        with emulated.waits() as waits:
            xg.asarray(array, device="cuda")
        assert len(waits) == expected


def test_a_request_beyond_the_memory_names_its_size():
    run = Run("cuda")
    run.train(1)
    x = xg.ones((1 << 20, 1), dtype=xg.float32, device="cuda")
    with pytest.raises(MemoryError, match=f"{4 << 40:,} bytes"):
        x @ x.T
    assert_as_on_the_cpu(run.train(1))


@pytest.mark.parametrize("phase", ["gradients", "step"])
def test_memory_may_run_out_at_any_allocation(phase, emulated, monkeypatch):
    """What failed can be done again, and training goes on as if nothing had happened."""
    from emulator import runtime

    start, allocate = Run("cuda"), runtime.Memory.__init__
    start.train(1)
    start.gradients()
    for failing in itertools.count():
        run, allocations = copy.deepcopy(start), itertools.count()

        def scarce(memory, size, failing=failing, allocations=allocations):
            is_full = next(allocations) >= failing
            allocate(memory, size + is_full * emulated.capacity)

        with monkeypatch.context() as patch:
            patch.setattr(runtime.Memory, "__init__", scarce)
            try:
                run.gradients() if phase == "gradients" else run.optimizer.step()
                break
            except MemoryError:
                pass
        assert_as_on_the_cpu(run.train(1))
    assert failing
