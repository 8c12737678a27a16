"""The names of a model's inputs and outputs, which ONNX export and `xg.serve` share."""

import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from xpgrad.nn.module import Module


def parameter_names(model: Callable[..., Any]) -> Iterator[str]:
    """A name for each positional argument: that of its parameter, if it has one."""
    function, names = model.forward if isinstance(model, Module) else model, []
    if inspect.isfunction(function) or inspect.ismethod(function):
        parameters = inspect.signature(function).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return itertools.chain(names, (f"input_{i}" for i in itertools.count(len(names))))


def leaf_names(stem: str, tree: Any) -> Iterator[str]:
    """A name for each leaf: the stem and the keys that lead to it, joined by underscores."""
    if isinstance(tree, dict | tuple | list):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaf_names(f"{stem}_{key}", branch)
    elif tree is not None:
        yield stem
