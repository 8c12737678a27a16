"""Exchanging arrays with other libraries through DLPack."""

from typing import Any

from xpgrad.core.adapters import adapter_named
from xpgrad.core.boxes import ArrayLike, innermost
from xpgrad.core.devices import DeviceLike, host
from xpgrad.ops.creation import to_device
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors import to_python
from xpgrad.tensors.functions import creation
from xpgrad.tensors.tensor import Tensor

__all__ = ["from_dlpack"]

CPU, CUDA, CUDA_MANAGED = 1, 2, 13  # DLPack's numbers for kinds of device


def from_dlpack(x: ArrayLike, /, *, device: DeviceLike = None, copy: bool | None = None) -> Tensor:
    """A tensor on another library's memory, which is borrowed as by `asarray`.

    Host memory becomes a NumPy array, and CUDA memory a CuPy array. A tensor keeps its gradient.
    """
    if not isinstance(x, Tensor):
        kind, _ = x.__dlpack_device__()
        if kind in (CUDA, CUDA_MANAGED):
            x = adapter_named("cupy").xp.from_dlpack(x)
        elif kind != CPU and device is not None:  # only its own library can copy it to the host
            x = host().adapter.xp.from_dlpack(x, device="cpu", copy=copy)
        else:
            x = host().adapter.xp.from_dlpack(x)
    return creation.asarray(x, device=device, copy=copy)


def device_code(tensor: Tensor) -> tuple[int, int]:
    if tensor.device == host():  # the value may be one of NumPy's scalars, which lack DLPack
        return CPU, 0
    return innermost(tensor._borrow()).__dlpack_device__()


def export(
    tensor: Tensor, stream: Any, max_version: tuple[int, int] | None,
    dl_device: tuple[int, int] | None, copy: bool | None,
) -> Any:  # fmt: skip
    """A capsule with a copy: the tape may hold this memory, and some consumers ignore "read-only".

    Only `copy=False` shares the memory. Unless a copy was asked for, the capsule is read-only if
    the consumer's version has that mark, so that a write that is meant for the tensor raises.
    """
    action = "Exporting through DLPack"
    constant = to_python.constant(tensor, action)
    array = to_python.as_library_array(constant, action)
    if dl_device is not None and tuple(dl_device) != tuple(device_code(tensor)):
        if dl_device[0] != CPU or copy is False:
            raise BufferError(
                f"A tensor on {tensor.device} cannot be exported to DLPack's device {dl_device}"
                f"{' without a copy' if copy is False else ''}. Move it with .to() first."
            )
        array = to_device(array, host())
    if copy is not False:
        array = duplicate(array)
        if copy is None and max_version is not None and max_version[0] >= 1:
            array = to_python.read_only(array)
    elif tensor.device == host() and (max_version is None or max_version[0] < 1):
        array = host().adapter.xp.asarray(constant.detach().array)
    # Libraries from before DLPack 1.0 know neither keyword.
    given = {"stream": stream, "max_version": max_version}
    return array.__dlpack__(**{name: value for name, value in given.items() if value is not None})
