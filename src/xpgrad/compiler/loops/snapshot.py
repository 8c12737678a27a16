"""Reads the objects that a loop uses, as buffers for its native code.

Translation sees only the descriptions that `Snapshot.read` gives. So a translation serves every
later run in which the same reads give the same descriptions: they are its guards.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from xpgrad.autodiff.forward import ForwardBox
from xpgrad.autodiff.modes import paused_below
from xpgrad.autodiff.reverse import ReverseBox
from xpgrad.compiler.loops.arithmetic import DTYPES, MAX_EXACT
from xpgrad.compiler.loops.ir import FOREVER, SMALL
from xpgrad.core.boxes import Box, Value, innermost
from xpgrad.core.capture_api import capturing
from xpgrad.core.user_code import is_standard, package_of
from xpgrad.dropin.lift.numpy_calls import DISPATCHER
from xpgrad.dropin.lift.rewriting import has_hooks
from xpgrad.dropin.lift.rewritten_functions import class_attribute, should_rewrite
from xpgrad.dropin.shadows import SHADOWS, root_of, shadow_or_self
from xpgrad.ops.indexing import Cell
from xpgrad.ops.linear import stack
from xpgrad.tensors.detached import DetachedCell
from xpgrad.tensors.memory_order import strides_of
from xpgrad.tensors.numpy_bridge import is_real_tensor
from xpgrad.tensors.tape import strip_finished_traces
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.writes import FrozenCell

Description = tuple[Any, ...]  # its first item names the kind of object
MISSING = object()
INTEGERS, MARKS, FLOAT_RESULTS, INTEGER_RESULTS = range(4)  # the buffers that every loop has

# A number's tag says which type it has, and how it gets back into a list.
IS_NUMPY, IS_INTEGER, IS_TRACED, IS_UNCHANGED = 1, 2, 4, 8
TAGS = {float: 0, np.float64: IS_NUMPY, int: IS_INTEGER, np.int64: IS_NUMPY | IS_INTEGER}
_CONSTANTS = {bool, str, type(None), type(...), np.ufunc, DISPATCHER}
_GENERATORS = np.random.Generator, np.random.RandomState
USED_UP = "it has used up the random numbers that were drawn in advance"
_ORDINARY = (object, SimpleNamespace, ModuleType)


def _cell_contents(cell: CellType, _: None) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _own_class_attribute(owner: object, name: str) -> object:
    kind = owner if isinstance(owner, type) else type(owner)
    return class_attribute(kind, name) if any(name in vars(k) for k in kind.__mro__) else MISSING


@dataclass
class Numbers:
    """A list, to be read as numbers."""

    items: Any


@dataclass(eq=False)
class Draws:
    """The numbers that a generator will give next. See the `draws` module."""

    kind: str  # the generator's method
    count: int = 4096  # grows whenever a run uses them up


READERS: dict[str, Callable[[Any, Any], object]] = {
    "attribute": lambda owner, name: getattr(owner, name, MISSING),
    "class": _own_class_attribute,
    "key": lambda table, key: table.get(key, MISSING),
    "item": lambda items, i: items[i],
    "last": lambda items, _: items[-1] if items else MISSING,
    "length": lambda items, _: len(items),
    "numbers": lambda items, _: Numbers(items),
    "cell": _cell_contents,
    "draws": lambda rng, draws: getattr(copy.deepcopy(rng), draws.kind)(draws.count),
    "drawn": lambda rng, kind: 0,
}


@dataclass
class Storage:
    """The memory that some arrays share: a tensor's cell, or an ndarray that owns its data."""

    owner: Cell | np.ndarray
    memory: np.ndarray
    number: int  # of its buffer
    is_writeable: bool = True


def _address(array: np.ndarray) -> int:
    return array.__array_interface__["data"][0]


def _is_native(value: Value) -> bool:
    """Whether nothing but running derivatives and a capture wraps an array in the host's memory."""
    while isinstance(value, Box):
        is_running = (
            type(value) in (ReverseBox, ForwardBox) and value.trace.level >= paused_below.get()
        )
        if not is_running and value.trace is not capturing.get():
            return False
        value = value.value
    return isinstance(value, np.ndarray | np.generic) and value.dtype in DTYPES


def _tensor_tag(x: object) -> int | None:
    if type(x) is not Tensor or x.ndim or x._is_mutable or x.dtype != float or is_real_tensor(x):
        return None
    return IS_NUMPY * (not x._is_weak_scalar) if _is_native(x._share()) else None


