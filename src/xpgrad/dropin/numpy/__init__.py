"""NumPy's functions on tensors. Start at `protocols.py`, where NumPy hands them over."""
