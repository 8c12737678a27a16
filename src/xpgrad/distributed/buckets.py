"""Many tensors in one flat buffer, and the ops that send such a bucket.

An array is copied once, into the bucket. What comes back are views of it.
"""

import contextlib
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from xpgrad.core.adapters import Device
from xpgrad.core.boxes import Array, Namespace, Shape
from xpgrad.core.dtypes import DType, ignore_fp_errors
from xpgrad.distributed.backends import Wait, link_for
from xpgrad.distributed.collective_queue import CancelledCall
from xpgrad.distributed.process_group import world
from xpgrad.ops.creation import NonDifferentiable
from xpgrad.tensors.tensor import Tensor

ALIGNMENT = 64  # elements, for the arrays that are large enough to gain from it
MIB = 1 << 20


@dataclass(frozen=True, repr=False)
class BucketLayout:
    """Where each array lies in a buffer. `what` describes the bucket, for all ranks to compare."""

    what: str
    shapes: tuple[Shape, ...]
    starts: tuple[int, ...]
    length: int
    dtype: DType
    device: Device

    @classmethod
    def of(cls, what: str, tensors: list[Tensor]) -> "BucketLayout":
        """Lay the tensors out one after the other."""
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

    def views(self, xp: Namespace, flat: Array) -> tuple[Array, ...]:
        pairs = zip(self.spans(), self.shapes, strict=True)
        return tuple([xp.reshape(flat[span], shape) for span, shape in pairs])

    def __repr__(self) -> str:
        return f"<{self.what}>"


def aligned(start: int, size: int) -> int:
    return start + -start % ALIGNMENT if size >= ALIGNMENT**2 else start


def in_buckets(
    named: Iterable[tuple[str, Tensor]], cap_mb: float | None
) -> list[list[tuple[str, Tensor]]]:
    """Group tensors by dtype and device, closing each bucket once it reaches `cap_mb`."""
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


_in_flight: dict[int, tuple[Any, Wait]] = {}  # by a bucket's number in its backward pass


@_collective
def start_mean(
    xp: Namespace, *gradients: Array, layout: BucketLayout, number: int, device: Device
) -> Array:
    """Start averaging gradients over the ranks, with None as zero. `finish_mean` gets the result.

    The buffer ends in a flag for each gradient, which tells whether any rank computed it.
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
            else:  # dividing while copying saves a pass, and keeps the sum from overflowing
                link.put(flat[span], gradient, world().size)
            end = span.stop
    _in_flight[number] = flat, link.all_reduce(layout.what, flat)
    return xp.zeros((), device=device.handle)


@_collective
def finish_mean(
    xp: Namespace, ticket: Array, *, layout: BucketLayout, number: int
) -> tuple[Array, ...]:
    """Wait for `start_mean`, and return the mean gradients and then the flags."""
    flat, wait = _in_flight[number]
    wait()
    del _in_flight[number]
    flat = link_for(layout.device).result(flat, layout.dtype)
    return *layout.views(xp, flat), flat[layout.length :]


def abandon() -> None:
    """Wait for the buckets that a failed backward pass has left, and free them."""
    while _in_flight:
        with contextlib.suppress(CancelledCall):
            _in_flight.pop(min(_in_flight))[1]()


@_collective
def from_first_rank(xp: Namespace, *arrays: Array, layout: BucketLayout) -> tuple[Array, ...]:
    link = link_for(layout.device)
    flat = link.empty(layout.length, layout.dtype)
    if world().rank == 0:
        for span, array in zip(layout.spans(), arrays, strict=True):
            link.put(flat[span], array)
    link.broadcast(layout.what, flat, 0)()
    return layout.views(xp, link.result(flat, layout.dtype))


@_collective
def join_shares(
    xp: Namespace, *pieces: Array, starts: tuple[int, ...], layout: BucketLayout, device: Device
) -> tuple[Array, ...]:
    """Write this rank's pieces to the buffer, gather all other ranks', and return whole arrays."""
    link = link_for(device)
    flat = link.empty(layout.length, layout.dtype)
    for start, piece in zip(starts, pieces, strict=True):
        link.put(flat[start : start + math.prod(piece.shape)], piece)
    link.all_gather(layout.what, flat)()
    return layout.views(xp, link.result(flat, layout.dtype))
