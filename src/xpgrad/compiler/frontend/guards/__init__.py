"""Guards: checks that a compiled program still fits the call. Start at `builder.py`."""
