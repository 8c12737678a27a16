"""array-api-compat's namespace for CuPy, without the waits in its `clip` and `sign`.

Those assign through a mask, for which the host has to count the true elements.
"""

from types import ModuleType
from typing import Any


def without_waits(xp: Any) -> ModuleType:
    import cupy

    def clip(x: Any, /, min: Any = None, max: Any = None) -> Any:
        out = x if min is None else cupy.maximum(x, min)
        out = out if max is None else cupy.minimum(out, max)
        return out.astype(x.dtype, copy=out is x)

    def sign(x: Any, /) -> Any:
        if x.dtype.kind == "c":
            return cupy.where(x == 0, x, x / cupy.abs(x))
        return cupy.where(x != x, x, cupy.sign(x))

    namespace = ModuleType(xp.__name__)
    vars(namespace).update(vars(xp), clip=clip, sign=sign)
    return namespace
