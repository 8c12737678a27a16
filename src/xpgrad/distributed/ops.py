"""The collectives as ops, so that transforms and `xg.compile` see them.

Each is linear, and its transpose is again a collective. So `backward()` on all ranks gives the
gradient of the sum of their losses.
"""

import math
from collections.abc import Sequence
from typing import Any

from xpgrad.core.adapters import device_of
from xpgrad.core.boxes import Shape, Value
from xpgrad.core.dtypes import dtype_of
from xpgrad.distributed.backends import link_for
from xpgrad.distributed.process_group import world
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import moveaxis
from xpgrad.ops.linear import LinearOp


class Collective(LinearOp):
    communicates = True

    def batch(self, values: list[Value], batched: Any, /, **params: Any) -> Value:
        return self(values[0], **params)


def _described(name: str, x: Any, shape: Shape) -> str:
    return f"{name} of {dtype_of(x)} {tuple(shape)}"


class Total(Collective):
    """The sum over the ranks, on each of them."""

    def portable(self, xp: Any, /, x: Any) -> Any:
        link, dtype = link_for(device_of(x)), dtype_of(x)
        flat = link.empty(math.prod(x.shape), link.summable(dtype))
        link.put(flat, x)
        link.all_reduce(_described("all_reduce", x, x.shape), flat)()
        return xp.reshape(link.result(flat, dtype), x.shape)

    def vjp(self, g: Value, saved: Any, parents: Any, /) -> list[Value]:
        return [self(g)]


class Spread(Collective):
    """One rank's value, on each of them."""

    def portable(self, xp: Any, /, x: Any, *, root: int) -> Any:
        link, dtype = link_for(device_of(x)), dtype_of(x)
        flat = link.empty(math.prod(x.shape), dtype)
        if world().rank == root:
            link.put(flat, x)
        link.broadcast(_described(f"broadcast from rank {root}", x, x.shape), flat, root)()
        return xp.reshape(link.result(flat, dtype), x.shape)

    def vjp(self, g: Value, saved: Any, parents: Any, /, *, root: int) -> list[Value]:
        summed = total(g)
        return [summed if world().rank == root else full_like(summed, 0)]


class Stacked(Collective):
    """All ranks' values, along a new first axis. Ranks must also agree on the `purpose`."""

    def portable(self, xp: Any, /, x: Any, *, purpose: str) -> Any:
        link, dtype, size = link_for(device_of(x)), dtype_of(x), math.prod(x.shape)
        flat, start = link.empty(world().size * size, dtype), world().rank * size
        link.put(flat[start : start + size], x)
        link.all_gather(_described(purpose, x, x.shape), flat)()
        return xp.reshape(link.result(flat, dtype), (world().size, *x.shape))

    def vjp(self, g: Value, saved: Any, parents: Any, /, *, purpose: str) -> list[Value]:
        return [own_total(g)]

    def batch(self, values: list[Value], batched: Any, /, **params: Any) -> Value:
        return moveaxis(self(values[0], **params), 1, 0)


class OwnTotal(Collective):
    """The sum over the ranks of `x[rank]`."""

    def portable(self, xp: Any, /, x: Any) -> Any:
        link, dtype, size = link_for(device_of(x)), dtype_of(x), math.prod(x.shape[1:])
        flat, out = (link.empty(n, link.summable(dtype)) for n in (world().size * size, size))
        link.put(flat, x)
        link.reduce_scatter(_described("reduce_scatter into parts", x, x.shape[1:]), flat, out)()
        return xp.reshape(link.result(out, dtype), x.shape[1:])

    def vjp(self, g: Value, saved: Any, parents: Sequence[Any], /) -> list[Value]:
        return [stacked(g, purpose="the gradient of reduce_scatter")]

    def batch(self, values: list[Value], batched: Any, /, **params: Any) -> Value:
        return self(moveaxis(values[0], 0, 1))


class Meeting(Collective):
    """Wait for all ranks to come to `what`. The result is a constant of no use."""

    differentiable = False

    def portable(self, xp: Any, /, *, what: str, device: Any) -> Any:
        world().channel.meet(what)
        return xp.zeros(())


total, spread = Total("distributed.all_reduce"), Spread("distributed.broadcast")
stacked, own_total = Stacked("distributed.all_gather"), OwnTotal("distributed.reduce_scatter")
meeting = Meeting("distributed.barrier")
