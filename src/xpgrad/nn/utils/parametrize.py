"""Learn a weight as a function of another tensor, to keep it positive, symmetric and the like."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from xpgrad.core.capture_api import capturing
from xpgrad.nn.containers import ModuleDict, ModuleList
from xpgrad.nn.module import Module
from xpgrad.nn.parameter import Buffer, Parameter
from xpgrad.nn.utils.computed_weights import ComputedWeight
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = [
    "ParametrizationList", "cached", "is_parametrized", "register_parametrization",
    "remove_parametrizations",
]  # fmt: skip

_cache: ContextVar[dict[Any, Tensor] | None] = ContextVar("parametrize_cache", default=None)


class ParametrizationList(ModuleList):
    """The functions that give a weight, and their input: `original`, or `original0` and so on."""

    def __init__(self, first: Module, original: Tensor) -> None:
        super().__init__([first])
        parts = self._inverted(original)
        self._originals = list(parts)
        for name, part in parts.items():
            if name == "original":  # the same object, which an optimizer may hold
                original.data, part = part, original
            elif isinstance(original, Parameter):
                part = Parameter(part, original.requires_grad)
            _register(self, name, part)

    def _inverted(self, value: Any) -> dict[str, Any]:
        with no_grad():
            for step in reversed(self):
                value = step.right_inverse(value) if hasattr(step, "right_inverse") else value
        if isinstance(value, Tensor):
            return {"original": value}
        return {f"original{i}": part for i, part in enumerate(value)}

    def right_inverse(self, value: Tensor) -> None:
        """Set the originals so that the weight becomes `value`."""
        if missing := [type(step).__name__ for step in self if not hasattr(step, "right_inverse")]:
            raise RuntimeError(f"Assigning this weight needs a right_inverse in {missing[0]}.")
        self.load_state_dict(self._inverted(as_tensor(value)), strict=False)

    def forward(self) -> Tensor:
        values = [getattr(self, name) for name in self._originals]
        for step in self:
            values = [step(*values)]
        return values[0]


class _Parametrized(ComputedWeight):
    def weight(self, module: Module) -> Tensor:
        steps = module.parametrizations[self.name]
        if (cache := _cache.get()) is None:
            return steps()
        if (key := (steps, capturing.get())) not in cache:  # a graph must compute its own
            cache[key] = steps()
        return cache[key]

    def __set__(self, module: Module, value: Any) -> None:
        module.parametrizations[self.name].right_inverse(value)


@contextmanager
def cached() -> Iterator[None]:
    """A block in which each parametrized weight is computed only once."""
    token = _cache.set({} if _cache.get() is None else _cache.get())
    try:
        yield
    finally:
        _cache.reset(token)


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether this tensor of the module, or by default any, has a parametrization."""
    lists = getattr(module, "parametrizations", None)
    return isinstance(lists, ModuleDict) and (tensor_name is None or tensor_name in lists)


def register_parametrization(
    module: Module, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Module:
    """Make a parameter or buffer `parametrization(original)`, after any earlier parametrization.

    Unless `unsafe`, the weight must keep its shape and dtype.
    """
    name, is_first = tensor_name, not is_parametrized(module, tensor_name)
    if is_first and name not in dict(module._own_parameters() + module._own_buffers()):
        raise ValueError(f"{type(module).__name__} has no parameter or buffer {name!r}.")
    weight = getattr(module, name)
    before = weight.detach()
    parametrization.train(module.training)
    steps = ParametrizationList(parametrization, weight) if is_first else None
    after = before if unsafe else parametrization(weight) if steps is None else steps()
    if (after.shape, after.dtype) != (before.shape, before.dtype):
        if is_first:
            weight.data = before
        raise ValueError(
            f"The parametrization turns {name} from {before.dtype} {before.shape} into "
            f"{after.dtype} {after.shape}. If that is meant, pass unsafe=True."
        )
    if steps is None:
        module.parametrizations[name].append(parametrization)
        return module
    delattr(module, name)
    if not is_parametrized(module):
        module.parametrizations = ModuleDict()
    module.parametrizations[name] = steps
    _Parametrized(name).attach(module)
    return module


def remove_parametrizations(
    module: Module, tensor_name: str, leave_parametrized: bool = True
) -> Module:
    """Make the weight a plain tensor again, with its present value or else with the original's."""
    if not is_parametrized(module, tensor_name):
        raise ValueError(f"{type(module).__name__}.{tensor_name} has no parametrization.")
    steps = module.parametrizations[tensor_name]
    original = getattr(steps, steps._originals[0])
    if steps._originals != ["original"]:
        if not leave_parametrized:
            raise ValueError(f"{tensor_name} has several originals: pass leave_parametrized=True.")
        is_learnt = isinstance(original, Parameter)
        original = Parameter(steps(), original.requires_grad) if is_learnt else Buffer(steps())
    elif leave_parametrized:
        original.data = steps()
    _Parametrized(tensor_name).detach(module)
    del module.parametrizations[tensor_name]
    if not module.parametrizations:
        del module.parametrizations
    _register(module, tensor_name, original)
    return module


def _register(module: Module, name: str, x: Any) -> None:
    (module.register_parameter if isinstance(x, Parameter) else module.register_buffer)(name, x)
