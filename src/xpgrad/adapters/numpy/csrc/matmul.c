/* The one matrix product behind linear layers, convolution and attention.
 *
 * Element (i, k) of the left operand lies at row_offset[i] + depth_offset[k]. That describes any
 * strided view, and so also the sliding windows of a convolution, which are never copied out.
 * The right operand is packed into panels. A tile of the result stays in registers meanwhile. */
#include "matmul.h"

#define STEPS (64 / LANES) /* along the depth, from one prefetch to the next */
#define LAST_ROWS 192      /* the next block of b is prefetched during this many rows */

/* Add the outer product of the left operand's column at `offset` and a row of the panel. */
INLINE void add_outer_product(vec sums[][WIDEST], const float *const *left, idx offset,
                              const float *panel, const int height, const int vectors) {
    vec right[WIDEST];
    UNROLL for (int j = 0; j < vectors; j++) right[j] = load(panel + j * LANES);
    UNROLL for (int i = 0; i < height; i++) {
        vec factor = splat(left[i][offset]);
        UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += factor * right[j];
    }
}

INLINE void multiply_tile(const Tile *tile, const int height, const int vectors) {
    const float *left[TALLEST], *panel = tile->panel;
    Prefetches *list = tile->prefetches;
    vec sums[TALLEST][WIDEST];
    UNROLL for (int i = 0; i < height; i++) {
        idx row = min(i, tile->rows - 1); /* a short tile repeats its last row */
        left[i] = tile->left + tile->left_rows[row];
        UNROLL for (int j = 0; j < vectors; j++) {
            sums[i][j] = splat(0);
            if (!list) __builtin_prefetch(tile->out + tile->out_rows[row] + j * LANES, 1);
        }
    }
    const idx *k = tile->left_depth, *end = k + tile->depth;
    /* With nothing left to prefetch, the loop asks again and again for an address in the cache. */
    const uintptr_t cached = (uintptr_t)k, *addresses = &cached;
    idx position = 0, pace = 0;
    if (list && list->position >> 16 < list->count) {
        const idx chances = tile->depth / STEPS, rest = (list->count << 16) - list->position;
        addresses = list->addresses, position = list->position;
        pace = list->pace * chances > rest ? rest / chances : list->pace;
        list->position += list->pace * chances;
    }
    for (const idx *stop = end - tile->depth % STEPS; k < stop; k += STEPS, position += pace) {
        fetch((const float *)addresses[position >> 16], 32);
        UNROLL for (int step = 0; step < STEPS; step++, panel += vectors * LANES)
            add_outer_product(sums, left, k[step], panel, height, vectors);
    }
#pragma GCC unroll 1
    for (; k < end; k++, panel += vectors * LANES)
        add_outer_product(sums, left, *k, panel, height, vectors);
    const idx rows = tile->rows, last = tile->columns - (vectors - 1) * LANES;
    const float *bias = tile->bias;
    const int accumulate = tile->accumulate;
    if (rows >= height && last == LANES) { /* a whole tile needs no test for each vector */
        float *outs[TALLEST];
        UNROLL for (int i = 0; i < height; i++) outs[i] = tile->out + tile->out_rows[i];
        if (accumulate || bias)
            UNROLL for (int i = 0; i < height; i++)
                UNROLL for (int j = 0; j < vectors; j++)
                    sums[i][j] += load((accumulate ? outs[i] : bias) + j * LANES);
        UNROLL for (int i = 0; i < height; i++)
            UNROLL for (int j = 0; j < vectors; j++) store(outs[i] + j * LANES, sums[i][j]);
        return;
    }
    UNROLL for (int i = 0; i < height; i++) {
        if (i >= rows) break;
        float *out = tile->out + tile->out_rows[i];
        const float *base = accumulate ? out : bias;
        UNROLL for (int j = 0; j < vectors; j++) {
            idx count = j < vectors - 1 ? LANES : last;
            vec sum = base ? sums[i][j] + load_some(base + j * LANES, count, 0) : sums[i][j];
            store_some(out + j * LANES, count, sum);
        }
    }
}

/* Multiply a block of rows by one panel (PANEL packed columns of the right operand). */
INLINE void multiply_tiles(Tile tile, const int vectors) {
    for (const int height = TILE_ROWS(vectors); tile.rows > 0; tile.rows -= height) {
        if (vectors == WIDEST && tile.rows <= 2) return multiply_tile(&tile, 2, vectors);
        multiply_tile(&tile, height, vectors);
        tile.left_rows += height, tile.out_rows += height;
    }
}

