"""Seeds for shuffling and for workers, and one interface to the generators of several libraries."""

import hashlib
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from xpgrad.core.trees import Tree
from xpgrad.tensors.generator import Generator, default_generator


def derived(*keys: int | str) -> int:
    """Hash the keys to a seed of 62 bits, so that different keys give unrelated seeds."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 2


def checked(generator: Any) -> Generator | None:
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"generator takes an xg.Generator().manual_seed(n), not {generator!r}.")
    return generator


def draw_seed(generator: Generator | None) -> int:
    return derived(*(checked(generator) or default_generator)._advance(1))


def shuffler(generator: Generator | None) -> np.random.Generator:
    return np.random.default_rng(draw_seed(generator))


class GeneratorAccess(NamedTuple):
    """Seeds, saves and restores one random generator. The state is a tree that `xg.save` takes."""

    seed: Callable[[int], object]
    get_state: Callable[[], Tree]
    set_state: Callable[[Tree], object]


def generator_types() -> tuple[type, ...]:
    types = np.random.Generator, np.random.RandomState, random.Random, Generator
    return (*types, sys.modules["torch"].Generator) if "torch" in sys.modules else types


def access_to(generator: Any) -> GeneratorAccess | None:
    """Wrap an instance of `generator_types()`. `SystemRandom` has no state, and gives None."""
    if isinstance(generator, random.SystemRandom):
        return None
    if isinstance(generator, random.Random):
        return GeneratorAccess(generator.seed, generator.getstate, generator.setstate)
    if isinstance(generator, Generator):
        return GeneratorAccess(generator.manual_seed, generator.get_state, generator.set_state)
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        restore = partial(setattr, bits, "state")
        return GeneratorAccess(lambda n: restore(type(bits)(n).state), lambda: bits.state, restore)
    if isinstance(generator, np.random.RandomState):
        return GeneratorAccess(
            lambda seed: generator.set_state(dict(type(generator._bit_generator)(seed).state)),
            partial(generator.get_state, legacy=False),
            generator.set_state,
        )
    torch = sys.modules["torch"]
    return GeneratorAccess(
        generator.manual_seed,
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.asarray(bytearray(state), dtype=torch.uint8)),
    )


def global_generators() -> dict[str, GeneratorAccess]:
    ours = default_generator
    generators = {
        "xpgrad": GeneratorAccess(ours.manual_seed, ours.get_state, ours.set_state),
        "python": GeneratorAccess(random.seed, random.getstate, random.setstate),
        "numpy": GeneratorAccess(
            lambda seed: np.random.seed(divmod(seed, 2**32)),
            lambda: np.random.get_state(legacy=False),
            np.random.set_state,
        ),
    }
    if "torch" in sys.modules and (access := access_to(sys.modules["torch"].default_generator)):
        generators["torch"] = access  # torchvision's transforms draw from it
    return generators
