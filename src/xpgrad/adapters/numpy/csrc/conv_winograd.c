/* 3 x 3 convolution by Winograd's F(4x4, 3x3), on dense images with their channels last.
 *
 * Convolution multiplies polynomials, which can be done by multiplying their values at enough
 * points. So a tile of 4 x 4 results is A^T [(G w G^T) * (B^T x B)] A, for the 6 x 6 pixels x under
 * it: 36 multiplications instead of 144. Summed over the channels, these become 36 matrix products.
 *
 * The transforms would smear a NaN or an infinity over its tile, so a result that is not finite is
 * computed again in the direct way. The numbers of channels are multiples of LANES. */
#include <stdlib.h>

#include "matmul.h"

/* The points are 0, +-NEAR, +-FAR and infinity. These give less rounding error than 1 and 2. */
#define NEAR 0.625f
#define FAR 1.5f
#define NEAR2 (NEAR * NEAR)
#define FAR2 (FAR * FAR)

#define FEW_TILES 24 /* tiles per block, so that their transforms stay in the cache */
#define MAX_TILES 96
#define SUMMED_TILES 32 /* tiles per block of the gradient */
#define CACHED (1 << 18) /* floats that fit in a core's own cache */
#define CHANNELS 64 /* input channels, and output channels, per task of the gradient */
#define NOT_FINITE 2

/* Multiply by A (4 coefficients) or G (3): evaluate a polynomial at the six points. */
INLINE void evaluate(vec *values, const vec *c, const int count) {
    vec even = c[0] + NEAR2 * c[2], odd = count == 4 ? c[1] + NEAR2 * c[3] : c[1];
    values[1] = even + NEAR * odd, values[2] = even - NEAR * odd;
    even = c[0] + FAR2 * c[2], odd = count == 4 ? c[1] + FAR2 * c[3] : c[1];
    values[3] = even + FAR * odd, values[4] = even - FAR * odd;
    values[0] = c[0], values[5] = c[count - 1];
}

/* The transpose of `evaluate`. */
INLINE void collect(vec *c, const vec *values, const int count) {
    const vec near_even = values[1] + values[2], near_odd = NEAR * (values[1] - values[2]);
    const vec far_even = values[3] + values[4], far_odd = FAR * (values[3] - values[4]);
    c[0] = values[0] + near_even + far_even;
    c[1] = near_odd + far_odd;
    c[2] = NEAR2 * near_even + FAR2 * far_even;
    if (count == 4) c[3] = NEAR2 * near_odd + FAR2 * far_odd;
    c[count - 1] += values[5];
}

/* B^T. Each row holds the coefficients of the polynomial that is zero at the other points. */
INLINE void spread(vec *values, const vec *x, const int count) {
    vec even = x[4] - FAR2 * x[2], odd = x[3] - FAR2 * x[1];
    values[1] = even + NEAR * odd, values[2] = even - NEAR * odd;
    even = x[4] - NEAR2 * x[2], odd = x[3] - NEAR2 * x[1];
    values[3] = even + FAR * odd, values[4] = even - FAR * odd;
    values[0] = x[4] - (NEAR2 + FAR2) * x[2] + NEAR2 * FAR2 * x[0];
    values[5] = x[5] - (NEAR2 + FAR2) * x[3] + NEAR2 * FAR2 * x[1];
}

/* One over the value of those polynomials at their own points, for a row and a column. */
INLINE float lagrange_scale(int row, int column) {
    const double near = 2. * NEAR2 * (NEAR2 - FAR2), far = 2. * FAR2 * (FAR2 - NEAR2);
    const double own[6] = {NEAR2 * FAR2, near, near, far, far, 1};
    return 1 / (own[row] * own[column]);
}

/* Apply a matrix down the columns of a square, and then along its rows. `read` and `write` are
 * expressions in the row i and the column j, and `write` gets the `result`. */
#define BOTH_WAYS(matrix, from, to, count, read, write)               \
    do {                                                              \
        vec half[to][from], given[from], made[to];                    \
        UNROLL for (int j = 0; j < from; j++) {                       \
            UNROLL for (int i = 0; i < from; i++) given[i] = read;    \
            matrix(made, given, count);                               \
            UNROLL for (int i = 0; i < to; i++) half[i][j] = made[i]; \
        }                                                             \
        UNROLL for (int i = 0; i < to; i++) {                         \
            matrix(made, half[i], count);                             \
            UNROLL for (int j = 0; j < to; j++) {                     \
                const vec result = made[j];                           \
                write;                                                \
            }                                                         \
        }                                                             \
    } while (0)

