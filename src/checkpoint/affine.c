#include "checkpoint/affine.h"

#include <math.h>
#include <string.h>

enum { LANES = 8 }; /* of independent minima and maxima, so that the loop vectorizes */

/* Code 0 stands for the end of the range that is farther from zero, and the step is stretched to put zero on the grid.
 */
affine_factors affine_quantize(const float *values, size_t count, size_t bits, uint8_t *restrict codes) {
    float lows[LANES], highs[LANES];
    for (size_t j = 0; j < LANES; j++) lows[j] = highs[j] = values[j];
    for (size_t i = LANES; i < count; i += LANES)
        for (size_t j = 0; j < LANES; j++) {
            lows[j] = values[i + j] < lows[j] ? values[i + j] : lows[j];
            highs[j] = values[i + j] > highs[j] ? values[i + j] : highs[j];
        }
    float low = lows[0], high = highs[0];
    for (size_t j = 1; j < LANES; j++) {
        low = lows[j] < low ? lows[j] : low;
        high = highs[j] > high ? highs[j] : high;
    }
    const bool from_low = fabsf(low) > fabsf(high);
    const float top = (float)((1 << bits) - 1), size = fmaxf((high - low) / top, 1e-7f);
    const float edge = from_low ? low : high, step = from_low ? size : -size, steps = rintf(edge / step);
    const affine_factors f = steps != 0 ? (affine_factors){edge / steps, edge} : (affine_factors){step, 0};
    for (size_t i = 0; i < count; i++) {
        const float level = (values[i] - f.bias) / f.scale, above = level > 0 ? level : 0;
        const float nearest = (above < top ? above : top) + 0x1p23f; /* the sum's low bits are the rounded value */
        uint32_t word;
        memcpy(&word, &nearest, sizeof word);
        codes[i] = (uint8_t)word;
    }
    return f;
}

void affine_pack(const uint8_t *codes, size_t count, size_t bits, uint8_t *out) {
    for (size_t first = 0; first < count; first += 8, out += bits) {
        uint64_t stream = 0;
        for (size_t i = 0; i < 8; i++) stream |= (uint64_t)codes[first + i] << i * bits;
        for (size_t i = 0; i < bits; i++) out[i] = (uint8_t)(stream >> 8 * i);
    }
}
