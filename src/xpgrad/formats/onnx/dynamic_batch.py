"""One graph for every batch size, from captures at several.

Shapes are plain ints, so one capture cannot tell the batch size from another axis of equal length.
But among captures with the same instructions, the numbers that differ are the ones that depend on
the batch size. Each is fitted as a `Length`, and checked at further sizes.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from xpgrad.core.boxes import Value
from xpgrad.core.devices import host
from xpgrad.core.dtypes import ignore_fp_errors, int64, is_floating
from xpgrad.core.errors import CaptureError
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.formats.onnx.dims import Length, Mismatch, at_size, fit, map_settings, varies
from xpgrad.ops.creation import count_up, full, to_device
from xpgrad.ops.indexing import read
from xpgrad.ops.linear import broadcast
from xpgrad.ops.pointwise import convert
from xpgrad.ops.view_steps import Reshape

# Spare sizes are needed: where the size equals another length, a reshape may vanish from the graph.
SIZES = (2, 3, 4, 5, 6, 7, 9, 10, 11, 13, 14, 15)
AGREEING = 4  # three sizes fix a `Length`, and the fourth tests it
LARGE_SIZES = (1031, 257, 67)  # one of these is checked too, if its arrays fit in this many bytes:
LARGE_BYTES = 2**28

UNFIT = (ValueError, IndexError, AssertionError, ZeroDivisionError)  # how code rejects a size

Axes = Sequence[int | None]


class NoGeneralGraph(CaptureError):
    def __str__(self) -> str:
        return f"No one graph serves this function at every batch size: {self.args[0]}."


def resized(inputs: Sequence[Value], axes: Axes, batch: int) -> list[Value]:
    """The inputs, with their examples repeated or left out."""
    return [
        x if axis is None else _like(x, np.take(_on_host(x), range(batch), axis, mode="wrap"))
        for x, axis in zip(inputs, axes, strict=True)
    ]


def for_any_batch(record: Callable[..., Graph], inputs: Sequence[Value], axes: Axes) -> Graph:
    """The graph that `record(*inputs)` gives, with a `Length` for each number that may change.

    `axes` has the batch axis of each input, or None.
    """
    own = next(x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None)
    graphs = {own: record(*inputs)}

    def try_size(batch: int) -> Exception | None:
        """Capture at this size. Return the error if that fails, as x[3] does at size 2."""
        try:
            if batch not in graphs:
                graphs[batch] = record(*resized(inputs, axes, batch))
        except UNFIT as error:
            return error
        return None

    general = _first_agreement(graphs, try_size)
    affordable = (n for n in LARGE_SIZES if _bytes_at(general, n) <= LARGE_BYTES)
    for batch in (1, next(affordable, own)):
        try_size(batch)
    for batch, graph in graphs.items():
        if not _holds_at(batch, general, graph, partial(resized, inputs, axes, batch)):
            raise NoGeneralGraph(
                f"at batch size {batch} it computes something else than at other sizes"
            )
    return general


def _first_agreement(graphs: dict[int, Graph], try_size: Callable[[int], Any]) -> Graph:
    alike: dict[str, list[int]] = {}
    cause, failure = "its ops differ from size to size, as in a Python loop over the batch", None
    for batch in SIZES:
        if (error := try_size(batch)) is not None:
            failure = error
            continue
        batches = alike.setdefault(_skeleton(graphs[batch]), [])
        batches.append(batch)
        if len(batches) >= AGREEING:
            try:
                return _merged({n: graphs[n] for n in batches[-AGREEING:]})
            except Mismatch as mismatch:
                cause = f"at batch sizes {batches[-AGREEING:]}, {mismatch}"
    if failure is not None and max(map(len, alike.values()), default=0) < AGREEING:
        raise NoGeneralGraph(
            f"it fails at other sizes ({type(failure).__name__}: {failure})"
        ) from failure
    raise NoGeneralGraph(cause)


def _skeleton(graph: Graph) -> str:
    """The graph's structure as text: the instructions and their wiring, without any lengths."""
    numbers = {var: number for number, var in enumerate(graph.variables())}
    instrs = [
        (
            instr.name,
            [numbers[x] if isinstance(x, Var) else None for x in instr.args],
            *instr.params,
        )
        for instr in graph.steps
    ]
    types = [(var.ndim, var.dtype) for var in numbers]
    return repr((instrs, types, tree_map(numbers.__getitem__, graph.outputs)))


def _merged(graphs: dict[int, Graph]) -> Graph:
    """Merge captures of equal structure into one graph, with a `Length` for each varying number."""
    first, merged = next(iter(graphs.values())), Graph()
    fitted = partial(map_settings, partial(fit, list(graphs)))
    general: dict[Var, Var] = {}

    def add(*variables: Var) -> Var:
        var = variables[0]
        general[var] = Var(fitted(*(x.shape for x in variables)), var.dtype, var.device)
        return general[var]

    def argument(*seen: Any) -> Any:
        return general[seen[0]] if isinstance(seen[0], Var) else fitted(*seen)

    merged.inputs = list(map(add, *(graph.inputs for graph in graphs.values())))
    for column in zip(*(graph.constants.items() for graph in graphs.values()), strict=True):
        variables, values = zip(*column, strict=True)
        _add_constant(merged, add(*variables), values, list(graphs))
    for instrs in zip(*(graph.steps for graph in graphs.values()), strict=True):
        try:
            args = tuple(map(argument, *(instr.args for instr in instrs)))
            params = fitted(*(instr.params for instr in instrs))
            out = tree_map(add, *(instr.out for instr in instrs))
        except Mismatch as mismatch:
            raise Mismatch(f"{mismatch} in {instrs[0].name} ({instrs[0].origin})") from None
        merged.steps.append(Instruction(instrs[0].op, args, params, out, instrs[0].origin))
    merged.outputs = tree_map(general.__getitem__, first.outputs)
    return merged


