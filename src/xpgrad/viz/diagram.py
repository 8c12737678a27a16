"""A computation as boxes and arrows, before any layout: from the tape, or from a compiled graph."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from xpgrad.autodiff.reverse import Node
from xpgrad.core.boxes import is_number
from xpgrad.core.dtypes import dtype_of
from xpgrad.ops.indexing import read
from xpgrad.ops.losses import squared_distance
from xpgrad.ops.pointwise import convert, divide
from xpgrad.ops.view_steps import Reshape
from xpgrad.tensors.tensor import Tensor
from xpgrad.viz.array_preview import Preview, spell
from xpgrad.viz.formulas import formulas, op_title
from xpgrad.viz.recording import BackwardRecord, Constant, identity, parents_of, record_of
from xpgrad.viz.scopes import Enclosure

SIGNS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "pow": "**"}


@dataclass(eq=False)
class Item:
    """An op, an input, or with `members` a box that opens. `kind` names its style."""

    title: str
    kind: str
    shape: str = ""
    value: Preview | str = ""
    gradient: Preview | str = ""
    detail: str = ""
    tip: str = ""
    sources: list[Item] = field(default_factory=list)
    members: list[Item] = field(default_factory=list)
    box: Item | None = field(default=None, repr=False)
    step: int | None = None  # the step of `viz.steps` that runs this op's backward rule
    known_at: int | None = None  # the step after which its gradient is complete
    partial_sums: list[Preview] = field(default_factory=list)  # of its gradient, before that step
    sum_key: int | None = None  # by which the script finds the partial sum to show
    number: int = 0  # an iteration's number, or a loop's count of iterations

    def add(self, *members: Item) -> None:
        for member in members:
            member.box = self
        self.members += members

    def lineage(self) -> list[Item]:
        """The boxes around the item, the outermost first, and then the item."""
        return [*self.box.lineage(), self] if self.box else [self]

    def contents(self) -> list[Item]:
        """The ops and inputs at any depth."""
        return [x for member in self.members for x in member.contents()] or [self]


def with_numbers(title: str, args: Any) -> str:
    """Text such as "a * 2" for an op with Python numbers as arguments, which get no boxes."""
    if not any(map(is_number, args)):
        return ""
    named = zip(itertools.cycle("abcdef"), args)
    spelled = [spell(x) if is_number(x) else name for name, x in named if x is not None]
    return f" {SIGNS[title]} ".join(spelled) if title in SIGNS else f"({', '.join(spelled)})"


def listed(titles: Iterable[str]) -> str:
    """As many of the distinct titles as fit on a line."""
    return textwrap.shorten(" ".join(dict.fromkeys(titles)), 30, placeholder=" …")


def shape_text(x: Any) -> str:
    return str(tuple(x.shape)) if x.shape else ""


class TapeDiagram:
    """The items for the nodes of a tape, inside `root`. `names` gives tensors their labels."""

    def __init__(
        self, nodes: list[Node], names: Mapping[str, Any], watched: BackwardRecord | None
    ) -> None:
        self.root = Item("graph", "module")
        self.items: dict[Node | Constant, Item] = {}
        tensors = [(name, x) for name, x in names.items() if isinstance(x, Tensor)]
        self.names = {identity(x): str(name) for name, x in reversed(tensors)}
        self._boxes: dict[Enclosure | None, Item] = {None: self.root}
        self._gradients = watched.gradients if watched else {}
        self._leaves: dict[Node, dict[Item, Item]] = {}  # a leaf has an item in each module
        self._read_in = {x: it.scope for n in nodes if (it := record_of(n)) for x in parents_of(n)}
        self._uses = Counter(parent for node in nodes for parent in parents_of(node))
        self.merged: set[Node] = set()  # ops that are drawn as part of the op before them
        for node in nodes:
            if node.op is not None and not self._merge(node):
                self._add_op(node)
        if nodes[-1].op is None:
            self._leaf(nodes[-1], None, self.root)

    def items_of(self, node: Node) -> list[Item]:
        return list(self._leaves[node].values()) if node.op is None else [self.items[node]]

    def label(self, source: Node | Constant) -> str:
        """The user's name for a value, if it has one."""
        if isinstance(source, Constant):
            return self.names.get(identity(source.array), source.variable)
        if _is_parameter(source):
            return source.note.name
        return self.names.get(source, source.note.variable if hasattr(source, "note") else "")

    def _box(self, scope: Enclosure | None) -> Item:
        if scope not in self._boxes:
            assert scope is not None
            title, detail = scope.name, scope.detail
            if not title or title.isdigit():
                title, detail = f"{detail} {title}".strip(), ""
            self._boxes[scope] = Item(title, scope.kind, detail=detail, number=scope.number)
            self._box(scope.parent).add(self._boxes[scope])
        return self._boxes[scope]

    def _item(self, node: Node, title: str, kind: str, preview: Preview | None) -> Item:
        shape = shape_text(node) or ("" if preview else "scalar")
        item = self.items[node] = Item(title, kind, shape, preview or "", tip=str(dtype_of(node)))
        item.gradient = self._gradients.get(node.order, "")
        return item

    def _op_item(self, node: Node, title: str) -> Item:
        name, kept = self.label(node), record_of(node)
        title = f"{name} = {title}" if name else title
        return self._item(node, title, "op", kept.out if kept else None)

    def _leaf(self, node: Node, preview: Preview | None, box: Item) -> Item:
        """A parameter shows once in each module that reads it, which spares many long arrows."""
        modules = [x for x in box.lineage() if x.kind == "module"]
        home, copies = modules[-1 if _is_parameter(node) else 0], self._leaves.setdefault(node, {})
        if home not in copies:
            copies[home] = self._item(node, self.label(node) or "leaf", "leaf", preview)
            home.add(copies[home])
        return copies[home]

    def _constant(self, constant: Constant) -> Item:
        if constant not in self.items:
            preview, title = constant.preview, self.label(constant) or "constant"
            self.items[constant] = Item(
                title, "constant", shape_text(preview), preview, tip=preview.type_text
            )
            self._box(constant.scope).add(self.items[constant])
        return self.items[constant]

    def _merge(self, node: Node) -> bool:
        """Leave out an op that changes no number, if it is the end of the call before it."""
        parents = [parent for parent in parents_of(node) if parent]
        if len(parents) != 1 or not _changes_nothing(node, parents[0]):
            return False
        (source,), kept = parents, record_of(node)
        item = self.items.get(source)
        if item is None or source.op is None or self._uses[source] > 1 or self.label(source):
            return False
        box = item.box.box if item.box and item.box.kind == "formula" else item.box
        if self._boxes.get(kept.scope if kept else None) not in (box, item.box):
            return False
        if (kept is None) != (record_of(source) is None):
            return False
        last = self._op_item(node, item.title)
        item.title, item.shape = last.title, last.shape
        item.value, item.gradient = last.value, last.gradient
        self.items[node] = item
        self.merged.add(node)
        return True

    def _add_op(self, node: Node) -> None:
        kept, parents = record_of(node), parents_of(node)
        is_cast_weight = node.op is convert and any(map(_is_parameter, parents))  # by autocast
        box = self._box(kept.scope if kept else self._read_in.get(node) if is_cast_weight else None)
        title = op_title(node.op, node.params, len(parents))
        item, args = self._op_item(node, title), kept.args if kept else [None] * len(parents)
        item.detail = with_numbers(title, args) if parents else "freed by backward()"
        if kept and title in ("slice", "write"):
            item.detail = formulas(node).forward.removeprefix("a, after ")
        if kept:  # show the file's name without its folder, since people share pictures
            item.tip += f"\n{Path(node.note.line.file).name}:{node.note.line.number}"
        for parent, arg in zip(parents, args, strict=False):
            if isinstance(arg, Constant):
                item.sources.append(self._constant(arg))
            elif parent is not None:
                source = self.items[parent] if parent.op else self._leaf(parent, arg, box)
                item.sources.append(source)
        box.add(item)


def _changes_nothing(node: Node, source: Node) -> bool:
    """Whether this is a loss's division by 1, or a reshape that at most drops reduced axes."""
    if node.op is divide and (kept := record_of(node)):
        count = kept.args[1]
        if isinstance(count, Constant) and count.preview.size == 1:
            count = count.preview.numbers.item()
        return count == 1 and node.shape == source.shape and _reduces(source)
    if node.op is not read or len(parents_of(node)) != 1:
        return False
    before, after = ([n for n in x.shape if n != 1] for x in (source, node))
    is_same = source.shape == node.shape or (before == after and _reduces(source))
    return is_same and all(type(step) is Reshape for step in node.params["path"])


def _reduces(node: Node) -> bool:
    """Whether this is a reduction, or the division or reshape that follows one."""
    if node.op in (divide, read) and (first := next(iter(parents_of(node)), None)):
        node = first
    return node.op is squared_distance or "axes" in (node.params or ())


def _is_parameter(node: Node) -> bool:
    return hasattr(node, "note") and bool(node.note.name)
