"""Seeds for shuffling and for workers, and the global generators that datasets draw from."""

import hashlib
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from xpgrad.tensors.generator import Generator, default_generator


def derived(*keys: int | str) -> int:
    """A seed of 62 bits that is unrelated to the one for any other keys."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest()) >> 2


def checked(generator: Any) -> Generator | None:
    if generator is not None and not isinstance(generator, Generator):
        raise TypeError(f"generator takes an xg.Generator().manual_seed(n), not {generator!r}.")
    return generator


def draw_seed(generator: Generator | None) -> int:
    return derived(*(checked(generator) or default_generator)._advance(1))


def shuffler(generator: Generator | None) -> np.random.Generator:
    return np.random.default_rng(draw_seed(generator))


class Stream(NamedTuple):
    """A library's global generator. Its state is a tree that `xg.save` takes."""

    seed: Callable[[int], Any]
    get_state: Callable[[], Any]
    set_state: Any  # a function, for those that a loader saves


def global_streams() -> dict[str, Stream]:
    ours = default_generator
    streams = {
        "xpgrad": Stream(ours.manual_seed, ours.get_state, ours.set_state),
        "python": Stream(random.seed, random.getstate, random.setstate),
        "numpy": Stream(
            lambda seed: np.random.seed(divmod(seed, 2**32)),
            lambda: np.random.get_state(legacy=False),
            np.random.set_state,
        ),
    }
    if (torch := sys.modules.get("torch")) is not None:  # which torchvision's transforms draw from
        streams["torch"] = Stream(
            torch.default_generator.manual_seed,
            lambda: torch.get_rng_state().numpy().tobytes(),
            lambda state: torch.set_rng_state(torch.asarray(bytearray(state), dtype=torch.uint8)),
        )
    return streams
