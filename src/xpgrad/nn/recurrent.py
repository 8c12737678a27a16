"""Recurrent layers and their cells."""

import itertools
import operator
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from xpgrad.core.boxes import ArrayLike, Shape, Value
from xpgrad.core.devices import DeviceLike
from xpgrad.core.dtypes import DTypeLike
from xpgrad.core.errors import ShapeError
from xpgrad.nn import default_init, init
from xpgrad.nn.functional.operands import cast_checked, cast_like, on_device
from xpgrad.nn.functional.regularization import drop
from xpgrad.nn.module import Module
from xpgrad.nn.utils.rnn import PackedSequence, checked_sizes
from xpgrad.ops import recurrent
from xpgrad.ops.creation import full_like
from xpgrad.ops.indexing import moveaxis, narrow, read, reshape
from xpgrad.ops.linear import concat, stack
from xpgrad.tensors.tensor import wrap

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNBase", "RNNCell", "RNNCellBase"]

GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}
WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr")

State = list[Value]  # [h], or for an LSTM [h, c]


def _over_time(mode: str, weights: list[Value], x: Value, state: State) -> tuple[Value, State]:
    """One direction of one layer: the outputs for x of (steps, batch, inputs), and the state."""
    steps, (*weights, projection) = x.shape[0], weights
    if projection is not None:
        outputs, c = recurrent.lstm_steps(x, *state, *weights, projection)  # type: ignore[call-arg]
        return stack(outputs, 0), [outputs[-1], c]
    if mode == "LSTM":
        out = recurrent.lstm(x, *state, *weights)
    elif mode == "GRU":
        out = recurrent.gru(x, *state, *weights)
    else:
        out = recurrent.rnn(x, *state, *weights, rectify=mode == "RNN_RELU")
    last = [recurrent.entry(out, steps - 1 + i) for i in range(len(state))]
    return narrow(out, 0, slice(steps)), last


def _directed(
    mode: str, weights: list[Value], x: Value, state: State, reverse: bool
) -> tuple[Value, State]:
    if not reverse:
        return _over_time(mode, weights, x, state)
    backwards = slice(None, None, -1)
    out, state = _over_time(mode, weights, narrow(x, 0, backwards), state)
    return narrow(out, 0, backwards), state


def _over_packed(
    mode: str, weights: list[Value], x: Value, state: State, reverse: bool, sizes: Sequence[int]
) -> tuple[Value, State]:
    """Split time at each step where a sequence ends, and run each segment as an ordinary batch."""
    segments, start = [], 0
    for batch, steps in itertools.groupby(sizes):
        stop = start + batch * len(list(steps))
        segments.append((batch, narrow(x, 0, slice(start, stop))))
        start = stop
    outputs, order = [], -1 if reverse else 1
    for batch, rows in segments[::order]:
        block = reshape(rows, (rows.shape[0] // batch, batch, rows.shape[1]))
        active = [narrow(part, 0, slice(batch)) for part in state]
        out, active = _directed(mode, weights, block, active, reverse)
        resting = (narrow(part, 0, slice(batch, None)) for part in state)
        state = [concat(parts, 0) for parts in zip(active, resting, strict=True)]
        outputs.append(reshape(out, (rows.shape[0], out.shape[2])))
    return concat(outputs[::order], 0), state


class _Recurrent(Module):
    """What layers and cells share: their sizes, their parameters, and the checks of their input."""

    proj_size = 0

    def __init__(self, mode: str, input_size: int, hidden_size: int, bias: bool) -> None:
        super().__init__()
        if mode not in GATES:
            raise ValueError(f"The mode must be one of {list(GATES)}, not {mode!r}.")
        self.mode, self.bias = mode, bias
        self.input_size = _positive("input_size", input_size)
        self.hidden_size = _positive("hidden_size", hidden_size)

    def _shapes(self, inputs: int) -> dict[str, Shape]:
        rows, outputs = GATES[self.mode] * self.hidden_size, self.proj_size or self.hidden_size
        shapes: dict[str, Shape] = {"weight_ih": (rows, inputs), "weight_hh": (rows, outputs)}
        if self.bias:
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)}
        return shapes | ({"weight_hr": (outputs, self.hidden_size)} if self.proj_size else {})

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for parameter in self.parameters(recurse=False):
            init.uniform_(parameter, -bound, bound)

    def _weights(self, suffix: str, inputs: int, anchor: Value) -> list[Value]:
        """The values of `WEIGHTS`, with None for those that this layer lacks."""
        shapes = self._shapes(inputs)
        return [
            cast_checked(getattr(self, name + suffix), anchor, shapes[name], name + suffix)
            if name in shapes
            else None
            for name in WEIGHTS
        ]

    def _input(
        self, input: ArrayLike, weight: ArrayLike, ndims: tuple[int, ...], layout: str
    ) -> Value:
        x = cast_like(input, weight._borrow())
        if x.ndim not in ndims or x.shape[-1] != self.input_size:
            raise ShapeError(
                f"{type(self).__name__}({self.input_size}, {self.hidden_size}) needs input of "
                f"shape {layout.format(self.input_size)}, but got {tuple(x.shape)}."
            )
        return x

    def _initial_state(self, hx: Any, x: Value, given: Shape, wanted: Shape) -> State:
        """The initial state: zeros, or `hx` with its leading axes reshaped: `given` to `wanted`."""
        name, widths = type(self).__name__, {"hidden": self.proj_size or self.hidden_size}
        if self.mode == "LSTM":
            widths["cell"] = self.hidden_size
        if hx is None:
            return [full_like(x, 0, (*wanted, width)) for width in widths.values()]
        if self.mode == "LSTM" and not (isinstance(hx, tuple | list) and len(hx) == 2):
            raise TypeError(f"The state of {name} is a pair (h, c), not a {type(hx).__name__}.")
        parts = zip(hx if self.mode == "LSTM" else [hx], widths.items(), strict=True)
        return [
            reshape(
                cast_checked(part, x, (*given, width), f"The {what} state of {name}"),
                (*wanted, width),
            )
            for part, (what, width) in parts
        ]

    def _as_result(self, state: State) -> Any:
        return (wrap(state[0]), wrap(state[1])) if self.mode == "LSTM" else wrap(state[0])

    def extra_repr(self) -> str:
        usual = {"proj_size": 0, "num_layers": 1, "nonlinearity": "tanh", "bias": True}
        usual |= {"batch_first": False, "dropout": 0, "bidirectional": False}
        unusual = (f"{k}={vars(self)[k]}" for k, v in usual.items() if vars(self).get(k, v) != v)
        return ", ".join([f"{self.input_size}, {self.hidden_size}", *unusual])


