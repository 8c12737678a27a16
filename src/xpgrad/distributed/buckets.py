"""Many tensors in one flat buffer, and the ops that send such a bucket.

An array is copied once, into the bucket. What comes back are views of it.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from xpgrad.core.adapters import Device
from xpgrad.core.boxes import Shape
from xpgrad.core.dtypes import DType, ignore_fp_errors
from xpgrad.distributed.backends import Wait, link_for
from xpgrad.distributed.collective_queue import Dropped
from xpgrad.distributed.process_group import world
from xpgrad.ops.creation import NonDifferentiable
from xpgrad.tensors.tensor import Tensor

ALIGNMENT = 64  # elements, for the arrays that are large enough to gain from it
MIB = 1 << 20


@dataclass(frozen=True, repr=False)
class BucketLayout:
    """Where each array lies in a buffer. `what` is the same on all ranks."""

    what: str
    shapes: tuple[Shape, ...]
    starts: tuple[int, ...]
    length: int
    dtype: DType
    device: Device

    @classmethod
    def of(cls, what: str, tensors: list[Tensor]) -> "BucketLayout":
        """One after the other."""
        shapes, starts, end = tuple([x.shape for x in tensors]), [], 0
        for size in map(math.prod, shapes):
            starts.append(aligned(end, size))
            end = starts[-1] + size
        dtype = tensors[0].dtype
        what = f"{what} ({end} of {dtype})"
        return cls(what, shapes, tuple(starts), end, dtype, tensors[0].device)

    def spans(self) -> list[slice]:
        pairs = zip(self.starts, self.shapes, strict=True)
        return [slice(start, start + math.prod(shape)) for start, shape in pairs]

    def views(self, xp: Any, flat: Any) -> tuple[Any, ...]:
        pairs = zip(self.spans(), self.shapes, strict=True)
        return tuple([xp.reshape(flat[span], shape) for span, shape in pairs])

    def __repr__(self) -> str:
        return f"<{self.what}>"


def aligned(start: int, size: int) -> int:
    return start + -start % ALIGNMENT if size >= ALIGNMENT**2 else start


def in_buckets(
    named: Iterable[tuple[str, Tensor]], cap_mb: float | None
) -> list[list[tuple[str, Tensor]]]:
    """Groups of one dtype and device, in the order in which their last members come."""
    buckets: list[list[tuple[str, Tensor]]] = []
    filling: dict[Any, tuple[list[tuple[str, Tensor]], int]] = {}
    for name, x in named:
        kind = device, dtype = x.device, x.dtype
        bucket, size = filling.pop(kind, ([], 0))
        bucket.append((name, x))
        size += math.prod(x.shape) * dtype.itemsize
        if size >= MIB * ((4 if device == "cpu" else 25) if cap_mb is None else cap_mb):
            buckets.append(bucket)
        else:
            filling[kind] = bucket, size
    return buckets + [bucket for bucket, _ in filling.values()]


def _collective(kernel: Callable[..., Any]) -> NonDifferentiable:
    kernel.__name__ = f"distributed.{kernel.__name__}"
    op = NonDifferentiable(kernel)
    op.communicates = True
    return op


_under_way: dict[int, tuple[Any, Wait]] = {}  # by a bucket's number in its backward pass


@_collective
def start_mean(xp: Any, *gradients: Any, layout: BucketLayout, number: int, device: Device) -> Any:
    """Begin to average gradients, of which None is zero. `finish_mean` takes the result.

    Behind them goes a flag for each, so that ranks learn whether any of them had one.
    """
    link = link_for(device)
    flat = link.empty(layout.length + len(gradients), link.summable(layout.dtype))
    flags, end = flat[layout.length :], 0
    with ignore_fp_errors(), link.selected():
        flags[...] = 1
        for place, (span, gradient) in enumerate(zip(layout.spans(), gradients, strict=True)):
            if span.start > end:
                flat[end : span.start] = 0
            if gradient is None:
                flat[span] = flags[place] = 0
            else:  # dividing first costs no pass of its own, and cannot overflow
                link.put(flat[span], gradient, world().size)
            end = span.stop
    _under_way[number] = flat, link.all_reduce(layout.what, flat)
    return xp.zeros((), device=device.handle)


@_collective
def finish_mean(xp: Any, ticket: Any, *, layout: BucketLayout, number: int) -> tuple[Any, ...]:
    """The mean gradients, and then the flags."""
    flat, wait = _under_way[number]
    wait()
    del _under_way[number]
    flat = link_for(layout.device).result(flat, layout.dtype)
    return *layout.views(xp, flat), flat[layout.length :]


def abandon() -> None:
    """Wait for the buckets that a failed backward pass has left, and free them."""
    while _under_way:
        with contextlib.suppress(Dropped):
            _under_way.pop(min(_under_way))[1]()


@_collective
def from_first_rank(xp: Any, *arrays: Any, layout: BucketLayout) -> tuple[Any, ...]:
    link = link_for(layout.device)
    flat = link.empty(layout.length, layout.dtype)
    if world().rank == 0:
        for span, array in zip(layout.spans(), arrays, strict=True):
            link.put(flat[span], array)
    link.broadcast(layout.what, flat, 0)()
    return layout.views(xp, link.result(flat, layout.dtype))


@_collective
def join_shares(
    xp: Any, *pieces: Any, starts: tuple[int, ...], layout: BucketLayout, device: Device
) -> tuple[Any, ...]:
    """The whole arrays, of whose buffer each rank has an equal share, in these pieces."""
    link = link_for(device)
    flat = link.empty(layout.length, layout.dtype)
    for start, piece in zip(starts, pieces, strict=True):
        link.put(flat[start : start + math.prod(piece.shape)], piece)
    link.all_gather(layout.what, flat)()
    return layout.views(xp, link.result(flat, layout.dtype))
