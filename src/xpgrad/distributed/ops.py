"""The collectives as ops, so that transforms and `xg.compile` see them.

Each is linear, and its transpose is again a collective. So `backward()` on all ranks gives the
gradient of the sum of their losses.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Array, Namespace, Shape, Value
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import dtype_of
from xpgrad.distributed.backends import link_for
from xpgrad.distributed.process_group import world
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import moveaxis
from xpgrad.ops.linear import LinearOp

Lengths = tuple[int, ...]  # one for each rank


class Collective(LinearOp):
    communicates = True

    def batch(self, values: list[Value], batched: Any, /, **params: Any) -> Value:
        return self(values[0], **params)


def _described(name: str, x: Array, shape: Shape) -> str:
    return f"{name} of {dtype_of(x)} {tuple(shape)}"


class AllReduceOp(Collective):
    """Every rank gets the sum of all ranks' values."""

    def portable(self, xp: Namespace, /, x: Array) -> Array:
        link, dtype = link_for(device_of(x)), dtype_of(x)
        flat = link.empty(math.prod(x.shape), link.summable(dtype))
        link.put(flat, x)
        link.all_reduce(_described("all_reduce", x, x.shape), flat)()
        return xp.reshape(link.result(flat, dtype), x.shape)

    def vjp(self, g: Value, saved: Any, parents: Any, /) -> list[Value]:
        return [self(g)]


class RankBroadcastOp(Collective):
    """Every rank gets the value of rank `root`."""

    def portable(self, xp: Namespace, /, x: Array, *, root: int) -> Array:
        link, dtype = link_for(device_of(x)), dtype_of(x)
        flat = link.empty(math.prod(x.shape), dtype)
        if world().rank == root:
            link.put(flat, x)
        link.broadcast(_described(f"broadcast from rank {root}", x, x.shape), flat, root)()
        return xp.reshape(link.result(flat, dtype), x.shape)

    def vjp(self, g: Value, saved: Any, parents: Any, /, *, root: int) -> list[Value]:
        summed = all_reduce(g)
        return [summed if world().rank == root else full_like(summed, 0)]


class AllGatherOp(Collective):
    """All ranks' values, along a new first axis. Ranks must also agree on the `purpose`."""

    def portable(self, xp: Namespace, /, x: Array, *, purpose: str) -> Array:
        link, dtype, size = link_for(device_of(x)), dtype_of(x), math.prod(x.shape)
        flat, start = link.empty(world().size * size, dtype), world().rank * size
        link.put(flat[start : start + size], x)
        link.all_gather(_described(purpose, x, x.shape), flat)()
        return xp.reshape(link.result(flat, dtype), (world().size, *x.shape))

    def vjp(self, g: Value, saved: Any, parents: Any, /, *, purpose: str) -> list[Value]:
        return [reduce_scatter(g)]

    def batch(self, values: list[Value], batched: Any, /, **params: Any) -> Value:
        return moveaxis(self(values[0], **params), 1, 0)


class ReduceScatterOp(Collective):
    """Rank r gets the sum of all ranks' `x[r]`."""

    def portable(self, xp: Namespace, /, x: Array) -> Array:
        link, dtype, size = link_for(device_of(x)), dtype_of(x), math.prod(x.shape[1:])
        flat, out = (link.empty(n, link.summable(dtype)) for n in (world().size * size, size))
        link.put(flat, x)
        link.reduce_scatter(_described("reduce_scatter into parts", x, x.shape[1:]), flat, out)()
        return xp.reshape(link.result(out, dtype), x.shape[1:])

    def vjp(self, g: Value, saved: Any, parents: Sequence[Any], /) -> list[Value]:
        return [all_gather(g, purpose="the gradient of reduce_scatter")]

    def batch(self, values: list[Value], batched: Any, /, **params: Any) -> Value:
        return self(moveaxis(values[0], 0, 1))


class AllToAllOp(Collective):
    """Each rank r gets the next `sent[r]` rows of `x`, and gives `received[r]` of the result."""

    def portable(
        self, xp: Namespace, /, x: Array, *, sent: Lengths, received: Lengths, purpose: str
    ) -> Array:
        link, dtype, width = link_for(device_of(x)), dtype_of(x), math.prod(x.shape[1:])
        flat, out = (link.empty(sum(lengths) * width, dtype) for lengths in (sent, received))
        link.put(flat, x)

        def cut(buffer: Array, lengths: Lengths) -> list[Array]:
            bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
            return [buffer[start * width : stop * width] for start, stop in bounds]

        what = _described(f"{purpose}, with rows", x, x.shape[1:])
        link.all_to_all(what, cut(flat, sent), cut(out, received))()
        return xp.reshape(link.result(out, dtype), (sum(received), *x.shape[1:]))

    def vjp(
        self,
        g: Value,
        saved: Any,
        parents: Any,
        /,
        *,
        sent: Lengths,
        received: Lengths,
        purpose: str,
    ) -> list[Value]:
        return [self(g, sent=received, received=sent, purpose=f"the gradient of {purpose}")]

    def batch(self, values: list[Value], batched: Any, /, **params: Any) -> Value:
        return moveaxis(self(moveaxis(values[0], 0, 1), **params), 1, 0)


class BarrierOp(Collective):
    """Wait for all ranks to come to `what`. The result is a dummy, as an op needs one."""

    differentiable = False

    def portable(self, xp: Namespace, /, *, what: str, device: DeviceLike) -> Array:
        world().channel.barrier(what)
        return xp.zeros(())


all_reduce, broadcast = (
    AllReduceOp("distributed.all_reduce"),
    RankBroadcastOp("distributed.broadcast"),
)
all_gather, reduce_scatter = (
    AllGatherOp("distributed.all_gather"),
    ReduceScatterOp("distributed.reduce_scatter"),
)
all_to_all, barrier = AllToAllOp("distributed.all_to_all"), BarrierOp("distributed.barrier")
