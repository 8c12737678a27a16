"""Pinned (page-locked) memory, from which a GPU can copy a batch asynchronously."""

import warnings
from typing import Any

from xpgrad.core.adapters import Device
from xpgrad.core.devices import as_device, host
from xpgrad.core.errors import DeviceError
from xpgrad.data.collate import map_leaves
from xpgrad.tensors.tensor import Tensor, wrap_mutable


def pinning_device(name: str) -> Device | None:
    try:
        device = as_device(name or "cuda")
        if not hasattr(device.adapter, "pinned"):
            raise DeviceError(f"{device} has no pinned memory.")
    except DeviceError as error:
        warnings.warn(f"pin_memory=True has no effect. {error}", stacklevel=3)
        return None
    return device


def pinned(batch: Any, device: Any) -> Any:
    def pin(item: Any) -> Any:
        if isinstance(item, Tensor) and item.device == host() and not item.requires_grad:
            return wrap_mutable(device.adapter.pinned(item.numpy()))
        return item

    return map_leaves(pin, batch)
