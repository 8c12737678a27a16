"""`export`: capture a model's call, and write its graph to an ONNX file."""

import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from xpgrad.compiler.anybatch import Axes, NoGeneralGraph, for_any_batch, resized
from xpgrad.compiler.capture import capture
from xpgrad.compiler.graph import Graph
from xpgrad.compiler.passes import prune
from xpgrad.core.boxes import Value, is_number
from xpgrad.core.errors import CaptureError, ShapeError
from xpgrad.core.shapes import as_axis
from xpgrad.core.trees import tree_leaves, tree_map
from xpgrad.formats.atomic import replacing
from xpgrad.nn.module import Module
from xpgrad.nn.transformer import (
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)
from xpgrad.tensors.calls import is_numbers
from xpgrad.tensors.tape import no_grad, off_tape
from xpgrad.tensors.tensor import Tensor, as_tensor

NAME = "xg.onnx.export"
MOST_GUESSES = 64


def export(
    model: Callable[..., Any],
    args: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_batch: bool = False,
    batch_axes: int | Sequence[int | None] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Write what `model(*args, **kwargs)` computes in evaluation mode as an ONNX model.

    The arrays among the arguments become its inputs. With `dynamic_batch`, it takes any batch
    size. `batch_axes` then says where that is, for all inputs or for each, with None for nowhere.
    """
    from xpgrad.formats.onnx.model import to_model

    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{NAME} needs a str or a Path as path, not a {type(path).__name__}.")
    if batch_axes is not None and not dynamic_batch:
        raise ValueError("batch_axes needs dynamic_batch=True.")
    example = _Example(model, args if isinstance(args, tuple) else (args,), dict(kwargs or {}))
    inputs = _names(input_names, example.names, "input_names")
    with replacing(path) as draft, _evaluating(example.modules):
        if dynamic_batch:
            graph = _for_any_batch(example, batch_axes)
        else:
            graph = example.record(*example.inputs)
        usual = list(_leaf_names("output", graph.outputs))
        outputs = _names(output_names, usual, "output_names")
        if not outputs:
            raise TypeError("The model returns no tensor, so there is nothing to export.")
        if len({*inputs, *outputs}) < len(inputs) + len(outputs):
            raise ValueError(f"The inputs {inputs} and the outputs {outputs} need distinct names.")
        weights = {id(off_tape(x._peek(), NAME)): name for name, x in example.state}
        draft.write_bytes(to_model(graph, inputs, outputs, weights).SerializeToString())


class _Example:
    """A call of a model, as a function of the arrays among its arguments."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        owner = getattr(model, "__self__", model)  # a method, such as model.encode
        is_module = isinstance(owner, Module)
        self.model, self.modules = model, list(owner.modules()) if is_module else []
        self.buffers = dict(owner.named_buffers()) if is_module else {}
        self.state = [*owner.named_parameters(), *self.buffers.items()] if is_module else []
        device = self.state[0][1].device if self.state else None

        def tensor(leaf: Any) -> Any:
            is_setting = is_number(leaf) or not (hasattr(leaf, "shape") or is_numbers(leaf))
            return leaf if is_setting else as_tensor(leaf, device)

        self.arguments = args, kwargs = tree_map(tensor, (args, kwargs), is_leaf=is_numbers)
        named = {**dict(zip(_parameter_names(model), args, strict=False)), **kwargs}
        leaves = zip(_leaf_names("", named), tree_leaves(named), strict=True)
        tensors = [(name, x) for name, x in leaves if isinstance(x, Tensor)]
        self.names = [name for name, _ in tensors]
        self.inputs = [off_tape(x._read(), NAME) for _, x in tensors]

    def record(self, *inputs: Value) -> Graph:
        from xpgrad.formats.onnx.model import needs_formula, translatable

        def call(*tensors: Tensor) -> Any:
            rest = iter(tensors)
            args, kwargs = tree_map(
                lambda x: next(rest) if isinstance(x, Tensor) else x, self.arguments
            )
            return self.model(*args, **kwargs)

        with no_grad(), self._state_kept():
            graph = prune(capture(call, *inputs, name=NAME, expands=needs_formula))
        translatable(graph)  # to refuse at once, and not after trying other batch sizes
        return graph

    @contextmanager
    def _state_kept(self) -> Iterator[None]:
        """Undo what a call does to the modules. One that changes a buffer cannot be exported."""
        attributes = [dict(vars(module)) for module in self.modules]
        cells = [(x._cell, x._cell.value) for _, x in self.state]
        for cell, _ in cells:
            cell.private = False
        before = [(name, x, x._cell, x._cell.value) for name, x in self.buffers.items()]
        try:
            yield
            now: Any = dict(self.modules[0].named_buffers()) if before else {}
            for name, x, cell, value in before:
                if now.get(name) is not x or x._cell is not cell or cell.value is not value:
                    raise CaptureError(
                        f"The model changes its buffer {name} in evaluation mode, and an ONNX "
                        "model keeps no state. Pass that in as an input, and return its new value."
                    )
        finally:
            for cell, value in cells:
                if cell.value is not value:
                    cell.replace(value)
            for module, old in zip(self.modules, attributes, strict=True):
                vars(module).clear()
                vars(module).update(old)


@contextmanager
def _evaluating(modules: list[Module]) -> Iterator[None]:
    modes = [module.training for module in modules]
    try:
        if modules:
            modules[0].eval()
        yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            module.training = mode


def _for_any_batch(example: _Example, batch_axes: Any) -> Graph:
    axes = _guessed_axes(example) if batch_axes is None else _given_axes(example, batch_axes)
    sizes = {
        x.shape[axis] for x, axis in zip(example.inputs, axes, strict=True) if axis is not None
    }
    if len(sizes) != 1 or 0 in sizes:
        shapes = [tuple(x.shape) for x in example.inputs]
        raise ShapeError(
            f"dynamic_batch needs one batch size, of 1 or more, at the axes {list(axes)} of the "
            f"inputs, which have the shapes {shapes}."
        )
    try:
        return for_any_batch(example.record, example.inputs, axes)
    except NoGeneralGraph as error:
        advice = f"The batch axes were {list(axes)}: pass batch_axes, or dynamic_batch=False."
        raise CaptureError(f"{error} {advice}") from error.__cause__


def _given_axes(example: _Example, axes: Any) -> Axes:
    if not isinstance(axes, Sequence):
        axes = [axes] * len(example.inputs)
    if len(axes) != len(example.inputs):
        raise ValueError(
            f"batch_axes={axes} needs an entry for each of the inputs {example.names}."
        )
    pairs = zip(axes, example.inputs, strict=True)
    return [None if axis is None else as_axis(axis, x.ndim) for axis, x in pairs]


def _guessed_axes(example: _Example) -> Axes:
    """The first array sets the batch size. In another, any axis of that length may be the batch."""
    first = next((x for x in example.inputs if x.ndim), None)
    if first is None:
        return [None] * len(example.inputs)
    usual = int(first.ndim == 3 and not _is_batch_first(example.model))
    batch, choices = first.shape[usual], []
    for x in example.inputs:
        fitting = [axis for axis, length in enumerate(x.shape) if length == batch]
        fitting.sort(key=lambda axis: axis != (usual if x.ndim == 3 else 0))
        choices.append([usual] if x is first else [*fitting, None])
    guesses = list(itertools.islice(itertools.product(*choices), MOST_GUESSES))
    lengths = {length for x in example.inputs for length in x.shape}
    unlike = next(size for size in itertools.count(2) if size not in lengths)
    for axes in guesses if len(guesses) > 1 and batch else ():
        try:
            example.record(*resized(example.inputs, axes, unlike))
        except (ValueError, IndexError):
            continue
        return axes
    return guesses[0]


def _is_batch_first(model: Any) -> bool:
    """False for a recurrent or attention layer, or a stack of them, that takes the time first."""
    if isinstance(model, TransformerEncoder | TransformerDecoder):
        return all(map(_is_batch_first, model.layers))
    if isinstance(model, TransformerEncoderLayer | TransformerDecoderLayer):
        return model.self_attn.batch_first
    return getattr(model, "batch_first", True)


def _parameter_names(model: Any) -> Iterator[str]:
    """A name for each positional argument: that of its parameter, if it has one."""
    function = model.forward if isinstance(model, Module) else model
    parameters = (
        inspect.signature(function).parameters.values()
        if inspect.isroutine(function) and not inspect.isbuiltin(function)
        else ()
    )
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return itertools.chain(names, (f"input_{i}" for i in itertools.count(len(names))))


def _leaf_names(stem: str, tree: Any) -> Iterator[str]:
    """A name for each leaf: the keys that lead to it, joined by underscores."""
    if isinstance(tree, dict | tuple | list):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _leaf_names(f"{stem}_{key}" if stem else str(key), branch)
    elif tree is not None:
        yield stem


def _names(given: Sequence[str] | None, usual: list[str], option: str) -> list[str]:
    if given is None:
        return usual
    if isinstance(given, str) or len(given) != len(usual) or not all(given):
        raise ValueError(f"{option} needs a list with a name for each of {usual}, not {given!r}.")
    return list(given)
