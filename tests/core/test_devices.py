"""Choosing devices, moving between them, and never mixing them."""

import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import array_api_strict as strict
import numpy as np
import pytest

import xpgrad as xg
from xpgrad.core.adapters import adapter_named


def where():
    return xg.zeros(1).device


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.fixture(autouse=True)
def back_to_numpy():
    yield
    xg.use(np)


def test_a_plain_use_holds_for_the_process_and_moves_nothing(other_device):
    before = xg.ones(1)
    xg.use(other_device)
    assert where() == in_another_thread(where) == xg.tensor([1]).device == other_device
    assert (
        before.device == (before + np.ones(1) + [1]).device == xg.tensor(np.ones(1)).device == "cpu"
    )


def test_a_block_holds_for_its_thread_and_nests(other_device):
    with pytest.raises(KeyError), xg.use(other_device):
        assert (where(), in_another_thread(where)) == (other_device, "cpu")
        with xg.use(np):
            assert where() == "cpu"
        with xg.use(other_device):
            xg.use(np)
            assert where() == "cpu"
        assert where() == other_device
        raise KeyError
    assert where() == "cpu"


def test_blocks_that_start_together_leave_the_process_as_it_was(other_device):
    first, second = xg.use(other_device), xg.use(other_device)  # as two threads may interleave
    with first:
        pass
    with second, first:
        assert where() == other_device
    assert where() == "cpu"


def test_a_namespace_takes_its_own_devices():
    handle = strict.Device("device1")
    x = xg.ones(2).to(strict, device=handle, dtype="float32")
    assert (x.array.device, x.array.dtype, x.dtype) == (handle, strict.float32, xg.float32)
    assert x.device == xg.zeros(1, device=handle).device == pickle.loads(pickle.dumps(x.device))
    assert len({x.device, xg.asarray(x.array).device, xg.ones(1).to(strict).device}) == 2
    assert x.to(x.device) is x


@pytest.mark.parametrize(
    "mix",
    [
        lambda a, b: a + b,
        lambda a, b: a.detach().numpy() * b if a.device == "cpu" else a * b,
        lambda a, b: a @ b,
        lambda a, b: xg.concat([a, b]),
        lambda a, b: xg.where(a > 0, b, 0),
        lambda a, b: a[b.astype(int)],
        lambda a, b: a.copy().fill(b),
        lambda a, b: a.backward(b),
        lambda a, b: xg.jvp(xg.sin, (a,), (b,)),
    ],
)
@pytest.mark.parametrize("home", [np, strict])
def test_devices_never_mix(mix, home, other_device):
    a = xg.ones(2).to(home).requires_grad_()
    with pytest.raises(xg.DeviceError, match=r"\.to\(") as caught:
        mix(a, xg.ones(2, device=other_device))
    assert str(a.device) in str(caught.value) and str(other_device) in str(caught.value)


def test_only_an_explicit_call_copies_to_the_host(other_device):
    x = xg.broadcast_to(xg.arange(2, device=other_device)[::-1], (2, 2))
    assert x.numpy().tolist() == [[1, 0], [1, 0]]
    with pytest.raises(xg.DeviceError, match=r"\.numpy\(\)"):
        np.asarray(x)


def test_the_gradient_of_a_move_goes_back(other_device):
    x = xg.ones(2, requires_grad=True)
    (x.to(other_device, "float32") * 3).sum().backward()
    assert (x.grad.device, x.grad.dtype, x.grad.tolist()) == ("cpu", xg.float64, [3, 3])


@pytest.mark.parametrize("place", ["gpu", "cuda:x", 0, pickle])
def test_what_is_no_device_is_refused(place):
    with pytest.raises(xg.DeviceError, match=getattr(place, "__name__", str(place))):
        xg.use(place)


class NoCard(RuntimeError):
    def __init__(self, status):
        self.status = status


@pytest.mark.parametrize(
    ("status", "remedy"),
    [(None, r'pip install "xpgrad\[cuda13\]"'), (35, "driver is missing"), (100, "finds no GPU")],
)
def test_cuda_without_cupy_or_a_driver_or_a_gpu_gives_the_remedy(status, remedy, monkeypatch):
    def count():
        raise NoCard(status)

    runtime = SimpleNamespace(getDeviceCount=count, CUDARuntimeError=NoCard)
    cupy = status and SimpleNamespace(cuda=SimpleNamespace(runtime=runtime))
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    for module in ("xpgrad.core.devices", "xpgrad.cuda"):
        monkeypatch.setattr(f"{module}.adapter_named", adapter_named.__wrapped__)
    with pytest.raises(xg.DeviceError, match=remedy) as caught:
        xg.ones(1).to("cuda")
    assert "\n" not in str(caught.value) and not xg.cuda.is_available()


@pytest.mark.parametrize(("status", "count"), [(None, 0), (100, 0), (0, 2)])
def test_counting_gpus_loads_cupy_only_if_the_driver_starts(status, count, monkeypatch):
    def library(name):
        if status is None:
            raise OSError(name)
        return SimpleNamespace(cuInit=lambda flags: status)

    monkeypatch.setattr(xg.cuda, "sys", SimpleNamespace(modules={}, platform="linux"))
    monkeypatch.setattr(xg.cuda, "ctypes", SimpleNamespace(CDLL=library))
    monkeypatch.setattr(xg.cuda, "find_spec", lambda name: True)
    monkeypatch.setattr(xg.cuda, "adapter_named", lambda name: SimpleNamespace(gpus=[0, 1]))
    assert xg.cuda.device_count() == count
