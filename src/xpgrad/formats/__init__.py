"""File formats: `checkpoint.py` has `xg.save` and `xg.load`, and `onnx/` the ONNX export."""
