"""The three traces: reverse mode, forward mode and batching. They work on values."""
