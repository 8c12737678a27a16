/* Attention, one block of queries at a time, so that memory is linear in the sequence length.
 * Backward recomputes each block's weights. A causal block skips the keys after its last query.
 *
 * The scores are stored transposed, with a row for each key. Each SIMD lane then holds one query,
 * so the softmax needs no reduction across lanes. */
#include "matmul.h"

#define QUERY_BLOCK 64
#define FLUSH_KEYS 128 /* terms per partial sum, to limit rounding error */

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

static int product(Prefetches *list, Matrix c, Matrix a, Matrix b, int accumulate, idx rows,
                   idx columns, idx depth) {
    return multiply(&(Operands){c, a, b, accumulate, .prefetches = list},
                    (Part){{0, rows}, {0, columns}, {0, depth}}, NULL, 0);
}

/* List the next head's matrices, to prefetch during this head's `products` matrix products. */
static void prefetch_next_head(Prefetches *list, const Job *j, idx head, int products) {
    const Stack *stacks[] = {&j->k, &j->q, &j->v, &j->out, &j->g, &j->dv, &j->dq, &j->dk};
    list->count = 0;
    for (int i = 0; i < 8 && head + 1 < j->q.heads.length; i++) {
        const Matrix *m = &stacks[i]->first;
        if (m->data && is_dense(&m->columns))
            prefetch_runs(list, rows_from(stacks[i], head + 1, 0).data, m->rows.length,
                          m->rows.step[0], m->columns.length);
    }
    const idx scores = j->queries * j->keys * (j->causal ? 3 : 4) / 4;
    start_prefetches(list, products * scores * j->q.first.columns.length);
}

/* A block of queries, how many keys it attends to, and two scratch matrices of that size. */
typedef struct {
    idx head, first, rows, keys;
    Matrix weights, spare;
} Block;

/* Load a LANES x LANES square of the mask, starting at `key`, with one vector per key. */
static void read_mask(vec square[LANES], Matrix mask, idx key, idx keys, idx queries) {
    const idx down = mask.rows.step[0], across = mask.columns.step[0];
    const float *corner = mask.data + key * across;
    if (!down) {
        for (idx i = 0; i < keys; i++) square[i] = splat(corner[i * across]);
    } else if (across == 1) {
        for (idx i = 0; i < LANES; i++)
            square[i] = load_some(corner + min(i, queries - 1) * down, keys, 0);
        transpose(square);
    } else {
        for (idx i = 0; i < keys; i++)
            for (idx lane = 0; lane < LANES; lane++)
                square[i][lane] = corner[min(lane, queries - 1) * down + i * across];
    }
}

/* Scale and mask the scores of one vector of queries, and return the largest that is not NaN. */
INLINE vec finish_scores(const Job *j, const Block *b, idx at, idx seen) {
    const idx pitch = b->weights.rows.step[0], queries = min(LANES, b->rows - at);
    const float scale = j->scale;
    ivec last_key;
    for (int i = 0; i < LANES; i++)
        last_key[i] = i >= queries ? -1 : j->causal ? b->first + at + i : INT32_MAX;
    vec peak = splat(-INF), mask[LANES];
    float *scores = b->weights.data + at;
    for (idx key = 0; key < seen; key++, scores += pitch) {
        vec score = load(scores) * scale;
        if (j->has_mask) {
            if (key % LANES == 0)
                read_mask(mask, rows_from(&j->mask, b->head, b->first + at), key,
                          min(LANES, seen - key), queries);
            const vec entry = mask[key % LANES];
            score = j->mask_keeps ? pick(entry != 0, score, splat(-INF)) : score + entry;
        }
        score = pick(last_key >= (int32_t)min(key, INT32_MAX), score, splat(-INF));
        store(scores, score), peak = pick(score > peak, score, peak);
    }
    return peak;
}

/* Sum `term`, an expression in the offset `place`, down `rows` rows of one vector's columns. */
#define SUM_DOWN(total, rows, pitch, term)                                                        \
    for (idx place = 0, end = (rows) * (pitch); place < end;) {                                   \
        vec recent = splat(0);                                                                    \
        for (idx pause = min(place + FLUSH_KEYS * (pitch), end); place < pause; place += (pitch)) \
            recent += (term);                                                                     \
        total += recent;                                                                          \
    }

