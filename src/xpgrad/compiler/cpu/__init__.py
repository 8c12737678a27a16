"""The CPU back end: a graph becomes a table of C calls that run as one. Start at `program.py`."""
