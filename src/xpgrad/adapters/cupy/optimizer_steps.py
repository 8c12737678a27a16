"""Optimizer steps: one launch for all parameters that share a dtype and their settings."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from xpgrad.adapters.cupy import error_slot
from xpgrad.adapters.cupy.launch import (
    FLOATS,
    THREADS,
    WHOLE_PACKS,
    DeviceScalar,
    Kernel,
    blocks_for,
    value_and_address,
)
from xpgrad.adapters.cupy.operands import aligned, dense, empty, packs, widened
from xpgrad.core.adapters import ExtraKernel, Kernels
from xpgrad.core.boxes import Array, Value
from xpgrad.core.op import Op
from xpgrad.ops import optimizer_steps
from xpgrad.ops.sparse import ROW_UPDATES

MAX_TENSORS, STATES, CHUNK = 500, 3, 8192  # as in optimizer_steps.cu
TENSORS = np.dtype([("at", np.int64, (MAX_TENSORS, STATES + 5))])
SETTINGS = np.dtype([("at", np.float64, 8), ("stored", np.uint64, 8)])
RULES: dict[Op, tuple[str, int]] = {  # each op's struct, and how many arrays of state it has
    optimizer_steps.sgd_update: ("Sgd", 1),
    optimizer_steps.adam_update: ("Adam", 3),
    optimizer_steps.adamax_update: ("Adamax", 2),
    optimizer_steps.rmsprop_update: ("Rmsprop", 3),
    optimizer_steps.adagrad_update: ("Adagrad", 1),
    optimizer_steps.adadelta_update: ("Adadelta", 2),
}
UPDATE = Kernel("optimizer_steps.cu", "update", [rule for rule, _ in RULES.values()], WHOLE_PACKS)
ROW_RULES: dict[Op, tuple[str, int]] = {op: RULES[op.step] for op in ROW_UPDATES}
UPDATE_ROWS = Kernel(
    "optimizer_steps.cu", "update_rows", [x for x, _ in ROW_RULES.values()], FLOATS
)


def update_many(
    rule: str, states: int, calls: Sequence[Sequence[Value]], in_place: Sequence[bool] = (),
    **flags: bool,
) -> list[tuple[Array, ...]]:  # fmt: skip
    """Run an update op for each tuple of arguments in `calls`, whose arrays share one GPU.

    `in_place` says for each call whether it may overwrite its parameter.
    """
    import cupy

    results, alike = [], defaultdict(list)
    with cupy.cuda.Device(calls[0][0].data.device_id):
        for call, overwrites in itertools.zip_longest(calls, in_place):
            arrays = [*map(aligned, call[:2]), *widened(call[0], *call[2 : 2 + states])]
            arrays.insert(0, arrays[0] if overwrites else empty(call[0]))
            results.append((arrays[0], *arrays[3:]))
            if call[0].size:
                alike[call[0].dtype, *call[2 + states :], *flags.values()].append(arrays)
        for (_, *settings), tensors in alike.items():
            for start in range(0, len(tensors), MAX_TENSORS):
                _launch(rule, tensors[start : start + MAX_TENSORS], settings)
    return results


def _launch(rule: str, tensors: list[list[Array]], numbers: list[float | DeviceScalar]) -> None:
    rows, blocks, absent = [], 0, [0] * (3 + STATES - len(tensors[0]))
    for arrays in tensors:
        size = arrays[0].size
        rows.append([0 if x is None else x.data.ptr for x in arrays] + absent + [size, blocks])
        blocks += -(-size // CHUNK)
    table, model = np.zeros(1, TENSORS), tensors[0][0]
    table["at"][0, : len(rows)] = rows
    args = (table, len(rows), _settings(numbers), error_slot.slot(model))
    UPDATE[rule, *packs(model)]((blocks,), (THREADS,), args)


def _settings(numbers: Sequence[float | DeviceScalar]) -> np.ndarray:
    settings = np.zeros(1, SETTINGS)
    for k, number in enumerate(numbers):
        settings["at"][0, k], settings["stored"][0, k] = value_and_address(number)
    return settings


def update_rows(
    rule: str, states: int, calls: Sequence[Sequence[Value]], in_place: Sequence[bool] = (),
    **flags: bool,
) -> list[tuple[Array, ...]]:  # fmt: skip
    """`update_many` for sparse gradients, with a launch for each table. It is always in place."""
    import cupy

    results = []
    with cupy.cuda.Device(calls[0][0].data.device_id):
        for table, values, rows, *rest in calls:
            table, state = dense(table), widened(table, *rest[:states])
            results.append((table, *state))
            if values.size:
                arrays = table, dense(values), dense(rows), *state, *[None] * (STATES - states)
                settings = _settings([*rest[states:], *flags.values()])
                args = (*arrays, values.size, table.shape[1], settings, error_slot.slot(table))
                UPDATE_ROWS[rule, table.dtype]((blocks_for(values.size),), (THREADS,), args)
    return results


KERNELS: Kernels = {
    ExtraKernel(op, "many"): partial(update, *rule)
    for update, rules in ((update_many, RULES), (update_rows, ROW_RULES))
    for op, rule in rules.items()
}
