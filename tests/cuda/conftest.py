"""These tests need `--device cuda` or `--device emulated`."""

import pytest
from emulator import machine

from xpgrad.adapters.cupy import libraries


def pytest_generate_tests(metafunc):
    if "order" in metafunc.fixturenames:
        is_emulated = metafunc.config.getoption("--device") == "emulated"
        metafunc.parametrize(
            "order", ["forward", "reverse"] if is_emulated else ["gpu"], indirect=True
        )


@pytest.fixture
def order(request, monkeypatch):
    """Runs a test in both of the emulator's thread orders."""
    monkeypatch.setattr(machine, "reverse", request.param == "reverse")


@pytest.fixture
def emulated(request):
    """The emulated machine, for tests that count its waits and launches or break its rules."""
    if request.config.getoption("--device") != "emulated":
        pytest.skip("it needs --device emulated")
    return machine


@pytest.fixture
def route(request, monkeypatch):
    """What is installed: "cudnn" and cuBLAS, "cublas" without cuDNN, or "cupy" alone."""
    hidden = {"cudnn": [], "cublas": ["cudnn"], "cupy": ["cudnn", "nvmath"]}[request.param]
    for name in hidden:
        monkeypatch.setattr(libraries, name, lambda: None)
    if request.param != "cupy" and not getattr(libraries, "cudnn" if not hidden else "nvmath")():
        pytest.skip(f"{request.param} is not installed")
    return request.param
