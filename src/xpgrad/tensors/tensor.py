"""`Tensor`: a mutable handle on a `Cell`, which holds an immutable value, or on a view of one."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from xpgrad.autodiff.borrowed import BORROWED, unborrowed
from xpgrad.autodiff.modes import ALL_PAUSED, NOTHING_PAUSED, paused_below
from xpgrad.autodiff.reverse import TAPE
from xpgrad.core.adapters import Device, device_of
from xpgrad.core.boxes import ArrayLike, Axes, Box, Shape, ShapeLike, Value
from xpgrad.core.capture_api import capturing
from xpgrad.core.devices import DeviceLike, default_device, host
from xpgrad.core.dtypes import PYTHON_NUMBERS, DType, DTypeLike, as_dtype, dtype_of
from xpgrad.core.errors import DeviceError
from xpgrad.core.symbols import SYMBOLS, symbols_in
from xpgrad.ops import elementary, linear, pointwise
from xpgrad.ops.creation import full, to_device
from xpgrad.ops.indexing import Cell, identity
from xpgrad.ops.view_steps import Permute, ViewStep
from xpgrad.tensors import memory_order, numpy_bridge, pandas_checks, pytorch_hints, registry
from xpgrad.tensors.from_python import NotAnArrayError, as_array, is_array, refuse_matrix, snapshot
from xpgrad.tensors.memory_order import Strides, like_copy, like_ufunc
from xpgrad.tensors.pytorch_hints import Size, explain_pytorch_methods, numpy_keywords, numpy_method
from xpgrad.tensors.registry import functions
from xpgrad.tensors.views import ReadOnlyStep, View, layout_after

if TYPE_CHECKING:
    from xpgrad.tensors.shards import Shard

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

Method = Callable[..., "Tensor"]

_new = object.__new__


def wrap(value: Value) -> Tensor:
    """A new tensor for a value. Every op calls this, so it skips `__init__` for speed."""
    tensor = _new(Tensor)
    cell = tensor._cell = _new(Cell)
    cell.value, cell.exclusive, cell.version = value, False, 0
    return tensor


def apply(op: Callable[..., Value], *operands: ArrayLike, **params: Any) -> Tensor:
    """Run an op on tensors, numbers and anything else that converts to an array."""
    result = wrap(op(*values_of(*operands), **params))
    return like_ufunc(result, *operands) if isinstance(op, pointwise.Pointwise) else result


def values_of(*operands: ArrayLike) -> list[Value]:
    """The operands' values. Python numbers stay numbers, unless all the operands are.

    Lists go to the device of the other operands. If any operand is traced, raw arrays are copied,
    because the trace may save them and the user may change them.
    """
    values, has_other_types, anchor = [], False, None
    for operand in operands:
        if isinstance(operand, Tensor):
            operand = anchor = operand._share()
        elif type(operand) not in PYTHON_NUMBERS:
            has_other_types = True
        values.append(operand)
    if anchor is not None and not has_other_types:
        return values
    if Size in map(type, operands):  # `x.size` is as weak as any other int
        return values_of(*[int(x) if type(x) is Size else x for x in operands])
    anchor = next(filter(is_array, operands), None) if anchor is None else anchor
    device = default_device() if anchor is None else device_of(anchor)
    for position, operand in enumerate(operands):
        if isinstance(operand, list | tuple):
            values[position] = convert(operand, device)
    traced = capturing.get() or any(isinstance(value, Box) for value in values)
    for position, operand in enumerate(operands):
        if not isinstance(operand, Tensor | list | tuple) and type(operand) not in PYTHON_NUMBERS:
            refuse_matrix(operand)
            if type(operand) is not np.ndarray:
                pandas_checks.check_pandas_operand(operand)
            value = convert(operand, device)
            values[position] = snapshot(value) if traced else value
    if all(type(value) in PYTHON_NUMBERS for value in values):
        values[0] = convert(values[0], device)
    return values


def convert(data: ArrayLike, device: Device | None = None, dtype: DType | None = None) -> Value:
    """The value of any array-like, without a copy. Lists and numbers go to `device`."""
    if isinstance(data, Tensor):
        return data._share()
    if is_array(data):
        return as_array(data)
    device = device or default_device()
    if type(data) in SYMBOLS:
        dtype = dtype or np.result_type(data.value)
        return full(shape=(), fill=data, dtype=dtype, device=device)
    if isinstance(data, list | tuple) and capturing.get() and symbols_in(data):
        return linear.stack([convert(item, device, dtype) for item in data], 0)
    if isinstance(data, list | tuple) and (anchor := _first_array(data)) is not None:
        device = device_of(anchor._borrow() if isinstance(anchor, Tensor) else as_array(anchor))
        return linear.stack([convert(item, device, dtype) for item in data], 0)
    array = as_array(data, dtype)
    if dtype is not None and (array.dtype.kind != "c" or dtype.kind == "c"):
        array = pointwise.cast(array, dtype)  # before moving: the device may lack this dtype
    return to_device(array, device)


def _first_array(items: list[Any] | tuple[Any, ...], depth: int = 0) -> Any:
    """The first tensor, or array that is not NumPy's, in nested lists."""
    if depth > 64:
        raise ValueError("These lists are nested more than 64 deep, which no array can hold.")
    if set(map(type, items)).issubset(PYTHON_NUMBERS):
        return None
    for item in items:
        if isinstance(item, list | tuple):
            item = _first_array(item, depth + 1)
        if isinstance(item, Tensor) or (is_array(item) and not isinstance(item, np.ndarray)):
            return item
    return None


