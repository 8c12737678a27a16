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
from xpgrad.nn.local_attributes import overriding
from xpgrad.tensors.functions.creation import zeros
from xpgrad.tensors.functions.elementwise import sqrt
from xpgrad.tensors.tensor import Tensor, as_tensor

Pairs = list[tuple[nn.Module, nn.Module]]  # a convolution, and the batch norm that follows it
Hooks = list[tuple[nn.Module, Callable[..., Any]]]


@dataclass
class Calibration:
    """Both tables are keyed by the id of a convolution. One that no batch reached has no range."""

    ranges: dict[int, tuple[float, float]] = field(default_factory=dict)
    norms: dict[int, nn.Module] = field(default_factory=dict)


def calibrate(
    model: nn.Module, convs: list[nn.Module], norms: list[nn.Module], batches: Iterable[Any]
) -> Calibration:
    """Run the batches in evaluation mode. The model is left as it was.

    A convolution and a batch norm can fold only if that is right in each batch that calls either.
    """
    found, count = Calibration(), 0
    partners: dict[int, nn.Module | None] = {}  # by a layer's id: what it folds with, if anything
    with overriding([(x, {"training": x.training}) for x in model.modules()]):
        model.eval()
        for batch in batches:
            count += 1
            expected, called, pairs = _observed(model, convs, norms, batch, found)
            pairs = [
                (conv, norm)
                for conv, norm in pairs
                if partners.get(id(conv), norm) is norm and partners.get(id(norm), conv) is conv
            ]
            if not _can_fold(model, pairs, batch, expected):
                pairs = [pair for pair in pairs if _can_fold(model, [pair], batch, expected)]
            partners |= dict.fromkeys(called)
            for conv, norm in pairs:
                partners[id(conv)], partners[id(norm)] = norm, conv
    if not count:
        raise ValueError("calibration has no batches. Pass a few, as in calibration=[images].")
    for conv in convs:
        if (partner := partners.get(id(conv))) is not None and partners[id(partner)] is conv:
            found.norms[id(conv)] = partner
    return found


def _observed(
    model: nn.Module, convs: list[nn.Module], norms: list[nn.Module], batch: Any, found: Calibration
) -> tuple[list[np.ndarray], set[int], Pairs]:
    """Run one batch, and widen the ranges in `found`.

    Returns the results, the ids of the layers that ran, and the pairs that may be able to fold.
    """
    called = set[int]()
    pairs: dict[int, tuple[nn.Module, nn.Module]] = {}  # by the id of the norm
    sources: dict[int, tuple[Tensor, nn.Module]] = {}  # by id: a result, and its convolution

    def after_conv(conv: nn.Module, args: Any, kwargs: Any, out: Tensor) -> None:
        x = as_tensor([*args, *kwargs.values()][0])
        low, high = found.ranges.get(id(conv), (0.0, 0.0))  # padding needs an exact zero
        if x.size:  # NumPy's minimum and maximum keep NaN, which is refused later
            low, high = np.minimum(low, x.min().item()), np.maximum(high, x.max().item())
            found.ranges[id(conv)] = float(low), float(high)
            sources[id(out)] = out, conv
            called.add(id(conv))

    def after_norm(norm: nn.Module, args: Any, kwargs: Any, out: Tensor) -> None:
        called.update([id(norm)] if out.size else [])
        if args and (source := sources.get(id(args[0]))) and args[0].ndim == source[1].weight.ndim:
            pairs[id(norm)] = source[1], norm

    with _hooked([(x, after_conv) for x in convs] + [(x, after_norm) for x in norms]):
        return _run(model, batch), called, [*pairs.values()]


def _can_fold(model: nn.Module, pairs: Pairs, batch: object, expected: list[np.ndarray]) -> bool:
    """Whether the results stay the same with each batch norm moved into its convolution.

    They do not if anything else reads a convolution's result, or a norm has another source too.
    Folding also changes the weights. To find other code that reads those, they are negated here,
    and the convolution's result is negated back, which is exact.
    """
    hooks: Hooks = []
    for conv, norm in pairs:
        hooks += [(conv, lambda _, args, kwargs, out, norm=norm: norm.forward(-out))]
        hooks += [(norm, lambda _, args, kwargs, out: [*args, *kwargs.values()][0])]
    negated = [(conv, {name: -x for name, x in conv._own(Tensor)}) for conv, _ in pairs]
    with _hooked(hooks), overriding(negated):
        found = _run(model, batch) if pairs else []
    same = (np.array_equal(a, b, equal_nan=True) for a, b in zip(found, expected, strict=False))
    return len(found) == len(expected) > 0 and all(same)


def _run(model: nn.Module, batch: object) -> list[np.ndarray]:
    args = batch if isinstance(batch, tuple | list) else [batch]
    try:
        out = model(**batch) if isinstance(batch, Mapping) else model(*args)
    except TypeError as error:
        error.add_note("A calibration batch is the model's arguments: leave out any labels.")
        raise
    return [x.to("cpu").numpy() for x in tree_leaves(out) if isinstance(x, Tensor)]


@contextlib.contextmanager
def _hooked(hooks: Hooks) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer, hook in hooks:
            stack.callback(layer.register_forward_hook(hook, with_kwargs=True).remove)
        yield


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
