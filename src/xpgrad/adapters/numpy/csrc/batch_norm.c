/* Batch norm on (batch, channels, pixels), where each channel is a contiguous "plane", and group
 * norm, which also takes (batch, pixels, channels). Sums are of deviations from a centre, so that a
 * large mean costs no accuracy. layer_norm.c has batch norm's channels-last kernels. */
#include "simd.h"

#define FLUSH_PIXELS 64 /* terms summed in float32 before moving to double */

/* Some channels of one image. `step` is the stride between pixels, which is 1 in planes. */
typedef struct {
    float *out;
    const float *x, *g;
    idx channels, pixels, step;
    int has_planes;
} Block;

/* For each channel: out = (x - centre) * x_scale + shift + g * g_scale. */
typedef struct {
    float *centre, *x_scale, *shift, *g_scale;
} Factors;

INLINE Block moved(Block b, idx offset) {
    b.x += offset, b.out = b.out ? b.out + offset : NULL, b.g = b.g ? b.g + offset : NULL;
    return b;
}

/* Add each channel's sums of g and of g * (x - centre). Without g, x - centre takes its place.
 * Given `g_scale`, which only planes take, also store g * g_scale. */
static __attribute__((noinline)) void add_sums(Block b, const float *centre, const float *g_scale,
                                               double *first, double *second) {
    for (idx c = 0; b.has_planes && c < b.channels; c++) {
        const Block plane = moved(b, c * b.pixels);
        Sum plain = {0}, weighted = {0};
        EACH_VECTOR(b.pixels) {
            vec deviation = AT_OR(plane.x, centre[c]) - centre[c];
            vec g = b.g ? AT(plane.g) : deviation;
            add_to(&plain, at, g), add_to(&weighted, at, g * deviation);
            if (g_scale) PUT(plane.out, g * g_scale[c]);
        }
        first[c] += total_of(&plain), second[c] += total_of(&weighted);
    }
    for (idx start = 0; !b.has_planes && start < b.pixels; start += FLUSH_PIXELS) {
        const idx stop = min(start + FLUSH_PIXELS, b.pixels);
        EACH_VECTOR(b.channels) {
            vec plain = splat(0), weighted = splat(0), middle = AT(centre);
            for (idx place = start * b.step; place < stop * b.step; place += b.step) {
                vec deviation = AT(b.x + place) - middle, g = b.g ? AT(b.g + place) : deviation;
                plain += g, weighted += g * deviation;
            }
            float lanes[2][LANES];
            store(lanes[0], plain), store(lanes[1], weighted);
            for (idx i = 0; i < min(left, LANES); i++)
                first[at + i] += lanes[0][i], second[at + i] += lanes[1][i];
        }
    }
}

static __attribute__((noinline)) void combine(Block b, Factors f) {
    for (idx c = 0; b.has_planes && c < b.channels; c++) {
        const Block plane = moved(b, c * b.pixels);
        const float centre = f.centre[c], scale = f.x_scale[c], shift = f.shift[c];
        const float g_scale = b.g ? f.g_scale[c] : 0;
        EACH_VECTOR(b.pixels) {
            vec y = (AT(plane.x) - centre) * scale + shift;
            PUT(plane.out, b.g ? y + AT(plane.g) * g_scale : y);
        }
    }
    for (idx place = 0; !b.has_planes && place < b.pixels * b.step; place += b.step) {
        EACH_VECTOR(b.channels) {
            vec y = (AT(b.x + place) - AT(f.centre)) * AT(f.x_scale) + AT(f.shift);
            PUT(b.out + place, b.g ? y + AT(b.g + place) * AT(f.g_scale) : y);
        }
    }
}

typedef struct {
    Block image; /* the first image of the batch */
    Factors factors;
    const float *weight, *bias;
    float *totals;
    idx images, width, slice; /* channels per group, and per task */
    double eps;
} Job;

INLINE Block block_at(const Job *j, idx image, idx channel, idx channels) {
    const Block b = j->image;
    Block part = moved(b, image * b.channels * b.pixels + channel * (b.has_planes ? b.pixels : 1));
    part.channels = channels;
    return part;
}

static int sum_channels(const void *job, idx start, idx stop) {
    const Job *j = job;
    for (idx c = start; c < stop; c++) {
        double first = 0, second = 0;
        for (idx image = 0; image < j->images; image++)
            add_sums(block_at(j, image, c, 1), j->factors.centre + c,
                     j->image.out ? j->factors.g_scale + c : NULL, &first, &second);
        j->totals[c] = first, j->totals[j->image.channels + c] = second;
    }
    return 0;
}

/* `column_sums`, for planes. */
KERNEL plane_sums(const Array *totals, const Array *g, const Array *x, const Array *centre,
                  const Array *out, const Array *g_scale) {
    Job j = {{optional(out), x->data, optional(g), x->shape[1], x->shape[2], 1, 1},
             {centre->data, .g_scale = g_scale->data},
             .totals = totals->data,
             .images = x->shape[0]};
    return parallel(sum_channels, &j, x->shape[1], x->shape[0] * x->shape[2]);
}

