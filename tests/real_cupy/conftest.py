"""These tests need `--device stub`."""

import pytest
import stub_driver


@pytest.fixture(autouse=True)
def log():
    """The calls that reach the driver. One that CUDA would refuse fails the test."""
    stub_driver.log.clear()
    yield stub_driver.log
    assert not stub_driver.log.faults
