"""Runs unchanged NumPy and SciPy code on tensors. Start at `numpy/protocols.py`, then `lift`."""
