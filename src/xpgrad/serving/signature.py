"""Trial calls that find the shapes that a model takes, and whether requests may share a batch."""

import copy
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from xpgrad.core.shapes import as_axis
from xpgrad.core.trees import tree_map
from xpgrad.dropin.lift import lift
from xpgrad.ops.pointwise import comparison_watcher
from xpgrad.serving.model import ServedModel, unpickled
from xpgrad.serving.protocol import Arrays, RequestError, Spec
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.generator import Generator, drawing_from

REFERENCE_CALLS = 2


@dataclass
class Signature:
    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    max_rows: int | None  # the longest axis 0 that a request may have, or None if that is fixed
    can_batch: bool

    def check_rows(self, inputs: Arrays) -> None:
        if self.max_rows is None:
            return
        rows = {name: len(x) for name, x in inputs.items()}
        if len(set(rows.values())) > 1 or count_rows(inputs) > self.max_rows:
            raise RequestError(
                f"The inputs need the same number of rows, at most {self.max_rows}, not {rows}."
            )


def find_signature(
    model: ServedModel, max_batch_size: int, dynamic_axes: Mapping[str, Sequence[int]]
) -> Signature:
    """Call the model on other lengths and values than the example's, to see what may vary."""
    example = model.example
    trials = [example, _resized(example, dynamic_axes)] if dynamic_axes else [example]
    calls = [(inputs, model(inputs)) for inputs in trials]
    try:
        if len({len(x) for x in example.values()}) > 1:
            raise ValueError("the inputs differ in length")
        batches = [(batch, model(batch)) for batch in (with_rows(example, n) for n in (2, 3))]
    except Exception as error:
        reason, max_rows = f"the model does not run on a batch along axis 0 ({error})", None
    else:
        calls += batches
        reason = _why_not_to_batch(model, batches) or _depends_on_length(model, max_batch_size)
        max_rows = max(max_batch_size, count_rows(example))
    if reason and max_batch_size > 1:
        message = f"xg.serve runs each request alone, because {reason}."
        warnings.warn(message, RuntimeWarning, stacklevel=3)
    inputs, outputs = (_specs(side) for side in zip(*calls, strict=True))
    return Signature(inputs, outputs, max_rows, can_batch=max_batch_size > 1 and not reason)


def count_rows(arrays: Arrays) -> int:
    return len(np.atleast_1d(next(iter(arrays.values()))))


def with_rows(arrays: Arrays, count: int) -> Arrays:
    return {name: x.take(range(count), 0, mode="wrap") for name, x in arrays.items()}


