"""The primitive ops, by family. Each has a portable kernel, a derivative and a batching rule.

Ops take and return values (raw arrays or boxes), not tensors. Start at `pointwise.py`.
"""
