"""NumPy's functions over tensors, and `lift`."""
