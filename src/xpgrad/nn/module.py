"""Modules. Their parts are plain attributes, and one walk over them serves all needs."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from xpgrad.core import dtypes
from xpgrad.nn import mistake_warnings
from xpgrad.nn import state_dict as state
from xpgrad.nn.hooks import Hooked
from xpgrad.nn.parameter import Buffer, Parameter
from xpgrad.nn.state_dict import IncompatibleKeys
from xpgrad.nn.state_dict import fitted as fitted
from xpgrad.tensors import registry
from xpgrad.tensors.functions.creation import asarray, parse_targets, zeros_like
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = ["Module"]


class Module(Hooked):
    """A function with parameters. Assign its parts as attributes, and define `forward`.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.gain = Parameter(2.0)
    ...     def forward(self, x):
    ...         return self.gain * x
    >>> Scale().state_dict()
    {'gain': Tensor(2., dtype=float32)}
    """

    training = True
    _buffers: Mapping[str, bool] = MappingProxyType({})  # for each buffer, whether it is saved
    _optional_state: tuple[str, ...] = ()  # what a state may lack and still fit
    _shown: tuple[str, ...] = ()  # the settings that `repr` shows

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __setattr__(self, name: str, value: Any) -> None:
        if value is not None and not isinstance(value, Parameter):
            if isinstance(vars(self).get(name), Parameter):
                raise TypeError(
                    f"{type(self).__name__}.{name} is a parameter, and a {type(value).__name__} "
                    f"in its place would not be trained. Assign an nn.Parameter, or to {name}.data."
                )
            if isinstance(value, Buffer):
                self._buffers = {**self._buffers, name: value.persistent}
            elif name in self._buffers:
                value = as_tensor(value)
            elif name == "requires_grad" or isinstance(value, Tensor):
                mistake_warnings.warn_of_idle_assignment(self, name, value)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name in self._buffers:
            self._buffers = {key: saved for key, saved in self._buffers.items() if key != name}

    # Parts

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Add a tensor that moves with the module and, if persistent, is saved, but not trained."""
        self._check_name(name)
        self._buffers = {**self._buffers, name: persistent}
        setattr(self, name, tensor)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register(name, param, Parameter)

    def add_module(self, name: str, module: Module | None) -> None:
        self._register(name, module, Module)

    register_module = add_module

    def get_submodule(self, target: str) -> Module:
        """The module at a path such as "encoder.layers.0"."""
        return self._part_at(target, Module) if target else self

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Put a module at a path. With `strict`, it must replace one."""
        if strict:
            self.get_submodule(target)
        path, _, name = target.rpartition(".")
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        return self._part_at(target, Parameter)

    def get_buffer(self, target: str) -> Tensor:
        return self._part_at(target, Buffer)

    def _part_at(self, target: str, kind: type) -> Any:
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        parts = dict(owner._own_buffers() if kind is Buffer else owner._own(kind))
        if name not in parts:
            raise AttributeError(
                f"{path or type(self).__name__} has no {kind.__name__.lower()} {name!r}, "
                f"only {list(parts)}."
            )
        return parts[name]

    @property
    def _modules(self) -> Mapping[str, Module]:
        """The children by name, which much code written for PyTorch reads."""
        return MappingProxyType(dict(self._own(Module)))

    def _register(self, name: str, part: Any, kind: type) -> None:
        self._check_name(name)
        if part is not None and not isinstance(part, kind):
            raise TypeError(f"Expected an nn.{kind.__name__} as {name!r}, but got {part!r}.")
        setattr(self, name, part)

    def _check_name(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"The name of a part must be a string, not {name!r}.")
        if not name or "." in name or hasattr(type(self), name):
            raise KeyError(f"{name!r} is empty, has a dot, or is taken in {type(self).__name__}.")

    def _own(self, kind: type) -> list[tuple[str, Any]]:
        return [(name, part) for name, part in vars(self).items() if isinstance(part, kind)]

    def _own_parameters(self) -> list[tuple[str, Tensor]]:
        return self._own(Parameter)

    def _own_buffers(self) -> list[tuple[str, Tensor]]:
        tensors = (item for item in self._own(Tensor) if not isinstance(item[1], Parameter))
        return [(name, part) for name, part in tensors if name in self._buffers]

    def _own_state(self) -> list[tuple[str, Tensor]]:
        saved = [(name, buffer) for name, buffer in self._own_buffers() if self._buffers[name]]
        return self._own_parameters() + saved

    def _walk(
        self, prefix: str, ancestors: tuple[Module, ...] = ()
    ) -> Iterator[tuple[str, Module]]:
        """Every module under each of its names. A reference back to an ancestor is left out."""
        yield prefix, self
        ancestors += (self,)
        for name, child in self._own(Module):
            if not any(child is ancestor for ancestor in ancestors):
                yield from child._walk(_join(prefix, name), ancestors)

    def _named(
        self, own: Callable[[Module], list[tuple[str, Tensor]]], prefix: str, recurse: bool = True
    ) -> Iterator[tuple[str, Any]]:
        for path, module in self._walk(prefix) if recurse else [(prefix, self)]:
            for name, part in own(module):
                yield _join(path, name), part

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        return _once(self._walk(prefix), remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _once(iter(self._own(Module)), True)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        if recurse:
            mistake_warnings.warn_of_hidden_parts(self, stacklevel=4)
        return _once(self._named(Module._own_parameters, prefix, recurse), remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return _once(self._named(Module._own_buffers, prefix, recurse), remove_duplicate)

    def modules(self) -> Iterator[Module]:
        return (module for _, module in self.named_modules())

    def children(self) -> Iterator[Module]:
        return (module for _, module in self.named_children())

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Each parameter once, even if several layers share it."""
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    # State

    def state_dict(
        self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """Read-only snapshots of the parameters and the persistent buffers, by name.

        With `keep_vars`, the tensors themselves. A module that defines `get_extra_state` and
        `set_extra_state` adds a value of its own.
        """
        mistake_warnings.warn_of_hidden_parts(self, stacklevel=3)
        return state.gather(self, {} if destination is None else destination, prefix, keep_vars)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> IncompatibleKeys:
        """Copy values in, and report the keys that did not match. On an error, nothing changes.

        Each tensor keeps its dtype and device, or with `assign` takes those of its new value.
        """
        return state.load(self, state_dict, strict, assign)

    def to(self, *targets: Any, device: Any = None, dtype: Any = None) -> Self:
        """Move to a device or a namespace, or convert the floating-point tensors, in place."""
        place, dtype = parse_targets(targets, device, dtype)
        if dtype is not None and not dtypes.is_inexact(dtype):
            raise TypeError(f"A module converts to floating-point dtypes only, not to {dtype}.")

        def moved(x: Tensor) -> Tensor:
            converts = dtypes.is_floating(x.dtype) or (dtype and x.dtype.kind == dtype.kind)
            return asarray(x, dtype if converts else None, device=place)

        # Convert all first, so that running out of memory leaves the model where it was.
        changes = [
            (p, moved(p.detach()), None if p.grad is None else moved(p.grad.detach()))
            for p in self.parameters()
        ]
        buffers = {id(buffer): moved(buffer) for buffer in self.buffers()}
        for parameter, data, gradient in changes:  # optimizers hold these very objects
            parameter.data, parameter.grad = data, gradient
        for module in self.modules():  # a buffer is replaced, as its caller may still use it
            for name, buffer in module._own_buffers():
                setattr(module, name, buffers[id(buffer)])
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: Any = None) -> Self:
        return self.to(f"cuda:{device}" if isinstance(device, int) else device or "cuda")

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def bfloat16(self) -> Self:
        return self.to(dtype="bfloat16")

    def train(self, mode: bool = True) -> Self:
        """Switch dropout and batch norm to training, or with False to evaluation."""
        if not isinstance(mode, bool):
            raise ValueError(f"train() takes True or False, not {mode!r}.")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        # Not through parameters(), whose search of plain lists is too slow for every step.
        clear_gradients((p for _, p in self._named(Module._own_parameters, "")), set_to_none)

    def apply(self, fn: Callable[[Module], Any]) -> Self:
        """Call `fn` on every module, children first."""
        for child in self.children():
            child.apply(fn)
        fn(self)
        return self

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._shown)

    def _repr_html_(self) -> str | None:
        return registry.render_html(self)

    def __repr__(self) -> str:
        lines = [f"({name}): {child!r}" for name, child in self._own(Module)]
        if not lines:
            return f"{type(self).__name__}({self.extra_repr()})"
        body = "\n".join(filter(None, [self.extra_repr(), *lines]))
        return f"{type(self).__name__}(\n{textwrap.indent(body, '  ')}\n)"


def clear_gradients(parameters: Any, set_to_none: bool) -> None:
    for parameter in parameters:
        if set_to_none:
            parameter._grad = None
        elif parameter.grad is not None:
            parameter.grad = zeros_like(parameter)


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _once(named: Iterator[tuple[str, Any]], remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, part in named:
        if not remove_duplicate or id(part) not in seen:
            seen.add(id(part))
            yield name, part
