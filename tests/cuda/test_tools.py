"""The self-test and the GPU benchmark."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import gpu_check
import pytest

import xpgrad as xg
from xpgrad.core.devices import as_device
from xpgrad.selftest import comparison, installation


def test_the_self_test_reaches_every_kernel():
    report = comparison.compare_kernels(as_device("cuda"))
    assert not report.failures
    assert report.unused <= {"special"}, "which is cupyx's, and the emulator has none"
    assert re.fullmatch(r".+, sm_\d+, \d+ GiB", dict(installation.facts())["GPU 0"])


@pytest.fixture
def gpu(emulated, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    module = importlib.import_module("gpu")
    monkeypatch.setattr(module, "CALLS", 1)
    monkeypatch.setattr(module, "REPEATS", 1)
    return module


def test_the_benchmark_prints_its_tables(gpu, monkeypatch, capsys):
    """xpgrad runs on the emulator, PyTorch on the CPU, and both in this process."""
    import torch
    from turns import Result

    def race(make, name, scale, device, *options):
        steps = make(xg, name, scale, device, *options), make(torch, name, scale, "cpu", *options)
        steps[1].device = device
        return [Result(1.0, step.peak_mib() + 1, [step() for _ in range(5)], 0) for step in steps]

    def rates_of(lib, numbers, dtype, device, real=gpu.rates_of):
        return real(lib, numbers, dtype, device if lib is xg else "cpu")

    monkeypatch.setattr(torch, "compile", lambda step: step)  # which would take half a minute
    monkeypatch.setattr(gpu, "race", race)
    monkeypatch.setattr(gpu, "rates_of", rates_of)
    monkeypatch.setattr(gpu, "find_pytorch", lambda device: torch)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    with mock.patch("torch.cuda.max_memory_reserved", autospec=True, return_value=0):
        gpu.main(["tiny", "--scale", "1", "--rows", "64"])
    printed = capsys.readouterr().out
    assert not torch.backends.cudnn.allow_tf32
    assert re.findall(r"^\| tiny \| 32 \| (\w+)", printed, re.M) == ["float32", "bfloat16"] * 2
    assert len(re.findall(r"^\| [\w, ]+ \|( \d+% \|){4}$", printed, re.M)) == 2 * len(gpu.KERNELS)


@pytest.mark.parametrize(("switch", "expected"), [("1", "nvmath cudnn"), ("0", "None None")])
def test_the_installed_libraries_load_unless_switched_off(switch, expected, emulated):
    """In a process of its own, where the emulator has not replaced them."""
    code = """from xpgrad.adapters.cupy.libraries import cudnn, nvmath
print(*(package and package.__name__ for package in (nvmath(), cudnn())))"""
    settings = os.environ | {"XPGRAD_CUBLAS": switch, "XPGRAD_CUDNN": switch}
    command = [sys.executable, "-W", "error::RuntimeWarning", "-c", code]
    assert subprocess.check_output(command, env=settings, text=True).strip() == expected


def test_gpu_check_goes_on_after_a_part_that_fails_or_hangs(emulated, monkeypatch, capsys):
    parts = {"hangs": "import time; time.sleep(60)", "fails": "exit(1)", "works": "pass"}
    monkeypatch.setattr(gpu_check, "PARTS", {name: ["-c", code] for name, code in parts.items()})
    monkeypatch.setattr(gpu_check, "WHEELS", Path("absent"))

    def run(arguments, environment, real=gpu_check.run):
        monkeypatch.setattr(gpu_check, "SECONDS", 1 if parts["hangs"] in arguments else 60)
        return None if arguments == ["tests/find_gpu.py"] else real(arguments, environment)

    monkeypatch.setattr(gpu_check, "run", run)
    assert gpu_check.main([]) == 1
    assert capsys.readouterr().out.endswith(
        "hangs: STOPPED after 1 s\nfails: FAILED\nworks: passed\n"
    )
    assert gpu_check.main(["works"]) == 0


def test_gpu_check_names_files_that_exist():
    paths = re.findall(r"(?:tests|benchmarks)/[\w/.]+", str(gpu_check.PARTS))
    assert paths and all((gpu_check.ROOT / path).exists() for path in paths)
