"""`distributed.save`, which writes one checkpoint for all ranks."""

import os
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from xpgrad.distributed.process_group import world
from xpgrad.distributed.sharded_embedding import share_shapes
from xpgrad.formats import checkpoint
from xpgrad.formats.readers import PIECE_BYTES
from xpgrad.formats.tree_spec import Place, StreamedTable
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.tensor import Tensor


class ByRank(dict[int, Any]):
    """A part of a state that differs between ranks. `save` merges the entries of all."""


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    """`xg.save`, for all ranks to call: rank 0 writes its tree once, and the others wait for it.

    The shares of a `ShardedEmbedding` and of its optimizer's state go to rank 0 in small pieces,
    and become whole tables in the file. If the write fails, all ranks raise. Each rank reads the
    file back with `xg.load`.
    """
    if world().size == 1:
        checkpoint.save(tree, path)
        return
    channel, failure = world().channel, None
    leaves = dict(_leaves(tree, ()))
    parts = {
        place: x
        for place, x in leaves.items()
        if isinstance(x, ByRank) or getattr(x, "_shard", None) is not None
    }
    _refuse_copied_shares({place: x for place, x in leaves.items() if place not in parts})
    shares: dict[Place, Any] = {place: x for place, x in parts.items() if isinstance(x, Tensor)}
    tables = channel.gather("save()", {place: _table(x) for place, x in shares.items()})
    if any(theirs != tables[0] for theirs in tables):
        raise ValueError("All ranks must save the same sharded tables, at the same places.")
    everyones = channel.comm.gather({place: x for place, x in parts.items() if place not in shares})
    spans = channel.comm.gather({place: x._shard[:2] for place, x in shares.items()})
    if world().rank > 0:
        while isinstance(message := _from_first_rank(None), tuple):
            _send_rows(shares, *message)
        if message is not None:
            raise message
        return
    try:
        merged: dict[Place, Any] = {
            place: {rank: x for theirs in everyones for rank, x in theirs.get(place, {}).items()}
            for place in everyones[0]
        }
        for place, (shape, dtype) in tables[0].items():
            rows = partial(_fetched_rows, shares, place, [theirs[place] for theirs in spans])
            merged[place] = StreamedTable(shape, dtype, rows)
        checkpoint.save(_replaced(tree, (), merged), path)
    except Exception as error:
        failure = error
    _from_first_rank(failure)
    if failure is not None:
        raise failure


def _refuse_copied_shares(arrays: dict[Place, Any]) -> None:
    """A copy of a share is an ordinary array, of which only rank 0's rows would be saved.

    It shows by having a share's shape on every rank, and other numbers.
    """
    sums = {
        place: zlib.crc32(np.ascontiguousarray(asarray(x).numpy()).view(np.uint8).data)
        for place, x in arrays.items()
        if x.shape in share_shapes
    }
    everyones = world().channel.gather("save()", sums)
    for place in everyones[0]:
        if None not in (found := {theirs.get(place) for theirs in everyones}) and len(found) > 1:
            raise ValueError(
                f"The entry at {list(place)} looks like a copy of one rank's share of a table. "
                "Save the entries of state_dict() as they are, or a copy.deepcopy() of them."
            )


def _table(share: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    return (share._shard.length, *share.shape[1:]), share.dtype


def _from_first_rank(message: Any) -> Any:
    """Rank 0's next message: a tuple that asks for rows, or at the end its error or None."""
    world().channel.barrier("the next step of save()")
    return world().channel.comm.bcast(message)


def _fetched_rows(
    shares: dict[Place, Tensor], place: Place, spans: list[tuple[int, int]]
) -> Iterator[np.ndarray]:
    """On rank 0, all ranks' rows of a table, a piece at a time."""
    step = max(1, PIECE_BYTES // max(1, shares[place][:1, ...].nbytes))
    for rank, (start, stop) in enumerate(spans):
        for first in range(0, stop - start, step):
            rows = slice(first, first + step)
            if rank > 0:
                _from_first_rank((place, rank, rows))
            yield world().channel.comm.recv(source=rank) if rank else _on_host(shares[place], rows)


def _send_rows(shares: dict[Place, Tensor], place: Place, rank: int, rows: slice) -> None:
    if rank == world().rank:
        world().channel.comm.send(_on_host(shares[place], rows), 0)


def _on_host(share: Tensor, rows: slice) -> np.ndarray:
    return np.ascontiguousarray(share[rows, ...].numpy())


def _leaves(node: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    """The arrays and the `ByRank` entries of a tree, with their places."""
    if isinstance(node, ByRank | Tensor | np.ndarray):
        yield place, node
    elif isinstance(node, Mapping | list | tuple) and len(place) < 8:  # the limit stops at cycles
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(child, (*place, key))


def _replaced(node: Any, place: Place, merged: dict[Place, Any]) -> Any:
    if place in merged:
        return merged[place]
    if not any(wanted[: len(place)] == place for wanted in merged):
        return node
    if isinstance(node, Mapping):
        return {key: _replaced(x, (*place, key), merged) for key, x in node.items()}
    items = [_replaced(x, (*place, key), merged) for key, x in enumerate(node)]
    return items if isinstance(node, list) else tuple(items)
