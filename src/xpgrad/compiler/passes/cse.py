"""Common subexpression elimination: a repeated instruction reuses the earlier result."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from xpgrad.compiler.passes.basic import rewrite
from xpgrad.compiler.passes.effects import communicates, overwritten
from xpgrad.core.adapters import Device
from xpgrad.core.graph import Graph, Instruction, Var
from xpgrad.ops.creation import full
from xpgrad.ops.view_steps import ViewStep


def share_repeats(graph: Graph) -> Graph:
    earlier: dict[Hashable, Instruction] = {}

    def rule(step: Instruction) -> Any:
        if step.op is full or overwritten(step):  # a shared result would need a copy to be written
            return [step]
        if communicates(step):
            return [step]
        first = earlier.setdefault((step.op, _key(step.args), _key(step.params)), step)
        return [step] if first is step else tuple(first.results)

    return rewrite(graph, rule)


def _key(setting: Any) -> Hashable:
    """A key for an argument. Unlike ==, it tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(setting, Var | Device | np.dtype):
        return setting
    if isinstance(setting, tuple | list):
        return tuple(map(_key, setting))
    if isinstance(setting, dict):
        return _key(list(setting.items()))
    if setting is None or isinstance(setting, int | float | complex | str | ViewStep):
        return repr(setting)
    return id(setting)