/* One group's channels of some images. `step` is the pixel stride; `top` and `left` the padding. */
typedef struct {
    float *data;
    idx count, height, width, channels, step, top, left;
} Images;

typedef struct {
    Images x, y; /* y is the result, or its cotangent */
    Matrix filters;
    const float *bias;
    float *shared; /* the transformed filters, or each part's share of their gradient */
    idx down, across, tiles, block, parts;
    const struct Loop *epilogue;
    Span columns; /* this group's output channels, for the epilogue */
} Job;

/* The stride between the 36 matrices. One extra cache line keeps them in different cache sets. */
INLINE idx pitch_for(idx size) { return size + 16; }

/* Point `pixels` at a tile's pixels, from this channel on, or at `outside` beyond the image. */
INLINE void find_pixels(float **pixels, const int side, const Job *job, const Images *m, idx tile,
                        idx channel, float *outside) {
    const idx left = tile % job->across * 4 - m->left, rest = tile / job->across;
    const idx top = rest % job->down * 4 - m->top, image = rest / job->down;
    for (idx i = 0, y = top; i < side; i++, y++)
        UNROLL for (idx j = 0, x = left; j < side; j++, x++) {
            const int inside = y >= 0 && y < m->height && x >= 0 && x < m->width;
            const idx place = ((image * m->height + y) * m->width + x) * m->step + channel;
            pixels[i * side + j] = inside ? m->data + place : outside;
        }
}

/* B^T x B, as 36 matrices with a row for each tile and a column for each channel. */
static void transform_inputs(float *to, idx pitch, const Job *job, Span tiles, Span channels,
                             float *zeros) {
    for (idx tile = tiles.start; tile < tiles.stop; tile++) {
        float *x[36];
        find_pixels(x, 6, job, &job->x, tile, channels.start, zeros);
        for (idx at = 0; at < channels.stop - channels.start; at += LANES, to += LANES)
            BOTH_WAYS(spread, 6, 6, 6, load(x[6 * i + j] + at),
                      store(to + (6 * i + j) * pitch, result));
    }
}

/* The offset of (row, column) in a matrix that is packed into panels. */
INLINE idx in_panels(idx row, idx column, idx rows, idx columns) {
    const idx first = column / PANEL * PANEL;
    return first * rows + row * min(PANEL, columns - first) + column - first;
}

/* List the `side` x `side` pixels of these tiles, except the rows that the tiles above have read. */
static void prefetch_pixels(Prefetches *list, const Job *job, const Images *m, idx side, Span tiles,
                            Span channels) {
    for (idx tile = tiles.start, count; tile < min(tiles.stop, job->tiles); tile += count) {
        const idx column = tile % job->across, row = tile / job->across % job->down;
        const idx image = tile / job->across / job->down, top = 4 * row - m->top;
        count = min(job->across - column, tiles.stop - tile);
        const idx left = max(4 * column - m->left, 0);
        const idx width = min(4 * (column + count - 1) + side - m->left, m->width) - left;
        const idx bottom = width > 0 ? min(top + side, m->height) : 0;
        for (idx y = max(row ? top + side - 4 : top, 0); y < bottom; y++) {
            const float *first = m->data + ((image * m->height + y) * m->width + left) * m->step;
            prefetch_runs(list, first + channels.start, width, m->step, length_of(channels));
        }
    }
}

/* Multiply each of the 36 left matrices by its panels. Each product prefetches a share of `pixels`,
 * and the next product's panels if the matrices do not all fit in the cache. */
static void multiply_all(Tile tile, idx left_pitch, idx right_pitch, idx out_pitch,
                         const Prefetches *pixels) {
    Prefetches list;
    tile.prefetches = &list;
    for (int point = 0; point < 36; point++) {
        const idx first = point * pixels->count / 36;
        list.count = (point + 1) * pixels->count / 36 - first;
        memcpy(list.addresses, pixels->addresses + first, list.count * sizeof *list.addresses);
        if (36 * (left_pitch + right_pitch + out_pitch) > CACHED && point < 35)
            prefetch_runs(&list, tile.panel + right_pitch, 1, 0, tile.depth * tile.columns);
        start_prefetches(&list, tile.rows * tile.columns * tile.depth);
        for (idx done = 0; done < tile.columns; done += PANEL) {
            Tile part = tile;
            part.panel += done * tile.depth, part.out += done;
            part.columns = min(PANEL, tile.columns - done);
            multiply_panel(&part);
        }
        tile.left += left_pitch, tile.panel += right_pitch, tile.out += out_pitch;
    }
}