class RNNBase(_Recurrent):
    """Stacked recurrent layers, in one or both directions. Calls return (output, last state).

    The input is (steps, batch, features), or (batch, steps, features) with `batch_first`, or one
    sequence, or a `PackedSequence`. A state is always (layers * directions, batch, units).
    """

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        if isinstance(dropout, bool) or not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be a probability from 0 to 1, not {dropout}.")
        if proj_size and mode != "LSTM":
            raise ValueError("Only an LSTM takes a proj_size.")
        if not 0 <= proj_size < hidden_size:
            raise ValueError(f"proj_size must be from 0 to {hidden_size - 1}, not {proj_size}.")
        if dropout and num_layers == 1:
            message = f"dropout={dropout} acts between layers, so"
            warnings.warn(f"{message} with num_layers=1 it does nothing.", stacklevel=3)
        self.num_layers, self.proj_size = _positive("num_layers", num_layers), proj_size
        self.batch_first, self.bidirectional = batch_first, bidirectional
        self.dropout, inputs = float(dropout), self.input_size
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                for name, shape in self._shapes(inputs).items():
                    setattr(self, name + suffix, default_init.blank(shape, device, dtype))
            inputs = (proj_size or hidden_size) * len(self._suffixes(layer))
        self.reset_parameters()

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"] if self.bidirectional else [f"_l{layer}"]

    @property
    def all_weights(self) -> list[list[Any]]:
        """The parameters of each layer and direction."""
        suffixes = (suffix for layer in range(self.num_layers) for suffix in self._suffixes(layer))
        return [[getattr(self, name + suffix) for name in self._shapes(0)] for suffix in suffixes]

    def flatten_parameters(self) -> None:
        """Does nothing. In PyTorch it packs the weights for cuDNN, so ported code calls it."""

    def forward(self, input: ArrayLike, hx: Any = None) -> tuple[Any, Any]:
        count = self.num_layers * len(self._suffixes(0))
        if isinstance(input, PackedSequence):
            return self._forward_packed(input, hx, count)
        axes = "batch, steps" if self.batch_first else "steps, batch"
        x = self._input(input, self.weight_ih_l0, (2, 3), f"({axes}, {{0}}) or (steps, {{0}})")
        batched = x.ndim == 3
        if not batched:
            x = reshape(x, (x.shape[0], 1, x.shape[1]))
        elif self.batch_first:
            x = moveaxis(x, 0, 1)
        steps, batch = x.shape[:2]
        if not steps:
            raise ShapeError(f"{type(self).__name__} needs a sequence of at least one step.")
        given = (count, batch) if batched else (count,)
        x, state = self._layers(x, self._initial_state(hx, x, given, (count, batch)), _directed)
        if not batched:
            x = reshape(x, (steps, x.shape[2]))
            state = [reshape(part, (count, part.shape[2])) for part in state]
        elif self.batch_first:
            x = moveaxis(x, 0, 1)
        return wrap(x), self._as_result(state)

    def _forward_packed(self, input: PackedSequence, hx: Any, count: int) -> tuple[Any, Any]:
        x = self._input(input.data, self.weight_ih_l0, (2,), "(rows, {}) once it is packed")
        sizes = checked_sizes(input)

        def ordered(state: State, order: Any) -> State:
            if order is None:
                return state
            rows = (read(moveaxis(part, 1, 0), on_device(order, x), path=()) for part in state)
            return [moveaxis(part, 0, 1) for part in rows]

        state = self._initial_state(hx, x, (count, sizes[0]), (count, sizes[0]))
        run = partial(_over_packed, sizes=sizes)
        x, state = self._layers(x, ordered(state, input.sorted_indices), run)
        return input._replace(data=wrap(x)), self._as_result(ordered(state, input.unsorted_indices))

    def _layers(self, x: Value, first: State, run: Callable[..., Any]) -> tuple[Value, State]:
        finals: list[State] = []
        for layer in range(self.num_layers):
            if layer and self.training and self.dropout:
                x = drop(x, self.dropout)
            outputs = []
            for reverse, suffix in enumerate(self._suffixes(layer)):
                state = [recurrent.entry(part, len(finals)) for part in first]
                out, state = run(
                    self.mode, self._weights(suffix, x.shape[-1], x), x, state, reverse
                )
                outputs.append(out)
                finals.append(state)
            x = concat(outputs, -1) if self.bidirectional else outputs[0]
        # `stack` copies, so that keeping the final state does not keep every output in memory.
        return x, [stack(parts, 0) for parts in zip(*finals, strict=True)]


