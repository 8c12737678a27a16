/* The time loop of the RNN, GRU and LSTM that `ops.recurrent` defines.
 *
 * Python multiplies the inputs of all steps by W_ih beforehand. Here W_hh is packed once, into a
 * panel for each block of hidden units. A block's products go through the gate functions while they
 * are still in the L1 cache. All arrays are dense. */
#include "simd.h"

enum Kind { TANH, RELU, GRU, LSTM };

#define WIDE 4 /* vectors in a row of a panel: one for each gate, or else more units */
#if defined(__AVX512F__) || defined(__aarch64__)
#define TALL 6 /* rows of a tile, which fills the registers */
#else
#define TALL 3
#endif
#define GROUP 48          /* batch rows multiplied by one slice of a panel while it is in L1 */
#define BAND 8            /* blocks whose gates are computed in one sequential pass */
#define SLICE 128         /* rows of a panel in such a slice */
#define CACHED 163840     /* this many weights fit in one core's L2 cache */
#define NEGLIGIBLE 1e-33f /* smaller gradients make subnormal products, which are very slow */

typedef vec Sums[WIDE];

typedef struct {
    int kind, backward, is_cached;
    idx steps, batch, units, width; /* the width is gates * units */
    const float *weight, *bias;
    float *panels;
    float *gates;  /* [steps, batch, width]: W_ih x + b_ih on entry, the gates' values on exit */
    float *hidden; /* [steps + 1, batch, units], from the first state on */
    float *memory; /* the same, for the LSTM's cells. The GRU keeps W_hn h + b_hn, a step later. */
    const float *g;
    float *d_input, *d_hidden; /* like `gates`: the gradients of W_ih x and W_hh h */
    float *carry;              /* [batch, units]: the state's gradient that bypasses W_hh */
    idx vectors, block_units, blocks, depth; /* of the panels */
    idx step, row_parts;
} Recurrence;

/* Pack W_hh into panels: of its columns for backward, and of its rows, transposed, for forward. */
static int pack_panels(const void *job, idx start, idx stop) {
    const Recurrence *r = job;
    const idx line = r->vectors * LANES, by_gate = r->block_units == LANES;
    for (idx block = start; block < stop; block++) {
        float *panel = r->panels + block * r->depth * line;
        const idx first = block * r->block_units;
        for (idx k = 0; r->backward && k < r->depth; k++)
            for (idx j = 0; j < line; j += LANES) {
                const idx left = r->units - first - j;
                const float *from = r->weight + k * r->units + first + j;
                store(panel + k * line + j, left > 0 ? load_some(from, left, 0) : splat(0));
            }
        for (idx v = 0; !r->backward && v < r->vectors; v++) {
            const idx unit = by_gate ? first : first + v * LANES, gate = by_gate ? v : 0;
            const float *rows = r->weight + (gate * r->units + unit) * r->units;
            EACH_VECTOR(r->depth) {
                vec square[LANES];
                UNROLL for (int i = 0; i < LANES; i++)
                    square[i] = unit + i < r->units ? AT(rows + i * r->units) : splat(0);
                transpose(square);
                UNROLL for (int i = 0; i < LANES; i++)
                    if (i < left) store(panel + (at + i) * line + v * LANES, square[i]);
            }
        }
    }
    return 0;
}

typedef struct {
    Sums *sums;
    const float *left, *panel, *ahead;
    idx stride, depth, pace;
    int is_first;
} Tile;

INLINE void multiply_tile(const Tile *tile, const int height, const int vectors) {
    vec sums[TALL][WIDE];
    UNROLL for (int i = 0; i < height; i++)
        UNROLL for (int j = 0; j < vectors; j++)
            sums[i][j] = tile->is_first ? splat(0) : tile->sums[i][j];
    const float *left = tile->left, *panel = tile->panel, *ahead = tile->ahead;
    const idx stride = tile->stride, pace = tile->pace;
    for (const float *end = left + tile->depth; left < end; left++) {
        __builtin_prefetch(ahead, 0, 2);
        /* The inner loop's operands stay in registers, so it must be the shorter one. */
        const int by_rows = height >= vectors, longer = max(height, vectors),
                  shorter = min(height, vectors);
        vec right[WIDE];
        UNROLL for (int outer = 0; outer < longer; outer++)
            UNROLL for (int inner = 0; inner < shorter; inner++) {
                const int i = by_rows ? outer : inner, j = by_rows ? inner : outer;
                if (i == 0) right[j] = load_once(panel + j * LANES);
                sums[i][j] += splat(left[i * stride]) * right[j];
            }
        panel += vectors * LANES, ahead += pace;
    }
    UNROLL for (int i = 0; i < height; i++)
        UNROLL for (int j = 0; j < vectors; j++) tile->sums[i][j] = sums[i][j];
}

