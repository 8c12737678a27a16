"""SciPy's special functions, for tensors."""
