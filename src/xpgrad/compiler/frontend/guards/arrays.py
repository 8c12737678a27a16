"""Guards for tensors and arrays. Tensors and array arguments become inputs of the graph."""

from typing import Any

import numpy as np

from xpgrad.compiler.frontend.guards.base import Guards
from xpgrad.compiler.frontend.guards.code import visit_class
from xpgrad.compiler.frontend.guards.overlap import overlaps
from xpgrad.compiler.frontend.guards.snapshots import (
    has_contents,
    host_copy,
)
from xpgrad.compiler.frontend.inputs import Slot, TensorInput, tape_node, unbox_cell
from xpgrad.compiler.frontend.python_source import Unguardable
from xpgrad.core.boxes import Array, Value, innermost
from xpgrad.core.dtypes import is_numeric
from xpgrad.core.user_code import is_library_class
from xpgrad.tensors.tensor import Tensor

TENSOR_STATE = frozenset({
    "_cell", "_view", "_strides", "_grad", "_frozen_leaf", "_is_mutable", "_is_weak_scalar",
    "_is_real",
})  # fmt: skip


def visit_array(guards: Guards, x: Array, name: str, label: str, is_argument: bool) -> None:
    script = guards.script
    is_usual = not isinstance(x, np.ndarray) or (
        type(x) in (np.ndarray, np.memmap) and is_numeric(x.dtype) and x.dtype.isnative
    )
    if is_usual and is_argument and id(x) not in guards.pinned:
        guards.enter(x, name)
        if type(x) is np.memmap:
            name = script.let(f"{name}.view({script.constant(np.ndarray)})")
        slot = Slot(np.asarray(x) if type(x) is np.memmap else x, None, label, name)
        guards.arguments[id(x)] = slot
        slot.guard(script)
        if isinstance(x, np.ndarray):  # the layout decides whether `ravel` gives a view
            layout = "flags.c_contiguous" if x.flags.c_contiguous else f"strides == {x.strides}"
            script.require(f"{name}.{layout}", f"the strides of {label}")
            for flag in guards.names & {"owndata", "writeable"}:  # a recorded tensor has both
                if not getattr(x.flags, flag):
                    raise Unguardable(f"it may read the {flag} flag of {label}")
                script.require(f"{name}.flags.{flag}", f"the flags of {label}")
        return
    guards.enter(x, name)
    guards.arrays.append((x, name))
    if not is_usual:
        if (state := guards.watch_state(x, f"it writes to {label}")) is None:
            raise Unguardable(f"the contents of {label} cannot be guarded")
        return script.require(f"fingerprint({name}) == {script.constant(state)}", label)
    contents = host_copy(x)
    script.require(f"has_contents({name}, {script.constant(contents)})", label)
    guards.watched.append(
        (lambda: has_contents(x, contents), f"it writes to the array {guards.located(label)}")
    )


def pin_shared_arguments(guards: Guards) -> None:
    """An argument that overlaps a closed-over array stays an array, so that both see all writes."""
    keys = list(guards.arguments)
    arrays = [x.array for x in guards.arguments.values()] + [x for x, _ in guards.arrays]
    for low, high in map(sorted, overlaps(arrays) if keys and guards.arrays else ()):
        if low < len(keys) <= high:
            guards.pinned.add(keys[low])


def visit_tensor(guards: Guards, x: Tensor, name: str, label: str) -> None:
    script, cell, view = guards.script, x._cell, x._view
    is_shared = id(cell) in guards.cells
    guards.seen[id(x)] = x, name
    if view is not None or is_shared:  # otherwise the guard on distinct cells covers it
        guards.mutable.append(name)
    x._borrow()
    unbox_cell(cell, view)
    script.require(f"{name}._view is {'not ' * bool(view)}None", f"whether {label} is a view")
    if is_shared:
        slot = guards.cells[id(cell)]
        script.require(f"{name}._cell is {slot.cell_name}", f"what {label} shares memory with")
    else:
        cell_name = script.let(f"{name}._cell")
        slot = guards.cells[id(cell)] = _slot(cell.value, label, f"{cell_name}.value")
        slot.cell, slot.cell_name, slot.version = cell, cell_name, cell.version
    if view is not None:  # the whole cell is guarded later, if the step writes to it
        slot = guards.views[id(x)] = _slot(view.alias, label, f"{name}._borrow()")
        slot.cell, slot.cell_name, slot.view = cell, guards.cells[id(cell)].cell_name, view
    slot.guard(script)
    is_internal = id(x) in guards.runtime.tensors and x._grad is None
    if x.ndim and not is_internal:
        test = f"== {x._strides}" if x._strides else "is None"
        script.require(f"{name}._strides {test}", f"the memory order of {label}")
    elif not x.ndim:
        script.require(f"{name}._is_mutable is {x._is_mutable}", label)
    extra = {key: value for key, value in vars(x).items() if key not in TENSOR_STATE}
    guards.tensors.append(TensorInput(x, name, slot, x._grad, extra, len(script.lines) - 1))
    if is_own_leaf(x, slot):
        watch = script.let(f"{slot.node_name}.watch")
        script.require(f"{watch}.receiver() is {name}", label)
        if hooks := slot.node.watch.hooks:  # type: ignore[union-attr]
            guards.visit(hooks, f"{watch}.hooks", f"the hooks of {label}")
        else:
            script.require(f"not {watch}.hooks", f"the hooks of {label}")
    if x._grad is not None and not guards.is_named("grad"):
        guards.runtime.tensors.add(id(x._grad))
    if not is_internal:
        guards.visit(x._grad, f"{name}._grad", f"{label}.grad")
    _visit_user_attributes(guards, x, name, label, extra)


def _visit_user_attributes(
    guards: Guards, x: Tensor, name: str, label: str, extra: dict[str, Any]
) -> None:
    script = guards.script
    if "id()" in guards.names and not label.startswith("argument") and x._is_mutable:
        script.require(
            f"{name}._grad is None and not {name}.requires_grad or id({name}) == {id(x)}", label
        )
    if not is_library_class(type(x)):
        visit_class(guards, type(x), is_called=False)
    if guards.is_reflective or "hasattr" in guards.names:
        keys = script.constant(set(extra))
        script.require(f"{name}.__dict__.keys() - {script.constant(TENSOR_STATE)} == {keys}", label)
    for key in filter(guards.is_named, extra):
        guards.visit(extra[key], f"{name}.__dict__[{script.constant(key)}]", f"{label}.{key}")


def _slot(value: Value, label: str, source: str) -> Slot:
    return Slot(innermost(value), tape_node(value), label, source)


def is_own_leaf(tensor: Tensor, slot: Slot) -> bool:
    watch = slot.node.watch if slot.node is not None and slot.node.op is None else None
    return watch is not None and watch.receiver is not None and watch.receiver() is tensor
