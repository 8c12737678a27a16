// One step of an LSTM or a GRU, after its matrix products, as `ops.recurrent` defines them.
// A thread has one unit of one example. The gates are x + h: the input's and the state's products.
#include "common.cuh"

// The place of a unit's first gate in a (batch, gates * units) matrix.
INLINE i64 first_gate(i64 i, i64 units, int gates) { return i + i / units * units * (gates - 1); }

template <class T> struct Lstm {
    using A = Wide<T>;
    A input, forget, candidate, output, cell;

    INLINE Lstm(const T *x, const T *h, A before, i64 units) {
        const auto gate = [&](int k) { return A(x[k * units]) + A(h[k * units]); };
        input = sigmoid<T>(gate(0)), forget = sigmoid<T>(gate(1));
        candidate = tanh(gate(2)), output = sigmoid<T>(gate(3));
        cell = forget * before + input * candidate;
    }
};

template <class T>
__global__ void lstm_cell(T *new_hidden, T *new_cells, const T *x, const T *h, const T *cells,
                          i64 count, i64 units) {
    GRID_LOOP(i, count) {
        const i64 at = first_gate(i, units, 4);
        const Lstm<T> s(x + at, h + at, Wide<T>(cells[i]), units);
        new_hidden[i] = T(s.output * tanh(s.cell)), new_cells[i] = T(s.cell);
    }
}

template <class T>
__global__ void lstm_cell_backward(T *d_gates, T *d_cells, const T *g_hidden, const T *g_cells,
                                   const T *x, const T *h, const T *cells, i64 count, i64 units) {
    using A = Wide<T>;
    GRID_LOOP(i, count) {
        const i64 at = first_gate(i, units, 4);
        const A before = A(cells[i]), d_hidden = A(g_hidden[i]);
        const Lstm<T> s(x + at, h + at, before, units);
        const A squashed = tanh(s.cell);
        const A d_cell = A(g_cells[i]) + d_hidden * s.output * (1 - squashed * squashed);
        d_gates[at] = T(d_cell * s.candidate * s.input * (1 - s.input));
        d_gates[at + units] = T(d_cell * before * s.forget * (1 - s.forget));
        d_gates[at + 2 * units] = T(d_cell * s.input * (1 - s.candidate * s.candidate));
        d_gates[at + 3 * units] = T(d_hidden * squashed * s.output * (1 - s.output));
        d_cells[i] = T(d_cell * s.forget);
    }
}

template <class T> struct Gru {
    using A = Wide<T>;
    A reset, update, recalled, candidate;

    INLINE Gru(const T *x, const T *h, i64 units) {
        reset = sigmoid<T>(A(x[0]) + A(h[0])), update = sigmoid<T>(A(x[units]) + A(h[units]));
        recalled = A(h[2 * units]);
        candidate = tanh(A(x[2 * units]) + reset * recalled);
    }
};

template <class T>
__global__ void gru_cell(T *out, const T *x, const T *h, const T *states, i64 count, i64 units) {
    GRID_LOOP(i, count) {
        const i64 at = first_gate(i, units, 3);
        const Gru<T> s(x + at, h + at, units);
        out[i] = T(s.candidate + s.update * (Wide<T>(states[i]) - s.candidate));
    }
}

template <class T>
__global__ void gru_cell_backward(T *d_x, T *d_h, T *d_states, const T *gradient, const T *x,
                                  const T *h, const T *states, i64 count, i64 units) {
    using A = Wide<T>;
    GRID_LOOP(i, count) {
        const i64 at = first_gate(i, units, 3);
        const Gru<T> s(x + at, h + at, units);
        const A g = A(gradient[i]), inside = g * (1 - s.update) * (1 - s.candidate * s.candidate);
        d_x[at] = d_h[at] = T(inside * s.recalled * s.reset * (1 - s.reset));
        d_x[at + units] = d_h[at + units] =
            T(g * (A(states[i]) - s.candidate) * s.update * (1 - s.update));
        d_x[at + 2 * units] = T(inside), d_h[at + 2 * units] = T(inside * s.reset);
        d_states[i] = T(g * s.update);
    }
}
