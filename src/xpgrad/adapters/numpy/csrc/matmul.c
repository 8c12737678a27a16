/* The one matrix product behind linear layers, convolution and attention.
 *
 * Element (i, k) of the left operand lies at row_offset[i] + depth_offset[k]. That describes any
 * strided view, and so also the sliding windows of a convolution, which are never copied out.
 * The right operand is packed into panels. A tile of the result stays in registers meanwhile. */
#include "matmul.h"

INLINE void multiply_tile(const Tile *tile, const int height, const int vectors) {
    const float *left[TALLEST], *panel = tile->panel;
    vec sums[TALLEST][WIDEST];
    UNROLL for (int i = 0; i < height; i++) {
        idx row = min(i, tile->rows - 1); /* a short tile repeats its last row */
        left[i] = tile->left + tile->left_rows[row];
        UNROLL for (int j = 0; j < vectors; j++) {
            sums[i][j] = splat(0);
            __builtin_prefetch(tile->out + tile->out_rows[row] + j * LANES, 1);
        }
    }
#ifndef __SANITIZE_ADDRESS__
#pragma GCC unroll 4
#endif
    for (const idx *k = tile->left_depth, *end = k + tile->depth; k < end; k++) {
        vec right[WIDEST];
        UNROLL for (int j = 0; j < vectors; j++) right[j] = load(panel + j * LANES);
        panel += vectors * LANES;
        UNROLL for (int i = 0; i < height; i++) {
            vec factor = splat(left[i][*k]);
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += factor * right[j];
        }
    }
    const idx rows = tile->rows, last = tile->columns - (vectors - 1) * LANES;
    const float *bias = tile->bias;
    const int accumulate = tile->accumulate;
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
    idx rows[DEPTH_BLOCK], across[COLUMN_BLOCK];
    list_offsets(rows, &b->rows, first_row, depth);
    list_offsets(across, &b->columns, first_column, columns);
    const idx whole = columns / PANEL * PANEL,
              last_width = ceil_div(columns - whole, LANES) * LANES;
#define PLACE(k, j) \
    (packed + (j) / PANEL * PANEL * depth + (k) * ((j) < whole ? PANEL : last_width) + (j) % PANEL)
    if (is_dense(&b->columns)) {
        for (idx k = 0; k < depth; k++) {
            const float *row = b->data + rows[k] + first_column;
            fetch(b->data + rows[min(k + 4, depth - 1)] + first_column, columns);
            for (idx j = 0; j < whole; j += PANEL)
                memcpy(packed + j * depth + k * PANEL, row + j, 4 * PANEL);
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

/* Copy a block of a transposed left operand, so that each tile's factors lie together. */
static void pack_left(float *packed, const float *a, const idx *depth_offsets, idx depth,
                      idx rows) {
    const int height = TILE_ROWS(WIDEST);
    for (idx k = 0; k < depth; k++) {
        const float *column = a + depth_offsets[k];
        fetch(a + depth_offsets[min(k + 16, depth - 1)], ROW_BLOCK);
        idx i = 0;
        for (; i + 8 <= rows && k + 1 < depth; i += height) /* the next k overwrites the excess */
            memcpy(packed + i * depth + k * height, column + i, 4 * 8);
        for (; i + height <= rows; i += height)
            memcpy(packed + i * depth + k * height, column + i, 4 * height);
        for (idx rest = i; rest < rows; rest++)
            packed[i * depth + k * height + rest - i] = column[rest];
    }
}

int multiply(const Matrix *c, const Matrix *a, const Matrix *b, const float *bias, int accumulate,
             Span rows, Span columns, Span depth, idx label) {
    static _Thread_local idx last_label;
    float *left = scratch(PACKED_OPERANDS, sizeof(float) * (DEPTH_BLOCK * ROW_BLOCK + MAX_KEPT));
    if (!left) return 1;
    float *panels = left + DEPTH_BLOCK * ROW_BLOCK;
    const int is_packed = label && label == last_label;
    last_label = label;
    const int height = TILE_ROWS(WIDEST);
    const int packs_left = is_dense(&a->rows) && a->columns.step[a->columns.ndim - 1] >= FAR_APART;
    const idx length = depth.stop - depth.start, blocks = max(ceil_div(length, DEPTH_BLOCK), 1);
    const idx block = min(ceil_div(ceil_div(length, blocks), LANES) * LANES, DEPTH_BLOCK);
    idx left_rows[ROW_BLOCK], out_rows[ROW_BLOCK], left_depth[DEPTH_BLOCK],
        packed_depth[DEPTH_BLOCK];

    for (idx j = columns.start; j < columns.stop; j += COLUMN_BLOCK) {
        const idx width = min(COLUMN_BLOCK, columns.stop - j);
        idx k = depth.start;
        do { /* once even with no depth, to store the bias */
            Tile tile = {a->data, left_rows, left_depth, .out_rows = out_rows};
            tile.depth = min(block, depth.stop - k);
            tile.accumulate = accumulate || k > depth.start;
            float *right =
                panels + (label ? (k - depth.start) * ceil_div(width, LANES) * LANES : 0);
            if (!is_packed) pack_right(right, b, k, tile.depth, j, width);
            list_offsets(left_depth, &a->columns, k, tile.depth);
            if (packs_left) {
                tile.left = left, tile.left_depth = packed_depth;
                for (idx d = 0; d < tile.depth; d++) packed_depth[d] = d * height;
                for (idx r = 0; r < ROW_BLOCK; r++)
                    left_rows[r] = r / height * height * tile.depth + r % height;
            }
            for (idx i = rows.start; i < rows.stop; i += ROW_BLOCK) {
                tile.rows = min(ROW_BLOCK, rows.stop - i);
                list_offsets(out_rows, &c->rows, i, tile.rows);
                if (packs_left) pack_left(left, a->data + i, left_depth, tile.depth, tile.rows);
                else list_offsets(left_rows, &a->rows, i, tile.rows);
                for (idx done = 0; done < width; done += PANEL) {
                    tile.panel = right + done * tile.depth;
                    tile.columns = min(PANEL, width - done);
                    tile.out = c->data + j + done;
                    tile.bias = bias ? bias + j + done : NULL;
                    multiply_panel(&tile);
                }
            }
            k += tile.depth;
        } while (k < depth.stop);
    }
    return 0;
}
