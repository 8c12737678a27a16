"""Finds which of many arrays share memory, without comparing every pair."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.lib.array_utils import byte_bounds

from xpgrad.core.boxes import Array

FEW = 8  # up to so many arrays are compared in pairs


def overlaps(arrays: Sequence[Array]) -> list[tuple[int, int]]:
    """Pairs of indices of arrays that share memory. Each array that shares any is in a pair."""
    if len({id(x) for x in arrays if getattr(x, "base", None) is None}) == len(arrays):
        return []  # each owns its memory
    spans = [(*_bounds(x), i) for i, x in enumerate(arrays) if not isinstance(x, np.generic)]
    clusters: list[list[int]] = []
    end = 0
    for start, stop, index in sorted(spans):
        if start >= end:
            clusters.append([])
        clusters[-1].append(index)
        end = max(end, stop)
    return sorted(pair for indices in clusters for pair in _pairs(arrays, indices))


def _bounds(x: Array) -> tuple[int, int]:
    if isinstance(x, np.ndarray):
        return byte_bounds(x)
    memory = getattr(getattr(x, "data", None), "mem", None)  # CuPy's whole allocation
    return (id(x), id(x) + 1) if memory is None else (memory.ptr, memory.ptr + memory.size)


def _pairs(arrays: Sequence[Array], indices: list[int]) -> Iterator[tuple[int, int]]:
    """The overlaps among arrays whose address ranges intersect, such as a table's columns."""
    if not all(isinstance(arrays[i], np.ndarray) for i in indices):
        yield from itertools.pairwise(indices)  # on other devices, assume the worst
    elif len(indices) <= FEW:
        pairs = itertools.combinations(sorted(indices), 2)
        yield from ((i, j) for i, j in pairs if np.shares_memory(arrays[i], arrays[j]))
    else:
        yield from _by_painting({i: arrays[i] for i in sorted(indices) if arrays[i].size})


def _by_painting(arrays: dict[int, np.ndarray]) -> Iterator[tuple[int, int]]:
    """Write each array's number into a map of the memory, and report the numbers overwritten."""
    low = min(byte_bounds(x)[0] for x in arrays.values())
    high = max(byte_bounds(x)[1] for x in arrays.values())
    layouts = {i: (x.ctypes.data - low, *x.strides, x.itemsize) for i, x in arrays.items()}
    unit = math.gcd(*itertools.chain(*layouts.values()))  # bytes for each entry of the map
    owners = np.zeros((high - low) // unit, np.int32)
    for i, x in arrays.items():
        offset, *strides, width = (n // unit for n in layouts[i])
        steps = [n * owners.itemsize for n in (*strides, 1)]
        covered = np.ndarray((*x.shape, width), np.int32, owners, offset * owners.itemsize, steps)
        yield from ((j - 1, i) for j in np.unique(covered[covered > 0]).tolist())
        covered[...] = i + 1
