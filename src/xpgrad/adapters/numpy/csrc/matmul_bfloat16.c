/* The matrix product of bfloat16 operands, on the CPU's dot-product instruction.
 *
 * That instruction takes two neighbours along the depth, a "pair", in each 32-bit lane. An operand
 * is packed into strips of LANES columns, each with one vector for each pair. Sums are float32,
 * and are rounded once. */
#include "dot_products.h"
#include "matmul.h"

#define PAIR_BLOCK 256
#define TASK_ROWS 48

typedef uint16_t halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

/* An operand as [depth, width], with strides in elements. */
typedef struct {
    const uint16_t *data;
    idx depth, width, down, across;
    int32_t *strips; /* NULL if it is read in place */
    uint16_t *sums;  /* over the depth, or NULL */
} Operand;

typedef struct {
    Operand a, b;
    uint16_t *c;
    const uint16_t *bias;
    const struct Loop *epilogue;
    idx pairs, row_tasks, task_columns;
} Product;

INLINE ivec widened_bits(const uint16_t *from, idx count) {
    halves some = {0};
    if (count >= LANES) some = *(const halves *)from;
    else memcpy(&some, from, 2 * count);
    return __builtin_convertvector(some, ivec);
}

INLINE vec load_bfloat16(const uint16_t *from, idx count) {
    return (vec)((uvec)widened_bits(from, count) << 16);
}

/* Round to the nearest, as bfloat16.c does. */
INLINE void store_bfloat16(uint16_t *to, idx count, vec x) {
    const uvec bits = (uvec)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
    const uvec chosen = (uvec)pick(x != x, (vec)(bits | 0x400000), (vec)nearest);
    const halves rounded = __builtin_convertvector(chosen >> 16, halves);
    if (count >= LANES) *(halves *)to = rounded;
    else memcpy(to, &rounded, 2 * count);
}

/* The vectors of LANES pairs, for LANES columns. Past the operand's ends they hold zeros. */
INLINE void load_square(vec square[LANES], const Operand *m, idx pair, idx column) {
    const idx depth = min(m->depth - 2 * pair, 2 * LANES), width = min(m->width - column, LANES);
    const uint16_t *corner = m->data + 2 * pair * m->down + column * m->across;
    if (m->across == 1 && depth == 2 * LANES) {
        for (int k = 0; k < LANES; k++, corner += 2 * m->down)
            square[k] =
                (vec)(widened_bits(corner, width) | (ivec)load_bfloat16(corner + m->down, width));
    } else if (m->down == 1 && depth == 2 * LANES) {
        vec columns[LANES];
        UNROLL for (int j = 0; j < LANES; j++)
            columns[j] = j < width ? (vec)load_words(corner + j * m->across) : splat(0);
        transpose(columns);
        memcpy(square, columns, sizeof columns);
    } else {
        uint16_t elements[LANES][LANES][2] = {0};
        for (idx k = 0; k < depth; k++)
            for (idx j = 0; j < width; j++)
                elements[k / 2][j][k % 2] = corner[k * m->down + j * m->across];
        memcpy(square, elements, sizeof elements);
    }
}

/* Pack one panel, which is up to WIDEST strips. */
static void pack_panel(const Operand *m, idx pairs, idx first) {
    const idx strips = ceil_div(min(PANEL, m->width - first), LANES);
    vec sums[WIDEST] = {0}, square[LANES];
    for (idx pair = 0; pair < pairs; pair += LANES)
        for (idx strip = 0; strip < strips; strip++) {
            const idx column = first + strip * LANES;
            load_square(square, m, pair, column);
            float *to = (float *)m->strips + column * pairs + pair * LANES;
            for (idx k = 0; k < min(LANES, pairs - pair); k++) store(to + k * LANES, square[k]);
            if (!m->sums) continue;
            vec sum = splat(0);
            UNROLL for (int k = 0; k < LANES; k++)
                sum += (vec)((uvec)square[k] << 16) + (vec)((uvec)square[k] & 0xffff0000);
            sums[strip] += sum;
        }
    if (m->sums)
        EACH_VECTOR(min(PANEL, m->width - first))
            store_bfloat16(m->sums + first + at, left, sums[at / LANES]);
}

static int pack_panels(const void *job, idx start, idx stop) {
    const Product *p = job;
    const idx b_panels = ceil_div(p->b.width, PANEL);
    for (idx panel = start; panel < stop; panel++)
        if (panel < b_panels) pack_panel(&p->b, p->pairs, panel * PANEL);
        else pack_panel(&p->a, p->pairs, (panel - b_panels) * PANEL);
    return 0;
}

/* Multiply some rows by one panel, over a block of the pairs, and add that to `partial`. Summing by
 * blocks keeps long sums accurate. The left operand's pairs lie `step` words apart. */
