"""Mixed precision: products in 16 bits, and weights in float32. Start with `policies.py`."""

from xpgrad.amp.casting import autocast, get_autocast_dtype, is_autocast_enabled
from xpgrad.amp.scaler import GradScaler

__all__ = ["GradScaler", "autocast", "get_autocast_dtype", "is_autocast_enabled"]
