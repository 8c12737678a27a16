"""`summary`: the output shape, parameters, arithmetic and memory of each layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from xpgrad.core.boxes import Shape, Value, innermost
from xpgrad.core.dtypes import dtype_of, is_inexact
from xpgrad.core.op import Op
from xpgrad.core.trees import tree_leaves
from xpgrad.nn.local_attributes import overriding
from xpgrad.nn.module import Module
from xpgrad.tensors.generator import Generator, drawing_from
from xpgrad.tensors.tape import no_grad
from xpgrad.tensors.tensor import Tensor
from xpgrad.viz.anomaly import COPYING_OPS
from xpgrad.viz.markup import Table, in_bytes, in_units
from xpgrad.viz.observers import Call, ModuleNames, Observer, tensors_in


@dataclass
class LayerRow:
    """One module, with all that is inside it. `flops` and `output_bytes` add up its calls."""

    name: str
    kind: str
    depth: int
    parameters: int
    parameter_bytes: int
    shapes: list[Shape] = field(default_factory=list)
    calls: int = 0
    flops: int = 0
    output_bytes: int = 0


def _flops(op: Op, args: Sequence[Value], out: Value) -> int:
    """Two for each multiply-add of a product, and one for each element that another op works on."""
    name = op.name
    sizes = [math.prod(x.shape) for x in (*args, *tree_leaves(out)) if hasattr(x, "shape")]
    if name in ("matmul", "affine", "quantized_linear"):
        return 2 * sizes[-1] * args[0].shape[-1]
    if name == "quantized_convolution":  # each step of the codes has 4 weights
        return 2 * sizes[-1] * 4 * args[2].shape[1]
    if name in ("convolution", "transposed_convolution"):
        return 2 * sizes[-1 if name == "convolution" else 0] * math.prod(args[1].shape[1:])
    if name in ("attention", "dropped_attention"):
        q, k, v = args[:3]
        return 2 * math.prod(out.shape[:-1]) * k.shape[-2] * (q.shape[-1] + v.shape[-1])
    if name in ("rnn", "gru", "lstm"):
        return 2 * math.prod(args[0].shape[:2]) * sum(math.prod(w.shape) for w in args[-4:-2])
    computes = any(hasattr(x, "dtype") and is_inexact(dtype_of(x)) for x in args)
    return 0 if name in COPYING_OPS or not computes else max(sizes, default=0)


def _examples(out: Value) -> int:
    """The batch size under `vmap`, where an op's shapes are those of one example. Otherwise 1."""
    first = next((x for x in tree_leaves(out) if hasattr(x, "shape")), None)
    size = 0 if first is None else math.prod(first.shape)
    return math.prod(innermost(first).shape) // size if size else 1


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(x.size * x.dtype.itemsize for x in tensors)


class _Counter(Observer):
    def __init__(self) -> None:
        self.rows: dict[Any, LayerRow] = {}
        self.leaves: set[int] = set()  # the modules that called no other
        self._open: list[int] = []
        self._names, self._inside = ModuleNames(), False

    def on_module(self, call: Call, module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if id(module) not in self.rows:
            own = list(module.parameters())
            facts = self._names.of(module), type(module).__name__, len(self._open)
            self.rows[id(module)] = LayerRow(*facts, sum(p.size for p in own), _bytes(own))
            self.leaves.add(id(module))
        self.leaves -= set(self._open)
        self._open.append(id(module))
        try:
            out = call(module, *args, **kwargs)
        finally:
            self._open.pop()
        row, tensors = self.rows[id(module)], tensors_in(out)
        row.shapes, row.calls = [x.shape for x in tensors], row.calls + 1
        row.output_bytes += _bytes(tensors)
        return out

    def on_op(self, call: Call, op: Op, /, *args: Value, **params: Any) -> Value:
        was, self._inside = self._inside, True
        try:
            out = call(op, *args, **params)
        finally:
            self._inside = was
        for module in set() if was else set(self._open):
            self.rows[module].flops += _flops(op, args, out) * _examples(out)
        return out


class Summary(Table):
    """A table, whose numbers are in `rows`. The first row is the whole model."""

    def __init__(self, rows: list[LayerRow], trainable: int, activations: int) -> None:
        self.rows, whole = rows, rows[0]

        def cells(row: LayerRow) -> list[str]:
            name = f"{row.name} ({row.kind})" if row.name else row.kind
            name = "  " * max(row.depth - 1, 0) + name + f", {row.calls} calls" * (row.calls > 1)
            shapes = ", ".join(map(str, row.shapes[:3])) + ", ..." * (len(row.shapes) > 3)
            flops = in_units(row.flops, "", "k", "M", "G", "T", "P")
            memory = map(in_bytes, (row.parameter_bytes, row.output_bytes))
            return [name, shapes, f"{row.parameters:,}", flops, *memory]

        header = ["Layer", "Output shape", "Parameters", "FLOPs", "Weights", "Output"]
        notes = [
            f"{trainable:,} of {whole.parameters:,} parameters are trainable. "
            f"The innermost layers' outputs take {in_bytes(activations)}."
        ]
        bars = [row.flops / (whole.flops or 1) for row in rows[1:]]
        super().__init__("Summary", header, list(map(cells, rows[1:])), cells(whole), bars, notes)


def summary(model: Module, /, *example: Any, depth: int | None = None, **keywords: Any) -> Summary:
    """Call the model on an example, and list each layer down to `depth`, in the order of use.

    It runs in evaluation mode and records no gradients, and leaves the model as it was.

    >>> import xpgrad as xg
    >>> model = xg.nn.Sequential(xg.nn.Linear(4, 8), xg.nn.ReLU())
    >>> summary(model, xg.ones((2, 4), dtype=xg.float32))
    Layer       Output shape  Parameters  FLOPs  Weights  Output
    ------------------------------------------------------------
    0 (Linear)        (2, 8)          40    128    160 B    64 B
    1 (ReLU)          (2, 8)           0     16      0 B    64 B
    ------------------------------------------------------------
    Sequential        (2, 8)          40    144    160 B    64 B
    40 of 40 parameters are trainable. The innermost layers' outputs take 128 B.
    """
    if not isinstance(model, Module):
        raise TypeError(f"summary takes an nn.Module, not a {type(model).__name__}.")
    if len(example) == 1 and type(example[0]) is tuple:
        example = example[0]
        if example and all(type(n) is int for n in example):
            raise TypeError(f"summary takes an input, not its shape: pass xg.zeros({example}).")
    modes = [(module, {"training": module.training}) for module in model.modules()]
    with overriding(modes), drawing_from(Generator().manual_seed(0)):  # in this thread only
        model.eval()
        with no_grad(), _Counter() as counter:
            model(*example, **keywords)
    rows = [row for row in counter.rows.values() if depth is None or row.depth <= max(depth, 0)]
    trainable = sum(p.size for p in model.parameters() if p.requires_grad)
    return Summary(rows, trainable, sum(counter.rows[x].output_bytes for x in counter.leaves))
