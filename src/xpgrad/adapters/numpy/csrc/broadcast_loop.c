/* The loop behind the elementwise kernels: it feeds strided, broadcast operands in dense blocks. */
#include "broadcast_loop.h"

#include <stdlib.h>

#include "simd.h"

#define ARRAYS (1 + OPERANDS) /* the result comes first */
#define BLOCK 1024
#define BAND_COLUMNS (BLOCK / LANES)

#define EACH_ARRAY(i, first) for (int i = first; i < ARRAYS; i++)

/* The operands and the result, with their axes split into the outer ones and the innermost. */
typedef struct {
    Function function;
    float *data[ARRAYS];
    Axis outer[ARRAYS];
    idx inner, step[ARRAYS], blocks_per_row;
    int is_repeat[ARRAYS]; /* whether this operand is the first one again */
} Map;

static const float *as_block(float *buffer, const float *from, idx step, idx length) {
    if (step == 1) return from;
    if (step == 0) {
        EACH_VECTOR(length) store(buffer + at, splat(*from));
    } else {
        for (idx i = 0; i < length; i++) buffer[i] = from[i * step];
    }
    return buffer;
}

/* Run the function on `length` elements, copying strided operands through dense buffers. */
INLINE void map_block(const Map *m, float *const places[ARRAYS], const idx steps[ARRAYS],
                      idx length) {
    _Alignas(64) float buffers[ARRAYS][BLOCK];
    const float *operands[OPERANDS];
    EACH_ARRAY(i, 1)
        operands[i - 1] =
            m->is_repeat[i] ? operands[0] : as_block(buffers[i], places[i], steps[i], length);
    m->function(steps[0] == 1 ? places[0] : buffers[0], operands, length);
    if (steps[0] != 1)
        for (idx i = 0; i < length; i++) places[0][i * steps[0]] = buffers[0][i];
}

static int map_rows(const void *job, idx start, idx stop) {
    const Map *m = job;
    const int last = m->outer[0].ndim - 1;
    idx row = start / m->blocks_per_row, first = start % m->blocks_per_row * BLOCK;
    idx offsets[ARRAYS] = {0};
    for (idx block = start, run = 0; block < stop; row++, first = 0, run--) {
        EACH_ARRAY(i, 0) /* division is needed only where an outer axis wraps */
            offsets[i] = run ? offsets[i] + m->outer[i].step[last] : offset_at(&m->outer[i], row);
        if (!run) run = m->outer[0].size[last] - row % m->outer[0].size[last];
        for (; first < m->inner && block < stop; first += BLOCK, block++) {
            float *places[ARRAYS];
            EACH_ARRAY(i, 0) places[i] = m->data[i] + offsets[i] + first * m->step[i];
            map_block(m, places, m->step, min(BLOCK, m->inner - first));
        }
    }
    return 0;
}

/* A low-overhead path for dense rows, which may be as short as one pixel's channels. */
static int map_dense_rows(const void *job, idx start, idx stop) {
    const Map *m = job;
    const int last = m->outer[0].ndim - 1;
    const idx height = m->outer[0].size[last], length = m->inner;
    for (idx row = start; row < stop;) {
        float *places[ARRAYS];
        EACH_ARRAY(i, 0) places[i] = m->data[i] + offset_at(&m->outer[i], row);
        for (const idx end = min(row - row % height + height, stop); row < end; row++) {
            m->function(places[0], (const float **)places + 1, length);
            EACH_ARRAY(i, 0) places[i] += m->outer[i].step[last];
        }
    }
    return 0;
}

/* Whether operand i is contiguous across rows rather than along them, like a transposed matrix. */
INLINE int is_transposed(const Map *m, int i) {
    return !m->is_repeat[i] && m->step[i] != 0 && m->step[i] != 1 &&
           m->outer[i].step[m->outer[i].ndim - 1] == 1;
}

/* to[row, column] = from[column, row] for at most LANES rows, by squares in registers. */
static void transpose_band(float *to, idx pitch, const float *from, idx step, idx rows,
                           idx length) {
    EACH_VECTOR(length) {
        vec square[LANES];
        const float *column = from + at * step;
        if (rows == LANES && left >= LANES) { /* a whole square needs no test for each vector */
            UNROLL for (int j = 0; j < LANES; j++, column += step) {
                square[j] = load(column);
                __builtin_prefetch(column + 2 * LANES, 0, 2); /* for a later band */
            }
            transpose(square);
            UNROLL for (int j = 0; j < LANES; j++) store(to + j * pitch + at, square[j]);
            continue;
        }
        UNROLL for (int j = 0; j < LANES; j++)
            square[j] = load_some(column + min(j, left - 1) * step, rows, 0);
        transpose(square);
        UNROLL for (int j = 0; j < LANES; j++)
            if (j < rows) store_some(to + j * pitch + at, left, square[j]);
    }
}

/* Row by row, a transposed operand would use only one number of each cache line. So process a band
 * of LANES rows together, and transpose square tiles in registers. */
