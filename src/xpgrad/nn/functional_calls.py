"""Calling a module as a pure function of its parameters, for `grad` and `vmap`."""

from collections.abc import Mapping, Sequence
from typing import Any

from xpgrad.core.errors import ShapeError
from xpgrad.nn.local_attributes import overriding
from xpgrad.nn.module import Module
from xpgrad.nn.parameter import Parameter
from xpgrad.tensors.functions.manipulation import stack
from xpgrad.tensors.memory_order import keep
from xpgrad.tensors.tensor import Tensor, as_tensor

__all__ = ["functional_call", "stack_module_state"]

Place = tuple[Module, str]


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Mapping[str, Any] | Sequence[Mapping[str, Any]],
    args: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """`module(*args, **kwargs)`, with these tensors in place of its own for the one call.

    Other threads keep seeing the module's own tensors. A value for a tied weight is used under
    all of that weight's names. With `strict`, every parameter and buffer needs a value.

    >>> import xpgrad as xg
    >>> layer = xg.nn.Linear(2, 1, bias=False)
    >>> loss = lambda parameters: functional_call(layer, parameters, xg.tensor([3.0, 4.0])).sum()
    >>> xg.grad(loss)(dict(layer.named_parameters()))["weight"].tolist()
    [[3.0, 4.0]]
    """
    dicts = parameter_and_buffer_dicts
    dicts = [dicts] if isinstance(dicts, Mapping) else list(dicts)
    given = {key: value for one in dicts for key, value in one.items()}
    if len(given) < sum(map(len, dicts)):
        twice = [key for key in given if sum(key in one for one in dicts) > 1]
        raise ValueError(f"functional_call got several values for {twice}.")
    places = _tensor_places(module)
    own = {key: vars(owner)[name] for key, (owner, name) in places.items()}
    unexpected = [key for key in given if key not in own]
    if unexpected:  # a misspelt name would otherwise get a gradient of zeros
        raise KeyError(f"{type(module).__name__} has no tensors named {unexpected}.")
    keys = _with_tied_names(given, own) if tie_weights else {key: key for key in given}
    state = {id(x) for x in (*module.parameters(), *module.buffers())} if strict else set()
    if missing := [key for key, x in own.items() if id(x) in state and key not in keys]:
        raise KeyError(f"With strict=True, functional_call needs values for {missing}.")
    substitutes = {key: _substitute(value, own[key], key) for key, value in given.items()}
    args = () if args is None else args if isinstance(args, tuple) else (args,)
    overrides: dict[int, tuple[Module, dict[str, object]]] = {}
    for key, source in keys.items():
        owner, name = places[key]
        overrides.setdefault(id(owner), (owner, {}))[1][name] = substitutes[source]
    with overriding(overrides.values()):
        try:
            return module(*args, **(kwargs or {}))
        finally:  # a buffer that `forward` has reassigned goes back into the caller's dict
            last = {key: vars(places[key][0]).get(places[key][1]) for key in given}
            for one in dicts:
                for key in [key for key in one if last[key] is not substitutes[key]]:
                    one[key] = last[key]  # type: ignore[index]


def _tensor_places(module: Module) -> dict[str, Place]:
    return {
        f"{path}.{name}" if path else name: (owner, name)
        for path, owner in module._traverse()
        for name, _ in owner._own(Tensor)
    }


def _with_tied_names(given: Mapping[str, Any], own: dict[str, Tensor]) -> dict[str, str]:
    """For each name that is to be replaced, the name under which its value was given."""
    sources: dict[int, str] = {}
    for key in given:
        first = sources.setdefault(id(own[key]), key)
        if given[first] is not given[key]:
            raise ValueError(
                f"{first} and {key} are tied, but got a value each. Give one of them, as "
                "named_parameters() does, or pass tie_weights=False."
            )
    return {key: sources[id(x)] for key, x in own.items() if id(x) in sources}


def _substitute(value: Any, original: Tensor, key: str) -> Tensor:
    """The value as a tensor. In place of a parameter it is a `Parameter` with the same data."""
    tensor = as_tensor(value, original.device)
    if not isinstance(original, Parameter):
        return tensor
    if tensor.shape != original.shape:
        raise ShapeError(
            f"{key} has shape {original.shape}, but its value has {tensor.shape}. "
            "For a stack of models, map over the first axis with xg.vmap."
        )
    alias = Parameter.__new__(Parameter)
    alias._cell, alias._view, alias._is_mutable = tensor._cell, tensor._view, True
    return keep(alias, tensor)


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of models of one class, stacked for `vmap` as new leaves."""
    if len({(type(model), model.training) for model in models}) != 1:
        raise ValueError("stack_module_state needs models of one class, in one training mode.")
    return (
        _stacked([dict(model.named_parameters()) for model in models]),
        _stacked([dict(model.named_buffers()) for model in models]),
    )


def _stacked(states: list[dict[str, Any]]) -> dict[str, Tensor]:
    if odd := {key for state in states for key in state.keys() ^ states[0].keys()}:
        raise ValueError(f"Only some of these models have {sorted(odd)}.")
    return {
        key: stack([state[key].detach() for state in states]).requires_grad_(x.requires_grad)
        for key, x in states[0].items()
    }