__attribute__((noinline)) void multiply_panel(const Tile *tile) {
    switch (ceil_div(tile->columns, LANES)) {
        case 1: return multiply_tiles(*tile, 1);
        case 2: return multiply_tiles(*tile, 2);
#if WIDEST == 4
        case 3: return multiply_tiles(*tile, 3);
        case 4: return multiply_tiles(*tile, 4);
#endif
    }
}

vec dot_rows(const float *x, const float *matrix, idx step, idx count, idx length) {
    vec sums[LANES];
    UNROLL for (int first = 0; first < LANES; first += 4) {
        const float *rows[4];
        UNROLL for (int i = 0; i < 4; i++)
            rows[i] = matrix + min(first + i, count - 1) * step, sums[first + i] = splat(0);
        EACH_VECTOR(length) {
            const vec factors = AT(x);
            UNROLL for (int i = 0; i < 4; i++) {
                __builtin_prefetch(rows[i] + at + 4 * step); /* for the next four rows */
                sums[first + i] += factors * AT(rows[i]);
            }
        }
    }
    /* Each round halves the number of vectors, by adding up the two halves of each. */
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++)
            sums[i] = SHUFFLE(sums[i], sums[i + half], FIRST_HALVES) +
                      SHUFFLE(sums[i], sums[i + half], SECOND_HALVES);
    return sums[0];
}

/* Pack b[depth, columns] into panels of `depth` short rows, zero-padded to whole vectors. */
static void pack_right(float *packed, const Matrix *b, idx first_row, idx depth, idx first_column,
                       idx columns) {
    idx rows[DEPTH_BLOCK], across[2 * COLUMN_BLOCK];
    list_offsets(rows, &b->rows, first_row, depth);
    list_offsets(across, &b->columns, first_column, columns);
    const idx whole = columns / PANEL * PANEL,
              last_width = ceil_div(columns - whole, LANES) * LANES;
#define PLACE(k, j) \
    (packed + (j) / PANEL * PANEL * depth + (k) * ((j) < whole ? PANEL : last_width) + (j) % PANEL)
    if (is_dense(&b->columns)) {
        for (idx k = 0; k < depth; k++) {
            const float *row = b->data + rows[k] + first_column;
            if (b->rows.ndim > 1) /* then `plan_prefetches` has left b out */
                fetch(b->data + rows[min(k + 4, depth - 1)] + first_column, columns);
            for (idx j = 0; j < whole; j += PANEL)
                UNROLL for (int at = 0; at < PANEL; at += LANES)
                    store(packed + j * depth + k * PANEL + at, load(row + j + at));
            EACH_VECTOR(columns - whole) store(PLACE(k, whole) + at, AT(row + whole));
        }
    } else if (is_dense(&b->rows)) {
        for (idx j = 0; j < columns; j += LANES) {
            float *to = PLACE(0, j);
            const idx width = j < whole ? PANEL : last_width;
            EACH_VECTOR(depth) {
                vec square[LANES];
                UNROLL for (int i = 0; i < LANES; i++)
                    square[i] =
                        j + i < columns ? AT(b->data + across[j + i] + first_row) : splat(0);
                transpose(square);
                UNROLL for (int i = 0; i < LANES; i++)
                    if (i < left) store(to + (at + i) * width, square[i]);
            }
        }
    } else {
        for (idx k = 0; k < depth; k++)
            for (idx j = 0; j < whole + last_width; j++)
                *PLACE(k, j) = j < columns ? b->data[rows[k] + across[j]] : 0;
    }
#undef PLACE
}

/* Copy a block of a transposed left operand, with ROW_BLOCK floats for each step of the depth. */
static void pack_left(float *packed, const Matrix *a, const idx *depth_offsets, idx depth,
                      Span rows) {
    const float *first = a->data + rows.start;
    for (idx k = 0; k < depth; k++, packed += ROW_BLOCK) {
        const float *column = first + depth_offsets[k];
        if (a->columns.ndim > 1) fetch(first + depth_offsets[min(k + 16, depth - 1)], ROW_BLOCK);
        UNROLL for (int at = 0; at < ROW_BLOCK; at += LANES)
            store(packed + at, load_some(column + at, max(length_of(rows) - at, 0), 0));
    }
}

/* Sum each row of that copy. */
static void add_rows(float *sums, const float *packed, idx rows, idx depth, int accumulate) {
    vec totals[ROW_BLOCK / LANES] = {0};
    for (idx k = 0; k < depth; k++, packed += ROW_BLOCK)
        UNROLL for (int i = 0; i < ROW_BLOCK / LANES; i++) totals[i] += load(packed + i * LANES);
    EACH_VECTOR(rows) PUT(sums, accumulate ? AT(sums) + totals[at / LANES] : totals[at / LANES]);
}

