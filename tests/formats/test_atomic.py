"""A save replaces the file in one step, or leaves it alone."""

import os
import signal
import stat
import subprocess
import sys

import pytest

import xpgrad as xg

pytestmark = pytest.mark.skipif(os.name != "posix", reason="uses POSIX permissions and limits")

# Going past the size limit fails the write or, with the signal's default action, kills the process.
OVERSIZED_SAVE = """
import resource, signal, sys, xpgrad as xg
save = xg.save
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
tree = xg.ones(100_000)
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
save(tree, sys.argv[1])
"""


@pytest.fixture
def path(tmp_path):
    xg.save("old", tmp_path / "run.safetensors")
    return tmp_path / "run.safetensors"


def save_oversized(path, action):
    command = [sys.executable, "-c", OVERSIZED_SAVE, path, action]
    return subprocess.run(command, capture_output=True, text=True)


def test_failed_save_leaves_the_old_file_and_no_litter(path):
    assert f"OSError: Cannot save {path}" in save_oversized(path, "SIG_IGN").stderr
    assert xg.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_killed_save_leaves_the_old_file(path):
    assert save_oversized(path, "SIG_DFL").returncode == -signal.SIGXFSZ
    assert xg.load(path) == "old"
    xg.save("new", path)
    assert xg.load(path) == "new"


def test_interrupted_save_leaves_the_old_file_and_no_litter(path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        xg.save("new", path)
    assert xg.load(path) == "old"
    assert list(path.parent.iterdir()) == [path]


def test_permissions_are_those_of_open(path):
    ordinary = path.with_name("ordinary")
    ordinary.touch()
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o640)
    xg.save("new", path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


def test_write_protected_file_is_kept(path):
    path.chmod(0o444)
    if os.access(path, os.W_OK):
        pytest.skip("this user may write to any file")
    with pytest.raises(PermissionError, match=path.name):
        xg.save("new", path)
    assert xg.load(path) == "old"


def test_symlink_is_followed(path):
    link = path.with_name("latest")
    link.symlink_to(path.name)
    xg.save("new", link)
    assert link.is_symlink()
    assert xg.load(path) == "new"


def test_relative_path_with_the_longest_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    xg.save(1, "n" * 255)
    assert xg.load("n" * 255) == 1


def test_targets_that_are_no_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        xg.save(1, tmp_path / "nowhere" / "run")
    with pytest.raises(IsADirectoryError):
        xg.save(1, tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        xg.save(1, tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()
