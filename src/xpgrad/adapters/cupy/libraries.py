"""The optional libraries beside CuPy, and the one setting that they share."""

import importlib.util
import os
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
    return importlib.import_module("cudnn")