class Snapshot:
    def __init__(self, *roots: object) -> None:
        self.objects: list[Any] = list(roots)
        self.integers = [FOREVER]  # the first is the limit on the number of iterations
        self.buffers: list[Value] = [None] * 4
        self.storages: dict[int, Storage] = {}
        self.arrays: dict[Hashable, object] = {}  # the user's arrays, by buffer and layout
        self.first_seen: dict[int, int] = {}
        self.seconds = 0.0  # an estimate of what it costs to read the lists, item by item

    def read(self, parent: int, how: str, key: Hashable, is_constant: bool) -> Description:
        self.objects.append(x := READERS[how](self.objects[parent], key))
        kind = type(x)
        if how == "draws":
            self.buffers.append(x)
            self.integers.append(np.size(x))  # type: ignore[arg-type]
            self.seconds += 1e-4 + 1e-8 * self.integers[-1]
            return ("draws",)
        if kind in _CONSTANTS or isinstance(x, np.dtype) or (is_constant and kind is int):
            return "constant", kind, x
        if kind is Tensor or kind is np.ndarray:
            return self._tensor_or_array(x) or (
                "unknown",
                "an array that is a real tensor or not in plain memory",
            )
        if kind in (int, float, complex) or (isinstance(x, np.generic) and x.dtype in DTYPES):
            return self._number(x, is_constant)
        if kind is Numbers:
            return self._numbers(x.items) or ("unknown", "a list of more than numbers")  # type: ignore[attr-defined]
        return ("missing",) if x is MISSING else self._random(x) or self._object(x)

    def _random(self, x: Any) -> Description | None:
        """One of NumPy's generators, or a method of one, which `np.random.randn` is too."""
        if type(x) in (MethodType, BuiltinFunctionType) and type(x.__self__) in _GENERATORS:
            return "draw", x.__name__
        if type(x) not in _GENERATORS:
            return None
        first = self.first_seen.setdefault(id(x._bit_generator), len(self.objects) - 1)
        return ("generator", first, type(x)) if self.objects[first] is x else None

    def _number(self, x: Any, is_constant: bool) -> Description:
        is_numpy = type(x) not in (int, float, complex)
        if isinstance(x, float | complex | np.inexact):
            return self._float(np.asarray(x), is_numpy)
        if abs(int(x)) >= 2**62:
            return "unknown", "an integer of more than 62 bits"
        self.integers.append(int(x))
        return "integer", np.asarray(x).dtype, is_numpy, x.item() if is_constant else None

    def _float(self, value: Value, is_numpy: bool) -> Description:
        self.buffers.append(value)
        self.integers.append(is_numpy)
        return "float", value.dtype

    def _numbers(self, items: Any) -> Description | None:
        """Numbers, or tuples of `width` numbers each, which the buffers hold row by row."""
        count, widths = len(items), {len(x) if type(x) is tuple else 0 for x in items}
        width = widths.pop() if len(widths) == 1 and max(widths) <= SMALL else 0
        values = items = [x for row in items for x in row] if width else items
        tags: list[Any] = [TAGS.get(type(x)) for x in items]
        if None in tags:
            tags = [
                _tensor_tag(x) if tag is None else tag for tag, x in zip(tags, items, strict=True)
            ]
            if None in tags:
                return None
            values = [x._share() if type(x) is Tensor else np.array(float(x)) for x in items]
        pairs = zip(tags, items, strict=True)
        if any(tag & IS_INTEGER and abs(x) >= MAX_EXACT for tag, x in pairs):
            return None
        self.buffers.append(np.array(items, float) if values is items else stack(values, 0))
        self.buffers.append(np.array(tags, np.int64) | IS_UNCHANGED)
        self.integers.append(count)
        self.seconds += len(items) * (2e-7 if values is items else 1e-5)
        return "numbers", width

    def _tensor_or_array(self, given: Any) -> Description | None:
        x = shadow_or_self(given)
        if type(x) is np.ndarray:
            root = root_of(x)
            if not (x.dtype in DTYPES and x.dtype == root.dtype and x.flags.aligned):
                return None
            if (
                type(root) is np.ndarray
                and root.flags.forc
                and root.flags.owndata
                and id(root) not in SHADOWS
            ):
                storage = self._storage(root, root if root.flags.c_contiguous else root.T)
                return self._array(given, storage, x, x.strides, x.flags.writeable)
            return None
        value, view = strip_finished_traces(x._cell.value), x._view
        is_special = isinstance(x._cell, DetachedCell | FrozenCell) or is_real_tensor(x)
        if is_special or not _is_native(value) or (view and (view.paused or view.last_computed())):
            return None
        if not x._is_mutable and not x.ndim:
            is_float = x.dtype.kind in "fc"
            return self._float(x._share(), not x._is_weak_scalar) if is_float else None
        storage = self._storage(x._cell, value)
        part = storage.memory
        for step in view.path() if view else ():
            part = step.take(np, part)
        if part.dtype != value.dtype or not np.may_share_memory(part, storage.memory):
            return None
        return self._array(given, storage, part, strides_of(x) or part.strides, x.flags.writeable)

    def _storage(self, owner: Any, value: Value) -> Storage:
        if id(owner) not in self.storages:
            memory = np.asarray(innermost(value), order="C")
            self.storages[id(owner)] = Storage(owner, memory, len(self.buffers))
            self.buffers.append(value)
        return self.storages[id(owner)]

    def _array(
        self, given: object, storage: Storage, x: np.ndarray, order: Any, is_writeable: bool
    ) -> Description | None:
        offset = (_address(x) - _address(storage.memory)) // x.itemsize
        strides = [stride // x.itemsize for stride in x.strides]
        used = [abs(stride) for stride, n in zip(order, x.shape, strict=True) if n > 1]
        is_c_order = used == sorted(used, reverse=True)
        is_contiguous = x.flags.c_contiguous and is_c_order
        if not x.size or not (is_contiguous or _is_injective(x)):
            return None
        storage.is_writeable &= is_writeable
        self.integers += [offset, *x.shape, *strides]
        self.arrays.setdefault(layout_key(storage.number, offset, x.shape, strides), given)
        lengths = tuple(n if n <= SMALL else None for n in x.shape)
        flags = is_c_order, is_contiguous, is_contiguous and x.size == storage.memory.size
        return "array", x.dtype, storage.number, lengths, strides[-1:] == [1], flags

    def _object(self, x: Any) -> Description:
        kind = type(x)
        if kind is FunctionType and _is_users(x):
            code = x.__code__.co_consts[-1].original if has_hooks(x.__code__) else x.__code__
            return "function", code, code.co_filename
        if kind in (FunctionType, BuiltinFunctionType) or (kind is type and _is_library(x)):
            is_bound = not isinstance(getattr(x, "__self__", None), ModuleType | np.ufunc | None)
            return (
                ("unknown", "a method of a built-in object") if is_bound else ("constant", kind, x)
            )
        if kind is tuple or (isinstance(x, tuple) and _is_named_tuple(kind)):
            return "tuple", kind if len(x) <= 2 * SMALL else None, min(len(x), 2 * SMALL + 1)
        if kind in (range, slice, MethodType, property, staticmethod, MemberDescriptorType):
            return (kind.__name__,)
        first = self.first_seen.setdefault(id(x), len(self.objects) - 1)
        if kind in (list, dict, CellType, type):
            return kind.__name__, first
        getter, setter = (
            class_attribute(kind, f"__{verb}__") for verb in ("getattribute", "setattr")
        )
        if any(getter is class_attribute(base, "__getattribute__") for base in _ORDINARY):
            is_settable = any(setter is class_attribute(base, "__setattr__") for base in _ORDINARY)
            return "instance", first, is_settable, class_attribute(kind, "__get__") is None
        return "unknown", f"a {kind.__name__}"


def _is_users(function: FunctionType) -> bool:
    is_library = package_of(function) in ("numpy", "scipy", "xpgrad")
    is_library |= is_standard(function.__code__.co_filename)
    return function.__module__ == f"{__package__}.library" or (
        should_rewrite(function) and not is_library
    )


def _is_library(kind: type) -> bool:
    return kind.__module__ in ("builtins", "numpy")


def _is_named_tuple(kind: type) -> bool:
    """Whether the class is a named tuple that defines no operator, length or truth of its own."""
    methods = {name for name, x in vars(kind).items() if callable(x) and name.startswith("__")}
    is_plain = methods.isdisjoint({*vars(np.ndarray)} - {"__new__", "__repr__", "__str__"})
    return kind.__bases__ == (tuple,) and "_fields" in vars(kind) and is_plain


def _is_injective(x: np.ndarray) -> bool:
    """Whether no two elements share memory, as those of a broadcast do."""
    extent = x.itemsize
    for stride, length in sorted(zip(map(abs, x.strides), x.shape, strict=True)):
        if length > 1 and (stride < extent or stride % x.itemsize):
            return False
        extent += stride * (length - 1)
    return True


def layout_key(number: int, offset: int, shape: Any, strides: Any) -> Hashable:
    return (
        number,
        offset,
        tuple(shape),
        tuple(s for s, n in zip(strides, shape, strict=True) if n > 1),
    )