INLINE void count_by(idx *offsets, idx count, idx step) {
    for (idx i = 0; i < count; i++) offsets[i] = i * step;
}

static int transform_filters(const void *pointer, idx start, idx stop) {
    const Job *job = pointer;
    const idx inputs = job->x.channels, outputs = job->y.channels;
    const idx pitch = pitch_for(inputs * outputs), tap = offset_at(&job->filters.rows, inputs);
    for (idx input = start; input < stop; input++)
        for (idx at = 0; at < outputs; at += LANES) {
            const float *w = job->filters.data + input * outputs + at;
            float *to = job->shared + in_panels(input, at, inputs, outputs);
            /* The CPU's own prefetching cannot follow 36 streams of stores. */
            BOTH_WAYS(evaluate, 3, 6, 3, load(w + (3 * i + j) * tap),
                      (__builtin_prefetch(to + (6 * i + j) * pitch + 2 * PANEL),
                       store(to + (6 * i + j) * pitch, result * lagrange_scale(i, j))));
        }
    return 0;
}

static int convolve_blocks(const void *pointer, idx start, idx stop) {
    const Job *job = pointer;
    const idx inputs = job->x.channels, outputs = job->y.channels;
    const idx block = job->block;
    const idx in_pitch = pitch_for(block * inputs), out_pitch = pitch_for(block * outputs);
    float *in =
        scratch(SCORES, sizeof(float) * (36 * (in_pitch + out_pitch) + 3 * inputs + outputs));
    if (!in) return 1;
    float *sums = in + 36 * in_pitch, *unused = sums + 36 * out_pitch, *zeros = unused + outputs;
    idx in_rows[MAX_TILES], out_rows[MAX_TILES], *depth = (idx *)(zeros + inputs);
    count_by(in_rows, block, inputs), count_by(out_rows, block, outputs),
        count_by(depth, inputs, 1);
    memset(zeros, 0, sizeof(float) * inputs);
    vec nan_check = splat(0);
    for (idx first = start * block; first < min(stop * block, job->tiles); first += block) {
        const Span tiles = {first, min(first + block, job->tiles)};
        transform_inputs(in, in_pitch, job, tiles, (Span){0, inputs}, zeros);
        Prefetches pixels;
        pixels.count = 0;
        prefetch_pixels(&pixels, job, &job->y, 4, tiles, (Span){0, outputs});
        prefetch_pixels(&pixels, job, &job->x, 6, (Span){tiles.stop, tiles.stop + block},
                        (Span){0, inputs});
        multiply_all((Tile){in, in_rows, depth, job->shared, NULL, sums, out_rows,
                            tiles.stop - first, outputs, inputs},
                     in_pitch, pitch_for(inputs * outputs), out_pitch, &pixels);
        const float *from = sums;
        for (idx tile = first; tile < tiles.stop; tile++) {
            float *y[16];
            find_pixels(y, 4, job, &job->y, tile, 0, unused);
            for (idx at = 0; at < outputs; at += LANES, from += LANES) {
                const vec bias = job->bias ? load(job->bias + at) : splat(0);
                BOTH_WAYS(collect, 6, 4, 4, load(from + (6 * i + j) * out_pitch),
                          (store(y[4 * i + j] + at, result + bias), nan_check += 0 * result));
            }
            for (int i = 0; job->epilogue && i < 4 && y[4 * i] != unused; i++) {
                const idx pixel = (y[4 * i] - job->y.data) / job->y.step;
                const idx count = min(4, job->y.width - tile % job->across * 4);
                finish_part(job->epilogue, (Span){pixel, pixel + count}, job->columns);
            }
        }
    }
    return sum_of_lanes(nan_check) == 0 ? 0 : NOT_FINITE;
}

