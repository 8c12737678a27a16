// bfloat16, with explicit conversions and no arithmetic, so that a kernel has to widen it.
#pragma once

struct __nv_bfloat16 {
    unsigned short bits;
    __nv_bfloat16() = default;
    explicit __nv_bfloat16(float x) {
        const unsigned all = __float_as_uint(x); // round to nearest, and ties to even
        bits = x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
    }
    explicit operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};
