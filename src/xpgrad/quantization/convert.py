"""Choosing the layers of a model to quantize, and making a copy in which they are replaced."""

import copy
import fnmatch
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np

from xpgrad import nn
from xpgrad.core.dtypes import float32, int32, is_floating
from xpgrad.core.errors import ShapeError
from xpgrad.ops.quantized import STRIP
from xpgrad.quantization import layers
from xpgrad.quantization.calibration import Calibration, calibrate, folded, input_grid
from xpgrad.quantization.rounding import Packed, aligned, check_format, finite_on_host, pack
from xpgrad.tensors.functions.creation import asarray, zeros
from xpgrad.tensors.functions.manipulation import moveaxis
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor, wrap

DENSE = {
    nn.Linear: layers.QuantizedLinear,
    layers.FakeQuantizedLinear: layers.QuantizedLinear,
    nn.Embedding: layers.QuantizedEmbedding,
    layers.FakeQuantizedEmbedding: layers.QuantizedEmbedding,
}
CONVS = nn.Conv1d, nn.Conv2d, nn.Conv3d
BATCH_NORMS = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d

Exclusions = str | type | nn.Module | Iterable[str | type | nn.Module]
Named = list[tuple[str, nn.Module]]


def quantize(
    model: nn.Module,
    bits: int = 8,
    *,
    group_size: int = 32,
    exclude: Exclusions = (),
    calibration: Iterable[Any] | None = None,
) -> nn.Module:
    """A copy of the model whose linear layers and embeddings have weights of 16, 8 or 4 bits.

    At 4 bits, each `group_size` weights share a scale, and embeddings keep 8 bits. `exclude` lists
    layers to leave as they are: by name, by a pattern such as "*.head", by class, or themselves.
    Given `calibration`, a few batches of the model's arguments, convolutions become int8 too.

    >>> quantize(nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 2)), bits=4, exclude="1")
    Sequential(
      (0): QuantizedLinear((32, 64), bits=4)
      (1): Linear(32, 2, bias=True)
    )
    """
    check_format(bits, group_size)
    chosen, replaced = _chosen(model, exclude), dict[int, nn.Module]()
    with no_grad():
        for tied in _tied_layers(model, chosen):
            name, first = tied[0]
            packed = pack(first.weight, _bits_for(tied, bits), int(group_size), f"{name}weight")
            replaced |= {id(layer): DENSE[type(layer)](layer, packed) for _, layer in tied}
        if calibration is not None:
            replaced |= _quantized_convs(model, chosen, calibration)
    if not replaced:
        raise ValueError(
            f"This {type(model).__name__} has no nn.Linear or nn.Embedding that can be quantized. "
            "For convolutions, pass a few batches as calibration."
        )
    return _copy_with(model, replaced)


def prepare_qat(
    model: nn.Module, bits: int = 8, *, group_size: int = 32, exclude: Exclusions = ()
) -> nn.Module:
    """A copy for quantization-aware training: its layers compute with `fake_quantize`d weights.

    The names of the parameters stay. After training, call `quantize` with the same settings.
    """
    check_format(bits, group_size)
    memo: dict[int, Any] = {}
    model = copy.deepcopy(model, memo)
    items = [memo.get(id(x), x) if isinstance(x, nn.Module) else x for x in _listed(exclude)]
    for tied in _tied_layers(model, _chosen(model, items)):
        for _, layer in tied:
            is_table = isinstance(layer, nn.Embedding)
            layer.__class__ = (
                layers.FakeQuantizedEmbedding if is_table else layers.FakeQuantizedLinear
            )
            layer.bits, layer.group_size = _bits_for(tied, bits), group_size
    return model


def load_quantized(model: nn.Module, state: Mapping[str, Any]) -> nn.Module:
    """A copy of a model that is not quantized, with the layers and state of one that was.

    `state` is the quantized model's state dict. The weights that it replaces are never read.
    """
    replaced, shared = dict[int, nn.Module](), dict[int, Packed]()
    for name, layer in _named(model):
        if f"{name}folded" in state and type(layer) in BATCH_NORMS:
            replaced[id(layer)] = layers.FoldedBatchNorm(layer)
        elif f"{name}codes" in state and type(layer) in (*DENSE, *CONVS):
            try:
                replaced[id(layer)] = _empty_layer(layer, name, state, shared)
            except ShapeError as error:
                raise ShapeError(
                    f"The state does not fit the layer {name[:-1]!r}. {error}"
                ) from None
    model = _copy_with(model, replaced)
    model.load_state_dict(state)
    for codes, _, _ in shared.values():
        if isinstance(codes.array, np.ndarray):
            codes.data = wrap(aligned(codes.array))
    return model


def _empty_layer(
    layer: nn.Module, name: str, state: Mapping[str, Any], shared: dict[int, Packed]
) -> nn.Module:
    """A quantized layer whose buffers have the shapes of those in `state`."""
    weight = layer.weight
    if id(weight) not in shared or type(layer) in CONVS:
        saved = [state.get(name + key) for key in ("codes", "scales")]
        codes, scales = (
            x if x is None else zeros(x.shape, asarray(x).dtype, device=weight.device)
            for x in saved
        )
        bits = 8 if type(layer) in CONVS else 16 if scales is None else {2: 8}.get(scales.ndim, 4)
        shared[id(weight)] = Packed(cast(Tensor, codes), scales, bits)
    packed = shared[id(weight)]
    if type(layer) in DENSE:
        return DENSE[type(layer)](layer, packed)
    blanks = (2, float32), (len(packed.codes) * STRIP, int32), (len(weight), weight.dtype)
    grid, sums, bias = (zeros(n, dtype, device=weight.device) for n, dtype in blanks)
    return layers.QuantizedConv(layer, packed, grid, sums, bias)


