"""`autocast`: give each op its operands in the precision that its policy names."""

import functools
import weakref
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from xpgrad.amp import policies
from xpgrad.autodiff.modes import NOTHING_PAUSED, paused_below
from xpgrad.autodiff.reverse import TAPE, Node, ReverseBox
from xpgrad.core import dtypes
from xpgrad.core.adapters import Device, owner_of
from xpgrad.core.autocast import caster
from xpgrad.core.boxes import Value, innermost, is_number
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DType, DTypeLike, dtype_of, is_floating, is_half
from xpgrad.core.op import Op
from xpgrad.ops.composite import FusedOp
from xpgrad.ops.pointwise import cast, convert

LIBRARIES = {"cpu": "numpy", "cuda": "cupy"}

# A stack: for each autocast block that is open in this thread, the caster to restore at its end.
_outer: ContextVar[tuple[Any, ...]] = ContextVar("outer_casters", default=())


class _WeightCache:
    """Half-precision copies of leaves, so that a weight which is used often is cast only once."""

    def __init__(self) -> None:
        self.copies: dict[tuple[int, DType], tuple[Any, Value]] = {}

    def cast(self, leaf: ReverseBox, dtype: DType) -> Value:
        key, owner = (id(leaf.value), dtype), weakref.ref(self)
        if key not in self.copies:

            def forget(_: Any) -> None:  # runs when the weight's old array is freed
                if (cache := owner()) is not None:
                    cache.copies.pop(key, None)

            self.copies[key] = weakref.ref(leaf.value, forget), cast(leaf.value, dtype)
        copy = self.copies[key][1]
        if paused_below.get() != NOTHING_PAUSED:
            return copy
        node = Node(copy)  # one for each use, so that the gradients add up in float32
        node.op, node.parents, node.saved, node.params = convert, [leaf.node], [], {"dtype": dtype}
        return ReverseBox(copy, TAPE, node)


class _PolicyCaster:
    def __init__(self, targets: dict[str, DType], cache: _WeightCache | None) -> None:
        self.targets, self.cache = targets, cache

    def dtype_for(self, value: Value) -> DType | None:
        return self.targets.get(owner_of(innermost(value)).name)

    def __call__(self, op: Op, args: Sequence[Value]) -> Sequence[Value]:
        lowers, widens = op.name in policies.HALF, op.name in policies.FLOAT32
        if not (lowers or widens or (isinstance(op, FusedOp) and op.name not in policies.MIXED)):
            return args
        found = [None if x is None or is_number(x) else dtype_of(x) for x in args]
        floats = {i: dtype for i, dtype in enumerate(found) if dtype and is_floating(dtype)}
        half = self.dtype_for(args[next(iter(floats))]) if floats else None
        if half is None:
            return args
        if lowers and all(d is None or d.kind == "b" or _is_narrow(d) for d in found):
            return [self._lowered(x, half) if i in floats else x for i, x in enumerate(args)]
        if not widens and len(set(floats.values())) == 1:
            return args
        wide = dtypes.float64 if dtypes.float64 in floats.values() else dtypes.float32
        return [cast(x, wide) if i in floats else x for i, x in enumerate(args)]

    def _lowered(self, x: Value, half: DType) -> Value:
        is_weight = TAPE.owns(x) and x.node.op is None and x.ndim and not is_half(dtype_of(x))
        return self.cache.cast(x, half) if is_weight and self.cache else cast(x, half)


def _is_narrow(dtype: DType) -> bool:
    return is_floating(dtype) and dtype.itemsize <= 4


def libraries_of(device_type: DeviceLike) -> list[str]:
    """The array libraries for a device type: "numpy" for "cpu", "cupy" for "cuda", or both."""
    if device_type is None:
        return list(LIBRARIES.values())
    kind = str(device_type).partition(":")[0]
    if not isinstance(device_type, str | Device) or kind not in LIBRARIES:
        raise ValueError(
            f'device_type must be "cpu" or "cuda", not {device_type!r}. Other array libraries '
            "have no half precision in the standard, and a dtype goes in dtype=."
        )
    return [LIBRARIES[kind]]


def _default_dtype(libraries: list[str]) -> DType:
    return dtypes.as_dtype("float16" if libraries == ["cupy"] else "bfloat16")


def _targets() -> dict[str, DType]:
    active = caster.get()
    return active.targets if isinstance(active, _PolicyCaster) else {}


class autocast:
    """Run products in half precision, and sensitive ops in float32, in this thread.

    It covers the tensors on `device_type`, or by default all. Parameters and their gradients stay
    float32, and float64 is left alone. The default dtype is float16 for "cuda", else bfloat16.

    >>> import xpgrad as xg
    >>> layer = xg.nn.Linear(3, 2)
    >>> with autocast("cpu", dtype="bfloat16"):
    ...     layer(xg.ones(3)).dtype.name
    'bfloat16'
    """

    def __init__(
        self,
        device_type: DeviceLike = None,
        dtype: DTypeLike = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self._libraries = libraries_of(device_type)
        self._dtype = None if dtype is None else dtypes.as_dtype(dtype)
        self._caches = cache_enabled is None or bool(cache_enabled)
        # Programs pass float32 to mean "no mixed precision".
        self._enabled = bool(enabled) and (dtype is None or self._dtype != dtypes.float32)
        if self._enabled and self._dtype is not None and not is_half(self._dtype):
            raise TypeError(f"autocast lowers to bfloat16 or float16, not to {self._dtype}.")

    def __enter__(self) -> "autocast":
        outer, targets = caster.get(), dict(_targets())
        for library in self._libraries:
            inherited = targets.pop(library, None) or _default_dtype(self._libraries)
            if self._enabled:
                targets[library] = self._dtype or inherited
        cache = (getattr(outer, "cache", None) or _WeightCache()) if self._caches else None
        _outer.set((*_outer.get(), outer))
        caster.set(_PolicyCaster(targets, cache) if targets else None)
        return self

    def __exit__(self, *exception: object) -> None:
        *further, outer = _outer.get()
        caster.set(outer)
        _outer.set(tuple(further))

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with self:
                return function(*args, **kwargs)

        return call


def is_autocast_enabled(device_type: DeviceLike = None) -> bool:
    """Whether this thread is in an autocast block for this device type, or for any."""
    return any(library in _targets() for library in libraries_of(device_type))


def get_autocast_dtype(device_type: DeviceLike) -> DType:
    """The dtype to which autocast lowers on this device type, or would by default."""
    libraries = libraries_of(device_type)
    return _targets().get(libraries[0]) or _default_dtype(libraries)
