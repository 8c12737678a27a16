// For kernels that pass over each row of a matrix several times, yet read it from memory once.
//
// A group of blockDim.x threads shares a row, and a block has blockDim.y groups. Each thread
// keeps its first packs in registers. Only what is left of a longer row is read again.
#include "common.cuh"

enum { MAX_GROUP_THREADS = 512 };
#define ROW_KERNEL __global__ void __launch_bounds__(MAX_GROUP_THREADS, 1)

// A pack's first column, and its index among the packs held in registers, or -1.
template <int N> struct At {
    int column, slot;
};

// The columns of a row that one thread visits.
template <int N> struct Share {
    static constexpr int SLOTS = N > 4 ? 2 : 4;  // as in softmax.py
    i64 row, start;
    int width;     // 0 for a group beyond the last row, which still must reach each barrier
    int lead, end; // the columns in [lead, end) make whole, aligned packs

    INLINE Share(i64 rows, i64 columns, i64 block = blockIdx.x) {
        row = block * blockDim.y + threadIdx.y;
        start = row * columns;
        width = row < rows ? int(columns) : 0;
        lead = min(int(-start & (N - 1)), width);
        end = width - (width - lead) % N;
    }

    template <class F> INLINE void each_held(F f) const {
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            const int column = lead + (slot * blockDim.x + threadIdx.x) * N;
            if (column < end) f(At<N>{column, slot});
        }
    }

    template <class F> INLINE void each_pack(F f) const {
        each_held(f);
        const int step = blockDim.x * N;
        for (int column = lead + SLOTS * step + threadIdx.x * N; column < end; column += step) {
            f(At<N>{column, -1});
        }
    }

    template <class F> INLINE void each(F f) const {
        each_pack(f);
        if constexpr (N > 1) {
            for (int i = threadIdx.x; i < lead + width - end; i += blockDim.x) {
                f(At<1>{i < lead ? i : end + i - lead, -1});
            }
        }
    }

    // The sum over the whole row of the packs that f gives.
    template <class F> INLINE auto total(F f) const {
        decltype(sum(f(At<N>{}))) own = 0;
        each([&](auto at) { own += sum(f(at)); });
        return group_reduce(own, Add{});
    }

    template <class T, class F> INLINE void write(T *matrix, F f) const {
        each([&](auto at) { store(matrix + start + at.column, f(at)); });
    }
};

// One operand's values in those columns, the first of them cached in registers.
template <class T, int N> struct Row {
    const T *data;
    Pack<T, N> held[Share<N>::SLOTS];

    INLINE Row(const Share<N> &share, const T *matrix) : data(matrix + share.start) {
        share.each_held([&](At<N> at) { held[at.slot] = fetch<N>(data + at.column); });
    }

    template <int M> INLINE Pack<Wide<T>, M> operator[](At<M> at) const {
        if constexpr (M == N) {
            if (at.slot >= 0) return widen(held[at.slot]);
        }
        return load<M>(data + at.column);
    }
};
