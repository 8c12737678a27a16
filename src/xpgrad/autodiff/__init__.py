"""The three traces: reverse mode, forward mode and batching. Start with `reverse.py`."""
