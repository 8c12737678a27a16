// Optimizer steps, as `ops.optimizer_steps` defines them, for many parameters in one launch.
// The list of arrays is itself an argument, so nothing is uploaded. That takes CUDA 12.1.
#include "error_slot.cuh"

enum { MAX_TENSORS = 500, STATES = 3, CHUNK = 8192 }; // a block takes a chunk of one tensor

template <class T> struct Tensor {
    T *out;
    const T *parameter, *gradient;
    Wide<T> *state[STATES]; // updated in place, and null where the optimizer keeps none
    i64 size, first_block;
};

template <class T> struct Tensors {
    Tensor<T> at[MAX_TENSORS];
};

struct Settings {
    double at[8];
    const double *stored[8]; // if not null, read that setting from here

    INLINE const double *current() {
        UNROLL for (int k = 0; k < 8; k++) {
            if (stored[k]) at[k] = *stored[k];
        }
        return at;
    }
};

// One element of a parameter, with its gradient and its state.
template <class A> struct Element {
    A p, g, state[STATES];
    bool has[STATES];

    INLINE void decay(A rate) { g = rate ? g + rate * p : g; }
};

// A running mean. 1 - kept is computed in float64, as 1 - 0.999f has few digits left.
template <class A> struct Average {
    A kept, intake;
    INLINE Average(double kept) : kept(kept), intake(1 - kept) {}
    INLINE A operator()(A &mean, A value) const { return mean = kept * mean + intake * value; }
};

template <class A> struct Sgd {
    A lr, momentum, intake, weight_decay;
    bool nesterov;
    INLINE Sgd(const double *s)
        : lr(s[0]), momentum(s[1]), intake(s[2]), weight_decay(s[3]), nesterov(s[4]) {}

    INLINE A operator()(Element<A> &e) const {
        e.decay(weight_decay);
        if (!e.has[0]) return e.p - lr * e.g;
        const A velocity = e.state[0] = momentum * e.state[0] + intake * e.g;
        return e.p - lr * (nesterov ? e.g + momentum * velocity : velocity);
    }
};

template <class A> struct Adam {
    A step_size, correction;
    Average<A> first, second;
    A eps, weight_decay, shrink;
    INLINE Adam(const double *s)
        : step_size(s[0]),
          correction(1 / A(s[1])),
          first(s[2]),
          second(s[3]),
          eps(s[4]),
          weight_decay(s[5]),
          shrink(s[6]) {}

    INLINE A operator()(Element<A> &e) const {
        e.decay(weight_decay);
        const A mean = first(e.state[0], e.g);
        A square = second(e.state[1], e.g * e.g), &peak = e.state[2];
        if (e.has[2]) square = peak = peak > square || peak != peak ? peak : square;
        return shrink * e.p - step_size * mean / (sqrt(square) * correction + eps);
    }
};

template <class A> struct Adamax {
    A step_size;
    Average<A> first;
    A beta2, eps, weight_decay;
    INLINE Adamax(const double *s)
        : step_size(s[0]), first(s[1]), beta2(s[2]), eps(s[3]), weight_decay(s[4]) {}

    INLINE A operator()(Element<A> &e) const {
        e.decay(weight_decay);
        const A peak = beta2 * e.state[1], size = (e.g < 0 ? -e.g : e.g) + eps;
        e.state[1] = peak > size || peak != peak ? peak : size;
        return e.p - step_size * first(e.state[0], e.g) / e.state[1];
    }
};

template <class A> struct Rmsprop {
    A lr;
    Average<A> average;
    A eps, weight_decay, momentum;
    INLINE Rmsprop(const double *s)
        : lr(s[0]), average(s[1]), eps(s[2]), weight_decay(s[3]), momentum(s[4]) {}

    INLINE A operator()(Element<A> &e) const {
        e.decay(weight_decay);
        const A mean = e.has[1] ? average(e.state[1], e.g) : 0;
        const A variance = average(e.state[0], e.g * e.g) - mean * mean;
        A step = e.g / (sqrt(variance < 0 ? 0 : variance) + eps);
        if (e.has[2]) step = e.state[2] = momentum * e.state[2] + step;
        return e.p - lr * step;
    }
};