def as_tensor(data: ArrayLike, device: Device | None = None) -> Tensor:
    """`data` if it is a tensor, or else a tensor with a copy of it."""
    if isinstance(data, Tensor):
        return data
    value = convert(data, device)
    if isinstance(data, list | tuple):
        return wrap_mutable(value)
    return memory_order.keep(wrap_mutable(snapshot(value)), value)


def wrap_mutable(value: Value) -> Tensor:
    """`wrap`, but `+=` writes in place even if the tensor is 0-d, as for a 0-d ndarray."""
    tensor = wrap(value)
    tensor._is_mutable = True
    return tensor


def _operator(op: Callable[..., Value]) -> tuple[Any, Any, Any]:
    """The methods for `self + other`, `other + self` and `self += other`."""

    laid_out = (lambda result, *_: result) if op is linear.matmul else like_ufunc

    def forward(self: Tensor, other: ArrayLike) -> Tensor:
        if type(other) is Tensor:
            result = wrap(op(self._share(), other._share()))
            is_c_order = self._strides is None and other._strides is None
            return result if is_c_order else laid_out(result, self, other)
        if type(other) in PYTHON_NUMBERS:
            result = wrap(op(self._share(), other))
            return result if self._strides is None else laid_out(result, self)
        try:
            return laid_out(wrap(op(*values_of(self, other))), self, other)
        except NotAnArrayError:
            return NotImplemented

    def reflected(self: Tensor, other: ArrayLike) -> Tensor:
        if type(other) in PYTHON_NUMBERS:
            result = wrap(op(other, self._share()))
            return result if self._strides is None else laid_out(result, self)
        try:
            return laid_out(wrap(op(*values_of(other, self))), other, self)
        except NotAnArrayError:
            return NotImplemented

    def in_place(self: Tensor, other: ArrayLike) -> Tensor:
        result = forward(self, other)
        return result if result is NotImplemented else writes.update(self, result)

    return forward, reflected, in_place


