"""What surrounds the C kernels: their build, their thread pool and their buffers."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import xpgrad as xg
from xpgrad.adapters.numpy import buffer_pool, native
from xpgrad.nn import functional as F

needs_kernels = pytest.mark.skipif(not native.library(), reason="the C kernels are switched off")

USE_A_KERNEL = """
import numpy as np
from xpgrad.adapters.numpy import native
from xpgrad.nn import functional as F
assert F.linear(np.ones((2, 3), "f"), np.ones((1, 3), "f")).tolist() == [[3.0], [3.0]]
print(bool(native.library()))
"""


def start(script, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return out.strip(), err


@pytest.fixture
def fresh_cache(tmp_path):
    """An empty cache, and a build that is quick."""
    home = str(tmp_path)
    return {"HOME": home, "XDG_CACHE_HOME": home, "XPGRAD_NATIVE": "1", "XPGRAD_CFLAGS": "-O0"}


@needs_kernels
def test_processes_share_the_cache_and_rebuild_a_damaged_entry(fresh_cache, tmp_path):
    together = [start(USE_A_KERNEL, **fresh_cache) for _ in range(2)]
    assert [finish(process) for process in together] == [("True", "")] * 2
    (library,) = tmp_path.rglob("*.so")
    whole, built = library.read_bytes(), library.stat().st_mtime_ns
    assert finish(start(USE_A_KERNEL, **fresh_cache)) == ("True", "")
    assert library.stat().st_mtime_ns == built
    library.write_bytes(whole[: len(whole) // 3])
    assert finish(start(USE_A_KERNEL, **fresh_cache)) == ("True", "")
    assert library.read_bytes() == whole


@needs_kernels
def test_a_cache_that_cannot_be_written_costs_only_time(fresh_cache, tmp_path):
    blocked = tmp_path / "a file"
    blocked.touch()
    environment = fresh_cache | {"HOME": str(blocked), "XDG_CACHE_HOME": str(blocked)}
    assert finish(start(USE_A_KERNEL, **environment)) == ("True", "")


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_numpy_takes_over_and_says_so(fresh_cache, compiler):
    out, err = finish(start(USE_A_KERNEL, **fresh_cache, CC=compiler))
    assert out == "False"
    assert err.count("runs on NumPy alone") == 1 and compiler in err and "ziglang" in err


def test_kernels_can_be_switched_off():
    assert finish(start(USE_A_KERNEL, XPGRAD_NATIVE="0", CC="false")) == ("False", "")


def test_a_first_gradient_builds_nothing_and_loads_nothing_optional():
    script = """
import sys, xpgrad as xg
(xg.tensor([1.0], requires_grad=True) ** 2).sum().backward()
print([m for m in ("xpgrad.adapters.numpy.build", "xpgrad.nn", "safetensors", "opt_einsum",
                   "ml_dtypes") if m in sys.modules])
"""
    assert finish(start(script)) == ("[]", "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_the_pool_defaults_to_the_cores_of_the_process():
    script = """
import os, xpgrad
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
print(xpgrad.get_num_threads())
"""
    assert finish(start(script))[0] == "1"


@pytest.mark.parametrize("count", [0, -1, 10**6])
def test_a_bad_number_of_threads_is_refused(count):
    with pytest.raises(ValueError, match=str(count)):
        xg.set_num_threads(count)


@needs_kernels
def test_a_forked_child_has_its_own_pool_and_buffers():
    script = """
import os, warnings, numpy as np, xpgrad as xg
warnings.simplefilter("ignore", DeprecationWarning)
xg.set_num_threads(3)
x = xg.ones((300, 300), xg.float32)
kept = x @ x
if os.fork() == 0:
    del kept
    os._exit(int(not all(((x * n) @ x == 300 * n).all() for n in range(2, 20))))
