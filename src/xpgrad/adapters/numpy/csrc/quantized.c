/* Linear layers and convolutions with quantized weights. `ops/quantized.py` describes the format.
 *
 * A product has two phases. First each row of the input is converted to what the dot-product
 * instructions take. Then tiles of the result are summed in registers, straight from the stored
 * weights. Each row has scales of its own, so no row's result depends on another row. */
#include "dot_products.h"
#include "matmul.h"

#define STRIP 16 /* the outputs whose weights are interleaved */
#define STEP_BYTES (4 * STRIP)
#define BYTE_GROUP 128 /* with 8-bit weights, the activations that share a scale */
#define SLAB_BYTES (1 << 19) /* converted rows per thread, which should stay in the L2 cache */
#define PREFETCH_BYTES (PANEL > STRIP ? 1024 : 4096) /* 4 KB over all strips of a tile */
#define ROUNDER 12582912.0f /* adding 1.5 * 2^23 leaves the nearest integer in the low bits */

typedef struct {
    const uint8_t *codes;
    const uint16_t *scales;
    idx steps, groups; /* per strip */
    int bits;
} Weight;

/* A converted row is its values, and then one of these for each group of them. */
typedef struct {
    float scale;
    int32_t offset; /* cancels the number that was added to the weights to make them unsigned */
} Group;

typedef struct {
    Weight w;
    float *out;
    const float *bias;
    idx rows, columns;
    Matrix x; /* for a convolution, the windows over `pixels`, with offsets in bytes */
    const int8_t *pixels;
    const float *image_scales;
    idx images;
    const int32_t *sums; /* of each output's weights, which `zero` (the code of 0.0) multiplies */
    int zero;
    idx group, groups, value_bytes, pitch; /* the layout of a converted row */
    int8_t *slab; /* the converted rows from `first` up to `last` */
    idx first, last;
    const struct Loop *epilogue;
} Job;

static Weight weight_of(const Array *codes, const Array *scales, int bits) {
    return (Weight){codes->data, scales->data, codes->shape[1], bits == 4 ? scales->shape[1] : 1,
                    bits};
}

INLINE float from_bfloat16(uint32_t bits) {
    union { uint32_t bits; float number; } both = {bits << 16};
    return both.number;
}

INLINE vec weight_scales(const Weight *w, idx column, idx group) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
    const uint16_t *at = w->scales + (column / STRIP * w->groups + group) * STRIP + column % STRIP;
    return (vec)(__builtin_convertvector(*(const halves *)at, uvec) << 16);
}

/* Add the products of `count` steps, from step number `at` on, to the integer sums. */
INLINE void sum_steps(ivec sums[][WIDEST], const uint8_t *const *w, const int8_t *const *x, idx at,
                      idx count, const int bits, const int height, const int vectors) {
    for (const idx end = at + count; at < end; at++) {
        UNROLL for (int half = 0; half < 8 / bits; half++) {
            ivec codes[WIDEST];
            UNROLL for (int j = 0; j < vectors; j++) {
                if (!half) __builtin_prefetch(w[j] + at * STEP_BYTES + PREFETCH_BYTES);
                codes[j] = load_words(w[j] + at * STEP_BYTES);
                if (bits == 4) codes[j] = codes[j] >> 4 * half & 0x0f0f0f0f;
            }
            UNROLL for (int i = 0; i < height; i++) {
                const ivec four = splat_word(x[i] + at * (32 / bits) + 4 * half);
                UNROLL for (int j = 0; j < vectors; j++)
                    sums[i][j] = bits == 4 ? dot_nibbles(sums[i][j], codes[j], four)
                                           : dot_bytes(sums[i][j], codes[j], four);
            }
        }
    }
}

