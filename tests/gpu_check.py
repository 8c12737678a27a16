"""Check xpgrad on a GPU, in parts, the most telling first. A part is stopped within 10 minutes.

CuPy keeps the kernels that it has compiled, so a part that was stopped gets further the next time.
For a machine without a network, run this with --download elsewhere, and take gpu-wheels/ along.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / "gpu-wheels"
SECONDS, GRACE_SECONDS = 560, 20
TRAINING = [
    "tests/test_training.py",
    "tests/cuda/test_steps.py",
    "tests/cuda/test_compiled_steps.py",
]
NOT_KERNELS = [*TRAINING, "tests/cuda/test_compilation.py"]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "--device", "cuda"]
PARTS = {
    "self-test": ["-m", "xpgrad", "check", "--device", "cuda"],
    "training": [*PYTEST, *TRAINING],
    "benchmark": ["benchmarks/gpu.py", "--table", "compiled"],
    "ops": [*PYTEST, "tests/ops/test_table.py", "-k", "not (test_second or test_vmap)"],
    "ops-nested": [*PYTEST, "tests/ops/test_table.py", "-k", "test_second or test_vmap"],
    "kernels": [*PYTEST, "tests/cuda", *(f"--ignore={path}" for path in NOT_KERNELS)],
    "benchmark-eager": ["benchmarks/gpu.py", "--table", "eager", "--table", "kernels"],
}
# What the checks need besides xpgrad's dependencies. The machine has CuPy, PyTorch and SciPy.
TOOLS = """array-api-strict pytest pytest-xdist execnet iniconfig packaging pluggy pygments
    cuda-pathfinder>=1.8.4,<2"""


def download(python):
    """Fetch the wheels for Linux on x86-64. Without dependencies, they bring no second CUDA."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [line for line in project["dependencies"] if not line.startswith("numpy")]
    for line in project["optional-dependencies"]["cuda13"]:
        if line.startswith(("nvmath-python", "nvidia-cudnn-frontend")):
            wanted.append(line.partition(";")[0])
    tags = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_24", "2014")]
    options = ["--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--dest={WHEELS}"]
    for old in WHEELS.glob("*.whl"):
        old.unlink()
    return run(["-m", "pip", "download", "--quiet", *options, *tags, *wanted, *TOOLS.split()])


def run(arguments, environment=None):
    """Run Python, and return what went wrong, or None. On SIGINT, pytest still prints a report."""
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=environment) as process:
        try:
            return "FAILED" if process.wait(SECONDS) else None
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
            try:
                process.wait(GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
            return f"STOPPED after {SECONDS} s"


def prepare(folder):
    """The environment of the parts. Downloaded wheels go to `folder`, and nowhere else."""
    wheels = sorted(WHEELS.glob("*.whl"))
    options = ["--quiet", "--no-index", "--no-deps", "--no-compile", f"--target={folder}"]
    if wheels and run(["-m", "pip", "install", *options, *wheels]):
        sys.exit(f"The wheels in {WHEELS} do not install. Download them for this Python.")
    paths = [str(ROOT / "src"), folder, os.environ.get("PYTHONPATH")]
    has_xdist = wheels or importlib.util.find_spec("xdist")
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "PYTHONUNBUFFERED": "1",
        "XPGRAD_EXHAUSTIVE": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # a warning from another plugin would be an error
        # Most of the tests' time goes to compiling kernels, which xdist spreads over the cores.
        "PYTEST_ADDOPTS": "-p xdist.plugin -n logical --maxprocesses 14" if has_xdist else "",
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--download", metavar="3.N", help="only fetch wheels, for this Python")
    args = parser.parse_args(arguments)
    if unknown := [part for part in args.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}: choose from {', '.join(PARTS)}")
    if args.download:
        return int(bool(download(args.download)))
    with tempfile.TemporaryDirectory() as folder:
        environment, problems = prepare(folder), {}
        if run(["tests/find_gpu.py"], environment):
            return 1
        for part in args.parts or PARTS:
            print(f"\n== {part}", flush=True)
            problems[part] = run(PARTS[part], environment)
    print("", *(f"{part}: {problem or 'passed'}" for part, problem in problems.items()), sep="\n")
    return int(any(problems.values()))


if __name__ == "__main__":
    sys.exit(main())