/* A task sums over one part of the tiles, for a block of inputs and a block of outputs. */
static int sum_gradients(const void *pointer, idx start, idx stop) {
    const Job *job = pointer;
    const idx all_inputs = job->x.channels, all_outputs = job->y.channels;
    const idx block = SUMMED_TILES;
    float zeros[CHANNELS] = {0};
    for (idx task = start; task < stop; task++) {
        const idx columns = ceil_div(all_outputs, CHANNELS), rows = ceil_div(all_inputs, CHANNELS);
        const idx output = task % columns * CHANNELS, input = task / columns % rows * CHANNELS;
        const idx part = task / columns / rows, end = (part + 1) * job->tiles / job->parts;
        const idx inputs = min(CHANNELS, all_inputs - input);
        const idx outputs = min(CHANNELS, all_outputs - output);
        const idx in_pitch = pitch_for(block * inputs), g_pitch = pitch_for(block * outputs);
        const idx pitch = pitch_for(inputs * outputs);
        float *in = scratch(SCORES, sizeof(float) * 36 * (in_pitch + g_pitch + pitch));
        if (!in) return 1;
        float *cotangents = in + 36 * in_pitch, *sums = cotangents + 36 * g_pitch;
        idx in_rows[CHANNELS], out_rows[CHANNELS], depth[SUMMED_TILES];
        count_by(in_rows, inputs, 1), count_by(out_rows, inputs, outputs);
        count_by(depth, block, inputs);
        Tile product = {in, in_rows, depth, cotangents, NULL, sums, out_rows, inputs, outputs};
        for (idx first = part * job->tiles / job->parts; first < end; first += block) {
            product.depth = min(block, end - first);
            transform_inputs(in, in_pitch, job, (Span){first, first + product.depth},
                             (Span){input, input + inputs}, zeros);
            for (idx row = 0; row < product.depth; row++) {
                float *g[16];
                find_pixels(g, 4, job, &job->y, first + row, output, zeros);
                for (idx at = 0; at < outputs; at += LANES) {
                    float *to = cotangents + in_panels(row, at, product.depth, outputs);
                    BOTH_WAYS(evaluate, 4, 6, 4, load(g[4 * i + j] + at),
                              store(to + (6 * i + j) * g_pitch, result));
                }
            }
            const Span next = {first + product.depth, first + product.depth + block};
            Prefetches pixels;
            pixels.count = 0;
            prefetch_pixels(&pixels, job, &job->x, 6, next, (Span){input, input + inputs});
            prefetch_pixels(&pixels, job, &job->y, 4, next, (Span){output, output + outputs});
            multiply_all(product, in_pitch, g_pitch, pitch, &pixels);
            product.accumulate = 1;
        }
        for (idx row = 0; row < inputs; row++)
            for (idx at = 0; at < outputs; at += LANES, sums += LANES) {
                float *to =
                    job->shared + (part * all_inputs + input + row) * 9 * all_outputs + output + at;
                BOTH_WAYS(collect, 6, 3, 3, load(sums + (6 * i + j) * pitch) * lagrange_scale(i, j),
                          store(to + (3 * i + j) * all_outputs, result));
            }
    }
    return 0;
}

static int add_parts(const void *pointer, idx start, idx stop) {
    const Job *job = pointer;
    const idx size = 9 * job->x.channels * job->y.channels;
    vec nan_check = splat(0);
    for (idx at = start * LANES; at < stop * LANES; at += LANES) {
        vec sum = load(job->shared + at);
        for (idx part = 1; part < job->parts; part++) sum += load(job->shared + part * size + at);
        store(job->filters.data + at, sum), nan_check += 0 * sum;
    }
    return sum_of_lanes(nan_check) == 0 ? 0 : NOT_FINITE;
}

