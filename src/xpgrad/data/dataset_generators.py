"""The generators that a dataset keeps. Left alone, each worker's copy would draw alike."""

import contextlib
import hashlib
import random
from collections import defaultdict, deque
from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from xpgrad.data.seeding import Stream
from xpgrad.tensors.generator import Generator
from xpgrad.tensors.tensor import Tensor

KINDS = np.random.Generator, np.random.RandomState, random.Random, Generator
MAX_OBJECTS = 2000  # the search goes breadth first, so the records of a large dataset come last
MAX_ITEMS = 64  # of one container


def own_streams(*owners: Any) -> dict[str, Stream]:
    """Streams that are named by their state, so that the seed that the user gave still counts.

    Generators with equal states, such as those for an image and its mask, stay equal.
    """
    alike = defaultdict(list)
    for generator in _found_in(owners):
        alike[hashlib.blake2b(repr(_state(generator)).encode()).hexdigest()].append(generator)
    return {
        name: Stream(partial(_seed, group), partial(_states, group), None)
        for name, group in alike.items()
    }


def _found_in(owners: tuple[Any, ...]) -> Iterator[Any]:
    waiting, seen = deque(owners), set[int]()
    while waiting and len(seen) < MAX_OBJECTS:
        if id(item := waiting.popleft()) not in seen:
            seen.add(id(item))
            if not issubclass(type(item), KINDS):
                waiting.extend(_parts(item))
            elif not isinstance(item, random.SystemRandom):
                yield item


def _parts(item: Any) -> list[Any]:
    kind = type(item)
    if issubclass(kind, Tensor | np.ndarray | ModuleType | type):
        return []
    if kind in (list, tuple, dict):
        return list(islice(item.values() if kind is dict else item, MAX_ITEMS))
    if kind is MethodType:
        return [item.__self__, item.__func__]
    if kind is partial:
        return [item.func, item.args, item.keywords]
    if kind is FunctionType:
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        parts = [x for x in named if issubclass(type(x), KINDS)]
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty one
                parts.append(cell.cell_contents)
        return parts
    if not kind.__dictoffset__:
        return []
    shared = [x for base in kind.__mro__ for x in vars(base).values() if type(x) in KINDS]
    methods = [getattr(kind, name, None) for name in ("__getitem__", "__getitems__", "__call__")]
    return [*vars(item).values(), *shared, *(x for x in methods if type(x) is FunctionType)]


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _states(generators: list[Any]) -> list[Any]:
    return list(map(_state, generators))


def _seed(generators: list[Any], seed: int) -> None:
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif isinstance(generator, np.random.RandomState):
            generator.set_state(dict(type(generator._bit_generator)(seed).state))
        elif isinstance(generator, random.Random):
            generator.seed(seed)
        else:
            generator.manual_seed(seed)
