// Batch norm, group norm and plain sums, over a dense array of shape (batch, outer, channels,
// inner). There is a statistic for each of the batch * channels columns, or each group of them.
//
//                   channels first        channels last
//     batch norm    (1, N, C, H W)        (1, N H W, C, 1)
//     group norm    (N, 1, C, H W)        (N, H W, C, 1)
#include "sums.cuh"

struct Shape {
    i64 batch, outer, channels, inner, group_size;
};

// The elements that one thread visits. It keeps to the same channels, so their coefficients stay in
// registers. With channels last a pack spans N channels (`across`); otherwise it lies in one channel.
template <int N> struct Traversal {
    const Shape shape;
    const bool across = shape.inner == 1;
    i64 image, channel;

    INLINE Traversal(const Shape &shape) : shape(shape) {
        const u32 per_image = gridDim.x / u32(shape.batch), place = blockIdx.x % per_image;
        image = blockIdx.x / per_image;
        channel = across ? (i64(place) * blockDim.x + threadIdx.x) * N : place;
    }

    INLINE bool exists() const { return channel < shape.channels; }
    INLINE i64 column(int lane) const { return image * shape.channels + channel + across * lane; }

    template <class F> INLINE void each(F f) const {
        const i64 row = shape.channels * shape.inner, step = gridDim.y * blockDim.y;
        const i64 start = image * shape.outer * row + channel * shape.inner;
        i64 i = across ? 0 : (i64(blockIdx.z) * blockDim.x + threadIdx.x) * N;
        for (; i < shape.inner && exists(); i += i64(gridDim.z) * blockDim.x * N) {
#pragma unroll 2
            for (i64 o = blockIdx.y * blockDim.y + threadIdx.y; o < shape.outer; o += step) {
                f(start + o * row + i);
            }
        }
    }

    // Load, for each lane, the entry of its channel. `by_group` loads the entry of its group.
    template <class A> INLINE auto by_channel(const A *vector, Wide<A> absent) const {
        Pack<A, N> out;
        UNROLL for (int i = 0; i < N; i++) {
            out[i] = vector && exists() ? vector[channel + across * i] : absent;
        }
        return out;
    }

    template <class A> INLINE auto by_group(const A *matrix, int row) const {
        const u32 size = shape.group_size, groups = u32(shape.batch * shape.channels) / size;
        Pack<A, N> out;
        UNROLL for (int i = 0; i < N; i++) {
            out[i] = matrix && exists() ? matrix[row * groups + u32(column(i)) / size] : 0;
        }
        return out;
    }

    // Sum the pairs f(lane) over the block, and store them in this block's row of `parts`.
    template <class F> INLINE void store_sums(double *parts, F f) const {
        const i64 part = blockIdx.z * gridDim.y + blockIdx.y;
        Pair *row = reinterpret_cast<Pair *>(parts) + part * shape.batch * shape.channels;
        Pair total = {};
        UNROLL for (int i = 0; i < N; i++) {
            total = across ? column_reduce(f(i)) : total + f(i);
            if (across && threadIdx.y == 0 && exists()) row[column(i)] = total;
        }
        if (across) return;
        total = column_reduce({group_reduce(total[0], Add{}), group_reduce(total[1], Add{})});
        if (threadIdx.x == 0 && threadIdx.y == 0) row[column(0)] = total;
    }
};

// A group's first element. It is subtracted before summing squares, so a large mean loses no digits.
template <class T> INLINE double pivot(const T *x, const Shape &shape, u32 column) {
    const u32 first = column - column % u32(shape.group_size), channels = shape.channels;
    return Wide<T>(x[(first / channels * shape.outer * channels + first % channels) * shape.inner]);
}

// Partial sums of d and d^2, where d = x - pivot. The pivot may be an outlier, so each thread
// subtracts its own first element instead, and corrects its sums in float64.
template <class T, int N>
__global__ void __launch_bounds__(THREADS, 1) moment_parts(double *parts, const T *x, Shape shape) {
    const Traversal<N> thread(shape);
    Pack<Wide<T>, N> origin = {}, total = {}, squares = {};
    i64 count = 0;
    thread.each([&](i64 at) {
        const auto values = load<N>(x + at);
        if (count++ == 0) origin = values;
        total = total + (values - origin);
        squares = squares + (values - origin) * (values - origin);
    });
    thread.store_sums(parts, [&](int i) {
        const double gap = count ? origin[i] - pivot(x, shape, thread.column(i)) : 0;
        return Pair{total[i] + count * gap, squares[i] + gap * (2.0 * total[i] + count * gap)};
    });
}

