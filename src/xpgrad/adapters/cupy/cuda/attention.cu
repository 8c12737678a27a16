// What attention does between its matrix products: mask a tile of scores, softmax, dropout.
//
// A tile has the shape (batch, heads, queries, keys), and the threads along x share a row.
// Results may overwrite the operands, since each thread writes only what it alone has read.
#include "threefry.cuh"

struct Tile {
    i64 rows, heads, queries, keys;
    i64 first_query, all_queries, all_keys; // the place of the tile among all scores
    i64 causal;
    i64 mask_strides[4];
    u64 seed, offset, threshold; // a weight is dropped if its random word is below the threshold
    double boost;                // dropout multiplies the kept weights by this
};

// A row of softmax(scores + mask), which is all zeros if every key is hidden.
template <class T> struct SoftmaxRow {
    using A = Wide<T>;
    const A *scores;
    const bool *keep;
    const T *add;
    const Tile &tile;
    i64 start, width, visible, mask_start, first_word;
    A peak, share;

    INLINE SoftmaxRow(const A *scores, const bool *keep, const T *add, const Tile &tile)
        : scores(scores), keep(keep), add(add), tile(tile) {
        const i64 row = i64(blockIdx.x) * blockDim.y + threadIdx.y;
        const i64 matrix = row / tile.queries, query = tile.first_query + row % tile.queries;
        start = row * tile.keys;
        width = row < tile.rows ? tile.keys : 0; // threads without a row must still reach barriers
        visible = tile.causal ? min(width, query + 1) : width;
        mask_start = matrix / tile.heads * tile.mask_strides[0] +
                     matrix % tile.heads * tile.mask_strides[1] + query * tile.mask_strides[2];
        first_word = (matrix * tile.all_queries + query) * tile.all_keys;

        A highest = -INF, total = 0;
        each(visible, [&](i64 key) { highest = fmax(highest, score(key)); });
        highest = group_reduce(highest, Larger{});
        peak = highest == -INF ? 0 : highest;
        each(visible, [&](i64 key) { total += exp(score(key) - peak); });
        total = group_reduce(total, Add{});
        share = total == 0 ? 0 : 1 / total;
    }

    template <class F> static INLINE void each(i64 end, F f) {
        for (i64 key = threadIdx.x; key < end; key += blockDim.x) f(key);
    }

    INLINE A score(i64 key) const {
        const i64 place = mask_start + key * tile.mask_strides[3];
        if (keep && !keep[place]) return -INF;
        return add ? scores[start + key] + A(add[place]) : scores[start + key];
    }

    INLINE A operator[](i64 key) const {
        return key < visible ? exp(score(key) - peak) * share : 0;
    }

    // What dropout multiplies a weight by. Each score has its own word of the random stream.
    INLINE A factor(i64 key) const {
        if (!tile.threshold || key >= visible) return 1;
        const i64 word = first_word + key;
        const auto block = threefry(tile.seed, tile.offset + word / 2);
        return (word % 2 ? block[1] : block[0]) < tile.threshold ? 0 : A(tile.boost);
    }
};

template <class T>
__global__ void attention_weights(T *weights, const Wide<T> *scores, const bool *keep, const T *add,
                                  const Tile tile) {
    const SoftmaxRow<T> p(scores, keep, add, tile);
    p.each(p.width, [&](i64 key) { weights[p.start + key] = T(p[key] * p.factor(key)); });
}

// Recompute the weights p. From their gradient dp, the gradient of the scores is p (dp - sum(p dp)).
template <class T>
__global__ void attention_weights_backward(T *weights, T *of_scores, const Wide<T> *scores,
                                           const Wide<T> *of_weights, const bool *keep,
                                           const T *add, const Tile tile) {
    const SoftmaxRow<T> p(scores, keep, add, tile);
    Wide<T> dot = 0;
    p.each(p.visible, [&](i64 key) { dot += p[key] * p.factor(key) * of_weights[p.start + key]; });
    dot = group_reduce(dot, Add{});
    p.each(p.width, [&](i64 key) {
        const Wide<T> probability = p[key], factor = p.factor(key);
        const Wide<T> centred = factor * of_weights[p.start + key] - dot;
        weights[p.start + key] = T(probability * factor);
        of_scores[p.start + key] = T(key < p.visible ? probability * centred : 0);
    });
}
