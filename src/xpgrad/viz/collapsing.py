"""Collapsing a large diagram into boxes that open on a click, and choosing what each one shows."""

import math
from dataclasses import dataclass, field

from xpgrad.viz.diagram import Item, listed

MAX_OPS = 24  # shown in one box; more are grouped into runs of consecutive ops
MAX_OUTSIDE = 8  # inputs, and outputs, that are drawn around an opened box


def prepare(root: Item) -> None:
    """Group long runs of ops, and give each box the shape, value and gradient of its result."""
    readers: dict[Item, list[Item]] = {}
    for item in root.contents():
        for source in item.sources:
            readers.setdefault(source, []).append(item)
    _collapse(root, readers)
    _describe(root, readers)


def _is_input(item: Item) -> bool:
    return item.kind in ("leaf", "constant")


def _collapse(box: Item, readers: dict[Item, list[Item]]) -> None:
    if len(ops := [x for x in box.members if not _is_input(x)]) == 1 and ops[0].kind == "formula":
        box.members.remove(ops[0])  # a layer that is one formula needs no second box
        for member in ops[0].members:
            box.add(member)
    for member in box.members:
        if member.members:
            _collapse(member, readers)
    _collapse_runs(box, readers, 1)


def _collapse_runs(box: Item, readers: dict[Item, list[Item]], first: int) -> None:
    ops, inputs = ([x for x in box.members if _is_input(x) == kind] for kind in (False, True))
    if len(ops) > MAX_OPS:
        length = max(MAX_OPS // 2, math.ceil(len(ops) / (MAX_OPS // 2)))
        box.members, runs = [], {}
        for start in range(0, len(ops), length):
            part = ops[start : start + length]
            title = f"steps {first + start} to {first + start + len(part) - 1}"
            run = Item(title, "run", detail=listed(x.title for x in part))
            box.add(run)
            runs[run] = first + start
            for member in part:
                run.add(member)
        depth = len(box.lineage())
        for item in inputs:  # an input that only one run reads is drawn inside that run
            homes = {x for reader in readers.get(item, ()) for x in reader.lineage()[depth:][:1]}
            (homes.pop() if len(homes) == 1 and homes <= runs.keys() else box).add(item)
        for run, start in runs.items():
            _collapse_runs(run, readers, start)
        inputs = [x for x in box.members if _is_input(x)]
    if len(inputs) > MAX_OPS:
        box.members = [x for x in box.members if not _is_input(x)]
        length = max(MAX_OPS, math.ceil(len(inputs) / MAX_OUTSIDE))
        for start in range(0, len(inputs), length):
            part = inputs[start : start + length]
            run = Item(f"{len(part)} inputs", "run", detail=listed(x.title for x in part))
            box.add(run)
            for member in part:
                run.add(member)
            _collapse_runs(run, readers, 1)


def _describe(box: Item, readers: dict[Item, list[Item]]) -> None:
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


@dataclass
class Scene:
    """What is shown when `box` is opened. Its inputs and consumers, `outside`, are drawn faint."""

    box: Item
    shown: list[Item] = field(default_factory=list)
    opened: list[Item] = field(default_factory=list)
    outside: list[Item] = field(default_factory=list)
    arrows: list[tuple[Item, Item]] = field(default_factory=list)


def scenes(root: Item, depth: int | None) -> list[Scene]:
    """The whole picture, and then one for each box that some earlier scene shows closed."""
    links: dict[Item, list[tuple[Item, Item]]] = {}  # the arrows that touch each box's contents
    for item in root.contents():
        for source in item.sources:
            for box in {*item.lineage()[:-1], *source.lineage()[:-1]}:
                links.setdefault(box, []).append((source, item))
    found = [_scene(root, depth, links)]
    for scene in found:
        found += [_scene(item, None, links) for item in scene.shown if item.members]
    return found


def _scene(box: Item, depth: int | None, links: dict[Item, list[tuple[Item, Item]]]) -> Scene:
    scene = Scene(box)
    _open(scene, box, depth)
    shown, around = set(scene.shown), set(box.lineage())

    def visible(item: Item) -> Item:
        lineage = item.lineage()
        if box in lineage:
            return next(x for x in lineage if x in shown)
        return next(x for x in lineage if x not in around)

    arrows = dict.fromkeys((visible(a), visible(b)) for a, b in links.get(box, ()))
    before = list(dict.fromkeys(a for a, _ in arrows if a not in shown))
    after = list(dict.fromkeys(b for _, b in arrows if b not in shown))
    merged_into: dict[Item, Item] = {}
    for items in (before, after):
        scene.outside += items[:MAX_OUTSIDE]
        if rest := items[MAX_OUTSIDE:]:
            scene.outside.append(Item(f"{len(rest)} more", "op"))
            merged_into |= dict.fromkeys(rest, scene.outside[-1])
    pairs = ((merged_into.get(a, a), merged_into.get(b, b)) for a, b in arrows if a is not b)
    scene.outside, scene.arrows = list(dict.fromkeys(scene.outside)), list(dict.fromkeys(pairs))
    return scene


def _open(scene: Scene, box: Item, depth: int | None) -> None:
    """With no `depth`, a module opens if it holds most of the box, and has modules of its own."""
    for item in box.members:
        if depth is None:
            is_nested = item.kind == "module" and any(x.kind == "module" for x in item.members)
            opens = is_nested and 2 * len(item.contents()) > len(box.contents())
            opens = opens and len(scene.opened) < 2
        else:
            opens = depth > 0 and bool(item.members) and item.kind != "run"
        if opens:
            scene.opened.append(item)
            _open(scene, item, None if depth is None else depth - 1)
        else:
            scene.shown.append(item)
