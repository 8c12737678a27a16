"""The CUDA extras resolve to wheels on other platforms: `make cuda-check`. It asks the index.

uv evaluates environment markers for the target platform, which `pip --platform` does not.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
TARGETS = [
    ("windows", "3.12"),
    ("x86_64-manylinux_2_28", "3.15"),
    ("aarch64-manylinux_2_28", "3.14"),
]


def resolve(requirements, platform, python):
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--only-binary=:all:"]
    command += [f"--python-platform={platform}", f"--python-version={python}", "--no-annotate"]
    return subprocess.run(command, input="\n".join(requirements), capture_output=True, text=True)


@pytest.mark.parametrize(("platform", "python"), TARGETS)
@pytest.mark.parametrize("extra", ["cuda12", "cuda13"])
def test_the_extra_resolves(extra, platform, python):
    requirements = PROJECT["dependencies"] + PROJECT["optional-dependencies"][extra]
    done = resolve(requirements, platform, python)
    assert done.returncode == 0, done.stderr
    assert ("nvidia-nccl" in done.stdout) == (platform != "windows")
    assert ("nvidia-cudnn-frontend" in done.stdout) == (python != "3.15")


def test_a_missing_marker_is_noticed():
    assert "win_amd64" in resolve(["nvidia-nccl-cu13>=2.27.7"], "windows", "3.11").stderr