static __attribute__((noinline)) void multiply_rows(const Tile *tile, idx height, idx vectors) {
#define HEIGHT(n) \
    case n: return vectors == 3 ? multiply_tile(tile, n, 3) : multiply_tile(tile, n, WIDE);
    switch (height) {
        HEIGHT(1)
        HEIGHT(2)
        HEIGHT(3)
#if TALL == 6
            HEIGHT(4) HEIGHT(5) HEIGHT(6)
#endif
    }
}

/* When the weights are in cache, have each tile prefetch part of the gate arrays instead. */
INLINE void prefetch_gates(Tile *tile, const Recurrence *r, idx place, idx rows, idx block,
                         idx number) {
    const idx each = ceil_div(r->depth, SLICE) * ceil_div(rows, TALL), turn = block * each + number;
    const idx turns = ceil_div(r->blocks * each, r->backward ? 2 : 1); /* for one array */
    tile->pace = min(ceil_div(rows * r->width, turns * tile->depth), 16);
    tile->ahead = (turn < turns ? r->gates : r->d_input) + place * r->width +
                  (turn < turns ? turn : turn - turns) * tile->pace * tile->depth;
}

/* sums = left[rows, :] * panel. Each tile also prefetches part of the panel's next slice. */
static void multiply_block(const Recurrence *r, Sums *sums, const float *left, idx rows, idx block,
                           idx place) {
    const idx line = r->vectors * LANES, tiles = ceil_div(rows, TALL);
    for (idx k = 0; k < r->depth; k += SLICE) {
        const idx depth = min(SLICE, r->depth - k);
        const float *panel = r->panels + (block * r->depth + k) * line;
        for (idx i = 0, row = 0; i < tiles; i++) {
            const idx height = rows / tiles + (i < rows % tiles);
            const float *ahead = panel + depth * (line + min(i, r->vectors - 1) * LANES);
            Tile tile = {
                sums + row, left + row * r->depth + k, panel, ahead, r->depth, depth, LANES, !k};
            if (r->is_cached) prefetch_gates(&tile, r, place, rows, block, k / SLICE * tiles + i);
            multiply_rows(&tile, height, r->vectors);
            row += height;
        }
    }
}

/* Below, `place` = step * batch + row, and `at` is the first hidden unit of the vector. */
#define GATE(array, n) ((array) + place * r->width + (n) * r->units)
#define BEFORE(array) ((array) + place * r->units)
#define AFTER(array) ((array) + (place + r->batch) * r->units)

INLINE void forward_gates(const Recurrence *r, int kind, const vec *sums, idx place, idx at,
                       idx left) {
#define FROM_HIDDEN(n) (sums[n] + AT(r->bias + (n) * r->units))
#define BOTH(n) (AT(GATE(r->gates, n)) + FROM_HIDDEN(n))
    if (kind == LSTM) {
        vec i = sigmoid(BOTH(0)), f = sigmoid(BOTH(1)), g = hyperbolic_tangent(BOTH(2));
        vec o = sigmoid(BOTH(3)), c = f * AT(BEFORE(r->memory)) + i * g;
        PUT(GATE(r->gates, 0), i), PUT(GATE(r->gates, 1), f);
        PUT(GATE(r->gates, 2), g), PUT(GATE(r->gates, 3), o);
        PUT(AFTER(r->memory), c);
    } else if (kind == GRU) {
        vec reset = sigmoid(BOTH(0)), z = sigmoid(BOTH(1)), share = FROM_HIDDEN(2);
        vec n = hyperbolic_tangent(AT(GATE(r->gates, 2)) + reset * share);
        PUT(GATE(r->gates, 0), reset), PUT(GATE(r->gates, 1), z), PUT(GATE(r->gates, 2), n);
        PUT(AFTER(r->memory), share), PUT(AFTER(r->hidden), n + z * (AT(BEFORE(r->hidden)) - n));
    } else {
        vec x = BOTH(0);
        PUT(AFTER(r->hidden), kind == TANH ? hyperbolic_tangent(x) : pick(x <= 0, splat(0), x));
    }
}

