"""`Generator`: the state of a random stream, which is a seed and an offset into its bits."""

import operator
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from xpgrad.core.capture_api import fall_back, repeated_on_replay
from xpgrad.core.devices import DeviceLike, as_device

_lock = threading.Lock()  # global, because a lock attribute would stop copying and pickling


class Generator:
    """A random stream of its own, for the `generator` of a loader, a sampler or a split.

    It has a random seed until it is given one. The stream is the same on every `device`.

    >>> Generator().manual_seed(7).get_state()
    {'seed': 7, 'offset': 0}
    """

    __module__ = "xpgrad"

    def __init__(self, device: DeviceLike = "cpu") -> None:
        if device != "cpu":
            as_device(device)  # raises if there is no such device
        self._seed, self._offset = int.from_bytes(os.urandom(8)), 0

    def manual_seed(self, seed: int) -> Self:
        return self.set_state({"seed": operator.index(seed) % 2**64, "offset": 0})

    def seed(self) -> int:
        """Restart from a seed that the operating system draws, and return it."""
        return self.manual_seed(int.from_bytes(os.urandom(8))).initial_seed()

    def initial_seed(self) -> int:
        return self.get_state()["seed"]

    def get_state(self) -> dict[str, int]:
        fall_back("it reads the state of a random stream")
        with _lock:
            return {"seed": self._seed, "offset": self._offset}

    @repeated_on_replay
    def set_state(self, new_state: Mapping[str, int]) -> Self:
        if not isinstance(new_state, Mapping) or set(new_state) != {"seed", "offset"}:
            raise TypeError(
                'A random state is the dict of "seed" and "offset" that xg.get_rng_state() '
                f"returns, not {new_state!r:.80}."
            )
        seed, offset = operator.index(new_state["seed"]), operator.index(new_state["offset"])
        if not (0 <= seed < 2**64 and 0 <= offset < 2**64):
            raise ValueError(f"A seed and an offset lie in [0, 2**64), unlike {dict(new_state)}.")
        with _lock:
            self._seed, self._offset = seed, offset
        return self

    def _advance(self, blocks: int) -> tuple[int, int]:
        """Reserve some blocks of random bits. Returns the seed and the first block's offset."""
        fall_back("it shuffles data")  # other draws go through the capture
        with _lock:
            start, self._offset = self._offset, self._offset + blocks
            return self._seed, start


default_generator = Generator()
current_generator = ContextVar("current_generator", default=default_generator)


@contextmanager
def drawing_from(generator: Generator | None) -> Iterator[None]:
    """A block whose random numbers come from this generator, unless it is None."""
    if not isinstance(generator, Generator | None):
        raise TypeError(f"generator must be an xg.Generator, not {generator!r}.")
    token = current_generator.set(generator or current_generator.get())
    try:
        yield
    finally:
        current_generator.reset(token)


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()  # another thread may have held the old lock during the fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