static int map_bands(const void *job, idx start, idx stop) {
    const Map *m = job;
    const int last = m->outer[0].ndim - 1;
    const idx height = m->outer[0].size[last], bands = ceil_div(height, LANES);
    _Alignas(64) float tiles[ARRAYS][LANES][BAND_COLUMNS];
    for (idx task = start; task < stop; task++) {
        const idx band = task / m->blocks_per_row, first = task % m->blocks_per_row * BAND_COLUMNS;
        const idx top = band % bands * LANES, rows = min(LANES, height - top);
        const idx length = min(BAND_COLUMNS, m->inner - first);
        float *places[ARRAYS];
        idx steps[ARRAYS], pitches[ARRAYS];
        EACH_ARRAY(i, 0) {
            places[i] = m->data[i] + offset_at(&m->outer[i], band / bands * height + top) +
                        first * m->step[i];
            steps[i] = m->step[i], pitches[i] = m->outer[i].step[last];
        }
        if (m->function == block_copy && steps[0] == 1 && is_transposed(m, 1)) {
            transpose_band(places[0], pitches[0], places[1], steps[1], rows, length);
            continue;
        }
        EACH_ARRAY(i, 1) {
            if (!is_transposed(m, i)) continue;
            transpose_band(tiles[i][0], BAND_COLUMNS, places[i], steps[i], rows, length);
            places[i] = tiles[i][0], steps[i] = 1, pitches[i] = BAND_COLUMNS;
        }
        for (idx row = 0; row < rows; row++) {
            float *in_row[ARRAYS];
            EACH_ARRAY(i, 0) in_row[i] = places[i] + row * pitches[i];
            map_block(m, in_row, steps, length);
        }
    }
    return 0;
}

INLINE void swap(idx *a, idx *b) {
    const idx old = *a;
    *a = *b, *b = old;
}

/* If an operand is contiguous along an outer axis, make that the last outer axis and return 1. */
static int arrange_transposed(Map *m) {
    const int last = m->outer[0].ndim - 1;
    EACH_ARRAY(i, 1) {
        for (int d = 0; d <= last && m->step[i] != 0 && m->step[i] != 1; d++) {
            if (m->outer[i].step[d] != 1 || m->outer[i].size[d] < 4) continue;
            for (Axis *axis = m->outer; axis < m->outer + ARRAYS; axis++)
                swap(axis->size + d, axis->size + last), swap(axis->step + d, axis->step + last);
            return 1;
        }
    }
    return 0;
}

/* The step of an operand along an axis of the result. Broadcasting makes it 0. */
INLINE idx step_along(const Array *array, const Array *out, int axis) {
    axis -= out->ndim - array->ndim;
    return axis < 0 || array->shape[axis] == 1 ? 0 : array->strides[axis] / (idx)sizeof(float);
}

/* List the axes that are longer than 1, by falling stride, and return their number. */
static int memory_order(const Array *array, int order[MAX_DIMS]) {
    int count = 0;
    for (int axis = 0; axis < array->ndim; axis++) {
        if (array->shape[axis] == 1) continue;
        int place = count++;
        for (; place && labs(array->strides[order[place - 1]]) < labs(array->strides[axis]);
             place--)
            order[place] = order[place - 1];
        order[place] = axis;
    }
    return count;
}

int map(Function function, int cost, const Array *out, const Array *a, const Array *b,
        const Array *c) {
    if (!size_of(out)) return 0;
    const Array *arrays[ARRAYS] = {out, a, b, c};
    Map m = {function,
             {out->data, a->data, b->data, c->data},
             .inner = 1,
             .step = {1, 1, 1, 1},
             .is_repeat = {0, 0, b == a, c == a}};
    int order[MAX_DIMS], count = memory_order(out, order);
    for (int d = 0; d < count; d++) { /* merge the neighbouring axes that all arrays allow */
        const idx size = out->shape[order[d]];
        int merges = 1;
        EACH_ARRAY(i, 0) merges &= m.step[i] == size * step_along(arrays[i], out, order[d]);
        EACH_ARRAY(i, 0) {
            Axis *outer = &m.outer[i];
            if (d && !merges)
                outer->size[outer->ndim] = m.inner, outer->step[outer->ndim++] = m.step[i];
            m.step[i] = step_along(arrays[i], out, order[d]);
        }
        m.inner = merges ? m.inner * size : size;
    }
    EACH_ARRAY(i, 0)
        if (!m.outer[i].ndim) m.outer[i] = line(1, 0);
    const int last = m.outer[0].ndim - 1, is_narrow = m.inner < 8 && m.outer[0].size[last] >= 32;
    if (is_narrow) { /* as for RGB pixels: swap axes, since very short rows are slow */
        const idx length = m.outer[0].size[last];
        EACH_ARRAY(i, 0) m.outer[i].size[last] = m.inner, swap(&m.outer[i].step[last], &m.step[i]);
        m.inner = length;
    }
    const idx rows = size_of(out) / m.inner;
    if (!is_narrow && arrange_transposed(&m)) {
        const idx height = m.outer[0].size[last];
        m.blocks_per_row = ceil_div(m.inner, BAND_COLUMNS);
        return parallel(map_bands, &m, rows / height * ceil_div(height, LANES) * m.blocks_per_row,
                        cost * BLOCK);
    }
    m.blocks_per_row = ceil_div(m.inner, BLOCK);
    int are_dense = m.blocks_per_row == 1;
    EACH_ARRAY(i, 0) are_dense &= m.step[i] == 1;
    return parallel(are_dense ? map_dense_rows : map_rows, &m, rows * m.blocks_per_row,
                    cost * min(m.inner, BLOCK));
}
