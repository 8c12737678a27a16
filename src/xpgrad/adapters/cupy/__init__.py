"""The CuPy adapter. It runs the portable kernels, on the card that holds their arguments."""

from typing import Any

from xpgrad.core.adapters import Adapter, Device, devices_among
from xpgrad.core.errors import DeviceError
from xpgrad.core.op import Op


class CupyAdapter(Adapter):
    def __init__(self, cupy: Any, xp: Any) -> None:
        super().__init__("cupy", xp)
        self.cupy = cupy

    def device(self, handle: Any = None) -> Device:
        cuda = self.cupy.cuda
        try:
            count = cuda.runtime.getDeviceCount()
        except cuda.runtime.CUDARuntimeError as error:
            raise DeviceError(
                f"CuPy finds no GPU ({error}). Check the card and its driver with nvidia-smi."
            ) from None
        number = cuda.runtime.getDevice() if handle is None else int(handle)
        if not 0 <= number < count:
            raise DeviceError(f"There is no device cuda:{number}: this machine has {count}.")
        return Device(self, cuda.Device(number))

    def label(self, handle: Any) -> str:
        return f"cuda:{int(handle)}"

    def to_host(self, array: Any) -> Any:
        return array.get()

    def from_host(self, array: Any, handle: Any) -> Any:
        with self.cupy.cuda.Device(int(handle)):
            return self.cupy.asarray(array, blocking=True)

    def run_portable(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        device = params.get("device") or devices_among(args)[0]
        with self.cupy.cuda.Device(int(device.handle)):  # CuPy computes on the current card
            return super().run_portable(op, args, params)


def load() -> Adapter:
    try:
        import cupy
    except ImportError as error:
        raise DeviceError(
            f"CUDA needs CuPy, which cannot be imported ({error}). "
            "Install it with `pip install cupy-cuda13x`, or cupy-cuda12x for CUDA 12."
        ) from None
    import array_api_compat.cupy as xp

    from xpgrad.adapters.cupy.kernels import KERNELS

    adapter = CupyAdapter(cupy, xp)
    adapter.kernels |= KERNELS
    return adapter