INLINE void integer_tile(vec totals[][WIDEST], const Job *p, const uint8_t *const *w,
                         const int8_t *const *x, const idx *columns, const int bits,
                         const int height, const int vectors) {
    const idx steps = p->group * bits / 32;
    __asm__("" : "+r"(totals)); /* hide the array, so that the sums get the registers */
    for (idx g = 0; g < p->groups; g++) {
        ivec sums[TALLEST][WIDEST];
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int j = 0; j < vectors; j++)
                sums[i][j] = splat_word(&((const Group *)(x[i] + p->value_bytes))[g].offset);
        sum_steps(sums, w, x, g * steps, min(steps, p->w.steps - g * steps), bits, height, vectors);
        UNROLL for (int j = 0; j < vectors; j++) {
            if (bits == 8 && p->zero) {
                const uvec excess = (uvec)load_words(p->sums + columns[j]) * (uint32_t)p->zero;
                UNROLL for (int i = 0; i < height; i++)
                    sums[i][j] = (ivec)((uvec)sums[i][j] - excess);
            }
            const vec scales = bits == 4 ? weight_scales(&p->w, columns[j], g) : splat(1);
            UNROLL for (int i = 0; i < height; i++)
                totals[i][j] += to_floats(sums[i][j]) * scales *
                                ((const Group *)(x[i] + p->value_bytes))[g].scale;
        }
    }
}

INLINE void bfloat16_tile(vec totals[][WIDEST], idx steps, const uint8_t *const *w,
                          const int8_t *const *x, const int height, const int vectors) {
    for (idx at = 0; at < steps; at++) {
        ivec pairs[WIDEST];
        UNROLL for (int j = 0; j < vectors; j++) {
            __builtin_prefetch(w[j] + at * STEP_BYTES + PREFETCH_BYTES);
            pairs[j] = load_words(w[j] + at * STEP_BYTES);
        }
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int j = 0; j < vectors; j++)
                totals[i][j] = dot_halves(totals[i][j], pairs[j], (const Half *)x[i] + 2 * at);
    }
}

/* A tile that reaches past the last row or column repeats that row or column, and stores less. */
INLINE void tile(const Job *p, idx row, idx rows, idx column, const int bits, const int height,
                 const int vectors) {
    const int8_t *x[12];
    const uint8_t *w[WIDEST];
    idx columns[WIDEST];
    vec totals[12][WIDEST];
    UNROLL for (int j = 0; j < vectors; j++) {
        columns[j] = min(column + j * LANES, (p->columns - 1) / LANES * LANES);
        w[j] = p->w.codes + columns[j] / STRIP * p->w.steps * STEP_BYTES + columns[j] % STRIP * 4;
    }
    UNROLL for (int i = 0; i < height; i++) {
        x[i] = p->slab + (row - p->first + min(i, rows - 1)) * p->pitch;
        UNROLL for (int j = 0; j < vectors; j++) totals[i][j] = splat(0);
    }
    if (bits < 16) integer_tile(totals, p, w, x, columns, bits, height, vectors);
    else bfloat16_tile(totals, p->w.steps, w, x, height, vectors);
    UNROLL for (int j = 0; j < vectors; j++) {
        const idx count = p->columns - column - j * LANES;
        if (count <= 0) break;
        const vec scales = bits == 8 ? weight_scales(&p->w, columns[j], 0) : splat(1);
        const vec bias = p->bias ? load_some(p->bias + columns[j], count, 0) : splat(0);
        float *out = p->out + row * p->columns + columns[j];
        UNROLL for (int i = 0; i < height; i++)
            if (i < rows) store_some(out + i * p->columns, count, totals[i][j] * scales + bias);
    }
}

/* A tall tile shares the work of unpacking bfloat16 among more rows. */
INLINE void tiles(const Job *p, idx row, idx stop, idx column, const int bits) {
    const int tall = WIDEST < 4 ? 4 : bits == 16 ? 12 : 6, wide = tall == 12 ? 2 : WIDEST;
    const idx whole = WIDEST < 4 ? row : stop - (stop - row) % tall;
    for (idx j = column; j < min(column + PANEL, p->columns); j += wide * LANES)
        for (idx i = row; i < whole; i += tall) tile(p, i, tall, j, bits, tall, wide);
    for (row = whole; stop - row > 1; row += 4) tile(p, row, stop - row, column, bits, 4, WIDEST);
    if (stop - row == 1) tile(p, row, 1, column, bits, 1, WIDEST);
}

