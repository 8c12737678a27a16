"""Weight norm and spectral norm, with PyTorch's keys such as `weight_g` and `weight_orig`."""

from dataclasses import dataclass
from typing import Any, TypeVar

from xpgrad.core.shapes import as_axis
from xpgrad.nn import init
from xpgrad.nn.functional import normalize
from xpgrad.nn.module import Module
from xpgrad.nn.parameter import Parameter
from xpgrad.nn.utils.computed_weights import ComputedWeight
from xpgrad.ops.norms import vector_norm
from xpgrad.tensors.functions.creation import zeros
from xpgrad.tensors.functions.manipulation import moveaxis
from xpgrad.tensors.tensor import Tensor, wrap

__all__ = ["remove_spectral_norm", "remove_weight_norm", "spectral_norm", "weight_norm"]

Layer = TypeVar("Layer", bound=Module)


@dataclass(unsafe_hash=True)
class _Reparametrization(ComputedWeight):
    """A computed weight that is also a forward pre-hook, where spectral norm iterates."""

    dim: int | None

    def __call__(self, module: Module, args: Any) -> None:
        if self.name in vars(module):  # a pickle from an earlier release stores the weight
            self.attach(module)

    def install(self, module: Layer, parts: dict[str, Tensor]) -> Layer:
        delattr(module, self.name)
        for suffix, part in parts.items():
            setattr(module, f"{self.name}_{suffix}", part)
        self.attach(module)
        module.register_forward_pre_hook(self)
        return module

    @classmethod
    def remove(cls, module: Layer, name: str, suffixes: tuple[str, ...]) -> Layer:
        hooks = (module._hook_tables or {}).get("before forward", {})
        for key, (hook, _) in hooks.items():
            if type(hook) is cls and hook.name == name:
                learns = getattr(module, f"{name}_{suffixes[0]}").requires_grad
                hook.detach(module)
                setattr(module, name, Parameter(hook.weight(module), learns))
                for suffix in suffixes:
                    delattr(module, f"{name}_{suffix}")
                del hooks[key]
                return module
        raise ValueError(f"The {name} of {type(module).__name__} has no such norm to remove.")


class _WeightNorm(_Reparametrization):
    def lengths(self, v: Tensor) -> Tensor:
        if self.dim in (None, -1):
            return wrap(vector_norm(v._share(), tuple(range(v.ndim)), 2)).reshape(())
        kept = as_axis(self.dim, v.ndim)
        return wrap(vector_norm(v._share(), tuple(a for a in range(v.ndim) if a != kept), 2))

    def weight(self, module: Module) -> Tensor:
        g, v = getattr(module, f"{self.name}_g"), getattr(module, f"{self.name}_v")
        return v * (g / self.lengths(v))


def weight_norm(module: Layer, name: str = "weight", dim: int | None = 0) -> Layer:
    """Learn a weight as `weight_g` * `weight_v` / |`weight_v`|, with a norm per slice of `dim`."""
    weight, hook = module.get_parameter(name), _WeightNorm(name, dim)
    parts = {"g": hook.lengths(weight), "v": weight}
    return hook.install(
        module, {key: Parameter(x, weight.requires_grad) for key, x in parts.items()}
    )


def remove_weight_norm(module: Layer, name: str = "weight") -> Layer:
    """Undo `weight_norm`, and keep the weight as a plain parameter."""
    return _WeightNorm.remove(module, name, ("v", "g"))


@dataclass(unsafe_hash=True)
class _SpectralNorm(_Reparametrization):
    dim: int
    iterations: int
    eps: float

    def _parts(self, module: Module) -> tuple[Tensor, ...]:
        weight, u, v = (getattr(module, f"{self.name}_{suffix}") for suffix in ("orig", "u", "v"))
        return weight, moveaxis(weight, self.dim, 0).reshape(len(u), len(v)), u, v

    def weight(self, module: Module) -> Tensor:
        weight, matrix, u, v = self._parts(module)
        return weight / (u @ (matrix @ v))

    def __call__(self, module: Module, args: Any) -> None:
        _, matrix, u, v = self._parts(module)
        for _ in range(self.iterations if module.training else 0):
            v[...] = normalize(u @ matrix.detach(), dim=0, eps=self.eps)
            u[...] = normalize(matrix.detach() @ v, dim=0, eps=self.eps)
        super().__call__(module, args)


def spectral_norm(
    module: Layer,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> Layer:
    """Divide a weight by its largest singular value, which power iteration tracks in training."""
    if n_power_iterations < 1:
        raise ValueError(f"n_power_iterations must be positive, not {n_power_iterations}.")
    weight = module.get_parameter(name)
    dim = as_axis(int(getattr(module, "transposed", 0)) if dim is None else dim, weight.ndim)
    for suffix, length in (("u", weight.shape[dim]), ("v", weight.size // weight.shape[dim])):
        start = init.normal_(zeros(length, weight.dtype, device=weight.device))
        module.register_buffer(f"{name}_{suffix}", normalize(start, dim=0, eps=eps))
    return _SpectralNorm(name, dim, n_power_iterations, eps).install(module, {"orig": weight})


def remove_spectral_norm(module: Layer, name: str = "weight") -> Layer:
    """Undo `spectral_norm`, and keep the normalized weight as a plain parameter."""
    return _SpectralNorm.remove(module, name, ("orig", "u", "v"))
