"""Collapsing a large diagram into boxes that open on a click, and loops into one iteration."""

import math
from collections.abc import Iterator

import numpy as np

from xpgrad.viz.array_preview import MAX_LISTED
from xpgrad.viz.diagram import Item, listed

MANY = 24  # ops or inputs in one box
MAX_BOXES = 1000  # side by side, beyond which Graphviz takes minutes
MAX_PERIOD, MAX_ITERATIONS, MAX_WEIGHT = 500, 250, 8000

Readers = dict[Item, list[Item]]


def prepare(root: Item, iteration: int | None) -> None:
    """Settle what is a loop, and give each box the shape, value and gradient of its result."""
    readers: Readers = {}
    for item in root.contents():
        for source in item.sources:
            readers.setdefault(source, []).append(item)
    _collapse(root, readers)
    _describe(root, readers)
    # An op weighs more if it has many numbers to show.
    weight = sum(1 + min(getattr(x.value, "size", 0), MAX_LISTED) / 12 for x in root.contents())
    _offer(root, MAX_WEIGHT / weight, iteration)


def _is_input(item: Item) -> bool:
    return item.kind in ("leaf", "constant")


def _unrolled(members: list[Item]) -> Iterator[Item]:
    """The members, without the boxes of very short loops and of loops over a model's layers."""
    for item in members:
        if item.kind != "loop":
            yield item
            continue
        calls = {tuple(x.title for x in it.members if x.kind == "module") for it in item.members}
        if len(item.members) < 3 or len(item.contents()) < 6 or len(calls) == len(item.members):
            yield from _unrolled([x for it in item.members for x in it.members])
        else:
            yield item


def _with_repeats(ops: list[Item]) -> list[Item]:
    """Make a loop of the longest stretch that repeats exactly, as in recursion or in a solver."""
    if len(ops) <= MANY:
        return ops
    seen: dict[object, int] = {}
    kinds = np.array([seen.setdefault((x.title.split(" = ")[-1], x.shape), len(seen)) for x in ops])
    start = period = length = 0
    for shift in range(1, min(len(ops) // 3, MAX_PERIOD) + 1):
        ends = np.flatnonzero(np.r_[True, kinds[shift:] != kinds[:-shift], True])
        longest = np.diff(ends).argmax()
        count = int(ends[longest + 1] - ends[longest] - 1) // shift + 1
        if count >= 3 and count * shift > length:
            start, period, length = int(ends[longest]), shift, count * shift
    if length < MANY // 2:
        return ops
    loop = Item("repeated", "loop", number=length // period)
    for number, first in enumerate(range(start, start + length, period), 1):
        loop.add(Item(f"iteration {number}", "iteration", number=number))
        loop.members[-1].add(*ops[first : first + period])
    return [*_with_repeats(ops[:start]), loop, *_with_repeats(ops[start + length :])]


def _collapse(box: Item, readers: Readers) -> None:
    members = list(_unrolled(box.members))
    if len(ops := [x for x in members if not _is_input(x)]) == 1 and ops[0].kind == "formula":
        members.remove(ops[0])  # a layer that is one formula needs no second box
        members += ops[0].members
    box.members, inputs, depth = [], [], len(box.lineage())
    box.add(*_with_repeats([x for x in members if not _is_input(x)]))
    if len(box.members) > MAX_BOXES:
        raise ValueError(
            f"The picture would have {len(box.members):,} ops side by side, and the limit is "
            f"{MAX_BOXES:,}. Compute inside `with xg.viz.record():`, where loops are drawn once."
        )
    for item in filter(_is_input, members):  # a constant of one iteration is drawn inside it
        homes = {x for reader in readers.get(item, ()) for x in reader.lineage()[depth:][:2][-1:]}
        if item.kind == "constant" and len(homes) == 1 and (x := homes.pop()).kind == "iteration":
            x.add(item)
        else:
            inputs.append(item)
    for member in box.members:
        for inner in member.members if member.kind == "loop" else [member] * bool(member.members):
            _collapse(inner, readers)
    _add_inputs(box, inputs)


def _add_inputs(box: Item, inputs: list[Item]) -> None:
    if len(inputs) <= MANY:
        return box.add(*inputs)
    length = max(MANY, math.ceil(len(inputs) / 8))
    for part in (inputs[start : start + length] for start in range(0, len(inputs), length)):
        box.add(Item(f"{len(part)} inputs", "inputs", detail=listed(x.title for x in part)))
        _add_inputs(box.members[-1], part)


def _describe(box: Item, readers: Readers) -> None:
    for member in box.members:
        if member.members:
            _describe(member, readers)
    inside = set(contents := box.contents())
    results = [x for x in contents if x not in readers or not inside.issuperset(readers[x])]
    if len(results) == 1:
        (out,) = results
        box.shape, box.value, box.gradient = out.shape, out.value, out.gradient
        box.known_at = out.known_at
    count = sum(not _is_input(x) for x in contents)
    box.tip = f"{count} op{'' if count == 1 else 's'}: click to open"


def _offer(box: Item, share: float, iteration: int | None) -> None:
    """Keep this share of each loop's iterations, evenly spread, so that the page stays small."""
    if box.kind == "loop":
        total = len(box.members)
        count = min(max(3, int(share * total)), total, MAX_ITERATIONS)
        kept = set(np.linspace(0, total - 1, count).round().tolist())
        box.members = [x for i, x in enumerate(box.members) if i in kept or x.number == iteration]
        share *= total / count
    for member in box.members:
        _offer(member, share, iteration)
