"""Recurrent layers: one direction of one layer, over a whole sequence.

`x` has shape (steps, batch, inputs), with at least one step, and a state has (batch, units). The
weights are laid out as PyTorch's are, with the rows of one gate after those of another.
"""

from collections.abc import Iterator

from xpgrad.core.boxes import Value
from xpgrad.ops.activations import relu
from xpgrad.ops.composite import FusedOp, FusedOpWithResiduals
from xpgrad.ops.dense import affine
from xpgrad.ops.elementary import sigmoid, tanh
from xpgrad.ops.indexing import narrow, read
from xpgrad.ops.linear import stack
from xpgrad.ops.pointwise import add, multiply, subtract
from xpgrad.ops.view_steps import Slice


def entry(x: Value, index: int) -> Value:
    """`x[index]`."""
    return read(x, path=(Slice((index, ...)),))


def unstacked(x: Value) -> Iterator[Value]:
    return (entry(x, index) for index in range(x.shape[0]))


def _gates(x: Value, count: int) -> list[Value]:
    units = x.shape[-1] // count
    return [narrow(x, -1, slice(i * units, (i + 1) * units)) for i in range(count)]


@FusedOp
def lstm_cell(from_input: Value, from_hidden: Value, c: Value) -> Value:
    """c' = sigmoid(f) c + sigmoid(i) tanh(g) and h' = sigmoid(o) tanh(c'), stacked as [h', c']."""
    i, f, g, o = _gates(add(from_input, from_hidden), 4)
    c = add(multiply(sigmoid(f), c), multiply(sigmoid(i), tanh(g)))
    return stack([multiply(sigmoid(o), tanh(c)), c], 0)


@FusedOp
def gru_cell(from_input: Value, from_hidden: Value, h: Value) -> Value:
    """h' = (1 - z) n + z h, with n = tanh(x_n + r h_n), reset gate r and update gate z."""
    (x_r, x_z, x_n), (h_r, h_z, h_n) = _gates(from_input, 3), _gates(from_hidden, 3)
    r, z = sigmoid(add(x_r, h_r)), sigmoid(add(x_z, h_z))
    n = tanh(add(x_n, multiply(r, h_n)))
    return add(n, multiply(z, subtract(h, n)))


@FusedOpWithResiduals
def rnn(
    x: Value, h: Value, w_ih: Value, w_hh: Value, b_ih: Value, b_hh: Value, *, rectify: bool
) -> Value:
    """All hidden states of h' = tanh(W_ih x + b_ih + W_hh h + b_hh). `rectify` swaps in relu."""
    outputs = []
    for from_input in unstacked(affine(x, w_ih, b_ih)):
        h = (relu if rectify else tanh)(add(from_input, affine(h, w_hh, b_hh)))
        outputs.append(h)
    return stack(outputs, 0)


@FusedOpWithResiduals
def gru(x: Value, h: Value, w_ih: Value, w_hh: Value, b_ih: Value, b_hh: Value) -> Value:
    """The hidden state after each step."""
    outputs = []
    for from_input in unstacked(affine(x, w_ih, b_ih)):
        h = gru_cell(from_input, affine(h, w_hh, b_hh), h)
        outputs.append(h)
    return stack(outputs, 0)


@FusedOpWithResiduals
def lstm(x: Value, h: Value, c: Value, w_ih: Value, w_hh: Value, b_ih: Value, b_hh: Value) -> Value:
    """The hidden state after each step, and then the last cell state: (steps + 1, batch, units)."""
    outputs, c = lstm_steps(x, h, c, w_ih, w_hh, b_ih, b_hh, None)
    return stack([*outputs, c], 0)


def lstm_steps(
    x: Value, h: Value, c: Value, w_ih: Value, w_hh: Value, b_ih: Value, b_hh: Value, w_hr: Value
) -> tuple[list[Value], Value]:
    """The hidden states, projected by `w_hr` if it is given, and the last cell state."""
    outputs = []
    for from_input in unstacked(affine(x, w_ih, b_ih)):
        h, c = unstacked(lstm_cell(from_input, affine(h, w_hh, b_hh), c))
        h = h if w_hr is None else affine(h, w_hr, None)
        outputs.append(h)
    return outputs, c
