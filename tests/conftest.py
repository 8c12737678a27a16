"""The `device` fixture: NumPy and array_api_strict, or CuPy (`--device cuda`, and others)."""

from pathlib import Path

import pytest

import xpgrad as xg
from xpgrad.core.devices import as_device

# These need extras that `make test` lacks, and run from make targets of their own.
collect_ignore = [
    "adapters/wheel_compiler.py",
    "emulator",
    "stub_driver",
    "notebooks/execution.py",
    "serving/on_loopback.py",
    "viz/in_browser.py",
]


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("cpu", "cuda", "emulated", "stub"),
        default="cpu",
        help="where the tests that take a device run: NumPy and array_api_strict, or CuPy "
        "on a GPU, on the emulator, or on a stub driver that computes nothing",
    )
    parser.addoption(
        "--other-lapack",
        action="store_true",
        help="make LAPACK's free choices at random: signs, phases, bases and order",
    )


def _on_cuda(config):
    return config.getoption("--device") != "cpu"


def pytest_configure(config):
    if config.getoption("--other-lapack"):
        from support import lapack_choices

        lapack_choices.install()
    if config.getoption("--device") == "emulated":
        import emulator

        emulator.install()
    if config.getoption("--device") == "stub":
        import stub_driver

        stub_driver.install()
    try:
        as_device("cuda" if _on_cuda(config) else "cpu")
    except xg.DeviceError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_ignore_collect(collection_path, config):
    if collection_path == Path(__file__).with_name("cuda") and not _on_cuda(config):
        return True
    if collection_path == Path(__file__).with_name("real_cupy"):
        return config.getoption("--device") != "stub" or None


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        on_gpu = _on_cuda(metafunc.config)
        metafunc.parametrize("device", ["cuda"] if on_gpu else ["cpu", "strict"], indirect=True)


def _device_named(name):
    if name != "strict":
        return as_device(name)
    import array_api_strict

    return as_device(array_api_strict, array_api_strict.Device("device1"))


@pytest.fixture
def device(request) -> xg.Device:
    return _device_named(request.param)


@pytest.fixture
def other_device(request) -> xg.Device:
    """A device that is not the host, and so runs the portable kernels."""
    return _device_named("cuda" if _on_cuda(request.config) else "strict")
