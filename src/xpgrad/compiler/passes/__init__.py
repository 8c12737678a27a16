"""Passes: each takes a graph and returns a faster, equivalent one. Start at `basic.py`."""

from xpgrad.compiler.passes.basic import fold_constants

__all__ = ["fold_constants"]
