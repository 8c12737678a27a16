"""Faster kernels for particular libraries. `core.adapters` loads each package by name."""
