// Concatenation of many dense arrays in one launch. blockIdx.y says which piece a block copies.
// Each piece is a matrix of `rows` rows, which fills some of the result's columns.
#include "common.cuh"

enum { MAX_PIECES = 160 };

struct Pieces {
    struct {
        i64 from, first_column, width; // an address, and two counts of cells
    } at[MAX_PIECES];
};

// A copy needs no dtype, so it moves cells of N words, as many as the alignment allows.
template <class Word, int N>
__global__ void concat(void *out, const __grid_constant__ Pieces pieces, i64 rows, i64 width) {
    using Cell = Pack<Word, N>;
    const auto piece = pieces.at[blockIdx.y];
    GRID_LOOP(i, rows * piece.width) {
        const i64 row = i / piece.width, column = piece.first_column + i % piece.width;
        ((Cell *)out)[row * width + column] = ((const Cell *)piece.from)[i];
    }
}
