"""`export`: capture a model's call, and write its graph to an ONNX file."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xpgrad.formats.atomic import replacing
from xpgrad.formats.onnx.batch_axes import with_dynamic_batch
from xpgrad.formats.onnx.example import NAME, Example, leaf_names
from xpgrad.formats.onnx.model import to_model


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
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{NAME} needs a str or a Path as path, not a {type(path).__name__}.")
    if isinstance(args, list):
        raise TypeError(f"{NAME} takes the example's arguments as a tuple: (x,) or (x, y).")
    if batch_axes is not None and not dynamic_batch:
        raise ValueError("batch_axes needs dynamic_batch=True.")
    example = Example(model, args if isinstance(args, tuple) else (args,), dict(kwargs or {}))
    inputs = _names(input_names, example.names, "input_names")
    with replacing(path) as draft:
        if dynamic_batch:
            graph = with_dynamic_batch(example, batch_axes)
        else:
            graph = example.record(*example.inputs)
        outputs = _names(output_names, list(leaf_names("output", graph.outputs)), "output_names")
        if not outputs:
            raise TypeError("The model returns no tensor, so there is nothing to export.")
        if len({*inputs, *outputs}) < len(inputs) + len(outputs):
            raise ValueError(f"The inputs {inputs} and the outputs {outputs} need distinct names.")
        onnx_model = to_model(graph, inputs, outputs, example.weight_names())
        draft.write_bytes(onnx_model.SerializeToString())


def _names(given: Sequence[str] | None, usual: list[str], option: str) -> list[str]:
    if given is None:
        return usual
    if isinstance(given, str) or len(given) != len(usual) or not all(given):
        raise ValueError(f"{option} needs a list with a name for each of {usual}, not {given!r}.")
    return list(given)
