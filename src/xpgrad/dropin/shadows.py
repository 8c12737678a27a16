"""Shadows: tensors that hold a plain array's contents from its first traced write on.

`np.zeros(n)` stays an ndarray, with its identity, its views and its other owners. Lifted code
looks up the shadow at each use, and so keeps the derivatives. Each write to the shadow is copied
into the array, which therefore always holds what the plain function would have put there.
"""

import copy
import gc
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from xpgrad.autodiff.batching import BatchBox, BatchTrace
from xpgrad.autodiff.forward import ForwardTrace
from xpgrad.autodiff.modes import paused_below, running
from xpgrad.autodiff.reverse import TAPE, ReverseTrace
from xpgrad.core.boxes import Box, Trace, Value, innermost
from xpgrad.core.devices import host
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.user_code import user_line
from xpgrad.dropin.numpy.operands import map_tensors
from xpgrad.dropin.strided_views import strided
from xpgrad.dropin.unwrapping import ATOMS, CONTAINERS, concrete_value, is_traced
from xpgrad.ops.creation import to_device
from xpgrad.ops.indexing import Cell, read
from xpgrad.ops.view_steps import Path, Reshape, Slice
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.numpy_bridge import lifted_call
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor, wrap_mutable

MAX_VIEWS_KEPT = 32

SHADOWS: dict[int, "Shadow"] = {}  # by the id of the array that owns the memory

# Operands and containers for which lifted code skips its hooks. ndarray is one of them only while
# there is no shadow, and so is defaultdict, whose factory may read the array.
PLAIN_OPERANDS = {*ATOMS, np.ndarray}
PLAIN_CONTAINERS = {*CONTAINERS, np.ndarray}

# Callbacks for when SHADOWS stops being empty, and for when `release` leaves it empty.
ON_FIRST_SHADOW: list[Callable[[], None]] = []
ON_LAST_RELEASE: list[Callable[[], None]] = []
SHADOWS_LOCK = threading.RLock()  # held while these callbacks run, and the sets above change


class _MirroredCell(Cell):
    """A cell that copies each write into an ndarray, if its values are in the host's memory."""

    __slots__ = ("root", "written")
    root: "weakref.ref[np.ndarray]"
    written: tuple[Path, Sequence[Value]]

    def write(
        self, update: Value, path: Path, indices: Sequence[Value] = (), add: bool = False
    ) -> None:
        self.written = path, indices
        try:
            super().write(update, path, indices, add)  # which calls `replace`
        finally:
            self.written = (), ()

    def replace(self, value: Value, exclusive: bool = False) -> None:
        super().replace(value, exclusive)
        if (root := self.root()) is None or (source := host_numbers(value)) is None:
            return
        target, (path, indices) = root.ravel("K").reshape(source.shape), self.written
        for step in path:
            if type(step) is Reshape and not np.may_share_memory(step.take(np, target), target):
                indices = ()  # a write to that copy would be lost, so all of `target` is written
                break
            target, source = step.take(np, target), step.take(np, source)
        key: Any = (*map(host_numbers, indices), ...)
        target[key] = source[key]


def host_numbers(value: Value) -> Any:
    """Unbox a value to its ndarray, or None. Of a vmap batch, take the last example."""
    examples = 0
    while isinstance(value, Box):
        examples, value = examples + isinstance(value, BatchBox), value.value
    if not isinstance(value, np.ndarray | np.generic) or not value.size:
        return None
    last: Any = (*[-1] * examples, ...)
    return np.asarray(value)[last]


