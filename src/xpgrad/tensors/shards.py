"""`Shard`: which rows of a table one rank holds, as in `distributed.ShardedEmbedding`.

The rank's parameter has one as `_shard`, and so do its gradient and its entries in state dicts.
That tells clipping, `GradScaler`, saving and loading that other ranks have the other rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from xpgrad.core.devices import host
from xpgrad.core.errors import ShapeError
from xpgrad.ops.scatter import duplicate
from xpgrad.tensors.from_python import from_pytorch_state, is_array
from xpgrad.tensors.registry import functions
from xpgrad.tensors.tensor import Tensor, wrap_mutable


class Shard(NamedTuple):
    start: int
    stop: int
    length: int  # of the whole table
    ranks: int
    all_gather: Callable[[Tensor], Tensor]

    def __str__(self) -> str:
        return f"rows {self.start}:{self.stop} of a table of {self.length}"


def own_rows(saved: Any, shard: Shard | None, name: str) -> Any:
    """The part of a saved value that goes into a tensor with this shard, or with none."""
    given = saved._shard if isinstance(saved, Tensor) else None
    if given is not None and given.ranks > 1:
        if given != shard:
            raise ShapeError(
                f"{name} holds only one rank's share, {given}. To move it to another rank or "
                "model, write it with distributed.save() and read it with xg.load()."
            )
        return saved
    if shard is None:
        return saved
    saved = from_pytorch_state(saved)
    whole = saved if is_array(saved) else functions.asarray(saved, device=host())
    if tuple(whole.shape[:1]) != (shard.length,):
        raise ShapeError(f"{name} needs {shard.length} rows, but has shape {tuple(whole.shape)}.")
    part = functions.asarray(whole[shard.start : shard.stop, ...]).detach()
    return wrap_mutable(duplicate(part._borrow()))  # a view would keep the whole table alive