class RNN(RNNBase):
    """h' = tanh(W_ih x + b_ih + W_hh h + b_hh), or with nonlinearity="relu" its relu."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **options: Any,
    ) -> None:
        super().__init__(
            _rnn_mode(nonlinearity), input_size, hidden_size, num_layers, *args, **options
        )
        self.nonlinearity = nonlinearity


class GRU(RNNBase):
    """Gated recurrent units: h' = (1 - z) n + z h. The weights' rows are ordered r, z, n."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **options: Any) -> None:
        super().__init__("GRU", input_size, hidden_size, *args, **options)


class LSTM(RNNBase):
    """Long short-term memory: c' = f c + i g and h' = o tanh(c'). The state is the pair (h, c).

    >>> import xpgrad as xg
    >>> output, (h, c) = LSTM(3, 5, num_layers=2, batch_first=True)(xg.ones((4, 7, 3)))
    >>> output.shape, h.shape
    ((4, 7, 5), (2, 4, 5))
    """

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **options: Any) -> None:
        super().__init__("LSTM", input_size, hidden_size, *args, **options)


class RNNCellBase(_Recurrent):
    """One step of a recurrent layer, for input of (batch, features) or (features,)."""

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(mode, input_size, hidden_size, bias)
        for name, shape in self._shapes(input_size).items():
            setattr(self, name, default_init.blank(shape, device, dtype))
        if not bias:
            self.bias_ih = self.bias_hh = None
        self.reset_parameters()

    def forward(self, input: ArrayLike, hx: Any = None) -> Any:
        x = self._input(input, self.weight_ih, (1, 2), "(batch, {0}) or ({0},)")
        given, batch = tuple(x.shape[:-1]), x.shape[0] if x.ndim == 2 else 1
        weights = self._weights("", self.input_size, x)
        state = self._initial_state(hx, x, given, (batch,))
        _, state = _over_time(self.mode, weights, reshape(x, (1, batch, self.input_size)), state)
        return self._as_result([reshape(part, (*given, self.hidden_size)) for part in state])


class RNNCell(RNNCellBase):
    """One step of `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: DeviceLike = None,
        dtype: DTypeLike = None,
    ) -> None:
        super().__init__(_rnn_mode(nonlinearity), input_size, hidden_size, bias, device, dtype)
        self.nonlinearity = nonlinearity


class GRUCell(RNNCellBase):
    """One step of `GRU`."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **options: Any) -> None:
        super().__init__("GRU", input_size, hidden_size, *args, **options)


class LSTMCell(RNNCellBase):
    """One step of `LSTM`. It takes and returns the pair (h, c)."""

    def __init__(self, input_size: int, hidden_size: int, *args: Any, **options: Any) -> None:
        super().__init__("LSTM", input_size, hidden_size, *args, **options)


def _rnn_mode(nonlinearity: str) -> str:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f'nonlinearity must be "tanh" or "relu", not {nonlinearity!r}.')
    return f"RNN_{nonlinearity.upper()}"


def _positive(name: str, size: int) -> int:
    if not hasattr(size, "__index__"):
        raise TypeError(f"{name} must be an integer, not {size!r}.")
    if size <= 0:
        raise ValueError(f"{name} must be above zero, not {size}.")
    return operator.index(size)
