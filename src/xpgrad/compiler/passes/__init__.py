"""Graph passes, shared by CPU and GPU: each returns an equivalent graph. Start at `basic.py`."""

from xpgrad.compiler.passes.basic import fold_constants

__all__ = ["fold_constants"]
