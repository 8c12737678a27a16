"""A sparse matrix from a few of its products with vectors (Curtis, Powell and Reid, 1974).

Columns that share no row get the same color. One product with the sum of their unit vectors then
gives all of their entries, so a tridiagonal matrix of any size takes three products.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
from scipy.sparse import coo_array, csr_array

# Takes a sparse matrix whose rows are vectors v, and gives a dense one whose rows are A @ v.
Products = Callable[[csr_array], np.ndarray]

SPLIT = 8  # the parts into which each round of `detect` divides a block of columns


def color_columns(pattern: csr_array) -> np.ndarray:
    """Give each column the lowest color that none of its rows has yet."""
    by_column = pattern.tocsc()
    rows, colors = by_column.indices.tolist(), []
    taken = [0] * pattern.shape[0]  # each row's colors, as the bits of an integer
    for start, stop in pairwise(by_column.indptr.tolist()):
        forbidden = 0
        for row in rows[start:stop]:
            forbidden |= taken[row]
        lowest_free = ~forbidden & (forbidden + 1)
        for row in rows[start:stop]:
            taken[row] |= lowest_free
        colors.append(lowest_free.bit_length() - 1)
    return np.array(colors, dtype=np.intp)


def split_dense_rows(pattern: csr_array) -> tuple[csr_array, csr_array]:
    """The pattern as a sum of its sparse rows and its dense rows.

    A row with k entries forces k colors, but takes a single product with the transpose. The
    threshold is the one at which the two parts together need the fewest products.
    """
    counts, entries = np.diff(pattern.indptr), pattern.tocoo()
    longest = int(counts.max(initial=0))

    def cost(threshold: int) -> int:
        overlaps = np.bincount(entries.col[counts[entries.row] > threshold])
        return counts[counts <= threshold].max(initial=0) + SPLIT * overlaps.max(initial=0)

    threshold = min((longest >> halvings for halvings in range(longest.bit_length() + 1)), key=cost)
    is_dense = counts[entries.row] > threshold
    return _only(entries, ~is_dense), _only(entries, is_dense)


def _only(entries: coo_array, mask: np.ndarray) -> csr_array:
    return csr_array((entries.data[mask], (entries.row[mask], entries.col[mask])), entries.shape)


class Coloring:
    """The vectors whose products reveal a matrix with this pattern."""

    def __init__(self, pattern: csr_array, colors: np.ndarray | None = None) -> None:
        self.entries = pattern.tocoo()
        colors = color_columns(pattern) if colors is None else colors
        self.color_of_entry = colors[self.entries.col]
        # The vectors leave out empty columns, whose entries may be in another pattern.
        used = np.flatnonzero(np.bincount(self.entries.col))
        shape = colors.max(initial=-1) + 1, len(colors)
        self.vectors = csr_array((np.ones(len(used)), (colors[used], used)), shape)

    def matrix(self, products: np.ndarray) -> csr_array:
        values = products[self.color_of_entry, self.entries.row]
        return csr_array((values, self.entries.coords), self.entries.shape)


def detect(times: Products, shape: tuple[int, int]) -> csr_array:
    """A pattern that holds every nonzero, from a number of products that grows as log(columns).

    All columns start as one block. Each round splits the blocks, and keeps a part in a row only if
    a random sum of the part's columns is not zero there.
    """
    columns, weights = np.arange(shape[1]), np.random.default_rng(0).uniform(1, 2, shape[1])
    width = 1
    while width < shape[1]:
        width *= SPLIT
    blocks, set_aside = csr_array(np.ones((shape[0], 1))), csr_array(shape)
    while width > 1:
        width //= SPLIT
        count = -(-shape[1] // width)
        block, part = np.divmod(np.arange(count), SPLIT)
        colors = color_columns(blocks)[block] * SPLIT + part
        coloring = Coloring(_widened(blocks, SPLIT, count), colors)
        sums = csr_array((weights, (columns // width, columns)), (count, shape[1]))
        blocks, dense = split_dense_rows(coloring.matrix(times(coloring.vectors @ sums)) != 0)
        set_aside += _widened(dense, width, shape[1])
    return (set_aside + blocks[:, : shape[1]]) != 0


def _widened(blocks: csr_array, factor: int, columns: int) -> csr_array:
    """The pattern with each column repeated `factor` times, cut off at `columns`."""
    parts = np.arange(columns)
    repeat = csr_array((np.ones(columns), (parts // factor, parts)), (blocks.shape[1], columns))
    return blocks.astype(float) @ repeat
