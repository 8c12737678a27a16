"""Loading the optional libraries, cuBLAS and cuDNN, and the TF32 setting that they share."""

import importlib.util
import os
import warnings
from functools import cache
from typing import Any

allow_tf32 = False


def _is_wanted(variable: str, package: str) -> bool:
    return os.environ.get(variable) != "0" and importlib.util.find_spec(package) is not None


@cache
def nvmath() -> Any:
    """The package that binds cuBLAS and cuBLASLt, or None."""
    if not _is_wanted("XPGRAD_CUBLAS", "nvmath"):
        return None
    return importlib.import_module("nvmath")


@cache
def cudnn() -> Any:
    """cuDNN Frontend, or None."""
    if not _is_wanted("XPGRAD_CUDNN", "cudnn"):
        return None
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        for name in ("cudart", "nvrtc", "cudnn"):  # the frontend cannot find pip's copies
            load_nvidia_dynamic_lib(name)
        return importlib.import_module("cudnn")
    except (ImportError, OSError, RuntimeError) as error:
        warn_of_cudnn(error)
        return None


def warn_of_cudnn(error: Exception) -> None:
    message = f"cuDNN failed, so xpgrad's own kernels run instead ({error})."
    warnings.warn(f"{message} Set XPGRAD_CUDNN=0 to hide this.", RuntimeWarning, stacklevel=1)