static int multiply_blocks(const void *job, idx start, idx stop) {
    const Job copy = *(const Job *)job, *p = &copy; /* no store can change a local copy */
    const idx blocks = ceil_div(p->last - p->first, ROW_BLOCK);
    const idx panels = ceil_div(p->columns, PANEL);
    const int by_panel = p->columns > p->last - p->first; /* read the larger operand only once */
    for (idx task = start; task < stop; task++) {
        const idx row = p->first + ROW_BLOCK * (by_panel ? task % blocks : task / panels);
        const idx column = PANEL * (by_panel ? task / blocks : task % panels);
        const idx end = min(row + ROW_BLOCK, p->last);
        if (p->w.bits == 4) tiles(p, row, end, column, 4);
        else if (p->w.bits == 8) tiles(p, row, end, column, 8);
        else tiles(p, row, end, column, 16);
        finish_part(p->epilogue, (Span){row, end}, (Span){column, min(column + PANEL, p->columns)});
    }
    return 0;
}

static int multiply_rows(Job p, Task convert) {
    const idx values = p.w.steps * 32 / p.w.bits;
    p.groups = ceil_div(values, p.group);
    p.value_bytes = ceil_div(values * (p.w.bits == 16 ? sizeof(Half) : 1), 64) * 64;
    /* An odd number of cache lines keeps a tile's rows in different cache sets. There is at least
     * one line after the values, so a vector may be stored past their end. */
    p.pitch = (ceil_div(p.value_bytes + p.groups * sizeof(Group), 64) | 1) * 64;
    p.epilogue = epilogue();
    const idx most = max(thread_count() * SLAB_BYTES / p.pitch / ROW_BLOCK, 3) * ROW_BLOCK;
    if (!(p.slab = scratch(PARTIAL_RESULTS, min(most, p.rows) * p.pitch))) return 1;
    for (; p.first < p.rows; p.first = p.last) {
        p.last = min(p.first + most, p.rows);
        const idx rows = p.last - p.first;
        const idx tasks = ceil_div(rows, ROW_BLOCK) * ceil_div(p.columns, PANEL);
        if (parallel(convert, &p, rows, 4 * values)) return 1;
        /* Weights come from main memory, so even a single row is worth sharing among threads. */
        parallel(multiply_blocks, &p, tasks, PANEL * values * (2 + min(rows, ROW_BLOCK) / 16));
    }
    return 0;
}

/* Linear layers */

INLINE ivec larger(ivec a, ivec b) { return (ivec)pick(a > b, (vec)a, (vec)b); }

/* Round `count` activations to bytes from -127 to 127. NaN and infinity spread to the scale.
 * `added` is the number that the dot product will find added to each weight. */
INLINE Group round_group(int8_t *out, const float *x, idx count, int added) {
    ivec peak = {0}; /* as integers, magnitudes keep their order, and NaN is the largest */
    EACH_VECTOR(count) peak = larger(peak, (ivec)magnitude(AT(x)));
    UNROLL for (int round = 0; round < __builtin_ctz(LANES); round++)
        peak = larger(SHUFFLE(peak, peak, FIRST_HALVES), SHUFFLE(peak, peak, SECOND_HALVES));
    const float largest = ((vec)peak)[0], inverse = largest > 1e-36f ? 127 / largest : 0;
    vec sum = splat(0);
    EACH_VECTOR(count) {
        const vec shifted = AT(x) * inverse + ROUNDER;
        const lane_bytes codes = __builtin_convertvector((ivec)shifted, lane_bytes);
        memcpy(out + at, &codes, LANES);
        sum += shifted - ROUNDER;
    }
    const int32_t total = largest < INF ? (int32_t)sum_of_lanes(sum) : 0;
    return (Group){largest * (1.f / 127), -added * total};
}

static int convert_rows(const void *job, idx start, idx stop) {
    const Job *p = job;
    const idx depth = p->x.columns.length, added = p->w.bits == 4 ? 8 : 128 - BYTE_SHIFT;
    for (idx i = start; i < stop; i++) {
        const float *x = p->x.data + offset_at(&p->x.rows, p->first + i);
        int8_t *out = p->slab + i * p->pitch;
        if (p->w.bits == 16) {
            for (idx k = 0; k < depth; k++) ((Half *)out)[k] = to_half(x[k]);
            if (depth % 2) ((Half *)out)[depth] = 0;
            continue;
        }
        memset(out + depth, 0, p->value_bytes - depth);
        Group *groups = (Group *)(out + p->value_bytes);
        for (idx g = 0, k = 0; g < p->groups; g++, k += p->group)
            groups[g] = round_group(out + k, x + k, min(p->group, depth - k), added);
    }
    return 0;
}

