/* Quantizing as MLX does, bit for bit. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline bool affine_format_is_known(size_t bits, size_t group) {
    return ((bits >= 2 && bits <= 6) || bits == 8) && (group == 32 || group == 64 || group == 128);
}

typedef struct {
    float scale, bias;
} affine_factors;

/* codes [count], a byte each. The factors are not yet rounded to the type that stores them. */
affine_factors affine_quantize(const float *values, size_t count, size_t bits, uint8_t *codes);
/* Writes count * bits / 8 bytes, the lowest bit first. `count` is a multiple of 8. */
void affine_pack(const uint8_t *codes, size_t count, size_t bits, uint8_t *out);
