"""The backward pass of a compiled function whose `backward()` is called outside it.

A replay puts one node on the tape for the whole function. That node's rule is a second program,
recorded at first use. Where one node would act differently, as with `create_graph=True`, the
original nodes are rebuilt instead.
"""

import copy
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import numpy as np

from xpgrad.autodiff.backward import LEAVES, lost_terms, pull_back
from xpgrad.autodiff.borrowed import unborrowed
from xpgrad.autodiff.modes import NOTHING_PAUSED, paused_below
from xpgrad.autodiff.reverse import Node
from xpgrad.compiler.frontend.recording import (
    GuardFailed,
    StepCapture,
    capturing_into,
    finish_graph,
)
from xpgrad.compiler.program import build
from xpgrad.core.boxes import Box, Value, innermost, is_number
from xpgrad.core.capture_api import capturing
from xpgrad.core.graph import Var
from xpgrad.core.op import Op
from xpgrad.core.symbols import evaluated, names_in
from xpgrad.ops.indexing import read
from xpgrad.ops.singular import Flagged, flagged
from xpgrad.ops.sparse import SparseLookup

MAX_TAPE_SPLITS = 4  # each part of a tape needs a program of its own
# Each set of symbolic lengths has its own tape, which is compiled after WARM_UP backward passes.
MAX_SIZES, WARM_UP = 4, 16


def _node(op: Op, like: Value, parents: Any, saved: Any, params: Any) -> Node:
    node = Node(like)
    node.op, node.parents, node.saved, node.params = op, parents, saved, params
    return node


class Saved(int):
    """An index into the arrays that a replay saves for backward."""


class OpenTape:
    """A template of the tape from the inputs' nodes to the results' nodes, which are the roots."""

    def __init__(
        self, roots: list[Node], outside: Container[Node], fall_back: Callable[[str], None]
    ) -> None:
        inner = sorted(_reached(roots, outside), key=lambda node: -node.order)
        parents = (p for node in inner for p in node.parents or () if p in outside)
        self._parents: list[Node] = list(dict.fromkeys(parents))
        self._saved: dict[int, tuple[Saved, Value]] = {}
        numbers = {node: i for i, node in enumerate((*self._parents, *inner))}
        self.nodes: list[Node] = []
        for node in inner:
            watch = node.watch
            if watch and (watch.hooks or (watch.receiver and watch.receiver() is not None)):
                fall_back("a gradient that a later backward() gives is hooked or kept inside it")
            if node.op is not None and node.op.is_users:
                fall_back("a custom_vjp in it waits for a later backward(): call that inside")
            indices = node.parents and [numbers.get(parent) for parent in node.parents]
            saved = node.saved and type(node.saved)(map(self._numbered, node.saved))
            self.nodes.append(_node(node.op, node, indices, saved, node.params))
            if node.saved:
                node.saved[:] = map(innermost, node.saved)
        self.roots = [numbers[root] for root in roots]
        is_whole = all(node.op is None or node.saved is not None for node in inner)
        self.is_one_node = is_whole and not _nested(roots, inner) and _meet(roots, inner)
        if any(node.op is read and type(node.params["path"]) is SparseLookup for node in inner):
            self.is_one_node = False  # a program's outputs are dense
        self.programs: dict[tuple[int, ...], Any] = {}
        self.symbols = sorted(names_in([(x.shape, x.saved, x.params) for x in self.nodes]))
        self.warm_up = 0  # backward passes to run node by node, before a program is recorded
        self._sized = functools.lru_cache(MAX_SIZES)(self._evaluated)

    def at(self, values: tuple[Any, ...]) -> "OpenTape":
        """The tape for these values of its symbols."""
        return self._sized(values, repr(values))  # the text tells 0.0 from -0.0

    def _evaluated(self, values: tuple[Any, ...], text: str) -> "OpenTape":
        numbers, tape = dict(zip(self.symbols, values, strict=True)), copy.copy(self)
        tape.nodes, tape.programs, tape.warm_up = [], {}, WARM_UP
        for x in self.nodes:
            tape.nodes.append(node := _node(x.op, x, x.parents, None, None))
            node.shape, node.saved, node.params = evaluated((x.shape, x.saved, x.params), numbers)
        return tape

    def _numbered(self, value: Value) -> Any:
        if value is None or is_number(value):
            return value
        return self._saved.setdefault(id(value), (Saved(len(self._saved)), value))[0]

    def take_parents(self) -> list[Node]:
        parents, self._parents = self._parents, []
        return parents

    def take_saved(self) -> list[Value]:
        saved, self._saved = self._saved, {}
        return [value for _, value in saved.values()]

    def __repr__(self) -> str:
        return repr([(x, x.parents, x.saved, x.params) for x in self.nodes] + [self.roots])

    def rebuilt(self, parents: Sequence[Node], saved: Sequence[Value]) -> list[Node]:
        nodes = list(parents)
        for x in self.nodes:
            links = x.parents and [i if i is None else nodes[i] for i in x.parents]
            values = x.saved and [saved[i] if type(i) is Saved else i for i in x.saved]
            values = flagged(values) if values and type(x.saved) is Flagged else values
            nodes.append(_node(x.op, x, links, values, x.params))
        return [nodes[i] for i in self.roots]

    def __call__(self, parents: Sequence[Node], saved: Sequence[Value]) -> list[Node]:
        """Make the results' nodes for one replay."""
        saved = list(map(unborrowed, saved))
        if not self.is_one_node or not parents:
            return self.rebuilt(parents, saved)
        templates = [self.nodes[i - len(parents)] for i in self.roots]
        arrays = _Arrays(saved)  # kept at the end of `node.saved`, so that backward() frees them
        kept = [None] * (len(parents) + 1) + [arrays]
        params = {"tape": self, "arrays": weakref.ref(arrays)}
        if len(templates) == 1:
            return [_node(_COMPILED_BACKWARD, templates[0], list(parents), kept, params)]
        given: dict[int, Value] = {}
        hub = _node(_COMPILED_BACKWARD, _DUMMY, list(parents), kept, params | {"given": given})
        return [
            _node(_COLLECT, x, [hub], [], {"given": given, "index": i})
            for i, x in enumerate(templates)
        ]

    def pull_back(self, given: dict[int, Value], saved: list[Value], parents: Any) -> list[Value]:
        """The cotangents of the parents, given those of some roots."""
        indices = tuple(sorted(given))
        values = [*(given[i] for i in indices), *saved]
        is_traced = capturing.get() or any(isinstance(x, Box) for x in values)
        self.warm_up -= 1
        if is_traced or paused_below.get() == NOTHING_PAUSED or self.warm_up >= 0:
            return self._by_nodes(indices, values, parents)
        if indices not in self.programs:
            return self._record(indices, values, parents)
        if self.programs[indices] is not None:
            program, inputs, reached = self.programs[indices]
            try:
                outputs = iter(program(*[values[i] for i in inputs]))
                return [next(outputs) if flag else None for flag in reached]
            except GuardFailed:
                pass
        return self._by_nodes(indices, values, parents)

    def _by_nodes(self, indices: tuple[int, ...], values: list[Value], parents: Any) -> list[Value]:
        creates_graph = paused_below.get() == NOTHING_PAUSED
        ends = [Node(parent) for parent in parents]
        roots = self.rebuilt(ends, values[len(indices) :])
        seeds = [(roots[i], g) for i, g in zip(indices, values, strict=False)]
        seeds += lost_terms(seeds, LEAVES, creates_graph)
        found = pull_back(seeds, retain=creates_graph, create_graph=creates_graph)
        for end, parent in zip(ends, parents, strict=True):  # link the new graph to the old
            end.op, end.parents, end.saved, end.params = read, [parent], [None], {"path": ()}
        return [found.get(end) for end in ends]

    def _record(self, indices: tuple[int, ...], values: list[Value], parents: Any) -> list[Value]:
        capture, variables = StepCapture(None), list(map(Var.like, values))
        try:
            with capturing_into(capture):
                found = self._by_nodes(indices, list(map(capture.box, values, variables)), parents)
            outputs = [capture.operand(g) for g in found if g is not None]
            graph = finish_graph(capture, variables, outputs + capture.checks)
            inputs = list(map(variables.index, graph.inputs))
            entry = build(graph), inputs, [g is not None for g in found]
            self.programs[indices] = None if capture.fallback_reason else entry
        finally:
            capture.close()
        return list(map(innermost, found))


