"""`Module`, the base of all layers. Parameters, buffers and children are plain attributes."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from xpgrad.core import dtypes
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.nn import mistake_warnings
from xpgrad.nn import state_dict as state
from xpgrad.nn.functional.operands import wide_dtype
from xpgrad.nn.hooks import Hooked
from xpgrad.nn.local_attributes import local_attributes
from xpgrad.nn.parameter import Buffer, Parameter
from xpgrad.nn.state_dict import IncompatibleKeys
from xpgrad.nn.state_dict import copy_for as copy_for
from xpgrad.tensors import registry, tape
from xpgrad.tensors.functions.creation import asarray, parse_targets
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = ["Module"]


class Module(Hooked):
    """A function with parameters. Assign parameters and layers as attributes, and define `forward`.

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
    _optional_state: tuple[str, ...] = ()  # names that a loaded state dict may lack
    _accumulators: tuple[str, ...] = ()  # buffers that stay float32 in a half-precision model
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
                self._mark_buffer(name, value.persistent)
            elif name in self._buffers:
                value = as_tensor(value)
            elif isinstance(value, Tensor):
                mistake_warnings.warn_if_computed(self, name, value)
            elif name == "requires_grad" and sys._getframe(1).f_locals.get("self") is not self:
                self.requires_grad_(bool(value))  # a module's own methods may keep such a flag
        if (local := local_attributes.get().get(id(self))) is not None:
            if not hasattr(getattr(type(self), name, None), "__set__"):  # not a property
                local.attributes[name] = value
            if name in local.overridden:
                return
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if (local := local_attributes.get().get(id(self))) is not None:
            local.attributes.pop(name, None)
            if name in local.overridden:
                return
        super().__delattr__(name)
        if name in self._buffers:
            del vars(self)["_buffers"][name]

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes or {})
        for name, value in slots.items():
            object.__setattr__(self, name, value)
        if self._buffers:  # a shallow copy must not share this dict with its original
            self._buffers = dict(self._buffers)

    # Parameters, buffers and children

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        """Add a tensor that moves with the module and, if persistent, is saved, but not trained."""
        self._check_name(name)
        self._mark_buffer(name, persistent)
        setattr(self, name, tensor)

    def _mark_buffer(self, name: str, persistent: bool) -> None:
        if "_buffers" not in vars(self):
            self._buffers = {}
        vars(self)["_buffers"][name] = persistent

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
        if (part := owner._own_part(name, kind)) is not None:
            return part
        parts = dict(owner._own_buffers() if kind is Buffer else owner._own(kind))
        raise AttributeError(
            f"{path or type(self).__name__} has no {kind.__name__.lower()} {name!r}, "
            f"only {list(parts)}."
        )

    def _own_part(self, name: str, kind: type) -> Any:
        """This module's own child, parameter or buffer of that name, or None."""
        part = vars(self).get(name)
        if kind is Buffer:
            is_plain = isinstance(part, Tensor) and not isinstance(part, Parameter)
            return part if is_plain and name in self._buffers else None
        return part if isinstance(part, kind) else None

    @property
    def _modules(self) -> Mapping[str, Module]:
        """The children by name, which much code written for PyTorch reads."""
        return _Children(self)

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

    def _traverse(
        self, prefix: str = "", unique: bool = False, skipped: set[int] | None = None
    ) -> Iterator[tuple[str, Module]]:
        """This module and those inside it, depth first. A link back to an ancestor is left out.

        A shared module comes under each of its names, or with `unique` under the first only.
        """
        skipped = set() if skipped is None else skipped
        if id(self) in skipped:
            return
        skipped.add(id(self))
        yield prefix, self
        for name, child in self._own(Module):
            yield from child._traverse(_join(prefix, name), unique, skipped)
        if not unique:
            skipped.remove(id(self))

    def _named(
        self,
        own: Callable[[Module], list[tuple[str, Tensor]]],
        prefix: str = "",
        recurse: bool = True,
        unique: bool = True,
    ) -> Iterator[tuple[str, Any]]:
        """The tensors that `own` lists for each module, with their full names."""
        modules = self._traverse(prefix, unique) if recurse else [(prefix, self)]
        named = ((_join(path, name), x) for path, module in modules for name, x in own(module))
        return _unique(named) if unique else named

    def named_modules(
        self, *, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        return self._traverse(prefix, remove_duplicate)

    def named_children(self) -> Iterator[tuple[str, Module]]:
        return _unique(self._own(Module))

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        if recurse:
            mistake_warnings.warn_of_hidden_parts(self, stacklevel=4)
            mistake_warnings.warn_of_mixed_dtypes(self, [*self._named(Module._own_parameters)])
        return self._named(Module._own_parameters, prefix, recurse, remove_duplicate)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        return self._named(Module._own_buffers, prefix, recurse, remove_duplicate)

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

        `keep_vars` gives the live tensors instead. If a module defines `get_extra_state`, its
        result is saved too, and goes to `set_extra_state` on loading.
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

    def to(self, *targets: Any, device: DeviceLike = None, dtype: DTypeLike = None) -> Self:
        """Move to a device or a namespace, or convert the floating-point tensors, in place."""
        place, dtype = parse_targets(targets, device, dtype)
        if dtype is not None and not dtypes.is_inexact(dtype):
            raise TypeError(f"A module converts to floating-point dtypes only, not to {dtype}.")

        def moved(x: Tensor, is_accumulator: bool = False) -> Tensor:
            if not dtype or not (dtypes.is_floating(x.dtype) or x.dtype.kind == dtype.kind):
                return asarray(x, device=place)
            return asarray(x, wide_dtype(dtype) if is_accumulator else dtype, device=place)

        mistake_warnings.warn_of_hidden_parts(self, stacklevel=3)
        # Convert all first, so that running out of memory leaves the model where it was.
        values = [(p, moved(p.detach())) for _, p in self._named(Module._own_parameters)]
        changes = [(p, x, None if p.grad is None else p.grad.detach().to(x)) for p, x in values]
        buffers = {
            id(buffer): moved(buffer, name in module._accumulators)
            for module in self.modules()
            for name, buffer in module._own_buffers()
        }
        for parameter, data, gradient in changes:  # in place, since optimizers hold the parameters
            parameter.data, parameter.grad = data, gradient
        for module in self.modules():  # buffers get new tensors: the user may hold the old ones
            for name, buffer in module._own_buffers():
                setattr(module, name, buffers[id(buffer)])
        return self

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(self, device: DeviceLike = None) -> Self:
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
        self.training, waiting, seen = mode, [*self.children()][::-1], {id(self)}
        while waiting:  # a loop, so that a shared module is visited once
            if id(module := waiting.pop()) not in seen:
                seen.add(id(module))
                if getattr(module.train, "__func__", None) is Module.train:
                    module.training = mode
                    waiting += [*module.children()][::-1]
                else:
                    module.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        # parameters() also searches plain lists for forgotten layers, which would slow every step.
        tape.clear_gradients((p for _, p in self._named(Module._own_parameters)), set_to_none)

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


class _Children(Mapping[str, Module]):
    """A read-only view of a module's children, in which a lookup takes constant time."""

    def __init__(self, module: Module) -> None:
        self._module = module

    def __getitem__(self, name: str) -> Module:
        if (child := self._module._own_part(name, Module)) is None:
            raise KeyError(name)
        return child

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self._module._own(Module))

    def __len__(self) -> int:
        return len(self._module._own(Module))

    def items(self) -> Any:  # a real dict view, so that `reversed` works on it
        return dict(self._module._own(Module)).items()

    def keys(self) -> Any:
        return dict(self.items()).keys()

    def values(self) -> Any:
        return dict(self.items()).values()


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _unique(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen = set()
    for name, part in named:
        if id(part) not in seen:
            seen.add(id(part))
            yield name, part
