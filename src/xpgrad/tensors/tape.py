"""The tape as users see it: `requires_grad`, `backward`, `.grad`, hooks and grad mode."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

from xpgrad.autodiff.backward import backward
from xpgrad.autodiff.batching import BatchBox, escaped_batch
from xpgrad.autodiff.borrowed import unborrowed
from xpgrad.autodiff.modes import NOTHING_PAUSED, TAPE_PAUSED, paused_below, pausing, run_paused
from xpgrad.autodiff.reverse import TAPE, Node, NodeHooks, ReverseBox
from xpgrad.autodiff.targets import Targets
from xpgrad.core.adapters import mixed_devices
from xpgrad.core.boxes import CAPTURE_LEVEL, ArrayLike, Box, Value, next_level
from xpgrad.core.capture_api import capturing
from xpgrad.core.dtypes import dtype_of, is_inexact
from xpgrad.core.errors import GradientError, ShapeError
from xpgrad.core.sticky_errors import advice, sticky
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import Cell
from xpgrad.ops.pointwise import add
from xpgrad.ops.sparse import RowGradient
from xpgrad.tensors import gradient_lock
from xpgrad.tensors.sparse import (
    SparseGradient,
    accumulated,
    no_gradient,
    stored_values,
    wrap_gradient,
)
from xpgrad.tensors.tensor import Tensor, as_tensor, wrap, wrap_mutable

# The grad modes to restore, as a linked list. Not an attribute: threads may share one `no_grad()`.
_outer_modes: ContextVar[Any] = ContextVar("outer_modes", default=None)

# Called as `(seeds, retain=, create_graph=)`. Returns the gradients to add to `.grad`, by node.
BackwardPass = Callable[..., dict[Node, Value]]
_backward_wrappers: dict[str, BackwardPass] = {}
_GRADS = Targets(for_user=True, sparse=True)


def register_backward_wrapper(name: str, wrapper: BackwardPass) -> None:
    """Have every `backward()` call `wrapper(inner_pass, seeds, retain=, create_graph=)`.

    DistributedDataParallel averages gradients this way. A name has one wrapper at a time.
    """
    _backward_wrappers[name] = wrapper


class _GradMode:
    """A context manager that is also a decorator, with or without parentheses."""

    def __new__(cls, function: Callable[..., Any] | None = None) -> Any:
        mode = super().__new__(cls)
        return mode if function is None else mode(function)

    def _level(self) -> int:
        raise NotImplementedError

    def __enter__(self) -> None:
        _outer_modes.set((paused_below.get(), _outer_modes.get()))
        paused_below.set(self._level())

    def __exit__(self, *exception: object) -> None:
        level, further = _outer_modes.get()
        paused_below.set(level)
        _outer_modes.set(further)

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        import inspect

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with pausing(self._level()):
                return function(*args, **kwargs)

        @functools.wraps(function)
        def generate(*args: Any, **kwargs: Any) -> Any:
            steps = function(*args, **kwargs)
            resume, message = steps.send, None
            while True:
                try:
                    with pausing(self._level()):
                        item = resume(message)
                except StopIteration as stop:
                    return stop.value
                try:
                    resume, message = steps.send, (yield item)
                except BaseException as error:  # also GeneratorExit, so clean-up runs in this mode
                    resume, message = steps.throw, error

        return generate if inspect.isgeneratorfunction(function) else call


class no_grad(_GradMode):
    """Treat what is computed here as constant, in this thread.

    It pauses the tape and the transforms around it. A transform that starts inside still works.
    """

    def _level(self) -> int:
        return next_level()


class enable_grad(_GradMode):
    """Undo `no_grad` for a block."""

    def _level(self) -> int:
        return NOTHING_PAUSED


def is_grad_enabled() -> bool:
    """Whether the tape is recording in this thread."""
    return paused_below.get() == NOTHING_PAUSED


def strip_finished_traces(value: Value) -> Value:
    """The value without the boxes of transforms that have returned."""
    while isinstance(value, Box) and value.trace.finished:
        if isinstance(value, BatchBox):
            raise escaped_batch()
        value = value.value
    return value


def off_tape(value: Value, action: str) -> Value:
    """Remove the tape's box, but not a capture's. Raises if a transform is tracing the value."""
    while isinstance(value, Box):
        if value.trace is TAPE:
            value = value.value
            continue
        if not value.trace.finished:
            if value.trace.level == CAPTURE_LEVEL:
                break
            message = f"{action} cannot take a value that {value.trace.name} is following."
            remedy = advice(
                "Keep it a tensor and return it from the function. Plain NumPy code needs lifting: "
                "give the transform arrays, or use xg.lift. For a constant, .detach() it."
            )
            raise sticky(GradientError(f"{message} {remedy}"), value.trace)
        value = strip_finished_traces(value)
    return value


def node_of(tensor: Tensor) -> Node | None:
    """The tensor's node on the tape, or None if it does not require grad."""
    value = tensor._borrow()
    while isinstance(value, Box):
        if value.trace is TAPE:
            return value.node  # type: ignore[attr-defined]
        value = value.value
    return None


