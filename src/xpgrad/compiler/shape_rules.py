"""Shape inference: the shapes of an op's results, from operands whose lengths may be symbols.

A rule takes the op's arguments and parameters, and returns a shape, or a list with a shape for each
result. An op without a rule fixes the lengths of its operands.
"""

from collections.abc import Callable, Sequence
from typing import Any

from xpgrad.core.adapters import ExtraKernel
from xpgrad.core.boxes import Shape
from xpgrad.core.graph import Var
from xpgrad.core.op import Op
from xpgrad.core.shapes import broadcast_shapes
from xpgrad.ops.pointwise import Pointwise
from xpgrad.ops.sparse import RowUpdate
from xpgrad.ops.view_steps import Path

Rule = Callable[..., Any]

LIKE_FIRST_OPERAND = (
    "duplicate", "transfer", "write", "cumsum", "cumprod", "argsort", "check_range", "expect",
    "under_norm", "first_occurrences", "prelu",
    "gelu", "softmax", "log_softmax", "leaky_relu", "hardtanh", "hardsigmoid", "hardswish", "elu",
    "softplus", "silu", "mish", "huber", "layer_norm", "rms_norm", "group_norm", "batch_norm",
)  # fmt: skip


def _broadcast(*args: Any, **_: Any) -> Shape:
    return broadcast_shapes(*(x.shape for x in args if type(x) is Var))


def _reduced(x: Var, *, axes: Sequence[int]) -> Shape:
    return tuple([1 if axis in axes else n for axis, n in enumerate(x.shape)])


def _replaced(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis:][1:])


def _read(x: Var, *indices: Var, path: Path, copy: bool = False) -> Shape:
    shape = x.shape
    for step in path:
        shape = step.shape_after(shape)
    return (*_broadcast(*indices), *shape[len(indices) :])


def _stack(*matrices: Var) -> Shape:
    return broadcast_shapes(*(x.shape[:-2] for x in matrices))


def _attention(q: Var, k: Var, v: Var, *_: Any, **__: Any) -> Shape:
    return (*_stack(q, k, v), q.shape[-2], v.shape[-1])


def _pool(x: Var, *, window: Any) -> Shape:
    return (*x.shape[:2], *window.positions(x.shape[2:]))


def _convolution(x: Var, weight: Var, *_: Any, window: Any, groups: int = 1) -> Shape:
    return _replaced(_pool(x, window=window), 1, weight.shape[0])


def _transposed(x: Var, weight: Var, bias: Any, *, window: Any, groups: int, size: Shape) -> Shape:
    return (x.shape[0], groups * weight.shape[1], *size)


def _resample(x: Var, *tables: Var, axes: Shape) -> Shape:
    lengths = {axis: places.shape[0] for axis, places in zip(axes, tables[::2], strict=True)}
    return tuple([lengths.get(axis, n) for axis, n in enumerate(x.shape)])


def _padded(x: Var, *, widths: Sequence[Shape], mode: str) -> Shape:
    borders = [0] * (x.ndim - len(widths)) + [sum(width) for width in widths]
    return tuple([n + border for n, border in zip(x.shape, borders, strict=True)])


def _recurrence(x: Var, h: Var, *rest: Any, **_: Any) -> Shape:
    """A hidden state for each step. An LSTM, with one more operand, appends its last cell state."""
    return (x.shape[0] + len(rest) - 4, *h.shape)


def _residuals(x: Var, h: Var, *rest: Any, **_: Any) -> list[Shape]:
    """The result, and the gates, hidden states and cell states that the C kernels keep."""
    out, gates = _recurrence(x, h, *rest), rest[-3].shape[0]
    cells = (x.shape[0] + 1, *h.shape) if gates > h.shape[-1] else (0,)
    return [out, (*x.shape[:2], gates), (out[0] + 1, *h.shape), cells]


RULES: dict[str, Rule] = {
    **dict.fromkeys(LIKE_FIRST_OPERAND, lambda x, *_, **__: x.shape),
    **dict.fromkeys(
        ("tanh_backward", "tanh_double_backward", "relu_backward", "masked_scale", "logistic_loss"),
        _broadcast,
    ),
    **dict.fromkeys(("sum", "prod", "max", "min", "any", "all"), _reduced),
    **dict.fromkeys(("full", "broadcast"), lambda *_, shape, **__: shape),
    **dict.fromkeys(("argmax", "argmin"), lambda x: (*x.shape[:-1], 1)),
    **dict.fromkeys(("class_loss", "smoothed_class_loss"), lambda _, labels, **__: labels.shape),
    **dict.fromkeys(("max_pool", "average_pool"), _pool),
    **dict.fromkeys(("rnn", "gru", "lstm"), _recurrence),
    **dict.fromkeys(("rnn.forward", "gru.forward", "lstm.forward"), _residuals),
    "read": _read,
    "last_writes": _broadcast,
    "count_up": lambda *, length, device: (length,),
    "random_bits": lambda *_, blocks, device: (2 * blocks,),
    "concat": lambda x, *_, axis, lengths: _replaced(x.shape, axis, sum(lengths)),
    "searchsorted": lambda table, needles, side: needles.shape,
    "matmul": lambda a, b: (*_stack(a, b), a.shape[-2], b.shape[-1]),
    "affine": lambda x, weight, bias: (*x.shape[:-1], weight.shape[0]),
    "attention": _attention,
    "attention.forward": lambda *args, **_: [out := _attention(*args), out[:-1]],
    "attention.backward": lambda g, *args, **_: [(*g.shape[:-2], *x.shape[-2:]) for x in args[:3]],
    "quantized_linear": lambda x, *_, bits, outputs: (*x.shape[:-1], outputs),
    "quantized_convolution": lambda x, *rest, window: _convolution(x, rest[-1], window=window),
    "dequantize": lambda _, __, rows, bits, shape: (*rows.shape, shape[1]) if rows else shape,
    "convolution": _convolution,
    "transposed_convolution": _transposed,
    "resample": _resample,
    "pad_from_edges": _padded,
    **dict.fromkeys(("squared_distance", "huber_distance", "label_loss"), lambda *_, **__: ()),
    "channel_moments": lambda x: (2, x.shape[1]),
    "lstm_cell": lambda from_input, from_hidden, c: (2, *c.shape),
    "gru_cell": lambda from_input, from_hidden, h: h.shape,
    **dict.fromkeys(("cholesky", "inv"), lambda a, **_: a.shape),
    "solve": lambda a, b, **_: (*_stack(a, b), *b.shape[-2:]),
}


def result_shapes(op: Op | ExtraKernel, args: Sequence[Any], params: Any, out: Any = None) -> Any:
    """A shape for each array in the op's result `out`, or None if there is no rule."""
    if rule := _broadcast if isinstance(op, Pointwise) else RULES.get(op.name):
        found = rule(*args, **params)
    elif isinstance(op, RowUpdate):
        found = [args[0].shape] * len(out)
    elif isinstance(op, ExtraKernel) and op.role == "backward":  # a gradient for each operand
        found = [getattr(x, "shape", ()) for x in args[1:]]
    else:
        return None
    if type(found) is not list:
        return [found]
    return [shape for shape, result in zip(found, out, strict=False) if result is not None]