/* out[..., :] = x[..., :] W^T + bias. The last axis of x is dense, and so are the other arrays. */
KERNEL quantized_linear(const Array *out, const Array *x, const Array *codes, const Array *scales,
                        const Array *bias, int bits) {
    const int last = x->ndim - 1;
    Job p = {weight_of(codes, scales, bits), out->data, optional(bias)};
    p.x = (Matrix){x->data, axis_of(x, 0, last), axis_of(x, last, 1)};
    p.rows = p.x.rows.length, p.columns = out->shape[last];
    p.group = bits == 4 ? 8 * p.w.steps / p.w.groups : BYTE_GROUP;
    return multiply_rows(p, convert_rows);
}

/* Embeddings, and the weight for a backward pass */

typedef struct {
    Weight w;
    float *out;
    const idx *rows; /* NULL for all of them */
    idx width;
} Lookup;

static int expand_rows(const void *job, idx start, idx stop) {
    const Lookup *p = job;
    const Weight w = p->w;
    const int per_step = 32 / w.bits;
    for (idx i = start; i < stop; i++) {
        const idx row = p->rows ? p->rows[i] : i, strip = row / STRIP, lane = row % STRIP;
        const uint8_t *word = w.codes + strip * w.steps * STEP_BYTES + 4 * lane;
        for (idx g = 0, k = 0; g < w.groups; g++) {
            const float scale =
                w.bits == 16 ? 1 : from_bfloat16(w.scales[(strip * w.groups + g) * STRIP + lane]);
            for (idx step = w.steps / w.groups; step--; word += STEP_BYTES, k += per_step) {
                float values[8], *out = p->out + i * p->width + k;
                if (w.bits == 16)
                    for (int j = 0; j < 2; j++) values[j] = from_bfloat16(((uint16_t *)word)[j]);
                else if (w.bits == 8)
                    for (int j = 0; j < 4; j++) values[j] = (word[j] - 128) * scale;
                else
                    for (int j = 0; j < 8; j++)
                        values[j] = ((word[j % 4] >> j / 4 * 4 & 15) - 8) * scale;
                for (idx j = 0; j < min(per_step, p->width - k); j++) out[j] = values[j];
            }
        }
    }
    return 0;
}

/* The rows of W that `rows` lists, which are in range, or all rows if that array is empty. */
KERNEL dequantize(const Array *out, const Array *codes, const Array *scales, const Array *rows,
                  int bits) {
    const idx width = out->shape[out->ndim - 1];
    Lookup p = {weight_of(codes, scales, bits), out->data, (const idx *)optional(rows), width};
    return parallel(expand_rows, &p, size_of(out) / width, 4 * width);
}

/* Convolution */

typedef struct {
    const float *images;
    int8_t *out;
    Axis lines; /* the offsets in `out` of the images' rows */
    idx length, per_image;
    float *image_scales, scale, zero;
} Rounding;

static int round_lines(const void *job, idx start, idx stop) {
    const Rounding p = *(const Rounding *)job;
    const vec low = splat(-128 - p.zero), high = splat(127 - p.zero);
    const float inverse = 1 / p.scale;
    for (idx i = start; i < stop; i++) {
        int8_t *out = p.out + offset_at(&p.lines, i);
        vec nans = splat(0);
        EACH_VECTOR(p.length) {
            vec x = AT(p.images + i * p.length) * inverse;
            x = pick(x < low, low, pick(x > high, high, x)), nans += x;
            const lane_bytes codes =
                __builtin_convertvector((uvec)(x + ROUNDER) + (int32_t)p.zero, lane_bytes);
            if (left >= LANES) memcpy(out + at, &codes, LANES);
            else memcpy(out + at, &codes, left);
        }
        const float sum = sum_of_lanes(nans);
        if (sum != sum) p.image_scales[i / p.per_image] = sum;
    }
    return 0;
}

