// Convolution without cuDNN, on dense images of shape (batch, depth, height, width, channels).
//
// `unfold` lays out what each window sees as a row of a matrix, for cuBLAS to multiply, and `fold`
// is its transpose. A depthwise filter is too small for a matrix product, and is applied directly.
#include "common.cuh"

struct Point {
    int z, y, x;

    INLINE int volume() const { return z * y * x; }
    INLINE Point at(int index) const { return {index / x / y, index / x % y, index % x}; }
    // The flat index of a point in a box of this size, or -1 if it lies outside.
    INLINE int index(Point p) const {
        const bool inside = u32(p.z) < u32(z) && u32(p.y) < u32(y) && u32(p.x) < u32(x);
        return inside ? (p.z * y + p.y) * x + p.x : -1;
    }
};

// One image's pixels and one row's columns are counted in 32 bits, and all else in 64.
struct Geometry {
    Point image, positions, size, stride, padding, dilation;
    int channels, groups;

    // The pixel under a tap (a position in the filter) of this window, or -1 in the padding.
    INLINE int pixel(Point at, Point tap) const {
        return image.index({at.z * stride.z + tap.z * dilation.z - padding.z,
                            at.y * stride.y + tap.y * dilation.y - padding.y,
                            at.x * stride.x + tap.x * dilation.x - padding.x});
    }

    // The position of the window that has this tap on this pixel, or -1 if there is none.
    INLINE int position(Point at, Point tap) const {
        const auto steps = [](int span, int step) { return span % step ? -1 : span / step; };
        return positions.index({steps(at.z + padding.z - tap.z * dilation.z, stride.z),
                                steps(at.y + padding.y - tap.y * dilation.y, stride.y),
                                steps(at.x + padding.x - tap.x * dilation.x, stride.x)});
    }

    template <class F> INLINE void each_tap(F f) const {
        int number = 0;
        for (int z = 0; z < size.z; z++)
            for (int y = 0; y < size.y; y++)
                for (int x = 0; x < size.x; x++) f(Point{z, y, x}, number++);
    }
};

// The threads along x share a row, which stands for one point of one image.
#define ROW_LOOP(row, rows)                                                 \
    for (i64 row = i64(blockIdx.x) * blockDim.y + threadIdx.y; row < (rows); \
         row += i64(gridDim.x) * blockDim.y)
#define COLUMN_LOOP(column, columns) \
    for (int column = threadIdx.x * N; column < (columns); column += blockDim.x * N)

// patches[image, position, group, tap, c] = images[image, pixel(position, tap), group, c]
template <class T, int N>
__global__ void unfold(T *patches, const T *images, i64 rows, const Geometry g) {
    const int share = g.channels / g.groups, taps = g.size.volume(), columns = g.channels * taps;
    ROW_LOOP(row, rows) {
        const T *image = images + row / g.positions.volume() * g.image.volume() * g.channels;
        const Point at = g.positions.at(row % g.positions.volume());
        COLUMN_LOOP(column, columns) {
            const int run = column / share, channel = run / taps * share + column % share;
            const i64 pixel = g.pixel(at, g.size.at(run % taps));
            store(patches + row * columns + column,
                  load_or<N>(0, pixel < 0 ? nullptr : image, pixel * g.channels + channel));
        }
    }
}

// Each pixel gathers from the patches that contain it, so no two threads add to one place.
template <class T, int N>
__global__ void fold(T *images, const Wide<T> *patches, const T *bias, i64 rows, const Geometry g) {
    const int share = g.channels / g.groups, taps = g.size.volume(), columns = g.channels * taps;
    ROW_LOOP(row, rows) {
        const auto *own = patches + row / g.image.volume() * g.positions.volume() * columns;
        const Point at = g.image.at(row % g.image.volume());
        COLUMN_LOOP(channel, g.channels) {
            const int first = channel / share * taps * share + channel % share;
            auto total = load_or<N>(0, bias, channel);
            g.each_tap([&](Point tap, int number) {
                const i64 position = g.position(at, tap);
                if (position < 0) return;
                total = total + load<N>(own + position * columns + first + number * share);
            });
            store(images + row * g.channels + channel, total);
        }
    }
}

// With filters of shape (taps, channels): the convolution, or if TRANSPOSED, its input gradient.
template <class T, int N, bool TRANSPOSED>
__global__ void depthwise(T *out, const T *in, const T *filters, const T *bias, i64 rows,
                          const Geometry g) {
    const Point to = TRANSPOSED ? g.image : g.positions, from = TRANSPOSED ? g.positions : g.image;
    ROW_LOOP(row, rows) {
        const T *image = in + row / to.volume() * from.volume() * g.channels;
        const Point at = to.at(row % to.volume());
        COLUMN_LOOP(channel, g.channels) {
            auto total = load_or<N>(0, bias, channel);
            g.each_tap([&](Point tap, int number) {
                const i64 source = TRANSPOSED ? g.position(at, tap) : g.pixel(at, tap);
                if (source < 0) return;
                total = total + load<N>(image + source * g.channels + channel) *
                                    load<N>(filters + number * g.channels + channel);
            });
            store(out + row * g.channels + channel, total);
        }
    }
}

// Partial sums of the filters' gradient, of shape (gridDim.x, taps, channels).
// Each blockIdx.y stands for one tap, and the THREADS of a block add up their rows at the end.
template <class T, int N>
__global__ void depthwise_filter_gradient(Wide<T> *sums, const T *gradient, const T *images,
                                          i64 rows, const Geometry g) {
    __shared__ Pack<Wide<T>, N> of_thread[THREADS];
    const Point tap = g.size.at(blockIdx.y);
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    for (int first = 0; first < g.channels; first += blockDim.x * N) {
        const int channel = first + threadIdx.x * N;
        auto total = splat<N>(Wide<T>(0));
        ROW_LOOP(row, channel < g.channels ? rows : 0) {
            const i64 image = row / g.positions.volume();
            const int pixel = g.pixel(g.positions.at(row - image * g.positions.volume()), tap);
            if (pixel < 0) continue;
            const T *seen = images + (image * g.image.volume() + pixel) * g.channels;
            total = total + load<N>(seen + channel) * load<N>(gradient + row * g.channels + channel);
        }
        of_thread[thread] = total;
        __syncthreads();
        if (threadIdx.y == 0 && channel < g.channels) {
            for (int i = thread + blockDim.x; i < THREADS; i += blockDim.x) {
                total = total + of_thread[i];
            }
            store(sums + (i64(blockIdx.x) * gridDim.y + blockIdx.y) * g.channels + channel, total);
        }
        __syncthreads();
    }
}
