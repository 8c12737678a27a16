"""RNN, GRU and LSTM: one matrix product for all the inputs, then a C loop over the time steps."""

from functools import partial
from typing import Any

from numpy import ndarray

from xpgrad.adapters.numpy.buffer_pool import empty
from xpgrad.adapters.numpy.elementwise import as_rows, copy_into, dense, mapped
from xpgrad.adapters.numpy.layouts import Grads
from xpgrad.adapters.numpy.native import ABSENT, accepts, call
from xpgrad.adapters.numpy.products import affine, matrix_product, parameter_gradients
from xpgrad.core.adapters import Kernels
from xpgrad.ops import recurrent
from xpgrad.ops.composite import Needs

TANH, RELU, GRU, LSTM = range(4)
FEW_ROWS, MANY_WEIGHTS = 3, 1 << 18  # with so few rows, packing the weights does not pay


def forward(kind: int, x: ndarray, *rest: Any, rectify: bool = False) -> Any:
    """The op's result, then the residuals for backward: gates, hidden states and cell states."""
    *state, w_ih, w_hh, b_ih, b_hh = rest
    (steps, batch, _), units = x.shape, w_hh.shape[1]
    if not accepts(x, *rest) or (steps * batch <= FEW_ROWS and w_hh.size >= MANY_WEIGHTS):
        return NotImplemented
    gates = affine(x, w_ih, b_ih)
    hidden = empty((steps + len(state), batch, units))
    memory = empty((steps + 1, batch, units)) if kind >= GRU else ABSENT
    copy_into(hidden[0], state[0])
    if kind == LSTM:
        copy_into(memory[0], state[1])
    bias = copy_into(empty((len(w_hh),)), 0) if b_hh is None else dense(b_hh)
    call("recur", RELU if rectify else kind, gates, hidden, memory, dense(w_hh), bias)
    if kind == LSTM:
        copy_into(hidden[-1], memory[-1])
    return hidden[1:], gates if kind >= GRU else hidden[1:], hidden, memory


def inference(kind: int, *args: Any, **params: Any) -> Any:
    results = forward(kind, *args, **params)
    return results if results is NotImplemented else results[0]


def backward(
    kind: int, g: ndarray, x: ndarray, *rest: Any, needs: Needs, rectify: bool = False
) -> Grads:
    if not accepts(g):
        return NotImplemented
    *_, w_ih, w_hh, _, _, gates, hidden, memory = rest
    d_input = empty(gates.shape)
    d_hidden = empty(gates.shape) if kind == GRU else d_input
    carry = copy_into(empty(g.shape[1:]), g[-1] if kind == LSTM else 0)
    kept = gates, hidden, memory, dense(w_hh)
    call("recur_backward", RELU if rectify else kind, *kept, dense(g), d_input, d_hidden, carry)

    d_h = matrix_product(d_hidden[0], w_hh) if needs[1] else None
    d_state = [d_h, carry] if kind == LSTM else [mapped("add", d_h, carry) if needs[1] else None]
    d_input, d_hidden = as_rows(d_input), as_rows(d_hidden)
    # Only the GRU's two biases have different gradients.
    d_w_ih, d_b_ih = parameter_gradients(d_input, as_rows(x), needs[-4], any(needs[-2:]))
    before = as_rows(hidden[: x.shape[0]])
    d_w_hh, d_b_hh = parameter_gradients(d_hidden, before, needs[-3], kind == GRU and needs[-1])
    dx = matrix_product(d_input, w_ih).reshape(x.shape) if needs[0] else None
    return [dx, *d_state, d_w_ih, d_w_hh, d_b_ih, d_b_hh if kind == GRU else d_b_ih]


KERNELS: Kernels = {}
for op, kind in ((recurrent.rnn, TANH), (recurrent.gru, GRU), (recurrent.lstm, LSTM)):
    KERNELS[op] = partial(inference, kind)
    KERNELS[op.forward] = partial(forward, kind)
    KERNELS[op.backward] = partial(backward, kind)
