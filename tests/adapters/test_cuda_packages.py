"""Install advice and conflicts follow the installed packages. No CuPy is needed."""

from functools import partial
from importlib import metadata

import pytest

from xpgrad.adapters.cupy import packages
from xpgrad.selftest import installation

COLAB = ["cupy_cuda12x-14.0", "nvidia_cuda_runtime_cu12-12.8", "nvidia_cudnn_cu12-9.10"]
CUDA13 = ["cupy_cuda13x-14.2", "nvidia_cuda_runtime-13.0", "nvidia_cudnn_frontend-1.22.1"]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(names):
        for name in names:
            (folder := tmp_path / f"{name}.dist-info").mkdir()
            (folder / "METADATA").write_text("Name: {}\nVersion: {}\n".format(*name.split("-")))

    only_there = partial(metadata.distributions, path=[str(tmp_path)])
    monkeypatch.setattr(metadata, "distributions", only_there)
    return install


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (COLAB, '"xpgrad[cuda12]", to match the installed cupy-cuda12x'),
        (COLAB[1:], '"xpgrad[cuda12]", to match the installed nvidia-cuda-runtime-cu12'),
        (CUDA13[1:], '"xpgrad[cuda13]", to match the installed nvidia-cuda-runtime'),
        (["cupy-14.2"], "or a Volta GPU, after uninstalling cupy"),
        (["cupy-14.2", *COLAB[1:]], "nvidia-cuda-runtime-cu12, after uninstalling cupy"),
        (["cupy_cuda11x-13.6"], "or a Volta GPU, after uninstalling cupy-cuda11x"),
        ([], '"xpgrad[cuda13]", or "xpgrad[cuda12]" for a driver older'),
    ],
)
def test_advice_follows_what_is_installed(names, advice, install):
    install(names)
    assert advice in packages.install_advice()
    assert not packages.conflicts()


def test_another_packages_damaged_metadata_is_not_read(install, tmp_path):
    install(COLAB)
    (tmp_path / "emptied-1.0.dist-info").mkdir()
    (tmp_path / "garbled-1.0.dist-info").mkdir()
    (tmp_path / "garbled-1.0.dist-info/METADATA").write_bytes(b"Name: caf\xe9\n")
    assert "to match the installed cupy-cuda12x" in packages.install_advice()


def test_the_self_test_names_two_cupys_and_two_cudas(install):
    install(COLAB + CUDA13)
    two_cupys, two_cudas = (fact for topic, fact in installation.facts() if topic == "Conflict")
    assert "pip uninstall cupy-cuda12x cupy-cuda13x" in two_cupys
    assert "CUDA 12 (cupy-cuda12x, nvidia-cuda-runtime-cu12, nvidia-cudnn-cu12)" in two_cudas
    assert "CUDA 13 (cupy-cuda13x, nvidia-cuda-runtime)" in two_cudas


def test_one_cupy_beside_pytorchs_other_cuda(install):
    install(CUDA13 + COLAB[1:])
    (conflict,) = packages.conflicts()
    assert "are mixed" in conflict