class Tensor:
    """An array of any Array API library that can be differentiated. Make one with `xg.tensor`.

    It behaves as a NumPy array does, views and writes included, and has PyTorch's tape.

    >>> import xpgrad as xg
    >>> x = xg.tensor([1.0, 2.0], requires_grad=True)
    >>> (x * x).sum().backward()
    >>> x.grad
    Tensor([2., 4.])
    """

    __module__ = "xpgrad"
    __array_priority__ = __pandas_priority__ = 5000
    is_sparse = False  # as opposed to a `SparseGradient`

    _cell: Cell
    _view: View | None = None
    _strides: Strides | None = None  # see `memory_order.py`
    _grad: Any = None  # a tensor or a `SparseGradient`
    _shard: Shard | None = None  # set if other ranks hold the other rows of this table
    _frozen_leaf: tuple[Any, Any] | None = None  # the old node, while requires_grad is turned off
    _is_mutable = False  # if false and 0-d, it acts like a NumPy scalar: `+=` makes a new tensor
    _is_weak_scalar = False  # in lifted code: whether this tensor stands for a Python number
    _is_real: bool | None = None  # see `numpy_bridge.is_real_tensor`

    __class__ = property(numpy_bridge.spoofed_class)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("Make a tensor with xg.tensor(data), or borrow an array with xg.asarray.")

    def _borrow(self) -> Value:
        """The value, for a caller that will not keep it: a later write may change it in place."""
        return self._cell.value if self._view is None else self._view.peek(self._cell)

    def _share(self) -> Value:
        """The value, for a caller that may keep it: the next write will copy it first."""
        cell = self._cell
        if self._view is None:
            cell.exclusive = False
            return cell.value
        return cell.share(self._view.peek(cell))

    def _make_view(
        self, step: ViewStep | ReadOnlyStep | None, paused: int = NOTHING_PAUSED
    ) -> Tensor:
        """A view of this tensor, one `step` further. `View` explains `paused`."""
        if isinstance(self._cell.value, Box):
            paused = max(paused, paused_below.get())
        view = _new(Tensor)
        view._cell, view._view, view._is_mutable = self._cell, View(self._view, step, paused), True
        if self._strides is not None or type(step) is Permute:
            axes = memory_order.layout_of(self)
            axes = axes if axes is None or step is None else layout_after(step, axes)
            view._strides = tuple([stride for _, stride in axes]) if axes else None
        return view

    @property
    def shape(self) -> Shape:
        return tuple(self._borrow().shape)

    @shape.setter
    def shape(self, shape: ShapeLike) -> None:
        layout.set_shape(self, shape)

    @property
    def ndim(self) -> int:
        return len(self._borrow().shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        size = math.prod(self.shape)
        return Size(size) if type(size) is int and self._is_real is not False else size

    @property
    def dtype(self) -> DType:
        return dtype_of(self._borrow())

    @property
    def device(self) -> Device:
        return device_of(self._cell.value)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A 0-d tensor has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __reversed__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, reversed(range(len(self))))

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any())

    def __hash__(self) -> int:
        """By identity. A computed constant scalar hashes as its number, as NumPy's scalars do."""
        return id(self) if self._is_mutable or self.ndim else numpy_bridge.scalar_hash(self)

    # Operators

    __add__, __radd__, __iadd__ = _operator(pointwise.add)
    __sub__, __rsub__, __isub__ = _operator(pointwise.subtract)
    __mul__, __rmul__, __imul__ = _operator(pointwise.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _operator(pointwise.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operator(pointwise.floor_divide)
    __mod__, __rmod__, __imod__ = _operator(pointwise.remainder)
    __pow__, __rpow__, __ipow__ = _operator(elementary.power)
    __matmul__, __rmatmul__, __imatmul__ = _operator(linear.matmul)
    __and__, __rand__, __iand__ = _operator(pointwise.bitwise_and)
    __or__, __ror__, __ior__ = _operator(pointwise.bitwise_or)
    __xor__, __rxor__, __ixor__ = _operator(pointwise.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _operator(pointwise.bitwise_left_shift)
    __rshift__, __rrshift__, __irshift__ = _operator(pointwise.bitwise_right_shift)
    __eq__: Any = _operator(pointwise.equal)[0]
    __ne__: Any = _operator(pointwise.not_equal)[0]
    __lt__, __gt__, _ = _operator(pointwise.less)
    __le__, __ge__, _ = _operator(pointwise.less_equal)
    del _

    def __divmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return other // self, other % self

    def __neg__(self) -> Tensor:
        return apply(pointwise.negative, self)

    def __pos__(self) -> Tensor:
        return like_copy(wrap(identity(unborrowed(self._share()))), self)

    def __abs__(self) -> Tensor:
        return apply(elementary.absolute, self)

    def __invert__(self) -> Tensor:
        return apply(pointwise.bitwise_invert, self)

    def __getitem__(self, key: Any) -> Tensor:
        return indexing.get_item(self, key)

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        indexing.set_item(self, key, value)

    # The tape

    @property
    def requires_grad(self) -> bool:
        """Whether the tape records the ops on this tensor."""
        return tape.node_of(self) is not None

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        tape.set_requires_grad(self, flag)

    def requires_grad_(self, requires_grad: bool = True) -> Tensor:
        tape.set_requires_grad(self, requires_grad)
        return self

    @property
    def is_leaf(self) -> bool:
        """Whether this tensor is not the result of a recorded op."""
        node = tape.node_of(self)
        return node is None or node.op is None

    @property
    def grad(self) -> Any:
        """The sum of the gradients from every `backward()` so far, or None."""
        return self._grad

    @grad.setter
    def grad(self, gradient: ArrayLike) -> None:
        tape.set_grad(self, gradient)

    @property
    def data(self) -> Tensor:
        """A view of this tensor whose ops are not recorded. Assigning to it replaces the value."""
        view = self._make_view(None, ALL_PAUSED)
        if self._shard is not None:
            view._shard = self._shard
        return view

    @data.setter
    def data(self, value: ArrayLike) -> None:
        if type(self._cell) is writes.FrozenCell:
            raise ValueError(writes.READ_ONLY)
        tape.set_data(self, value)

    def backward(
        self,
        gradient: ArrayLike = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
    ) -> None:
        """Add this tensor's derivative to the `.grad` of every leaf that it depends on."""
        tape.run_backward(self, gradient, retain_graph, create_graph)

    def retain_grad(self) -> None:
        """Have `backward()` fill in `.grad`, although this is not a leaf."""
        tape.retain_grad(self)

    def register_hook(self, hook: Callable[[Tensor], Any]) -> tape.HookHandle:
        """Call `hook` with this tensor's gradient. What it returns, if not None, replaces it."""
        return tape.register_hook(self, hook)

    def detach(self) -> Tensor:
        """A snapshot that no derivative passes through. A write to it changes this tensor too."""
        return detached.detach(self)

    def _constant(self) -> Tensor:
        """Like `detach`, but a write to the result does not reach this tensor."""
        return memory_order.keep(self._alike(pointwise.stop_gradient(self._share())), self)

    def copy(self, order: str = "C") -> Tensor:
        """A differentiable copy that later writes to either tensor leave alone."""
        result = self._alike(identity(self._share()))
        return result if order == "C" else like_copy(result, self, order and order.upper())

    def _alike(self, value: Value) -> Tensor:
        value = unborrowed(value) if BORROWED else value
        return wrap_mutable(value) if self._is_mutable else wrap(value)

    def fill(self, value: ArrayLike) -> None:
        self[...] = value

    # Devices and dtypes

    def to(
        self,
        *targets: Any,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
        non_blocking: bool = False,
    ) -> Tensor:
        """This tensor on a device ("cuda", or a namespace with its `device`), or in a dtype.

        `non_blocking` has no effect: a transfer is waited for only where correctness needs that.
        """
        place, dtype = functions.parse_targets(targets, device, dtype)
        return functions.asarray(self, dtype=dtype, device=place)

    def to_device(self, device: DeviceLike, /, *, stream: None = None) -> Tensor:
        if stream is not None:
            raise ValueError("A transfer runs on the current stream, and takes no stream=.")
        return self.to(device=device)

    @numpy_keywords
    def astype(self, dtype: DTypeLike, *, copy: bool = True) -> Tensor:
        try:
            dtype = as_dtype(dtype)
        except TypeError:  # a dtype such as str, which only NumPy itself supports
            return registry.dropin().apply_method("astype", (self, dtype), {})
        return functions.astype(self, dtype, copy=copy)

    # Reading values out

    @property
    def array(self) -> Any:
        """The library's own array, off the tape. Leave it unchanged."""
        return to_python.as_library_array(self, ".array")

    def numpy(self) -> np.ndarray:
        """A read-only snapshot on the host, off the tape."""
        return to_python.as_numpy(self, ".numpy()")

    to_numpy = numpy

    def item(self, *index: Any) -> Any:
        """The only element, or the one at this index, as a Python number off the tape."""
        if index:
            key = index[0] if len(index) == 1 else index
            return (self[key] if isinstance(key, tuple) else self.flat[key]).item()
        return to_python.only_element(self, ".item()")

    def tolist(self) -> Any:
        return to_python.as_numpy(self, ".tolist()").tolist()

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> np.ndarray:
        action = "Converting to a NumPy array"
        constant = to_python.constant(self, action)
        if self.device != host():
            raise DeviceError(f"This tensor is on {self.device}: call .numpy() to copy it over.")
        array = to_python.as_numpy(constant, action)
        if copy is not False and array.ndim > 1 and (self._strides or not array.flags.c_contiguous):
            array = to_python.read_only(memory_order.arranged(array, self._strides))
        return np.array(array, dtype=dtype, copy=copy)

    def __float__(self) -> float:
        return float(to_python.only_element(to_python.constant(self, "float()"), "float()"))

    def __complex__(self) -> complex:
        return complex(to_python.only_element(to_python.constant(self, "complex()"), "complex()"))

    def __int__(self) -> int:
        whole = functions.trunc(self) if self.dtype.kind == "f" else self._constant()
        return int(to_python.only_element(whole, "int()"))

    def __round__(self, ndigits: int | None = None) -> Any:
        return int(functions.round(self)) if ndigits is None else functions.round(self, ndigits)

    def __floor__(self) -> int:
        return int(functions.floor(self))

    def __ceil__(self) -> int:
        return int(functions.ceil(self))

    __trunc__ = __int__

    def __bool__(self) -> bool:
        pointwise.note_comparison(self._borrow())
        return to_python.truth(self._constant())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise TypeError(f"Expected one integer, but got {self.dtype} of shape {self.shape}.")
        return int(self)

    def __repr__(self) -> str:
        return to_python.describe(self)

    def _repr_html_(self) -> str | None:
        return registry.render_html(self)

    def __format__(self, spec: str) -> str:
        if not spec and self.ndim:
            return repr(self)
        return format(to_python.only_element(self._constant(), "Formatting"), spec)

    def __copy__(self) -> Tensor:
        return self.copy("K")

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Under a transform, a differentiable copy. Otherwise a new leaf, as from a pickle."""
        value = tape.strip_finished_traces(self._borrow())
        is_followed = isinstance(value, Box) and value.trace is not TAPE
        source = self
        if is_followed:  # copy the class and attributes from a placeholder, and the value below
            source = _new(type(self))
            vars(source).update(vars(self), _cell=Cell(convert(0.0)), _view=None)
        restore, arguments, state = source.__reduce__()
        clone = memo[id(self)] = restore(*copy.deepcopy(arguments, memo))
        vars(clone).update(copy.deepcopy(state, memo))
        if is_followed:
            clone._cell = self.copy()._cell
        return like_copy(clone, self)

    def __reduce__(self) -> tuple[Any, ...]:
        return to_python.reduce(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return to_python.apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if not all(issubclass(kind, Tensor) or hasattr(kind, "__dlpack__") for kind in types):
            return NotImplemented  # let a wrapper type, such as one with units, handle the call
        return registry.dropin().apply_function(func, args, kwargs, like=self)

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version is not None and api_version not in API_VERSIONS:
            raise ValueError(f"xpgrad follows the Array API {API_VERSIONS}, not {api_version!r}.")
        return sys.modules["xpgrad"]

    def __dlpack__(
        self,
        /,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        return functions.export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return functions.device_code(self)

    # Shapes

    @property
    def T(self) -> Tensor:
        return functions.permute_dims(self)

    @property
    def mT(self) -> Tensor:
        return functions.matrix_transpose(self)

    @property
    def real(self) -> Tensor:
        return functions.real(self)

    @real.setter
    def real(self, value: ArrayLike) -> None:
        if self.dtype.kind == "c":
            value = functions.from_parts(as_tensor(value, self.device), self.imag)
        self[...] = value

    @property
    def imag(self) -> Tensor:
        return functions.imag(self)

    @imag.setter
    def imag(self, value: ArrayLike) -> None:
        if self.dtype.kind != "c":
            raise TypeError(f"A tensor of {self.dtype} has no imaginary part to set.")
        self[...] = functions.from_parts(self.real, as_tensor(value, self.device))

    @numpy_keywords
    def reshape(self, *shape: ShapeLike) -> Tensor:
        return functions.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Axes) -> Tensor:
        """Put the axes in this order, as in NumPy; by default, reverse them."""
        if len(axes) == self.ndim == 2 and axes[0] in (0, -2) and axes[1] in (1, -1):
            pytorch_hints.warn_of_no_op_transpose(axes)
        return functions.permute_dims(self, axes[0] if len(axes) == 1 else axes or None)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return functions.swapaxes(self, axis1, axis2)

    def flatten(self, order: str = "C") -> Tensor:
        if isinstance(order, int):
            raise TypeError(
                "flatten() merges all axes: use x.reshape(len(x), -1) to keep the first."
            )
        if order != "C":
            return registry.dropin().apply_method("flatten", (self, order), {})
        return wrap(unborrowed(self.reshape(-1)._share()))

    # The array functions of these names, which `functions/__init__.py` adds as methods

    sum: Method
    prod: Method
    mean: Method
    var: Method
    std: Method
    max: Method
    min: Method
    any: Method
    all: Method
    cumsum: Method
    cumprod: Method
    argmax: Method
    argmin: Method
    argsort: Method
    clip: Method
    squeeze: Method
    ravel: Method
    repeat: Method
    take: Method

    def conj(self) -> Tensor:
        return functions.conj(self) if self.dtype.kind == "c" else self

    conjugate = conj

    # The rest of ndarray

    argpartition, choose = numpy_method("argpartition"), numpy_method("choose")
    compress, diagonal = numpy_method("compress"), numpy_method("diagonal")
    dot, nonzero, put = numpy_method("dot"), numpy_method("nonzero"), numpy_method("put")
    partition, sort = numpy_method("partition"), numpy_method("sort")
    round, searchsorted = numpy_method("round"), numpy_method("searchsorted")
    tobytes, tofile = numpy_method("tobytes"), numpy_method("tofile")
    trace, view = numpy_method("trace"), numpy_method("view")

    @property
    def flat(self) -> Any:
        return flat.Flat(self)

    @flat.setter
    def flat(self, value: ArrayLike) -> None:
        self.flat[:] = value

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def strides(self) -> Shape:
        """The strides, in bytes, that NumPy's array would have."""
        return layout.strides(self)

    @property
    def base(self) -> Tensor | None:
        return layout.base(self)

    @property
    def flags(self) -> layout.Flags:
        return layout.Flags(self)

    def setflags(self, write: bool | None = None) -> None:
        if write is not None:
            self.flags.writeable = write


explain_pytorch_methods(Tensor)

# Imported last, because these modules import the class above, whose methods call them.
from xpgrad.tensors import detached, flat, indexing, layout, tape, to_python, writes  # noqa: E402
