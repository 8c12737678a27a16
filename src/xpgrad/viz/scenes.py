"""The views of a diagram: one for each box that opens, and one for each iteration of a loop."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field, replace

from xpgrad.viz.collapsing import prepare
from xpgrad.viz.diagram import Item

MAX_OUTSIDE = 8  # inputs, and outputs, that are drawn around an opened box or an iteration
CROWDED = 80  # boxes in one scene

Links = list[tuple[Item, Item]]  # each from a value to an op that reads it


@dataclass(eq=False)
class Scene:
    """What is shown when `box` is opened. Its inputs and consumers, `outside`, are drawn faint."""

    box: Item
    chosen: dict[Item, Item]  # the iteration that each open loop shows
    focus: Item  # the box, or the iteration for which the scene was made
    shown: list[Item] = field(default_factory=list)
    opened: dict[Item, list[Item]] = field(default_factory=dict)  # with the members to draw
    outside: list[Item] = field(default_factory=list)
    arrows: Links = field(default_factory=list)
    leads_to: dict[Item, Item] = field(default_factory=dict)  # the iteration that a click shows

    @property
    def members(self) -> list[Item]:
        return [self.box] if self.box.kind == "loop" else self.box.members

    def visible(self, item: Item) -> Item:
        """The item, or the box around it that is closed here."""
        around = self.box.lineage()
        return next(x for x in item.lineage() if x not in around and not self._is_open(x))

    def _is_open(self, box: Item) -> bool:
        return box in self.opened or (box.box is not None and self.chosen.get(box.box) is box)


class Scenes(list[Scene]):
    """The whole picture first. Loops start at `iteration`, where -1 means the last."""

    def __init__(self, root: Item, depth: int | None, iteration: int | None) -> None:
        ops = root.contents()
        prepare(root, iteration)
        self._iteration = iteration
        self._links: dict[Item, Links] = {}  # those that touch each box's contents
        for item in ops:
            for source in item.sources:
                for box in {*item.lineage()[:-1], *source.lineage()[:-1]}:
                    self._links.setdefault(box, []).append((source, item))
        boxes = {root: depth}
        while boxes:
            for scene in self._add(*boxes.popitem()):
                boxes |= {x: None for x in own_items(scene) if x.members}
        numbers = {x.focus.number for x in self if x.focus.kind == "iteration"}
        if iteration not in (None, -1, *numbers):
            known = f"1 to {max(numbers)}" if numbers else "none"
            raise ValueError(f"No loop has an iteration {iteration!r}. This graph has {known}.")

    def _add(self, box: Item, depth: int | None) -> list[Scene]:
        first = Scene(box, {}, box)
        self._open(first, first.members, box, depth)
        # Many iterations repeat a link between the same two boxes. Keep its first and last copy.
        ends: dict[tuple[Item, ...], Links] = {}
        for link in self._links.get(box, ()):
            a, b = (_around_loops(first, x) for x in link)
            if a is not b:
                ends.setdefault((a, b), [link, link])[1] = link
        found = [first]
        for loop in first.chosen:
            for iteration in loop.members:
                found.append(Scene(box, first.chosen | {loop: iteration}, iteration))
                self._open(found[-1], first.members, box, depth)
        for scene in found:
            inner = [link for each in scene.chosen.values() for link in self._links.get(each, ())]
            # An input that this iteration reads needs no arrow to the other iterations.
            read = {tuple(_around_loops(first, x) for x in link) for link in inner}
            needed = [pair for pair in ends if pair not in read or pair[1] not in scene.chosen]
            _connect(scene, inner + [link for pair in needed for link in ends[pair]])
        self += found
        return found

    def _open(self, scene: Scene, members: list[Item], box: Item, depth: int | None) -> None:
        """With no `depth`, a module opens if it holds most of the box, and has modules itself."""
        for item in members:
            if item.kind == "loop":
                opens = depth != 0 and sum(x.kind == "loop" for x in scene.opened) < 3
                opens = opens and len(members) <= CROWDED  # each iteration redraws its neighbours
            elif depth is None:
                is_nested = item.kind == "module" and any(x.kind == "module" for x in item.members)
                opens = is_nested and len(scene.opened) < 2
                opens = opens and 2 * len(item.contents()) > len(box.contents())
            else:
                opens = depth > 0 and bool(item.members) and item.kind != "inputs"
            if not opens:
                scene.shown.append(item)
            elif item.kind == "loop":
                if item not in scene.chosen:
                    scene.chosen[item] = self._starting_iteration(item)
                scene.opened[item] = list(scene.chosen[item].members)
                scene.shown += scene.opened[item]
            else:
                scene.opened[item] = item.members
                self._open(scene, item.members, item, None if depth is None else depth - 1)

    def _starting_iteration(self, loop: Item) -> Item:
        """By default the first of the usual size: an early one may have only constants to add."""
        if self._iteration is not None:
            return next((x for x in loop.members if x.number == self._iteration), loop.members[-1])
        usual = statistics.mode(len(x.members) for x in loop.members)
        return next(x for x in loop.members if len(x.members) == usual)


def own_items(scene: Scene) -> list[Item]:
    """The items in this scene. One inside a loop counts only in the scene of its iteration."""
    if scene.focus.kind == "iteration":
        return scene.focus.members
    in_loops = {x for loop in scene.chosen for x in scene.opened[loop]}
    return [x for x in scene.shown if x not in in_loops]


def _around_loops(scene: Scene, item: Item) -> Item:
    seen = scene.visible(item)
    return next((x for x in seen.lineage() if x in scene.chosen), seen)


def _connect(scene: Scene, links: Links) -> None:
    """Draw the links. A loop's other iterations become two boxes, before and after its body."""
    others: dict[tuple[Item, bool], Item] = {}
    carried: dict[Item, Item] = {}  # the values that come from earlier iterations

    def add(loop: Item, item: Item) -> Item:
        scene.opened[loop].append(item)
        scene.shown.append(item)
        return item

    for loop, now in scene.chosen.items():
        at = loop.members.index(now)
        for step, first, last in ((-1, 1, now.number - 1), (1, now.number + 1, loop.number)):
            if 0 <= at + step < len(loop.members):
                title = f"iterations {first} to {last}" if first < last else f"iteration {first}"
                result = loop.value if step > 0 else ""  # which may show nowhere else
                others[loop, step > 0] = add(loop, Item(title, "others", value=result))
                scene.leads_to[scene.shown[-1]] = loop.members[at + step]

    def drawn(item: Item) -> Item:
        seen = scene.visible(item)
        if seen.box not in scene.chosen:
            return seen
        return others[seen.box, seen.number > scene.chosen[seen.box].number]

    arrows = []
    for source, reader in links:
        a, b = drawn(source), drawn(reader)
        around = scene.visible(source).box
        if around in scene.chosen and b.box is scene.chosen[around]:
            if source not in carried and len(carried) < MAX_OUTSIDE:
                title = source.title.partition(" = ")[0]
                copy = replace(source, title=title, kind="carried", detail="", step=None)
                carried[source] = add(around, copy)
                arrows.append((a, copy))
            a = carried.get(source, a)
        arrows.append((a, b))
    _add_arrows(scene, arrows)


def _add_arrows(scene: Scene, arrows: Links) -> None:
    shown = set(scene.shown)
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
