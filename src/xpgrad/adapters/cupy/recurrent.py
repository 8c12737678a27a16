"""LSTM and GRU. A time step is one product and one launch. The rest is batched over time."""

from xpgrad.adapters.cupy.launch import FLOATS, THREADS, Kernel, blocks_for
from xpgrad.adapters.cupy.operands import Needs, accepts, dense, empty
from xpgrad.adapters.cupy.products import affine, affine_backward, affine_into, multiply_into
from xpgrad.core.adapters import Kernels
from xpgrad.core.boxes import Array, Value
from xpgrad.ops import recurrent

LSTM_CELL = Kernel("recurrent.cu", "lstm_cell", FLOATS)
LSTM_CELL_BACKWARD = Kernel("recurrent.cu", "lstm_cell_backward", FLOATS)
GRU_CELL = Kernel("recurrent.cu", "gru_cell", FLOATS)
GRU_CELL_BACKWARD = Kernel("recurrent.cu", "gru_cell_backward", FLOATS)


def _accepts(gates: int, x: Array, h: Array, state: Array, g: Array = None) -> bool:
    return accepts(state, x, h, g) and x.shape == h.shape == (
        *state.shape[:-1],
        gates * state.shape[-1],
    )


def _run(kernel: Kernel, *arrays: Array) -> None:
    state = arrays[-1]
    args = (*map(dense, arrays), state.size, state.shape[-1])
    kernel[state.dtype]((blocks_for(state.size),), (THREADS,), args)


def lstm_cell(x: Array, h: Array, c: Array) -> Array:
    if not _accepts(4, x, h, c):
        return NotImplemented
    out = empty(c, (2, *c.shape))
    _run(LSTM_CELL, out[0], out[1], x, h, c)
    return out


def lstm_cell_backward(g: Array, x: Array, h: Array, c: Array, *, needs: Needs) -> list[Array]:
    if not _accepts(4, x, h, c, g):
        return NotImplemented
    d_gates, d_cells = empty(x), empty(c)
    _run(LSTM_CELL_BACKWARD, d_gates, d_cells, g[0], g[1], x, h, c)
    return [d_gates, d_gates, d_cells]


def gru_cell(x: Array, h: Array, state: Array) -> Array:
    if not _accepts(3, x, h, state):
        return NotImplemented
    out = empty(state)
    _run(GRU_CELL, out, x, h, state)
    return out


def gru_cell_backward(g: Array, x: Array, h: Array, state: Array, *, needs: Needs) -> list[Array]:
    if not _accepts(3, x, h, state, g):
        return NotImplemented
    gradients = [empty(x), empty(h), empty(state)]
    _run(GRU_CELL_BACKWARD, *gradients, g, x, h, state)
    return gradients


def sequence(x: Array, h: Array, *rest: Array) -> Array:
    """The result, then for backward: the gates' input and hidden terms, and all the states."""
    *c, w_ih, w_hh, b_ih, b_hh = rest  # only an LSTM has a cell state
    if not accepts(x, h, *rest) or not h.size:
        return NotImplemented
    from_input, steps, weights = affine(x, w_ih, b_ih), len(x), w_hh.T
    from_hidden, hidden = empty(from_input), empty(h, (steps + 1 + len(c), *h.shape))
    cells = empty(h, (steps + 1 if c else 0, *h.shape))
    hidden[0] = h
    if c:
        cells[0] = c[0]
    for t in range(steps):
        terms = from_input[t], affine_into(from_hidden[t], hidden[t], weights, b_hh)
        if c:
            _run(LSTM_CELL, hidden[t + 1], cells[t + 1], *terms, cells[t])
        else:
            _run(GRU_CELL, hidden[t + 1], *terms, hidden[t])
    if c:
        hidden[-1] = cells[-1]
    return hidden[1:], from_input, from_hidden, hidden, cells


def inference(*args: Value) -> Array:
    results = sequence(*args)
    return results if results is NotImplemented else results[0]


def sequence_backward(g: Array, x: Array, h: Array, *rest: Array, needs: Needs) -> list[Array]:
    *c, w_ih, w_hh, b_ih, b_hh, from_input, from_hidden, hidden, cells = rest
    if not accepts(x, g):
        return NotImplemented
    steps, d_hidden, d_input = len(x), empty(hidden), empty(from_input)
    d_hidden[0], d_hidden[1:] = 0, g
    d_from_hidden = d_input if c else empty(from_hidden)
    carry = d_hidden[-1] if c else empty(h)  # the gradient that bypasses the gates
    for t in reversed(range(steps)):
        terms, d_before = (from_input[t], from_hidden[t]), d_hidden[t]
        if c:
            _run(LSTM_CELL_BACKWARD, d_input[t], carry, d_hidden[t + 1], carry, *terms, cells[t])
        else:
            gradients = d_input[t], d_from_hidden[t], carry
            _run(GRU_CELL_BACKWARD, *gradients, d_hidden[t + 1], *terms, hidden[t])
            d_before += carry
        multiply_into(d_before, d_from_hidden[t], w_hh, add=True)
    dx, d_w_ih, d_b_ih = affine_backward(d_input, x, w_ih, b_ih, needs=(needs[0], *needs[-4::2]))
    hidden_layer = d_from_hidden, hidden[:steps], w_hh, b_hh
    _, d_w_hh, d_b_hh = affine_backward(*hidden_layer, needs=(False, *needs[-3::2]))
    return [dx, d_hidden[0], *[carry] * len(c), d_w_ih, d_w_hh, d_b_ih, d_b_hh]


KERNELS: Kernels = {
    recurrent.lstm_cell: lstm_cell,
    recurrent.lstm_cell.backward: lstm_cell_backward,
    recurrent.gru_cell: gru_cell,
    recurrent.gru_cell.backward: gru_cell_backward,
}
for op in (recurrent.lstm, recurrent.gru):
    KERNELS |= {op: inference, op.forward: sequence, op.backward: sequence_backward}