/* The fallback for non-finite results: an ordinary convolution, as one matrix product. */
static __attribute__((cold)) int fallback(const Job *job, int is_gradient) {
    const Images x = job->x, y = job->y;
    const idx row = (y.width + 2) * x.channels, image = (y.height + 2) * row;
    const idx first = max(x.left, 0), last = min(x.left + x.width, y.width + 2);
    float *padded = calloc(x.count * image, sizeof(float));
    if (!padded) return 1;
    for (idx n = 0; n < x.count; n++)
        for (idx i = max(x.top, 0); i < min(x.top + x.height, y.height + 2); i++)
            for (idx j = first; j < last; j++)
                memcpy(padded + n * image + i * row + j * x.channels,
                       x.data + ((n * x.height + i - x.top) * x.width + j - x.left) * x.step,
                       sizeof(float) * x.channels);
    const idx positions = y.count * y.height * y.width;
    const Matrix windows = {padded,
                            {3, positions, {y.count, y.height, y.width}, {image, row, x.channels}},
                            {2, 9 * x.channels, {3, 3 * x.channels}, {row, 1}}};
    const Matrix results = {y.data, line(positions, y.step), line(y.channels, 1)};
    const int failed = is_gradient
                           ? multiply_on_pool(job->filters, transposed(windows), results, NULL)
                           : multiply_on_pool(results, windows, job->filters, job->bias);
    free(padded);
    if (!failed) finish_part(job->epilogue, (Span){0, positions}, job->columns);
    return failed;
}

/* `filters` is (groups, 3, 3, inputs, outputs). */
static Job job_for(const Array *x, const Array *y, const Array *filters, idx group, idx top,
                   idx left) {
    const idx inputs = filters->shape[3], outputs = filters->shape[4];
    const intptr_t *in = x->shape, *out = y->shape;
    Job job = {{(float *)x->data + group * inputs, in[0], in[1], in[2], inputs, in[3], top, left},
               {(float *)y->data + group * outputs, out[0], out[1], out[2], outputs, out[3]},
               {(float *)filters->data + group * 9 * inputs * outputs, axis_of(filters, 1, 3),
                line(outputs, 1)}};
    job.down = ceil_div(job.y.height, 4), job.across = ceil_div(job.y.width, 4);
    job.tiles = job.y.count * job.down * job.across;
    return job;
}

/* Tiles per block. Filters too large for the cache are reread per block, so use longer blocks. */
static idx block_for(idx tiles, idx filters) {
    const idx longest = filters > 256 * 128  ? MAX_TILES
                        : filters > 128 * 64 ? 2 * FEW_TILES
                                             : FEW_TILES;
    const idx blocks = ceil_div(tiles, longest * thread_count()) * thread_count();
    return ceil_div(tiles, 6 * blocks) * 6;
}

/* `filters` is dense, or a flipped view of that. `room` is scratch for 36 transformed filters. */
KERNEL winograd(const Array *out, const Array *room, const Array *x, const Array *filters,
                const Array *bias, idx top, idx left) {
    for (idx group = 0; group < filters->shape[0]; group++) {
        Job job = job_for(x, out, filters, group, top, left);
        const idx inputs = job.x.channels, outputs = job.y.channels;
        job.bias = optional(bias) ? optional(bias) + group * outputs : NULL;
        job.shared = room->data, job.epilogue = epilogue();
        job.columns = (Span){group * outputs, (group + 1) * outputs};
        job.block = block_for(job.tiles, inputs * outputs);
        const idx blocks = ceil_div(job.tiles, job.block);
        parallel(transform_filters, &job, inputs, 36 * outputs);
        const int trouble = parallel(convolve_blocks, &job, blocks, job.block * inputs * outputs);
        if (trouble == NOT_FINITE ? fallback(&job, 0) : trouble) return 1;
    }
    return 0;
}

/* In memory, `out` is (groups, inputs, 3, 3, outputs), which is quick to turn into a weight. The
 * parts depend on the shapes alone, so the number of threads never changes a result. */
KERNEL winograd_gradient(const Array *out, const Array *g, const Array *x, idx top, idx left) {
    for (idx group = 0; group < out->shape[0]; group++) {
        Job job = job_for(x, g, out, group, top, left);
        const idx blocks = ceil_div(job.x.channels, CHANNELS) * ceil_div(job.y.channels, CHANNELS);
        const idx size = 9 * job.x.channels * job.y.channels;
        job.parts = 1;
        while (job.parts * blocks < 16 && job.tiles / job.parts >= 4 * FEW_TILES) job.parts *= 2;
        if (!(job.shared = scratch(PARTIAL_RESULTS, sizeof(float) * job.parts * size))) return 1;
        const idx cost = job.tiles / job.parts * size / blocks / 8;
        if (parallel(sum_gradients, &job, job.parts * blocks, cost)) return 1;
        if (parallel(add_parts, &job, size / LANES, job.parts * LANES) && fallback(&job, 1))
            return 1;
    }
    return 0;
}
