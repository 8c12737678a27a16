"""One graph for all lengths of some axes, from a capture in which those lengths are symbols.

An ONNX file has no guards, so each guard of the capture is examined at lengths that break it. That
is fine if the model rejects such lengths, as an `assert` does. It is also fine if the guard is one
of xpgrad's own, such as the test for a length of 1, and the graph still gives the model's results.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from xpgrad.core.boxes import Shape, Value
from xpgrad.core.devices import host
from xpgrad.core.dtypes import ignore_fp_errors, is_floating
from xpgrad.core.errors import CaptureError
from xpgrad.core.graph import Graph, Var
from xpgrad.core.symbols import Guard, Scope, evaluated, hint
from xpgrad.core.trees import tree_leaves
from xpgrad.formats.onnx.example_call import Example
from xpgrad.ops.creation import to_device

REJECTIONS = (ValueError, IndexError, AssertionError, ZeroDivisionError)  # of a length, by code
SCANNED = (*range(65), *(2**power for power in range(7, 21)))  # to find where guards break
SCANNED_CLOSELY = range(65, 4097)  # for a test of the user's that holds at all of those
LARGEST_PROBE = 2**28  # bytes of input
UNREACHABLE = 2**31 - 1  # no input has an axis this long

FreeAxes = Sequence[Mapping[int, str]]  # for each input, the name of each free axis
Lengths = dict[str, int]  # by the name of the axis


class SymbolicGraph(NamedTuple):
    graph: Graph
    scope: Scope
    axes: list[str]  # the name of each of the scope's inputs


def resized(inputs: Sequence[Value], free: FreeAxes, lengths: Lengths) -> list[Value]:
    """The inputs, with their entries along the free axes repeated or left out."""
    results = []
    for x, axes in zip(inputs, free, strict=True):
        array = _on_host(x)
        if not array.size:  # such as an empty key-value cache
            array = np.zeros([n or int(i in axes) for i, n in enumerate(array.shape)], array.dtype)
        for axis, name in axes.items():
            array = np.take(array, range(lengths[name]), axis, mode="wrap")
        results.append(_like(x, array) if axes else x)
    return results


def with_free_axes(example: Example, free: FreeAxes) -> SymbolicGraph:
    pairs = zip(example.inputs, free, strict=True)
    own = {name: x.shape[axis] for x, axes in pairs for axis, name in axes.items()}
    example.record(*example.inputs)  # an error that any length would give is raised as it is
    refusals = []
    for found in _captures(example, free, own):
        try:
            return _verified(example, free, own, found)
        except CaptureError as error:  # perhaps the lengths were too short, as 7 is for `x[10:]`
            refusals.append(error)
    raise refusals[0]


def _verified(
    example: Example, free: FreeAxes, own: Lengths, found: SymbolicGraph
) -> SymbolicGraph:
    if found.scope.pinned:
        raise _no_graph_error(
            f"needs the exact value of one at {found.scope.pinned_at}, as a loop does"
        )
    captured = {name: hint(x) for name, x in zip(own, found.scope.variables.values(), strict=False)}
    probes = [
        *((own, x) for x in _broken(found, own)[:1]),
        (captured, None),
        *_probes(found, captured),
    ]
    working = [x for x, guard in probes if _check(example, free, found, x, guard)]
    if all(lengths == own for lengths in working):
        raise _no_graph_error(f"runs only at the lengths {own}")
    return found


def _no_graph_error(reason: str) -> CaptureError:
    return CaptureError(f"No one graph serves every length of the free axes: the model {reason}.")


def _captures(example: Example, free: FreeAxes, own: Lengths) -> Iterator[SymbolicGraph]:
    """Capture at lengths that equal no others, where the model allows, and then at its own."""
    taken = {n for x in (*example.inputs, *example.state.values()) for n in x.shape}
    odd = (n for n in itertools.count(5, 2) if n not in taken)
    tries = [dict(zip(own, odd, strict=False)), {name: 3 * n for name, n in own.items()}, own]
    for lengths in tries:
        scope = Scope()
        scope.is_exported = True
        symbols = {name: scope.input(n, least=0) for name, n in lengths.items()}
        inputs = resized(example.inputs, free, lengths)
        shapes: list[Shape] = [
            tuple([symbols[axes[i]] if i in axes else n for i, n in enumerate(x.shape)])
            for x, axes in zip(inputs, free, strict=True)
        ]
        try:
            graph = example.record(*inputs, scope=scope, shapes=shapes)
        except REJECTIONS:
            if lengths is own:
                raise
        else:
            yield SymbolicGraph(graph, scope, list(own))


def _broken(found: SymbolicGraph, lengths: Lengths) -> list[Guard | None]:
    """The guards that these lengths break, or [None] for none. Lengths of 0 count for the user's
    guards alone: ours only take shortcuts for empty arrays."""
    broken: list[Guard] = []
    with suppress(ArithmeticError, ValueError):  # the model's arithmetic rejects these lengths
        broken.extend(found.scope.broken_guards(list(lengths.values())))
        if not broken and all(lengths.values()):
            return [None]
    return [x for x in broken if x.is_users or all(lengths.values())]


def _probes(found: SymbolicGraph, captured: Lengths) -> list[tuple[Lengths, Guard | None]]:
    """For each guard, the two smallest lengths that break it. Also two that break none.

    The model may reject those two for another reason, so the user's guards get all modest lengths.
    """
    operands = [x for guard in found.scope.guards.values() for x in guard.operands]
    operands += [x for _, numbers in found.scope.definitions.values() for x in numbers]
    limits = [int(x) for x in operands if type(x) in (int, float) and 1 < x < UNREACHABLE]
    modest = max([64, *captured.values()])
    tried: dict[int, set[int]] = defaultdict(set)  # the lengths, by the id of the guard
    probes: dict[str, tuple[Lengths, Guard | None]] = {}

    def scan(numbers: Iterable[int]) -> None:
        for n, lengths in ((k, x) for k in numbers for x in _variations(captured, k)):
            for rank, guard in enumerate(_broken(found, lengths)):
                is_users, done = guard and guard.is_users, tried[id(guard)]
                is_needed = n not in done and len(done) < 2 and (n <= modest or not rank)
                if is_needed or (is_users and (n <= modest or not done)):
                    done.add(n)
                    if is_users or str(lengths) not in probes:
                        probes[str(lengths)] = lengths, guard

    scan(sorted({*SCANNED, *(x + step for x in limits for step in (-1, 0, 1))}))
    if any(x.is_users and not tried[id(x)] for x in found.scope.guards.values()):
        scan(SCANNED_CLOSELY)
    for guard in found.scope.guards.values():
        if guard.is_users and not tried[id(guard)] and _sides_cross(found, captured, guard):
            raise _no_graph_error(f"may compute something else, because of a test at {guard.line}")
    return list(probes.values())


def _sides_cross(found: SymbolicGraph, captured: Lengths, guard: Guard) -> bool:
    """Whether the sides of a test such as `3 * n == 30000` may be equal between scanned lengths."""
    signs = set()
    for lengths in (x for n in SCANNED for x in _variations(captured, n)):
        with suppress(ArithmeticError, ValueError):
            left, right = evaluated(guard.operands, found.scope.values_at([*lengths.values()]))
            signs.add(np.sign(left - right))
    return signs >= {-1, 1}


def _variations(lengths: Lengths, n: int) -> Iterator[Lengths]:
    """The lengths with one of them set to `n`, or all, as long as that changes them."""
    changed = [lengths | {name: n} for name in lengths]
    changed += [dict.fromkeys(lengths, n)] * (len(lengths) > 1)
    return (x for x in changed if x != lengths)


def _check(
    example: Example, free: FreeAxes, found: SymbolicGraph, lengths: Lengths, guard: Guard | None
) -> bool:
    """Raise if the graph differs from the model at these lengths. Return whether the model runs."""
    size = sum(
        math.prod(lengths[axes[i]] if i in axes else n for i, n in enumerate(x.shape))
        for x, axes in zip(example.inputs, free, strict=True)
    )
    if 8 * size <= LARGEST_PROBE or guard is None:
        inputs = resized(example.inputs, free, lengths)
        try:
            plain = example.record(*inputs)
        except REJECTIONS:
            return False
        if not (guard and guard.is_users) and _agree(found, lengths, plain, inputs):
            return True
    where = f", because of a test at {guard.line}" if guard else ""
    raise _no_graph_error(f"computes something else at the lengths {lengths}{where}")


def _agree(found: SymbolicGraph, lengths: Lengths, plain: Graph, inputs: list[Value]) -> bool:
    """Compare on the example and with noise added, since an example of zeros hides differences."""
    rng = np.random.default_rng(0)
    for values in (inputs, [_jittered(x, rng) for x in inputs]):
        with ignore_fp_errors():
            try:
                wanted = tree_leaves(plain.run(*values))
            except (ValueError, IndexError):  # the noise has left the function's domain
                continue
            try:
                sized = found.graph.at(found.scope.values_at(list(lengths.values())))
                results = tree_leaves(sized.run(*values))
            except REJECTIONS:
                return False
        if len(results) != len(wanted) or not all(map(_close, results, wanted)):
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
        return np.array_equal(a, b)
    tolerance = 1e-2 if b.itemsize == 2 else 1e-4
    a, b = a.astype(float), b.astype(float)
    scale = np.abs(b[np.isfinite(b)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True)


def _on_host(x: Value) -> np.ndarray:
    return np.asarray(to_device(x, host()))


def _like(x: Value, array: np.ndarray) -> Value:
    return to_device(array, Var.like(x).device)