def joined(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _resized(example: Arrays, dynamic_axes: Mapping[str, Sequence[int]]) -> Arrays:
    """The example with another length on each dynamic axis: shorter, as it may be the longest."""
    resized = dict(example)
    for name, axes in dynamic_axes.items():
        if name not in example:
            raise ValueError(f"dynamic_axes names {name!r}, but the inputs are {[*example]}.")
        for axis in axes:
            length = example[name].shape[as_axis(axis, example[name].ndim)]
            resized[name] = resized[name].take(range(length - 1 or 2), axis, mode="wrap")
    return resized


def _specs(calls: Sequence[Arrays]) -> dict[str, Spec]:
    """A length that differs between the calls is -1."""
    specs = {}
    for name, first in calls[0].items():
        lengths = zip(*(call[name].shape for call in calls), strict=False)
        specs[name] = Spec(
            first.dtype.name, tuple(n[0] if len(set(n)) == 1 else -1 for n in lengths)
        )
    return specs


def _why_not_to_batch(model: ServedModel, batches: list[tuple[Arrays, Arrays]]) -> str:
    """Why requests cannot share a batch, or "". A row's results must not depend on other rows."""
    rows = variations(with_rows(model.example, 1))
    for inputs, outputs in [*batches, (rows[0], tried(model, rows[0]) or {})]:
        for name, x in outputs.items():
            if x.shape[:1] != (count_rows(inputs),):
                return f"{name} does not have a row for each row of the inputs"
    rows.append({name: x[-1:] for name, x in model.example.items()})
    with np.errstate(all="ignore"):  # a number need not fit the input's dtype
        for number in _compared_numbers(model):
            rows.append({k: np.full(x.shape, number).astype(x.dtype) for k, x in rows[0].items()})
    for row in rows[:2]:
        results = []
        for other in rows:
            for place, batch in enumerate(([row, other], [other, row])):
                if pair := tried(model, joined(batch)):
                    results.append({name: x[place : place + 1] for name, x in pair.items()})
        for result in results[1:]:
            if name := first_difference(results[0], result):
                return f"a row of {name} depends on the other rows, or on chance"
    return ""


def _compared_numbers(model: ServedModel) -> set[float]:
    """The numbers that the model compares arrays with, as in `if (ids == 2).any()`, and 0."""
    seen: list[object] = [0]
    probe = copy.copy(model)  # it gets tensors, whose comparisons can be watched
    probe.function = lambda *args: lift(model.function)(
        *tree_map(lambda x: asarray(x) if type(x) is np.ndarray else x, args)
    )
    token = comparison_watcher.set(lambda *pair: seen.extend(pair))
    tried(probe, model.example)
    comparison_watcher.reset(token)
    return {float(x) for x in seen if isinstance(x, int | float)}


def _depends_on_length(model: ServedModel, max_rows: int) -> str:
    """As `_why_not_to_batch`, for `x / len(x)`. An output may report the batch's length itself."""
    for row in variations(with_rows(model.example, 1))[:2]:
        alone = tried(model, row) or {}
        for count in sorted({2, max(max_rows - 1, 2), max(max_rows, 2)}):
            batch = tried(model, with_rows(row, count)) or {}
            for name, x in (with_rows(alone, count) if batch else {}).items():
                is_length = np.all(x == 1) and np.all(batch.get(name) == count)
                tolerance = 1e-4 if x.itemsize > 2 else 2e-2  # the length may choose the kernel
                if not is_length and first_difference({name: x}, batch, tolerance):
                    return f"{name} depends on the number of rows in the batch"
    return ""


def variations(example: Arrays) -> list[Arrays]:
    """The example, and inputs like it with other values: ordinary, large, negative and NaN."""
    generator = np.random.default_rng(0)

    def varied(x: np.ndarray, scale: float) -> np.ndarray:
        if x.dtype.kind not in "biu":
            return np.asarray(scale * generator.random(x.shape)).astype(x.dtype)
        if scale < 0:  # differs from the example everywhere, which a random draw need not
            return np.asarray(x == 0).astype(x.dtype)
        # Integers may be indices or a mask, so they stay in the example's range.
        return generator.integers(0, max(x.max(initial=0), 1), x.shape, x.dtype, endpoint=True)

    scales = (1, 1e4, -1e4, np.nan)
    return [example, *({name: varied(x, scale) for name, x in example.items()} for scale in scales)]


def tried(model: ServedModel, inputs: Arrays) -> Arrays | None:
    """The results for made-up inputs, or None if the model refuses them."""
    try:
        with np.errstate(all="ignore"):
            return model(inputs)
    except Exception:
        return None


def first_difference(expected: Arrays, actual: Arrays, tolerance: float = 1e-4) -> str:
    """The name of an output that differs by more than rounding, or ""."""
    for name, x in expected.items():
        if name not in actual or actual[name].shape != x.shape:
            return name
        a, b = x.astype(np.float64), actual[name].astype(np.float64)
        allowed = 0 if x.dtype.kind in "biu" else tolerance * abs(a[np.isfinite(a)]).max(initial=0)
        if not np.allclose(a, b, rtol=0, atol=allowed, equal_nan=True):
            return name
    return ""


def seeded(model: ServedModel, inputs: Arrays) -> Arrays:
    """The results with the same random numbers in every process, or {} if the model raises."""
    with drawing_from(Generator().manual_seed(0)):
        return tried(model, inputs) or {}


def reference_calls(model: ServedModel) -> list[tuple[Arrays, Arrays]]:
    """Inputs and their repeatable results, by which a worker checks its copy of the model."""
    calls = []
    for inputs in variations(model.example)[:REFERENCE_CALLS]:
        first, second = seeded(model, inputs), seeded(model, inputs)
        if first and not first_difference(first, second, tolerance=0):
            calls.append((inputs, first))
    return calls


def check_stateless(pickles: bytes) -> None:
    """Raise if results depend on the call before. Fresh copies tell that from mere randomness.

    Only the worker calls this: in the user's process, cloudpickle would redefine their classes.
    """
    one, other = variations(unpickled(pickles).example)[:2]
    results = []
    for earlier in (one, one, other):
        seeded(fresh := unpickled(pickles), earlier)
        results.append(seeded(fresh, other))
    is_random = first_difference(results[0], results[1])
    if not is_random and (name := first_difference(results[0], results[2])):
        raise ValueError(
            f"{name} depends on the model's previous call, so one request would affect the next. "
            "Pass that state in as an input, and return its new value."
        )