/* The first of the nearly equal pieces of `span`, which are at most `longest` long. */
INLINE Span first_piece(Span span, idx longest, idx unit) {
    if (length_of(span) <= longest) return span;
    const idx pieces = ceil_div(length_of(span), longest);
    return (Span){span.start, span.start + ceil_div(length_of(span), pieces * unit) * unit};
}

/* The block of `part` that starts at this row, column and depth. Where the left operand is packed,
 * blocks are half as deep, so that its copy fits the first cache, and use it for more columns. */
static Part block_at(const Operands *m, const Part *part, idx row, idx column, idx depth) {
    const idx factor = packs_left(&m->a) ? 2 : 1;
    return (Part){{row, min(row + ROW_BLOCK, part->rows.stop)},
                  first_piece((Span){column, part->columns.stop}, COLUMN_BLOCK * factor, PANEL),
                  first_piece((Span){depth, part->depth.stop}, DEPTH_BLOCK / factor, LANES)};
}

INLINE Part first_block(const Operands *m, const Part *part) {
    return block_at(m, part, part->rows.start, part->columns.start, part->depth.start);
}

/* The block of `part` after this one, or an empty one. Rows change fastest, and columns slowest. */
static Part next_block(const Operands *m, const Part *part, Part block) {
    idx row = block.rows.stop, column = block.columns.start, depth = block.depth.start;
    if (row == part->rows.stop) {
        row = part->rows.start, depth = block.depth.stop;
        if (depth == part->depth.stop) depth = part->depth.start, column = block.columns.stop;
    }
    return column == part->columns.stop ? (Part){0} : block_at(m, part, row, column, depth);
}

INLINE int is_empty(Part part) { return !length_of(part.rows) || !length_of(part.columns); }

void prefetch_runs(Prefetches *list, const float *first, idx count, idx step, idx length) {
    typedef uintptr_t Four __attribute__((vector_size(32), aligned(8), may_alias));
    if (step == length) length *= count, count = min(count, 1);
    const idx room = MAX_PREFETCHES - list->count;
    const idx each = min(ceil_div(((uintptr_t)first & 63) + 4 * length, 128), room);
    uintptr_t *to = list->addresses + list->count;
    count = min(count, room / max(each, 1));
    list->count += count * each;
    for (Four run = (uintptr_t)first + (Four){0, 128, 256, 384}; count--;
         run += (uintptr_t)(4 * step)) {
        Four four = run;
#pragma GCC unroll 1
        for (idx i = 0; i < each; i += 4, four += 512) *(Four *)(to + i) = four;
        to += each;
    }
}

void start_prefetches(Prefetches *list, idx multiplications) {
    const idx chances = ceil_div(multiplications + 1, TILE_ROWS(WIDEST) * PANEL * STEPS);
    list->position = 0, list->pace = min((list->count << 16) / chances, 1 << 16);
}

/* List m[rows, columns] if its rows or columns are dense, or only the `share` out of `whole`. */
static void prefetch_matrix(Prefetches *list, const Matrix *m, Span rows, Span columns, Span share,
                            idx whole) {
    const int by_rows = is_dense(&m->columns);
    const Axis *axis = by_rows ? &m->rows : &m->columns;
    if (axis->ndim > 1 || !(by_rows || is_dense(&m->rows))) return;
    const Span outer = by_rows ? rows : columns, inner = by_rows ? columns : rows;
    const idx first = length_of(outer) * share.start / whole, step = axis->step[0];
    prefetch_runs(list, m->data + (outer.start + first) * step + inner.start,
                  length_of(outer) * share.stop / whole - first, step, length_of(inner));
}

/* List what is needed after `block`, and spread it evenly over the block's arithmetic. */
static void plan_prefetches(Prefetches *list, const Operands *m, Part block, const Part *part,
                            const Part *following, idx label, int is_packed) {
    const Part later = first_block(m, following);
    Part next = next_block(m, part, block);
    if (is_empty(next)) next = later;
    list->count = 0;
    prefetch_matrix(list, &m->a, next.rows, next.depth, (Span){0, 1}, 1);
    if (!label || next.depth.start == part->depth.start)
        prefetch_matrix(list, &m->c, next.rows, next.columns, (Span){0, 1}, 1);
    if (m->epilogue && block.depth.stop == part->depth.stop)
        prefetch_epilogue(list, m->epilogue, m->c.data, block.rows, block.columns);

    /* The next block of b, unless it is packed already. */
    next = next_block(m, part, (Part){part->rows, block.columns, block.depth});
    if (is_empty(next))
        next = later, is_packed = label && later.columns.start == block.columns.start;
    const idx rows = min(LAST_ROWS, length_of(part->rows)), start = part->rows.stop - rows;
    const Span share = {max(block.rows.start - start, 0), max(block.rows.stop - start, 0)};
    if (!is_packed) prefetch_matrix(list, &m->b, next.depth, next.columns, share, rows);

    start_prefetches(list,
                     length_of(block.rows) * length_of(block.columns) * length_of(block.depth));
}