print(os.wait()[1], bool((kept == 300).all()))
"""
    assert finish(start(script))[0] == "0 True"


def test_python_threads_share_the_pool_while_it_is_resized():
    rng, before = np.random.default_rng(0), xg.get_num_threads()
    x, weight = rng.integers(-3, 4, (2, 200, 200)).astype(np.float32)

    def is_right(turn):
        xg.set_num_threads(1 + turn % 4)
        return np.array_equal(F.linear(x + turn, weight).numpy(), (x + turn) @ weight.T)

    try:
        with ThreadPoolExecutor(4) as threads:
            assert all(threads.map(is_right, range(100)))
    finally:
        xg.set_num_threads(before)


def test_a_buffer_is_reused_only_after_its_last_view_is_gone():
    pool, dtype = buffer_pool.BufferPool(), np.dtype("f")
    first = pool.take((50_000,), dtype)
    address, view = first.ctypes.data, first.reshape(100, 500).T[3:]
    del first
    second = pool.take((50_000,), dtype)
    assert not np.shares_memory(view, second)
    del view
    assert pool.take((49_000,), dtype).ctypes.data == address


def test_the_pool_holds_little_more_than_was_ever_in_use():
    pool = buffer_pool.BufferPool()
    for count in range(20_000, 1_000_000, 9_000):
        pool.take((count,), np.dtype("f"))
    assert pool.held <= 1.5 * 2**22  # the size class of the largest request


def test_the_pool_lets_go_of_idle_blocks(monkeypatch):
    pool, now = buffer_pool.BufferPool(), [1000.0]
    monkeypatch.setattr(buffer_pool.time, "monotonic", lambda: now[0])
    pool.take((10_000_000,), np.dtype("f"))
    for _ in range(3):
        pool.take((20_000,), np.dtype("f"))
        now[0] += buffer_pool.IDLE_SECONDS + 1
    assert pool.held < 200_000


@needs_kernels
def test_training_steps_map_no_fresh_memory(monkeypatch):
    model = xg.nn.Sequential(xg.nn.Linear(200, 300), xg.nn.GELU(), xg.nn.Linear(300, 200))
    optimizer, x = xg.optim.Adam(model.parameters()), xg.ones((256, 200), xg.float32)
    fresh, original = [], buffer_pool.BufferPool._fresh
    monkeypatch.setattr(buffer_pool, "pool", buffer_pool.BufferPool())
    monkeypatch.setattr(
        buffer_pool.BufferPool, "_fresh", lambda *a: fresh.append(step) or original(*a)
    )
    for step in range(8):  # noqa: B007
        optimizer.zero_grad()
        F.mse_loss(model(x), x).backward()
        optimizer.step()
    assert fresh and max(fresh) < 4


def test_a_library_that_is_met_for_the_first_time_converts_and_is_copied():
    script = """
import torch, xpgrad as xg
source = torch.ones(2)
wide, moved = xg.tensor(source, "float64"), xg.tensor(source, device="cpu")
source += 1
print(wide.dtype, wide.tolist(), moved.tolist())
"""
    assert finish(start(script))[0] == "float64 [1.0, 1.0] [1.0, 1.0]"


def test_the_pool_serves_a_signal_handler_that_interrupts_it():
    pool = buffer_pool.BufferPool()
    with pool.lock:
        assert pool.take((50_000,), np.dtype("f")).shape == (50_000,)


def test_the_pool_survives_a_loan_that_was_never_listed():
    pool = buffer_pool.BufferPool()
    pool.returned.append(object())
    assert pool.take((50_000,), np.dtype("f")).shape == (50_000,)


@pytest.mark.parametrize("order", [(0, 3, 1, 2), (3, 0, 2, 1), (0, 1, 2, 3)])
def test_long_float32_sums_are_accurate_in_any_layout(order):
    images = xg.full((8, 256, 256, 3), 0.1, xg.float32).transpose(order)
    channel = order.index(3)
    others = tuple(axis for axis in range(4) if axis != channel)
    np.testing.assert_allclose(images.mean(others).numpy(), [0.1] * 3, rtol=2e-6)
