/* Convolution with few channels per group, where a matrix product would waste most SIMD lanes.
 *
 * Here the lanes are neighbouring channels. In a group whose width is a power of two, channel c
 * feeds the channels c ^ r, for each r below the width. So the convolution is a sum of that many
 * depthwise ones, each followed by an exchange of lanes. Depthwise is width 1.
 *
 * The work is memory-bound, so the images are read once. A band of rows is copied, with padding, to
 * a cache-sized buffer (the "stage"), which serves both the result and the filter gradient. */
#include "simd.h"

#if defined(__AVX512F__) || defined(__aarch64__)
#define TILE 9
#else
#define TILE 5
#endif
#define BLOCK (8 * TILE) /* pixels */
#define BAND_PIXELS 512
#define STAGE_FLOATS 65536

/* Along one axis, position p and tap t read `start + p * step + t * gap`. */
typedef struct {
    idx start, positions, step, taps, gap;
} Geometry;

typedef struct {
    float *out, *gradient;
    const float *images, *filters, *bias, *other;
    const Geometry *geometry;
    const intptr_t *shape, *out_strides, *other_strides;
    idx channels, width, taps, band, bands, parts, slice, is_transposed;
} Job;

/* Offset tables: of windows and taps in the stage, of taps in the filters, and of result pixels. */
typedef struct {
    const idx *windows, *taps, *filters, *out, *other;
} Offsets;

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

#define EACH_OF_TILE UNROLL for (int i = 0; i < TILE; i++)
#define EACH_OF_PAIR UNROLL for (int s = 0; s <= is_paired; s++)

/* sums[s][i] = the sum over k of stage[rows[i] + depth[k]] * factor, for one or two factors. */
#define SUM_TILE(rows, count, depth, length, factor)       \
    vec sums[2][TILE];                                     \
    const float *starts[TILE];                             \
    EACH_OF_TILE {                                         \
        starts[i] = stage + (rows)[min(i, (count) - 1)];   \
        EACH_OF_PAIR sums[s][i] = splat(0);                \
    }                                                      \
    for (idx k = 0; k < (length); k++) {                   \
        vec factors[2];                                    \
        EACH_OF_PAIR factors[s] = (factor);                \
        EACH_OF_TILE {                                     \
            const vec seen = load(starts[i] + (depth)[k]); \
            EACH_OF_PAIR sums[s][i] += seen * factors[s];  \
        }                                                  \
    }

INLINE void convolve_block(const Job j, const float *stage, Offsets p, idx count, idx channel,
                           const idx lanes, const int is_paired) {
    const vec bias = j.bias ? load_some(j.bias + channel, lanes, 0) : splat(0);
    for (idx first = 0; first < count; first += TILE) {
        vec totals[TILE];
        EACH_OF_TILE __builtin_prefetch(j.out + p.out[min(first + i, count - 1)] + channel + LANES,
                                        1);
        EACH_OF_TILE totals[i] = bias;
        for (int r = 0; r < (is_paired ? j.width : 1); r += 2) {
            const float *filters = j.filters + r * j.channels + channel;
            SUM_TILE(p.windows + first, count - first, p.taps, j.taps,
                     load_some(filters + p.filters[k] + s * j.channels, lanes, 0))
            EACH_OF_TILE EACH_OF_PAIR totals[i] +=
                is_paired ? exchanged(sums[s][i], r + s) : sums[s][i];
        }
        EACH_OF_TILE if (first + i < count)
            store_some(j.out + p.out[first + i] + channel, lanes, totals[i]);
    }
}

/* The slow way, for a transpose whose `others` are not finite. A zero in the stage may be padding,
 * for a pixel that this tap never reads. A NaN in that pixel must not reach the gradient. */
static __attribute__((cold, noinline)) void correlate_skipping_zeros(
    Job j, const float *stage, Offsets p, const vec *others, idx count, idx channel, idx lanes) {
    for (idx tap = 0; tap < j.taps; tap++)
        for (int r = 0; r < j.width; r++) {
            float *total = j.gradient + p.filters[tap] + r * j.channels + channel;
            vec sum = load_some(total, lanes, 0);
            for (idx k = 0; k < count; k++)
                sum += chain(load(stage + p.taps[tap] + p.windows[k]), exchanged(others[k], r));
            store_some(total, lanes, sum);
        }
}