int multiply(const Operands *m, Part part, const Part *following, idx label) {
    static _Thread_local idx last_label;
    if (is_empty(part)) return 0;
    struct {
        float left[DEPTH_BLOCK * ROW_BLOCK], right[MAX_KEPT];
        Prefetches prefetches;
    } *room = scratch(PACKED_OPERANDS, sizeof *room);
    if (!room) return 1;
    const int is_packed = label && label == last_label, copies = packs_left(&m->a);
    last_label = label;
    idx left_rows[ROW_BLOCK], out_rows[ROW_BLOCK], left_depth[DEPTH_BLOCK], copy_depth[DEPTH_BLOCK];
    for (idx r = 0; copies && r < ROW_BLOCK; r++) left_rows[r] = r;
    for (idx k = 0; copies && k < DEPTH_BLOCK; k++) copy_depth[k] = k * ROW_BLOCK;
    Tile tile = {copies ? room->left : m->a.data, left_rows, copies ? copy_depth : left_depth,
                 .out_rows = out_rows, .prefetches = following ? &room->prefetches : m->prefetches};

    /* A part with no depth still has blocks, which store the bias. */
    for (Part block = first_block(m, &part); !is_empty(block);
         block = next_block(m, &part, block)) {
        const idx i = block.rows.start, j = block.columns.start, k = block.depth.start;
        const idx width = length_of(block.columns);
        tile.rows = length_of(block.rows), tile.depth = length_of(block.depth);
        tile.accumulate = m->accumulate || k > part.depth.start;
        float *right = room->right;
        if (label) right += (k - part.depth.start) * ceil_div(width, LANES) * LANES;
        if (i == part.rows.start) {
            if (!is_packed) pack_right(right, &m->b, k, tile.depth, j, width);
            list_offsets(left_depth, &m->a.columns, k, tile.depth);
        }
        list_offsets(out_rows, &m->c.rows, i, tile.rows);
        if (copies) pack_left(room->left, &m->a, left_depth, tile.depth, block.rows);
        else list_offsets(left_rows, &m->a.rows, i, tile.rows);
        if (m->row_sums && j == 0)
            add_rows(m->row_sums + i, room->left, tile.rows, tile.depth, k > part.depth.start);
        if (following)
            plan_prefetches(tile.prefetches, m, block, &part, following, label, is_packed);
        for (idx done = 0; done < width; done += PANEL) {
            tile.panel = right + done * tile.depth;
            tile.columns = min(PANEL, width - done);
            tile.out = m->c.data + j + done;
            tile.bias = m->bias ? m->bias + j + done : NULL;
            multiply_panel(&tile);
        }
        if (block.depth.stop == part.depth.stop)
            finish_part(m->epilogue, block.rows, block.columns);
    }
    return 0;
}

int multiply_small(const Array *c, const Array *a, const Array *b, const float *bias) {
    const idx rows = c->shape[0], columns = c->shape[1], depth = b->shape[0];
    _Alignas(64) float panel[SMALL_SIDE * PANEL];
    idx left_rows[SMALL_SIDE], out_rows[SMALL_SIDE], left_depth[SMALL_SIDE];
    const idx left_step = a->strides[0] / 4, out_step = c->strides[0] / 4,
              depth_step = a->strides[1] / 4;
    for (idx i = 0; i < rows; i++) left_rows[i] = i * left_step, out_rows[i] = i * out_step;
    for (idx k = 0; k < depth; k++) left_depth[k] = k * depth_step;
    Matrix right; /* set field by field, as zeroing its unused axes would take longer */
    right.data = b->data, right.rows.ndim = right.columns.ndim = 1;
    right.rows.step[0] = b->strides[0] / 4, right.columns.step[0] = b->strides[1] / 4;
    right.rows.size[0] = depth, right.columns.size[0] = columns;
    for (idx j = 0; j < columns; j += PANEL) {
        const idx width = min(PANEL, columns - j);
        pack_right(panel, &right, 0, depth, j, width);
        multiply_panel(&(Tile){a->data, left_rows, left_depth, panel, bias ? bias + j : NULL,
                               (float *)c->data + j, out_rows, rows, width, depth});
    }
    finish_part(epilogue(), (Span){0, rows}, (Span){0, columns});
    return 0;
}
