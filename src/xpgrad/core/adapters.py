"""The registry of adapters: what xpgrad knows about each array library."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from xpgrad.core import dtypes
from xpgrad.core.boxes import Array, Box, Namespace, Value, innermost
from xpgrad.core.errors import DeviceError

if TYPE_CHECKING:
    from xpgrad.core.op import Op

BUILT_IN = {"numpy": "xpgrad.adapters.numpy", "cupy": "xpgrad.adapters.cupy"}
ENTRY_POINTS = "xpgrad.adapters"


class ExtraKernel(NamedTuple):
    """The key of a kernel that serves an op in another role than computing its result.

    "forward" also returns what "backward", the fused derivative, needs. "many" runs several calls.
    """

    op: Op
    role: Literal["forward", "backward", "many"]

    @property
    def name(self) -> str:
        return f"{self.op.name}.{self.role}"


KernelKey: TypeAlias = "Op | ExtraKernel | str"  # a string names a library routine, as "special"
Kernels: TypeAlias = dict[KernelKey, Callable[..., Any]]


class Adapter:
    """An array library: its namespace, its devices, and kernels that beat the portable ones.

    This base class serves any Array API namespace. A kernel takes its op's arguments, and may
    return `NotImplemented` to leave a dtype or a shape to the portable kernel.
    """

    def __init__(self, name: str, xp: Namespace) -> None:
        self.name, self.xp = name, xp
        self.kernels: Kernels = {}
        dtypes.learn(xp)

    def device(self, handle: Any = None) -> Device:
        """The device that the library calls `handle`, or its default one."""
        return self.device_of(self.xp.empty(0, device=handle))

    def device_of(self, array: Array) -> Device:
        return Device(self, array.device)

    def label(self, handle: Any) -> str:
        return f"{self.name}:{handle}"

    def to_host(self, array: Array) -> Array:
        """A copy of the array as a NumPy array."""
        return adapter_named("numpy").xp.from_dlpack(array, device="cpu").copy()

    def from_host(self, array: Array, handle: Any) -> Array:
        return self.xp.asarray(array.copy(), device=handle)

    def run_portable(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Array:
        # Check first, because some libraries would silently copy between their devices.
        if len(args) > 1 and len(devices_among(args)) > 1:
            raise mixed_devices(op.name, args)
        return op.portable(self.xp, *args, **params)


@dataclass(frozen=True, eq=False)
class Device:
    """Where an array lives: a library and one of its devices. It equals its name, such as "cpu"."""

    adapter: Adapter
    handle: Any

    def __str__(self) -> str:
        return self.adapter.label(self.handle)

    def __repr__(self) -> str:
        return f"Device({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Device):
            return self.adapter is other.adapter and bool(self.handle == other.handle)
        return str(self) == other if isinstance(other, str) else NotImplemented

    def __hash__(self) -> int:
        return hash(str(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_device, (self.adapter.name, str(self))


def _restore_device(library: str, label: str) -> Device:
    adapter = adapter_named(library)
    adapter.device()  # raises a clearer error if the library has no device at all
    for handle in adapter.xp.__array_namespace_info__().devices():
        if adapter.label(handle) == label:
            return adapter.device(handle)
    raise DeviceError(f"The device {label} does not exist on this machine.")


@cache
def adapter_named(name: str) -> Adapter:
    """The adapter for the library that is imported as `name`."""
    if name in BUILT_IN:
        return importlib.import_module(BUILT_IN[name]).load()
    from importlib.metadata import entry_points

    import array_api_compat

    for entry in entry_points(group=ENTRY_POINTS, name=name):
        return entry.load()()
    library = importlib.import_module(name)
    return Adapter(name, array_api_compat.array_namespace(library.asarray(0)))


def adapter_for_namespace(xp: Namespace) -> Adapter:
    name = xp.__name__.removeprefix("array_api_compat.")
    if not hasattr(xp, "asarray") or name == "xpgrad":
        raise DeviceError(f"The module {name} is not an array library such as numpy or cupy.")
    return adapter_named(name)


BOXED: Any = object()

# A cache for dispatch, by type: an array type's adapter, BOXED for a box, None for a Python number.
OWNERS: dict[type, Any] = dict.fromkeys((*dtypes.PYTHON_NUMBERS, type(None)))


def owner_of(value: Value) -> Any:
    """The entry in `OWNERS` for the value's type, which is added if it is missing."""
    kind = type(value)
    if kind not in OWNERS:
        if isinstance(value, Box):
            OWNERS[kind] = BOXED
        elif kind.__module__ in BUILT_IN:
            OWNERS[kind] = adapter_named(kind.__module__)
        else:
            import array_api_compat

            OWNERS[kind] = adapter_for_namespace(array_api_compat.array_namespace(value))
    return OWNERS[kind]


def device_of(value: Value) -> Device:
    array = innermost(value)
    return owner_of(array).device_of(array)


def devices_among(values: tuple[Value, ...]) -> list[Device]:
    found: list[Device] = []
    for value in values:
        if owner_of(value) is not None and (device := device_of(value)) not in found:
            found.append(device)
    return found


def mixed_devices(call: str, values: tuple[Value, ...]) -> DeviceError:
    first, second, *_ = devices_among(values)
    return DeviceError(
        f"{call} got arrays on two devices, {first} and {second}, and moves nothing unasked. "
        "Move one with xg.asarray(x).to(other.device), or the model with model.to(x.device)."
    )
