"""Shadows: tensors that hold a plain array's contents from its first traced write on.

`np.zeros(n)` stays an ndarray, with its identity, its views and its other owners. Lifted code
looks up the shadow at each use. Meanwhile the array is read-only and holds a marked NaN, so that
code without hooks cannot quietly use stale numbers. When the trace ends, it gets its values back.
"""

import gc
import weakref
from collections import deque
from contextvars import ContextVar
from typing import Any

import numpy as np

from xpgrad.autodiff.batching import BatchBox
from xpgrad.autodiff.modes import paused_below
from xpgrad.autodiff.reverse import TAPE
from xpgrad.core.boxes import Box, Trace, innermost
from xpgrad.core.devices import host
from xpgrad.core.errors import GradientError
from xpgrad.core.sticky_errors import sticky
from xpgrad.core.user_code import user_line
from xpgrad.dropin.numpy.operands import map_tensors
from xpgrad.dropin.strided_views import strided
from xpgrad.dropin.unwrapping import ATOMS, concrete_value, is_traced
from xpgrad.ops.creation import to_device
from xpgrad.ops.indexing import read
from xpgrad.ops.view_steps import Slice
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor, wrap_mutable

# The mark is in the bits that float32 has too, and arithmetic hands it on.
_MARK_BITS = 0x7FEB_1F7D
_MARK = np.uint32(_MARK_BITS).view(np.float32)

MAX_VIEWS_KEPT = 32

SHADOWS: dict[int, "Shadow"] = {}  # by the id of the array that has the memory
# The tape never ends, so its shadows are released when the outermost lifted call returns.
lifted_call: ContextVar[object | None] = ContextVar("lifted_call", default=None)


class Shadow:
    def __init__(self, root: np.ndarray, value: Tensor) -> None:
        memory = root.transpose(np.argsort([-stride for stride in root.strides], stable=True))
        if not memory.flags.c_contiguous or root.dtype.char not in "fdFD":
            raise _cannot_hold(f"a part of an array of {root.dtype}, with strides {root.strides}")
        self.pass_to(strip_finished_traces(value._cell.value))
        self.tensor = wrap_mutable(to_device(memory.copy(), value.device))
        self.is_whole = memory.strides == root.strides and memory.shape == root.shape
        self.views: dict[Any, Tensor] = {}
        self.address, self.shape, self.dtype = _address(root), root.shape, root.dtype
        # Borrowed memory, such as a file's, outlives its array, and must get its values back.
        self.kept = None if root.flags.owndata else root
        key = id(root)
        self.root = weakref.ref(root, lambda _: SHADOWS.pop(key, None))
        SHADOWS[key] = self
        root[...] = _MARK
        if root.flags.owndata:
            root.flags.writeable = False

    def pass_to(self, box: Box) -> None:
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
        is_traced = isinstance(self.tensor._cell.value, Box)  # then a view remembers a pause
        layout = _address(array), array.shape, array.strides, is_traced, paused_below.get()
        if layout not in self.views:
            if len(self.views) >= MAX_VIEWS_KEPT:
                self.views.clear()
            offset = (layout[0] - self.address) // array.itemsize
            strides = [stride // array.itemsize for stride in array.strides]
            flat = self.tensor if self.tensor.ndim == 1 else self.tensor.reshape(-1)
            self.views[layout] = strided(flat, offset, array.shape, strides)
        return self.views[layout]

    def restore(self, root: np.ndarray, values: Any) -> bool:
        """Give the array its values back. False if something has written to it meanwhile."""
        del SHADOWS[id(root)]
        root.flags.writeable = True
        memory = root.ravel("K")
        was_left_alone = bool(is_marked(memory).all())
        memory[:] = np.ravel(to_device(innermost(values), host()))
        return was_left_alone


def _cannot_hold(place: str) -> Exception:
    return sticky(
        GradientError(
            f"At {user_line()}: a value that is being differentiated cannot be kept in {place}. "
            "Use an ordinary array of floats."
        )
    )


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _root(array: np.ndarray) -> np.ndarray:
    """The array that has the memory. Between it and a view there may be other objects."""
    base = array.base
    while base is not None:
        if isinstance(base, np.ndarray):
            array = base
        base = base.obj if type(base) is memoryview else getattr(base, "base", None)
    return array


def is_marked(array: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return array.real.astype(np.float32).view(np.uint32) & 0x7FFF_FFFF == _MARK_BITS


def shadow_or_self(x: Any) -> Any:
    """The tensor that holds an array's contents, if one does. Anything else is left as it is."""
    if SHADOWS and isinstance(x, np.ndarray):
        shadow = SHADOWS.get(id(x if x.base is None else _root(x)))
        if shadow is not None and x.size:
            return shadow.view(x)
    return x


def writable(array: np.ndarray, value: Tensor) -> Any:
    """What the traced `value` can be written to in place of `array`."""
    target = shadow_or_self(array)
    if target is not array:
        return target
    if not array.size:
        return wrap_mutable(to_device(np.array(array), value.device))
    if not array.flags.writeable:
        raise ValueError("assignment destination is read-only")
    if type(array) not in (np.ndarray, np.memmap):
        raise _cannot_hold(f"a {type(array).__name__}")
    return Shadow(_root(array), value).view(array)


def destination(target: Any, value: Any) -> tuple[Any, Any]:
    """What to write to, and what to write, so that a derivative is kept."""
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
    """`shadow_or_self`, all through nested sequences, and the tensors that are then in it."""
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
            shadow.tensor._cell.replace(value)
            shadow.pass_to(value)
        elif not shadow.restore(root, value):
            faults.append("was also written to by code that xg.lift cannot follow")
        elif isinstance(value, Box):
            faults.append(
                "outlives the lifted call, and would lose its gradient. Return the array, or take "
                "the gradient with xg.grad in place of backward()"
            )
    if faults and not failed:
        raise sticky(GradientError(f"A plain array that was given traced values {faults[0]}."))


def _is_passed_on(value: Any, owner: object) -> bool:
    if not isinstance(value, Box):
        return False
    return value.trace is not TAPE or lifted_call.get() not in (None, owner)


def _outliving(value: Any) -> Any:
    """The value without ended traces. After vmap it is the last example's, as after a loop."""
    if not isinstance(value, Box) or not value.trace.finished:
        return value
    inner = _outliving(value.value)
    return read(inner, path=(Slice((-1, ...)),)) if isinstance(value, BatchBox) else inner
