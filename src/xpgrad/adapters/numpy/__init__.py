"""The NumPy adapter: faster kernels, in NumPy or in C (`csrc/`). Start at `elementwise.py`."""

from typing import Any

import numpy as np

from xpgrad.adapters.special import kernel_from
from xpgrad.core.adapters import Adapter, Device
from xpgrad.core.errors import DeviceError
from xpgrad.core.op import Op


class NumpyAdapter(Adapter):
    def __init__(self) -> None:
        super().__init__("numpy", np)
        self.cpu = Device(self, "cpu")

    def device(self, handle: object = None) -> Device:
        if handle not in (None, "cpu"):
            raise DeviceError(f'NumPy has only the device "cpu", not {handle!r}.')
        return self.cpu

    def device_of(self, array: np.ndarray) -> Device:
        return self.cpu

    def label(self, handle: object) -> str:
        return "cpu"

    def to_host(self, array: np.ndarray) -> np.ndarray:
        return np.asarray(array)

    def from_host(self, array: np.ndarray, handle: object) -> np.ndarray:
        return array

    def run_portable(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        return op.portable(np, *args, **params)


def load() -> Adapter:
    from xpgrad.adapters.numpy import (
        batch_norm,
        conv,
        elementwise,
        flat_kernels,
        losses,
        numpy_kernels,
        pooling,
        products,
        quantized,
        recurrent,
        relu_family,
        resampling,
        softmax,
    )

    adapter = NumpyAdapter()
    for module in (numpy_kernels, elementwise, conv, products, recurrent, softmax, flat_kernels):
        adapter.kernels |= module.KERNELS
    for module in (batch_norm, losses, relu_family, pooling, resampling, quantized):
        adapter.kernels |= module.KERNELS
    adapter.kernels["special"] = kernel_from("scipy.special")
    return adapter
