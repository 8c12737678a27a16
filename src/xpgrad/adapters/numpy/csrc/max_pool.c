/* Max pooling over dense images of shape (batch, height, width, channels). */
#include "simd.h"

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

/* Pool one output row. For backward, add each window's gradient at its first maximum instead. */
INLINE void pool_row(const Job j, idx image, idx row, const int backward) {
    const idx origin = image * j.height * j.width * j.channels;
    const Taps down = taps_inside(&j.window, 0, row, j.height);
    for (idx column = 0; column < j.columns; column++) {
        const Taps across = taps_inside(&j.window, 1, column, j.width);
        const idx pixel = ((image * j.rows + row) * j.columns + column) * j.channels;
        EACH_VECTOR(j.channels) {
            vec peak = splat(-INF), winner = splat(0);
            EACH_TAP(j, down, across) {
                vec v = AT(j.x + origin + place);
                ivec wins = ~(v <= peak) & (peak == peak); /* the first NaN stays the maximum */
                peak = pick(wins, v, peak), winner = pick(wins, splat(tap), winner);
            }
            if (!backward) {
                PUT(j.out + pixel, peak);
                continue;
            }
            EACH_TAP(j, down, across) {
                float *dx = j.out + origin + place;
                PUT(dx, AT(dx) + pick(winner == (float)tap, AT(j.g + pixel), splat(0)));
            }
        }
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
