"""The CuPy adapter: GPUs, transfers and the table of kernels. Work goes to the current stream.

Start with `launch.py`, then read a kernel in `cuda/` beside its wrapper, such as `softmax.py`.
"""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, SupportsInt, cast

import numpy as np

from xpgrad.adapters.cupy.packages import install_advice
from xpgrad.adapters.special import kernel_from
from xpgrad.core.adapters import Adapter, Device, ExtraKernel, KernelKey, Kernels, mixed_devices
from xpgrad.core.boxes import Array, Namespace, Value
from xpgrad.core.dtypes import float32, float64
from xpgrad.core.errors import DeviceError
from xpgrad.core.op import Op
from xpgrad.ops.pointwise import Comparison, Pointwise

SOLVERS = {"cholesky", "eig", "eigh", "inv", "pinv", "qr", "solve", "svd", "values_alone"}
NO_DRIVER = 35  # cudaErrorInsufficientDriver


class CupyAdapter(Adapter):
    def __init__(self, cupy: ModuleType, xp: Namespace, gpus: int) -> None:
        super().__init__("cupy", xp)
        self.cupy = cupy
        self.gpus = [Device(self, cupy.cuda.Device(number)) for number in range(gpus)]

    def device(self, handle: SupportsInt | None = None) -> Device:
        number = self.cupy.cuda.runtime.getDevice() if handle is None else int(handle)
        if not 0 <= number < len(self.gpus):
            raise DeviceError(
                f"There is no device cuda:{number}: this process sees {len(self.gpus)}, counted "
                "from 0. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
            )
        return self.gpus[number]

    def device_of(self, array: Array) -> Device:
        return self.gpus[array.data.device_id]

    def label(self, handle: SupportsInt) -> str:
        return f"cuda:{int(handle)}"

    def to_host(self, array: Array) -> Array:
        from xpgrad.adapters.cupy import error_slot

        with self.cupy.cuda.Device(array.data.device_id):
            error_slot.raise_pending()
            return array.get()

    def from_host(self, array: Array, handle: SupportsInt) -> Array:
        """CuPy copies the array to pinned memory, which the GPU reads later, so we need not wait.

        CuPy skips the copy if the array is pinned already. Then we wait for the upload if the array
        is writable, because its owner might change it.
        """
        array, cuda = np.asarray(array), self.cupy.cuda
        with cuda.Device(int(handle)):
            may_change = array.ndim and array.size and array.flags.writeable
            waits = may_change and cuda.pinned_memory.is_memory_pinned(array.ctypes.data)
            return self.cupy.array(array, blocking=bool(waits))

    def pinned(self, array: Array) -> Array:
        """A read-only copy of a host array in pinned memory, which the GPU can read directly."""
        memory = self.cupy.cuda.alloc_pinned_memory(max(array.nbytes, 1))
        copy = np.frombuffer(memory, array.dtype, array.size).reshape(array.shape)
        copy[...] = array
        copy.flags.writeable = False
        return copy

    def add_kernels(self, kernels: Kernels) -> None:
        """Register kernels. With several GPUs, wrap each to select its operands' GPU first."""
        for op, kernel in kernels.items():
            switches = isinstance(op, ExtraKernel) and op.role == "many"  # selects the GPU too
            is_direct = len(self.gpus) == 1 or switches
            self.kernels[op] = kernel if is_direct else self._switching(op, kernel)

    def _switching(self, op: KernelKey, kernel: Callable[..., Value]) -> Callable[..., Value]:
        name = op if isinstance(op, str) else op.name
        return lambda *args, **params: self._on_gpu(name, args, params, kernel, *args, **params)

    def _on_gpu(
        self, name: str, operands: Sequence[Value], settings: dict[str, Any],
        function: Callable[..., Value], /, *args: Value, **params: Any,
    ) -> Array:  # fmt: skip
        """Call a function with the operands' GPU as the current one, where CuPy computes."""
        arrays = tuple([x for x in operands if isinstance(x, self.cupy.ndarray)])
        gpus = {x.data.device_id for x in arrays}
        if len(gpus) > 1:
            raise mixed_devices(name, arrays)
        gpu = gpus.pop() if gpus else int(settings["device"].handle)
        if gpu == self.cupy.cuda.runtime.getDevice():
            return function(*args, **params)
        with self.cupy.cuda.Device(gpu):
            return function(*args, **params)

    def run_portable(self, op: Op, args: tuple[Value, ...], params: dict[str, Any]) -> Array:
        first: tuple[Namespace, ...]
        function, first = op.portable, (self.xp,)
        if type(op) in (Pointwise, Comparison) and _is_plain_ufunc(cast(Pointwise, op), args):
            function, first = getattr(self.xp, op.name), ()
        elif op.name in SOLVERS:
            function, first = _raising, (op.portable, self.xp)
        if len(self.gpus) == 1:
            return function(*first, *args, **params)
        return self._on_gpu(op.name, args, params, function, *first, *args, **params)


