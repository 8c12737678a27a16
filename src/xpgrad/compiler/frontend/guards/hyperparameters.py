"""Guards for optimizers, schedulers, loss scales and random generators.

Their numbers change from call to call, so a replay reads them afresh instead of guarding them. That
is right only if the step's own code cannot see the numbers. If it can, they get ordinary guards.
"""

import contextvars
from collections.abc import Set
from typing import Any

import numpy as np

from xpgrad.amp.scaler import GradScaler
from xpgrad.autodiff.modes import paused_below
from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.code import visit_class
from xpgrad.core import default_dtype
from xpgrad.core.autocast import caster
from xpgrad.core.devices import default_device
from xpgrad.core.user_code import is_library, package_of
from xpgrad.optim.lr_scheduler import LRScheduler
from xpgrad.optim.optimizer import Optimizer
from xpgrad.tensors.generator import Generator, current_generator, default_generator

PROGRESS = frozenset(
    ("last_epoch", "_step_count", "_last_lr", "get_last_lr", "get_lr", "T_cur", "T_i")
)


_context = contextvars.Context()
_context.run(np.seterr, all="ignore")
ERRSTATE = next(iter(_context))  # the context variable in which NumPy keeps its error settings


def guard_context(guards: Guards) -> None:
    """Guard the ambient settings: grad mode, autocast, device, dtype, errstate and generator."""
    script, constant = guards.script, guards.script.constant
    script.require(f"{'not ' * (not paused_below.get())}paused_below.get()", "the grad mode")
    if (active := caster.get()) is None:
        script.require("caster.get() is None", "autocast")
    else:
        script.require(f"caster.get().targets == {constant(vars(active)['targets'])}", "autocast")
    device, wanted = script.let("default_device()"), constant(default_device())
    script.require(f"{device} is {wanted} or {device} == {wanted}", "the default device")
    chosen = f"{constant(default_dtype)}.chosen"
    script.require(f"{chosen} is {constant(default_dtype.chosen)}", "the default dtype")
    before = default_device()
    guards.watched.append((lambda: default_device() == before, "it changes the default device"))
    is_same = f"{constant(ERRSTATE)}.get() is {constant(ERRSTATE.get())}"  # faster than geterr
    script.require(
        f"{is_same} or {constant(np.geterr)}() == {constant(np.geterr())}", "np.errstate"
    )
    name = constant(default_generator)
    guards.seen[id(default_generator)] = default_generator, name
    guards.runtime.objects[id(default_generator)] = name
    guards.visit(current_generator.get(), "current_generator.get()", "the random stream")


def visit(guards: Guards, x: Any, name: str, label: str) -> bool:
    """Guard `x` if it is an optimizer, scheduler, scaler or generator. Return whether it is."""
    if isinstance(x, Optimizer):
        if _inner_optimizer(x) is not x:  # a wrapper gets ordinary guards
            guards.script.require(f"id({name}) == {id(x)}", label)
            return False
        visit_class(guards, type(x), is_called=False)
        _optimizer(guards, x, name, label)
    elif isinstance(x, LRScheduler) and _can_repeat(guards, x):
        _scheduler(guards, x, name, label)
    elif type(x) is GradScaler and guards.names.isdisjoint(("_scale", "_good_steps")):
        _guard_except(guards, x, name, label, {"_scale", "_good_steps"})
    elif type(x) is Generator:
        guards.runtime.objects[id(x)] = name
    else:
        return False
    return True


def _inner_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside a wrapper such as a sharded optimizer, or else `optimizer` itself."""
    entries = vars(optimizer)
    return optimizer if "param_groups" in entries else entries.get("_optimizer", optimizer)


def _has_our_methods(x: Any, *methods: str) -> bool:
    found = (getattr(getattr(x, method, None), "__func__", None) for method in methods)
    return all(package_of(getattr(f, "__module__", None)) == "xpgrad" for f in found)


def _is_tunable(guards: Guards, optimizer: Optimizer) -> bool:
    """Whether only our own code reads the optimizer's settings."""
    dicts = map(id, (optimizer.param_groups, *optimizer.param_groups))
    is_hidden = "param_groups" not in guards.names and guards.pinned.isdisjoint(dicts)
    return (
        is_hidden and bool(optimizer._tunable) and _has_our_methods(optimizer, "_call", "_update")
    )


def _open(guards: Guards, x: Any, name: str, label: str, is_hidden: bool) -> bool:
    """Whether the caller is to guard this container's items. If the step can reach the container
    by another path, it is pinned, and the next pass guards it by value."""
    if id(x) in guards.seen:
        guards.script.require(f"{name} is {guards.seen[id(x)][1]}", label)
        guards.pinned.update({id(x)} - guards.runtime.dicts)
        return False
    if not is_hidden or id(x) in guards.pinned:
        guards.visit(x, name, label)
        return False
    guards.enter(x, name)
    guards.runtime.dicts.add(id(x))
    return True


