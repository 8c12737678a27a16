"""The primitives, by family. Each has a portable kernel, a derivative and a batching rule.

These functions take and return values (raw arrays or boxes), not tensors.
"""
