"""ONNX export: capture a graph, and translate each op. Start at `export.py`."""
