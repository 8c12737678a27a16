// Pooling over dense arrays of shape (outer, depth, height, width, inner). Channels that come
// last are `inner`, and are loaded in packs. Channels that come first are part of `outer`.
// The backward kernels gather for each pixel, so they need no atomics and no zeroing.
#include "common.cuh"

struct Axis {
    int pixels, positions, size, stride, before, dilation;
};

struct Geometry {
    Axis axes[3];
};

// The coordinates of a pack in the input or in the output.
struct Place {
    i64 outer;
    int at[3], inner;

    INLINE Place(i64 index, const Geometry &geometry, int Axis::*length, u32 inner_size) {
        const u32 width = geometry.axes[2].*length, height = geometry.axes[1].*length;
        const u32 image = geometry.axes[0].*length * height * width * inner_size;
        outer = index / image;
        const u32 rest = index - outer * image, pixel = rest / inner_size, line = pixel / width;
        inner = rest % inner_size, at[2] = pixel % width, at[1] = line % height,
        at[0] = line / height;
    }
};

// Calls f(tap, index) for each pixel in the window at `place`. A tap is its place in the window.
template <int AXIS = 0, class F>
INLINE void each_pixel(const Geometry &geometry, const Place &place, int tap, i64 index, F f) {
    if constexpr (AXIS == 3) {
        f(tap, index);
    } else {
        const Axis &axis = geometry.axes[AXIS];
#pragma unroll 1
        for (int i = 0; i < axis.size; i++) {
            const int pixel = place.at[AXIS] * axis.stride + i * axis.dilation - axis.before;
            if (pixel < 0 || pixel >= axis.pixels) continue;
            each_pixel<AXIS + 1>(geometry, place, tap * axis.size + i, index * axis.pixels + pixel,
                                 f);
        }
    }
}

// Calls f(tap, index) for each window that contains the pixel at `place`.
template <int AXIS = 0, class F>
INLINE void each_window(const Geometry &geometry, const Place &place, int tap, i64 index, F f) {
    if constexpr (AXIS == 3) {
        f(tap, index);
    } else {
        const Axis &axis = geometry.axes[AXIS];
        const int pixel = place.at[AXIS] + axis.before;
        int position = min(axis.stride == 1 ? pixel : pixel / axis.stride, axis.positions - 1);
#pragma unroll 1
        for (; position >= 0; position--) {
            const int gap = pixel - position * axis.stride;
            const int i = axis.dilation == 1 ? gap : gap / axis.dilation;
            if (i >= axis.size) break;
            if (i * axis.dilation != gap) continue;
            each_window<AXIS + 1>(geometry, place, tap * axis.size + i,
                                  index * axis.positions + position, f);
        }
    }
}

using Tap = unsigned short;
constexpr Tap NO_TAP = 0xffff;

// The first maximum of each window, where NaN is the largest, and its tap. Either may be null.
template <class T, int N>
__global__ void max_pool(T *out, Tap *taps, const T *x, i64 count, i64 inner, Geometry geometry) {
    GRID_LOOP(i, count / N) {
        const Place place(i * N, geometry, &Axis::positions, inner);
        auto peak = splat<N>(Wide<T>(-INF));
        auto winner = splat<N>(int(NO_TAP));
        each_pixel(geometry, place, 0, place.outer, [&](int tap, i64 pixel) {
            const auto seen = load<N>(x + pixel * inner + place.inner);
    UNROLL for (int lane = 0; lane < N; lane++) {
                const bool is_higher = !(seen[lane] <= peak[lane]) && peak[lane] == peak[lane];
                if (is_higher || winner[lane] == NO_TAP) peak[lane] = seen[lane], winner[lane] = tap;
            }
        });
        if (out) store(out + i * N, peak);
        if (taps) store(taps + i * N, winner);
    }
}

// The mean of each window, in which padding counts as zeros.
template <class T, int N>
__global__ void average_pool(T *out, const T *x, double share, i64 count, i64 inner, Geometry geometry) {
    GRID_LOOP(i, count / N) {
        const Place place(i * N, geometry, &Axis::positions, inner);
        Pack<Wide<T>, N> total = {};
        each_pixel(geometry, place, 0, place.outer, [&](int, i64 pixel) {
            total = total + load<N>(x + pixel * inner + place.inner);
        });
        store(out + i * N, total * share);
    }
}

// A pixel gets share * g from each window whose maximum it is or, without `taps`, that contains it.
template <class T, int N>
__global__ void pool_backward(T *out, const T *gradient, const Tap *taps, double share, i64 count,
                              i64 inner, Geometry geometry) {
    using A = Wide<T>;
    GRID_LOOP(i, count / N) {
        const Place place(i * N, geometry, &Axis::pixels, inner);
        Pack<A, N> total = {};
        each_window(geometry, place, 0, place.outer, [&](int tap, i64 position) {
            const i64 at = position * inner + place.inner;
            const auto g = load<N>(gradient + at);
            const auto if_won = [&](A cotangent, Tap winner) { return winner == tap ? cotangent : 0; };
            total = total + (taps ? map(if_won, g, fetch<N>(taps + at)) : g);
        });
        store(out + i * N, total * share);
    }
}
