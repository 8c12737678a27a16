"""The `device` fixture: NumPy and array_api_strict, or CuPy (`--device cuda`)."""

import pytest

import xpgrad as xg
from xpgrad.core.devices import as_device


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=("cpu", "cuda"),
        default="cpu",
        help="where the tests that take a device run: NumPy and array_api_strict, or CuPy",
    )


def pytest_configure(config):
    try:
        as_device(config.getoption("--device"))
    except xg.DeviceError as error:
        raise pytest.UsageError(str(error)) from None


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        on_gpu = metafunc.config.getoption("--device") == "cuda"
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
    return _device_named("cuda" if request.config.getoption("--device") == "cuda" else "strict")
