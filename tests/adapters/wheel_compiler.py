"""`make cc-check`: the compiler of the `cc` extra, here and for other systems.

The libraries for other systems are compiled and linked, but not run.
"""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import xpgrad as xg
from xpgrad.adapters.numpy import build

FILE_SIGNATURES = {
    "aarch64-macos": b"\xcf\xfa\xed\xfe",
    "aarch64-linux-gnu": b"\x7fELF",
    "x86_64-windows-gnu": b"MZ",
}


def test_the_wheel_is_used_where_there_is_no_cc():
    assert shutil.which("cc") is None, "run this with an empty PATH, as `make cc-check` does"
    assert build.compiler_version().startswith("clang")


def test_the_wheel_is_used_where_cc_is_broken(tmp_path):
    (tmp_path / "cc").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "cc").chmod(0o755)
    script = "from xpgrad.adapters.numpy import native; assert native.library()"
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"PATH": tmp_path}, check=True)


@pytest.fixture(scope="module")
def generated_source():
    """The C code of a compiled function with elementwise loops, reductions and a kernel call."""
    sources, load = [], build._load

    def recording_load(command, source, *rest):
        sources.append(source)
        return load(command, source, *rest)

    @xg.compile
    def function(x, y):
        return (xg.tanh(x @ x) * xg.exp(x)).max(0), (xg.sin(y) ** y + y // 3).sum()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "_load", recording_load)
        for _ in range(4):
            function(xg.asarray(np.ones((40, 40), "f")), xg.ones(300))
    return next(source for source in sources if isinstance(source, str))


@pytest.mark.parametrize("target", FILE_SIGNATURES)
def test_kernels_and_generated_code_link_for(target, generated_source, tmp_path):
    command = [*build.zig_compiler(), *build.FLAGS, "-target", target]
    if "windows" not in target:  # whose linker never allows an undefined symbol
        command.append("-Wl,-undefined,error" if "macos" in target else "-Wl,--no-undefined")
    kernels = build._compile(command, tmp_path, "kernels").read_bytes()
    loops = build._compile_generated(generated_source, [*command, *build.LOOP_FLAGS], tmp_path, "c")
    assert kernels.startswith(FILE_SIGNATURES[target]) and b"check_layout" in kernels
    assert loops.read_bytes().startswith(FILE_SIGNATURES[target])
