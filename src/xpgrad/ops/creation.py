"""Ops that create arrays, and the op that moves an array to another device."""

from collections.abc import Callable
from typing import Any

from xpgrad.core.adapters import Device, device_of
from xpgrad.core.boxes import Array, Namespace, Shape, Value
from xpgrad.core.dtypes import DType, dtype_of, int64, native_dtype
from xpgrad.core.op import Op, Parents


class NonDifferentiable(Op):
    """An op that is only a kernel, with neither a derivative nor a batching rule."""

    differentiable = False

    def __init__(self, kernel: Callable[..., Array]) -> None:
        super().__init__(kernel.__name__)
        self.kernel = kernel

    def portable(self, xp: Namespace, /, *args: Array, **params: Any) -> Array:
        return self.kernel(xp, *args, **params)


@NonDifferentiable
def full(xp: Namespace, *, shape: Shape, fill: complex, dtype: DType, device: Device) -> Array:
    where = {"dtype": native_dtype(xp, dtype), "device": device.handle}
    # `zeros` is faster than `full`, as new pages are zero already. -0.0 has other bits.
    return xp.zeros(shape, **where) if repr(fill) in ("0", "0.0") else xp.full(shape, fill, **where)


@NonDifferentiable
def count_up(xp: Namespace, *, length: int, device: Device) -> Array:
    """0, 1, ..., length - 1."""
    return xp.arange(length, dtype=native_dtype(xp, int64), device=device.handle)


def full_like(
    x: Value, fill: complex, shape: Shape | None = None, dtype: DType | None = None
) -> Value:
    shape = x.shape if shape is None else shape
    return full(
        shape=shape, fill=fill, dtype=dtype_of(x) if dtype is None else dtype, device=device_of(x)
    )


class Transfer(Op):
    """Copy to another device, by way of the host."""

    def portable(self, xp: Namespace, /, x: Array, *, source: Device, target: Device) -> Array:
        return target.adapter.from_host(source.adapter.to_host(x), target.handle)

    def save(self, values: list[Value], parents: Parents) -> list[Value]:
        return []

    def vjp(
        self, g: Value, saved: object, parents: object, /, *, source: Device, target: Device
    ) -> list[Value]:
        return [self(g, source=target, target=source)]

    def jvp(self, tangents: list[Value], values: object, /, **params: Any) -> Value:
        return self(tangents[0], **params)

    def batch(self, values: list[Value], batched: object, /, **params: Any) -> Value:
        return self(values[0], **params)


transfer = Transfer("transfer")


def to_device(x: Value, device: Device) -> Value:
    source = device_of(x)
    return x if source == device else transfer(x, source=source, target=device)
