"""Linear algebra on stacks of real or complex matrices. The kernels use `xp.linalg` alone."""