INLINE void correlate_block(const Job j, const float *stage, Offsets p, idx count, idx channel,
                            const idx lanes, const int is_paired) {
    vec others[BLOCK];
    ivec not_finite = {0};
    for (idx k = 0; k < count; k++) {
        others[k] = load_some(j.other + p.other[k] + channel, lanes, 0);
        not_finite |= ~(magnitude(others[k]) < INF);
        __builtin_prefetch(j.other + p.other[k] + channel + LANES);
    }
    if (j.is_transposed && sum_of_lanes(pick(not_finite, splat(1), splat(0))))
        return correlate_skipping_zeros(j, stage, p, others, count, channel, lanes);
    for (idx first = 0; first < j.taps; first += TILE) {
        for (int r = 0; r < (is_paired ? j.width : 1); r += 2) {
            SUM_TILE(p.taps + first, j.taps - first, p.windows, count,
                     is_paired ? exchanged(others[k], r + s) : others[k])
            EACH_OF_TILE EACH_OF_PAIR if (first + i < j.taps) {
                float *total = j.gradient + p.filters[first + i] + (r + s) * j.channels + channel;
                store_some(total, lanes, load_some(total, lanes, 0) + sums[s][i]);
            }
        }
    }
}

/* Specialize `body` for depthwise filters and for full vectors, to remove those branches. */
#define SPECIALIZED(name, body)                                                             \
    static __attribute__((noinline)) void name(const Job *j, const float *stage, Offsets p, \
                                               idx count, idx channel) {                    \
        const idx lanes = j->channels - channel;                                            \
        if (lanes < LANES && j->width > 1) body(*j, stage, p, count, channel, lanes, 1);    \
        else if (lanes < LANES) body(*j, stage, p, count, channel, lanes, 0);               \
        else if (j->width > 1) body(*j, stage, p, count, channel, LANES, 1);                \
        else body(*j, stage, p, count, channel, LANES, 0);                                  \
    }
SPECIALIZED(convolve, convolve_block)
SPECIALIZED(correlate, correlate_block)

INLINE idx span(Geometry w, idx positions) {
    return (positions - 1) * w.step + (w.taps - 1) * w.gap + 1;
}

/* Copy a band of rows to the stage, one plane per vector of channels, with zeros as padding. */
static void fill_stage(const Job *j, float *stage, idx plane, const float *image, idx first,
                       idx rows, idx channels) {
    const Geometry *w = j->geometry;
    const intptr_t *sides = j->shape + 1;
    const idx top = w[0].start + first * w[0].step, pitch = j->channels;
    const idx left_end = w[2].start + span(w[2], w[2].positions);
    for (idx a = top; a < top + span(w[0], rows); a++) {
        for (idx b = w[1].start; b < w[1].start + span(w[1], w[1].positions); b++) {
            const idx length = a >= 0 && a < sides[0] && b >= 0 && b < sides[1] ? sides[2] : 0;
            const idx row = (a * sides[1] + b) * sides[2];
            for (idx c = w[2].start; c < left_end; c++, stage += LANES) {
                float *to = stage;
                if (c >= 0 && c < length) {
                    EACH_VECTOR(channels) store(to, AT(image + (row + c) * pitch)), to += plane;
                } else {
                    EACH_VECTOR(channels) store(to, splat(0)), to += plane;
                }
            }
        }
    }
}

static idx *listed(idx *offsets, const idx counts[3], idx first, idx second, idx third) {
    for (idx a = 0; a < counts[0]; a++)
        for (idx b = 0; b < counts[1]; b++)
            for (idx c = 0; c < counts[2]; c++) *offsets++ = a * first + b * second + c * third;
    return offsets;
}

