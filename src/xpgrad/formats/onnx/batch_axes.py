"""Find each input's batch axis, from the user's `batch_axes` or by trying the model."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from xpgrad.core.boxes import Shape, Value
from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_axis
from xpgrad.formats.onnx.example_call import Example
from xpgrad.formats.onnx.free_axes import REJECTIONS, FreeAxes, resized
from xpgrad.nn import MultiheadAttention, RNNBase

MAX_GUESSES = 32
BATCH = "batch"

Axes = Sequence[int | None]  # the batch axis of each input


def free_batch(example: Example, batch_axes: Any) -> FreeAxes:
    axes = _guessed(example) if batch_axes is None else _given(example, batch_axes)
    pairs = zip(example.inputs, axes, strict=True)
    sizes = {x.shape[axis] for x, axis in pairs if axis is not None}
    if len(sizes) != 1 or 0 in sizes:
        raise ShapeError(
            f"dynamic_batch needs one batch size, of 1 or more, at the axes {list(axes)} of the "
            f"inputs, which have the shapes {[tuple(x.shape) for x in example.inputs]}."
        )
    return _as_free(axes)


def _as_free(axes: Axes) -> FreeAxes:
    return [{} if axis is None else {axis: BATCH} for axis in axes]


def _given(example: Example, axes: Any) -> Axes:
    if not isinstance(axes, Sequence):
        axes = [axes] * len(example.inputs)
    if len(axes) != len(example.inputs):
        raise ValueError(
            f"batch_axes={axes} needs an entry for each of the inputs {example.names}."
        )
    pairs = zip(axes, example.inputs, strict=True)
    return [None if axis is None else as_axis(axis, x.ndim) for axis, x in pairs]


def _guessed(example: Example) -> Axes:
    """Guess the batch axes: the first choice that runs, and resizes time-first layers' batch."""
    inputs = example.inputs
    first = next((i for i, x in enumerate(inputs) if x.ndim), None)
    if first is None or 0 in inputs[first].shape:
        return [0 if x.ndim else None for x in inputs]
    usual = _batch_of_time_first_layers(example, inputs)
    leads = (0, 1) if usual and inputs[first].ndim > 1 else (0,)
    guesses = [axes for lead in leads for axes in _choices(inputs, first, lead)]
    lengths = {length for x in inputs for length in x.shape}
    unlike, running = next(size for size in itertools.count(2) if size not in lengths), []
    for axes in guesses if len(guesses) > 1 else ():
        try:
            seen = _batch_of_time_first_layers(
                example, resized(inputs, _as_free(axes), {BATCH: unlike})
            )
        except REJECTIONS:
            continue
        if not usual or seen != usual:
            return axes
        running.append(axes)
    return (running or guesses)[0]


def _choices(inputs: list[Value], first: int, lead: int) -> Iterator[Axes]:
    """Candidate batch axes. The first array sets the size; in others, any axis that long fits."""
    options: list[list[int | None]] = []
    for x in inputs:
        fitting = [axis for axis, n in enumerate(x.shape) if n == inputs[first].shape[lead]]
        options.append([*sorted(fitting, key=lambda axis: axis != lead), None])
    options[first] = [lead]
    return itertools.islice(itertools.product(*options), MAX_GUESSES)


def _batch_of_time_first_layers(example: Example, inputs: Sequence[Value]) -> Shape:
    """The batch size that each call of a layer with `batch_first=False` gets."""
    seen: list[int] = []

    def note(layer: Any, args: tuple[Any, ...]) -> None:
        if args and getattr(args[0], "ndim", 0) == 3:
            seen.append(args[0].shape[1])

    with ExitStack() as hooks:
        for layer in example.modules:
            if isinstance(layer, MultiheadAttention | RNNBase) and not layer.batch_first:
                hooks.callback(layer.register_forward_pre_hook(note).remove)
        example.record(*inputs)
    return tuple(dict.fromkeys(seen))
