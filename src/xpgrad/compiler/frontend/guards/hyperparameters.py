"""The part of the walk that knows optimizers, schedulers, loss scales and random streams.

Their numbers change from call to call, so they are not guarded: a replay reads them anew. That is
right only while the step's own code cannot see them. Where it may, they are guarded as all else is.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from xpgrad.amp.scaler import GradScaler
from xpgrad.autodiff.modes import paused_below
from xpgrad.compiler.frontend.guards.code import visit_class
from xpgrad.compiler.frontend.guards.snapshots import DictSnapshot
from xpgrad.core.autocast import caster
from xpgrad.core.devices import default_device
from xpgrad.core.user_code import is_library, package_of
from xpgrad.optim.lr_scheduler import LRScheduler
from xpgrad.optim.optimizer import Optimizer
from xpgrad.tensors.generator import Generator, current_generator, default_generator

if TYPE_CHECKING:
    from xpgrad.compiler.frontend.guards.builder import GuardBuilder

PROGRESS = frozenset(
    ("last_epoch", "_step_count", "_last_lr", "get_last_lr", "get_lr", "T_cur", "T_i")
)


@dataclass
class RuntimeState:
    objects: dict[int, str] = field(default_factory=dict)  # by id, the variable of each
    groups: dict[int, str] = field(default_factory=dict)
    counts: dict[int, tuple[str, str, int]] = field(default_factory=dict)  # see `_state`
    dicts: set[int] = field(default_factory=set)
    changing: list[str] = field(default_factory=list)  # dicts to put back if a replay fails


def guard_context(walk: GuardBuilder) -> None:
    """What blocks around the call have set."""
    script, constant = walk.script, walk.script.constant
    script.require(f"{'not ' * (not paused_below.get())}paused_below.get()", "the grad mode")
    if (active := caster.get()) is None:
        script.require("caster.get() is None", "autocast")
    else:
        script.require(f"caster.get().targets == {constant(vars(active)['targets'])}", "autocast")
    device, wanted = script.let("default_device()"), constant(default_device())
    script.require(f"{device} is {wanted} or {device} == {wanted}", "the default device")
    name = constant(default_generator)
    walk.seen[id(default_generator)] = default_generator, name
    walk.live.objects[id(default_generator)] = name
    walk.visit(current_generator.get(), "current_generator.get()", "the random stream")


def visit(walk: GuardBuilder, x: Any, name: str, label: str) -> bool:
    """Guard the object if it is one of these, and say whether it was."""
    if isinstance(x, Optimizer):
        if _stepping(x) is not x:  # a wrapper is guarded as any object is
            walk.script.require(f"id({name}) == {id(x)}", label)
            return False
        visit_class(walk, type(x), is_called=False)
        _optimizer(walk, x, name, label)
    elif isinstance(x, LRScheduler) and _can_repeat(walk, x):
        _scheduler(walk, x, name, label)
    elif type(x) is GradScaler and walk.names.isdisjoint(("_scale", "_good_steps")):
        _with_live_keys(walk, x, name, label, {"_scale", "_good_steps"})
    elif type(x) is Generator:
        walk.live.objects[id(x)] = name
    else:
        return False
    return True


def _stepping(optimizer: Optimizer) -> Optimizer:
    """The optimizer that has the settings and the state: itself, or one that it wraps."""
    entries = vars(optimizer)
    return optimizer if "param_groups" in entries else entries.get("_optimizer", optimizer)


def _is_ours(x: Any, *methods: str) -> bool:
    found = (getattr(getattr(x, method, None), "__func__", None) for method in methods)
    return all(package_of(getattr(f, "__module__", None)) == "xpgrad" for f in found)


def _is_tunable(walk: GuardBuilder, optimizer: Optimizer) -> bool:
    """Whether only our own code reads the optimizer's settings."""
    dicts = map(id, (optimizer.param_groups, *optimizer.param_groups))
    is_hidden = "param_groups" not in walk.names and walk.pinned.isdisjoint(dicts)
    return is_hidden and bool(optimizer._tunable) and _is_ours(optimizer, "_call", "_update")


def _open(walk: GuardBuilder, x: Any, name: str, label: str, is_hidden: bool) -> Any:
    """Enter a dict or list of an optimizer. If the step has it too, the next walk will know."""
    if id(x) in walk.seen:
        walk.script.require(f"{name} is {walk.seen[id(x)][1]}", label)
        walk.pinned.update({id(x)} - walk.live.dicts)
        return False
    if not is_hidden or id(x) in walk.pinned:
        return walk.visit(x, name, label)
    walk.enter(x, name)
    walk.live.dicts.add(id(x))
    return True


