"""The compiler: `capture.py` records a graph, `passes/` rewrite it, `cpu/` and `cuda/` print it.

`frontend/` is `xg.compile`. Start at `capture.py`, and read docs/graphs.md beside it.
"""
