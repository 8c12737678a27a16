"""What int8 convolutions need from sample batches: input ranges, and which batch norms can fold."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xpgrad import nn
from xpgrad.core.trees import tree_leaves
from xpgrad.nn.functional.operands import wide_dtype
from xpgrad.tensors.functions.creation import zeros
from xpgrad.tensors.functions.elementwise import sqrt
from xpgrad.tensors.tensor import Tensor, as_tensor

Pairs = list[tuple[nn.Module, nn.Module]]  # a convolution, and the batch norm that follows it


@dataclass
class Calibration:
    """Both tables are keyed by the id of a convolution. One that no batch reached has no range."""

    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)
    norms: dict[int, nn.Module] = field(default_factory=dict)


def calibrate(
    model: nn.Module, convs: list[nn.Module], norms: list[nn.Module], batches: Iterable[Any]
) -> Calibration:
    """Run the batches in evaluation mode. The model is left as it was."""
    found, pairs = Calibration(), dict[int, tuple[nn.Module, nn.Module]]()
    latest: dict[
        int, tuple[Tensor, nn.Module]
    ] = {}  # by id: a convolution's result, and that layer

    def after_conv(conv: nn.Module, args: Any, kwargs: Any, out: Tensor) -> None:
        x = as_tensor([*args, *kwargs.values()][0])
        low, high = found.ranges.get(id(conv), (0.0, 0.0))  # padding needs an exact zero
        if x.size:  # NumPy's minimum and maximum keep NaN, which is refused later
            low, high = np.minimum(low, x.min().item()), np.maximum(high, x.max().item())
            found.ranges[id(conv)] = float(low), float(high)
            latest[id(out)] = out, conv

    def after_norm(norm: nn.Module, args: Any, kwargs: Any, out: Tensor) -> None:
        if args and (source := latest.get(id(args[0]))) and args[0].ndim == source[1].weight.ndim:
            pairs[id(source[1])] = source[1], norm

    with _evaluating(model):
        batch = None
        with _hooked([(x, after_conv) for x in convs] + [(x, after_norm) for x in norms]):
            for batch in batches:
                pairs.clear()  # only those of the last batch are checked below
                expected = _run(model, batch)
                latest.clear()
        if batch is None:
            raise ValueError("calibration has no batches. Pass a few, as in calibration=[images].")
        foldable = [*pairs.values()]
        if not _can_fold(model, foldable, batch, expected):
            foldable = [pair for pair in foldable if _can_fold(model, [pair], batch, expected)]
    found.norms = {id(conv): norm for conv, norm in foldable}
    return found


def _can_fold(model: nn.Module, pairs: Pairs, batch: Any, expected: list[np.ndarray]) -> bool:
    """Whether the results stay the same with each batch norm moved into its convolution.

    They do not if anything else reads a convolution's result, or a norm has another source too.
    """
    hooks: list[Any] = []
    for conv, norm in pairs:
        hooks += [(conv, lambda _, args, kwargs, out, norm=norm: norm.forward(out))]
        hooks += [(norm, lambda _, args, kwargs, out: [*args, *kwargs.values()][0])]
    with _hooked(hooks):
        found = _run(model, batch) if pairs else []
    same = (np.array_equal(a, b, equal_nan=True) for a, b in zip(found, expected, strict=False))
    return len(found) == len(expected) > 0 and all(same)


def _run(model: nn.Module, batch: Any) -> list[np.ndarray]:
    args = batch if isinstance(batch, tuple | list) else [batch]
    try:
        out = model(**batch) if isinstance(batch, Mapping) else model(*args)
    except TypeError as error:
        error.add_note("A calibration batch is the model's arguments: leave out any labels.")
        raise
    return [x.to("cpu").numpy() for x in tree_leaves(out) if isinstance(x, Tensor)]


@contextlib.contextmanager
def _hooked(hooks: list[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer, hook in hooks:
            stack.callback(layer.register_forward_hook(hook, with_kwargs=True).remove)
        yield


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def input_grid(low: float, high: float, name: str) -> list[float]:
    """The scale and zero point with which the codes from -128 to 127 cover this range."""
    if not math.isfinite(high - low):
        raise ValueError(f"During calibration, the input of {name} was NaN or infinite.")
    if high == low:  # every later input would be clipped to zero
        raise ValueError(
            f"During calibration, the input of {name} was always zero. Calibrate on real data."
        )
    scale = max((high - low) / 255, 1e-30)
    return [scale, round(-low / scale) - 128]


def folded(conv: nn.Module, norm: nn.Module | None) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that equals norm(conv(x)) in evaluation."""
    weight = conv.weight.detach().astype(wide_dtype(conv.weight.dtype))
    bias = zeros(len(weight), weight.dtype, device=weight.device)
    bias = bias if conv.bias is None else bias + conv.bias.detach()
    if norm is not None:
        gain = (1 if norm.weight is None else norm.weight) / sqrt(norm.running_var + norm.eps)
        bias = (bias - norm.running_mean) * gain + (0 if norm.bias is None else norm.bias)
        weight = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
    return weight, bias.astype(conv.weight.dtype)
