/* Convolution with narrow groups, where a matrix product would leave most lanes idle.
 *
 * Here the lanes are neighbouring channels. In a group whose width is a power of two, channel c
 * gets its inputs from the channels c ^ r, for each r below the width. So the convolution is a sum
 * of that many depthwise ones, each followed by an exchange of lanes. Depthwise is width 1. */
#include "vectors.h"

#define TILE 9
#define BLOCK (8 * TILE)

typedef struct {
    float *out;
    const float *windows, *other, *bias;
    Axis pixels, taps, other_pixels; /* the last is of `out`, or for the gradient of `other` */
    idx channels, width, parts;
} Job;

/* Lane i of the result is lane i ^ r. */
INLINE vec exchanged(vec v, int r) {
    ivec from;
    for (int i = 0; i < LANES; i++) from[i] = i;
    from ^= r;
#ifdef __clang__
    vec out;
    for (int i = 0; i < LANES; i++) out[i] = v[from[i]];
    return out;
#else
    return __builtin_shuffle(v, from);
#endif
}

/* sums[i] = the sum over k of a[rows[i] + depth[k]] * b[b_depth[k]], with b exchanged by r. */
INLINE void sum_tile(vec sums[TILE], const float *a, const idx *rows, idx count, const idx *depth,
                     const float *b, const idx *b_depth, idx length, int r, const idx lanes) {
    const float *starts[TILE];
#pragma GCC unroll 9
    for (int i = 0; i < TILE; i++) starts[i] = a + rows[min(i, count - 1)], sums[i] = splat(0);
    for (idx k = 0; k < length; k++) {
        vec factor = load_some(b + b_depth[k], lanes, 0);
        if (r) factor = exchanged(factor, r);
#pragma GCC unroll 9
        for (int i = 0; i < TILE; i++)
            sums[i] += load_some(starts[i] + depth[k], lanes, 0) * factor;
    }
}

/* A copy of the body for whole vectors, which needs no masks. */
#define WITH_LANES(function, ...) \
    (left >= LANES ? function(__VA_ARGS__, LANES) : function(__VA_ARGS__, left))

INLINE void convolve_tile(const Job *j, const idx *rows, const idx *out_rows, idx count,
                          const idx *taps, idx at, const idx lanes) {
    const idx length = j->taps.length;
    vec totals[TILE], sums[TILE];
#pragma GCC unroll 9
    for (int i = 0; i < TILE; i++)
        totals[i] = j->bias ? load_some(j->bias + at, lanes, 0) : splat(0);
    for (int r = 0; r < j->width; r++) {
        sum_tile(sums, j->windows + at, rows, count, taps, j->other + r * j->channels + at,
                 taps + length, length, 0, lanes);
#pragma GCC unroll 9
        for (int i = 0; i < TILE; i++) totals[i] += r ? exchanged(sums[i], r) : sums[i];
    }
#pragma GCC unroll 9
    for (int i = 0; i < TILE; i++)
        if (i < count) store_some(j->out + out_rows[i] + at, lanes, totals[i]);
}

static int convolve_blocks(const void *job, idx start, idx stop) {
    const Job *j = job;
    const idx length = j->taps.length;
    idx rows[BLOCK], out_rows[BLOCK], *taps = scratch(SCORES, 2 * sizeof(idx) * length);
    if (!taps) return 1;
    list_offsets(taps, &j->taps, 0, length);
    for (idx k = 0; k < length; k++) taps[length + k] = k * j->width * j->channels;
    for (idx first = start * BLOCK; first < stop * BLOCK; first += BLOCK) {
        const idx count = min(BLOCK, j->pixels.length - first);
        list_offsets(rows, &j->pixels, first, count);
        list_offsets(out_rows, &j->other_pixels, first, count);
        for (idx i = 0; i < count; i += TILE)
            EACH_VECTOR(j->channels)
                WITH_LANES(convolve_tile, j, rows + i, out_rows + i, count - i, taps, at);
    }
    return 0;
}

static Job job_for(const Array *out, const Array *windows, const Array *other,
                   const Array *images, idx width) {
    const int dims = images->ndim - 1;
    return (Job){out->data,
                 windows->data,
                 other->data,
                 NULL,
                 axis_of(windows, 0, dims),
                 axis_of(windows, dims, windows->ndim - 1 - dims),
                 axis_of(images, 0, dims),
                 images->shape[dims],
                 width};
}

/* out[pixel, c ^ r] = bias + the sum of windows[pixel, tap, c] * filters[tap, r, c].
 * Pixels and taps may each span several axes. The filters are dense. */
KERNEL convolve_lanes(const Array *out, const Array *windows, const Array *filters,
                      const Array *bias) {
    Job j = job_for(out, windows, filters, out, filters->shape[filters->ndim - 2]);
    j.bias = optional(bias);
    return parallel(convolve_blocks, &j, ceil_div(j.pixels.length, BLOCK),
                    BLOCK * j.channels * ceil_div(j.taps.length * j.width, 4));
}

INLINE void correlate_tile(const Job *j, float *out, const idx *taps, idx count, const idx *rows,
                           const idx *other_rows, idx length, idx at, const idx lanes) {
    for (int r = 0; r < j->width; r++) {
        vec sums[TILE];
        sum_tile(sums, j->windows + at, taps, count, rows, j->other + at, other_rows, length, r,
                 lanes);
#pragma GCC unroll 9
        for (int i = 0; i < TILE; i++) {
            if (i >= count) break;
            float *total = out + (i * j->width + r) * j->channels + at;
            store_some(total, lanes, load_some(total, lanes, 0) + sums[i]);
        }
    }
}

static int correlate_parts(const void *job, idx start, idx stop) {
    const Job *j = job;
    const idx per_tap = j->width * j->channels, length = j->taps.length;
    const idx block = max(TILE, min(BLOCK, 2048 / j->channels)); /* that stays in the cache */
    idx rows[BLOCK], other_rows[BLOCK], *taps = scratch(SCORES, sizeof(idx) * length);
    if (!taps) return 1;
    list_offsets(taps, &j->taps, 0, length);
    for (idx part = start; part < stop; part++) {
        float *out = j->out + part * length * per_tap;
        memset(out, 0, sizeof(float) * length * per_tap);
        const idx end = (part + 1) * j->pixels.length / j->parts;
        for (idx first = part * j->pixels.length / j->parts; first < end; first += block) {
            const idx count = min(block, end - first);
            list_offsets(rows, &j->pixels, first, count);
            list_offsets(other_rows, &j->other_pixels, first, count);
            EACH_VECTOR(j->channels)
                for (idx tap = 0; tap < length; tap += TILE)
                    WITH_LANES(correlate_tile, j, out + tap * per_tap, taps + tap, length - tap,
                               rows, other_rows, count, at);
        }
    }
    return 0;
}

/* out[part, tap, r, c] = the sum of windows[pixel, tap, c] * g[pixel, c ^ r] over a part of the
 * pixels: the gradient of the filters above. */
KERNEL correlate_lanes(const Array *out, const Array *windows, const Array *g) {
    Job j = job_for(out, windows, g, g, out->shape[out->ndim - 2]);
    j.parts = out->shape[0];
    return parallel(correlate_parts, &j, j.parts,
                    j.pixels.length / j.parts * j.channels * ceil_div(j.taps.length * j.width, 4));
}

KERNEL lane_count(void) { return LANES; }
