"""These tests need `--device cuda` or `--device emulated`."""

import pytest
from emulator import machine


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