INLINE void multiply_rows(const Product *p, Span rows, idx column, Span pairs,
                          vec partial[][WIDEST], const int vectors) {
    const int height = TILE_ROWS(vectors);
    const idx step = p->a.strips ? LANES : 1, strip = p->pairs * LANES;
    for (idx row = rows.start; row < rows.stop; row += height, partial += height) {
        const char *left[TALLEST];
        vec sums[TALLEST][WIDEST];
        UNROLL for (int i = 0; i < height; i++) {
            const idx r = min(row + i, rows.stop - 1); /* a short tile repeats its last row */
            left[i] = p->a.strips ? (const char *)(p->a.strips + r / LANES * strip + r % LANES)
                                  : (const char *)(p->a.data + r * p->a.across);
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = splat(0);
        }
        const int32_t *right = p->b.strips + column * p->pairs + pairs.start * LANES;
        for (idx k = 4 * step * pairs.start; k < 4 * step * pairs.stop;
             k += 4 * step, right += LANES) {
            ivec weights[WIDEST];
            UNROLL for (int j = 0; j < vectors; j++) weights[j] = load_words(right + j * strip);
            UNROLL for (int i = 0; i < height; i++) {
                const ivec factors = splat_word(left[i] + k);
                UNROLL for (int j = 0; j < vectors; j++)
                    sums[i][j] = dot_pairs(sums[i][j], weights[j], factors);
            }
        }
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int j = 0; j < vectors; j++)
                partial[i][j] = pairs.start ? partial[i][j] + sums[i][j] : sums[i][j];
    }
}

static void store_panel(const Product *p, Span rows, idx column, vec sums[][WIDEST]) {
    EACH_VECTOR(min(PANEL, p->b.width - column)) {
        const vec bias = p->bias ? load_bfloat16(p->bias + column + at, left) : splat(0);
        for (idx row = rows.start; row < rows.stop; row++)
            store_bfloat16(p->c + row * p->b.width + column + at, left,
                           sums[row - rows.start][at / LANES] + bias);
    }
}

/* Rows change fastest, so that a thread's tasks share their columns of b. */
static int multiply_blocks(const void *job, idx start, idx stop) {
    const Product *p = job;
    vec partial[COLUMN_BLOCK / PANEL][TASK_ROWS][WIDEST];
    for (idx task = start; task < stop; task++) {
        const idx row = task % p->row_tasks * TASK_ROWS,
                  first = task / p->row_tasks * p->task_columns;
        const Span rows = {row, min(row + TASK_ROWS, p->a.width)};
        const Span columns = {first, min(first + p->task_columns, p->b.width)};
        for (idx pair = 0; pair < p->pairs; pair += PAIR_BLOCK)
            for (idx column = first; column < columns.stop; column += PANEL) {
                const Span pairs = {pair, min(pair + PAIR_BLOCK, p->pairs)};
                vec(*sums)[WIDEST] = partial[(column - first) / PANEL];
                switch (ceil_div(min(PANEL, columns.stop - column), LANES)) {
                    case 1: multiply_rows(p, rows, column, pairs, sums, 1); break;
                    case 2: multiply_rows(p, rows, column, pairs, sums, 2); break;
#if WIDEST == 4
                    case 3: multiply_rows(p, rows, column, pairs, sums, 3); break;
                    case 4: multiply_rows(p, rows, column, pairs, sums, 4); break;
#endif
                }
                if (pairs.stop == p->pairs) store_panel(p, rows, column, sums);
            }
        finish_part(p->epilogue, rows, columns);
    }
    return 0;
}

/* Whether the dot products beat float32's multiply-adds. On AMD's CPUs they are twice as fast, and
 * on Intel's slower. SSE4a is the test for AMD. */
KERNEL has_fast_bfloat16(void) {
#if defined(__AVX512BF16__) && defined(__SSE4A__) && LANES == 16
    return 1;
#else
    return 0;
#endif
}

static Operand operand(const Array *x, int depth_axis, const Array *strips) {
    return (Operand){x->data,
                     x->shape[depth_axis],
                     x->shape[1 - depth_axis],
                     x->strides[depth_axis] / 2,
                     x->strides[1 - depth_axis] / 2,
                     (int32_t *)optional(strips)};
}

/* c = a b + bias for matrices, and `row_sums` gets the sum of each row of a. The strips are room
 * for the packed operands. Without `a_strips`, a's rows must be dense and of even length. */
KERNEL multiply_bfloat16(const Array *c, const Array *row_sums, const Array *a, const Array *b,
                         const Array *bias, const Array *a_strips, const Array *b_strips) {
    Product p = {operand(a, 1, a_strips), operand(b, 0, b_strips), c->data,
                 (uint16_t *)optional(bias), epilogue()};
    p.a.sums = (uint16_t *)optional(row_sums);
    p.pairs = ceil_div(p.b.depth, 2), p.row_tasks = ceil_div(p.a.width, TASK_ROWS);
    const idx panels = ceil_div(p.b.width, PANEL);
    if (parallel(pack_panels, &p, panels + (p.a.strips ? ceil_div(p.a.width, PANEL) : 0),
                 PANEL * p.pairs))
        return 1;
    const idx wide_tasks = p.row_tasks * ceil_div(p.b.width, COLUMN_BLOCK);
    p.task_columns = wide_tasks < 8 * thread_count() ? PANEL : COLUMN_BLOCK;
    const idx work = min(TASK_ROWS, p.a.width) * min(p.task_columns, p.b.width) * p.pairs / 32;
    return parallel(multiply_blocks, &p, p.row_tasks * ceil_div(p.b.width, p.task_columns), work);
}
