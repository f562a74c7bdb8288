/* FP8 (E4M3), FP4 (E2M1) and their E8M0 scales, as the Open Compute Project's microscaling specification defines them.
 */
#pragma once

#include <math.h>

#include "base/float16.h"

/* Up to 448. There is no infinity, and all ones are NaN. */
static inline float e4m3_to_f32(uint8_t code) {
    const uint32_t size = code & 0x7FU;
    const float value = size < 8 ? (float)size * 0x1p-9f : f32_from_bits((size + (120 << 3)) << 20);
    return size == 0x7F ? NAN : code & 0x80 ? -value : value;
}

/* A power of two. */
static inline float e8m0_to_f32(uint8_t code) {
    return code == 0xFF ? NAN : code ? f32_from_bits((uint32_t)code << 23) : 0x1p-127f;
}

/* 0, 0.5, 1, 1.5, 2, 3, 4 or 6, and a sign. */
static inline float e2m1_to_f32(uint8_t code) {
    const uint32_t size = code & 7U;
    const float value = size < 2 ? (float)size * 0.5f : f32_from_bits((size + (126 << 1)) << 22);
    return code & 8 ? -value : value;
}
