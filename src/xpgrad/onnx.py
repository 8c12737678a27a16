"""Export to ONNX. It needs the `onnx` package: `pip install xpgrad[onnx]`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from xpgrad.formats.onnx.export import export

__all__ = ["export"]


def __getattr__(name: str) -> Any:
    """Load on use, so that a tool which lists xpgrad's modules does not need the package."""
    if name not in __all__:
        raise AttributeError(f"module 'xpgrad.onnx' has no attribute {name!r}")
    try:
        importlib.import_module("onnx")
    except ImportError as error:
        raise ImportError("xg.onnx.export needs onnx: pip install xpgrad[onnx]") from error
    return importlib.import_module("xpgrad.formats.onnx.export").export


def __dir__() -> list[str]:
    return __all__