def _optimizer(guards: Guards, optimizer: Optimizer, name: str, label: str) -> None:
    script, entries = guards.script, vars(optimizer)
    guards.runtime.objects[id(optimizer)] = name
    script.require(f"id({name}) == {id(optimizer)}", label)  # a GradScaler keys it by id
    items = dict(guards.open_dict(entries, script.let(f"{name}.__dict__"), label)[1])
    groups, where = optimizer.param_groups, f"{label}.param_groups"
    listed = items.pop("param_groups", None) or script.let(f"{name}.param_groups")
    if _open(guards, groups, listed, where, _is_tunable(guards, optimizer)):
        for i, group in enumerate(script.unpack(listed, len(groups), where)):
            if _open(guards, groups[i], group, f"{where}[{i}]", True):
                _group(guards, optimizer, groups[i], group, f"{where}[{i}]")
    state, where = items.pop("state", None) or script.let(f"{name}.state"), f"{label}.state"
    is_hidden = _has_our_methods(optimizer, "_call", "_update") and not _reads_counts(guards)
    if _open(guards, optimizer.state, state, where, is_hidden):
        counts: dict[int, str] = {}
        for key, item in guards.open_dict(optimizer.state, state, where)[1]:
            if _open(guards, optimizer.state[key], item, f"{where}[...]", True):
                _state(guards, optimizer.state[key], item, f"{where}[...]", counts)
    for key, item in items.items():
        if key != "defaults" or guards.is_named(key):
            guards.visit(entries[key], item, f"{label}.{key}")


def _reads_counts(guards: Guards) -> bool:
    return "state" in guards.names and '"step"' in guards.names


def _group(
    guards: Guards, optimizer: Optimizer, group: dict[str, Any], name: str, label: str
) -> None:
    snapshot, items = guards.open_dict(group, name, label)
    guards.runtime.groups[id(group)] = name
    guards.runtime.changing.append(name)
    for key, item in items:
        if key not in optimizer._tunable:
            guards.visit(group[key], item, f"{label}[{key!r}]")
            continue
        snapshot.runtime_keys.add(key)
        if key == "momentum":  # zero or not decides whether there is a velocity buffer
            guards.script.require(f"{'not ' * (not group[key])}{item}", f"{label}['momentum']")


def _state(
    guards: Guards, state: dict[str, Any], name: str, label: str, counts: dict[int, str]
) -> None:
    """Guard one parameter's state. Equal step counts share inputs, such as bias corrections."""
    snapshot, items = guards.open_dict(state, name, label)
    for key, item in items:
        if key != "step" or type(count := state[key]) is not int:
            if not guards.is_named("state"):
                guards.runtime.tensors.add(id(state[key]))
            guards.visit(state[key], item, f"{label}[{key!r}]")
            continue
        snapshot.runtime_keys.add(key)
        if counts.setdefault(count, item) != item:
            guards.script.require(f"{item} == {counts[count]}", f"{label}['step']")
        guards.runtime.counts[id(state)] = name, counts[count], count


def _can_repeat(guards: Guards, scheduler: LRScheduler) -> bool:
    """Whether a replay may simply call `scheduler.step()`, as the step reads none of its state."""
    own = {key for c in type(scheduler).__mro__ if not is_library(c.__module__) for key in vars(c)}
    if not guards.names.isdisjoint(own):
        return False
    parts = getattr(scheduler, "_schedulers", ())
    is_hidden = guards.names.isdisjoint(PROGRESS) and _is_tunable(
        guards, _inner_optimizer(scheduler.optimizer)
    )
    return is_hidden and all(_has_our_methods(x, "step") for x in (scheduler, *parts))


def _scheduler(guards: Guards, scheduler: LRScheduler, name: str, label: str) -> None:
    followed = {"optimizer", "_schedulers", *guards.names}
    _guard_except(guards, scheduler, name, label, vars(scheduler).keys() - followed)


def _guard_except(guards: Guards, x: Any, name: str, label: str, live: Set[str]) -> None:
    entries = guards.script.let(f"{name}.__dict__")
    snapshot, items = guards.open_dict(vars(x), entries, label)
    snapshot.runtime_keys.update(live)
    guards.runtime.objects[id(x)] = name
    guards.runtime.changing.append(entries)
    for key, item in items:
        if key not in live:
            guards.visit(vars(x)[key], item, f"{label}.{key}")
