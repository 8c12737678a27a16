"""array-api-compat's namespace for CuPy, with replacements for the functions that fall short.

Its `clip` and `sign` assign through a mask, which makes the host wait for the GPU. And in bfloat16,
CuPy's `where` and `round` return float32, `cumprod` does not compile, and `argsort` raises.
"""

from collections.abc import Callable
from types import ModuleType

from xpgrad.adapters.cupy.launch import bfloat16
from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.dtypes import float32, uint16


def _through_float32(function: Callable[..., Array]) -> Callable[..., Array]:
    """Run a function of bfloat16 in float32, and round a floating-point result back."""

    def call(x: Array, /, **options: object) -> Array:
        if x.dtype != bfloat16:
            return function(x, **options)
        out = function(x.astype(float32), **options)
        return out.astype(bfloat16) if out.dtype == float32 else out

    return call


def repaired(xp: Namespace) -> Namespace:
    import cupy

    def where(condition: Array, a: Value, b: Value, /) -> Array:
        if all(isinstance(x, cupy.ndarray) and x.dtype == bfloat16 for x in (a, b)):
            return cupy.where(condition, a.view(uint16), b.view(uint16)).view(bfloat16)
        return cupy.where(condition, a, b)

    def clip(x: Array, /, min: Value = None, max: Value = None) -> Array:
        out = x if min is None else cupy.maximum(x, min)
        out = out if max is None else cupy.minimum(out, max)
        return out.astype(x.dtype, copy=out is x)

    def sign(x: Array, /) -> Array:
        if x.dtype.kind == "c":
            return where(x == 0, x, x / cupy.abs(x))
        return where(x != x, x, cupy.sign(x))

    namespace = ModuleType(xp.__name__)
    vars(namespace).update(vars(xp), where=where, clip=clip, sign=sign)
    for name in ("round", "cumulative_prod", "argsort"):
        setattr(namespace, name, _through_float32(getattr(xp, name)))
    return namespace