// The mean and the biased variance of each group, as two rows.
template <class T>
__global__ void finish_moments(Wide<T> *moments, const double *parts, i64 count, const T *x, Shape shape) {
    const i64 columns = shape.batch * shape.channels, groups = columns / shape.group_size;
    const Pair total = sum_of_parts(count, groups, shape.group_size, [&](i64 part, i64 column) {
        return fetch<2>(parts + 2 * (part * columns + column));
    });
    const i64 group = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (threadIdx.y > 0 || group >= groups) return;
    const Pair mean = total * (1.0 / (shape.outer * shape.inner * shape.group_size));
    const double variance = mean[1] - mean[0] * mean[0];
    moments[group] = pivot(x, shape, group * shape.group_size) + mean[0];
    moments[groups + group] = variance < 0 ? 0 : variance;
}

template <class A, int N> struct Standardizer {
    Pack<A, N> centre, inverse;

    INLINE Standardizer(const Traversal<N> &thread, const A *moments, A eps)
        : centre(thread.by_group(moments, 0)),
          inverse(map([&](A variance) { return rsqrt(variance + eps); }, thread.by_group(moments, 1))) {}
};

template <class T, int N>
__global__ void normalize(T *__restrict__ out, const T *__restrict__ x, const Wide<T> *moments,
                          const Wide<T> *weight, const Wide<T> *bias, double eps, Shape shape) {
    const Traversal<N> thread(shape);
    const Standardizer<Wide<T>, N> standard(thread, moments, eps);
    const auto scale = standard.inverse * thread.by_channel(weight, 1), shift = thread.by_channel(bias, 0);
    thread.each([&](i64 at) { store(out + at, (load<N>(x + at) - standard.centre) * scale + shift); });
}

// The sums of g and, unless x is null, of g n, where n is the standardized x.
template <class T, int N>
__global__ void __launch_bounds__(THREADS, 1)
    gradient_parts(double *parts, const T *gradient, const T *x, const Wide<T> *moments, double eps, Shape shape) {
    const Traversal<N> thread(shape);
    const Standardizer<Wide<T>, N> standard(thread, moments, eps);
    Pack<Wide<T>, N> total = {}, products = {};
    thread.each([&](i64 at) {
        const auto g = load<N>(gradient + at);
        total = total + g;
        if (x) products = products + g * (load<N>(x + at) - standard.centre);
    });
    thread.store_sums(parts, [&](int i) { return Pair{total[i], products[i] * standard.inverse[i]}; });
}

// Sum each group's pairs of partial sums, weighted by channel, into `out` of shape (2, groups).
template <class T>
__global__ void add_parts(T *out, const double *parts, i64 count, const Wide<T> *weight, double scale, Shape shape) {
    const i64 columns = shape.batch * shape.channels, groups = columns / shape.group_size;
    const Pair total = sum_of_parts(count, groups, shape.group_size, [&](i64 part, i64 column) {
        const double factor = weight ? weight[column % shape.channels] : 1;
        return fetch<2>(parts + 2 * (part * columns + column)) * factor;
    });
    const i64 group = i64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (threadIdx.y > 0 || group >= groups) return;
    out[group] = T(Wide<T>(total[0] * scale)), out[groups + group] = T(Wide<T>(total[1] * scale));
}

// With h = g weight: dx = (h - mean(h) - n mean(h n)) / deviation. `means` has mean(h) and
// mean(h n), or is null if the moments are constants, as in evaluation mode.
template <class T, int N>
__global__ void normalize_backward(T *__restrict__ out, const T *__restrict__ gradient,
                                   const T *__restrict__ x, const Wide<T> *moments,
                                   const Wide<T> *means, const Wide<T> *weight, double eps, Shape shape) {
    const Traversal<N> thread(shape);
    const Standardizer<Wide<T>, N> standard(thread, moments, eps);
    const auto inverse = standard.inverse, scale = inverse * thread.by_channel(weight, 1);
    const auto offset = thread.by_group(means, 0) * inverse;
    const auto factor = thread.by_group(means, 1) * inverse * inverse;
    thread.each([&](i64 at) {
        const auto direct = load<N>(gradient + at) * scale;
        store(out + at, means ? direct - offset - (load<N>(x + at) - standard.centre) * factor : direct);
    });
}
