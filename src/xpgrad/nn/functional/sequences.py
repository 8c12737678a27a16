"""Functions of sequences that differ in length: bags of embeddings, and the CTC loss."""

import math

from xpgrad.core import dtypes
from xpgrad.core.boxes import ArrayLike
from xpgrad.core.errors import ShapeError
from xpgrad.nn.functional.dense import embedding, padding_row
from xpgrad.nn.functional.losses import check_reduction, reduced
from xpgrad.nn.functional.operands import as_float, as_indices, cast_checked, widened
from xpgrad.nn.functional.shapes import pad
from xpgrad.ops.indexing import Cell
from xpgrad.ops.searching import check_range
from xpgrad.tensors.functions import elementwise as fn
from xpgrad.tensors.functions.creation import arange, full, ones_like, zeros
from xpgrad.tensors.functions.manipulation import concat, stack
from xpgrad.tensors.functions.selection import searchsorted
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap

__all__ = ["ctc_loss", "embedding_bag"]


def _bounded(x: Tensor, size: int, what: str) -> Tensor:
    return wrap(check_range(x._share(), size=size, what=what))


def _bags(indices: Tensor, offsets: ArrayLike, include_last_offset: bool) -> tuple[Tensor, int]:
    """The bag number of each index, and the count of bags. An index in no bag gets the count."""
    places = arange(math.prod(indices.shape), device=indices.device)
    if indices.ndim == 2 and offsets is None:
        return places // max(indices.shape[1], 1), len(indices)
    if indices.ndim != 1 or offsets is None:
        raise ShapeError(
            f"embedding_bag needs a row of indices for each bag, or one row and offsets, "
            f"but got shape {indices.shape} and offsets={offsets}."
        )
    starts = wrap(as_indices(offsets, indices._borrow(), "Offsets"))
    if starts.ndim != 1 or len(starts) < include_last_offset:
        raise ShapeError(f"offsets needs a start for each bag, but has shape {starts.shape}.")
    _bounded(starts[:1], 1, "The first offset")
    _bounded(pad(starts, (0, 1), value=len(places))[1:] - starts, len(places) + 1, "A bag's length")
    count = len(starts) - include_last_offset
    return fn.clip(searchsorted(starts, places, "right") - 1, 0, count), count


def _totals(rows: Tensor, bags: Tensor, count: int) -> Tensor:
    totals = Cell(zeros((count + 1, rows.shape[1]), rows.dtype, device=rows.device)._share())
    totals.write(rows._share(), (), [bags._share()], add=True)
    return wrap(totals.value)[:count]


def _running_maxima(rows: Tensor, bags: Tensor) -> Tensor:
    """The running maximum within each bag, by a parallel scan of log2(rows) passes."""
    reach = 1
    while reach < len(rows):
        earlier, later = rows[:-reach], rows[reach:]
        wins = (bags[:-reach] == bags[reach:])[:, None] & ((earlier >= later) | fn.isnan(earlier))
        rows, reach = concat([rows[:reach], fn.where(wins, earlier, later)]), 2 * reach
    return rows