/* As `axis_of`, for an array of bytes, which `axis_of` would take for floats. */
static Axis byte_axis(const Array *array, int first, int count) {
    intptr_t strides[MAX_DIMS];
    for (int d = 0; d < array->ndim; d++) strides[d] = array->strides[d] * (idx)sizeof(float);
    return axis_of(&(Array){.shape = array->shape, .strides = strides}, first, count);
}

/* Round dense channels-last images into `inside`, a view of `padded`, whose borders get the code
 * of 0.0. `grid` holds the scale and that code. A byte cannot be NaN, so a NaN pixel makes the
 * scale of its image NaN. */
KERNEL round_images(const Array *padded, const Array *inside, const Array *image_scales,
                    const Array *images, const Array *grid) {
    const float scale = ((float *)grid->data)[0], zero = ((float *)grid->data)[1];
    const Axis lines = byte_axis(inside, 0, inside->ndim - 2);
    Rounding p = {images->data, inside->data, lines, size_of(images) / lines.length,
                  lines.length / images->shape[0], image_scales->data, scale, zero};
    if (size_of(padded) > size_of(inside)) memset(padded->data, (int)zero, size_of(padded));
    for (idx i = 0; i < images->shape[0]; i++) p.image_scales[i] = scale;
    return parallel(round_lines, &p, lines.length, 2 * p.length);
}

/* im2col. A run of neighbouring bytes is copied in whole vectors, and the next run overwrites the
 * excess. */
static int gather_windows(const void *job, idx start, idx stop) {
    const Job copy = *(const Job *)job, *p = &copy;
    const Axis *taps = &p->x.columns;
    const idx depth = taps->length, inner = taps->ndim - 1;
    const idx run = taps->step[inner] == 1 ? taps->size[inner] : 1;
    idx *sources = scratch(SCORES, sizeof(idx) * (depth / run + stop - start));
    if (!sources) return 1;
    idx *corners = sources + depth / run;
    for (idx k = 0; k < depth / run; k++) sources[k] = offset_at(taps, k * run);
    list_offsets(corners, &p->x.rows, p->first + start, stop - start);
    for (idx i = start, per_image = p->rows / p->images; i < stop; i++) {
        const int8_t *window = p->pixels + corners[i - start];
        int8_t *out = p->slab + i * p->pitch, *to = out;
        for (const idx *source = sources; source < corners; source++, to += run)
            for (idx at = 0; at < run; at += sizeof(ivec))
                *(unaligned_ivec *)(to + at) = load_words(window + *source + at);
        for (idx at = depth; at < p->value_bytes; at += sizeof(ivec))
            *(unaligned_ivec *)(out + at) = (ivec){0};
        ivec sum = {0};
        if (!BYTE_SHIFT)
            for (idx at = 0; at < p->value_bytes; at += sizeof(ivec))
                sum = dot_nibbles(sum, (ivec){0} + 0x01010101, load_words(out + at));
        *(Group *)(out + p->value_bytes) = (Group){p->image_scales[(p->first + i) / per_image],
                                                   -128 * (int32_t)sum_of_lanes(to_floats(sum))};
    }
    return 0;
}

/* `windows` is a view of the rounded images, (batch, *positions, *taps, channels), which are
 * followed by 64 spare bytes. `out` is dense: (batch, *positions, outputs). */
KERNEL quantized_convolution(const Array *out, const Array *windows, const Array *image_scales,
                             const Array *grid, const Array *codes, const Array *scales,
                             const Array *sums, const Array *bias) {
    const int last = out->ndim - 1;
    Job p = {weight_of(codes, scales, 8), out->data, optional(bias)};
    p.x = (Matrix){NULL, byte_axis(windows, 0, last), byte_axis(windows, last, last)};
    p.rows = p.x.rows.length, p.columns = out->shape[last], p.group = 4 * p.w.steps;
    p.pixels = windows->data, p.image_scales = image_scales->data, p.images = out->shape[0];
    p.sums = sums->data, p.zero = ((float *)grid->data)[1];
    return multiply_rows(p, gather_windows);
}
