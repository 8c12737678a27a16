/* Max pooling over dense images of shape (batch, height, width, channels). */
#include "simd.h"

/* Each comparison waits for the one before, so several vectors of channels are pooled at a time. */
#define TOGETHER 4

typedef struct {
    idx size[2], stride[2], before[2], dilation[2];
} Window;

typedef struct {
    float *out;
    const float *g, *x;
    Window window;
    idx height, width, channels, rows, columns;
} Job;

/* The taps of a window that fall inside the image: a first coordinate, and how many follow. */
typedef struct {
    idx first, count;
} Taps;

INLINE Taps taps_inside(const Window *w, int axis, idx position, idx length) {
    Taps taps = {position * w->stride[axis] - w->before[axis], w->size[axis]};
    while (taps.count && taps.first < 0) taps.first += w->dilation[axis], taps.count--;
    while (taps.count && taps.first + (taps.count - 1) * w->dilation[axis] >= length) taps.count--;
    return taps;
}

#define EACH_TAP(j, down, across)                                                             \
    for (idx y = 0, tap = 0; y < down.count; y++)                                             \
        for (idx x = 0,                                                                       \
                 place = ((down.first + y * j.window.dilation[0]) * j.width + across.first) * \
                         j.channels;                                                          \
             x < across.count; x++, tap++, place += j.window.dilation[1] * j.channels)

#define EACH_OF(vectors) UNROLL for (int v = 0; v < vectors; v++)

/* Pool one window, for `vectors` vectors of channels that have at most `lanes` lanes each. For
 * backward, add the window's gradient at its first maximum instead. */
INLINE void pool_window(const Job j, Taps down, Taps across, idx origin, idx pixel,
                        const int vectors, idx lanes, const int backward) {
    vec peaks[TOGETHER], winners[TOGETHER], g[TOGETHER];
    EACH_OF(vectors) peaks[v] = splat(-INF), winners[v] = splat(0);
    EACH_TAP(j, down, across)
        EACH_OF(vectors) {
            const vec seen = load_some(j.x + origin + place + v * LANES, lanes, 0);
            const ivec wins =
                ~(seen <= peaks[v]) & (peaks[v] == peaks[v]); /* the first NaN stays the maximum */
            peaks[v] = pick(wins, seen, peaks[v]), winners[v] = pick(wins, splat(tap), winners[v]);
        }
    if (!backward) {
        EACH_OF(vectors) store_some(j.out + pixel + v * LANES, lanes, peaks[v]);
        return;
    }
    EACH_OF(vectors) g[v] = load_some(j.g + pixel + v * LANES, lanes, 0);
    EACH_TAP(j, down, across)
        EACH_OF(vectors) {
            float *dx = j.out + origin + place + v * LANES;
            store_some(dx, lanes,
                       load_some(dx, lanes, 0) + pick(winners[v] == (float)tap, g[v], splat(0)));
        }
}

INLINE void pool_row(const Job j, idx image, idx row, const int backward) {
    const idx origin = image * j.height * j.width * j.channels;
    const Taps down = taps_inside(&j.window, 0, row, j.height);
    for (idx column = 0; column < j.columns; column++) {
        const Taps across = taps_inside(&j.window, 1, column, j.width);
        const idx pixel = ((image * j.rows + row) * j.columns + column) * j.channels;
        idx at = 0;
        for (; at + TOGETHER * LANES <= j.channels; at += TOGETHER * LANES)
            pool_window(j, down, across, origin + at, pixel + at, TOGETHER, LANES, backward);
        for (; at < j.channels; at += LANES)
            pool_window(j, down, across, origin + at, pixel + at, 1, j.channels - at, backward);
    }
}

static int forward_rows(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    for (idx task = start; task < stop; task++) pool_row(j, task / j.rows, task % j.rows, 0);
    return 0;
}

/* Windows may overlap, so one thread does a whole image. */
static int backward_images(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    const idx size = j.height * j.width * j.channels;
    for (idx image = start; image < stop; image++) {
        memset(j.out + image * size, 0, sizeof(float) * size);
        for (idx row = 0; row < j.rows; row++) pool_row(j, image, row, 1);
    }
    return 0;
}

static Job job_for(const Array *out, const Array *x, const Array *pooled, const Array *window) {
    return (Job){out->data,       pooled->data, x->data,     *(const Window *)window->data,
                 x->shape[1],     x->shape[2],  x->shape[3], pooled->shape[1],
                 pooled->shape[2]};
}

KERNEL max_pool(const Array *out, const Array *x, const Array *window) {
    Job j = job_for(out, x, out, window);
    return parallel(forward_rows, &j, x->shape[0] * j.rows,
                    j.window.size[0] * j.width * j.channels);
}

KERNEL max_pool_backward(const Array *dx, const Array *g, const Array *x, const Array *window) {
    Job j = job_for(dx, x, g, window);
    return parallel(backward_images, &j, x->shape[0], j.height * j.width * j.channels);
}

static int pool_planes(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    const int length = j.width;
    for (idx plane = start; plane < stop; plane++) {
        const float *x = j.x + plane * length, peak = row_max(x, length);
        int first = INT32_MAX; /* a NaN's index is made negative, so that it comes before a peak */
        for (int i = 0; i < length; i++) {
            const int rank = (x[i] < peak ? INT32_MAX : i) | (x[i] != x[i] ? INT32_MIN : 0);
            first = rank < first ? rank : first;
        }
        first &= INT32_MAX;
        if (j.g) memset(j.out + plane * length, 0, sizeof(float) * length);
        j.out[j.g ? plane * length + first : plane] = j.g ? j.g[plane] : x[first];
    }
    return 0;
}

/* The maximum of each plane of dense (batch, channels, ...) images. Given g, their gradient. */
KERNEL max_of_planes(const Array *out, const Array *g, const Array *x) {
    const idx planes = x->shape[0] * x->shape[1];
    Job j = {out->data, optional(g), x->data, .width = size_of(x) / planes};
    return parallel(pool_planes, &j, planes, j.width);
}
