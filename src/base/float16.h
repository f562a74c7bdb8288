/* BF16 and FP16, as bit patterns. */
#pragma once

#include <stdint.h>
#include <string.h>

typedef uint16_t bf16;
typedef uint16_t f16;

static inline float f32_from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline uint32_t f32_to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float bf16_to_f32(bf16 value) { return f32_from_bits((uint32_t)value << 16); }

/* Rounds to nearest, ties to even. */
static inline bf16 f32_to_bf16(float value) {
    const uint32_t bits = f32_to_bits(value);
    if ((bits & 0x7FFFFFFF) > 0x7F800000) return (bf16)(bits >> 16 | 0x40); /* rounding could turn a NaN into zero */
    return (bf16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static inline float f16_to_f32(f16 value) {
    const uint32_t sign = (uint32_t)(value & 0x8000) << 16, shifted = (uint32_t)(value & 0x7FFF) << 13;
    if ((value & 0x7C00) == 0x7C00) return f32_from_bits(sign | 0x7F800000 | shifted);
    /* The multiplication corrects the exponent's bias and normalizes subnormals in one step. */
    return f32_from_bits(sign | f32_to_bits(f32_from_bits(shifted) * 0x1p112f));
}

/* Rounds to nearest, ties to even. */
static inline f16 f32_to_f16(float value) {
    const uint32_t sign = f32_to_bits(value) >> 16 & 0x8000, size = f32_to_bits(value) & 0x7FFFFFFF;
    if (size >= 0x47800000) return (f16)(sign | (size > 0x7F800000 ? 0x7E00 : 0x7C00));
    if (size < 0x38800000)
        return (f16)(sign | (f32_to_bits(f32_from_bits(size) + 0.5f) & 0x7FF)); /* in units of 2^-24 */
    return (f16)(sign | (size - (112U << 23) + 0xFFF + (size >> 13 & 1)) >> 13);
}