def split_at_results(roots: list[Node], outside: Iterable[Node]) -> list[list[Node]]:
    """Groups of roots for one `OpenTape` each, oldest first.

    A result that another result is computed from must get that one's gradient too, for its hooks
    and `retain_grad`. So the tape is cut there, if the parts then have no node in common.
    """
    stops = set(outside)
    nested = sorted(_nested(roots, _reached(roots, stops)), key=lambda node: -node.order)
    if not nested or len(nested) > MAX_TAPE_SPLITS:
        return [roots] if roots else []
    groups = [*([root] for root in nested), [root for root in roots if root not in nested]]
    parts = [_reached(group, stops | set(nested)) for group in groups]
    return groups if sum(map(len, parts)) == len(set().union(*parts)) else [roots]


def _nested(roots: list[Node], inner: Iterable[Node]) -> set[Node]:
    """The roots that other roots are computed from."""
    return {parent for node in inner for parent in node.parents or ()}.intersection(roots)


def _meet(roots: list[Node], inner: list[Node]) -> bool:
    """Whether all roots depend on one op, so that a backward() from any frees it for all."""
    masks = defaultdict(int, {root: 1 << i for i, root in enumerate(roots)})
    for node in reversed(inner):
        if masks[node].bit_count() == len(roots) and node.op not in (None, read):
            return True
        for parent in node.parents or ():
            masks[parent] |= masks[node]
    return False


def _reached(roots: list[Node], outside: Container[Node]) -> set[Node]:
    found, pending = set(roots), list(roots)
    while pending:
        for parent in pending.pop().parents or ():
            if parent is not None and parent not in found and parent not in outside:
                found.add(parent)
                pending.append(parent)
    return found


class _Arrays(list[Value]):
    """A list that a weak reference can point to."""


class _CompiledBackward(Op):
    """The op of the single tape node that stands for a whole compiled call."""

    def __init__(self) -> None:
        self.name = "a compiled function"

    def vjp(self, g: Value, saved: Any, parents: Any, /, **params: Any) -> Any:
        given = params.get("given", {0: g})
        taken = {index: given.pop(index) for index in list(given)}
        return params["tape"].pull_back(taken, params["arrays"](), parents)


class _CollectCotangent(_CompiledBackward):
    """The op of one of several results. It stores its cotangent, and passes a dummy on."""

    def vjp(self, g: Value, saved: Any, parents: Any, /, **params: Any) -> Any:
        params["given"][params["index"]] = g
        return [_DUMMY]


_DUMMY = np.zeros(())
_COMPILED_BACKWARD, _COLLECT = _CompiledBackward(), _CollectCotangent()
