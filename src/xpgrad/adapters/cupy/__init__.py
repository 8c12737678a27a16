"""The CuPy adapter: cards, transfers and the tables of kernels. It uses the current stream."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from xpgrad.adapters.cupy.packages import install_advice
from xpgrad.adapters.special import kernel_from
from xpgrad.core.adapters import Adapter, Device, ExtraKernel, KernelKey, Kernels, mixed_devices
from xpgrad.core.dtypes import float32, float64
from xpgrad.core.errors import DeviceError
from xpgrad.core.op import Op
from xpgrad.ops.pointwise import Comparison, Pointwise

SOLVERS = {"cholesky", "eig", "eigh", "inv", "pinv", "qr", "solve", "svd", "values_alone"}
NO_DRIVER = 35  # cudaErrorInsufficientDriver


class CupyAdapter(Adapter):
    def __init__(self, cupy: Any, xp: Any, cards: int) -> None:
        super().__init__("cupy", xp)
        self.cupy = cupy
        self.cards = [Device(self, cupy.cuda.Device(number)) for number in range(cards)]

    def device(self, handle: Any = None) -> Device:
        number = self.cupy.cuda.runtime.getDevice() if handle is None else int(handle)
        if not 0 <= number < len(self.cards):
            raise DeviceError(
                f"There is no device cuda:{number}: this process sees {len(self.cards)}, counted "
                "from 0. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
            )
        return self.cards[number]

    def device_of(self, array: Any) -> Device:
        return self.cards[array.data.device_id]

    def label(self, handle: Any) -> str:
        return f"cuda:{int(handle)}"

    def to_host(self, array: Any) -> Any:
        from xpgrad.adapters.cupy import error_slot

        with self.cupy.cuda.Device(array.data.device_id):
            error_slot.raise_pending()
            return array.get()

    def from_host(self, array: Any, handle: Any) -> Any:
        """CuPy copies the array to pinned memory, from which the card reads it in its own time.

        It skips that copy for an array that is pinned already. If that one can still be written
        to, the upload has to finish before its owner goes on.
        """
        array, cuda = np.asarray(array), self.cupy.cuda
        with cuda.Device(int(handle)):
            may_change = array.ndim and array.size and array.flags.writeable
            waits = may_change and cuda.pinned_memory.is_memory_pinned(array.ctypes.data)
            return self.cupy.array(array, blocking=bool(waits))

    def pinned(self, array: Any) -> Any:
        """A read-only copy of a host array in page-locked memory, which uploads without another."""
        memory = self.cupy.cuda.alloc_pinned_memory(max(array.nbytes, 1))
        copy = np.frombuffer(memory, array.dtype, array.size).reshape(array.shape)
        copy[...] = array
        copy.flags.writeable = False
        return copy

    def add_kernels(self, kernels: Kernels) -> None:
        """Enter kernels that expect their operands on the current card."""
        for op, kernel in kernels.items():
            switches = isinstance(op, ExtraKernel) and op.role == "many"  # by its first call
            is_direct = len(self.cards) == 1 or switches
            self.kernels[op] = kernel if is_direct else self._switching(op, kernel)

    def _switching(self, op: KernelKey, kernel: Callable[..., Any]) -> Callable[..., Any]:
        name = op if isinstance(op, str) else op.name
        return lambda *args, **params: self._on_card(name, args, params, kernel, *args, **params)

    def _on_card(
        self,
        name: str,
        operands: Sequence[Any],
        settings: dict[str, Any],
        function: Callable[..., Any],
        /,
        *args: Any,
        **params: Any,
    ) -> Any:
        """Call a function on the card of these operands, as CuPy computes on the current one."""
        arrays = tuple([x for x in operands if isinstance(x, self.cupy.ndarray)])
        cards = {x.data.device_id for x in arrays}
        if len(cards) > 1:
            raise mixed_devices(name, arrays)
        card = cards.pop() if cards else int(settings["device"].handle)
        if card == self.cupy.cuda.runtime.getDevice():
            return function(*args, **params)
        with self.cupy.cuda.Device(card):
            return function(*args, **params)

    def run_portable(self, op: Op, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        first: tuple[Any, ...]
        function, first = op.portable, (self.xp,)
        if type(op) in (Pointwise, Comparison) and _is_plain_ufunc(op, args):
            function, first = getattr(self.xp, op.name), ()
        elif op.name in SOLVERS:
            function, first = _raising, (op.portable, self.xp)
        if len(self.cards) == 1:
            return function(*first, *args, **params)
        return self._on_card(op.name, args, params, function, *first, *args, **params)


def _raising(function: Callable[..., Any], /, *args: Any, **params: Any) -> Any:
    """By default CuPy does not wait for cuSOLVER's status, and returns garbage after a failure."""
    with importlib.import_module("cupyx").errstate(linalg="raise"):
        return function(*args, **params)


def _is_plain_ufunc(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether CuPy's function needs no casts first. The portable one uploads each number."""
    if op.kernel is not None or op.name.startswith("bitwise_"):
        return False
    found = {x.dtype if hasattr(x, "dtype") else type(x) for x in args} - {float}
    if int in found and all(abs(x) <= 1 << 24 for x in args if type(x) is int):
        found.remove(int)
    return found == {float32} or found == {float64}


def _count_cards(cupy: Any) -> int:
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
        cause = " ".join(str(error).replace("=", " ").split())  # CuPy's own spans many lines
        raise DeviceError(
            f"CUDA needs CuPy, which cannot be imported ({cause}). Run {install_advice()}."
        ) from None
    cards = _count_cards(cupy)
    _check_architecture(cupy, cards)
    import array_api_compat.cupy as xp

    from xpgrad.adapters.cupy import attention, conv, kernels, namespace, products

    adapter = CupyAdapter(cupy, namespace.repaired(xp), cards)
    for module in (kernels, products, conv, attention):
        adapter.add_kernels(module.KERNELS)
    adapter.kernels["special"] = kernel_from("cupyx.scipy.special")
    return adapter