INLINE vec stored(float *to, vec v) { return store(to, v), v; }

static int compute_weights(const Job *j, Prefetches *list, Block *b, idx head, idx number) {
    const idx first = number * j->block, rows = min(j->block, j->queries - first);
    const idx keys = j->causal ? min(j->keys, first + rows) : j->keys;
    const idx pitch = ceil_div(rows, LANES) * LANES,
              size = j->keys * ceil_div(j->block, LANES) * LANES;
    float *memory = scratch(SCORES, 2 * sizeof(float) * size);
    if (!memory) return 1;
    const Matrix weights = {memory, line(keys, pitch), line(rows, 1)};
    *b = (Block){head, first, rows, keys, weights, weights};
    b->spare.data += size;
    const Matrix q = rows_from(&j->q, head, first), k = rows_from(&j->k, head, 0);
    if (product(list, weights, k, transposed(q), 0, keys, rows, q.columns.length)) return 1;
    for (idx at = 0; at < rows; at += LANES) {
        float *p = memory + at;
        const idx seen = j->causal ? min(keys, first + at + LANES) : keys;
        vec peak = finish_scores(j, b, at, seen), sum = splat(0);
        peak = pick(peak == -INF, splat(0), peak);
        SUM_DOWN(sum, seen, pitch, stored(p + place, exp_negative(load(p + place) - peak)));
        const vec share = pick(sum == 0, splat(0), 1 / sum); /* a fully masked query gets 0 */
        for (idx key = 0; key < seen; key++) store(p + key * pitch, load(p + key * pitch) * share);
        for (idx key = seen; key < keys; key++) store(p + key * pitch, splat(0));
    }
    return 0;
}

static int forward_blocks(const void *job, idx start, idx stop) {
    const Job *j = job;
    Prefetches list;
    list.count = list.position = 0;
    for (idx task = start; task < stop; task++) {
        if (task % j->blocks == 0) prefetch_next_head(&list, j, task / j->blocks, 2);
        Block b;
        if (compute_weights(j, &list, &b, task / j->blocks, task % j->blocks)) return 1;
        const Matrix v = rows_from(&j->v, b.head, 0);
        if (product(&list, rows_from(&j->out, b.head, b.first), transposed(b.weights), v, 0, b.rows,
                    v.columns.length, b.keys))
            return 1;
    }
    return 0;
}

/* A single query, as in decoding, would fill only one lane. So here the lanes hold keys. */
static int forward_queries(const void *job, idx start, idx stop) {
    const Job *j = job;
    float *scores = scratch(SCORES, sizeof(float) * j->keys);
    if (!scores) return 1;
    for (idx task = start; task < stop; task++) {
        const idx head = task / j->queries, query = task % j->queries;
        const idx keys = j->causal ? min(j->keys, query + 1) : j->keys;
        const Matrix k = rows_from(&j->k, head, 0), v = rows_from(&j->v, head, 0);
        const float *q = rows_from(&j->q, head, query).data;
        EACH_VECTOR(keys)
            PUT(scores, j->scale * dot_rows(q, k.data + at * k.rows.step[0], k.rows.step[0],
                                            min(left, LANES), k.columns.length));
        if (j->has_mask) {
            const Matrix mask = rows_from(&j->mask, head, query);
            for (idx key = 0; key < keys; key++) {
                const float entry = mask.data[key * mask.columns.step[0]];
                scores[key] = !j->mask_keeps ? scores[key] + entry : entry ? scores[key] : -INF;
            }
        }
        const float peak = row_max(scores, keys);
        const float sum = row_exp(scores, scores, peak == -INF ? 0 : peak, keys);
        EACH_VECTOR(keys) PUT(scores, AT(scores) * (sum == 0 ? 0 : 1 / sum));
        /* The result is one row of a matrix product, whose right operand needs no packing. */
        float *out = rows_from(&j->out, head, query).data;
        for (idx column = 0; column < v.columns.length; column += 4 * LANES) {
            vec totals[4] = {0};
            idx counts[4];
    UNROLL for (int i = 0; i < 4; i++)
                counts[i] = max(v.columns.length - column - i * LANES, 0);
            for (idx first = 0; first < keys; first += FLUSH_KEYS) {
                vec recent[4] = {0};
                for (idx key = first; key < min(first + FLUSH_KEYS, keys); key++) {
                    const float *row = v.data + key * v.rows.step[0] + column;
                    UNROLL for (int i = 0; i < 4; i++)
                        recent[i] += scores[key] * load_some(row + i * LANES, counts[i], 0);
                }
                UNROLL for (int i = 0; i < 4; i++) totals[i] += recent[i];
            }
            UNROLL for (int i = 0; i < 4; i++)
                store_some(out + column + i * LANES, counts[i], totals[i]);
        }
    }
    return 0;
}