def _add_constant(graph: Graph, var: Var, values: Sequence[Value], batches: list[int]) -> None:
    """Add a constant. One that depends on the batch size is replaced by ops that compute it. Three
    patterns are recognized: a broadcast, an integer and an `arange`."""
    if all(_same(x, values[0]) for x in values):
        graph.constants[var] = values[0]
        return
    arrays = list(map(_on_host, values))
    corner = arrays[0][(*(slice(1) if varies(n) else slice(None) for n in var.shape), ...)]
    lengths: Any = [n for n in var.shape if n != 1]
    if all(corner.size and _same(x, np.broadcast_to(corner, x.shape)) for x in arrays):
        source = Var(corner.shape, var.dtype, var.device)
        graph.constants[source] = to_device(corner, var.device)
        graph.steps.append(Instruction(broadcast, (source,), {"shape": var.shape}, var))
    elif not var.ndim and all(x.imag == 0 and float(x.real).is_integer() for x in arrays):
        fill = fit(batches, *(int(x.real) for x in arrays))
        array_type = {"shape": (), "dtype": var.dtype, "device": var.device}
        graph.steps.append(Instruction(full, (), {"fill": fill, **array_type}, var))
    elif len(lengths) == 1 and all((x.ravel() == np.arange(x.size)).all() for x in arrays):
        line, cast = (Var(tuple(lengths), dtype, var.device) for dtype in (int64, var.dtype))
        graph.steps += [
            Instruction(count_up, (), {"length": lengths[0], "device": var.device}, line),
            Instruction(convert, (line,), {"dtype": var.dtype}, cast),
            Instruction(read, (cast,), {"path": (Reshape(line.shape, var.shape),)}, var),
        ]
    else:
        raise Mismatch(
            f"it uses an array of {var} whose contents differ. Make that with xpgrad's functions, "
            "and not with NumPy's"
        )


def with_batch(graph: Graph, batch: int) -> Graph:
    """The graph with each `Length` evaluated at this batch size."""
    sized = {x: Var(at_size(batch, x.shape), x.dtype, x.device) for x in graph.variables()}
    put = partial(map_settings, lambda x: sized[x] if isinstance(x, Var) else at_size(batch, x))
    instrs = [
        Instruction(x.op, put(x.args), put(x.params), put(x.out), x.origin) for x in graph.steps
    ]
    constants = {sized[var]: value for var, value in graph.constants.items()}
    return Graph(put(graph.inputs), constants, instrs, put(graph.outputs))


def _bytes_at(graph: Graph, batch: int) -> int:
    varying = (x for x in graph.variables() if any(isinstance(n, Length) for n in x.shape))
    return sum(math.prod(at_size(batch, x.shape)) * x.dtype.itemsize for x in varying)


def _holds_at(batch: int, general: Graph, graph: Graph, inputs: Callable[[], list[Value]]) -> bool:
    """Whether the general graph does what was captured at this size."""
    sized = with_batch(general, batch)
    pairs = zip(sized.constants.values(), graph.constants.values(), strict=True)
    if str(sized) == str(graph) and all(_same(*pair) for pair in pairs):
        return True
    # The graphs differ, so compare results. Add noise, since an example of zeros hides differences.
    rng, plain = np.random.default_rng(0), inputs()
    noisy = [_jittered(x, rng) for x in plain]
    with ignore_fp_errors():
        for values in (plain, noisy):
            try:
                wanted = tree_leaves(graph.run(*values))
            except (ValueError, IndexError):  # the noise has left the function's domain
                continue
            try:
                found = tree_leaves(sized.run(*values))
            except (ValueError, IndexError):
                return False
            if len(found) != len(wanted) or not all(map(_close, found, wanted)):
                return False
    return True


def _jittered(x: Value, rng: np.random.Generator) -> Value:
    array = _on_host(x)
    if not is_floating(array.dtype):
        return x
    return _like(x, np.asarray(array + rng.random(array.shape), array.dtype))


def _close(a: Value, b: Value) -> bool:
    """Axes of length 1 do not count, as `squeeze()` also removes a batch of one."""
    a, b = (_on_host(x).squeeze() for x in (a, b))
    if a.shape != b.shape or not is_floating(b.dtype):
        return _same(a, b)
    tolerance = 1e-2 if b.itemsize == 2 else 1e-4
    a, b = a.astype(float), b.astype(float)
    scale = np.abs(b[np.isfinite(b)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)


def _same(a: Value, b: Value) -> bool:
    return a is b or (a.shape == b.shape and _on_host(a).tobytes() == _on_host(b).tobytes())


def _on_host(x: Value) -> np.ndarray:
    return np.asarray(to_device(x, host()))


def _like(x: Value, array: np.ndarray) -> Value:
    return to_device(array, Var.like(x).device)
