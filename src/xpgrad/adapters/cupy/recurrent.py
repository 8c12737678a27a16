"""The gates of an LSTM or a GRU: one launch for each step, after its matrix product."""

from collections.abc import Callable
from typing import Any

from xpgrad.adapters.cupy.launch import FLOATS, THREADS, Kernel, accepts, blocks_for, dense, empty
from xpgrad.core.op import Op
from xpgrad.ops import recurrent

LSTM_CELL = Kernel("recurrent.cu", "lstm_cell", FLOATS)
LSTM_CELL_BACKWARD = Kernel("recurrent.cu", "lstm_cell_backward", FLOATS)
GRU_CELL = Kernel("recurrent.cu", "gru_cell", FLOATS)
GRU_CELL_BACKWARD = Kernel("recurrent.cu", "gru_cell_backward", FLOATS)


def _accepts(gates: int, x: Any, h: Any, state: Any, g: Any = None) -> bool:
    return accepts(state, x, h, g) and x.shape == h.shape == (
        *state.shape[:-1],
        gates * state.shape[-1],
    )


def _run(kernel: Kernel, *arrays: Any) -> None:
    state = arrays[-1]
    args = (*map(dense, arrays), state.size, state.shape[-1])
    kernel[state.dtype]((blocks_for(state.size),), (THREADS,), args)


def lstm_cell(x: Any, h: Any, c: Any) -> Any:
    if not _accepts(4, x, h, c):
        return NotImplemented
    out = empty(c, (2, *c.shape))
    _run(LSTM_CELL, out, x, h, c)
    return out


def lstm_cell_backward(g: Any, x: Any, h: Any, c: Any, *, needs: Any) -> Any:
    if not _accepts(4, x, h, c, g):
        return NotImplemented
    d_gates, d_cells = empty(x), empty(c)
    _run(LSTM_CELL_BACKWARD, d_gates, d_cells, g, x, h, c)
    return [d_gates, d_gates, d_cells]


def gru_cell(x: Any, h: Any, state: Any) -> Any:
    if not _accepts(3, x, h, state):
        return NotImplemented
    out = empty(state)
    _run(GRU_CELL, out, x, h, state)
    return out


def gru_cell_backward(g: Any, x: Any, h: Any, state: Any, *, needs: Any) -> Any:
    if not _accepts(3, x, h, state, g):
        return NotImplemented
    slopes = [empty(x), empty(h), empty(state)]
    _run(GRU_CELL_BACKWARD, *slopes, g, x, h, state)
    return slopes


KERNELS: dict[Op | str, Callable[..., Any]] = {
    recurrent.lstm_cell: lstm_cell,
    recurrent.lstm_cell.backward: lstm_cell_backward,
    recurrent.gru_cell: gru_cell,
    recurrent.gru_cell.backward: gru_cell_backward,
}
