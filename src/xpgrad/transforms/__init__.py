"""Function transforms: `grad`, `jvp`, `vmap`, Jacobians and the like. Start at `grad.py`."""