template <class A> struct Adagrad {
    A lr, eps, weight_decay;
    INLINE Adagrad(const double *s) : lr(s[0]), eps(s[1]), weight_decay(s[2]) {}

    INLINE A operator()(Element<A> &e) const {
        e.decay(weight_decay);
        e.state[0] += e.g * e.g;
        return e.p - lr * e.g / (sqrt(e.state[0]) + eps);
    }
};

template <class A> struct Adadelta {
    A lr;
    Average<A> average;
    A eps, weight_decay;
    INLINE Adadelta(const double *s) : lr(s[0]), average(s[1]), eps(s[2]), weight_decay(s[3]) {}

    INLINE A operator()(Element<A> &e) const {
        e.decay(weight_decay);
        const A step = sqrt(e.state[1] + eps) / sqrt(average(e.state[0], e.g * e.g) + eps) * e.g;
        average(e.state[1], step * step);
        return e.p - lr * step;
    }
};

// The new values of the pack of parameters `p` at index `at`. Their state is updated in place.
template <class A, int N, class T, class Rule>
INLINE Pack<A, N> stepped(Pack<A, N> p, const Tensor<T> &tensor, i64 at, const Rule &rule) {
    const auto g = load<N>(tensor.gradient + at);
    Pack<A, N> state[STATES];
    UNROLL for (int k = 0; k < STATES; k++) state[k] = load_or<N>(0, tensor.state[k], at);
    UNROLL for (int i = 0; i < N; i++) {
        Element<A> e = {p[i], g[i]};
        UNROLL for (int k = 0; k < STATES; k++) e.state[k] = state[k][i], e.has[k] = tensor.state[k];
        p[i] = rule(e);
        UNROLL for (int k = 0; k < STATES; k++) state[k][i] = e.state[k];
    }
    UNROLL for (int k = 0; k < STATES; k++) {
        if (tensor.state[k]) store(tensor.state[k] + at, state[k]);
    }
    return p;
}

template <int N, class T, class Rule>
INLINE void update_pack(const Tensor<T> &tensor, i64 at, const Rule &rule, bool is_skipped) {
    auto p = load<N>(tensor.parameter + at);
    if (!is_skipped) p = stepped(p, tensor, at, rule);
    store(tensor.out + at, p);
}

// Each block finds its tensor by bisection. While the error slot is set, parameters do not change.
template <template <class> class Rule, class T, int N>
__global__ void __launch_bounds__(THREADS, 1)
    update(const __grid_constant__ Tensors<T> tensors, i64 count, Settings settings, const i64 *slot) {
    int low = 0;
    for (int high = count; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (tensors.at[middle].first_block <= blockIdx.x) low = middle;
        else high = middle;
    }
    const Tensor<T> tensor = tensors.at[low];
    const Rule<Wide<T>> rule(settings.current());
    const bool is_skipped = is_set(slot);
    const i64 start = (blockIdx.x - tensor.first_block) * CHUNK;
    const i64 stop = min(start + CHUNK, tensor.size), end = stop / N * N;
    for (i64 pack = start / N + threadIdx.x; pack < stop / N; pack += THREADS) {
        update_pack<N>(tensor, pack * N, rule, is_skipped);
    }
    if (end + threadIdx.x < stop) update_pack<1>(tensor, end + threadIdx.x, rule, is_skipped);
}

// A step for a sparse gradient, in place, with a thread for each of its `size` elements. The rows
// are distinct, so no two threads write to one place. A negative number stands for no row.
template <template <class> class Rule, class T>
__global__ void update_rows(T *table, const T *gradient, const i64 *rows, Wide<T> *first,
                            Wide<T> *second, Wide<T> *third, i64 size, i64 width, Settings settings,
                            const i64 *slot) {
    const Rule<Wide<T>> rule(settings.current());
    if (is_set(slot)) return;
    GRID_LOOP(i, size) {
        const i64 row = rows[i / width], at = row * width + i % width;
        const Tensor<T> tensor = {table, table, gradient + (i - at), {first, second, third}};
        if (row >= 0) update_pack<1>(tensor, at, rule, false);
    }
}
