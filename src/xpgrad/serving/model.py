"""The served model as a function of named arrays, and its copy for the worker process."""

import inspect
import io
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np

from xpgrad.compiler.frontend.compiled import Compiled, CompiledModule
from xpgrad.core.adapters import Device
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.formats.io_names import leaf_names, parameter_names
from xpgrad.nn.module import Module
from xpgrad.serving.protocol import DATATYPES, Arrays
from xpgrad.tensors.functions.creation import asarray
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor, as_tensor
from xpgrad.transforms.common import is_numbers


@dataclass
class Input:
    """Stands for an array among the example's arguments. Without a device, it stays NumPy's."""

    name: str
    device: Device | None


class ServedModel:
    """Calls a model with a request's arrays in the places of the example's."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.lift = True
        if isinstance(function, CompiledModule):
            function = function._compiled
        if isinstance(function, Compiled):  # unwrap it: the worker process compiles it again
            function, self.lift = function.__wrapped__, function._lift
        self.function, self.example = function, Arrays()
        weights = function.parameters() if isinstance(function, Module) else ()
        device = next((weight.device for weight in weights), None)
        args = tree_map(
            lambda x: as_tensor(x, device) if is_numbers(x) else x, args, is_leaf=is_numbers
        )
        stems = zip(parameter_names(function), args, strict=False)
        names = (name for stem, tree in stems for name in leaf_names(stem, tree))

        def as_input(leaf: object) -> object:
            name = next(names)
            if not hasattr(leaf, "shape"):
                return leaf
            if name in self.example:
                raise ValueError(f"Two inputs would both be named {name!r}.")
            self.example[name] = _on_host(leaf, name).copy()
            stays_numpy = isinstance(leaf, np.ndarray) and not isinstance(function, Module)
            return Input(name, None if stays_numpy else device or as_tensor(leaf).device)

        self.args = tree_map(as_input, args)
        if not self.example:
            raise TypeError("xg.serve needs at least one array among the example's arguments.")

    def __call__(self, inputs: Arrays) -> Arrays:
        def filled(leaf: object) -> object:
            if not isinstance(leaf, Input):
                return leaf
            array = inputs[leaf.name].copy()  # the model may write to its arguments
            return array if leaf.device is None else asarray(array, device=leaf.device)

        with no_grad():
            result = self.function(*tree_map(filled, self.args))
        outputs = Arrays()
        for name, leaf in zip(leaf_names("output", result), tree_leaves(result), strict=True):
            if name in outputs:
                raise ValueError(f"Two outputs would both be named {name!r}.")
            outputs[name] = _on_host(leaf, name).copy()
        if not outputs:
            raise TypeError("The model returns no array, so there is nothing to serve.")
        return outputs


def _on_host(value: object, name: str) -> np.ndarray:
    array = as_tensor(value).numpy() if hasattr(value, "shape") else np.asarray(value)
    if array.dtype.name not in DATATYPES:
        raise TypeError(f"The protocol has no datatype for {name}, which is {array.dtype}.")
    return array


def pickled(model: ServedModel) -> tuple[bytes, list[Module]]:
    """Two pickles in a row, the model and the list of the modules in it; and that list."""
    modules: list[Module] = []

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, Module):
                modules.append(value)
            if isinstance(value, Compiled):  # by its name, the worker could not find it
                return Compiled, (value.__wrapped__, value._lift)
            return super().reducer_override(value)

    pickler = Pickler(stream := io.BytesIO())
    try:
        with _pickled_by_value(model.function):
            pickler.dump(model)
            pickler.dump(modules)
    except Exception as error:
        raise TypeError(f"xg.serve cannot copy the model to its worker process: {error}") from error
    return stream.getvalue(), modules


def unpickled(pickles: bytes) -> ServedModel:
    """A copy of the model, in evaluation mode, from the bytes that `pickled` made."""
    unpickler = pickle.Unpickler(io.BytesIO(pickles))
    model, modules = unpickler.load(), unpickler.load()
    for module in modules:
        module.eval()
    return model


@contextmanager
def _pickled_by_value(function: Callable[..., Any]) -> Iterator[None]:
    """Copy a function with its globals. A fresh import would lack the weights loaded since."""
    function = inspect.unwrap(getattr(function, "func", function))
    name = function.__module__ if inspect.isfunction(function) else None
    with ExitStack() as stack:
        is_foreign = name in sys.modules and not f"{name}.".startswith("xpgrad.")
        if name and is_foreign and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        yield


@contextmanager
def evaluating(modules: list[Module]) -> Iterator[None]:
    """Evaluation mode for a block, which must leave the modules' buffers as they are."""
    modes = [module.training for module in modules]
    try:
        for module in modules:
            module.eval()
        before = _buffer_versions(modules)
        yield
        for (owner, name), (buffer, version) in _buffer_versions(modules).items():
            old, old_version = before.get((owner, name), (buffer, version))
            if old is not buffer or old_version != version:
                raise ValueError(
                    f"The model changes its buffer {name} in evaluation mode, so one request "
                    "would affect the next. Pass that in as an input, and return its new value."
                )
    finally:
        for module, mode in zip(modules, modes, strict=True):  # parents come before children
            module.train(mode)


def _buffer_versions(modules: list[Module]) -> dict[tuple[int, str], tuple[Tensor, int]]:
    return {(id(m), name): (x, x._cell.version) for m in modules for name, x in m._own_buffers()}
