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

    def rule(instr: Instruction) -> Any:
        # Sharing a result that is later written to would cost a copy.
        if instr.op is full or overwritten(instr):
            return [instr]
        if communicates(instr):
            return [instr]
        first = earlier.setdefault((instr.op, _key(instr.args), _key(instr.params)), instr)
        return [instr] if first is instr else tuple(first.results)

    return rewrite(graph, rule)


def _key(setting: object) -> Hashable:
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
