"""Which CUDA packages are installed, which extra suits them, and which of them conflict.

The installed packages decide, and not `nvidia-smi`, which shows the newest CUDA that the driver
supports. Google Colab, for one, has a driver for CUDA 13 and packages for CUDA 12.
"""

import itertools
from importlib import metadata

# CuPy, and the libraries of which a process can load only one release. CuPy comes first.
FAMILIES = ("cupy", "nvidia-cuda-runtime", "nvidia-cudnn", "nvidia-nccl")


def installed() -> dict[str, int | None]:
    """Each such package, with its major version of CUDA. A CuPy built from source names none."""
    found: dict[str, int | None] = {}
    for family, major in itertools.product(FAMILIES, (None, 11, 12, 13)):
        name = family + (f"-cuda{major}x" if family == "cupy" else f"-cu{major}") * bool(major)
        for package in metadata.distributions(name=name):  # by name, to read no other package
            # From CUDA 13, the runtime's name has no suffix, and its version is CUDA's.
            is_runtime = name == "nvidia-cuda-runtime"
            found[name] = int(package.version.partition(".")[0]) if is_runtime else major
    return found


def install_advice() -> str:
    """The command that adds what is missing, without a second CuPy or CUDA."""
    packages = installed()
    advice = '"xpgrad[cuda13]", or "xpgrad[cuda12]" for a driver older than 580 or a Volta GPU'
    if name := next((name for name in packages if packages[name] in (12, 13)), None):
        advice = f'"xpgrad[cuda{packages[name]}]", to match the installed {name}'
    # An extra would write its own CuPy over one from conda, from source or for CUDA 11.
    if other := next((name for name in ("cupy", "cupy-cuda11x") if name in packages), None):
        return f"pip install {advice}, after uninstalling {other}"
    return f"pip install {advice}"


def conflicts() -> list[str]:
    """Each conflict among the installed packages, with its remedy."""
    packages, found = installed(), []
    cupys = sorted(name for name in packages if name.startswith("cupy"))
    if len(cupys) > 1:
        found.append(
            f"{' and '.join(cupys)} have overwritten each other's files. Run pip uninstall "
            f"{' '.join(cupys)}, and then install one of them."
        )
    majors = sorted({major for major in packages.values() if major})
    if len(majors) > 1:
        groups = (
            f"CUDA {major} ({', '.join(name for name in packages if packages[name] == major)})"
            for major in majors
        )
        found.append(
            f"packages for {' and '.join(groups)} are mixed, so cuDNN may refuse to load. Keep "
            "the CUDA that your other libraries use, uninstall the rest, and reinstall its extra."
        )
    return found