def _optimizer(walk: GuardBuilder, optimizer: Optimizer, name: str, label: str) -> None:
    script, entries = walk.script, vars(optimizer)
    walk.live.objects[id(optimizer)] = name
    script.require(f"id({name}) == {id(optimizer)}", label)  # by which a GradScaler knows it
    items = dict(walk.open_dict(entries, script.let(f"{name}.__dict__"), label)[1])
    groups, where = optimizer.param_groups, f"{label}.param_groups"
    listed = items.pop("param_groups", None) or script.let(f"{name}.param_groups")
    if _open(walk, groups, listed, where, _is_tunable(walk, optimizer)):
        for i, group in enumerate(script.unpack(listed, len(groups), where)):
            if _open(walk, groups[i], group, f"{where}[{i}]", True):
                _group(walk, optimizer, groups[i], group, f"{where}[{i}]")
    state, where = items.pop("state", None) or script.let(f"{name}.state"), f"{label}.state"
    is_hidden = _is_ours(optimizer, "_call", "_update") and not _reads_counts(walk)
    if _open(walk, optimizer.state, state, where, is_hidden):
        counts: dict[int, str] = {}
        for key, item in walk.open_dict(optimizer.state, state, where)[1]:
            if _open(walk, optimizer.state[key], item, f"{where}[...]", True):
                _state(walk, optimizer.state[key], item, f"{where}[...]", counts)
    for key, item in items.items():
        if key != "defaults" or walk.is_named(key):
            walk.visit(entries[key], item, f"{label}.{key}")


def _reads_counts(walk: GuardBuilder) -> bool:
    return "state" in walk.names and '"step"' in walk.names


def _group(
    walk: GuardBuilder, optimizer: Optimizer, group: dict[str, Any], name: str, label: str
) -> None:
    place, items = walk.open_dict(group, name, label)
    walk.live.groups[id(group)] = name
    walk.live.changing.append(name)
    for key, item in items:
        if key not in optimizer._tunable:
            walk.visit(group[key], item, f"{label}[{key!r}]")
            continue
        place.live.add(key)
        if key == "momentum":  # without which there is no velocity
            walk.script.require(f"{'not ' * (not group[key])}{item}", f"{label}['momentum']")


def _state(
    walk: GuardBuilder, state: dict[str, Any], name: str, label: str, counts: dict[int, str]
) -> None:
    """Parameters whose counts of steps are equal share the numbers that follow from those."""
    place, items = walk.open_dict(state, name, label)
    for key, item in items:
        if key != "step" or type(count := state[key]) is not int:
            walk.visit(state[key], item, f"{label}[{key!r}]")
            continue
        place.live.add(key)
        if counts.setdefault(count, item) != item:
            walk.script.require(f"{item} == {counts[count]}", f"{label}['step']")
        walk.live.counts[id(state)] = name, counts[count], count


def _can_repeat(walk: GuardBuilder, scheduler: LRScheduler) -> bool:
    """Whether a replay may call its `step`, and through that a subclass's `get_lr`."""
    own = {key for c in type(scheduler).__mro__ if not is_library(c.__module__) for key in vars(c)}
    if not walk.names.isdisjoint(own):
        return False
    parts = getattr(scheduler, "_schedulers", ())
    is_hidden = walk.names.isdisjoint(PROGRESS) and _is_tunable(
        walk, _stepping(scheduler.optimizer)
    )
    return is_hidden and all(_is_ours(x, "step") for x in (scheduler, *parts))


def _scheduler(walk: GuardBuilder, scheduler: LRScheduler, name: str, label: str) -> None:
    followed = {"optimizer", "_schedulers", *walk.names}
    _with_live_keys(walk, scheduler, name, label, vars(scheduler).keys() - followed)


def _with_live_keys(walk: GuardBuilder, x: Any, name: str, label: str, live: Any) -> DictSnapshot:
    entries = walk.script.let(f"{name}.__dict__")
    place, items = walk.open_dict(vars(x), entries, label)
    place.live.update(live)
    walk.live.objects[id(x)] = name
    walk.live.changing.append(entries)
    for key, item in items:
        if key not in live:
            walk.visit(vars(x)[key], item, f"{label}.{key}")
    return place