INLINE vec flushed(vec x) { return pick(magnitude(x) < NEGLIGIBLE, splat(0), x); }
INLINE vec d_sigmoid(vec y) { return y * (1 - y); }
INLINE vec d_tanh(vec y) { return (1 - y) * (1 + y); }

INLINE void backward_gates(const Recurrence *r, int kind, vec later, idx place, idx row, idx at,
                       idx left) {
#define SEND(array, n, v) PUT(GATE(array, n), flushed(v))
    vec dh = later + AT(BEFORE(r->g));
    float *carry = r->carry + row * r->units;
    if (kind == LSTM) {
        vec i = AT(GATE(r->gates, 0)), f = AT(GATE(r->gates, 1)), g = AT(GATE(r->gates, 2));
        vec o = AT(GATE(r->gates, 3)), squashed = hyperbolic_tangent(AT(AFTER(r->memory)));
        vec dc = AT(carry) + dh * o * d_tanh(squashed);
        SEND(r->d_input, 0, dc * g * d_sigmoid(i));
        SEND(r->d_input, 1, dc * AT(BEFORE(r->memory)) * d_sigmoid(f));
        SEND(r->d_input, 2, dc * i * d_tanh(g));
        SEND(r->d_input, 3, dh * squashed * d_sigmoid(o));
        PUT(carry, flushed(dc * f));
    } else if (kind == GRU) {
        vec reset = AT(GATE(r->gates, 0)), z = AT(GATE(r->gates, 1)), n = AT(GATE(r->gates, 2));
        dh += AT(carry);
        vec dn = dh * (1 - z) * d_tanh(n);
        vec d_reset = dn * AT(AFTER(r->memory)) * d_sigmoid(reset);
        vec dz = dh * (AT(BEFORE(r->hidden)) - n) * d_sigmoid(z);
        SEND(r->d_input, 0, d_reset), SEND(r->d_input, 1, dz), SEND(r->d_input, 2, dn);
        SEND(r->d_hidden, 0, d_reset), SEND(r->d_hidden, 1, dz), SEND(r->d_hidden, 2, dn * reset);
        PUT(carry, flushed(dh * z));
    } else {
        vec h = AT(AFTER(r->hidden));
        SEND(r->d_input, 0, kind == TANH ? dh * d_tanh(h) : pick(h <= 0, splat(0), dh));
    }
}

/* Apply the gates to one row's units from `first` up to `end`. `sums` has an entry per block. */
INLINE void pass_gates(const Recurrence *r, int kind, int is_whole, Sums sums[][GROUP + 1], idx i,
                       idx place, idx row, idx first, idx end) {
#define EACH_UNIT                                                                   \
    for (idx at = first, v = 0, left; left = is_whole ? LANES : end - at, at < end; \
         at += LANES, v++)
    if (r->backward) {
        EACH_UNIT backward_gates(r, kind, sums[v / WIDE][i][v % WIDE], place, row, at, left);
        return;
    }
    EACH_UNIT forward_gates(r, kind, kind >= GRU ? sums[v][i] : sums[v / WIDE][i] + v % WIDE, place,
                         at, left);
    /* A separate loop: one long dependency chain per vector would stall the CPU's pipeline. */
    if (kind == LSTM)
        EACH_UNIT PUT(AFTER(r->hidden),
                      AT(GATE(r->gates, 3)) * hyperbolic_tangent(AT(AFTER(r->memory))));
}

