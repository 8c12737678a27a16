"""Mixed precision: products in 16 bits, with weights and sensitive ops in float32."""

from xpgrad.amp.casting import autocast, get_autocast_dtype, is_autocast_enabled
from xpgrad.amp.scaler import GradScaler

__all__ = ["GradScaler", "autocast", "get_autocast_dtype", "is_autocast_enabled"]
