"""`export`: capture a model's call, and write its graph to an ONNX file."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from xpgrad.core.errors import ShapeError
from xpgrad.core.shapes import as_axis
from xpgrad.core.symbols import Scope
from xpgrad.formats.atomic import replacing
from xpgrad.formats.io_names import leaf_names
from xpgrad.formats.onnx.batch_axes import free_batch
from xpgrad.formats.onnx.builder import ExternalData
from xpgrad.formats.onnx.example_call import NAME, Example
from xpgrad.formats.onnx.free_axes import FreeAxes, with_free_axes
from xpgrad.formats.onnx.model import ModelEnds, needs_external_data, to_model, translatable


def export(
    model: Callable[..., Any],
    args: Any,
    path: str | os.PathLike[str],
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    dynamic_batch: bool = False,
    batch_axes: int | Sequence[int | None] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> None:
    """Write what `model(*args, **kwargs)` computes in evaluation mode as an ONNX model.

    The arrays among the arguments become its inputs. `dynamic_axes` names the axes that may have
    any length, as in `{"tokens": {0: "batch", 1: "length"}}`. `dynamic_batch` frees the batch axis
    alone. `batch_axes` then says where that is, for all inputs or for each, with None for nowhere.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{NAME} needs a str or a Path as path, not a {type(path).__name__}.")
    if isinstance(args, list):
        raise TypeError(f"{NAME} takes the example's arguments as a tuple: (x,) or (x, y).")
    if batch_axes is not None and not dynamic_batch:
        raise ValueError("batch_axes needs dynamic_batch=True.")
    if dynamic_axes and dynamic_batch:
        raise ValueError("Pass dynamic_axes or dynamic_batch=True, but not both.")
    example = Example(model, args if isinstance(args, tuple) else (args,), dict(kwargs or {}))
    inputs = _names(input_names, example.names, "input_names")
    named = {key: _named_axes(key, axes) for key, axes in (dynamic_axes or {}).items()}
    free = free_batch(example, batch_axes) if dynamic_batch else _free(example, inputs, named)
    with ExitStack() as files:
        draft = files.enter_context(replacing(path))
        if any(free):
            graph, scope, axes = with_free_axes(example, free)
        else:
            graph, scope, axes = example.record(*example.inputs), Scope(is_recording=False), []
        outputs = _names(output_names, list(leaf_names("output", graph.outputs)), "output_names")
        if not outputs:
            raise TypeError("The model returns no tensor, so there is nothing to export.")
        if len({*inputs, *outputs}) < len(inputs) + len(outputs):
            raise ValueError(f"The inputs {inputs} and the outputs {outputs} need distinct names.")
        if unknown := named.keys() - {*inputs, *outputs}:
            raise ValueError(
                f"dynamic_axes has {sorted(unknown)}, which are not among the inputs {inputs} "
                f"and the outputs {outputs}."
            )
        graph, data = translatable(graph), None
        if needs_external_data(graph):  # this file is replaced just before the model
            location = f"{Path(path).name}.data"
            data_draft = files.enter_context(replacing(Path(path).with_name(location)))
            data = ExternalData(files.enter_context(data_draft.open("wb")), location)
        ends = ModelEnds(inputs, outputs, dict(zip(scope.inputs, axes, strict=True)), named)
        onnx_model = to_model(graph, scope, ends, example.weight_names(), data)
        draft.write_bytes(onnx_model.SerializeToString())


def _named_axes(key: str, axes: Mapping[int, str] | Sequence[int]) -> dict[int, str]:
    """As in PyTorch, the axes in a list get names of their own."""
    if isinstance(axes, list | tuple):
        return {axis: f"{key}_dynamic_axes_{i}" for i, axis in enumerate(axes, 1)}
    if not isinstance(axes, Mapping) or not all(x and type(x) is str for x in axes.values()):
        raise TypeError(f"dynamic_axes[{key!r}] needs a list of axes, or a name for each axis.")
    return dict(axes)


def _free(example: Example, inputs: list[str], named: dict[str, dict[int, str]]) -> FreeAxes:
    free, lengths = [], dict[str, int]()
    for key, x in zip(inputs, example.inputs, strict=True):
        free.append({as_axis(axis, x.ndim): name for axis, name in named.get(key, {}).items()})
        for axis, name in free[-1].items():
            if lengths.setdefault(name, x.shape[axis]) != x.shape[axis]:
                raise ShapeError(
                    f"The axes named {name!r} need one length. But it is "
                    f"{lengths[name]}, and {key} has the shape {tuple(x.shape)}."
                )
    return free


def _names(given: Sequence[str] | None, usual: list[str], option: str) -> list[str]:
    if given is None:
        return usual
    if isinstance(given, str) or len(given) != len(usual) or not all(given):
        raise ValueError(f"{option} needs a list with a name for each of {usual}, not {given!r}.")
    return list(given)
