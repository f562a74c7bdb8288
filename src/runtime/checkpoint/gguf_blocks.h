/* GGUF's tensor types. A quantized one cuts a row into blocks of 32 or 256 values, each with its own scales.
 * Any number of threads may read at once. */
#pragma once

#include "runtime/checkpoint/weight.h"

enum { BLOCK_GROUP = 32 };

/* 32 values of a block. Each is scale * (what its code stands for) + bias, with the factors of its half. */
typedef struct {
    uint8_t codes[BLOCK_GROUP];
    float scales[2], biases[2];
} block_group;

typedef struct block_format {
    const char *name;
    size_t values, bytes; /* of a block; 0 in a type that gesso does not read */
    dtype type;           /* of a type with no blocks */
    weight_format format;
    size_t bits;    /* of the codes that backends get: 4 or 8 */
    bool by_halves; /* the halves of a group differ in their factors */
    void (*unpack)(const uint8_t *block, size_t group, block_group *out);
} block_format;

#define GGUF_TYPES_READ "F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K to Q6_K, IQ4_NL, IQ4_XS and MXFP4"

/* The type with this number in ggml, or NULL. */
const block_format *block_format_of(uint32_t number);

/* For these two, `w->blocks` is set, `row` is a stored row, and `col` and `count` are multiples of BLOCK_GROUP. */

/* The values, exactly: out [count]. */
void blocks_read_floats(const weight *w, size_t row, size_t col, size_t count, float *out);
/* codes [count], a byte each; scales and biases [count / BLOCK_GROUP]. No integer kernel takes a scale for each 16
 * values, so the types that have one are quantized again here, to 8 bits. The rest are exact. */
void blocks_read_codes(const weight *w, size_t row, size_t col, size_t count, uint8_t *codes, float *scales,
                       float *biases);