class Shadow:
    def __init__(self, root: np.ndarray, value: Tensor) -> None:
        memory = root.transpose(np.argsort([-stride for stride in root.strides], stable=True))
        if not memory.flags.c_contiguous or root.dtype.char not in "fdFD":
            raise _cannot_hold(f"a part of an array of {root.dtype}, with strides {root.strides}")
        self.pass_to(strip_finished_traces(value._cell.value))
        self.is_whole = memory.strides == root.strides and memory.shape == root.shape
        self.views: dict[Hashable, Tensor] = {}
        self.address, self.shape, self.dtype = _address(root), root.shape, root.dtype
        self.thread, key = threading.get_ident(), id(root)
        self.root = weakref.ref(root, lambda _: SHADOWS.pop(key, None))
        # An array that does not own its memory, as for a mapped file, is kept alive here.
        self.borrowed = None if root.flags.owndata else root
        self.tensor = wrap_mutable(None)
        self.tensor._cell = cell = _MirroredCell(to_device(np.array(memory), value.device))
        self.tensor._is_real, cell.root, cell.written = False, self.root, ((), ())
        with SHADOWS_LOCK:
            SHADOWS[key] = self
            PLAIN_OPERANDS.discard(np.ndarray)
            PLAIN_CONTAINERS.difference_update((np.ndarray, defaultdict))
            for callback in ON_FIRST_SHADOW if len(SHADOWS) == 1 else ():
                callback()

    def pass_to(self, box: Box) -> None:
        """A shadow is released when its transform ends. The tape never ends, so its shadows are
        released when the outermost lifted call returns."""
        self.owner = lifted_call.get() if box.trace is TAPE else box.trace
        if self.owner is None:
            raise _cannot_hold("a plain array, outside the thread of the lifted call")
        if box.trace is not TAPE:
            box.trace.on_finish = release

    def view(self, array: np.ndarray) -> Tensor:
        """The part of the shadow that `array` shows."""
        if self.is_whole and array is self.root() and array.shape == self.shape:
            return self.tensor
        if array.dtype != self.dtype or type(array) not in (np.ndarray, np.memmap):
            raise _cannot_hold(f"an array that is also viewed as {type(array)} of {array.dtype}")
        is_traced = isinstance(self.tensor._cell.value, Box)  # a traced view depends on grad mode
        layout = _address(array), array.shape, array.strides, is_traced, paused_below.get()
        if layout not in self.views:
            if len(self.views) >= MAX_VIEWS_KEPT:
                self.views.clear()
            offset = (layout[0] - self.address) // array.itemsize
            strides = [stride // array.itemsize for stride in array.strides]
            flat = self.tensor if self.tensor.ndim == 1 else self.tensor.reshape(-1)
            self.views[layout] = strided(flat, offset, array.shape, strides)
            self.views[layout]._is_real = False
        return self.views[layout]

    def end(self, root: np.ndarray, value: Value) -> bool:
        """Detach the shadow from its array. Gives False if other code has written to the array."""
        del SHADOWS[id(root)]
        cell: Any = self.tensor._cell
        cell.root, memory = lambda: None, root.ravel("K")
        if (numbers := host_numbers(value)) is not None:
            return np.array_equal(memory, numbers.ravel(), equal_nan=True)
        if self.tensor.device != host():
            memory[:] = np.ravel(to_device(innermost(value), host()))
        return True


def _cannot_hold(place: str) -> Exception:
    return sticky(
        GradientError(
            f"At {user_line()}: a value that is being differentiated cannot be kept in {place}. "
            "Use an ordinary array of floats."
        )
    )


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def root_of(array: np.ndarray) -> np.ndarray:
    """The array that owns the memory. Between it and a view there may be other objects."""
    base = array.base
    while base is not None:
        if isinstance(base, np.ndarray):
            array = base
        inner = base.obj if type(base) is memoryview else getattr(base, "base", None)
        base = None if inner is base else inner  # a Cython array is its own base
    return array


def shadow_or_self(x: Any) -> Any:
    """The tensor that holds an array's contents, if one does. Anything else is left as it is."""
    if SHADOWS and isinstance(x, np.ndarray):
        x = referent(x) if type(x) is weakref.ProxyType else x
        root = x if x.base is None else root_of(x)
        if (shadow := SHADOWS.get(id(root))) is not None and x.size:
            return shadow.view(x)
        if root.base is not None and any(_overlap(root, s.borrowed) for s in [*SHADOWS.values()]):
            raise _cannot_hold("a buffer or a file that has been opened as two separate arrays")
    return x


def referent(proxy: Any) -> Any:
    """The object behind a `weakref.proxy`, found through a bound method or a class's bases."""
    return proxy.__mro__[0] if isinstance(proxy, type) else proxy.__sizeof__.__self__


def _overlap(a: np.ndarray, b: Any) -> bool:
    if isinstance(a, np.memmap) and isinstance(b, np.memmap) and a.filename == b.filename:
        return a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes
    return b is not None and np.may_share_memory(a, b)


def writable(array: np.ndarray, value: Tensor) -> Any:
    """Find or make the shadow of `array`, so that the traced `value` can be written to it."""
    if not array.flags.writeable:
        raise ValueError("assignment destination is read-only")
    if (target := shadow_or_self(array)) is not array:
        return target
    if not array.size:
        return wrap_mutable(to_device(np.array(array), value.device))
    if type(array) not in (np.ndarray, np.memmap):
        raise _cannot_hold(f"a {type(array).__name__}")
    return Shadow(root_of(array), value).view(array)


def destination(target: Any, value: Any) -> tuple[Any, Any]:
    """The target and the value to use for `target[...] = value`, so that derivatives are kept."""
    if type(value) in ATOMS:
        return shadow_or_self(target), value
    if target.dtype.kind not in "biufc":
        return target, value
    value, tensors = find_tensors(value)
    traced = next(filter(is_traced, tensors), None)
    if isinstance(target, np.ndarray):
        is_kept = traced is not None and target.dtype.kind in "fc"
        target = (
            writable(target, traced) if traced is not None and is_kept else shadow_or_self(target)
        )
    if isinstance(target, np.ndarray):
        return target, map_tensors(concrete_value, value) if tensors else value
    return target, asarray(value, device=target.device) if type(value) is np.ndarray else value


def find_tensors(item: Any) -> tuple[Any, list[Tensor]]:
    """Nested sequences with shadows in place of their arrays, and all the tensors in them."""
    tensors: list[Tensor] = []
    return _gather(item, tensors), tensors


def _gather(item: Any, tensors: list[Tensor]) -> Any:
    if type(item) in ATOMS:
        return item
    if isinstance(item, Tensor):
        tensors.append(item)
        return item
    if isinstance(item, np.ndarray):
        if item.dtype.kind == "O" and any(isinstance(x, Tensor) for x in item.flat):
            return _gather(item.tolist(), tensors)
        return item if (shadow := shadow_or_self(item)) is item else _gather(shadow, tensors)
    if isinstance(item, list | tuple | deque) and not ATOMS.issuperset(map(type, item)):
        count = len(tensors)
        parts = [_gather(part, tensors) for part in item]
        if len(tensors) > count:
            return tuple(parts) if isinstance(item, tuple) else parts
    return item


def with_shadows(tree: Any, seen: dict[int, Any] | None = None, depth: int = 0) -> Any:
    """Tuples, lists and dicts with shadows in place of their arrays, for code that has no hooks."""
    if not SHADOWS or depth > 64 or not isinstance(tree, tuple | list | dict):
        return shadow_or_self(tree)
    if ATOMS.issuperset(map(type, tree.values() if isinstance(tree, dict) else tree)):
        return tree
    seen = {} if seen is None else seen
    if id(tree) not in seen:  # a container may be held twice, or hold itself
        seen[id(tree)] = tree, tree  # the original is kept, so that its id stays taken
        old = dict(tree.items() if isinstance(tree, dict) else enumerate(tree))
        new = {key: with_shadows(item, seen, depth + 1) for key, item in old.items()}
        if any(new[key] is not item for key, item in old.items()):
            seen[id(tree)] = tree, _with_items(tree, new)
    return seen[id(tree)][1]


def _with_items(tree: Any, new: dict[Any, Any]) -> Any:
    if isinstance(tree, tuple):
        return getattr(type(tree), "_make", tuple)(new.values())
    tree = copy.copy(tree)
    for key, item in new.items():
        tree[key] = item
    return tree


def drop_abandoned() -> None:
    """Forget this thread's shadows of calls that Ctrl-C stopped before they could be released."""
    for key, shadow in list(SHADOWS.items()):
        owner = shadow.owner
        has_ended = not isinstance(owner, Trace) or owner.finished
        if type(owner) in (ReverseTrace, ForwardTrace, BatchTrace):
            has_ended = has_ended or owner not in running.get()
        if has_ended and shadow.thread == threading.get_ident():
            SHADOWS.pop(key, None)


def release(owner: Trace | object, failed: bool) -> None:
    """End the shadows of a trace, or of a lifted call, or pass them to a trace further out."""
    mine = [shadow for shadow in list(SHADOWS.values()) if shadow.owner is owner]
    ending = [(shadow, _outliving(shadow.tensor._share())) for shadow in mine]
    if any(TAPE.owns(value) and not _is_passed_on(value, owner) for _, value in ending):
        gc.collect()  # arrays that only garbage refers to lose nothing
    faults = []
    for shadow, value in ending:
        if (root := shadow.root()) is None:
            continue
        if _is_passed_on(value, owner):
            Cell.replace(shadow.tensor._cell, value)
            shadow.pass_to(value)
        elif not shadow.end(root, value):
            faults.append("was also written to by code that is not lifted")
        elif isinstance(value, Box):
            faults.append(
                "outlives the lifted call, and would lose its gradient. Return the array, or take "
                "the gradient with xg.grad in place of backward()"
            )
    with SHADOWS_LOCK:
        if not SHADOWS:
            for callback in ON_LAST_RELEASE:
                callback()
            PLAIN_OPERANDS.add(np.ndarray)
            PLAIN_CONTAINERS.update([np.ndarray] + [defaultdict] * (dict in PLAIN_CONTAINERS))
    if faults and not failed:
        raise sticky(GradientError(f"A plain array that was given traced values {faults[0]}."))


def _is_passed_on(value: Value, owner: object) -> bool:
    if not isinstance(value, Box):
        return False
    return value.trace is not TAPE or lifted_call.get() not in (None, owner)


def _outliving(value: Value) -> Value:
    """Unbox finished traces. Of a vmap batch, keep the last example, as a Python loop would."""
    if not isinstance(value, Box) or not value.trace.finished:
        return value
    inner = _outliving(value.value)
    return read(inner, path=(Slice((-1, ...)),)) if isinstance(value, BatchBox) else inner
