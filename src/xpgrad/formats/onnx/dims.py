"""Lengths that are polynomials in the batch size, and how to find them inside op parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xpgrad.ops.view_steps import ViewStep


@dataclasses.dataclass(frozen=True)
class Length:
    """constant + linear * batch + square * batch ** 2. The square is for pairwise matrices."""

    constant: int
    linear: int
    square: int = 0

    def at(self, batch: int) -> int:
        return self.constant + self.linear * batch + self.square * batch**2

    def __repr__(self) -> str:
        terms = (self.square, "*batch*batch"), (self.linear, "*batch"), (self.constant, "")
        spelled = (f"{factor}{power}".removeprefix("1*") for factor, power in terms if factor)
        return " + ".join(spelled).replace("+ -", "- ")


BATCH = Length(0, 1)
Dims = Sequence[Any]  # a shape whose entries are ints or `Length`s


class Mismatch(Exception):
    """Captures at several batch sizes differ in a way that no `Length` explains."""


def fit(batches: Sequence[int], *seen: Any) -> Any:
    """Given a value for each batch size: that value if it never changed, and else its `Length`."""
    if all(repr(x) == repr(seen[0]) for x in seen):  # unlike ==, this is true of NaN
        return seen[0]
    if all(type(x) is int for x in seen):
        length = Length(*(round(x) for x in np.polyfit(batches, seen, 2)[::-1]))
        if [length.at(batch) for batch in batches] == list(seen):
            return length
    raise Mismatch(f"a setting is {', '.join(map(str, seen))}")


def map_settings(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Like `tree_map`, but it also enters slices and view steps, and treats None as a leaf."""
    parts = [_parts(x) for x in (first, *others)]
    if parts[0] is None:
        return function(first, *others)
    if any(x is None or len(x) != len(parts[0]) for x in parts):
        raise Mismatch(f"a setting is {', '.join(map(str, (first, *others)))}")
    mapped = [map_settings(function, *column) for column in zip(*parts, strict=True)]
    if isinstance(first, dict):
        return dict(zip(first, mapped, strict=True))
    return type(first)(mapped) if type(first) in (tuple, list) else type(first)(*mapped)


def _parts(setting: Any) -> Any:
    if isinstance(setting, tuple | list):
        return setting
    if isinstance(setting, dict):
        return list(setting.values())
    if isinstance(setting, slice):
        return setting.start, setting.stop, setting.step
    if isinstance(setting, ViewStep):
        return [getattr(setting, field.name) for field in dataclasses.fields(setting)]
    return None


def varies(*settings: Any) -> bool:
    """Whether a `Length` occurs anywhere in these."""
    leaves: list[Any] = []
    map_settings(leaves.append, settings)
    return any(isinstance(leaf, Length) for leaf in leaves)


def at_size(batch: int, setting: Any) -> Any:
    return map_settings(lambda x: x.at(batch) if isinstance(x, Length) else x, setting)
