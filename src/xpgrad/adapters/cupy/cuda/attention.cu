// What attention does between its matrix products: mask a tile of scores, and take its softmax.
//
// A tile has the shape (batch, heads, queries, keys), and the threads along x share a row.
// Results may overwrite the operands, since each thread writes only what it alone has read.
#include "common.cuh"

struct Tile {
    i64 rows, heads, queries, keys;
    i64 first_query; // the place of the tile in the whole sequence
    i64 causal;
    i64 mask_strides[4];
};

// A row of softmax(scores + mask), which is all zeros if every key is hidden.
template <class T> struct Chances {
    using A = Wide<T>;
    const A *scores;
    const bool *keep;
    const T *add;
    i64 start, width, visible, mask_start, mask_step;
    A peak, share;

    INLINE Chances(const A *scores, const bool *keep, const T *add, const Tile &tile)
        : scores(scores), keep(keep), add(add), mask_step(tile.mask_strides[3]) {
        const i64 row = i64(blockIdx.x) * blockDim.y + threadIdx.y;
        const i64 matrix = row / tile.queries, query = tile.first_query + row % tile.queries;
        start = row * tile.keys;
        width = row < tile.rows ? tile.keys : 0; // a team without a row still reaches each barrier
        visible = tile.causal ? min(width, query + 1) : width;
        mask_start = matrix / tile.heads * tile.mask_strides[0] +
                     matrix % tile.heads * tile.mask_strides[1] + query * tile.mask_strides[2];

        A highest = -INF, total = 0;
        each(visible, [&](i64 key) { highest = fmax(highest, score(key)); });
        highest = team_reduce(highest, Larger{});
        peak = highest == -INF ? 0 : highest;
        each(visible, [&](i64 key) { total += exp(score(key) - peak); });
        total = team_reduce(total, Add{});
        share = total == 0 ? 0 : 1 / total;
    }

    template <class F> static INLINE void each(i64 end, F f) {
        for (i64 key = threadIdx.x; key < end; key += blockDim.x) f(key);
    }

    INLINE A score(i64 key) const {
        const i64 place = mask_start + key * mask_step;
        if (keep && !keep[place]) return -INF;
        return add ? scores[start + key] + A(add[place]) : scores[start + key];
    }

    INLINE A operator[](i64 key) const { return key < visible ? exp(score(key) - peak) * share : 0; }
};

template <class T>
__global__ void attention_weights(T *weights, const Wide<T> *scores, const bool *keep, const T *add,
                                  const Tile tile) {
    const Chances<T> p(scores, keep, add, tile);
    p.each(p.width, [&](i64 key) { weights[p.start + key] = T(p[key]); });
}

// The weights p again, and from their gradient dp that of the scores: p (dp - sum(p dp)).
template <class T>
__global__ void attention_weights_backward(T *weights, T *of_scores, const Wide<T> *scores,
                                           const Wide<T> *of_weights, const bool *keep,
                                           const T *add, const Tile tile) {
    const Chances<T> p(scores, keep, add, tile);
    Wide<T> flow = 0;
    p.each(p.visible, [&](i64 key) { flow += p[key] * of_weights[p.start + key]; });
    flow = team_reduce(flow, Add{});
    p.each(p.width, [&](i64 key) {
        const Wide<T> chance = p[key], slope = of_weights[p.start + key] - flow;
        weights[p.start + key] = T(chance);
        of_scores[p.start + key] = T(key < p.visible ? chance * slope : 0);
    });
}
