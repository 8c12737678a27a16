"""Memory planning: buffers whose lifetimes do not overlap share space in one arena."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

from xpgrad.core.symbols import computed, hint

Key = TypeVar("Key", bound=Hashable)


class Life(NamedTuple):
    """A buffer's size in bytes, and the first and the last moment at which it is used."""

    size: int
    first: int
    last: int


def place(lives: Mapping[Key, Life], alignment: int = 64) -> tuple[dict[Key, int], int]:
    """Each buffer's offset, and the arena's size. A buffer takes the smallest gap that fits."""
    if any(type(life.size) is not int for life in lives.values()):
        return _place_in_blocks(lives, alignment)
    sizes = {key: -(-life.size // alignment) * alignment for key, life in lives.items()}
    born, dead = defaultdict(list), defaultdict(list)
    for key in sorted(lives, key=lambda key: -sizes[key]):
        born[lives[key].first].append(key)
        dead[lives[key].last].append(key)
    offsets: dict[Key, int] = {}
    gaps = _FreeList()
    for moment in sorted({*born, *dead}):
        for key in born[moment]:
            offsets[key] = gaps.take(sizes[key])
        for key in dead[moment]:
            gaps.give_back(offsets[key], offsets[key] + sizes[key])
    return offsets, gaps.end


def _place_in_blocks(lives: Mapping[Key, Life], alignment: int) -> tuple[dict[Key, int], int]:
    """`place` for symbolic sizes, where a gap that fits now may not fit at other lengths.

    The arena is a row of blocks. Each holds one buffer at a time, and is as large as its largest.
    """
    blocks: list[list[Key]] = []
    for key, life in sorted(lives.items(), key=lambda item: item[1].first):
        free = [block for block in blocks if lives[block[-1]].last < life.first]
        if not free:
            blocks.append(free_block := [])
        else:
            free_block = min(free, key=lambda x: abs(hint(lives[x[0]].size) - hint(life.size)))
        free_block.append(key)

    def end_of(start: int, *sizes: int) -> int:
        return start - (-max(sizes) // alignment) * alignment

    offsets: dict[Key, int] = {}
    end = 0
    for block in blocks:
        offsets |= dict.fromkeys(block, end)
        end = computed(end_of, end, *{str(lives[x].size): lives[x].size for x in block}.values())
    return offsets, end


class _FreeList:
    """The free list of an arena that grows at its end."""

    def __init__(self) -> None:
        self.end = 0
        self.by_size: list[tuple[int, int]] = []
        self.stop_of: dict[int, int] = {}
        self.start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        place = bisect.bisect_left(self.by_size, (size, 0))
        fits = place < len(self.by_size)
        start = self.by_size[place][1] if fits else self.start_of.get(self.end, self.end)
        stop = self._remove(start)
        self.end = max(self.end, start + size)
        self.give_back(start + size, stop)
        return start

    def give_back(self, start: int, stop: int) -> None:
        if start < stop:
            stop = self._remove(stop)
            if start in self.start_of:
                self._remove(start := self.start_of[start])
            self.stop_of[start], self.start_of[stop] = stop, start
            bisect.insort(self.by_size, (stop - start, start))

    def _remove(self, start: int) -> int:
        """Forget the gap that starts here, if there is one, and return where it stops."""
        if start not in self.stop_of:
            return start
        stop = self.stop_of.pop(start)
        del self.start_of[stop]
        del self.by_size[bisect.bisect_left(self.by_size, (stop - start, start))]
        return stop