def embedding_bag(
    input: ArrayLike,
    weight: ArrayLike,
    offsets: ArrayLike = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: ArrayLike = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the embeddings in each bag. An empty bag gives zeros."""
    if mode not in ("sum", "mean", "max") or (mode != "sum" and per_sample_weights is not None):
        raise ValueError(
            f'mode={mode!r}: use "sum", or without per_sample_weights "mean" or "max".'
        )
    table = as_tensor(weight)
    indices = wrap(as_indices(input, table._borrow(), "Embedding indices"))
    bags, count = _bags(indices, offsets, include_last_offset)
    line = indices.reshape(-1)
    unlisted = padding_idx if sparse else None  # the bags leave out padding, below
    rows = embedding(line, table, unlisted, max_norm, norm_type, scale_grad_by_freq, sparse)
    if per_sample_weights is not None:
        factors = cast_checked(
            per_sample_weights, rows._borrow(), indices.shape, "per_sample_weights"
        )
        rows = rows * wrap(factors).reshape(-1, 1)
    counted = bags
    if padding_idx is not None:
        counted = fn.where(line == padding_row(padding_idx, len(table)), count, bags)
    if mode == "sum":
        return +_totals(rows, counted, count)
    sizes = _totals(ones_like(line)[:, None], counted, count)
    if mode == "mean":
        return _totals(rows, counted, count) / fn.maximum(sizes, 1).astype(rows.dtype)
    peaks = _running_maxima(fn.where((counted == count)[:, None], -math.inf, rows), bags)
    is_last = pad(bags, (0, 1), value=-1)[1:] != bags
    return fn.where(sizes > 0, _totals(peaks, fn.where(is_last, bags, count), count), 0)


def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike,
    target_lengths: ArrayLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """-log of the total probability of all paths that give the target, less repeats and blanks.

    `log_probs` is (time, batch, classes). The targets are padded rows, or joined into one.
    """
    check_reduction(reduction, None, None)
    value, half = widened(as_float(log_probs))
    x = wrap(value)[:, None] if value.ndim == 2 else wrap(value)
    labels, steps, lengths = (
        wrap(as_indices(given, value, "The targets and lengths of ctc_loss"))
        for given in (targets, input_lengths, target_lengths)
    )
    if x.ndim != 3 or labels.ndim not in (1, 2) or not steps.size == lengths.size == x.shape[1]:
        raise ShapeError(
            f"ctc_loss needs (time, batch, classes), targets, and two lengths for each example, "
            f"but got shapes {x.shape}, {labels.shape}, {steps.shape} and {lengths.shape}."
        )
    if not 0 <= blank < x.shape[2]:
        raise ValueError(f"blank={blank} is not among the {x.shape[2]} classes.")
    steps = _bounded(steps.reshape(-1), len(x) + 1, "The input length")
    lengths = _bounded(lengths.reshape(-1), labels.shape[-1] + 1, "The target length")
    labels = _bounded(_padded_labels(labels, lengths, blank), x.shape[2], "The label")
    with dtypes.ignore_fp_errors():
        losses = -_log_likelihood(x, labels, steps, lengths, blank)
    losses = fn.where(losses == math.inf, 0, losses) if zero_infinity else losses
    if reduction == "mean":
        losses = losses / fn.maximum(lengths, 1).astype(x.dtype)
    return reduced(losses if value.ndim == 3 else losses.reshape(()), reduction, half)


def _padded_labels(labels: Tensor, lengths: Tensor, blank: int) -> Tensor:
    """The targets as one row for each example, padded with blanks."""
    if labels.ndim == 1:
        longest = int(lengths.max()) if len(lengths) else 0
        places = (lengths.cumsum() - lengths)[:, None] + arange(longest, device=labels.device)
        if len(lengths) > 1 and int(lengths.sum()) != len(labels):
            raise ShapeError(f"The target lengths do not add up to the {len(labels)} targets.")
        labels = labels[fn.minimum(places, len(labels) - 1)]
    if len(labels) != len(lengths):
        raise ShapeError(f"ctc_loss got {len(labels)} targets for {len(lengths)} examples.")
    return fn.where(arange(labels.shape[1], device=labels.device) < lengths[:, None], labels, blank)


def _log_likelihood(
    x: Tensor, labels: Tensor, steps: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """The forward algorithm. Its states are the labels, with a blank before and after each."""
    blanks, width = full(labels.shape, blank, labels.dtype, device=x.device), 2 * labels.shape[1]
    states = pad(stack([blanks, labels], -1).reshape(len(labels), width), (0, 1), value=blank)
    may_skip = states != pad(states, (2, 0), value=blank)[:, :-2]  # no skip between repeats
    examples = arange(len(labels), device=x.device)
    probs = pad(zeros((len(labels), 1), x.dtype, device=x.device), (0, width), value=-math.inf)
    for time, emitted in enumerate(x[:, examples[:, None], states]):
        earlier = pad(probs, (2, 0), value=-math.inf)
        arriving = fn.logaddexp(earlier[:, 1:-1], fn.where(may_skip, earlier[:, :-2], -math.inf))
        probs = fn.where(time < steps[:, None], fn.logaddexp(probs, arriving) + emitted, probs)
    ends = pad(probs, (1, 0), value=-math.inf)
    return fn.logaddexp(ends[examples, 2 * lengths], ends[examples, 2 * lengths + 1])
