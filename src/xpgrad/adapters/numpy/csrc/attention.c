/* Attention, one block of queries at a time, so that memory grows with the length and not with its
 * square. Backward computes each block's weights again. A causal block skips the keys after it. */
#include "matrix.h"
#include "vectors.h"

/* An array of shape (..., rows, columns), with one matrix for each head. */
typedef struct {
    Matrix first;
    Axis heads;
} Stack;

typedef struct {
    Stack q, k, v, mask, out, g, dq, dk, dv;
    float scale;
    int causal, has_mask, mask_keeps;
    idx queries, keys, block, blocks;
} Job;

static Stack stack_of(const Array *array) {
    const int dims = array->ndim - 2;
    return (Stack){{array->data, axis_of(array, dims, 1), axis_of(array, dims + 1, 1)},
                   axis_of(array, 0, dims)};
}

/* One head's matrix, from this row on. */
INLINE Matrix rows_from(const Stack *stack, idx head, idx row) {
    Matrix m = stack->first;
    m.data += offset_at(&stack->heads, head) + row * m.rows.step[0];
    return m;
}

static int product(Matrix c, Matrix a, Matrix b, int accumulate, idx rows, idx columns, idx depth) {
    return multiply(&c, &a, &b, NULL, accumulate, (Span){0, rows}, (Span){0, columns},
                    (Span){0, depth});
}

/* A block of queries, the keys that it can see, and room for two matrices of that size. */
typedef struct {
    idx head, first, rows, keys;
    Matrix weights, spare;
} Block;

static void apply_mask(const Job *j, float *scores, idx head, idx query, idx keys) {
    const Matrix mask = rows_from(&j->mask, head, query);
    for (idx key = 0, step = mask.columns.step[0]; key < keys; key++) {
        const float entry = mask.data[key * step];
        scores[key] = j->mask_keeps ? (entry ? scores[key] : -INF) : scores[key] + entry;
    }
}

static int weigh(const Job *j, Block *b, idx head, idx number) {
    const idx first = number * j->block, rows = min(j->block, j->queries - first);
    const idx keys = j->causal ? min(j->keys, first + rows) : j->keys;
    const idx pitch = (ceil_div(j->keys, 16) | 1) * 16; /* an odd number of cache lines */
    float *memory = scratch(SCORES, 2 * sizeof(float) * j->block * pitch);
    if (!memory) return 1;
    const Matrix weights = {memory, line(rows, pitch), line(keys, 1)};
    *b = (Block){head, first, rows, keys, weights, weights};
    b->spare.data += j->block * pitch;
    const Matrix q = rows_from(&j->q, head, first), k = rows_from(&j->k, head, 0);
    if (product(weights, q, transposed(k), 0, rows, keys, q.columns.length)) return 1;
    for (idx row = 0; row < rows; row++) {
        float *scores = memory + row * pitch;
        const idx seen = j->causal ? min(keys, first + row + 1) : keys;
        EACH_VECTOR(seen) PUT(scores, AT(scores) * j->scale);
        if (j->has_mask) apply_mask(j, scores, head, first + row, seen);
        const float peak = row_max(scores, seen);
        const float sum = row_exp(scores, scores, peak == -INF ? 0 : peak, seen);
        const float share = sum == 0 ? 0 : 1 / sum; /* a query that sees nothing gets zeros */
        EACH_VECTOR(seen) PUT(scores, AT(scores) * share);
        memset(scores + seen, 0, sizeof(float) * (keys - seen));
    }
    return 0;
}

static int forward_blocks(const void *job, idx start, idx stop) {
    const Job *j = job;
    for (idx task = start; task < stop; task++) {
        Block b;
        if (weigh(j, &b, task / j->blocks, task % j->blocks)) return 1;
        const Matrix v = rows_from(&j->v, b.head, 0);
        if (product(rows_from(&j->out, b.head, b.first), b.weights, v, 0, b.rows, v.columns.length,
                    b.keys))
            return 1;
    }
    return 0;
}

