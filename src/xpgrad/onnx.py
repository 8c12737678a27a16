"""Export to ONNX. It needs the `onnx` package: `pip install xpgrad[onnx]`."""

from xpgrad.formats.onnx.export import export

__all__ = ["export"]
