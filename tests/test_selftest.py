"""`python -m xpgrad check`."""

import os
import subprocess
import sys

import numpy as np
import pytest

import xpgrad as xg
from xpgrad.__main__ import main
from xpgrad.adapters.numpy import native
from xpgrad.core.devices import host
from xpgrad.ops import activations, elementary
from xpgrad.selftest import comparison


def test_it_passes_without_a_compiler_and_says_so():
    command = [sys.executable, "-m", "xpgrad", "check", "--device", "cpu"]
    done = subprocess.run(
        command, env=os.environ | {"XPGRAD_NATIVE": "0"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for fact in (xg.__version__, f"numpy {np.__version__}", "not in use", "All checks passed"):
        assert fact in done.stdout


def test_every_fast_kernel_has_a_case():
    report = comparison.compare_kernels(host())
    assert not report.failures
    assert not report.unused or not native.library(), "add one to selftest/cases.py"


def crash(x):
    raise OSError("broken")


@pytest.mark.parametrize(
    ("key", "kernel", "line"),
    [
        (elementary.sin, lambda x: np.sin(x) * 1.001, "sin in float32: ValueError: the result is"),
        (
            elementary.sin,
            lambda x: x * np.nan,
            "sin in float32: ValueError: the result is off by nan",
        ),
        (elementary.sin, crash, "sin in float32: OSError: broken"),
        (
            activations.gelu.backward,
            lambda g, *_, **__: [g],
            "gelu in float32: ValueError: gradient 1",
        ),
    ],
)
def test_a_wrong_kernel_fails_it(key, kernel, line, monkeypatch, capsys):
    kernels, cases_for = host().adapter.kernels, comparison.cases_for
    monkeypatch.setitem(kernels, activations.gelu, lambda x, **_: activations.gelu.formula(x, **_))
    monkeypatch.setitem(kernels, key, kernel)
    chosen = [case for case in cases_for(kernels) if case.name in ("sin", "gelu")]
    monkeypatch.setattr(comparison, "cases_for", lambda kernels: chosen)
    assert main(["check", "--device", "cpu"]) == 1
    assert line in capsys.readouterr().out and host().adapter.kernels is kernels


def test_a_device_that_was_asked_for_has_to_exist(capsys):
    assert main(["check", "--device", "cuda:99"]) == 1
    assert "cuda:99:    FAILED" in capsys.readouterr().out
