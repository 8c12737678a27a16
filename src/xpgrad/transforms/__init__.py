"""Function transforms in the style of JAX, such as `grad` and `vmap`. Start with `grad.py`."""