def set_requires_grad(tensor: Tensor, flag: bool) -> None:
    node: Any = node_of(tensor)
    if bool(flag) == (node is not None):
        return
    if node is not None and node.op is not None:
        raise GradientError("Only a leaf can stop requiring grad: use .detach() on a result.")
    array = off_tape(tensor._share(), "requires_grad")
    array_type = tensor.shape, tensor.dtype, tensor.device
    if not flag:
        tensor._frozen_leaf = node, array_type
    elif tensor._frozen_leaf is None:
        array = _new_leaf(tensor, array, None)
    else:  # reuse the old node, which the tensor's hooks and earlier graphs refer to
        (node, old_type), tensor._frozen_leaf = tensor._frozen_leaf, None
        same = array_type == old_type
        array = ReverseBox(array, TAPE, node) if same else _new_leaf(tensor, array, node.watch)
    rebind(tensor, array)
    tensor._is_mutable = True


def _new_leaf(tensor: Tensor, array: Value, watch: NodeHooks | None) -> ReverseBox:
    if not is_inexact(dtype_of(array)):
        raise TypeError(
            f"Only floating-point tensors can require grad, and this one is {dtype_of(array)}. "
            "Write 1.0 for 1, or pass dtype=xg.float32."
        )
    leaf = TAPE.leaf(array)
    leaf.node.watch = watch
    leaf.node.watched().receiver = weakref.ref(tensor)
    return leaf


def rebind(tensor: Tensor, value: Value) -> None:
    """Give the tensor a new value. A view, or a read-only snapshot, gets a cell of its own."""
    if tensor._view is None and type(tensor._cell) is Cell:
        tensor._cell.replace(value)
    else:
        tensor._cell, tensor._view = Cell(value), None


def set_data(tensor: Tensor, data: ArrayLike) -> None:
    data = as_tensor(data, tensor.device)
    view = data._view
    if data._cell is tensor._cell and view and view.step is None and view.parent is tensor._view:
        return  # `p.data -= step` has written in place already, and now assigns that view back
    array, node = unborrowed(off_tape(data._share(), ".data")), node_of(tensor)
    same_type = (data.shape, data.dtype, data.device) == (tensor.shape, tensor.dtype, tensor.device)
    if node is not None and same_type:
        array = ReverseBox(array, TAPE, node)
    elif node is not None:
        array = _new_leaf(tensor, array, node.watch if node.op is None else None)
    if not same_type:
        tensor._grad = None
    tensor._strides = None
    tensor._cell, tensor._view = Cell(array), None  # as in PyTorch, `old = p.data` keeps its value


def set_grad(tensor: Tensor, gradient: ArrayLike) -> None:
    if gradient is not None:
        gradient = _gradient_for(tensor, gradient, ".grad")
        _mark_shard(gradient, tensor)
    gradient_lock.call(setattr, tensor, "_grad", gradient)


def _mark_shard(gradient: Tensor | SparseGradient, tensor: Tensor) -> None:
    if tensor._shard is not None and tensor._shard.ranks > 1:
        gradient._shard = tensor._shard


def clear_gradients(tensors: Iterable[Tensor], set_to_none: bool) -> None:
    def clear() -> None:
        for tensor in tensors:
            if set_to_none or (gradient := tensor._grad) is None:
                tensor._grad = None
            elif gradient.is_sparse:
                tensor._grad = no_gradient(tensor)
            elif _is_part_of_a_buffer(gradient):  # the user's buffer must keep getting gradients
                gradient[...] = 0
            else:
                tensor._grad = wrap_mutable(full_like(tensor._borrow(), 0))
            if tensor._shard is not None and tensor._grad is not None:
                _mark_shard(tensor._grad, tensor)

    gradient_lock.call(clear)


def _gradient_for(tensor: Tensor, gradient: ArrayLike, name: str) -> Any:
    if type(gradient) is not SparseGradient:
        gradient = as_tensor(gradient, tensor.device)
    if gradient.shape != tensor.shape:
        raise ShapeError(f"{name} needs the tensor's shape {tensor.shape}, not {gradient.shape}.")
    if gradient.device != tensor.device:
        raise mixed_devices(name, (tensor._borrow(), stored_values(gradient)._borrow()))
    if gradient.dtype.kind == "c" and tensor.dtype.kind != "c":
        raise TypeError(f"{name} is {gradient.dtype}, but the tensor is {tensor.dtype}.")
    return gradient if gradient.dtype == tensor.dtype else gradient.to(tensor.dtype)


