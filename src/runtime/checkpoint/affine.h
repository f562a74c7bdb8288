/* Quantizing one group of weights to MLX's affine format: value = scale * code + bias. */
#pragma once

#include "runtime/checkpoint/tensor.h"

enum { AFFINE_GROUP_MAX = 128 };

static inline bool affine_format_is_known(size_t bits, size_t group) {
    return ((bits >= 2 && bits <= 6) || bits == 8) && (group == 32 || group == 64 || group == 128);
}

typedef struct {
    float scale, bias;
} affine_factors;

/* Each of the next three quantizes one group of `count` values, and writes codes [count], a byte each. */

/* Round to nearest (RTN), as MLX does it, bit for bit. The factors are not yet rounded to the type that stores them. */
affine_factors affine_quantize(const float *values, size_t count, size_t bits, uint8_t *codes);
/* Stochastic rounding to 8 bits, with a scale and a bias that `type` holds. Each value is moved by its `dither`
 * [count], in steps, before it is rounded. */
affine_factors affine_dithered(const float *values, const float *dither, size_t count, dtype type, uint8_t *codes);
/* Searches for the scale and the bias, in `type`, with the least squared error. Each value's error is weighted by its
 * `importance` [count] from the imatrix, which may be NULL. */
affine_factors affine_search(const float *values, const float *importance, size_t count, size_t bits, dtype type,
                             uint8_t *codes);

/* Writes count * bits / 8 bytes, the lowest bit first. `count` is a multiple of 8. */
void affine_pack(const uint8_t *codes, size_t count, size_t bits, uint8_t *out);
