"""`distributed.save`, which writes one checkpoint for all ranks."""

import os
from collections.abc import Mapping
from typing import Any

from xpgrad.distributed.process_group import world
from xpgrad.formats import checkpoint


class ByRank(dict[int, Any]):
    """A part of a state that differs between ranks. `save` merges the entries of all."""


def save(tree: Any, path: str | os.PathLike[str]) -> None:
    """`xg.save`, for all ranks to call: rank 0 writes its tree once, and the others wait for it.

    If the write fails, all ranks raise. Each rank reads the file back with `xg.load`.
    """
    if world().size == 1:
        checkpoint.save(tree, path)
        return
    channel, failure = world().channel, None
    channel.barrier("save()")
    everyones = channel.comm.gather(_by_rank(tree, ()))
    try:
        if world().rank == 0:
            checkpoint.save(_merged(tree, (), everyones), path)
    except Exception as error:
        failure = error
    channel.barrier("the end of save()")
    reported = channel.comm.bcast(failure)
    if reported is not None:
        raise failure or reported


def _children(node: Any, place: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    if len(place) >= 8:  # the depth limit stops at cycles, and still reaches a loader's state
        return []
    items: Any = node.items() if isinstance(node, Mapping) else ()
    items = enumerate(node) if isinstance(node, list | tuple) else items
    return [(key, x) for key, x in items if isinstance(x, Mapping | list | tuple)]


def _by_rank(node: Any, place: tuple[Any, ...]) -> dict[tuple[Any, ...], Any]:
    if isinstance(node, ByRank):
        return {place: node}
    found = (_by_rank(child, (*place, key)) for key, child in _children(node, place))
    return {key: part for parts in found for key, part in parts.items()}


def _merged(node: Any, place: tuple[Any, ...], everyones: list[dict[Any, Any]]) -> Any:
    if place in everyones[0]:
        return {rank: x for theirs in everyones for rank, x in theirs.get(place, {}).items()}
    if not any(wanted[: len(place)] == place for wanted in everyones[0]):
        return node
    if isinstance(node, Mapping):
        return {key: _merged(x, (*place, key), everyones) for key, x in node.items()}
    items = [_merged(x, (*place, key), everyones) for key, x in enumerate(node)]
    return items if isinstance(node, list) else tuple(items)