/* With weights P: dV = P^T G, dP = G V^T, dS = scale * P * (dP - sum(P dP)), dQ = dS K, dK = dS^T
 * Q. */
static int backward_block(const Job *j, const Block *b, int accumulate) {
    const Matrix q = rows_from(&j->q, b->head, b->first), g = rows_from(&j->g, b->head, b->first);
    const Matrix k = rows_from(&j->k, b->head, 0), v = rows_from(&j->v, b->head, 0);
    const idx features = q.columns.length, values = v.columns.length,
              pitch = b->weights.rows.step[0];
    if (product(rows_from(&j->dv, b->head, 0), transposed(b->weights), g, accumulate, b->keys,
                values, b->rows) ||
        product(b->spare, g, transposed(v), 0, b->rows, b->keys, values))
        return 1;
    for (idx row = 0; row < b->rows; row++) {
        const float *p = b->weights.data + row * pitch;
        float *dp = b->spare.data + row * pitch;
        const float expected = row_dot(p, dp, b->keys);
        EACH_VECTOR(b->keys) PUT(dp, AT(p) * (AT(dp) - expected) * j->scale);
    }
    return product(rows_from(&j->dq, b->head, b->first), b->spare, k, 0, b->rows, features,
                   b->keys) ||
           product(rows_from(&j->dk, b->head, 0), transposed(b->spare), q, accumulate, b->keys,
                   features, b->rows);
}

static void clear_rows(const Stack *stack, idx head, idx start, idx stop) {
    for (idx row = start; row < stop; row++)
        memset(rows_from(stack, head, row).data, 0, sizeof(float) * stack->first.columns.length);
}

static int backward_heads(const void *job, idx start, idx stop) {
    const Job *j = job;
    for (idx head = start; head < stop; head++) {
        /* The last block sees the most keys, so it stores their gradients, and the others add. */
        for (idx number = j->blocks - 1; number >= 0; number--) {
            const int accumulate = number < j->blocks - 1;
            Block b;
            if (weigh(j, &b, head, number) || backward_block(j, &b, accumulate)) return 1;
            if (!accumulate)
                clear_rows(&j->dk, head, b.keys, j->keys),
                    clear_rows(&j->dv, head, b.keys, j->keys);
        }
    }
    return 0;
}

/* All arrays have the same leading axes, and none but the mask is empty. The mask is added to the
 * scores or, with `mask_keeps`, is zero where a key is hidden. */
static Job job_for(const Array *q, const Array *k, const Array *v, const Array *mask,
                   int mask_keeps, double scale, int causal) {
    Job j = {stack_of(q), stack_of(k), stack_of(v), .scale = scale, .causal = causal};
    if (size_of(mask)) j.mask = stack_of(mask), j.has_mask = 1, j.mask_keeps = mask_keeps;
    j.queries = j.q.first.rows.length, j.keys = j.k.first.rows.length;
    j.block = min(j.queries, causal && j.keys <= 256 ? 48 : 96);
    j.blocks = ceil_div(j.queries, j.block);
    return j;
}

INLINE idx block_cost(const Job *j) {
    return j->block * j->keys * (2 + j->q.first.columns.length / 16);
}

KERNEL attention(const Array *out, const Array *q, const Array *k, const Array *v,
                 const Array *mask, int mask_keeps, double scale, int causal) {
    Job j = job_for(q, k, v, mask, mask_keeps, scale, causal);
    j.out = stack_of(out);
    return parallel(forward_blocks, &j, j.q.heads.length * j.blocks, block_cost(&j));
}

KERNEL attention_backward(const Array *dq, const Array *dk, const Array *dv, const Array *g,
                          const Array *q, const Array *k, const Array *v, const Array *mask,
                          int mask_keeps, double scale, int causal) {
    Job j = job_for(q, k, v, mask, mask_keeps, scale, causal);
    j.dq = stack_of(dq), j.dk = stack_of(dk), j.dv = stack_of(dv), j.g = stack_of(g);
    return parallel(backward_heads, &j, j.q.heads.length, 2 * j.blocks * block_cost(&j));
}