static int combine_each_plane(const void *job, idx start, idx stop) {
    const Job *j = job;
    const Factors f = j->factors;
    for (idx plane = start; plane < stop; plane++) {
        const idx c = plane % j->image.channels;
        combine(block_at(j, 0, plane, 1), (Factors){f.centre + c, f.x_scale + c, f.shift + c,
                                                    j->image.g ? f.g_scale + c : NULL});
    }
    return 0;
}

/* `combine_columns`, for planes. */
KERNEL combine_planes(const Array *out, const Array *x, const Array *centre, const Array *x_scale,
                      const Array *shift, const Array *g, const Array *g_scale) {
    Job j = {{out->data, x->data, optional(g), x->shape[1], x->shape[2], 1, 1},
             {centre->data, x_scale->data, shift->data, g_scale->data}};
    return parallel(combine_each_plane, &j, x->shape[0] * x->shape[1], x->shape[2]);
}

/* Turn per-channel sums into each group's (weighted) mean, stored for each of its channels. */
static __attribute__((noinline)) void group_means(const Job *j, float *means, const double *sums,
                                                  const float *weight, idx channels) {
    for (idx start = 0; start < channels; start += j->width) {
        double total = 0;
        for (idx c = start; c < start + j->width; c++) total += sums[c] * (weight ? weight[c] : 1);
        for (idx c = start; c < start + j->width; c++)
            means[c] = total / (j->width * j->image.pixels);
    }
}

/* With n the normalized input and h = g * weight: dx = scale * (h - mean(h) - n * mean(h n)).
 * A task is small enough for the later passes to find it in the cache. */
static int normalize_slices(const void *job, idx start, idx stop) {
    const Job *j = job;
    const idx all = j->image.channels, slices = ceil_div(all, j->slice), room = j->slice;
    double *first = scratch(SCORES, room * (2 * sizeof(double) + 5 * sizeof(float)));
    if (!first) return 1;
    double *second = first + room;
    float *scale = (float *)(second + room);
    const Factors f = {scale + room, scale + 2 * room, scale + 3 * room, scale + 4 * room};
    for (idx task = start; task < stop; task++) {
        const idx image = task / slices, channel = task % slices * room;
        const Block b = block_at(j, image, channel, min(room, all - channel));
        const float *weight = j->weight ? j->weight + channel : NULL;
        Block alone = b;
        alone.g = NULL;
        memset(f.centre, 0, sizeof(float) * room), memset(first, 0, 2 * sizeof(double) * room);
        add_sums(alone, f.centre, NULL, first, second);
        group_means(j, f.centre, first, NULL, b.channels);
        memset(first, 0, 2 * sizeof(double) * room);
        add_sums(alone, f.centre, NULL, first, second);
        group_means(j, scale, second, NULL, b.channels);
        for (idx c = 0; c < b.channels; c++) {
            scale[c] = 1 / __builtin_sqrtf(scale[c] + (float)j->eps);
            f.x_scale[c] = f.g_scale[c] = weight ? scale[c] * weight[c] : scale[c];
            f.shift[c] = j->bias ? j->bias[channel + c] : 0;
        }
        if (b.g) {
            memset(first, 0, 2 * sizeof(double) * room);
            add_sums(b, f.centre, NULL, first, second);
            group_means(j, f.shift, first, weight, b.channels);
            group_means(j, f.x_scale, second, weight, b.channels);
            float *totals = j->totals + 2 * image * all + channel;
            for (idx c = 0; c < b.channels; c++) {
                totals[c] = second[c] * scale[c], totals[all + c] = first[c];
                f.x_scale[c] = f.x_scale[c] * scale[c] * scale[c] * -scale[c];
                f.shift[c] *= -scale[c];
            }
        }
        combine(b, f);
    }
    return 0;
}

/* Group norm. Given g, `out` gets the input's gradient instead, and `totals` each image's
 * contribution to the gradients of the weight and the bias. */
KERNEL group_norm(const Array *out, const Array *totals, const Array *g, const Array *x,
                  const Array *weight, const Array *bias, int has_planes, idx groups, double eps) {
    const idx channels = x->shape[has_planes ? 1 : 2], pixels = x->shape[has_planes ? 2 : 1];
    const idx width = channels / groups;
    idx slice = width;
    while (!has_planes && slice < channels && (slice % LANES || slice < 64)) slice += width;
    Job j = {{out->data, x->data, optional(g), channels, pixels, channels, has_planes},
             .weight = optional(weight),
             .bias = optional(bias),
             .totals = totals->data,
             .width = width,
             .slice = slice,
             .eps = eps};
    return parallel(normalize_slices, &j, x->shape[0] * ceil_div(channels, slice),
                    3 * slice * pixels);
}
