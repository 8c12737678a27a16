"""Batches of sequences that differ in length: padded to the longest, or packed without padding."""

import bisect
import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from xpgrad.core import dtypes
from xpgrad.core.adapters import Device
from xpgrad.core.boxes import ArrayLike
from xpgrad.core.errors import ShapeError
from xpgrad.tensors.functions.creation import arange, asarray, full
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = [
    "PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence",
    "pad_sequence", "unpack_sequence", "unpad_sequence",
]  # fmt: skip


class PackedSequence(NamedTuple):
    """Sequences without padding: `data` holds step 0 of each, longest first, then step 1, and on.

    `batch_sizes`, on the host, counts the rows of each step. `sorted_indices` lists the sequences
    by length, and `unsorted_indices` undoes that. Both are None if they came sorted.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *targets: Any, **options: Any) -> "PackedSequence":
        data = self.data.to(*targets, **options)
        orders = (None if order is None else order.to(data.device) for order in self[2:])
        return PackedSequence(data, self.batch_sizes, *orders)


def _counts(data: ArrayLike, name: str) -> list[int]:
    counts = asarray(data, device="cpu")
    if counts.ndim != 1 or (counts.size and counts.dtype.kind not in "iuf"):
        raise ShapeError(f"{name} must be one row of integers, not {data!r:.80}.")
    values = counts.numpy().tolist()
    if not all(value >= 0 and value % 1 == 0 for value in values):
        raise ValueError(f"{name} must be whole numbers from 0 up, not {data!r:.80}.")
    return list(map(int, values))


def _descends(counts: list[int]) -> bool:
    return all(a >= b for a, b in itertools.pairwise(counts))


def checked_sizes(sequence: PackedSequence) -> list[int]:
    sizes, rows = _counts(sequence.batch_sizes, "batch_sizes"), len(sequence.data)
    if not sizes or not sizes[-1] or not _descends(sizes) or sum(sizes) != rows:
        raise ShapeError(
            f"The batch_sizes of a PackedSequence are positive, never rise, and sum to its {rows} "
            f"rows, unlike {sizes!r:.80}. Make one with pack_padded_sequence."
        )
    return sizes


def _transpose_counts(counts: list[int]) -> list[int]:
    """Convert sorted lengths to batch sizes, or back: [3, 1] gives [2, 1, 1], and vice versa."""
    rising = counts[::-1]
    return [len(counts) - bisect.bisect_right(rising, level) for level in range(counts[0])]


def _row_indices(sizes: list[int], order: Tensor | None, device: Device) -> tuple[Tensor, Tensor]:
    """For each row of the packed data, its time step and the number of its sequence."""
    counts = asarray(sizes, device=device)
    steps = arange(len(sizes), device=device).repeat(counts)
    ranks = arange(sum(sizes), device=device) - (counts.cumsum() - counts)[steps]
    return steps, ranks if order is None else asarray(order, device=device)[ranks]


def _checked_lengths(padded: Tensor, lengths: ArrayLike, batch_first: bool) -> list[int]:
    if padded.ndim < 2:
        raise ShapeError(f"A padded batch has axes of steps and sequences, unlike {padded.shape}.")
    steps, batch = padded.shape[1::-1] if batch_first else padded.shape[:2]
    lengths = _counts(lengths, "lengths")
    if len(lengths) != batch or max(lengths, default=0) > steps:
        raise ShapeError(
            f"With batch_first={batch_first}, shape {padded.shape} holds {batch} sequences of up "
            f"to {steps} steps, but the {len(lengths)} lengths are {lengths!r:.80}."
        )
    return lengths


def pack_padded_sequence(
    input: ArrayLike, lengths: ArrayLike, batch_first: bool = False, enforce_sorted: bool = True
) -> PackedSequence:
    """Leave out the padding, so that a recurrent layer stops at the end of each sequence."""
    padded = as_tensor(input)
    lengths, order, inverse = _checked_lengths(padded, lengths, batch_first), None, None
    if not lengths or not min(lengths):
        raise ValueError(f"Packing needs sequences of at least one step, not {lengths!r:.80}.")
    if not enforce_sorted:
        longest_first = sorted(range(len(lengths)), key=lambda i: -lengths[i])
        order = asarray(longest_first, device=padded.device)
        inverse = order.argsort()
    elif not _descends(lengths):
        raise ValueError(
            f"The lengths {lengths!r:.80} are not sorted, longest first. Pass enforce_sorted=False."
        )
    sizes = _transpose_counts(sorted(lengths, reverse=True))
    steps, sequences = _row_indices(sizes, order, padded.device)
    data = padded[sequences, steps] if batch_first else padded[steps, sequences]
    return PackedSequence(data, asarray(sizes, dtypes.int64, device="cpu"), order, inverse)


def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The padded batch, with the sequences in their original order, and their lengths."""
    sizes, data = checked_sizes(sequence), as_tensor(sequence.data)
    if total_length is not None and total_length < len(sizes):
        raise ValueError(f"total_length={total_length} would cut a sequence of {len(sizes)} steps.")
    order = -1 if batch_first else 1
    shape = (total_length or len(sizes), sizes[0])[::order] + data.shape[1:]
    padded = full(shape, padding_value, data.dtype, device=data.device)
    padded[_row_indices(sizes, sequence.sorted_indices, data.device)[::order]] = data
    lengths = asarray(_transpose_counts(sizes), dtypes.int64, device="cpu")
    if sequence.unsorted_indices is not None:
        lengths = lengths[asarray(sequence.unsorted_indices, device="cpu")]
    return padded, lengths


def pad_sequence(
    sequences: Iterable[Any],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Stack sequences that differ in length, as (steps, batch, ...) or (batch, steps, ...).

    >>> pad_sequence([[1, 2, 3], [4]], batch_first=True).tolist()
    [[1, 2, 3], [4, 0, 0]]
    """
    if padding_side not in ("left", "right"):
        raise ValueError(f'padding_side must be "left" or "right", not {padding_side!r}.')
    items = [as_tensor(item) for item in sequences]
    if len({item.shape[1:] for item in items}) != 1 or not all(item.ndim for item in items):
        shapes = [item.shape for item in items]
        raise ShapeError(f"Expected sequences that differ only in length, not {shapes!r:.200}.")
    longest, filled = max(map(len, items)), [item for item in items if len(item)] or items
    dtype = dtypes.promote(*(item._borrow() for item in filled))  # `[]` would count as float64
    shape = (len(items), longest)[:: 1 if batch_first else -1] + items[0].shape[1:]
    padded = full(shape, padding_value, dtype, device=filled[0].device)
    for number, item in enumerate(items):
        span = slice(len(item)) if padding_side == "right" else slice(longest - len(item), None)
        if len(item):
            padded[(number, span) if batch_first else (span, number)] = item
    return padded


def unpad_sequence(
    padded_sequences: ArrayLike, lengths: ArrayLike, batch_first: bool = False
) -> list[Tensor]:
    """The sequences of a batch that was padded on the right."""
    padded = as_tensor(padded_sequences)
    lengths = _checked_lengths(padded, lengths, batch_first)
    rows = padded if batch_first else padded.swapaxes(0, 1)
    return [rows[number, :length].copy() for number, length in enumerate(lengths)]


def pack_sequence(sequences: Iterable[Any], enforce_sorted: bool = True) -> PackedSequence:
    """Pack a list of sequences, which come longest first if `enforce_sorted`."""
    items = [as_tensor(item) for item in sequences]
    return pack_padded_sequence(pad_sequence(items), list(map(len, items)), False, enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    """The list of sequences that were packed."""
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
