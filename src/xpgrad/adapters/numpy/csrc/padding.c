/* Copy images of shape (batch, height, width, channels), with any strides, into a frame of zeros. */
#include "common.h"

typedef struct {
    const Array *out, *images;
    idx top, left;
} Job;

static int pad_rows(const void *job, idx start, idx stop) {
    const Job j = *(const Job *)job;
    const idx width = j.images->shape[2], channels = j.images->shape[3];
    const idx length = j.out->shape[2] * channels, before = j.left * channels;
    const intptr_t *strides = j.images->strides;
    const Axis pixels = axis_of(j.images, 2, 2);
    for (idx task = start; task < stop; task++) {
        const idx image = task / j.out->shape[1], row = task % j.out->shape[1] - j.top;
        float *to = (float *)j.out->data + task * length;
        if (row < 0 || row >= j.images->shape[1]) {
            memset(to, 0, sizeof(float) * length);
            continue;
        }
        const char *from = (const char *)j.images->data + image * strides[0] + row * strides[1];
        memset(to, 0, sizeof(float) * before);
        to += before;
        if (is_dense(&pixels)) {
            memcpy(to, from, sizeof(float) * pixels.length);
        } else {
            for (idx c = 0; c < channels; c++)
                for (idx x = 0; x < width; x++)
                    to[x * channels + c] = *(const float *)(from + x * strides[2] + c * strides[3]);
        }
        memset(to + pixels.length, 0, sizeof(float) * (length - before - pixels.length));
    }
    return 0;
}

KERNEL pad_images(const Array *out, const Array *images, idx top, idx left) {
    Job j = {out, images, top, left};
    return parallel(pad_rows, &j, out->shape[0] * out->shape[1], out->shape[2] * out->shape[3]);
}
