"""Naming devices, and choosing the one where new tensors are made."""

import re
from contextvars import ContextVar
from functools import cache
from types import ModuleType
from typing import Any, TypeAlias

from xpgrad.core.adapters import Device, adapter_for_namespace, adapter_named
from xpgrad.core.errors import DeviceError

DeviceLike: TypeAlias = Any  # whatever `as_device` accepts

# The calls of `use` that apply to the whole process, newest last. `with use(...)` removes its own.
_process_choices: list["use"] = []
block_device: ContextVar[Device | None] = ContextVar("block_device", default=None)
_outer_devices: ContextVar[tuple[Device | None, ...]] = ContextVar("outer_devices", default=())


@cache
def host() -> Device:
    return adapter_named("numpy").device()


def default_device() -> Device:
    if (device := block_device.get()) is not None:
        return device
    newest = _process_choices[-1:]  # a slice cannot fail if another thread empties the list
    return newest[0]._device if newest else host()


def as_device(place: DeviceLike, device: Any = None) -> Device:
    """The device meant by a `Device`, a name such as "cuda:1", or a namespace and its `device`."""
    if isinstance(place, ModuleType):
        return adapter_for_namespace(place).device(device)
    if device is not None:
        raise DeviceError(f"device={device!r} goes with a namespace, not with {place!r}.")
    if place is None:
        return default_device()
    if isinstance(place, Device):
        return place
    if not isinstance(place, str):
        return _library_device(place)
    if place == "cpu":
        return host()
    if match := re.fullmatch(r"cuda(?::(\d+))?", place):
        return adapter_named("cupy").device(match[1] and int(match[1]))
    raise DeviceError(f'There is no device {place!r}: use "cpu", "cuda", "cuda:N" or a namespace.')


def _library_device(handle: Any) -> Device:
    """The device for a library's own device object, such as `array.device`."""
    library = type(handle).__module__.partition(".")[0]
    if library == "builtins":
        raise DeviceError(f'{handle!r} is not a device: use "cpu", "cuda:N" or a namespace.')
    return adapter_named(library).device(handle)


class use:
    """Make new tensors and parameters with this namespace, or on this device. Nothing moves.

    A plain call holds for the whole process, and a `with` block for its own thread and duration.
    Inside a block or a transform, a plain call holds until that ends.

    >>> import numpy, xpgrad as xg
    >>> with xg.use(numpy):
    ...     xg.zeros(2).device
    Device('cpu')
    """

    def __init__(self, namespace: DeviceLike, device: Any = None) -> None:
        self._device = as_device(namespace, device)
        self._before = block_device.get()
        if self._before is None:
            _process_choices.append(self)
        else:
            block_device.set(self._device)

    def __enter__(self) -> Device:
        if self in _process_choices:  # `__init__` could not know that a block would follow
            _process_choices.remove(self)
        outer = block_device.get()
        if outer is self._device and self._before is not None:  # undo what `__init__` has set
            outer, self._before = self._before, None
        _outer_devices.set((*_outer_devices.get(), outer))
        block_device.set(self._device)
        return self._device

    def __exit__(self, *exception: object) -> None:
        *further, outer = _outer_devices.get()
        _outer_devices.set(tuple(further))
        block_device.set(outer)
