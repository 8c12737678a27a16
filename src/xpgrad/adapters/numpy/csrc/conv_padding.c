/* Zero the padding of dense images of shape (batch, height, width, channels). */
#include "common.h"

KERNEL clear_borders(const Array *images, idx top, idx bottom, idx left, idx right) {
    const idx height = images->shape[1], width = images->shape[2];
    const size_t pixel = sizeof(float) * images->shape[3];
    char *row = images->data;
    for (idx image = 0; image < images->shape[0]; image++) {
        for (idx y = 0; y < height; y++, row += width * pixel) {
            const int is_border = y < top || y >= height - bottom;
            memset(row, 0, (is_border ? width - right : left) * pixel);
            memset(row + (width - right) * pixel, 0, right * pixel);
        }
    }
    return 0;
}
