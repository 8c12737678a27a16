"""NumPy's functions on tensors. Start at `protocols.py`, which receives NumPy's calls."""
