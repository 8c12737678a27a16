// Softmax, its logarithm and cross-entropy, along the rows of a dense matrix.
#include "rows.cuh"

// A row's maximum, and the sum of exp(x - maximum).
template <class T> struct Normalizer {
    using A = Wide<T>;
    A peak, total, inverse;

    // One pass finds both: the sum so far is rescaled whenever the peak rises.
    template <int N> INLINE Normalizer(const Share<N> &share, const Row<T, N> &x) {
        // The start is finite, so that a pack of -inf gives exp(-inf) and not exp(NaN).
        A own_peak = sizeof(A) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308;
        A own_total = 0;
        share.each([&](auto at) {
            const auto values = x[at];
            const A before = own_peak;
            map([&](A value) { return own_peak = fmax(own_peak, value); }, values);
            own_total =
                own_total * quick_exp<T>(before - own_peak) + sum(exponentials(values - own_peak));
        });
        peak = group_reduce(own_peak, Larger{});
        total = group_reduce(own_total * quick_exp<T>(own_peak - peak), Add{});
        inverse = 1 / total;
    }

    template <int N> static INLINE auto exponentials(const Pack<A, N> &x) {
        return map([](A value) { return quick_exp<T>(value); }, x);
    }

    template <int N> INLINE auto probabilities(const Pack<A, N> &x) const {
        return exponentials(x - peak) * inverse;
    }
};

template <class T, int N, bool LOG> ROW_KERNEL softmax(T *out, const T *in, i64 rows, i64 width) {
    const Share<N> share(rows, width);
    const Row x(share, in);
    const Normalizer<T> row(share, x);
    const auto log_total = log(row.total);
    share.write(out,
                [&](auto at) { return LOG ? x[at] - row.peak - log_total : row.probabilities(x[at]); });
}

// With p = softmax(x): dx = p (g - sum(g p)), or for the logarithm dx = g - p sum(g).
template <class T, int N, bool LOG>
ROW_KERNEL softmax_backward(T *out, const T *gradient, const T *in, i64 rows, i64 width) {
    const Share<N> share(rows, width);
    const Row x(share, in), g(share, gradient);
    const Normalizer<T> row(share, x);
    const auto flow =
        share.total([&](auto at) { return LOG ? g[at] : g[at] * row.probabilities(x[at]); });
    share.write(out, [&](auto at) {
        const auto p = row.probabilities(x[at]);
        return LOG ? g[at] - p * flow : p * (g[at] - flow);
    });
}

// -sum(target log softmax(x)), where the target has the share `smoothing` spread over all classes
// and the rest on the label. Each label is `ignored` or in range: check_range has run before.
template <class T, int N>
ROW_KERNEL class_loss(T *out, const T *in, const i64 *labels, i64 ignored, double smoothing,
                      i64 rows, i64 width) {
    using A = Wide<T>;
    const Share<N> share(rows, width);
    const Row x(share, in);
    const Normalizer<T> row(share, x);
    const A spread = smoothing ? share.total([&](auto at) { return x[at] - row.peak; }) / width : 0;
    if (threadIdx.x > 0 || share.row >= rows) return;
    const i64 label = labels[share.row];
    const A chosen = label == ignored ? 0 : A(x.data[label]) - row.peak;
    const A loss = log(row.total) - A(1 - smoothing) * chosen - A(smoothing) * spread;
    out[share.row] = T(label == ignored ? 0 : loss);
}

// dx = g (softmax(x) - target).
template <class T, int N>
ROW_KERNEL class_loss_backward(T *out, const T *gradient, const T *in, const i64 *labels,
                               i64 ignored, double smoothing, i64 rows, i64 width) {
    using A = Wide<T>;
    const Share<N> share(rows, width);
    const Row x(share, in);
    const Normalizer<T> row(share, x);
    if (share.row >= rows) return;
    const i64 label = labels[share.row];
    const A g = A(gradient[share.row]), low = A(smoothing) / width, high = A(1 - smoothing) + low;
    share.write(out, [&](auto at) {
        int column = at.column;
        const auto gradient_of = [&](A p) { return g * (p - (column++ == int(label) ? high : low)); };
        return map([&](A p) { return label == ignored ? 0 : gradient_of(p); }, row.probabilities(x[at]));
    });
}
