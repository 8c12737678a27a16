// The first bad index on a GPU, kept until the host next reads from it. See error_slot.py.
#include "common.cuh"

INLINE bool is_set(const i64 *slot) { return slot[0] != 0; }

INLINE void record(i64 *slot, i64 message, i64 index, i64 size) {
    if (atomicCAS(reinterpret_cast<u64 *>(slot), u64(0), u64(message)) == 0) {
        slot[1] = index, slot[2] = size;
    }
}