def _raising(function: Callable[..., Value], /, *args: Value, **params: Any) -> Array:
    """Raise if cuSOLVER fails. By default, CuPy skips that check and returns garbage."""
    with importlib.import_module("cupyx").errstate(linalg="raise"):
        return function(*args, **params)


def _is_plain_ufunc(op: Pointwise, args: tuple[Value, ...]) -> bool:
    """Whether CuPy's ufunc can take the operands uncast, which saves a launch for each number."""
    if op.kernel is not None or op.name.startswith("bitwise_"):
        return False
    found = {x.dtype if hasattr(x, "dtype") else type(x) for x in args} - {float}
    if int in found and all(abs(x) <= 1 << 24 for x in args if type(x) is int):
        found.remove(int)
    return found == {float32} or found == {float64}


def _count_gpus(cupy: ModuleType) -> int:
    runtime = cupy.cuda.runtime
    try:
        count, cause, status = runtime.getDeviceCount(), "it counts none", 0
    except runtime.CUDARuntimeError as error:
        count, cause, status = 0, str(error), error.status
    if count:
        return count
    if status == NO_DRIVER:
        raise DeviceError(
            f"The NVIDIA driver is missing, or too old for this CuPy ({cause}). Install or update "
            "it: CUDA 13 needs driver 580, and the kernels need 530 on CUDA 12. "
            "Docker needs --gpus all."
        )
    raise DeviceError(
        f"CuPy finds no GPU ({cause}). Check that nvidia-smi lists one, and that "
        'CUDA_VISIBLE_DEVICES does not hide it, or use the device "cpu".'
    )


def _check_architecture(cupy: ModuleType, count: int) -> None:
    """Raise if no GPU is new enough. The kernels need sm_70, and NVRTC 13 needs sm_75."""
    newest = max(int(cupy.cuda.Device(number).compute_capability) for number in range(count))
    if newest < 70:
        raise DeviceError(f"The GPU is sm_{newest}, but xpgrad needs sm_70 (Volta) or newer.")
    if newest < 75 and cupy.cuda.runtime.runtimeGetVersion() >= 13000:
        raise DeviceError(
            f"The GPU is sm_{newest} (Volta), for which CUDA 13 cannot compile. "
            'Run pip install "xpgrad[cuda12]" in a new environment.'
        )


def load() -> Adapter:
    try:
        import cupy
    except ImportError as error:
        cause = " ".join(str(error).replace("=", " ").split())  # CuPy's message has many lines
        raise DeviceError(
            f"CUDA needs CuPy, which cannot be imported ({cause}). Run {install_advice()}."
        ) from None
    gpus = _count_gpus(cupy)
    _check_architecture(cupy, gpus)
    import array_api_compat.cupy as xp

    from xpgrad.adapters.cupy import kernels, namespace

    adapter = CupyAdapter(cupy, namespace.repaired(xp), gpus)
    adapter.add_kernels(kernels.KERNELS)
    adapter.kernels["special"] = kernel_from("cupyx.scipy.special")
    return adapter
