"""What all optimizers share: parameter groups, state, and the loop over parameters."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from xpgrad.core import dtypes
from xpgrad.core.boxes import Value
from xpgrad.core.errors import ShapeError
from xpgrad.core.trees import tree_map
from xpgrad.nn.module import clear_gradients
from xpgrad.ops.pointwise import negative
from xpgrad.tensors.creation import asarray, tensor, zeros_like
from xpgrad.tensors.tape import enable_grad, off_tape
from xpgrad.tensors.tensor import Tensor
from xpgrad.tensors.writes import claim, frozen

Group = dict[str, Any]


class Optimizer:
    """The base of optimizers. `params` holds tensors, or dicts of "params" and own settings."""

    def __init__(self, params: Iterable[Any], defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor) or not isinstance(params, Iterable):
            raise TypeError(
                f"An optimizer takes model.parameters() or a list, not a {type(params).__name__}."
            )
        self.defaults = defaults
        self.state: dict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        entries = list(params)
        if not entries:
            raise ValueError("The optimizer got no parameters.")
        for group in entries if isinstance(entries[0], dict) else [{"params": entries}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters with settings of their own."""
        given = param_group["params"]
        entries = [given] if isinstance(given, Tensor) else list(given)
        group = self.defaults | param_group
        if entries and all(isinstance(entry, tuple) for entry in entries):
            group["param_names"], entries = map(list, zip(*entries, strict=True))
        seen = set(map(id, self._parameters()))
        for parameter in entries:
            if not isinstance(parameter, Tensor):
                raise TypeError(f"An optimizer updates tensors, not a {type(parameter).__name__}.")
            if not parameter.is_leaf:
                raise ValueError(
                    f"The tensor of shape {parameter.shape} was computed from others, so it gets "
                    "no .grad. Make it a leaf with .detach().requires_grad_()."
                )
            if id(parameter) in seen:
                raise ValueError(f"A parameter of shape {parameter.shape} was given twice.")
            seen.add(id(parameter))
        self._check(group)
        self.param_groups.append(group | {"params": entries})

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Forget the gradients, which otherwise add up from one `backward()` to the next."""
        clear_gradients(self._parameters(), set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. `closure` first computes the loss anew."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        updates = []
        for group in self.param_groups:  # check all first, so that an error changes nothing
            self._check(group)
            for parameter in group["params"]:
                if parameter._grad is not None:
                    value = off_tape(parameter._peek(), "An optimizer")
                    if dtypes.dtype_of(value).kind == "c":
                        raise TypeError("Optimizers take real parameters, not complex ones.")
                    gradient = off_tape(parameter._grad._peek(), "An optimizer")
                    updates.append((parameter, value, gradient, group))
        while updates:  # popping frees each old value as soon as it is replaced
            parameter, value, gradient, group = updates.pop()
            gradient = negative(gradient) if group.get("maximize") else gradient
            self._update(parameter, value, gradient, group)
        return loss

    def _check(self, group: Group) -> None:
        """Raise if a setting is out of range."""

    def _update(self, parameter: Tensor, value: Value, gradient: Value, group: Group) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define step().")

    def _claim(self, parameter: Tensor, name: str) -> Value:
        """An array of state, zeros at first, for a kernel to overwrite. It follows `.to()`."""
        state = self.state[parameter]
        kept = state.get(name)
        if kept is None or kept.shape != parameter.shape:
            kept = state[name] = zeros_like(parameter)
        elif kept._peek().dtype is not parameter._peek().dtype or kept.device != parameter.device:
            kept = state[name] = asarray(kept, parameter.dtype, device=parameter.device)
        return claim(kept)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the settings and the state. Parameters appear as their numbers."""
        numbers = {id(parameter): n for n, parameter in enumerate(self._parameters())}
        state = {numbers[id(p)]: self.state[p] for p in self._parameters() if self.state.get(p)}
        groups = [
            group | {"params": [numbers[id(parameter)] for parameter in group["params"]]}
            for group in self.param_groups
        ]
        whole = {"state": state, "param_groups": groups}
        return tree_map(lambda x: frozen(x) if isinstance(x, Tensor) else x, whole)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take over saved settings and state. On an error, nothing changes."""
        saved_groups = state_dict["param_groups"]
        ours, theirs = ([len(g["params"]) for g in x] for x in (self.param_groups, saved_groups))
        if ours != theirs:
            raise ValueError(f"The saved groups have {theirs} parameters, but these have {ours}.")
        groups, state = [], defaultdict(dict)  # type: ignore[var-annotated]
        for group, saved in zip(self.param_groups, saved_groups, strict=True):
            if missing := [key for key in self.defaults if key not in saved]:
                raise ValueError(f"This is no state of {type(self).__name__}: it lacks {missing}.")
            groups.append(group | dict(saved) | {"params": group["params"]})
            self._check(groups[-1])
            for parameter, number in zip(group["params"], saved["params"], strict=True):
                for name, item in state_dict["state"].get(number, {}).items():
                    state[parameter][name] = _restored(name, item, parameter)
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        self.state = state

    def __repr__(self) -> str:
        settings = ({k: v for k, v in g.items() if k != "params"} for g in self.param_groups)
        return f"{type(self).__name__}({', '.join(map(str, settings))})"


def _restored(name: str, item: Any, parameter: Tensor) -> Any:
    if name == "step":
        return int(item)
    if not hasattr(item, "shape"):
        return item
    restored = tensor(item, parameter.dtype, device=parameter.device)
    if restored.shape != parameter.shape and restored.ndim:
        raise ShapeError(f"The saved {name} has shape {restored.shape}, not {parameter.shape}.")
    return restored


def check_not_negative(group: Group, *names: str) -> None:
    for name in names:
        if not group[name] >= 0:
            raise ValueError(f"{name} must not be negative, but is {group[name]}.")


def refuse_options(**options: bool) -> None:
    for name, wanted in options.items():
        if wanted:
            raise NotImplementedError(f"{name}=True is not supported.")
