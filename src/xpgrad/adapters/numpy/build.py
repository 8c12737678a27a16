"""Compiling the C kernels on first use, into the user's cache."""

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import platformdirs

SOURCES = Path(__file__).with_name("csrc")
MAX_PROGRAMS = 1000  # compiled programs kept in the cache, at some 20 KB each
# Both GCC and Clang fuse multiplications and additions by default. With -ffp-contract=fast, Clang
# would fuse each copy of a loop differently, and results would depend on the number of threads.
FLAGS = (
    *("-std=gnu11", "-O3", "-fPIC", "-pthread", "-fvisibility=hidden"),
    "-fno-math-errno",  # not -ffast-math, which ignores NaN and infinity
    "-fno-tree-slp-vectorize",  # packing pointers into vectors halves the speed of short rows
    f"-DOBJECT_HEADER={object.__basicsize__}",
)
LOOP_FLAGS = "-O2", "-fopenmp-simd", "-ffp-contract=off", "-fno-trapping-math", "-fwrapv"
ARGUMENT_TYPES = {
    "const Array *": ctypes.py_object,
    "double ": ctypes.c_double,
    "int ": ctypes.c_int,
    "idx ": ctypes.c_int64,
    "uint64_t ": ctypes.c_uint64,
}


class BuildError(Exception):
    """There is no working C compiler, or it rejected the kernels."""


def load_library() -> ctypes.CDLL:
    """The kernels for this compiler and CPU, with their argument types declared."""
    command = _command()
    sources = {path.name: path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))}
    library = _load(command, sources, platformdirs.user_cache_path("xpgrad"), _compile)
    _declare(library, b"".join(sources.values()).decode())
    names = re.findall(r"\(\*(Py\w+)\)", sources["cpython.h"].decode())
    addresses: list[Any] = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in names]
    (ctypes.c_void_p * len(names)).in_dll(library, "python")[:] = addresses
    return library


def load_generated(source: str) -> ctypes.CDLL:
    """Build a compiled program's C loops. They round each operation, as eager code does."""
    folder = platformdirs.user_cache_path("xpgrad") / "programs"
    command = [*_command(), *LOOP_FLAGS, *_gcc_loop_flags(*_command())]
    return _load(command, source, folder, partial(_compile_generated, source))


@cache
def _gcc_loop_flags(*command: str) -> list[str]:
    """GCC's partial redundancy elimination turns nested selects into branches, which it then
    cannot vectorize. Clang has no such flag."""
    return [] if "clang" in _run([*command, "--version"]) else ["-fno-tree-pre"]


def _load(
    command: list[str], sources: object, folder: Path, compile_: Callable[..., Path]
) -> ctypes.CDLL:
    macros = _run([*command, "-dM", "-E", "-x", "c", "-"])  # these identify the compiler and CPU
    key = _digest(repr((command, sorted(macros.splitlines()), sources)).encode())
    try:
        return ctypes.CDLL(str(_cached(folder, key) or compile_(command, folder, key)))
    except OSError:  # a cache that is read-only, or from which nothing may run
        # Windows cannot delete a library that is loaded.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
            return ctypes.CDLL(str(compile_(command, Path(temporary), key)))


def compiler_version() -> str:
    return _run([*_command(), "--version"]).splitlines()[0]


def _command() -> list[str]:
    compiler = _split(os.environ.get("CC", "")) or _default_compiler()
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    tuning = ["-march=native", "-mprefer-vector-width=512"] if is_x86 else ["-mcpu=native"]
    return [*compiler, *FLAGS, *tuning, *_split(os.environ.get("XPGRAD_CFLAGS", ""))]


def _split(setting: str) -> list[str]:
    return shlex.split(setting.replace("\\", "/") if os.name == "nt" else setting)


@cache
def _default_compiler() -> list[str]:
    """The system's `cc`, or where that is missing or broken, the Clang in the `ziglang` wheel."""
    if (zig := zig_compiler()) is None:
        return ["cc"]
    if os.name == "nt" or not shutil.which("cc"):  # GCC on Windows misaligns vectors on the stack
        return zig
    try:
        if sys.platform == "darwin":  # without Xcode's tools, cc only opens a dialog
            _run(["xcode-select", "--print-path"])
        _run(["cc", "-include", "pthread.h", "-E", "-x", "c", "-"])
    except BuildError:
        return zig
    return ["cc"]


def zig_compiler() -> list[str] | None:
    if (package := importlib.util.find_spec("ziglang")) is None or package.origin is None:
        return None
    return [str(Path(package.origin).with_name("zig")), "cc", "-g0", "-fno-sanitize=undefined"]


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} cannot be run: {error.strerror}") from None
    if done.returncode:
        raise BuildError(f"{command[0]} failed: {done.stderr.strip()[-2000:]}")
    return done.stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _path_for(content: bytes, folder: Path, key: str) -> Path:
    """A library's path. The name holds a checksum, since loading a damaged file would crash."""
    return folder / f"kernels-{key}-{_digest(content)}.so"


def _cached(folder: Path, key: str) -> Path | None:
    found = folder.glob(f"kernels-{key}-*.so")
    return next((path for path in found if path == _path_for(path.read_bytes(), folder, key)), None)


def _compile(command: list[str], folder: Path, key: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as temporary:  # then renamed, which is atomic
        built = Path(temporary, "kernels.so")
        longest_first = sorted(SOURCES.glob("*.c"), key=lambda path: (-path.stat().st_size, path))
        objects = {path: f"{temporary}/{path.stem}.o" for path in longest_first}
        steps = ([*command, "-c", str(source), "-o", made] for source, made in objects.items())
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(_run, steps))
        _run([*command, "-shared", *objects.values(), "-lm", "-o", str(built)])
        return built.replace(_path_for(built.read_bytes(), folder, key))


def _compile_generated(source: str, command: list[str], folder: Path, key: str) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(OSError):  # another process may be clearing up too
        for old in sorted(folder.glob("*.so"), key=os.path.getmtime)[:-MAX_PROGRAMS]:
            old.unlink()
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        text, built = Path(temporary, "program.c"), Path(temporary, "program.so")
        text.write_text(source, "utf-8")
        _run([*command, "-shared", str(text), "-lm", "-o", str(built)])
        return built.replace(_path_for(built.read_bytes(), folder, key))


def _declare(library: ctypes.CDLL, source: str) -> None:
    """Parse each kernel's argument types from its C definition, and declare them to ctypes."""
    signatures = re.findall(r"^KERNEL (\w+)\(([^)]*)\)", source, re.MULTILINE)
    maps = re.findall(r"^MAP\w*\((\w+),", source, re.MULTILINE)
    signatures += [(f"map_{name}", "const Array *array, " * 4) for name in maps]
    any_type = "|".join(map(re.escape, ARGUMENT_TYPES))
    for name, arguments in signatures:
        kernel = getattr(library, name)
        kernel.argtypes = [ARGUMENT_TYPES[kind] for kind in re.findall(any_type, arguments)]
