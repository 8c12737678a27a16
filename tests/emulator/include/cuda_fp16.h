// float16, with explicit conversions and no arithmetic, so that a kernel has to widen it.
#pragma once

struct __half {
    _Float16 value;
    __half() = default;
    explicit __half(double x) : value(x) {}
    explicit operator float() const { return value; }
};