def _named(model: nn.Module, remove_duplicate: bool = True) -> Named:
    """The modules, each with the prefix of its keys in a state dict."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"Quantization takes an nn.Module, not a {type(model).__name__}.")
    found = model.named_modules(remove_duplicate=remove_duplicate)
    return [(f"{name}." if name else "", module) for name, module in found]


def _listed(exclude: Exclusions) -> list[str | type | nn.Module]:
    return [exclude] if isinstance(exclude, str | type | nn.Module) else list(exclude)


def _chosen(model: nn.Module, exclude: Exclusions) -> Named:
    """The modules that are not excluded, and that have no hooks or parts beyond the usual."""
    named, left_out = _named(model, remove_duplicate=False), set[int]()
    for item in _listed(exclude):
        matches = [module for name, module in named if _matches(item, name[:-1], module)]
        if not matches and not isinstance(item, type):
            raise ValueError(f"exclude has {item!r}, which is none of model.named_modules().")
        left_out |= {id(inner) for module in matches for inner in module.modules()}
    return [(name, x) for name, x in _named(model) if id(x) not in left_out and _is_plain(x)]


def _matches(item: object, name: str, module: nn.Module) -> bool:
    if isinstance(item, str):
        return name == item or fnmatch.fnmatchcase(name, item)
    return isinstance(module, item) if isinstance(item, type) else module is item


def _is_plain(layer: nn.Module) -> bool:
    """Whether a layer is one that we know, with nothing added that a replacement would lose."""
    if any((layer._hook_tables or {}).values()) or "forward" in vars(layer) or layer._modules:
        return False
    if type(layer) in BATCH_NORMS:
        return layer.running_mean is not None
    if type(layer) not in (*DENSE, *CONVS) or dict(layer._own(Tensor)).keys() - {"weight", "bias"}:
        return False
    is_usual = getattr(layer, "max_norm", None) is None and getattr(layer, "groups", 1) == 1
    return is_usual and layer.weight.size > 0 and is_floating(layer.weight.dtype)


def _tied_layers(model: nn.Module, chosen: Named) -> list[Named]:
    """The dense layers, grouped by weight. A weight that another layer keeps is not quantized."""
    groups: dict[int, Named] = {}
    for name, layer in chosen:
        if type(layer) in DENSE:
            groups.setdefault(id(layer.weight), []).append((name, layer))
    dense = {id(layer) for tied in groups.values() for _, layer in tied}
    kept = {id(x) for m in model.modules() if id(m) not in dense for x in m.parameters(False)}
    return [tied for weight, tied in groups.items() if weight not in kept]


def _bits_for(tied: Named, bits: int) -> int:
    """At 4 bits, an embedding and the output layer tied to it would lose too much accuracy."""
    has_table = any(isinstance(layer, nn.Embedding) for _, layer in tied)
    return int(max(bits, 8) if has_table else bits)


def _quantized_convs(
    model: nn.Module, chosen: Named, batches: Iterable[object]
) -> dict[int, nn.Module]:
    if hasattr(batches, "shape") or isinstance(batches, Mapping):
        raise TypeError("calibration is a list of batches. For one batch, pass calibration=[x].")
    convs = [(name, layer) for name, layer in chosen if type(layer) in CONVS]
    for name, conv in convs:  # before a bad weight spoils the inputs of later layers
        finite_on_host(conv.weight, f"{name}weight")
    norms = [layer for _, layer in chosen if type(layer) in BATCH_NORMS]
    found = calibrate(model, [conv for _, conv in convs], norms, batches)
    replaced: dict[int, nn.Module] = {
        id(x): layers.FoldedBatchNorm(x) for x in found.norms.values()
    }
    for name, conv in convs:
        if id(conv) in found.ranges:
            replaced[id(conv)] = _quantized_conv(conv, name, found)
    return replaced


def _quantized_conv(conv: nn.Module, name: str, found: Calibration) -> nn.Module:
    weight, bias = folded(conv, norm := found.norms.get(id(conv)))
    label = f"{name}weight" + (", with its batch norm folded in," if norm else "")
    packed = pack(moveaxis(weight, 1, -1).reshape(len(weight), -1), 8, 0, label)
    sums = (packed.codes.to("cpu").numpy().astype(int32) - 128).sum((1, 3), int32).ravel()
    grid = np.array(input_grid(*found.ranges[id(conv)], name[:-1] or "the model"), float32)
    place = weight.device
    return layers.QuantizedConv(
        conv, packed, asarray(grid).to(place), asarray(sums).to(place), bias
    )


def _copy_with(model: nn.Module, replaced: dict[int, nn.Module]) -> nn.Module:
    """A deep copy in which these modules, by id, are replaced wherever the model refers to them."""
    memo: dict[int, Any] = dict(replaced)
    markers: dict[Any, Tensor] = {}  # shared, as a compiled model checks each tensor at each call
    for layer in replaced.values():
        if isinstance(layer, layers.QuantizedLayer):
            layer.like, layer.weight_shape = (
                markers.setdefault((x.shape, x.dtype, x.device), x)
                for x in (layer.like, layer.weight_shape)
            )
        if isinstance(layer, layers.QuantizedLinear):
            layer.bias = copy.deepcopy(layer.bias, memo)
    return copy.deepcopy(model, memo)
