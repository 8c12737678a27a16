"""Parameter groups, and the checks of their settings."""

from collections.abc import Iterable
from typing import Any

from xpgrad.tensors.tensor import Tensor

Group = dict[str, Any]  # "params", and settings such as "lr"
Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]


def check_not_negative(group: Group, *names: str) -> None:
    for name in names:
        if type(group[name]) is str:  # as YAML reads 1e-3
            raise TypeError(f"{name} must be a number, not the string {group[name]!r}.")
        if not group[name] >= 0:
            raise ValueError(f"{name} must not be negative, but is {group[name]}.")


def reject_options(**options: bool) -> None:
    for name, wanted in options.items():
        if wanted:
            raise NotImplementedError(f"{name}=True is not supported.")


def has_sparse_gradient(group: Group) -> bool:
    return any(p._grad is not None and p._grad.is_sparse for p in group["params"])


def check_no_sparse_decay(group: Group) -> None:
    if group["weight_decay"] and has_sparse_gradient(group):
        raise ValueError(
            "weight_decay changes every row, so it cannot go with a sparse gradient. Give the "
            "table a parameter group with weight_decay=0."
        )