/* With weights P: dV = P^T G, dP = G V^T, dS = scale P (dP - sum(P dP)), dQ = dS K, dK = dS^T Q. */
static int backward_block(const Job *j, Prefetches *list, const Block *b, int accumulate) {
    const Matrix q = rows_from(&j->q, b->head, b->first), g = rows_from(&j->g, b->head, b->first);
    const Matrix k = rows_from(&j->k, b->head, 0), v = rows_from(&j->v, b->head, 0);
    const idx features = q.columns.length, values = v.columns.length,
              pitch = b->weights.rows.step[0];
    if (product(list, rows_from(&j->dv, b->head, 0), b->weights, g, accumulate, b->keys, values,
                b->rows) ||
        product(list, b->spare, v, transposed(g), 0, b->keys, b->rows, values))
        return 1;
    for (idx at = 0; at < b->rows; at += LANES) {
        const float *p = b->weights.data + at, scale = j->scale;
        float *dp = b->spare.data + at;
        vec expected = splat(0);
        SUM_DOWN(expected, b->keys, pitch, load(p + place) * load(dp + place));
        for (idx place = 0; place < b->keys * pitch; place += pitch)
            store(dp + place, load(p + place) * (load(dp + place) - expected) * scale);
    }
    return product(list, rows_from(&j->dq, b->head, b->first), transposed(b->spare), k, 0, b->rows,
                   features, b->keys) ||
           product(list, rows_from(&j->dk, b->head, 0), b->spare, q, accumulate, b->keys, features,
                   b->rows);
}

static void clear_rows(const Stack *stack, idx head, idx start, idx stop) {
    for (idx row = start; row < stop; row++)
        memset(rows_from(stack, head, row).data, 0, sizeof(float) * stack->first.columns.length);
}

static int backward_heads(const void *job, idx start, idx stop) {
    const Job *j = job;
    Prefetches list;
    for (idx head = start; head < stop; head++) {
        prefetch_next_head(&list, j, head, 5);
        /* The last block attends to the most keys, so it initializes dK and dV. The others add. */
        for (idx number = j->blocks - 1; number >= 0; number--) {
            const int accumulate = number < j->blocks - 1;
            Block b;
            if (compute_weights(j, &list, &b, head, number) ||
                backward_block(j, &list, &b, accumulate))
                return 1;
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
    /* Smaller blocks skip more hidden scores, which matters in a short causal sequence. */
    j.block = min(j.queries, causal && j.queries <= 2 * QUERY_BLOCK ? max(PANEL, 32) : QUERY_BLOCK);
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
    if (j.queries <= FEW_ROWS && is_dense(&j.q.first.columns) && is_dense(&j.k.first.columns) &&
        is_dense(&j.v.first.columns))
        return parallel(forward_queries, &j, j.q.heads.length * j.queries,
                        2 * j.keys * (j.q.first.columns.length + j.v.first.columns.length));
    return parallel(forward_blocks, &j, j.q.heads.length * j.blocks, block_cost(&j));
}

KERNEL attention_backward(const Array *dq, const Array *dk, const Array *dv, const Array *g,
                          const Array *q, const Array *k, const Array *v, const Array *mask,
                          int mask_keeps, double scale, int causal) {
    Job j = job_for(q, k, v, mask, mask_keeps, scale, causal);
    j.dq = stack_of(dq), j.dk = stack_of(dk), j.dv = stack_of(dv), j.g = stack_of(g);
    return parallel(backward_heads, &j, j.q.heads.length, 2 * j.blocks * block_cost(&j));
}
