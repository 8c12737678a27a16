/* Applying a function to broadcast operands, with any strides. */
#pragma once
#include "common.h"

#define OPERANDS 3

/* An elementwise function of `length` contiguous elements of each operand. */
typedef void (*Function)(float *out, const float *const operands[OPERANDS], idx length);

/* Copies its first operand. Given this function, `map` transposes straight into the result. */
__attribute__((visibility("default"))) void block_copy(float *out,
                                                       const float *const operands[OPERANDS],
                                                       idx length);

/* `cost` compares the function's work with an addition's. */
int map(Function function, int cost, const Array *out, const Array *a, const Array *b,
        const Array *c);