def required_node(tensor: Tensor, action: str) -> Node:
    off_tape(tensor._borrow(), action)
    node = node_of(tensor)
    if node is None:
        raise GradientError(
            f"{action} needs a tensor that requires grad, and this one of shape {tensor.shape} "
            "does not. Set requires_grad=True on an input, and compute outside no_grad()."
        )
    return node


def retain_grad(tensor: Tensor) -> None:
    required_node(tensor, "retain_grad()").watched().receiver = weakref.ref(tensor)


class HookHandle:
    """What registering a hook returns. As a context manager, it removes the hook at the end."""

    def __init__(self, hooks: dict[Any, Any]) -> None:
        self._hooks, self._key = hooks, object()

    def remove(self) -> None:
        self._hooks.pop(self._key, None)

    def __enter__(self) -> HookHandle:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register_hook(tensor: Tensor, hook: Callable[[Tensor], Any]) -> HookHandle:
    def on_gradient(value: Value) -> Value:
        gradient = wrap_gradient(value)
        replacement = hook(gradient)
        if replacement is not None:
            gradient = _gradient_for(gradient, replacement, "A hook's result")
        return gradient._share()

    handle = HookHandle(required_node(tensor, "register_hook()").watched().hooks)
    handle._hooks[handle._key] = on_gradient
    return handle


def seed_for(
    result: Tensor, gradient: ArrayLike, create_graph: bool, call: str, keyword: str
) -> tuple[Node, Value]:
    """Where a pass from `result` starts. Errors name the `call`, and the gradient's `keyword`."""
    value = strip_finished_traces(result._borrow())
    if isinstance(value, Box) and value.trace is not TAPE and value.trace.level != CAPTURE_LEVEL:
        raise GradientError(
            f"{call} cannot start from a value that {value.trace.name} is following. "
            f"Use xg.grad inside a transform, or return the value and call {call} outside."
        )
    node = required_node(result, call)
    if gradient is not None:
        seed = strip_finished_traces(_gradient_for(result, gradient, keyword)._share())
        off_tape(seed, keyword)
    elif result.size == 1 and result.dtype.kind != "c":
        seed = full_like(value, 1)
    else:
        raise GradientError(
            f"{call} needs one real number, but got {result.dtype} of shape {result.shape}. "
            f"Reduce it with .sum() or .mean(), or pass {keyword} with that shape."
        )
    # A borrowed seed needs a copy only if something keeps it: see also `Targets.visit`.
    seed = seed.value if not create_graph and TAPE.owns(seed) else seed
    return node, unborrowed(seed) if create_graph or capturing.get() else seed


def run_backward(
    result: Tensor, gradient: ArrayLike, retain_graph: bool | None, create_graph: bool
) -> None:
    seed = seed_for(result, gradient, create_graph, "backward()", "gradient=")
    retain = create_graph if retain_graph is None else retain_graph

    def differentiate() -> None:
        run: BackwardPass = functools.partial(backward, targets=_GRADS)
        for wrapper in tuple(_backward_wrappers.values()):
            run = functools.partial(wrapper, run)
        gradients = run([seed], retain=retain, create_graph=create_graph)
        gradient_lock.call(
            _accumulate, gradients
        )  # last, so that a failed pass changes no gradient

    run_paused(NOTHING_PAUSED if create_graph else TAPE_PAUSED, differentiate)


def _is_part_of_a_buffer(gradient: Tensor) -> bool:
    """Whether `.grad` was set to a view, such as a slice of one flat tensor for a whole model."""
    cell, view = gradient._cell, gradient._view
    is_plain = type(cell) is Cell and not isinstance(cell.value, Box)
    return is_plain and view is not None and view.last_computed() is None


def _accumulate(gradients: dict[Node, Value]) -> None:
    """Add each gradient to the `.grad` of its node's tensor."""
    while gradients:
        node, gradient = gradients.popitem()
        tensor = node.watch.receiver() if node.watch and node.watch.receiver else None
        if tensor is None:
            continue
        if node.op is None and node_of(tensor) is not node:  # changed since the forward pass
            if not tensor.requires_grad or tensor.shape != tuple(node.shape):
                continue
            gradient = wrap_gradient(gradient).to(tensor)._share()
        old = tensor._grad
        if old is None or old.is_sparse or is_grad_enabled():  # create_graph may have used `old`
            tensor._grad = accumulated(old, gradient)
        else:
            gradient = gradient.value if type(gradient) is RowGradient else gradient
            if _is_part_of_a_buffer(old):
                old += wrap(gradient)
            else:
                rebind(old, add(old._share(), gradient))
        if tensor._shard is not None:
            _mark_shard(tensor._grad, tensor)
