"""Whole derivatives and their products, built from `vjp`, `jvp` and `vmap`."""

__all__: list[str] = []
