// Layer norm, and RMS norm, which is layer norm that is not `centred`. Weights are in Wide<T>.
// With packs, the width is a multiple of N, so that a row and the weights are aligned alike.
#include "rows.cuh"
#include "sums.cuh"

// A row's mean and 1 / deviation. The variance takes a second pass, so a large mean loses no digits.
template <class A> struct Standardizer {
    A centre = 0, inverse;

    template <class T, int N>
    INLINE Standardizer(const Share<N> &share, const Row<T, N> &x, A eps, bool centred) {
        if (centred) centre = share.total([&](auto at) { return x[at]; }) / share.width;
        const A squares = share.total([&](auto at) { return (x[at] - centre) * (x[at] - centre); });
        inverse = rsqrt(squares / share.width + eps);
    }

    template <int N> INLINE auto operator()(const Pack<A, N> &x) const {
        return (x - centre) * inverse;
    }
};

template <int N, class A> INLINE auto optional(const A *vector, At<N> at, Wide<A> absent) {
    return load_or<N>(absent, vector, at.column);
}

template <class T, int N>
ROW_KERNEL row_norm(T *out, const T *in, const Wide<T> *weight, const Wide<T> *bias, double eps,
                    bool centred, i64 rows, i64 width) {
    const Share<N> share(rows, width);
    const Row x(share, in);
    const Standardizer<Wide<T>> standard(share, x, eps, centred);
    share.write(out, [&](auto at) {
        return standard(x[at]) * optional(weight, at, 1) + optional(bias, at, 0);
    });
}

// With n the standardized row and h = g weight: dx = (h - mean(h) - n mean(h n)) / deviation.
// A block takes many rows, and stores its sums of g and g n (for the gradients of the bias and the
// weight) in its row of `parts`. `parts` must start as zeros if a row does not fit in registers.
template <class T, int N>
ROW_KERNEL row_norm_backward(T *out, double *parts, const T *gradient, const T *in,
                             const Wide<T> *weight, double eps, bool centred, i64 rows, i64 width) {
    using A = Wide<T>;
    Pair *sums = reinterpret_cast<Pair *>(parts) + blockIdx.x * width;
    Pack<A, N> d_bias[Share<N>::SLOTS] = {}, d_weight[Share<N>::SLOTS] = {};
    for (i64 block = blockIdx.x; block * blockDim.y < rows; block += gridDim.x) {
        const Share<N> share(rows, width, block);
        const Row x(share, in), g(share, gradient);
        const Standardizer<A> standard(share, x, eps, centred);
        A mean_h = 0, mean_hn = 0;
        share.each_pack([&](At<N> at) {
            const auto n = standard(x[at]), h = g[at] * optional(weight, at, 1);
            mean_h += sum(h), mean_hn += sum(h * n);
            if (at.slot >= 0) {
                d_bias[at.slot] = d_bias[at.slot] + g[at];
                d_weight[at.slot] = d_weight[at.slot] + g[at] * n;
            } else { // the row is this long only if the whole block shares it, so there is no race
                UNROLL for (int i = 0; i < N; i++) {
                    sums[at.column + i] = sums[at.column + i] + Pair{g[at][i], g[at][i] * n[i]};
                }
            }
        });
        mean_h = centred ? group_reduce(mean_h, Add{}) / width : 0;
        mean_hn = group_reduce(mean_hn, Add{}) / width;
        share.write(out, [&](auto at) {
            const auto h = g[at] * optional(weight, at, 1);
            return (h - mean_h - standard(x[at]) * mean_hn) * standard.inverse;
        });
    }
    UNROLL for (int slot = 0; slot < Share<N>::SLOTS; slot++) {
        UNROLL for (int i = 0; i < N; i++) {
            const int column = (slot * blockDim.x + threadIdx.x) * N + i;
            const Pair total = column_reduce({d_bias[slot][i], d_weight[slot][i]});
            if (threadIdx.y == 0 && column < width) sums[column] = total;
        }
    }
}
