"""Faster kernels for particular libraries, which `core.adapters` loads. Start at `numpy/`."""