/* A task is one slice of the channels, in one part of the bands of all images. */
static int convolve_parts(const void *job, idx start, idx stop) {
    const Job *whole = job, j = *whole;
    const Geometry *w = j.geometry;
    const idx line = span(w[2], w[2].positions) * LANES, sheet = span(w[1], w[1].positions) * line;
    const idx plane = span(w[0], j.band) * sheet, slices = ceil_div(j.channels, j.slice);
    const idx per_row = w[1].positions * w[2].positions, pixels = j.band * per_row;
    const idx vectors = ceil_div(min(j.slice, j.channels), LANES), per_tap = j.width * j.channels;
    float *stage = scratch(PACKED_OPERANDS, sizeof(float) * plane * vectors);
    idx *next = scratch(SCORES, sizeof(idx) * (3 * pixels + 2 * j.taps));
    if (!stage || !next) return 1;

    const idx positions[] = {j.band, w[1].positions, w[2].positions};
    const idx taps[] = {w[0].taps, w[1].taps, w[2].taps};
    idx out[4], other[4];
    for (int d = 0; d < 4; d++) out[d] = j.out_strides[d] / 4, other[d] = j.other_strides[d] / 4;
    const Offsets p = {next, next + pixels, next + pixels + j.taps, next + pixels + 2 * j.taps,
                      next + 2 * pixels + 2 * j.taps};
    next = listed(next, positions, w[0].step * sheet, w[1].step * line, w[2].step * LANES);
    next = listed(next, taps, w[0].gap * sheet, w[1].gap * line, w[2].gap * LANES);
    next = listed(next, (idx[]){1, 1, j.taps}, 0, 0, per_tap);
    next = listed(next, positions, out[1], out[2], out[3]);
    listed(next, positions, other[1], other[2], other[3]);

    const idx units = j.shape[0] * j.bands,
              size = j.shape[1] * j.shape[2] * j.shape[3] * j.channels;
    for (idx task = start; task < stop; task++) {
        const idx part = task / slices, channel = task % slices * j.slice;
        const idx channels = min(j.slice, j.channels - channel);
        Job band = j;
        if (j.other) {
            band.gradient += part * j.taps * per_tap;
            for (idx row = 0; row < j.taps * j.width; row++)
                memset(band.gradient + row * j.channels + channel, 0, sizeof(float) * channels);
        }
        for (idx unit = part * units / j.parts; unit < (part + 1) * units / j.parts; unit++) {
            const idx image = unit / j.bands, first = unit % j.bands * j.band;
            const idx rows = min(j.band, w[0].positions - first);
            fill_stage(whole, stage, plane, j.images + image * size + channel, first, rows,
                       channels);
            if (j.out) band.out = j.out + image * out[0] + first * out[1];
            if (j.other) band.other = j.other + image * other[0] + first * other[1];
            for (idx done = 0; done < rows * per_row; done += BLOCK) {
                const Offsets block = {p.windows + done, p.taps, p.filters, p.out + done,
                                      p.other + done};
                const idx count = min(BLOCK, rows * per_row - done);
                EACH_VECTOR(channels) {
                    if (j.out)
                        convolve(&band, stage + at / LANES * plane, block, count, channel + at);
                    if (j.other)
                        correlate(&band, stage + at / LANES * plane, block, count, channel + at);
                }
            }
        }
    }
    return 0;
}

/* With seen[pixel, tap, c] the windows over dense `images`, along the three axes of `geometry`:
 *   out[pixel, c ^ r] = bias + the sum of seen[pixel, tap, c] * filters[tap, r, c], and
 *   gradient[part, tap, r, c] = the sum of seen[pixel, tap, c] * other[pixel, c ^ r] over a part.
 * Either may be absent. Images, `out` and `other` have a batch, three sides and the channels. */
KERNEL convolve_lanes(const Array *out, const Array *gradient, const Array *images,
                      const Array *geometry, const Array *filters, const Array *bias,
                      const Array *other, int is_transposed) {
    const Geometry *w = geometry->data;
    Job j = {optional(out),
             optional(gradient),
             images->data,
             filters->data,
             optional(bias),
             optional(other),
             w,
             images->shape};
    j.is_transposed = is_transposed;
    j.out_strides = (j.out ? out : other)->strides;
    j.other_strides = (j.other ? other : out)->strides;
    j.channels = images->shape[4], j.width = filters->shape[filters->ndim - 2];
    j.taps = w[0].taps * w[1].taps * w[2].taps;
    const idx per_row = w[1].positions * w[2].positions, overlap = span(w[0], 1) / w[0].step;
    j.band = max(max(1, overlap), BAND_PIXELS / (per_row * w[0].step * w[2].step));
    j.bands = ceil_div(w[0].positions, j.band), j.band = ceil_div(w[0].positions, j.bands);
    const idx staged = span(w[0], j.band) * span(w[1], w[1].positions) * span(w[2], w[2].positions);
    j.slice = 64 * max(1, STAGE_FLOATS / 64 / staged); /* channels */
    const idx units = images->shape[0] * j.bands;
    j.parts = j.other ? gradient->shape[0] : units;
    return parallel(convolve_parts, &j, j.parts * ceil_div(j.channels, j.slice),
                    ceil_div(units, j.parts) * j.band * per_row * min(j.slice, j.channels) *
                        ceil_div(j.taps * j.width, 4));
}

KERNEL lane_count(void) { return LANES; }
