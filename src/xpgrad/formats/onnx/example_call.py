"""The example call that is exported: its named inputs, and capturing it without side effects."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from xpgrad.compiler.capture import capture
from xpgrad.compiler.passes.basic import prune
from xpgrad.core.boxes import Value
from xpgrad.core.errors import CaptureError
from xpgrad.core.graph import Graph
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.formats.io_names import leaf_names, parameter_names
from xpgrad.formats.onnx.model import needs_formula, translatable
from xpgrad.nn.containers import ModuleList
from xpgrad.nn.local_attributes import overriding
from xpgrad.nn.module import Module
from xpgrad.tensors.tape import no_grad, off_tape
from xpgrad.tensors.tensor import Tensor, as_tensor
from xpgrad.transforms.common import is_numbers

NAME = "xg.onnx.export"


class Example:
    """A call of a model, as a function of the arrays among its arguments."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        owners = _modules_in(model)
        self.model, self.root = model, owners[0] if len(owners) == 1 else ModuleList(owners)
        self.modules = list(self.root.modules())
        self.state: dict[str, Tensor] = dict(self.root.named_parameters())
        self.state.update(self.root.named_buffers())
        device = next((x.device for x in self.state.values()), None)

        def tensor(leaf: Any) -> Any:
            return as_tensor(leaf, device) if hasattr(leaf, "shape") or is_numbers(leaf) else leaf

        self.arguments = args, kwargs = tree_map(tensor, (args, kwargs), is_leaf=is_numbers)
        named = [*zip(parameter_names(model), args, strict=False), *kwargs.items()]
        names = (name for stem, tree in named for name in leaf_names(stem, tree))
        leaves = zip(names, tree_leaves(self.arguments), strict=True)
        tensors = [(name, x) for name, x in leaves if isinstance(x, Tensor)]
        self.names = [name for name, _ in tensors]
        self.inputs = [off_tape(x._share(), NAME) for _, x in tensors]

    def weight_names(self) -> dict[int, str]:
        """The name of each parameter and buffer, by the id of its array."""
        return {id(off_tape(x._borrow(), NAME)): name for name, x in self.state.items()}

    def record(self, *inputs: Value, **symbols: Any) -> Graph:
        """The graph of a call on these inputs. `symbols` are options of `capture`."""

        def call(*tensors: Tensor) -> Any:
            rest = iter(tensors)
            args, kwargs = tree_map(
                lambda x: next(rest) if isinstance(x, Tensor) else x, self.arguments
            )
            return self.model(*args, **kwargs)

        with no_grad(), self._evaluating():
            graph = prune(capture(call, *inputs, name=NAME, expands=needs_formula, **symbols))
        translatable(graph)  # raise now, before other lengths are tried
        return graph

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """Evaluation mode for a block. Afterwards, restore the modules' attributes and values."""
        attributes = [(x, {"training": x.training, **vars(x)}) for x in self.modules]
        values = [(x._cell, x._cell.value) for x in self.state.values()]
        for cell, _ in values:
            cell.exclusive = False  # a write must copy, and leave the old value intact
        buffers = {name: x._cell.value for name, x in self.root.named_buffers()}
        try:
            with overriding(attributes):  # other threads may be training the model
                self.root.eval()
                yield
                now = list(self.root.named_buffers())
            for name, x in now:
                if name in buffers and x._cell.value is not buffers[name]:
                    raise CaptureError(
                        f"The model changes its buffer {name} in evaluation mode, and an ONNX "
                        "model keeps no state. Pass that in as an input, and return its new value."
                    )
        finally:
            for cell, value in values:
                if cell.value is not value:
                    cell.replace(value)
            for module, old in attributes:
                for name in vars(module).keys() - old.keys() - set(dir(Module)) - {"_names"}:
                    delattr(module, name)


def _modules_in(model: Any) -> list[Module]:
    """The model itself, the owner of a method, or the modules that a function's code names."""
    if isinstance(model, partial):
        return _modules_in(model.func)
    candidates = [getattr(model, "__self__", model)]
    if inspect.isfunction(function := inspect.unwrap(model)):
        variables = inspect.getclosurevars(function)
        candidates = [*variables.nonlocals.values(), *variables.globals.values()]
    return [x for x in candidates if isinstance(x, Module)]