/* One step in time, for some rows and some blocks of units. */
static void advance(const Recurrence *job, idx step, idx start, idx stop, idx block) {
    const Recurrence copy = *job, *r = &copy; /* a local copy can stay in registers */
    const idx blocks = r->is_cached ? min(BAND, r->blocks - block) : 1;
    const idx first = block * r->block_units, end = min(first + blocks * r->block_units, r->units);
    Sums sums[BAND][GROUP + 1];
    for (; start < stop; start += GROUP) {
        const idx rows = min(GROUP, stop - start), place = step * r->batch + start;
        for (idx b = 0; b < blocks; b++)
            if (!r->backward) multiply_block(r, sums[b], BEFORE(r->hidden), rows, block + b, place);
            else if (step == r->steps - 1) memset(sums[b], 0, rows * sizeof(Sums));
            else
                multiply_block(r, sums[b], GATE(r->d_hidden, 0) + r->batch * r->width, rows,
                               block + b, place);
        for (idx i = 0; i < rows; i++)
            if (r->kind == LSTM && end % LANES == 0) /* a copy of the code without branches */
                pass_gates(r, LSTM, 1, sums, i, place + i, start + i, first, end);
            else pass_gates(r, r->kind, 0, sums, i, place + i, start + i, first, end);
    }
}

INLINE idx step_at(const Recurrence *r, idx turn) {
    return r->backward ? r->steps - 1 - turn : turn;
}
INLINE idx first_row(const Recurrence *r, idx part) { return part * r->batch / r->row_parts; }

static int all_steps(const void *job, idx start, idx stop) {
    const Recurrence *r = job;
    for (idx turn = 0; turn < r->steps; turn++)
        for (idx block = 0; block < r->blocks; block += BAND)
            advance(r, step_at(r, turn), first_row(r, start), first_row(r, stop), block);
    return 0;
}

static int one_step(const void *job, idx start, idx stop) {
    const Recurrence *r = job;
    for (idx task = start; task < stop; task++) {
        const idx part = task % r->row_parts;
        advance(r, r->step, first_row(r, part), first_row(r, part + 1), task / r->row_parts);
    }
    return 0;
}

/* Sequences are independent, so if the weights fit in a core's cache, each thread runs its own rows
 * through all steps. Otherwise the threads split the weights, and synchronize after each step. */
static int run(Recurrence *r) {
    const int by_gate = !r->backward && r->width > r->units;
    r->vectors = by_gate ? r->width / r->units : WIDE;
    r->block_units = by_gate ? LANES : WIDE * LANES;
    r->blocks = ceil_div(r->units, r->block_units);
    r->depth = r->backward ? r->width : r->units;
    const idx panel = r->depth * r->vectors * LANES, threads = thread_count();
    if (!(r->panels = scratch(SCORES, sizeof(float) * r->blocks * panel))) return 1;
    parallel(pack_panels, r, r->blocks, panel);

    const idx row_cost = panel / 16 + 8 * r->vectors * LANES;
    if (r->blocks * panel <= CACHED && r->batch >= threads) {
        r->row_parts = threads, r->is_cached = 1;
        return parallel(all_steps, r, threads,
                        r->steps * r->blocks * r->batch / threads * row_cost);
    }
    r->row_parts = r->blocks < 2 * threads ? min(threads, ceil_div(r->batch, TALL)) : 1;
    const idx cost = max(r->batch / r->row_parts, 2) * row_cost;
    for (idx turn = 0; turn < r->steps; turn++) {
        r->step = step_at(r, turn);
        parallel(one_step, r, r->blocks * r->row_parts, cost);
    }
    return 0;
}

static Recurrence described(int kind, const Array *gates, const Array *hidden, const Array *memory,
                            const Array *weight) {
    return (Recurrence){.kind = kind,
                        .steps = gates->shape[0],
                        .batch = gates->shape[1],
                        .width = weight->shape[0],
                        .units = weight->shape[1],
                        .weight = weight->data,
                        .gates = gates->data,
                        .hidden = hidden->data,
                        .memory = memory->data};
}

KERNEL recur(int kind, const Array *gates, const Array *hidden, const Array *memory,
             const Array *weight, const Array *bias) {
    Recurrence r = described(kind, gates, hidden, memory, weight);
    r.bias = bias->data;
    return run(&r);
}

KERNEL recur_backward(int kind, const Array *gates, const Array *hidden, const Array *memory,
                      const Array *weight, const Array *g, const Array *d_input,
                      const Array *d_hidden, const Array *carry) {
    Recurrence r = described(kind, gates, hidden, memory, weight);
    r.backward = 1, r.g = g->data, r.carry = carry->data;
    r.d_input = d_input->data, r.d_hidden = d_hidden->data;
    return run(&r);
}
